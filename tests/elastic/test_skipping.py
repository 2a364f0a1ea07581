"""Ranks whose share is empty, in programs that put a part of the step under `if len(x)`."""

import os
import signal

import pytest
from elastic.forked import founder, run

torch = pytest.importorskip("torch")
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

import aiocoll.torch  # noqa: E402


def clip_and_die(averaging, skips):
    """The only rank that has data dies just after the first step."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with aiocoll.elastic({"model": model}) as job:
        if averaging == "ddp":
            forward, wait = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job)), lambda: None
        else:
            forward, wait = model, aiocoll.torch.average_gradients(job, model).wait
        for step in job.steps(4):
            with step:
                optimizer.zero_grad()
                if len(x := step.share(torch.ones(1, 1))) or not skips:
                    forward(x).mean().backward()
                    wait()
                    torch.nn.utils.clip_grad_value_(model.parameters(), 0.5)
            if step.committed:
                optimizer.step()
            if step.number == 0:
                job.group.store.barrier("committed", founder(), 3)
                if founder() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
    return model.weight.item()


@pytest.mark.parametrize("averaging", ["ddp", "aiocoll"])
async def test_the_job_goes_on_from_ranks_that_ran_an_empty_share(averaging):
    assert await run(clip_and_die, averaging, False) == ["killed", -2, -2]


@pytest.mark.parametrize("averaging", ["ddp", "aiocoll"])
async def test_but_never_from_ranks_that_skipped_it_and_so_did_not_clip(averaging):
    killed, *errors = await run(clip_and_die, averaging, True)
    assert killed == "killed"
    assert all("had all of step 0 have gone, and the rest had skipped a part of it" in str(each) for each in errors)
