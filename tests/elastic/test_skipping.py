"""Ranks whose share is empty, in programs that put a part of the step under `if len(x)`."""

import contextlib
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


class Branches(torch.nn.Module):
    def __init__(self, is_picky):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.sometimes, self.is_picky = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), is_picky

    def forward(self, x, number):
        return self.always(x) + (0 if self.is_picky and number % 2 else self.sometimes(x))


def zero_only_with_data(style, is_alone=False):
    """Steps 0 and 3 leave a gradient on every rank, and in the others only rank 0 has data."""
    model = Branches(is_picky=style == "find_unused_parameters").double()
    optimizer, period = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 1 + (style == "across steps")

    def train(ddp, number, share):
        if len(x := share(torch.arange(1.0, 2 if number % 3 else 4).double()[:, None])):
            loss = ddp(x, number).square().mean()
            if style == "two passes":
                loss += ddp(-x, number).mean()
            if number % period == 0:
                optimizer.zero_grad(set_to_none=style != "gradient_as_bucket_view")
            loss.backward()

    def apply(number):
        if (number + 1) % period == 0:
            optimizer.step()

    if is_alone:
        for number in range(6):
            train(model, number, lambda x: x)
            apply(number)
    else:
        with aiocoll.elastic({"model": model, "optimizer": optimizer}) as job:
            options = {style: True} if "_" in style and style != "no_sync" else {}
            ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job), **options)
            for step in job.steps(6):
                with step, ddp.no_sync() if style == "no_sync" else contextlib.nullcontext():
                    train(ddp, step.number, step.share)
                if step.committed:
                    apply(step.number)
    return [each.item() for each in model.parameters()]


@pytest.mark.parametrize(
    "style",
    ["across steps", "two passes", "no_sync", "gradient_as_bucket_view", "find_unused_parameters", "static_graph"],
)
async def test_ddp_takes_no_old_gradient_from_a_rank_that_has_skipped_zero_grad_too(style):
    assert await run(zero_only_with_data, style) == [pytest.approx(zero_only_with_data(style, is_alone=True))] * 3


def skip_after_running_an_empty_share():
    model, commits = torch.nn.Linear(1, 1), []
    with aiocoll.elastic({"model": model}) as job:
        ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job))
        for step in job.steps(2):
            with step:
                for rows in [1] if step.number else [1, 3]:
                    if len(x := step.share(torch.ones(rows, 1))) or step.number == 0:
                        ddp(x).mean().backward()
            commits.append(step.committed)
    return commits, model.bias.grad.item()


async def test_a_skipping_rank_repeats_no_pass_of_an_earlier_step():
    assert await run(skip_after_running_an_empty_share) == [([True, True], pytest.approx(3))] * 3
