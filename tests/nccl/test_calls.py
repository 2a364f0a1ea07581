"""Every call gives the right answer, for every dtype, reduction and layout."""

import asyncio
import functools
import operator
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from conformance import UFUNCS, Checks, check_every_call, same
from nccl.rig import another_job, check_sum, is_stand_in, values

import aiocoll
from aiocoll._nccl import launch

get = operator.methodcaller("get")


async def conform(group, cupy):
    def strided(x):
        return cupy.asarray(np.stack([x, np.zeros_like(x)], axis=-1))[(slice(None),) * x.ndim + (0,)]

    await check_every_call(group, cupy.asarray, get, lengths=(0, 1, 5, 70_001), dtypes=["float32"])
    await check_every_call(group, strided, get, lengths=[13], dtypes=["int64", "int16"], ops=["sum", "bxor"])


@pytest.mark.parametrize("size", [1, 2, 4])
async def test_every_call_conforms(on, size):
    await on(conform, size)


async def refuse_what_only_the_cpu_has(group, cupy):
    x = cupy.asarray(np.ones(2))
    for call, name in [
        (lambda: group.scan(x), "scan"),
        (lambda: group.exscan(x), "exscan"),
        (lambda: group.all_gather(x, counts="auto"), "all_gather that finds its own counts"),
        (lambda: group.all_to_all(x, send_counts=[1, 1]), "all_to_all that finds its own counts"),
    ]:
        with pytest.raises(NotImplementedError, match=f"^{name} is unsupported for arrays on a GPU"):
            call()
    assert await group.all_reduce(1.5) == 3 and get(await group.all_reduce(x)).tolist() == [2, 2]


async def test_what_only_the_cpu_has_is_refused_by_name(on):
    await on(refuse_what_only_the_cpu_has, 2)


async def reduce_every_way(group, cupy):
    launch.FOLD_BYTES = 64  # several pieces, the last one short
    ordered, bitwise = ["sum", "prod", "min", "max"], ["band", "bor", "bxor"]
    whole = ["bool", *(f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64))]
    table = dict.fromkeys(whole, ordered + bitwise) | dict.fromkeys(["complex64", "complex128"], ("sum", "avg", "prod"))
    table |= dict.fromkeys(["float16", ml_dtypes.bfloat16, "float32", "float64"], (*ordered, "avg"))
    for dtype, ops in table.items():
        for op in ops:
            await Checks(group, cupy.asarray, get, 11, dtype, root=1).reductions(op)

    for dtype in "float16", ml_dtypes.bfloat16, "float32", "float64":
        rows = [[np.nan, 1, -2, -np.inf, 3, -1, 5, np.nan], [1, -np.nan, -3, 0, np.inf, 0.5, 6, -np.inf]]
        inputs = np.array(rows).astype(dtype)
        for op in "min", "max":
            result = get(await group.all_reduce(cupy.asarray(inputs[group.rank]), op)).astype(float)
            assert np.array_equal(result, UFUNCS[op].reduce(np.array(rows)), equal_nan=True)

    for dtype in "int16", "uint16":
        inputs = np.array([[32767, -32768, -1], [32767, -5, 2]]).astype(dtype)
        for op in ordered:
            result = await group.all_reduce(cupy.asarray(inputs[group.rank]), op)
            same(get(result), functools.reduce(UFUNCS[op], inputs))


async def test_what_nccl_lacks_is_built_and_nan_survives(on):
    await on(reduce_every_way, 2)


class ByInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


class ByDLPack:
    def __init__(self, array):
        self.__dlpack__, self._device = array.__dlpack__, array.__dlpack_device__()

    def __dlpack_device__(self):
        return self._device


