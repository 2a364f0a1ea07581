"""What each rank of behaviour.py does to time faults. time.monotonic() is one clock for all of a host's processes."""

import asyncio
import contextlib
import os
import signal
import time

import numpy as np

import aiocoll


async def kill(name: str, victim: int) -> dict[str, float]:
    """When the victim was killed, when this rank's pending call failed, and when the new group's first succeeded."""
    moments = {}
    async with aiocoll.init(transport="tcp" if "tcp" in name else "auto") as group:
        await group.barrier()
        if group.rank == victim:
            await asyncio.Event().wait()
        work = group.all_reduce(np.ones(2, np.float32))
        if group.rank == (victim + 1) % group.size:
            await asyncio.sleep(0.05)  # until the others sleep in their calls
            moments["killed"] = time.monotonic()
            os.kill(group.members[victim].pid, signal.SIGKILL)
        try:
            await work
        except aiocoll.PeerLostError as error:
            moments["failed"] = time.monotonic()
            assert error.ranks == [victim], error
        survivors = await group.recover()
        result = await survivors.all_reduce(np.ones(2, np.float32))
        moments["recovered"] = time.monotonic()
        assert (result == group.size - 1).all(), result
        await survivors.barrier()  # so that no exit competes for a core with a rank still being timed
    return moments


async def time_out(name: str, frozen: bool, timeout: float, times: int) -> list[float]:
    """How long after its deadline rank 0 has the error, while the last rank's loop is blocked or it is stopped."""
    found = []
    async with aiocoll.init(transport="tcp" if "tcp" in name else "auto") as world:
        last, x = world.size - 1, np.zeros(2, np.float32)
        for _ in range(times):
            group = await world.dup()
            await group.barrier()
            if world.rank == 0:
                if frozen:
                    await asyncio.sleep(0.02)  # the others need the last rank to leave the barrier
                    os.kill(world.members[last].pid, signal.SIGSTOP)
                deadline = time.monotonic() + timeout
                try:
                    await group.all_reduce(x, timeout=timeout)
                except aiocoll.OpTimeoutError as error:
                    found.append(time.monotonic() - deadline)
                    assert last in error.missing, error
                finally:
                    os.kill(world.members[last].pid, signal.SIGCONT)
            elif world.rank == last:
                time.sleep(timeout + 0.15)
            else:
                with contextlib.suppress(aiocoll.AbortedError):
                    await group.all_reduce(x)
            await world.barrier()
            await group.close()
    return found
