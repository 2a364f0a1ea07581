"""Weights leave and enter a GPU in chunks, in the order of the caller's stream."""

import contextlib
import threading
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from nccl.rig import another_job

import aiocoll
from aiocoll._weights import staging

CHUNK = 4096


@contextlib.asynccontextmanager
async def small_chunks(group):
    """A pool, in which small arrays are cut and staged as large ones are."""
    with mock.patch.multiple(staging, CHUNK_BYTES=CHUNK, LEAST_STAGED=CHUNK // 8, THREADS=3):
        async with another_job(group) as options, aiocoll.pool(options["init_method"], job="weights") as pool:
            yield pool


def originals(version):
    rng = np.random.default_rng(version)
    bits = rng.integers(0, 2**32, (3, 5000), "uint32") & 0xBFFF_FFFF  # subnormal numbers too, but no NaN
    return {
        "long rows": bits.view("float32"),
        "tall": rng.normal(size=(700, 90)).astype("float32"),
        "double": rng.normal(size=3000) * np.geomspace(1e-45, 1, 3000),
        "integers": rng.integers(0, 1000, 3000),
        "scalar": np.array(version, "float32"),
        "empty": np.zeros((0, 3), "float32"),
    }


async def carrying(group, cupy):
    async with small_chunks(group) as pool:
        for dtype in None, "float16", "float32", ml_dtypes.bfloat16:

            def cast(x, dtype=dtype):
                return x.astype(dtype) if dtype and x.dtype.kind == "f" else x

            into = {key: cupy.empty(x.shape, cast(x).dtype) for key, x in originals(0).items()}
            into["long rows"] = cupy.empty((5000, 3), into["long rows"].dtype).T
            async with pool.subscribe(str(dtype), into) as updates, pool.publisher(str(dtype)) as publisher:
                for version in 1, 2:
                    with cupy.cuda.Stream(non_blocking=True):
                        state = {key: cupy.asarray(x).copy() for key, x in originals(version).items()}
                        state["tall"] = state["tall"].T.copy().T
                        published = publisher.publish(state, dtype=dtype)
                    cupy.copyto(state["double"], cupy.asarray(np.zeros(3000)))  # at once, and on another stream
                    await published
                    update = await anext(updates)
                    with cupy.cuda.Stream(non_blocking=True):
                        update.apply()
                    for key, x in originals(version).items():
                        assert into[key].get().tobytes() == cast(x).tobytes(), (dtype, key)


async def test_any_layout_and_conversion_comes_bit_for_bit_between_streams(on):
    await on(carrying, 1)


async def lacking(group, cupy):
    def empty(shape, dtype):
        assert np.prod(shape) * np.dtype(dtype).itemsize <= CHUNK
        raise MemoryError

    into = {"step": 0, "row": cupy.asarray(np.zeros(9000)), "strided": cupy.asarray(np.zeros((90, 90))).T}
    async with small_chunks(group) as pool, pool.subscribe("policy", into) as updates:
        await pool.publisher("policy").publish({"step": 1, "row": np.ones(9000), "strided": np.ones((90, 90))})
        update = await anext(updates)
        with mock.patch.object(cupy, "empty", empty), pytest.raises(MemoryError):
            update.apply()
        assert not (into["step"] or into["row"].get().any() or into["strided"].get().any())
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
            update.apply()
        assert into["step"] and into["row"].get().all() and into["strided"].get().all()


async def test_apply_writes_nothing_if_the_gpu_is_full_and_all_if_there_are_no_threads(on):
    await on(lacking, 1)


async def in_a_thread(group, cupy):
    into = cupy.asarray(np.zeros(9000, "float32"))
    async with small_chunks(group) as pool, pool.subscribe(name := f"policy {group.rank}", into) as updates:
        await pool.publisher(name).publish(cupy.asarray(np.ones(9000, "float32")))
        await (await anext(updates)).apply_in_thread()
    return into.get().all()


async def test_no_thread_opens_a_context_on_another_device(on):
    assert await on(in_a_thread, 2) == [True, True]
