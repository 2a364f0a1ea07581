import ctypes
import gc
import sys

import numpy as np
import pytest
from processes import holdings, resident_bytes

import aiocoll
from aiocoll.testing import run_in_processes

MIB = 1 << 20


async def growth_over_small_calls(group, calls):
    x, sizes = np.zeros(2, "float32"), []
    for _ in range(2):
        for i in range(calls // 2):
            await group.all_reduce(x)
            if i % 100 == 0:
                await group.all_gather_object(i)
        sizes.append(resident_bytes())
    return sizes[1] - sizes[0]


@pytest.mark.timeout(900)  # where both ranks share a core with a busy process, a call takes 200 µs and not 1
async def test_memory_is_flat_over_a_million_small_calls():
    growth = await run_in_processes(growth_over_small_calls, 2, 1_000_000)
    print("growth in bytes over the second half:", growth)
    assert max(growth) < MIB


async def growth_over_cycles(outer, port, spans, cycles):
    looks = []
    await outer.barrier()  # which opens its links, before anything is counted
    for _ in range(spans):
        for _ in range(cycles):
            async with aiocoll.init(f"tcp://127.0.0.1:{port}", rank=outer.rank, world_size=2) as group:
                await group.all_reduce(np.ones(1000))
        del group
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # what the allocator keeps in reserve is no leak
        looks.append((resident_bytes(), sys.getallocatedblocks(), holdings()))
        await outer.barrier()  # a peer that left before the count would take a descriptor with it
    resident, blocks, held = zip(*looks, strict=True)
    assert held[-1] == held[0]
    assert blocks[-1] - blocks[0] < (spans - 1) * cycles, "a Python object leaks in each cycle"
    return np.diff(resident).tolist()


async def test_memory_is_flat_over_a_thousand_inits(port):
    cycles = 170
    growth = await run_in_processes(growth_over_cycles, 2, port, 6, cycles)
    print("growth in bytes over each span after the first:", growth)
    # A leak shows in every span. Python's table of interned strings grows by most of a MiB in just one.
    assert np.median(growth, axis=1).max() < 2048 * cycles


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


async def extra_for_a_large_array(group):
    x = np.ones(32 * MIB, "float32")
    before = resident_bytes()
    for view in x, x[::2]:
        await group.all_reduce(view)
        await group.reduce(view)
        await group.broadcast(view)
    return peak_bytes() - before


async def test_extra_memory_does_not_grow_with_the_array(transport):
    extra = await run_in_processes(extra_for_a_large_array, 8, transport=transport)
    print("extra bytes:", extra)
    assert max(extra) < 32 * MIB
