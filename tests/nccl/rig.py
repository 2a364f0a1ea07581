"""Runs a test's ranks in processes of their own, on real GPUs or on the stand-in, and what those ranks share."""

import asyncio
import contextlib
import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from conformance import same

import aiocoll
from aiocoll.testing import run_in_processes

STAND_IN = str(Path(__file__).with_name("standin"))
_PROBE = "import cupy.cuda.nccl as n, cupy; assert n.available, 'no NCCL'; print(cupy.cuda.runtime.getDeviceCount())"
_HOLD = """
extern "C" __global__ void hold(volatile int* open) {
  for (long long start = clock64(); !*open && clock64() - start < 60000000000LL;) {}
}
"""


@functools.cache
def count_gpus():
    """How many there are, and why if there are none. Asked of another process, so that this one never starts CUDA."""
    if importlib.util.find_spec("cupy") is None:
        return 0, " (CuPy is not installed)"
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    return (0, f" ({probe.stderr.splitlines()[-1]})") if probe.returncode else (int(probe.stdout), "")


def need(gpus):
    found, why = count_gpus()
    if found < gpus:
        missing = pytest.fail if not found and os.environ.get("REQUIRE_GPU") else pytest.skip
        missing(f"needs {gpus} GPU{'s' * (gpus > 1)}, and there are {found}{why}")


async def run_ranks(real, function, size, *args, **options):
    where = function.__code__.co_filename, function.__name__
    return await run_in_processes(_rank, size, real, where, args, **options)


def take_gpu(cupy, rank, size):
    count = cupy.cuda.runtime.getDeviceCount()
    if size > count:  # NCCL lets ranks share a GPU if it takes them to be on different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    cupy.cuda.Device(rank % count).use()
    return rank % count


async def _rank(group, real, where, args):
    if not real:
        sys.path.insert(0, STAND_IN)
    import cupy

    take_gpu(cupy, group.rank, group.size)
    spec = importlib.util.spec_from_file_location("rank_tests", where[0])
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return await getattr(module, where[1])(group, cupy, *args)


@contextlib.asynccontextmanager
async def another_job(group):
    """The arguments with which the same ranks can call `init` again, with options of their own."""
    async with contextlib.AsyncExitStack() as stack:
        store = None if group.rank else await stack.enter_async_context(aiocoll.serve_store("127.0.0.1", 0))
        port = await group.broadcast_object(store and store.port)
        yield {"init_method": f"tcp://127.0.0.1:{port}", "rank": group.rank, "world_size": group.size, "timeout": 60}
        await group.barrier()


def is_stand_in(cupy):
    return hasattr(cupy, "_STAND_IN")


def allow_many_devices(cupy):
    if is_stand_in(cupy):
        cupy._rules.many_devices = True


@contextlib.contextmanager
def held(cupy, stream):
    """Keep `stream` busy, as a long kernel would, until the block ends."""
    if is_stand_in(cupy):
        stream.launch_host_func(threading.Event.wait, gate := threading.Event())
        release = gate.set
    else:
        memory = cupy.cuda.alloc_pinned_memory(4)
        flag = ctypes.c_int.from_address(memory.ptr)
        flag.value = 0
        with stream:
            cupy.RawKernel(_HOLD, "hold")((1,), (1,), (np.uint64(memory.ptr),))
        release = functools.partial(setattr, flag, "value", 1)
    try:
        yield True
    finally:
        release()
        stream.synchronize()


def values(rank, length=1000):
    return np.arange(length, dtype=np.float32) * (rank + 1)


async def check_sum(group, cupy):
    x = await group.all_reduce(cupy.asarray(values(group.rank)))
    same(x.get(), sum(map(values, range(group.size))))


async def until(condition):
    """For what happens inside the backend, which tells nobody."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def still_pending(*works):
    """Nothing can signal that a wrong thing has not happened, so this gives it time to."""
    done, _ = await asyncio.wait(works, timeout=0.2)
    return not done
