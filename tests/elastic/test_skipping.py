"""The only rank that had data dies just after its step, which the others had skipped."""

import os
import signal

import pytest
from elastic.forked import founder, run

torch = pytest.importorskip("torch")
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

import aiocoll.torch  # noqa: E402


def train(averaging, dies_after, updates_only_with_data=False):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with aiocoll.elastic({"model": model}) as job:
        if averaging == "ddp":
            forward = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job))
        else:
            forward, _ = model, aiocoll.torch.average_gradients(job, model)
        for step in job.steps(4):
            with step:
                optimizer.zero_grad()
                if len(x := step.share(torch.ones(1, 1))):
                    forward(x).mean().backward()
            if step.committed and (len(x) or not updates_only_with_data):
                optimizer.step()
            if step.number == dies_after:
                job.group.store.barrier("committed", founder(), 3)
                if founder() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
    return model.weight.item()


@pytest.mark.parametrize("averaging", ["ddp", "aiocoll"])
async def test_the_others_go_on_with_its_update(averaging):
    assert await run(train, averaging, 0) == ["killed", pytest.approx(-4), pytest.approx(-4)]


async def test_but_not_once_skipping_has_been_seen_to_change_the_state():
    _, *errors = await run(train, "ddp", 1, True)
    assert all("had all of step 1 have gone, and the rest had skipped a part of it" in str(each) for each in errors)
