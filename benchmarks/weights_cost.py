"""What publishing costs on one host, for a model and for one ten times as large. Run it with `aiocoll run -n 2`.

It times `publish` beside a copy into tensors that are already there, and an update beside `broadcast_state` and the
copy that must follow that. Then it freezes the subscriber, publishes on, and watches the trainer's memory.
"""

import argparse
import asyncio
import os
import resource
import signal
import statistics
import time
from pathlib import Path

import torch

import aiocoll

TENSORS, REPEATS, LAG = 80, 9, 200


def change(state: dict[str, torch.Tensor], every: int) -> None:
    for tensor in state.values():
        tensor.view(-1)[torch.randint(every, ()) :: every] *= -1.01


def copy(state: dict[str, torch.Tensor], into: dict[str, torch.Tensor]) -> None:
    for name, tensor in state.items():
        into[name].copy_(tensor)


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


async def measure(world: aiocoll.Group, pool: aiocoll.Pool, size: int) -> dict[str, float]:
    async def timed(action, every: int) -> tuple[float, float]:
        """Rank 0's own time, and that until both have ended."""
        spans = []
        for _ in range(REPEATS):
            if is_trainer:
                change(state, every)
            await world.barrier()
            await asyncio.sleep(0.05)
            started = time.monotonic()
            await action()
            own, other = await world.all_gather_object(time.monotonic())
            spans.append((own - started, max(own, other) - started))
        return tuple(map(statistics.median, zip(*spans, strict=True)))

    async def plain_copy() -> None:
        if is_trainer:
            copy(state, twin)

    async def broadcast() -> None:
        received = await world.broadcast_state(state)
        if not is_trainer:
            copy(received, state)

    async def update(source=None) -> None:
        await publisher.publish(source or state, dtype=torch.bfloat16) if is_trainer else (await anext(updates)).apply()

    is_trainer, name = world.rank == 0, f"model of {size}"
    state = {str(number): torch.randn(size // 2 // TENSORS).bfloat16() for number in range(TENSORS)}
    twin, master = (
        {key: tensor.to(kind, copy=True) for key, tensor in state.items()} for kind in (torch.bfloat16, torch.float32)
    )
    found, before = (
        {"copy": (await timed(plain_copy, 100))[0], "broadcast": (await timed(broadcast, 100))[1]},
        resident(),
    )
    async with (publisher := pool.publisher(name)) if is_trainer else (updates := pool.subscribe(name, state)):
        found["publish"], found["update"] = await timed(update, 100)
        found["dense"] = (await timed(update, 1))[1]
        found["publish float32"] = (await timed(lambda: update(master), 100))[0]
        found["copy float32"] = (await timed(lambda: asyncio.sleep(0, is_trainer and copy(master, twin)), 100))[0]
        found["memory"] = (resident() - before) / size
        if is_trainer:
            os.kill(pid := world.members[1].pid, signal.SIGSTOP)
            try:
                for version in range(1, LAG + 1):
                    change(state, 10_000)
                    await publisher.publish(state)
                    if version in (LAG // 20, LAG):
                        found[f"memory at {version}"] = (resident() - before) / size
            finally:
                os.kill(pid, signal.SIGCONT)
        await world.barrier()
    return found


async def main(args: argparse.Namespace) -> None:
    async with aiocoll.init(peer_timeout=600) as world, aiocoll.pool(peer_timeout=600) as pool:
        small, large = [await measure(world, pool, args.megabytes * 10**6 * times) for times in (1, 10)]
        if world.rank:
            return
    print(f"{'':<20}{args.megabytes:>8} MB{10 * args.megabytes:>8} MB   ratio   (ms, and memory in models)")
    for name in small:
        scale = 1 if name.startswith("memory") else 1e3
        print(f"{name:<20}{small[name] * scale:>11.2f}{large[name] * scale:>11.2f}{large[name] / small[name]:>8.1f}")
    held = max(each[f"publish{kind}"] / each[f"copy{kind}"] for each in (small, large) for kind in ("", " float32"))
    grown = max(each[f"memory at {LAG}"] - each[f"memory at {LAG // 20}"] for each in (small, large))
    scaling = max(large[name] / small[name] for name in ("publish", "update"))
    print(f"publish takes up to {held:.2f} copies. Memory grows by {grown:.2f} models with the lag.")
    if args.check and (held > 1.5 or grown > 0.1 or scaling > 13):
        raise SystemExit("a target is missed")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--megabytes", type=int, default=164, help="of the smaller model, in bfloat16")
parser.add_argument("--check", action="store_true", help="fail past 1.5 copies, if memory grows, or unless it scales")
aiocoll.run(main(parser.parse_args()))
