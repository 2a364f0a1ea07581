"""`init` and `elastic` in programs that have no event loop."""

import asyncio
import os
import signal
import threading

import numpy as np
import pytest
from elastic.forked import Cluster, founder, outcomes, run, run_with_replacement, say

import aiocoll


def use_a_group():
    with aiocoll.init() as group:
        assert asyncio._get_running_loop() is None and group.blocking is group and group.admit() is group
        with group.split(group.rank // 2) as part, group.dup() as dup:
            sums = group.all_reduce(np.ones(2)).tolist(), part.all_reduce(1), dup.all_gather_object(group.rank)
        tickets = group.all_reduce(group.store.add("tickets", 1))
        return sums, tickets, group.agree(group.rank != 1), len(group.members), group.stats()["calls_failed"]


async def test_a_plain_with_gives_a_group_whose_methods_all_wait():
    assert await run(use_a_group) == [(([3, 3], size, [0, 1, 2]), 6, False, 3, 0) for size in (2, 2, 1)]


def recover_by_hand():
    with aiocoll.init() as group:
        group.store.barrier("entered", group.rank, 3)  # one in the group could still fail on a slower rank
        if group.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert isinstance(group.wait_broken(), aiocoll.PeerLostError)
        return group.recover().all_reduce(1)


async def test_such_a_group_recovers():
    assert await run(recover_by_hand) == [2, "killed", 2]


def test_a_blocking_group_has_all_that_a_group_has_and_so_have_jobs_and_steps(port):
    with aiocoll.elastic({}, init_method=f"tcp://127.0.0.1:{port}", rank=0, world_size=1) as job:
        for kind, blocking in (aiocoll.Group, job.group), (aiocoll.Job, job), (aiocoll.Step, next(job.steps())):
            assert {name for name in dir(kind) if not name.startswith("_")} <= set(dir(blocking))


async def test_a_plain_with_inside_a_loop_says_what_to_write(port):
    with (
        pytest.raises(RuntimeError, match="use `async with`"),
        aiocoll.init(f"tcp://127.0.0.1:{port}", rank=0, world_size=1),
    ):
        pass


def count(folder):
    state = {"sum": 0, "w": np.zeros(2)}
    with aiocoll.elastic(state, checkpoint=folder, min_size=3) as job:
        for step in job.steps(6):
            with step as group:
                state["w"] += 1  # which a failed step undoes
                if step.number == 3 and founder() == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                total = group.all_reduce(sum(step.share(range(10))))
            if step.committed:
                state["sum"] += total
                job.save()
    return state["sum"], state["w"].tolist(), job.step, job.left, job.group.size


async def test_steps_count_once_and_a_newcomer_gets_the_state(tmp_path):
    assert await run_with_replacement(count, tmp_path) == [(270, [6, 6], 6, False, 3)] * 3
    assert aiocoll.load_checkpoint(tmp_path)[1]["sum"] == 270


def wait_for_a_rank_that_never_comes(exception):
    def handler(*_):
        raise exception

    if exception is not KeyboardInterrupt:
        signal.signal(signal.SIGINT, handler)
    try:
        with aiocoll.elastic({}) as job:
            if job.group.rank:
                job.group.wait_broken()
                return "told"
            threading.Timer(0.05, say, ["waiting"]).start()
            next(job.steps())
    except exception:
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("aiocoll")]


@pytest.mark.parametrize("exception", [KeyboardInterrupt, SystemExit, TimeoutError])
async def test_what_a_signal_raises_ends_a_wait_and_the_job(exception):
    async with Cluster() as cluster:
        ranks = cluster.found(2, wait_for_a_rank_that_never_comes, exception)
        await ranks[0].hear()
        ranks[0].signal(signal.SIGINT)
        assert await outcomes(ranks) == [[], "told"]


def skip_backward_and_then_wait():
    import torch

    from aiocoll.torch import average_gradients

    model = torch.nn.Linear(1, 1, bias=False)
    with aiocoll.elastic({"model": model}) as job, average_gradients(job, model) as gradients:
        for step in job.steps(1):
            with step as group:
                if len(rows := step.share(torch.tensor([[2.0], [4.0]]))):
                    model(rows).mean().backward()
                    gradients.wait()
                group.barrier()
    return model.weight.grad.item()


async def test_a_rank_with_no_rows_may_skip_the_averaging_and_block_in_another_call():
    pytest.importorskip("torch")
    assert await run(skip_backward_and_then_wait) == [3.0] * 3