async def use_odd_arrays(group, cupy):
    rank, grids = group.rank, np.arange(24.0).reshape(2, 3, 4)
    x = cupy.asarray(grids[1].T.copy()).T if rank else cupy.asarray(grids[0])
    same(get(await group.all_reduce(x)), grids.sum(0))

    table = cupy.asarray(grids[rank])
    await group.all_reduce(table[::-1, 1])
    expected = grids[rank].copy()
    expected[:, 1] = grids.sum(0)[:, 1]
    same(get(table), expected)

    whole = cupy.asarray(grids * (np.arange(2) == rank)[:, None, None])
    same(get(await group.all_gather(whole[rank], out=whole)), grids)
    same(get(await group.reduce_scatter(whole, out=whole[rank])), 2 * grids[rank])
    x = cupy.asarray(grids + 100 * rank)
    same(get(await group.all_to_all(x, out=x)), np.stack([grids[rank], grids[rank] + 100]))

    for kind in ByInterface, ByDLPack:
        x = cupy.asarray(values(rank))
        await group.all_reduce(kind(x))
        same(get(x), values(0) + values(1))
    frozen = ByInterface(x)
    frozen.__cuda_array_interface__["data"] = x.data.ptr, True
    with pytest.raises(ValueError, match="read-only"):
        group.all_reduce(frozen)
    with pytest.raises(ValueError, match="must be in one place"):
        group.all_reduce([x, np.ones(3)])
    with pytest.raises(TypeError, match="a CuPy array inside an object"):
        group.all_gather_object({"x": x})

    await group.send(cupy.asarray(values(7)), rank)
    same(get(await group.recv(x, rank)), values(7))


async def test_orders_overlaps_and_foreign_arrays(on):
    await on(use_odd_arrays, 2)


async def pass_big_endian(group, cupy):
    with pytest.raises(TypeError, match="byte order"):
        group.all_reduce(cupy.empty(3, ">i4"))
    await check_sum(group, cupy)


async def test_a_big_endian_array_is_refused(on_standin):
    await on_standin(pass_big_endian, 1)


async def mix(group, cupy):
    arrays = [(cupy.asarray if index % 3 else np.asarray)(values(group.rank) + index) for index in range(30)]
    works = [group.all_reduce(x) for x in arrays]
    for index in reversed(range(30)):
        x = await works[index]
        same(get(x) if index % 3 else x, sum(values(rank) + index for rank in range(3)))

    x = cupy.asarray(values(group.rank))
    same(get(await asyncio.to_thread(group.blocking.broadcast, x, 2)), values(2))

    half, twin = await group.split(group.rank % 2), await group.dup()
    await asyncio.gather(check_sum(half, cupy), check_sum(twin, cupy))
    if group.rank:
        await check_sum(await group.new_group([2, 1]), cupy)


async def test_one_sequence_serves_cpu_and_gpu_and_groups_derive(on):
    await on(mix, 3)


async def start_with_device(group, cupy):
    async with another_job(group) as job:
        for options in {"device": cupy.cuda.Device().id}, {"backend": "nccl"}:
            async with aiocoll.init(**job, **options) as ready:
                assert list(ready._dispatcher.executor()._communicators._made) == [None]
                await check_sum(ready, cupy)
                assert await ready.all_reduce(np.ones(1)) == 2
            assert not getattr(cupy.cuda.nccl, "_alive", None)


async def test_init_with_a_device_makes_the_communicator_and_close_frees_it(on):
    await on(start_with_device, 2)


async def conform_with_tensors(group, cupy):
    import torch

    device = torch.device("cuda", cupy.cuda.Device().id)
    await check_every_call(group, lambda x: torch.from_numpy(x).to(device), lambda x: x.cpu().numpy(), lengths=(0, 50))
    weight = torch.nn.Parameter(torch.arange(12, dtype=torch.bfloat16, device=device).reshape(3, 4).T)
    await group.all_reduce(weight)
    assert weight.T.flatten().tolist() == list(range(0, 24, 2))


async def test_cuda_tensors_conform(on_cuda):
    pytest.importorskip("torch")
    await on_cuda(conform_with_tensors, 2)


