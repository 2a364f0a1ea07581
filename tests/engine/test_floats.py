"""A reduction of floats is rounded once, and in one way, wherever the ranks are and whatever their callers have set."""

import asyncio
import ctypes
import platform

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
from example_backend import StoreBackend

import aiocoll
from aiocoll.testing import ranks, run_in_loop, run_in_processes

HOSTS = ["abc", "aab", "aabb", "abcde", "aaabbbccc"]


async def test_an_average_of_large_float16_values_is_finite():
    async with ranks(3, transport="tcp") as groups:
        for x in await asyncio.gather(*(group.all_reduce(np.full(4, 40000, "float16"), "avg") for group in groups)):
            assert x.tolist() == [40000] * 4


def operands(dtype, op, size, length):
    """Exact in float32 in any order, while many of their partial results overflow or are rounded in `dtype`."""
    values = [5, -3, 1024, 2.0**-10] if op == "prod" else [40960, -40960, 32768, 3, 1]
    table = np.random.default_rng(size).choice(values, (997, size))
    return np.resize(table, (length, size)).T.astype(dtype, order="C")


@pytest.mark.parametrize("length", [11, 600_011])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("hosts", HOSTS)
async def test_every_reducing_call_rounds_narrow_floats_once(hosts, dtype, length, place):
    place(hosts)
    size = len(hosts)
    async with ranks(size) as groups:
        for op in "sum", "avg", "prod":
            inputs = operands(dtype, op, size, length)
            exact = (np.prod if op == "prod" else np.sum)(inputs.astype("float64"), axis=0).astype("float32")
            with np.errstate(over="ignore"):
                expected = (exact / np.float32(size) if op == "avg" else exact).astype(dtype)

            async def rank(group, inputs=inputs, op=op, expected=expected):
                x, root = inputs[group.rank], size - 1
                strided = np.repeat(x, 2)[::2]
                mixed = [x[:5].copy(), np.ones(3, "float32"), x[5:].copy()]
                assert np.array_equal(await group.all_reduce(x.copy(), op), expected)
                assert np.array_equal(await group.all_reduce(strided, op), expected)
                assert np.array_equal(await group.all_reduce(x, op, out=np.empty_like(x)), expected)
                assert np.array_equal(np.concatenate((await group.all_reduce(mixed, op))[::2]), expected)
                assert np.array_equal(await group.reduce(x.copy(), root, op), expected if group.rank == root else x)
                assert np.array_equal(await group.reduce_scatter(x, op), np.array_split(expected, size)[group.rank])

            await asyncio.gather(*map(rank, groups))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_every_narrow_value_survives_being_widened(dtype):
    values = np.arange(1 << 16, dtype="uint16").view(dtype)
    async with ranks(3, transport="tcp") as groups:
        works = (group.all_reduce(values.copy() if group.rank == 1 else np.zeros_like(values)) for group in groups)
        for x in await asyncio.gather(*works):
            assert np.array_equal(x.astype("float32"), values.astype("float32"), equal_nan=True)


async def test_narrow_floats_cost_no_more_traffic_between_hosts_of_one_rank():
    async with ranks(4, transport="tcp") as groups:
        await asyncio.gather(*(group.all_reduce(np.ones(1 << 20, "float16")) for group in groups))
        assert [group.stats()["bytes_sent_tcp"] for group in groups] == [3 << 20] * 4


async def test_the_example_backend_adds_float16_in_float32():
    async def rank(group):
        return float(await group.all_reduce(np.array([40000, 40000, -40000][group.rank], "float16")))

    assert await run_in_loop(rank, 3, backend=StoreBackend) == [40000] * 3


def set_float_mode(mode):
    """For this thread, and for those that it starts. In glibc's `fenv_t`, the control register is at these places."""
    word, flush, upward = {"x86_64": (7, 0x8040, 0x4000), "aarch64": (0, 1 << 24, 1 << 22)}[platform.machine()]
    libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    environment[word] |= flush if mode == "flush denormals" else upward
    libm.fesetenv(environment)


async def sums_under_a_mode(outer, mode, backend, port):
    """Each pair is a denormal and a sum that must be rounded. The mode is set before the group's threads start."""
    x = np.array([3, 0x33000000 if outer.rank else 0x3F800000], "uint32").view("float32")

    def callers_own():
        return (x + np.float32([0, 2.0**-60])).tobytes()

    standard = callers_own()
    if outer.rank:
        set_float_mode(mode)
    changed = callers_own()
    assert (changed != standard) == bool(outer.rank)

    options = {"rank": outer.rank, "world_size": 2, "backend": StoreBackend if backend else None}
    async with aiocoll.init(f"tcp://127.0.0.1:{port}", **options) as group:
        sums = [await group.all_reduce(np.tile(x, pairs)) for pairs in (2, 2, 2, 1 << 20)[: 3 if backend else 4]]
    assert callers_own() == changed
    return {tuple(pair) for total in sums for pair in np.unique(total.view("uint32").reshape(-1, 2), axis=0).tolist()}


@pytest.mark.parametrize("backend", [False, True], ids=["engine", "backend"])
@pytest.mark.parametrize("mode", ["flush denormals", "round upward"])
async def test_a_callers_floating_point_mode_changes_no_bit_and_is_kept(mode, backend, port):
    assert await run_in_processes(sums_under_a_mode, 2, mode, backend, port) == [{(6, 0x3F800000)}] * 2
