"""torch's own DDP, its hooks and its calls on `aiocoll.torch.process_group`. training_chaos.py has more of it."""

import contextlib
import copy
import os
import signal

import pytest
from elastic.forked import founder, run, run_with_replacement

import aiocoll

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

from aiocoll.torch import batches, process_group  # noqa: E402


def build():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 1))
    model.register_buffer("unsaved", torch.rand(3), persistent=False)
    return model, torch.optim.SGD(model.parameters(), 0.02)


def die_in_backward(_):
    os.kill(os.getpid(), signal.SIGKILL)


def train(hook):
    (model, optimizer), x = build(), torch.randn(31, 16, generator=torch.Generator().manual_seed(0))
    with aiocoll.elastic({"model": model, "optimizer": optimizer}, min_size=3) as job:
        cap = 0.0001 if hook == "fp16" else 25  # on a CPU, PowerSGD's callbacks would race with the next bucket
        ddp = DistributedDataParallel(model, process_group=process_group(job), bucket_cap_mb=cap)
        if hook == "fp16":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif hook == "PowerSGD":
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=3, min_compression_rate=0.5)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        called, failures = torch.compile(ddp, backend="eager") if hook == "compiled" else ddp, 0
        for step in job.steps(30):
            if step.number == 6 and founder() == 2:
                model[0].weight.register_hook(die_in_backward)
            with step:
                rows = step.share(x)
                (called(rows) - rows[:, :1]).square().mean().backward()
            failures += not step.committed
            if step.committed:
                optimizer.step()
                optimizer.zero_grad()
            if job.group.rank == 0:  # alone, which would hang a plain DDP with buffers
                with torch.no_grad():
                    copy.deepcopy(ddp).eval()(x), ddp.eval()(x), ddp.train()
    loss = (model.eval()(x) - x[:, :1]).square().mean().item()
    return failures, loss, [each.tolist() for each in (*model.state_dict().values(), model.unsaved)]


@pytest.mark.parametrize("hook", ["fp16", "PowerSGD", "compiled"])
async def test_ddp_and_its_hooks_follow_the_job_through_a_death_in_backward(hook):
    first, second, newcomer = await run_with_replacement(train, hook)
    assert first == second and first[0] == 1 and first[1] < 0.3, first
    assert newcomer == (0, *first[1:])


def call_torch():
    seen = []
    with aiocoll.elastic({}) as job:
        assert process_group(job) is process_group(job) is dist.group.WORLD
        for step in job.steps(2):
            with step:
                if step.number == 1 and founder() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                dist.all_reduce(total := torch.ones(()))
                dist.broadcast(root := torch.tensor(founder()), src=0)
                dist.barrier()
            seen += [(dist.get_rank(), dist.get_world_size(), total.item(), root.item())] * step.committed
    seen.append(dist.get_rank())
    dist.destroy_process_group()
    return seen


async def test_it_becomes_torchs_default_group_whose_rank_and_size_follow_the_job():
    assert await run(call_torch) == ["killed", *([(rank + 1, 3, 3, 0), (rank, 2, 2, 1), rank] for rank in (0, 1))]


def go_wrong(how):
    model, _ = build()
    if how == "another group":
        dist.init_process_group("aiocoll", store=dist.HashStore(), rank=0, world_size=1)
    with aiocoll.elastic({"model": build()[0] if how == "another model" else model}) as job:
        process_group(job)
        ddp = DistributedDataParallel(model)
        for step in job.steps(1):
            with step:
                ddp(torch.ones(2, 15 if how == "shape" else 16)).sum().backward()


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("another model", "must be in the job's state"),
        ("another group", "Remove init_process_group"),
        ("shape", "shapes"),
    ],
)
async def test_the_programs_own_errors_are_raised(how, words):
    assert all(words in str(error) for error in await run(go_wrong, how, size=2))


def accumulate(way):
    """Two steps of 28 rows, with a death between them. Gives the summed gradient's error."""
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(3, 1).double(), torch.randn(2, 28, 3).double()
    expected = sum(torch.autograd.grad(model(each).square().mean(), model.weight)[0] for each in rows)
    with aiocoll.elastic({"model": model, "generator": torch.default_generator}, min_size=3) as job:
        process_group(job)
        ddp = DistributedDataParallel(model)
        for step, x in batches(job, rows.view(56, 3), 28):
            if step.number == 1 and founder() == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            with ddp.no_sync() if way == "round the step" and not step.number else contextlib.nullcontext(), step:
                for number, part in enumerate(x.tensor_split(4), 1):
                    with ddp.no_sync() if number < 4 else contextlib.nullcontext():
                        (ddp(part).square().mean() * len(part) / max(len(x), 1)).backward()
    return (model.weight.grad - expected).abs().max().item()


@pytest.mark.parametrize("way", ["as in the guide", "round the step"])
async def test_gradients_that_no_sync_has_kept_outlive_their_rank(way):
    assert await run_with_replacement(accumulate, way) == [pytest.approx(0, abs=1e-12)] * 3


def break_alone():
    with aiocoll.elastic({}) as job:
        process_group(job)
        for step in job.steps(3):
            with step:
                pass
            if founder() == 0:
                break
    with pytest.raises(RuntimeError, match="the job has ended"):
        dist.barrier()
    rank = dist.get_rank()
    dist.destroy_process_group()
    return rank


async def test_after_the_job_a_rank_that_has_left_is_not_rank_0_and_calls_are_refused():
    assert await run(break_alone, size=2) == [-1, 0]
