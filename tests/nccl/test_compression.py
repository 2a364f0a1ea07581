"""`compress=` on a GPU means what it does on the CPU."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from nccl.rig import another_job, held, until

import aiocoll
from aiocoll import _engine
from aiocoll._nccl import compression
from aiocoll._nccl.communicators import Communicator
from aiocoll._rendezvous import meeting

BLOCK = _engine.INT8_BLOCK


@contextlib.asynccontextmanager
async def placed(group, hosts):
    """A group of the same ranks, in which only those of one letter share a host."""

    async def meet(*args):
        job_store, (peers, rank) = await real(*args)
        moved = [peer.replace(neighbourhood=host) for peer, host in zip(peers, hosts, strict=True)]
        return job_store, meeting.Founding(moved, rank)

    real = meeting.meet
    with mock.patch.object(meeting, "meet", meet):
        async with another_job(group) as options, aiocoll.init(**options) as inner:
            yield inner


async def coding(group, cupy):
    rng, largest = np.random.default_rng(0), np.finfo("float32").max
    samples = [
        rng.integers(0, 2**32, 100_001, "uint32").view("float32"),  # with NaNs of every kind
        rng.standard_cauchy(100_001).clip(-1e3, 1e3) * np.repeat(10.0 ** rng.integers(-44, 35, 2001), 50)[:100_001],
        np.repeat(np.arange(0x7C00, dtype="uint16").view("float16"), BLOCK),
        [np.inf, 3, -np.inf, 0, -0.0, np.nan],
        [largest, -largest],
        [1e-45, 0, -1e-40],
        np.zeros(70),
    ]
    for codec in "blockwise int8", "bfloat16", "float16", "float64":
        for sample in samples:
            expected = np.array(sample, "float32")
            x, count = cupy.asarray(expected).view("uint8"), expected.size
            encoded = cupy.empty(compression.size_of(count, codec), "uint8")
            compression.recode(cupy, x.reshape((1, -1)), "float32", encoded, codec, count)
            compression.recode(cupy, encoded.reshape((1, -1)), codec, x, "float32", count)
            found = x.get().view("float32")
            assert len(_engine.round_trip(codec, expected, False)[0]) == encoded.size
            np.testing.assert_array_equal(found, expected, codec)


async def test_the_kernel_rounds_exactly_as_the_engines_codecs_do(on):
    await on(coding, 1)


def inputs(rank, length, dtype):
    return (np.random.default_rng(rank).normal(size=length) * np.geomspace(1e-2, 10, length)).astype(dtype)


def block_maxima(x):
    return np.repeat(np.maximum.reduceat(np.abs(x), range(0, len(x), BLOCK)), BLOCK)[: len(x)]


def check_bound(result, hosts, op, compress):
    terms = [inputs(rank, len(result), result.dtype).astype("float64") for rank in range(len(hosts))]
    by_host = [sum(term for term, at in zip(terms, hosts, strict=True) if at == host) for host in set(hosts)]
    share, measure = (0.01, block_maxima) if compress == "int8" else (0.008, np.abs)
    allowed = share * sum(map(measure, by_host)) + float(ml_dtypes.finfo(result.dtype).eps) * np.abs(sum(terms))
    divisor = len(hosts) if op == "avg" else 1
    assert (np.abs(result.astype("float64") - sum(terms) / divisor) <= allowed / divisor + 1e-7).all()


async def summing(group, cupy, hosts):
    cases = [(compress, "float32", "sum", length) for compress in ("bf16", "int8") for length in (1, 200, 70_001)]
    cases += [("int8", dtype, "avg", 40_003) for dtype in ("float64", "float16", ml_dtypes.bfloat16)]
    cases += [("bf16", "float64", "avg", 40_003)]
    compression.PIECE_BYTES, results = 1 << 17, []
    async with placed(group, hosts) as inner:
        for compress, dtype, op, length in cases:
            own = inputs(group.rank, length, dtype)
            x, strided = cupy.asarray(own), cupy.empty((length, 2), dtype)[:, 0]
            await inner.all_reduce(x, op, compress, out=strided)
            assert x.get().tobytes() == own.tobytes()
            result = (await inner.all_reduce(x, op, compress)).get()
            parts = [cupy.asarray(part) for part in np.split(own, [0, length // 7, length // 2])]
            await inner.all_reduce(parts, op, compress)
            assert result.tobytes() == strided.get().tobytes() == b"".join(part.get().tobytes() for part in parts)
            check_bound(result, hosts, op, compress)
            results.append(result.tobytes())
    return results


@pytest.mark.parametrize("hosts", ["ab", "abc", "ababa"])
async def test_every_rank_gets_the_same_bits_within_the_manuals_bound_however_the_array_is_cut(on, hosts):
    first, *others = await on(summing, len(hosts), hosts)
    assert all(each == first for each in others)


async def overflowing(group, cupy):
    async with placed(group, "aabb") as inner:
        clamped = await inner.all_reduce(cupy.asarray(np.full(999, 65504, "float16")), "avg", "int8")
        assert (clamped.get() == 65504).all()
        for compress in "bf16", "int8":
            x = np.ones(999, "float32")
            x[:4] = [np.nan if group.rank == 1 else 0, np.inf, np.inf * (-1) ** (group.rank // 2), 1e38]
            mixed = {"x": x, "tiny": np.full(5, 2.0**-60), "half": np.ones(3, "float16"), "empty": np.ones(0)}
            found = await inner.all_reduce({key: cupy.asarray(each) for key, each in mixed.items()}, compress=compress)
            np.testing.assert_array_equal(found["x"].get(), [np.nan, np.inf, np.nan, np.inf, *[4] * 995])
            assert (found["tiny"].get() == 2.0**-58).all() and (found["half"].get() == 4).all()


async def test_nan_infinity_and_overflow_stay_visible_and_spare_their_neighbours(on):
    await on(overflowing, 4)


async def counting(group, cupy):
    def enqueue(communicator, calls, stream):
        real(communicator, calls, stream)
        launched.append(calls)

    async def traffic(ranks, compress, dtype="float32"):
        """The bytes of its messages to the other host, and whether the sum is exact."""
        launched.clear()
        x = (await ranks.all_reduce(cupy.asarray(np.full(4096, 1.001, dtype)), compress=compress)).get()
        sent = [call for calls in launched for call in calls if call[0] == "send"]
        return sum(size for _, _, size, _, peer in sent if peer // 2 != group.rank // 2), x[0] == x.dtype.type(4.004)

    real, launched, Communicator.enqueue = Communicator.enqueue, [], enqueue
    assert await traffic(group, "int8") == (0, True)
    async with placed(group, "aabb") as inner:
        await traffic(inner, "bf16")  # which connects
        for _ in range(2):
            assert await traffic(inner, "bf16") == (2048 * 2, False)
            assert await traffic(inner, None) == (0, True)
            assert (await traffic(inner, "int8"))[0] == 2048 * 68 // 64
            assert (await traffic(inner, "bf16", "float16"))[0] == 0
        x = cupy.asarray(np.ones(4096, "float32"))
        launched.clear()
        with held(cupy, cupy.cuda.get_current_stream()):
            work = inner.all_reduce(x, compress="int8")
            await until(lambda: len(launched) == 4)
        assert ((await work).get() == 4).all()


async def test_only_what_crosses_between_hosts_is_compressed_and_the_launch_never_waits_for_the_gpu(on):
    await on(counting, 4)
