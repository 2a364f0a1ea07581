"""What matters only where a host has several GPUs."""

import asyncio
import gc
import os

import numpy as np
import pytest
from conformance import same
from nccl.rig import allow_many_devices, another_job, check_sum, values

import aiocoll
from aiocoll import AbortedError, DeviceError


async def close_groups(group, cupy):
    for breaks in False, True:
        twin, x = await group.dup(), cupy.asarray(values(group.rank))
        await check_sum(twin, cupy)
        await (twin.recv(x, 0) if group.rank else twin.send(x, 1))
        if breaks:
            work = twin.all_reduce(x[: 1 + group.rank])
            await asyncio.gather(work, return_exceptions=True)
            del work
        await twin.close()
        del twin
        await asyncio.to_thread(gc.collect)  # in a thread with no current device
    return sorted(cupy._rules.contexts)


async def test_closing_a_group_opens_no_context_on_another_device(on_standin):
    assert await on_standin(close_groups, 2) == [[0], [1]]


async def use_partitions(group, cupy):
    cupy.cuda._buses[:] = [0, 0, 1, 1]
    await check_sum(group, cupy)


async def test_two_partitions_of_one_gpu_are_two_devices(on_standin):
    await on_standin(use_partitions, 2)


async def move_blocks(group, cupy):
    import cupy.cuda.nccl as nccl

    os.environ["NCCL_ALGO"], launches = "NVLS", []
    for order in [0, 1, 2], [0, 2, 1], [2, 0, 1]:
        part = await group.new_group(order)
        blocks = await part.all_gather(cupy.asarray(values(part.rank)))
        same(blocks.get().reshape(3, -1), np.stack([values(rank) for rank in range(3)]))
        launches.append(nccl._launches[-1])
        block = await part.reduce_scatter(cupy.asarray(values(part.rank, 6)))
        same(block.get(), values(5, 6).reshape(3, 2)[part.rank])
    assert launches == [["allGather"], ["broadcast"] * 3, ["broadcast"] * 3]


async def test_blocks_are_in_rank_order_whatever_the_order_of_the_gpus(on_standin):
    await on_standin(move_blocks, 3)


async def see_one_gpu(group, cupy):
    allow_many_devices(cupy)
    cupy.cuda._visible[:], os.environ["SLURM_JOB_ID"] = [group.rank], "7"
    async with another_job(group) as job:
        with pytest.raises((DeviceError, AbortedError), match="in place of --gpus-per-task, give srun --gpus-per-node"):
            await aiocoll.init(**job, device=0)


async def test_a_task_that_slurm_confines_to_one_gpu_is_told_how_to_launch(on_standin):
    await on_standin(see_one_gpu, 2)
