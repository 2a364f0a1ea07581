import array
import asyncio
from datetime import timedelta

import ml_dtypes
import numpy as np
import pytest
from conformance import same, sample

from aiocoll import _engine
from aiocoll._model.states import objects
from aiocoll.testing import ranks, run_in_loop


async def test_gaps_in_a_view_are_untouched(transport):
    async def rank(group):
        table = sample(group.rank, (50_000, 3), "int64")
        expected = table.copy()
        expected[:, 0] = sum(sample(rank, (50_000, 3), "int64")[:, 0] for rank in range(2))
        await group.all_reduce(table[:, 0])
        same(table, expected)

    await run_in_loop(rank, 2, transport=transport)


async def test_a_shape_seen_before_is_still_checked():
    async with ranks(1) as (group,):
        x = np.arange(4.0)
        await group.all_reduce(x)
        await group.all_reduce([x, x.copy()])
        with pytest.raises(ValueError, match="overlaps itself"):
            group.all_reduce(np.lib.stride_tricks.as_strided(x, (4,), (0,)))
        wide = np.arange(6.0)
        with pytest.raises(ValueError, match="overlap in memory"):
            group.all_reduce([wide[:4], wide[2:]])
        for _ in range(2):
            assert (await group.all_reduce(x, out=np.empty(4))).tolist() == (await group.all_gather(x))[0].tolist()
        assert (await group.all_reduce(wide[:4], out=wide[2:])).tolist() == [0, 1, 2, 3]
        x.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            group.all_reduce(np.ones(4), out=x)
        with pytest.raises(ValueError, match="read-only"):
            group.all_reduce(x)


@pytest.mark.parametrize("shape", [(0,), (1, 0, 2), (), (1,)])
async def test_empty_and_scalar_shapes(shape, transport):
    async def rank(group):
        same(await group.all_reduce(np.full(shape, group.rank)), np.full(shape, 6))
        same(await group.all_gather(np.full(shape, group.rank)), np.stack([np.full(shape, r) for r in range(4)]))
        if shape:
            same(await group.reduce_scatter(np.ones(shape)), np.array_split(np.full(shape, 4.0), 4)[group.rank])

    await run_in_loop(rank, 4, transport=transport)


@pytest.mark.parametrize("length", [1, 100_000])
async def test_bfloat16_is_rounded_once_through_shared_memory(length):
    results = await run_in_loop(lambda g: g.all_reduce(np.full(length, [256, 1, 1][g.rank], ml_dtypes.bfloat16)), 3)
    assert all((x == 258).all() for x in results)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
async def test_every_narrow_float_is_reduced_as_in_float32(dtype, op):
    every = np.arange(2**16 + 3).astype(np.uint16).view(dtype)
    inputs = [every, np.random.default_rng(0).permutation(every)]
    ufunc = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}[op]
    with np.errstate(all="ignore"):
        expected = ufunc(*(x.astype("float32") for x in inputs)).astype(dtype).astype("float32")
        portable = np.empty_like(every)
        _engine.reduce_portably(np.dtype(dtype).name, op, inputs, portable, 1)
        for x in portable, *await run_in_loop(lambda group: group.all_reduce(inputs[group.rank].copy(), op), 2):
            np.testing.assert_array_equal(x.astype("float32"), expected)


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
async def test_nan_survives_from_any_rank(op, dtype, transport):
    async def rank(group):
        x = np.arange(400, dtype=dtype)
        x[group.rank :: 4] = np.nan
        return await group.all_reduce(x, op)

    for x in await run_in_loop(rank, 3, transport=transport):
        assert np.array_equal(np.isnan(x), np.arange(400) % 4 < 3)


async def test_signed_integers_compare_and_wrap_as_in_numpy():
    inputs = np.array([[-128, 127, -5], [-1, 1, 100]], "int8")

    async def rank(group):
        return [(await group.all_reduce(inputs[group.rank].copy(), op)).tolist() for op in ("sum", "prod", "min")]

    assert await run_in_loop(rank, 2) == [[[127, -128, 95], [-128, 127, 12], [-128, 1, -5]]] * 2


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, "S3", "M8[s]", [("a", "i2"), ("b", "f8")], "longdouble"])
async def test_any_fixed_size_dtype_moves_unchanged(dtype):
    raw = np.random.default_rng(0).bytes(np.dtype(dtype).itemsize * 50_001)

    async def rank(group):
        x = np.frombuffer(bytearray(len(raw) if group.rank else raw), dtype)
        return (await group.broadcast(x)).tobytes()

    assert await run_in_loop(rank, 2) == [raw, raw]


