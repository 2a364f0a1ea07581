import ml_dtypes
import numpy as np
import pytest
from example_backend import StoreBackend

import aiocoll
from aiocoll import _engine
from aiocoll.testing import ranks, run_in_loop

INT8, BLOCK = "blockwise int8", _engine.INT8_BLOCK
LARGEST = np.finfo("float32").max


def through(codec, values):
    """What comes back, once both sets of loops have been found to give the same bytes."""
    vector, portable = (np.array(values, "float32") for _ in range(2))
    assert _engine.round_trip(codec, vector, False)[0] == _engine.round_trip(codec, portable, True)[0]
    assert vector.tobytes() == portable.tobytes()
    return vector


def block_maxima(x):
    """For each element, the largest magnitude in its block."""
    return np.repeat(np.maximum.reduceat(np.abs(x.astype("float64")), range(0, len(x), BLOCK)), BLOCK)[: len(x)]


@pytest.mark.parametrize("length", [1, 63, 64, 65, 100_001])
def test_int8_is_within_half_a_step_of_its_blocks_largest_at_any_magnitude(length):
    rng = np.random.default_rng(length)
    scales = np.repeat(10.0 ** rng.integers(-35, 35, length), 50)[:length]
    x = (rng.standard_cauchy(length).clip(-1e3, 1e3) * scales).astype("float32")
    assert (np.abs(through(INT8, x) - x) <= block_maxima(x) / 218).all()


def test_int8_keeps_small_values_in_the_very_block_of_a_huge_one():
    x = np.random.default_rng(0).normal(size=BLOCK).astype("float32")
    small = np.abs(x).max()
    x[17] = -1e30
    assert np.abs(np.delete(through(INT8, x) - x, 17)).max() <= small / 29


@pytest.mark.parametrize("codec", [INT8, "bfloat16"])
def test_a_codec_keeps_each_nan_and_infinity_in_its_place_and_spares_the_rest(codec):
    nans = np.array([0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0001], "uint32").view("float32")
    x = np.concatenate([nans, np.float32([np.inf, 3, -np.inf, 0, -3])])
    np.testing.assert_array_equal(through(codec, x), x)
    np.testing.assert_array_equal(through(codec, np.zeros(70)), np.zeros(70))


def test_int8_neither_overflows_nor_makes_nan_at_the_ends_of_float32():
    np.testing.assert_allclose(through(INT8, [LARGEST, -LARGEST]), [LARGEST, -LARGEST], rtol=1 / 218)
    np.testing.assert_allclose(through(INT8, [1e-45, 0, -1e-40]), [1e-45, 0, -1e-40], atol=1e-42)


def test_int8_never_rounds_a_blocks_largest_float16_up():
    x = np.arange(0x7C00, dtype="uint16").view("float16")
    np.testing.assert_array_equal(through(INT8, np.repeat(x, BLOCK))[::BLOCK], x)


@pytest.mark.parametrize("hosts", ["ab", "aabb", "abcde"])
async def test_an_average_of_values_clamped_to_float16_stays_finite(hosts, place):
    async def rank(group):
        for length in 3, 500_000:
            assert (await group.all_reduce(np.full(length, 65504, "float16"), "avg", compress="int8") == 65504).all()

    place(hosts)
    await run_in_loop(rank, len(hosts))


def inputs(rank, length, dtype):
    return (np.random.default_rng(rank).normal(size=length) * np.geomspace(1e-2, 10, length)).astype(dtype)


