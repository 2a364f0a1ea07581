"""What a call costs its caller does not grow with its size, or with the calls that are pending."""

import asyncio
import mmap
import os
import resource
import subprocess

import numpy as np
import pytest
from control_support import idle, spin_until
from processes import finish, scripts

from aiocoll.testing import ranks


def pages_touched_here():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def untouched(pages):
    """Whichever thread first reads or writes one of its pages takes a fault."""
    memory = mmap.mmap(-1, pages * mmap.PAGESIZE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, "uint8")


@pytest.mark.parametrize("receive_first", [False, True])
async def test_a_large_message_to_oneself_is_not_copied_by_the_caller(receive_first):
    pages = 20_000
    x, y = untouched(pages), untouched(pages)
    x[-3:] = 1, 2, 3
    async with ranks(1) as (group,):
        before = pages_touched_here()
        if receive_first:
            await asyncio.gather(group.recv(y, 0, timeout=None), group.send(x, 0, timeout=0))
        else:
            await group.send(x, 0)
            await group.recv(y, 0, timeout=0)
        assert pages_touched_here() - before < pages / 10
        assert np.array_equal(x, y)


async def test_a_large_message_is_not_put_back_by_the_caller():
    pages = 20_000
    x, first, second = np.full(pages * mmap.PAGESIZE, 7, "uint8"), untouched(pages), untouched(pages)
    async with ranks(2) as (sender, receiver):
        work, send = receiver.recv(first, 0), sender.send(x, 1)
        spin_until(idle(receiver))
        before = pages_touched_here()
        assert work.cancel()
        await asyncio.wait([work, send])
        first[:] = 0
        await receiver.recv(second, 0)
        assert pages_touched_here() - before < pages / 10
        assert np.array_equal(second, x)


COUNT_YIELDS = """
#include <sys/syscall.h>
#include <unistd.h>
static thread_local long count;
extern "C" long yields() { return count; }
extern "C" int sched_yield() { return ++count, syscall(SYS_sched_yield); }
"""


@pytest.mark.parametrize("call", ["group.recv(x, 1, tag=i % 3)", "group.send(x, 1)"])
async def test_calls_that_pile_up_do_not_each_wait_for_the_peer(call, tmp_path, port):
    """A caller that waits for its peer offers the core, which a preloaded library counts."""
    library = tmp_path / "yields.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=COUNT_YIELDS.encode(), check=True)
    source = f"""
        import ctypes
        yields, x = ctypes.CDLL("{library}").yields, np.zeros(10_000)

        async def main():
            async with aiocoll.init() as group:
                if RANK == 1:
                    return await group.wait_broken()
                works, waited = [], 0
                for i in range(32_000):
                    before = yields()
                    works.append({call})
                    waited += yields() > before
                print(waited)
                group.abort()
                await asyncio.gather(*works, return_exceptions=True)
        asyncio.run(main())
    """
    async with scripts(source, 2, port, LD_PRELOAD=f"{os.environ.get('LD_PRELOAD', '')} {library}") as (first, _):
        assert int(await finish(first)) <= 1