@pytest.mark.parametrize("length", [6, 300_000])
async def test_inputs_may_overlap_outputs(length, transport):
    async def rank(group):
        inputs = [sample(rank, (3, length), "int64") for rank in range(3)]
        own, total = inputs[group.rank], sum(inputs)
        out = own.copy()
        same(await group.all_gather(out[group.rank], out=out), np.stack([x[r] for r, x in enumerate(inputs)]))
        out = own.copy()
        same(await group.all_gather(out[0], out=out), np.stack([x[0] for x in inputs]))
        for row in group.rank, 0:
            x = own.copy()
            same(await group.reduce_scatter(x, out=x[row]), total[group.rank])
        x = own.copy()
        same(await group.all_to_all(x, out=x), np.stack([x[group.rank] for x in inputs]))
        x = own.copy()
        same(await group.all_reduce(x, out=x), total)
        x = own.copy()
        same(await group.all_reduce(x, out=x[::-1]), total)
        x = own.copy()
        await group.all_reduce([x[0], x[1]], out=[x[1], x[2]])
        same(x[1:], total[:2])

    await run_in_loop(rank, 3, transport=transport)


async def test_dicts_pair_by_key_and_tied_weights_are_reduced_once():
    async def rank(group):
        results = []
        for _ in range(2):
            shared = np.arange(3.0) + group.rank
            items = [("in", shared), ("out", shared), ("a", np.array([1, 2])), ("b", np.array([10, 20]))]
            state = await group.all_reduce(dict(items[:: -1 if group.rank else 1]))
            results.append({key: value.tolist() for key, value in state.items()})
        return results

    assert await run_in_loop(rank, 2) == [[{"in": [1, 3, 5], "out": [1, 3, 5], "a": [2, 4], "b": [20, 40]}] * 2] * 2


async def test_a_list_of_mixed_dtypes_is_right_when_repeated():
    async def rank(group):
        for step in range(3):
            arrays = [np.full(i, i + step, ("int8", "float64", "float32")[i % 3]) for i in range(20)]
            await group.all_reduce(arrays)
            assert [x.tolist() for x in arrays] == [[2 * (i + step)] * i for i in range(20)]
        assert await group.all_reduce([]) == []

    await run_in_loop(rank, 2)


class OnlyDlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


async def test_buffers_dlpack_and_read_only_inputs():
    async def rank(group):
        assert await group.all_reduce(array.array("d", [1, group.rank])) == array.array("d", [2, 1])
        assert await group.broadcast(b"abc" if group.rank == 0 else bytearray(3)) == b"abc"
        assert (await group.all_gather(OnlyDlpack(np.array(group.rank)))).tolist() == [0, 1]
        assert (await group.all_gather(np.float32(group.rank))).tolist() == [0, 1]
        assert (await group.all_reduce(np.broadcast_to(2.0, 3), out=np.empty(3))).tolist() == [4, 4, 4]

    await run_in_loop(rank, 2)


async def test_jax_arrays_are_inputs_and_give_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")

    async def rank(group):
        x = jnp.arange(2, dtype="bfloat16") + group.rank
        gathered = await group.all_gather(x)
        assert type(gathered) is type(x) and gathered.tolist() == [[0, 1], [1, 2]]
        with pytest.raises(ValueError, match="read-only"):
            group.recv(x, 0)

    await run_in_loop(rank, 2)


async def test_parameters_channels_last_and_bfloat16_tensors():
    torch = pytest.importorskip("torch")

    async def rank(group):
        image = torch.arange(120.0).reshape(2, 3, 4, 5)
        weight = torch.nn.Parameter(
            image.clone(memory_format=(torch.contiguous_format, torch.channels_last)[group.rank])
        )
        assert await group.all_reduce(weight) is weight and torch.equal(weight, 2 * image)
        weight.untyped_storage().resize_(0)  # still allowed, as FSDP needs
        with pytest.raises(ValueError, match="no memory"):
            group.all_reduce(weight)
        gathered = await group.all_gather(torch.tensor([group.rank + 0.5], dtype=torch.bfloat16))
        assert gathered.dtype == torch.bfloat16 and gathered.tolist() == [[0.5], [1.5]]
        mixed = await group.all_reduce(torch.ones(2) if group.rank else np.ones(2, "float32"))
        assert mixed.tolist() == [2, 2]
        with pytest.raises(TypeError, match="dense"):
            group.all_reduce(torch.ones(2).to_sparse())

    await run_in_loop(rank, 2)