@pytest.mark.parametrize("compress", ["bf16", "int8"])
@pytest.mark.parametrize("hosts", ["ab", "abcdefg", "aabbbc", "ababab"])
async def test_every_rank_gets_the_same_bits_within_the_manuals_bound(hosts, compress, place):
    async def rank(group):
        results = []
        for dtype, op, length in cases:
            x = inputs(group.rank, length, dtype)
            out = await group.all_reduce(x, op, compress=compress, out=np.empty((length, 2), dtype)[:, 0])
            assert (await group.all_reduce(x, op, compress)).tobytes() == out.tobytes()
            results.append(x)
        return results

    place(hosts)
    cases = [("float32", "sum", length) for length in (0, 1, 200, 70_001, 900_001)]
    cases += [(dtype, "avg", 400_003) for dtype in ("float32", "float64", "float16", ml_dtypes.bfloat16)]
    for (dtype, op, length), results in zip(cases, zip(*await run_in_loop(rank, len(hosts)))):  # noqa: B905
        assert len({result.tobytes() for result in results}) == 1
        terms = [inputs(rank, length, dtype).astype("float64") for rank in range(len(hosts))]
        sizes = sum(map(block_maxima if compress == "int8" and length else np.abs, terms))
        divisor = len(hosts) if op == "avg" else 1
        allowed = (0.01 * sizes + float(ml_dtypes.finfo(dtype).eps) * np.abs(sum(terms))) / divisor
        assert (np.abs(results[0].astype("float64") - sum(terms) / divisor) <= allowed + 1e-7).all(), (dtype, length)


@pytest.mark.parametrize(("compress", "share"), [("bf16", 0.5), ("int8", 68 / 256)])
async def test_fewer_bytes_cross_and_a_plain_call_stays_exact(compress, share, transport):
    async def rank(group):
        sent = []
        for option in None, compress, None, f" {compress.upper()} ":
            before, x = group.stats()["bytes_sent_tcp"], np.full(3 << 18, 1.001, "float32")
            await group.all_reduce(x, compress=option)
            sent.append(group.stats()["bytes_sent_tcp"] - before)
            assert (x == np.float32(1.001) * 3).all() == (option is None or transport == "auto")
        assert sent[1::2] == [share * sent[0]] * 2

    await run_in_loop(rank, 3, transport=transport)


@pytest.mark.parametrize("compress", ["bf16", "int8"])
@pytest.mark.parametrize("length", [10, 500_000])
async def test_sums_are_formed_in_float32_and_overflow_stays_visible(compress, length):
    async def rank(group):
        halves = await group.all_reduce(np.full(length, 2**15, "float16"), "avg", compress=compress)
        assert (halves == 2**15).all()
        x = np.ones(length, "float32")
        x[:4] = [np.nan if group.rank == 1 else 0, np.inf, np.inf * (-1) ** group.rank, 2e38]
        arrays = await group.all_reduce({"x": x, "tiny": np.full(5, 2.0**-60)}, compress=compress)
        np.testing.assert_array_equal(arrays["x"][:4], [np.nan, np.inf, np.nan, np.inf])
        assert (arrays["x"][4:] == 4).all() and (arrays["tiny"] == 2.0**-58).all()

    await run_in_loop(rank, 4, transport="tcp")


@pytest.mark.parametrize("other", [None, "bf16"])
async def test_ranks_that_differ_about_compression_get_a_mismatch(other, transport):
    async def rank(group):
        with pytest.raises(aiocoll.MismatchError, match="compress=int8"):
            await group.all_reduce(np.ones(100, "float32"), compress=other if group.rank else "int8")
        await group.agree(True)

    await run_in_loop(rank, 2, transport=transport)


@pytest.mark.parametrize(
    ("x", "op", "compress", "error", "message"),
    [
        (np.ones(3), "max", "int8", ValueError, "only for the ops sum and avg"),
        (np.ones(3), "sum", "fp16", ValueError, "one of bf16, int8"),
        (np.ones(3), "sum", True, TypeError, "compress must be a string"),
        (np.ones(3), "sum", ["int8"], TypeError, "compress must be a string"),
        (np.ones(3, "complex64"), "sum", "bf16", TypeError, "not for dtype complex64"),
        ([np.ones(3), np.ones(3, "int32")], "sum", "int8", TypeError, "not for dtype int32"),
    ],
)
async def test_what_cannot_be_compressed_is_refused_and_harms_nothing(x, op, compress, error, message):
    async with ranks(1) as (group,):
        await group.all_reduce(x, op)
        with pytest.raises(error, match=message):
            group.all_reduce(x, op, compress=compress)
        await group.barrier()


async def test_a_backend_refuses_compression_by_name():
    async with ranks(1, backend=StoreBackend) as (group,):
        with pytest.raises(ValueError, match=r"compress .* does not offer it"):
            group.all_reduce(np.ones(3), compress="int8")