async def average_alone(group, cupy):
    x = values(1, 4097)
    for call in group.all_reduce, group.reduce_scatter:
        same(get(await call(cupy.asarray(x), "avg", out=cupy.asarray(0 * x))), x)


async def test_the_average_of_one_rank_is_its_whole_array(on):
    await on(average_alone, 1)


async def start_with_nothing_to_move(group, cupy):
    counts = [2, 2, 0]
    whole = await group.gather(cupy.asarray(values(group.rank, counts[group.rank])), counts=counts)
    assert group.rank or get(whole).tolist() == [0, 1, 0, 2]


async def test_a_rank_with_nothing_to_move_still_helps_to_make_the_communicator(on):
    await on(start_with_nothing_to_move, 3)


async def call_from_a_new_thread(group, cupy):
    def call():
        results = [group.blocking.all_gather(each) for each in arrays]
        return results, 0 if is_stand_in(cupy) else cupy.cuda.driver.ctxGetCurrent()  # the stand-in looks by itself

    arrays = (x := cupy.asarray(values(group.rank))), ByDLPack(x), ByInterface(x)
    results, context = await asyncio.to_thread(call)
    assert context == 0
    for result in results:
        same(get(result), np.stack([values(0), values(1)]))


async def test_a_thread_that_has_chosen_no_device_gets_no_context(on):
    await on(call_from_a_new_thread, 2)


async def repeat_with_a_difference(group, cupy, tensors):
    put, fetch = cupy.asarray, get
    if tensors:
        import torch

        put, fetch = lambda x: torch.from_numpy(x).to(f"cuda:{cupy.cuda.Device().id}"), lambda x: x.cpu().numpy()

    rank, own = group.rank, values(group.rank, 8)
    for turn in range(3):
        same(fetch(await group.all_reduce(put(own + turn))), values(0, 8) + values(1, 8) + 2 * turn)
        same(fetch(await group.all_reduce(put(own), "max")), values(1, 8))
        same(fetch(await group.all_reduce(put(own.astype("int32")))), np.arange(0, 24, 3, "int32"))
        for root in range(2):
            same(fetch(await group.broadcast(put(own + turn), root)), values(root, 8) + turn)
        sent, received = await asyncio.gather(group.send(put(own + turn), 1 - rank), group.recv(put(own), 1 - rank))
        same(fetch(received), values(1 - rank, 8) + turn)
        assert sent is None
        await group.send(put(own + turn), rank)
        same(fetch(await group.recv(put(own), rank)), own + turn)

    wide = put(np.ones(16, np.float32))
    await group.all_reduce(wide[::2])
    assert fetch(wide).tolist() == [2, 1] * 8
    for other in own.reshape(2, 4), own.astype("int32"):
        twin = await group.dup()
        await twin.all_reduce(put(own))
        with pytest.raises(aiocoll.MismatchError):
            await twin.all_reduce(put(other if rank else own))


async def test_a_repeated_call_is_not_taken_for_one_that_resembles_it(on):
    await on(repeat_with_a_difference, 2, False)


async def test_the_same_with_cuda_tensors(on_cuda):
    pytest.importorskip("torch")
    await on_cuda(repeat_with_a_difference, 2, True)


async def repeat_without_the_long_way(group, cupy):
    await check_sum(group, cupy)
    with mock.patch("aiocoll._api.calls.bundle", None):
        await check_sum(group, cupy)


async def test_a_repeated_all_reduce_takes_the_shortcut(on):
    await on(repeat_without_the_long_way, 2)


async def pass_a_buffer_as_op(group, cupy):
    for x in np.ones(2), cupy.asarray(np.ones(2)):
        for call in group.all_reduce, functools.partial(group.all_reduce, out=x), group.reduce_scatter:
            with pytest.raises(TypeError, match="op must be a string, not ndarray"):
                call(x, np.ones(2))


async def test_a_second_array_in_the_place_of_op_is_named(on_standin):
    await on_standin(pass_a_buffer_as_op, 1)