async def test_arguments_as_people_write_them():
    async def rank(group):
        assert await group.all_reduce(np.ones(1), " SUM", timeout=timedelta(seconds=30)) == 2
        assert await group.broadcast(np.array(group.rank), np.int64(1), timeout=np.float32(30)) == 1
        assert len(await group.all_gather(np.ones(group.rank), counts=np.arange(2), timeout=None)) == 1

    await run_in_loop(rank, 2, transport=" TCP")


X = np.ones(4)
REFUSED = [
    (lambda g: g.all_reduce(np.array([None])), TypeError, "dtype object"),
    (lambda g: g.all_reduce(np.ones(2, int), "avg"), TypeError, "'avg' is not defined for dtype int64"),
    (lambda g: g.all_reduce(X, "bxor"), TypeError, "'bxor' is not defined for dtype float64"),
    (lambda g: g.all_reduce(X.astype(complex), "min"), TypeError, "complex128"),
    (lambda g: g.all_reduce(X, "mean"), ValueError, "op must be one of sum, avg"),
    (lambda g: g.all_gather(3.0), TypeError, "must be an array"),
    (lambda g: g.all_reduce([1.0, X]), TypeError, r"x\[0\] must be an array"),
    (lambda g: g.all_reduce({1.5: X}), TypeError, "keys"),
    (lambda g: g.all_reduce(np.ma.masked_array(X)), TypeError, "mask"),
    (lambda g: g.all_reduce(b"abcd"), ValueError, "read-only"),
    (lambda g: g.all_reduce(X, out=np.ones(4, "f4")), TypeError, "dtype float64"),
    (lambda g: g.all_reduce(X, out=np.ones((2, 2))), ValueError, r"shape \(4,\)"),
    (lambda g: g.all_reduce([X, X + 1], out=[X, X]), ValueError, "twice"),
    (lambda g: g.all_reduce(X, timeout=-1), ValueError, "negative"),
    (lambda g: g.all_reduce(X, timeout=float("nan")), ValueError, "NaN"),
    (lambda g: g.all_reduce(X, timeout="1"), TypeError, "seconds"),
    (lambda g: g.broadcast(X, 2), ValueError, "root must be from 0 to 1"),
    (lambda g: g.broadcast(X, 1.0), TypeError, "root must be an integer"),
    (lambda g: g.all_gather(X, counts=[3, 4]), ValueError, "4 rows"),
    (lambda g: g.all_gather(X, counts=[4]), ValueError, "each of the 2 ranks"),
    (lambda g: g.reduce_scatter(X, counts=[5, -1]), ValueError, "from 0"),
    (lambda g: g.reduce_scatter(np.array(1.0)), ValueError, "0-d"),
    (lambda g: g.all_to_all(np.ones(3)), ValueError, "cannot share equally"),
    (lambda g: g.all_to_all(X, send_counts=[1, 2]), ValueError, "add up to 3"),
    (lambda g: g.all_to_all(X, send_counts=[1, 3], recv_counts=[2, 2]), ValueError, "sends itself"),
    (lambda g: g.send(X, 1, tag=-1), ValueError, "tag"),
    (lambda g: g.all_gather_object({len}), TypeError, "builtin_function"),
    (lambda g: g.broadcast_object(np.zeros(objects.MAX_OBJECT_BYTES + 1, "u1")), ValueError, "limit|most"),
]


async def test_a_bad_argument_is_refused_at_the_call_and_harms_nothing():
    async with ranks(2) as groups:
        for call, kind, message in REFUSED:
            with pytest.raises(kind, match=message):
                call(groups[0])
        assert await asyncio.gather(*(group.all_reduce(np.ones(1)) for group in groups)) == [2, 2]


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
async def test_a_list_of_large_small_and_strided_arrays_is_reduced_across_segments(dtype, transport):
    lengths = np.random.default_rng(5).choice([0, 1, 7, 511, 2049, 4096, 70_001], 40)

    def arrays(factor):
        """Every fifth is strided."""
        values = [((np.arange(length) + i) % 61 * factor).astype(dtype) for i, length in enumerate(lengths)]
        return [x if i % 5 else np.repeat(x, 2)[::2] for i, x in enumerate(values)]

    async def rank(group):
        out = [np.empty_like(x) for x in arrays(0)]
        await group.all_reduce(arrays(group.rank + 1), out=out)
        return out + await group.all_reduce(arrays(group.rank + 1), "avg")

    for results in await run_in_loop(rank, 3, transport=transport):
        for result, expected in zip(results, arrays(6) + arrays(2), strict=True):
            np.testing.assert_array_equal(result, expected)
