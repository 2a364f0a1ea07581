"""`dist.shrink_group` on the backend."""

import os
import signal
from datetime import timedelta
from unittest import mock

import pytest
from elastic.forked import Cluster, enter_replica, outcomes

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402

import aiocoll.torch  # noqa: E402
from aiocoll._runtime import shrinking  # noqa: E402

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
    store, meet = dist.distributed_c10d._get_default_store(), shrinking.Attempt.meet
    if (rank := dist.get_rank()) == late:
        store.wait(["shrunk 0" if late == 2 else "shrinking 0"])
    dist.broadcast(value := torch.tensor(7 if rank == 0 else 0), 0)

    def announce_and_meet(*args):
        store.set(f"shrinking {rank}", "")
        return meet(*args)

    if rank != 2:
        with (
            mock.patch.object(shrinking.Attempt, "meet", announce_and_meet),
            mock.patch.object(shrinking, "CATCH_UP", 600),
        ):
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
    works = []
    if (rank := dist.get_rank()) != 2 and not blocked:
        works += dist.all_reduce(torch.ones(1), async_op=True), dist.irecv(torch.ones(1), 2)
    until_all_are_here()
    if rank == 2:
        signal.pause()
    if rank == 1 and blocked:
        with pytest.raises(aiocoll.AbortedError, match=r"shrink_group\(\) aborted it"):
            dist.all_reduce(torch.ones(1))
    dist.shrink_group([2], shrink_flags=ABORT)
    for work in works:
        with pytest.raises(RuntimeError, match=r"closed|aborted"):
            work.wait()
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    return total.item()


@pytest.mark.parametrize("blocked", [False, True], ids=["in flight", "blocking another rank"])
async def test_aborting_ends_calls_that_wait_for_a_hung_rank(blocked):
    async with Cluster() as cluster:
        assert await outcomes(cluster.start_replica(3, abort_stuck_calls, blocked)[:2]) == [2, 2]


def shrink_with_timeout(seconds):
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=seconds)
    return dist.shrink_group([3], pg_options=options)


def try_again():
    """Rank 0 gives up twice before the others come, and rank 1 once."""
    enter_replica("aiocoll")
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    until_all_are_here()
    if rank == 3:
        signal.pause()
    for _ in range(2 - rank):
        with pytest.raises(aiocoll.InitTimeoutError, match=r"2 did not come to shrink_group\(\[3\]\) within 0.05 s"):
            shrink_with_timeout(0.05)
    store.set(f"gave up {rank}", "")
    store.wait(["gave up 0", "gave up 1"])
    dist.shrink_group([3])
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    return total.item()


async def test_a_shrink_that_has_timed_out_can_be_tried_again():
    async with Cluster() as cluster:
        assert await outcomes(cluster.start_replica(4, try_again)[:3]) == [3, 3, 3]


def give_up_once_all_have_come():
    enter_replica("aiocoll")
    if (rank := dist.get_rank()) == 2:
        signal.pause()
    store, form = dist.distributed_c10d._get_default_store(), shrinking.form

    def fail_on_rank_1(*args):
        if rank == 0:
            store.set("forming", "")
            return form(*args)
        store.wait(["forming"])
        raise OSError("no room")

    cause = "no room" if rank else r"rank 1 gave up on shrink_group\(\[2\]\)"
    with mock.patch.object(shrinking, "form", fail_on_rank_1), pytest.raises(Exception, match=cause):
        dist.shrink_group([2])
    size = dist.shrink_group([2]).size()
    dist.destroy_process_group()
    return size


async def test_a_rank_that_gives_up_after_all_have_come_is_named_at_once():
    async with Cluster() as cluster:
        assert await outcomes(cluster.start_replica(3, give_up_once_all_have_come)[:2]) == [2, 2]


def shrink_a_subgroup_and_the_world():
    enter_replica("aiocoll")
    rank, group, seen = dist.get_rank(), dist.new_group([1, 2, 3]), []
    if rank >= 2:
        group = dist.shrink_group([0], group=group)
        dist.broadcast(root := torch.tensor(rank), src=2, group=group)
        seen += dist.get_process_group_ranks(group), dist.get_rank(group), root.item()
    until_all_are_here()
    for _ in range(min(rank, 2)):
        dist.shrink_group([0])
        seen.append(dist.get_process_group_ranks(dist.group.WORLD))
    dist.destroy_process_group()
    return seen


async def test_a_shrunk_group_knows_its_global_ranks():
    async with Cluster() as cluster:
        seen = await outcomes(cluster.start_replica(4, shrink_a_subgroup_and_the_world))
    assert seen == [[], [[0, 1, 2]], *([[2, 3], rank, 2, [0, 1, 2], [0, 1]] for rank in (0, 1))]


def shrink_twins():
    enter_replica("aiocoll")
    groups, totals = [dist.new_group([0, 1, 2]) for _ in range(2)], []
    until_all_are_here()
    if dist.get_rank() < 2:
        for group in [dist.shrink_group([2], each) for each in groups]:
            dist.all_reduce(total := torch.ones(()), group=group)
            totals.append(total.item())
    dist.destroy_process_group()
    return totals


async def test_two_groups_of_the_same_ranks_both_shrink():
    async with Cluster() as cluster:
        assert await outcomes(cluster.start_replica(3, shrink_twins)) == [[2, 2], [2, 2], []]
