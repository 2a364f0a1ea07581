"""`dist.shrink_group` on the backend."""

import os
import signal
from unittest import mock

import pytest
from elastic.forked import Cluster, enter_replica, outcomes

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402

import aiocoll.torch  # noqa: E402
from aiocoll._runtime import new_groups  # noqa: E402

ABORT = dist.distributed_c10d.SHRINK_ABORT


def until_all_are_here():
    """A barrier in the store. One in the group would fail on a slower rank if a quicker one then died."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"here {dist.get_rank()}", "")
    store.wait([f"here {rank}" for rank in range(dist.get_world_size())])


def shrink(excluded, fate):
    enter_replica("aiocoll")
    dist.barrier()
    until_all_are_here()
    if (before := dist.get_rank()) == excluded:
        if fate != "leaves":
            os.kill(os.getpid(), fate)
        return dist.destroy_process_group()
    if fate == signal.SIGKILL:
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1))
    group = dist.shrink_group([excluded], shrink_flags=ABORT if fate == signal.SIGSTOP else 0)
    work = dist.all_reduce(total := torch.tensor(float(before)), async_op=True)
    assert work.wait() and work.is_completed() and group is dist.group.WORLD
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=dist.new_group([0, 1]))
    model(torch.tensor([float(before)])).backward()
    seen = dist.get_rank(), dist.get_world_size(), total.item(), model.module.weight.grad.item()
    dist.destroy_process_group()
    return seen


@pytest.mark.parametrize(("excluded", "fate"), [(0, signal.SIGKILL), (1, signal.SIGSTOP), (2, "leaves")])
async def test_the_other_ranks_go_on_without_one_that_is_dead_hung_or_alive(excluded, fate):
    async with Cluster() as cluster:
        ranks = cluster.start_replica(3, shrink, excluded, fate)
        del ranks[excluded]
        assert await outcomes(ranks) == [(rank, 2, 3 - excluded, (3 - excluded) / 2) for rank in (0, 1)]


def abort_ahead_of(late):
    """Rank 0's broadcast has gone. Rank `late` takes it once rank 0 is shrinking or, if it is excluded, has shrunk."""
    enter_replica("aiocoll")
    dist.barrier()
    store, meet = dist.distributed_c10d._get_default_store(), new_groups._meet
    if (rank := dist.get_rank()) == late:
        store.wait(["shrunk 0" if late == 2 else "shrinking 0"])
    dist.broadcast(value := torch.tensor(7 if rank == 0 else 0), 0)

    def announce_and_meet(*args):
        store.set(f"shrinking {rank}", "")
        return meet(*args)

    if rank != 2:
        with mock.patch.multiple(new_groups, _meet=announce_and_meet, CATCH_UP=600):
            dist.shrink_group([2], shrink_flags=ABORT)
        store.set(f"shrunk {rank}", "")
    dist.destroy_process_group()
    return value.item()


@pytest.mark.parametrize("late", [1, 2], ids=["kept", "excluded"])
async def test_aborting_spares_the_last_call_of_a_rank_that_is_a_moment_behind(late):
    async with Cluster() as cluster:
        assert await outcomes(cluster.start_replica(3, abort_ahead_of, late)) == [7, 7, 7]


def abort_stuck_calls(blocked):
    """Rank 2 is hung in its own code, so that its engine still answers."""
    enter_replica("aiocoll")
    if dist.get_rank() == 2:
        signal.pause()
    aborted = pytest.raises(aiocoll.AbortedError, match=r"shrink_group\(\) aborted it")
    if not blocked:
        work = dist.all_reduce(torch.ones(1), async_op=True)
    elif dist.get_rank() == 1:
        with aborted:
            dist.all_reduce(torch.ones(1))
    dist.shrink_group([2], shrink_flags=ABORT)
    if not blocked:
        with aborted:
            work.wait()
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    return total.item()


@pytest.mark.parametrize("blocked", [False, True], ids=["in flight", "blocking another rank"])
async def test_aborting_ends_calls_that_wait_for_a_hung_rank(blocked):
    async with Cluster() as cluster:
        assert await outcomes(cluster.start_replica(3, abort_stuck_calls, blocked)[:2]) == [2, 2]
