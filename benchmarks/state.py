"""Times `broadcast_state` beside a `broadcast` of the same bytes into new memory: aiocoll run -n 2 benchmarks/state.py

It also finds the memory that the call takes beyond its result, how late it makes a 1 ms ticker, and what ten times as
many arrays cost. Each figure is the worst rank's, in the median round.
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
from behaviour_ranks import bytes_of

import aiocoll

TICK = 1e-3
MOST_TIME, MOST_MEMORY, MOST_LATENESS, MOST_GROWTH = 1.3, 0.1, 5e-3, 12


def make_state(library: str, count: int, size: int) -> dict[str, Any]:
    if library == "torch":
        import torch

        return {f"layer{i}.weight": torch.ones(size // count // 16, 4) for i in range(count)}
    return {f"layer{i}.weight": np.ones((size // count // 16, 4), np.float32) for i in range(count)}


async def watch(group: aiocoll.Group, call: Callable[[], Awaitable[Any]]) -> list[float]:
    """Its seconds, the most that it made a tick late, and how far it raised the peak of memory."""
    lateness = 0.0

    async def tick() -> None:
        nonlocal lateness
        while True:
            due = time.perf_counter() + TICK
            await asyncio.sleep(TICK)
            lateness = max(lateness, time.perf_counter() - due)

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = bytes_of("status", "VmRSS")
    await group.barrier()
    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    start = time.perf_counter()
    result = await call()
    seconds = time.perf_counter() - start
    await asyncio.sleep(2 * TICK)
    ticker.cancel()
    await group.barrier()
    grown = bytes_of("status", "VmHWM") - before
    del result
    return [seconds, lateness, grown]


async def measure(group: aiocoll.Group, rounds: int, size: int, *calls: Callable[[], Awaitable[Any]]) -> np.ndarray:
    found = np.array([[await watch(group, call) for call in calls] for _ in range(1 + rounds)][1:])
    found[..., 2] -= size * (group.rank > 0)  # the result itself
    return np.median(await group.all_reduce(found, "max"), 0)


async def compare(group: aiocoll.Group, library: str, args: argparse.Namespace) -> bool:
    size, root, say = args.mib << 20, group.rank == 0, print if group.rank == 0 else lambda *_: None
    few, many = (make_state(library, count, count * 64) for count in (1_000, 10_000))
    (small, _, _), (large, _, _) = await measure(
        group, args.rounds, 0, lambda: group.broadcast_state(few), lambda: group.broadcast_state(many)
    )
    state, whole = (make_state(library, args.arrays, size), np.ones(size, np.uint8)) if root else (None, None)
    (seconds, late, extra), (plain, plain_late, _) = await measure(
        group,
        args.rounds,
        size,
        lambda: group.broadcast_state(state),
        lambda: group.broadcast(whole if root else np.empty(size, np.uint8)),
    )
    say(f"{library}, {args.mib} MiB in {args.arrays} arrays, {group.size} ranks")
    say(f"  time: {seconds * 1e3:.0f} ms, {seconds / plain:.2f} times a broadcast's {plain * 1e3:.0f} ms")
    say(f"  extra memory: {max(extra, 0) / 2**20:.1f} MiB, {max(extra, 0) / size:.1%}")
    say(f"  the latest tick: {late * 1e3:.1f} ms, and during a broadcast {plain_late * 1e3:.1f} ms")
    say(f"  1,000 and 10,000 small arrays: {small * 1e3:.1f} and {large * 1e3:.1f} ms, {large / small:.1f} times")
    shares = seconds / plain / MOST_TIME, extra / size / MOST_MEMORY, late / MOST_LATENESS, large / small / MOST_GROWTH
    return max(shares) <= 1


async def main(args: argparse.Namespace) -> None:
    async with aiocoll.init() as group:
        met = [await compare(group, library, args) for library in args.libraries]
    if args.check and not all(met):
        raise SystemExit("a target is missed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--arrays", type=int, default=256, help="distilgpt2 with AdamW has 304 in 937 MiB")
    parser.add_argument("--libraries", nargs="+", choices=["numpy", "torch"], default=["numpy", "torch"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    aiocoll.run(main(parser.parse_args()))
