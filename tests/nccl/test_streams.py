"""A call follows the work that its caller had queued, waits for nothing else, and keeps its arrays just long enough."""

import gc
import weakref

import pytest
from conformance import same
from nccl.rig import check_sum, held, still_pending, values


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
