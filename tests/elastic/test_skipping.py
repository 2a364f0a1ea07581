"""Ranks whose share is empty, in programs that put a part of the step under `if len(x)`."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys

import pytest
from elastic.forked import founder, run

torch = pytest.importorskip("torch")
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import aiocoll.torch  # noqa: E402

DDP_OPTIONS = "gradient_as_bucket_view", "find_unused_parameters", "static_graph"


def clip_and_die(averaging, skips):
    """The only rank that has data dies just after the first step."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    clip = functools.partial(torch.nn.utils.clip_grad_value_, model.weight, 0.5)
    with aiocoll.elastic({"model": model}) as job:
        if averaging != "aiocoll":
            forward, wait = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job)), lambda: None
        else:
            forward, wait = model, aiocoll.torch.average_gradients(job, model).wait
        for step in job.steps(4):
            with step, forward.no_sync() if averaging == "no_sync" else contextlib.nullcontext():
                optimizer.zero_grad()
                if len(x := step.share(torch.ones(1, 1))) or not skips:
                    forward(x).mean().backward()
                    wait()
                    if averaging != "no_sync":
                        clip()
            if step.committed:
                if averaging == "no_sync":  # whose sum is averaged only as the step ends
                    clip()
                optimizer.step()
            if step.number == 0:
                job.group.store.barrier("committed", founder(), 3)
                if founder() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
    return model.weight.item()


@pytest.mark.parametrize("averaging", ["ddp", "no_sync", "aiocoll"])
async def test_the_job_goes_on_from_ranks_that_ran_an_empty_share(averaging):
    assert await run(clip_and_die, averaging, False) == ["killed", -2, -2]


@pytest.mark.parametrize("averaging", ["ddp", "no_sync", "aiocoll"])
async def test_but_never_from_ranks_that_skipped_it_and_so_may_not_have_clipped(averaging):
    killed, *errors = await run(clip_and_die, averaging, True)
    assert killed == "killed"
    assert all("had all of step 0 have gone, and the rest had skipped a part of it" in str(each) for each in errors)


class Branches(torch.nn.Module):
    def __init__(self, style):
        super().__init__()
        torch.manual_seed(0)
        self.style, self.always, self.sometimes = style, torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        self.table = torch.nn.Embedding(4, 1, sparse=style == "sparse")

    def forward(self, x, number):
        y = checkpoint(self.always, x + self.table(x.long()[:, 0]), use_reentrant=self.style == "penalty")
        return y + (0 if self.style == "find_unused_parameters" and number % 2 else self.sometimes(x))


def train_only_with_data(style, is_alone=False):
    """Steps 0 and 3 leave a gradient on every rank, and in the others only rank 0 has data."""
    model, period = Branches(style).double(), 1 + (style == "across steps")
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train(ddp, number, share):
        x = share(torch.arange(1.0, 2 if number % 3 else 4).double()[:, None])
        if len(x) or style in ("forward anyway", "backward anyway"):
            loss = ddp(x, number).square().mean()
        if len(x):
            if style == "two passes":
                loss += ddp(3 - x, number).mean()
            if style == "decay":
                for parameter in model.parameters() if number else ():
                    parameter.grad *= 0.5
            elif number % period == 0:
                optimizer.zero_grad(set_to_none=style != "gradient_as_bucket_view")
        if len(x) or style == "backward anyway":
            loss.backward()
        if len(x) and style == "penalty":
            model.always.weight.square().sum().backward()

    def apply(number):
        if (number + 1) % period == 0:
            optimizer.step()

    if is_alone:
        for number in range(6):
            train(model, number, lambda x: x)
            apply(number)
    else:
        with aiocoll.elastic({"model": model, "optimizer": optimizer}) as job:
            options = {style: True} if style in DDP_OPTIONS else {}
            ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job), **options)
            for step in job.steps(6):
                with step, ddp.no_sync() if style == "no_sync" else contextlib.nullcontext():
                    train(ddp, step.number, step.share)
                if step.committed:
                    apply(step.number)
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.parametrize(
    "style", ["across steps", "two passes", "forward anyway", "no_sync", "penalty", "sparse", *DDP_OPTIONS]
)
async def test_ddp_gives_one_processs_result_though_ranks_skip_zero_grad_and_backward(style):
    assert await run(train_only_with_data, style) == [pytest.approx(train_only_with_data(style, is_alone=True))] * 3


@pytest.mark.parametrize("style", ["decay", "backward anyway"])
async def test_a_rank_that_would_add_other_old_gradients_raises_and_the_result_is_right(style):
    result, *errors = await run(train_only_with_data, style)
    assert result == pytest.approx(train_only_with_data(style, is_alone=True))
    assert all("held other gradients than the ranks with rows" in str(each) for each in errors)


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


def run_two_models_before_either_backward():
    models = [torch.nn.Linear(1, 1) for _ in range(2)]
    with aiocoll.elastic({"models": models}) as job:
        ddps = [DistributedDataParallel(each, process_group=aiocoll.torch.process_group(job)) for each in models]
        for step in job.steps(1):
            with step:
                x = step.share(torch.tensor([[2.0], [4.0]]))
                for loss in [ddp(x).mean() for ddp in ddps]:
                    loss.backward()
    return [each.weight.grad.item() for each in models]


async def test_each_of_two_models_is_weighted_until_its_own_average():
    assert await run(run_two_models_before_either_backward) == [pytest.approx([3, 3])] * 3


def skip_a_break():
    model = torch.nn.Linear(1, 1)
    with aiocoll.elastic({"model": model}) as job:
        ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job))
        for step in job.steps(4):
            with step:
                if not len(x := step.share(torch.ones(1 if step.number == 1 else 3, 1))):
                    continue
                ddp(x).mean().backward()
            if step.committed and step.number == 1:
                break
    return job.step


async def test_ranks_that_skip_an_early_stop_do_not_train_on_without_rank_0():
    result, *errors = await run(skip_a_break)
    assert result == 2
    assert all("rank 0 has ended its program after step 1, a part of which" in str(each) for each in errors)


def look_at_idle_ranks():
    model = torch.nn.Linear(1, 1)
    with aiocoll.elastic({"model": model}) as job:
        ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job))
        status = sys.executable, "-m", "aiocoll", "status", f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        for step in job.steps(1):
            with step:
                if len(x := step.share(torch.ones(1, 1))):
                    while not re.search("empty share|recv", shown := subprocess.check_output(status, text=True)):
                        pass
                    ddp(x).mean().backward()
    return shown if founder() == 0 else None


async def test_the_status_shows_the_wait_of_a_rank_with_no_rows_in_the_programs_words():
    shown, *_ = await run(look_at_idle_ranks)
    assert "a step with an empty share" in shown and "recv" not in shown
