"""`dist.shrink_group` on the backend."""

import os
import signal

import pytest
from elastic.forked import Cluster, enter_replica, outcomes

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402

import aiocoll.torch  # noqa: E402, F401


def shrink(excluded, fate):
    enter_replica("aiocoll")
    dist.barrier()
    if (before := dist.get_rank()) == excluded:
        if fate != "leaves":
            os.kill(os.getpid(), fate)
        return dist.destroy_process_group()
    if fate == signal.SIGKILL:
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1))
    group = dist.shrink_group([excluded], shrink_flags=int(fate == signal.SIGSTOP))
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
