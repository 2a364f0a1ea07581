"""Float32 all-reduce on the GPU, from call to completion, beside torch.distributed and bare CuPy NCCL in one run.

    python benchmarks/gpu.py [--ranks 1 2] [--check]

Ranks that outnumber the GPUs share them and take turns: such figures show overhead only, and are not multi-GPU figures.
`--without-kernels` gives each rank an NCCL communicator of its own, which has nothing to do. What is left is aiocoll's
part of a call among several ranks, which one GPU can show.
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
OURS, OURS_TENSORS, OURS_BACKEND = "aiocoll", "aiocoll, tensors", "aiocoll backend"
BARE, TORCH, TORCH_AWAITED = "bare NCCL", "torch", "torch to_thread"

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
async def on_tensors(group: aiocoll.Group, ordinal: int, directory: str) -> AsyncIterator[dict[str, Call]]:
    import torch
    import torch.distributed as dist

    import aiocoll.torch  # noqa: F401 (it registers the backend)

    torch.cuda.set_device(ordinal)
    dist.init_process_group("nccl", f"file://{directory}/store", rank=group.rank, world_size=group.size)
    backend, stream = dist.new_group(backend="aiocoll"), torch.cuda.current_stream(ordinal)

    def block(process_group: Any, tensors: list[Any]) -> None:
        for x in tensors:
            dist.all_reduce(x, group=process_group)
        stream.synchronize()

    async def call(process_group: Any, tensors: list[Any]) -> None:
        block(process_group, tensors)

    yield {
        OURS_TENSORS: functools.partial(ours, group),
        OURS_BACKEND: functools.partial(call, backend),
        TORCH: functools.partial(call, None),
        TORCH_AWAITED: lambda tensors: asyncio.to_thread(block, None, tensors),
    }
    dist.destroy_process_group()


def replays_of(call: Callable[[Any], object], stream: Any, arrays: list[Any]) -> Call:
    """Capture a call on each array, and return what replays them."""
    with stream:
        stream.begin_capture()
        for x in arrays:
            call(x)
        graph = stream.end_capture()

    async def replay(_: list[Any]) -> None:
        graph.launch(stream)
        stream.synchronize()

    return replay


async def time_replays(group: aiocoll.Group) -> Row:
    """Seconds for each call in a graph. They are not in place, so that even one rank has something to copy."""
    import cupy
    from cupy.cuda import nccl

    unique_id = await group.broadcast_object(None if group.rank else nccl.get_unique_id())
    communicator, stream = nccl.NcclCommunicator(group.size, unique_id, group.rank), cupy.cuda.Stream(non_blocking=True)
    x = cupy.asarray(np.ones(PIPELINED_BYTES // 4, np.float32))
    arrays = [cupy.empty(x.size, "float32") for _ in range(IN_FLIGHT)]
    terms = x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
    calls = {
        OURS: replays_of(lambda out: group.all_reduce(x, out=out), stream, arrays),
        BARE: replays_of(lambda out: communicator.allReduce(x.data.ptr, out.data.ptr, *terms), stream, arrays),
    }
    return await take_turns(group, calls, dict.fromkeys(calls, arrays), 20)


async def time_calls(group: aiocoll.Group, calls: dict[str, Call], size: int, count: int, has_kernels: bool) -> Row:
    """Seconds a call, with `count` in flight."""
    import cupy

    arrays = [cupy.empty(size // 4, "float32") for _ in range(count)]
    given = {
        name: arrays if name in (OURS, BARE) else list(map(sys.modules["torch"].from_dlpack, arrays)) for name in calls
    }
    for name, call in calls.items():
        for x in arrays:
            cupy.copyto(x, cupy.asarray(np.ones(x.size, np.float32)))
        cupy.cuda.get_current_stream().synchronize()
        await call(given[name])
        if has_kernels and not all((x.get() == group.size).all() for x in arrays):
            raise AssertionError(f"{name} gave a wrong sum at {size} bytes")
    is_quick = group.size == 1 or not has_kernels
    return await take_turns(group, calls, given, 400 // count if is_quick else 2 if size > 1 << 20 or count > 1 else 20)


async def take_turns(group: aiocoll.Group, calls: dict[str, Call], given: dict[str, list[Any]], repeats: int) -> Row:
    """For each contender, the slowest rank's median seconds for each of its arrays."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in list(calls.items()) * ROUNDS:
        await group.barrier()
        for arrays in [given[name]] * repeats:
            started = time.perf_counter()
            await call(arrays)
            times[name].append((time.perf_counter() - started) / len(arrays))
    slowest = await group.all_reduce(np.array([statistics.median(each) for each in times.values()]), "max")
    return dict(zip(calls, slowest.tolist(), strict=True))


