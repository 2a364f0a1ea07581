"""Float32 all-reduce on the GPU, from call to completion, beside torch.distributed and bare CuPy NCCL in one run.

    python benchmarks/gpu.py [--ranks 1 2] [--check]

Ranks that outnumber the GPUs share them and take turns: such figures show overhead only, and are not multi-GPU figures.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np

import aiocoll
from aiocoll.testing import run_in_processes

SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20]
ROUNDS = 5  # the contenders take turns, so that drift falls on all alike
IN_FLIGHT, PIPELINED_BYTES = 100, 1 << 10
OURS, BARE, TORCH, TORCH_AWAITED = "aiocoll", "bare NCCL", "torch", "torch to_thread"

Call = Callable[[list[Any]], Awaitable[Any]]  # starts a call on each array, and then waits for all
Row = dict[str, float]


async def ours(group: aiocoll.Group, arrays: list[Any]) -> None:
    for work in [group.all_reduce(x) for x in arrays]:
        await work


@contextlib.asynccontextmanager
async def bare_nccl(group: aiocoll.Group) -> AsyncIterator[dict[str, Call]]:
    import cupy
    from cupy.cuda import nccl

    unique_id = await group.broadcast_object(None if group.rank else nccl.get_unique_id())
    communicator, stream = nccl.NcclCommunicator(group.size, unique_id, group.rank), cupy.cuda.Stream(non_blocking=True)

    async def call(arrays: list[Any]) -> None:
        for x in arrays:
            communicator.allReduce(x.data.ptr, x.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
        stream.synchronize()

    yield {BARE: call}
    communicator.destroy()


@contextlib.asynccontextmanager
async def torch_nccl(group: aiocoll.Group, ordinal: int, directory: str) -> AsyncIterator[dict[str, Call]]:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(ordinal)
    dist.init_process_group("nccl", f"file://{directory}/store", rank=group.rank, world_size=group.size)
    tensors: dict[int, torch.Tensor] = {}
    stream = torch.cuda.current_stream(ordinal)

    def block(arrays: list[Any]) -> None:
        for x in arrays:
            if id(x) not in tensors:  # which keeps x, and so its id
                tensors[id(x)] = torch.from_dlpack(x)
            dist.all_reduce(tensors[id(x)])
        stream.synchronize()

    async def call(arrays: list[Any]) -> None:
        block(arrays)

    yield {TORCH: call, TORCH_AWAITED: lambda arrays: asyncio.to_thread(block, arrays)}
    dist.destroy_process_group()


async def time_calls(group: aiocoll.Group, calls: dict[str, Call], size: int, count: int) -> Row:
    """For each contender, the slowest rank's median seconds a call, with `count` in flight."""
    import cupy

    arrays = [cupy.empty(size // 4, "float32") for _ in range(count)]
    for name, call in calls.items():
        for x in arrays:
            cupy.copyto(x, cupy.asarray(np.ones(x.size, np.float32)))
        cupy.cuda.get_current_stream().synchronize()
        await call(arrays)
        if not all((x.get() == group.size).all() for x in arrays):
            raise AssertionError(f"{name} gave a wrong sum at {size} bytes")
    times: dict[str, list[float]] = {name: [] for name in calls}
    repeats = 40 if group.size == 1 else 2 if size > 1 << 20 or count > 1 else 20
    for name, call in list(calls.items()) * ROUNDS:
        await group.barrier()
        for _ in range(repeats):
            started = time.perf_counter()
            await call(arrays)
            times[name].append((time.perf_counter() - started) / count)
    slowest = await group.all_reduce(np.array([statistics.median(each) for each in times.values()]), "max")
    return dict(zip(calls, slowest.tolist(), strict=True))


async def measure(group: aiocoll.Group, sizes: list[int], directory: str | None) -> tuple[int, dict[int, Row], Row]:
    """The number of GPUs, a row for each size, and one for calls in flight together."""
    import cupy

    gpus = cupy.cuda.runtime.getDeviceCount()
    if group.size > gpus:
        os.environ.update(NCCL_HOSTID=f"rank{group.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    cupy.cuda.Device(group.rank % gpus).use()
    async with contextlib.AsyncExitStack() as stack:
        calls: dict[str, Call] = {OURS: functools.partial(ours, group)}
        if directory is not None:  # first, so that all three use the NCCL that torch was built for
            calls |= await stack.enter_async_context(torch_nccl(group, group.rank % gpus, directory))
        calls |= await stack.enter_async_context(bare_nccl(group))
        table = {size: await time_calls(group, calls, size, 1) for size in sizes}
        return gpus, table, await time_calls(group, calls, PIPELINED_BYTES, IN_FLIGHT)


def report(ranks: int, gpus: int, table: dict[int, Row], pipelined: Row) -> bool:
    """Whether the target for this number of ranks is met."""
    note = " (sharing: not multi-GPU figures)" if ranks > gpus else ""
    largest = table[max(table)]
    print(f"\n{ranks} rank(s) on {min(ranks, gpus)} GPU(s){note}; median microseconds")
    print(f"{'bytes':>10}", *(f"{name:>16}" for name in largest))
    for size, row in table.items():
        print(f"{size:10}", *(f"{seconds * 1e6:16.1f}" for seconds in row.values()))
    print(
        f"{PIPELINED_BYTES:10}",
        *(f"{seconds * 1e6:16.1f}" for seconds in pipelined.values()),
        f"each, {IN_FLIGHT} in flight",
    )
    if ranks > 1:
        share = largest[BARE] / largest[OURS]
        print(f"{share:.1%} of bare NCCL's bandwidth at {max(table)} bytes (target: at least 95%)")
        return share >= 0.95
    if TORCH_AWAITED not in largest:
        return True
    ratio = max(row[OURS] / row[TORCH_AWAITED] for row in table.values())
    print(f"at worst {ratio:.2f} times the time of torch through to_thread (target: at most 1)")
    return ratio <= 1


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--check", action="store_true", help="exit with status 1 if a target is missed")
    arguments, met = parser.parse_args(), True
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as directory:
            results = await run_in_processes(measure, ranks, arguments.sizes, None if arguments.no_torch else directory)
        met &= report(ranks, *results[0])
    return int(arguments.check and not met)


if __name__ == "__main__":
    sys.exit(aiocoll.run(main()))
