"""A call follows the work that its caller had queued, waits for nothing else, and keeps its arrays just long enough."""

import contextlib
import gc
import logging
import weakref

import numpy as np
import pytest
from conformance import same
from nccl.rig import check_sum, held, still_pending, until, values

from aiocoll import AbortedError
from aiocoll._api.detached import DetachedCalls
from aiocoll._nccl.device import Device
from aiocoll._nccl.operation import GpuOperation


class Foreign:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


async def race(group, cupy):
    await check_sum(group, cupy)
    total, own = values(0) + values(1), cupy.asarray(values(group.rank))
    side = cupy.cuda.Stream(non_blocking=True)
    for stream, foreign in (cupy.cuda.Stream.null, False), (side, False), (side, True):
        x = cupy.asarray(values(9))
        cupy.cuda.Stream.null.synchronize()
        with held(cupy, stream):
            with stream:
                cupy.copyto(x, own)
                work = Foreign(x) if foreign else group.all_reduce(x)
            if foreign:  # called from the default stream: only the interface tells of the producer
                work = group.all_reduce(work)
            assert await still_pending(work)
        await work
        with cupy.cuda.Stream(non_blocking=True):
            same(x.get(), total)

    with held(cupy, cupy.cuda.Stream.null), side:
        await group.all_reduce(own)
    same(own.get(), total)

    with held(cupy, side), side:
        x = Foreign(own)
        reference, work = weakref.ref(x), group.all_reduce(x, out=cupy.empty(own.shape, own.dtype))
        del x
        gc.collect()
        assert reference() is not None
    same((await work).get(), 2 * total)
    assert reference() is None


async def test_a_call_follows_its_producer_and_no_other_stream(on):
    await on(race, 2)


async def race_with_torch(group, cupy):
    import torch

    await check_sum(group, cupy)
    own = torch.from_numpy(values(group.rank)).to(torch.device("cuda", cupy.cuda.Device().id))
    x, side = torch.zeros_like(own), torch.cuda.Stream(own.device)
    torch.cuda.synchronize()
    with held(cupy, cupy.cuda.Stream.from_external(side)), torch.cuda.stream(side):
        x.copy_(own)
        work = group.all_reduce(x)
        assert await still_pending(work)
    same((await work).cpu().numpy(), values(0) + values(1))


async def test_cuda_call_follows_torchs_current_stream(on_cuda):
    pytest.importorskip("torch")
    await on_cuda(race_with_torch, 2)


def starter(group, cupy):
    """Starts calls as the torch backend does. CuPy's current stream stands for torch's, so that this needs no torch."""
    Device.torch_stream = lambda self: cupy.cuda.get_current_stream().ptr
    return DetachedCalls(group._dispatcher, orders_streams=True)


async def follow_a_call(group, cupy):
    calls, side, other = starter(group, cupy), *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for hold in (
        contextlib.nullcontext(),
        held(cupy, side),
    ):  # first without, since loading a kernel may wait for the GPU
        x, seen = cupy.asarray(values(group.rank)), cupy.asarray(values(9))
        cupy.cuda.Stream.null.synchronize()
        with hold as holding:
            with side:
                op = calls.all_reduce(x)
            op.wait(or_launch=True)
            with other:
                op.follow()
                cupy.copyto(seen, x)
            assert not (holding and (op.poll() or other.done))
        with other:
            same(seen.get(), values(0) + values(1))
        op.wait(60)
        assert op.poll() and op.error is None


async def test_a_stream_can_follow_a_call_that_has_yet_to_run(on):
    await on(follow_a_call, 2)


async def follow_a_call_that_is_aborted(group, cupy):
    calls, lines = starter(group, cupy), []
    logging.getLogger("aiocoll").addFilter(lambda record: lines.append(record.getMessage()))
    x, seen = cupy.asarray(values(group.rank))[::2], cupy.asarray(values(9))[::2]
    calls.all_reduce(x).wait(60)
    cupy.copyto(seen, x)
    with held(cupy, cupy.cuda.get_current_stream()) if group.rank else contextlib.nullcontext():
        (op := calls.all_reduce(x)).wait(or_launch=True)
        op.follow()
        cupy.copyto(seen, x)
        await group.store.barrier("followed", group.rank, 2)
        group.abort("enough")
        await until(lambda: lines)
    assert np.isnan(seen.get()).all()
    assert "whose wait() had returned" in lines[0] and "enough" in lines[0]
    for each in op, calls.all_reduce(x):
        each.wait(60)
        assert each.poll() and isinstance(each.error, AbortedError)


async def test_what_follows_an_aborted_call_reads_nan_and_the_next_call_fails(on):
    await on(follow_a_call_that_is_aborted, 2)


async def capture(group, cupy):
    await check_sum(group, cupy)
    x, side, recording = cupy.asarray(values(0)), *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with held(cupy, side), side:
        work = group.all_reduce(x)
        with recording:
            recording.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            assert await still_pending(work)
            recording.end_capture()  # which raises if the launcher has disturbed it
    same((await work).get(), 2 * values(0))


async def test_cuda_graph_is_not_disturbed_by_a_call_in_flight(on_cuda):
    await on_cuda(capture, 2)


async def launch_before_the_hand_over(group, cupy):
    operation, called = GpuOperation.__new__(GpuOperation), []
    operation.mark_launched(None)
    operation.when_launched(lambda: called.append(True))
    assert called


async def test_whoever_finds_a_call_launched_completes_its_future(on_standin):
    await on_standin(launch_before_the_hand_over, 1)
