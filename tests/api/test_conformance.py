import asyncio
import itertools

import ml_dtypes
import numpy as np
import pytest
import uvloop
from conformance import check_every_call, reduced, same, sample

from aiocoll._plans import tuning
from aiocoll._runtime import runtime
from aiocoll._runtime.local_group import Greeting
from aiocoll.testing import ranks, run_in_loop, run_in_processes

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]


@pytest.mark.parametrize("size", range(1, 9))
async def test_every_call_agrees_with_numpy(size, transport):
    await run_in_loop(check_every_call, size, transport=transport)


@pytest.mark.parametrize("hosts", ["aabbb", "abab", "aaabbb", "abbcdd", "aabbccdd"])
async def test_every_call_agrees_with_numpy_on_several_hosts(hosts, place):
    place(hosts)

    async def rank(group):
        await check_every_call(group, lengths=(0, 3, 1000, 200_003), dtypes=["float32"], ops=["avg"])
        return group.stats()

    stats = await run_in_loop(rank, len(hosts))
    assert all(sum(each[f"bytes_sent_{link}"] for each in stats) for link in ("tcp", "shm"))


@pytest.mark.parametrize("size", [2, 3])
async def test_every_call_agrees_with_numpy_between_processes(size, transport):
    await run_in_processes(check_every_call, size, transport=transport)


def test_every_call_works_on_uvloop():
    assert uvloop.run(run_in_loop(check_every_call, 3)) == [None] * 3


@pytest.mark.parametrize(
    ("dtypes", "ops"),
    [
        (["bool", *INTEGERS], ["sum", "prod", "min", "max", "band", "bor", "bxor"]),
        (FLOATS, ["sum", "avg", "prod", "min", "max"]),
        (["complex64", "complex128"], ["sum", "avg", "prod"]),
    ],
    ids=["integers", "floats", "complex"],
)
@pytest.mark.parametrize("size", [2, 3])
async def test_every_reduction_of_every_dtype(size, dtypes, ops, transport):
    await run_in_loop(lambda g: check_every_call(g, lengths=[1037], dtypes=dtypes, ops=ops), size, transport=transport)


def strided(x):
    spaced = np.zeros((*x.shape, 3), x.dtype)[..., 1]
    spaced[...] = x
    return spaced


def unaligned(x):
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


LAYOUTS = {
    "strided": strided,
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
    "fortran": lambda x: x.copy(order="F"),
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_elements_pair_by_index_when_one_rank_lays_them_out_differently(layout, transport):
    async def rank(group):
        put = LAYOUTS[layout] if group.rank else lambda x: x
        await check_every_call(group, put, lengths=(1, 7, 40_001), dtypes=["float64", "complex64"], ops=["sum"])

    await run_in_loop(rank, 3, transport=transport)


async def test_every_call_takes_tensors():
    torch = pytest.importorskip("torch")
    await run_in_loop(check_every_call, 3, lambda x: torch.from_numpy(x.copy()), lambda x: x.numpy())


def boundary_lengths(size):
    """Float32 lengths around each size at which the algorithm or the number of segments changes."""
    segments = [tuning.SMALLEST_SEGMENT, 2 * tuning.SMALLEST_SEGMENT, tuning.SHARED_SEGMENT, tuning.TCP_SEGMENT]
    edges = {24, 2048, 16 << 10, 4 << 20, tuning.DIRECT_READS // size, tuning.DOUBLING_ARRAY, tuning.RING_BLOCK * size}
    edges |= {segment * times for segment in segments for times in (1, size)}
    return sorted({*range(size + 2), *(edge // 4 + step for edge in edges for step in (-1, 0, 1))})


@pytest.mark.parametrize("size", range(1, 9))
async def test_all_reduce_is_right_around_every_boundary(size, transport):
    lengths = boundary_lengths(size)
    pool = [sample(rank, lengths[-1], "float32") for rank in range(size)]
    total = reduced(pool, "sum")
    async with ranks(size, transport=transport) as groups:
        for length in lengths:
            for x in await asyncio.gather(*(group.all_reduce(pool[group.rank][:length].copy()) for group in groups)):
                same(x, total[:length])


@pytest.mark.parametrize("size", [3, 4, 9])
@pytest.mark.parametrize("crowded", [0, 1])
async def test_one_host_adds_in_rank_order_whether_or_not_one_rank_is_crowded(size, crowded, monkeypatch):
    says = itertools.chain([True] * crowded, itertools.repeat(False))
    monkeypatch.setattr(runtime, "Greeting", lambda *fields, **_: Greeting(*fields, crowded=next(says)))
    pool = np.random.default_rng(0).standard_normal((size, 100_003), np.float32)

    async def rank(group):
        for length, maker in itertools.product([1, *(3**power for power in range(5, 11)), 100_003], [np, group]):
            x = maker.empty(length, np.float32)
            x[:] = pool[group.rank, :length]
            same(await group.all_reduce(x), sum(pool[:, :length]))

    await run_in_loop(rank, size)


@pytest.mark.parametrize("hosts", ["aaaaa", "abcde", "aabbb"])
@pytest.mark.parametrize("length", [100, 300_000])
async def test_all_ranks_get_the_same_bits_every_time(hosts, length, place):
    place(hosts)

    async def rank(group):
        x = np.random.default_rng(group.rank).normal(size=length).astype("float32")
        return {(await group.all_reduce(x.copy(), "avg")).tobytes() for _ in range(3)}

    assert len(set.union(*await run_in_loop(rank, len(hosts)))) == 1


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_all_reduce_above_four_gibibytes(transport):
    await run_in_processes(huge_all_reduce, 2, 2**32 + 4096 + 8, transport=transport, op_timeout=300)


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_broadcast_past_two_gibibytes(transport):
    await run_in_processes(huge_broadcast, 2, 2**31 + 8, transport=transport, op_timeout=300)


def repeating(size, start):
    return np.resize(np.arange(251, dtype=np.uint8) + np.uint8(start), size)


def assert_repeats(x, period):
    whole = len(x) // len(period) * len(period)
    for rows in np.array_split(x[:whole].reshape(-1, len(period)), 64):
        assert (rows == period).all()
    assert np.array_equal(x[whole:], period[: len(x) - whole])


async def huge_all_reduce(group, size):
    assert_repeats(await group.all_reduce(repeating(size, group.rank)), repeating(251, 0) + repeating(251, 1))


async def huge_broadcast(group, size):
    assert_repeats(await group.broadcast(repeating(size, group.rank), root=1), repeating(251, 1))