async def measure(
    group: aiocoll.Group, sizes: list[int], directory: str | None, has_kernels: bool
) -> tuple[int, dict[int, Row], dict[str, Row]]:
    """The number of GPUs, a row for each size, and those for many small calls together."""
    import cupy
    from cupy.cuda import nccl

    gpus = cupy.cuda.runtime.getDeviceCount()
    if group.size > gpus:
        os.environ.update(NCCL_HOSTID=f"rank{group.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if not has_kernels:
        make = nccl.NcclCommunicator
        nccl.NcclCommunicator = lambda *_: make(1, nccl.get_unique_id(), 0)
    cupy.cuda.Device(group.rank % gpus).use()
    async with contextlib.AsyncExitStack() as stack:
        calls: dict[str, Call] = {OURS: functools.partial(ours, group)}
        if directory is not None:  # first, so that all use the NCCL that torch was built for
            calls |= await stack.enter_async_context(on_tensors(group, group.rank % gpus, directory))
        calls |= await stack.enter_async_context(bare_nccl(group))
        table = {size: await time_calls(group, calls, size, 1, has_kernels) for size in sizes}
        together = {"in flight": await time_calls(group, calls, PIPELINED_BYTES, IN_FLIGHT, has_kernels)}
        if group.size <= gpus:
            together["in a graph"] = await time_replays(group)
        return gpus, table, together


def report(ranks: int, gpus: int, table: dict[int, Row], together: dict[str, Row], has_kernels: bool) -> bool:
    """Whether the target for this number of ranks is met."""
    note = " (sharing: not multi-GPU figures)" if ranks > gpus else ""
    largest = table[max(table)]

    def cells(row: Row) -> list[str]:
        return [f"{row[name] * 1e6:16.1f}" if name in row else " " * 16 for name in largest]

    print(f"\n{ranks} rank(s) on {min(ranks, gpus)} GPU(s){note}; median microseconds")
    print(f"{'bytes':>10}", *(f"{name:>16}" for name in largest))
    for size, row in table.items():
        print(f"{size:10}", *cells(row))
    for how, row in together.items():
        print(f"{PIPELINED_BYTES:10}", *cells(row), f"each, {IN_FLIGHT} {how}")
    if ranks > 1 and has_kernels:
        share = largest[BARE] / largest[OURS]
        print(f"{share:.1%} of bare NCCL's bandwidth at {max(table)} bytes (target: at least 95%)")
        return share >= 0.95
    if TORCH not in largest:
        return True
    ratio = max(row[name] / row[TORCH] for row in table.values() for name in (OURS, OURS_TENSORS))
    print(f"at worst {ratio:.2f} times the time of torch's blocking call (target: at most 1)")
    return ratio <= 1


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--without-kernels", action="store_true", help="which leaves torch out too")
    parser.add_argument("--check", action="store_true", help="exit with status 1 if a target is missed")
    arguments, met = parser.parse_args(), True
    has_kernels = not arguments.without_kernels
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as directory:
            for_torch = directory if has_kernels and not arguments.no_torch else None
            results = await run_in_processes(measure, ranks, arguments.sizes, for_torch, has_kernels)
        met &= report(ranks, *results[0], has_kernels)
    return int(arguments.check and not met)


if __name__ == "__main__":
    sys.exit(aiocoll.run(main()))
