"""A call like an earlier one is launched from a recording, and by its caller if the launcher has nothing else to do."""

import asyncio
import os
import signal
import threading
from unittest import mock

import numpy as np
import pytest
from conformance import same
from nccl.rig import check_sum, held, still_pending, values

from aiocoll import AbortedError, DeviceError
from aiocoll._nccl.executor import NcclExecutor


async def repeat_each_call(group, cupy):
    rank, size, counts, kept = group.rank, group.size, [3, 0, 5], []

    def put(host):
        kept.append(x := cupy.asarray(np.float32(host)))  # so that no two turns have an address in common
        return x

    async def turn(number, in_place):
        def of(rank, length=8):
            return values(rank, length) + number

        total, start = sum(map(of, range(size))), sum(counts[:rank])
        same((await group.all_reduce(put(of(rank)))).get(), total)
        same((await group.all_reduce(x := put(of(rank)), out=put(of(9)))).get(), total)
        same(x.get(), of(rank))
        both = await group.all_reduce({"b": put(of(rank)), "a": put(of(rank, 3))})
        same(np.r_[both["a"].get(), both["b"].get()], np.r_[total[:3], total])
        same((await group.broadcast(put(of(rank)), 1)).get(), of(1))
        same((await group.reduce(put(of(rank)), 2)).get(), total if rank == 2 else of(rank))
        whole = put(np.tile(of(rank), size))
        block = whole[8 * rank :][:8] if in_place else put(of(rank))
        same((await group.all_gather(block, out=whole)).get(), np.concatenate([of(other) for other in range(size)]))
        joined = np.concatenate([of(other, count) for other, count in enumerate(counts)])
        same((await group.all_gather(put(of(rank, counts[rank])), counts=counts)).get(), joined)
        same((await group.reduce_scatter(put(of(rank)), counts=counts)).get(), total[start:][: counts[rank]])
        same((await group.all_to_all(put(of(rank, 3)))).get(), np.float32([of(each)[rank] for each in range(size)]))
        gathered = await group.gather(put(of(rank)))
        assert rank or gathered.get().tolist() == [of(other).tolist() for other in range(size)]
        _, got = await asyncio.gather(
            group.send(put(of(rank)), (rank + 1) % size), group.recv(put(of(9)), (rank - 1) % size)
        )
        same(got.get(), of((rank - 1) % size))

    for number, in_place in enumerate([True, False, False, True, False]):
        await turn(number, in_place)


async def test_repeated_calls_use_their_own_arrays(on):
    await on(repeat_each_call, 3)


def sum_until_launched_by_caller(group, cupy):
    """Whether that happens depends on when the peers come, so this tries until it has happened on a rank."""
    with mock.patch.object(NcclExecutor, "launch", autospec=True, side_effect=NcclExecutor.launch) as by_launcher:
        is_done = False
        while not is_done:
            by_launcher.reset_mock()
            x = group.blocking.all_reduce(cupy.asarray(values(group.rank)))
            same(x.get(), sum(map(values, range(group.size))))
            is_done = group.blocking.all_reduce(int(not by_launcher.called)) > 0


async def launch_in_the_caller(group, cupy):
    await check_sum(group, cupy)
    with mock.patch("aiocoll._nccl.executor.Launch", None):
        sum_until_launched_by_caller(group, cupy)


@pytest.mark.parametrize("size", [1, 2])
async def test_a_repeated_call_is_launched_by_its_caller(on, size):
    await on(launch_in_the_caller, size)


async def launch_behind_other_kernels(group, cupy):
    twin, side = await group.dup(), cupy.cuda.Stream(non_blocking=True)
    for each in group, twin:
        sum_until_launched_by_caller(each, cupy)
    x, y = cupy.asarray(values(0)), cupy.asarray(values(1))
    cupy.cuda.Stream.null.synchronize()
    with held(cupy, side):
        with side:
            first = group.all_reduce(x)
        second = twin.all_reduce(y)
        assert await still_pending(first, second)
    same((await first).get(), values(0))
    same((await second).get(), values(1))


async def test_a_callers_launch_follows_its_stream_and_the_other_groups_kernels(on):
    await on(launch_behind_other_kernels, 1)


async def fail_in_the_caller(group, cupy, step):
    import cupy.cuda.nccl as nccl

    sum_until_launched_by_caller(group, cupy)
    (communicator,) = nccl._alive
    setattr(communicator, step, True)
    with pytest.raises(DeviceError, match="NCCL_ERROR"):
        await check_sum(group, cupy)
    assert isinstance(await group.wait_broken(), AbortedError)
    await check_sum(await group.recover(), cupy)


@pytest.mark.parametrize("step", ["_dead", "_lost"], ids=["launching", "verifying"])
async def test_an_error_in_the_callers_launch_is_the_calls_error(on_standin, step):
    await on_standin(fail_in_the_caller, 1, step)


async def call_from_threads(group, cupy):
    device, groups = cupy.cuda.Device(), [await group.dup() for _ in range(3)]

    def keep_summing(each):
        device.use()
        with cupy.cuda.Stream(non_blocking=True):
            for turn in range(30):
                x = each.blocking.all_reduce(cupy.asarray(values(group.rank) + turn))
                same(x.get(), values(0) + values(1) + 2 * turn)

    await asyncio.gather(*(asyncio.to_thread(keep_summing, each) for each in groups))


async def test_threads_take_turns_at_launching(on):
    await on(call_from_threads, 2)


async def call_from_a_handler(group, cupy):
    twin, x, y, handled = await group.dup(), cupy.ones(4), cupy.ones(4), threading.Semaphore(0)
    twin.blocking.all_reduce(y)
    signal.signal(signal.SIGUSR1, lambda *_: (twin.blocking.all_reduce(y, timeout=10), handled.release()))

    def signal_often():
        for _ in range(300):
            os.kill(os.getpid(), signal.SIGUSR1)
            assert handled.acquire(timeout=20)

    signalling = asyncio.ensure_future(asyncio.to_thread(signal_often))
    while not signalling.done():
        await group.all_reduce(x)
    await signalling


async def test_cuda_signals_handler_can_wait_for_the_gpu_wherever_it_interrupts_a_call(on_cuda):
    await on_cuda(call_from_a_handler, 1)
