"""What `aiocoll status --watch` costs a job that keeps every core busy with small steps.

    aiocoll run -n 2 benchmarks/watching.py

The watcher draws on a terminal, and runs and is stopped in turns of one interval, so that each of its turns has one
look. The machine's noise hides so small a cost at the default interval, which a shorter one magnifies.
"""

import argparse
import contextlib
import math
import os
import pty
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np

import aiocoll
from aiocoll._cli.status import DEFAULT_INTERVAL

TARGET = 0.01


class Watcher:
    def __init__(self, process: subprocess.Popen[bytes], terminal: int) -> None:
        self._process, self._terminal = process, terminal

    def let_run(self, runs: bool) -> None:
        self._process.send_signal(signal.SIGCONT if runs else signal.SIGSTOP)

    def take_frames(self) -> int:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._terminal, 1 << 20).count(b"steps/s")
        return 0


@contextlib.contextmanager
def watching(interval: float) -> Iterator[Watcher]:
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = sys.executable, "-m", "aiocoll", "status", os.environ["AIOCOLL_STORE"], "--watch"
    with subprocess.Popen([*command, "--interval", str(interval)], stdout=theirs) as process:
        try:
            yield Watcher(process, ours)
        finally:
            process.kill()


async def steps_a_second(job: aiocoll.Job, seconds: float) -> float:
    first, start, weights = job.step, time.perf_counter(), job.state["weights"]
    async for step in job.steps():
        async with step as group:
            gradient = await group.all_reduce(np.tanh(weights @ weights), "avg")
            is_over = await group.broadcast(int(time.perf_counter() - start > seconds), root=0)
        if step.committed:
            weights += 1e-6 * gradient
            if is_over:
                break
    return (job.step - first) / (time.perf_counter() - start)


async def measure(job: aiocoll.Job, interval: float, seconds: float) -> float:
    """Print the slowdown, and return what it comes to at the default interval."""
    with watching(interval) if job.group.rank == 0 else contextlib.nullcontext() as watcher:
        await steps_a_second(job, 3)
        rates: list[float] = []
        frames = 0
        if watcher:
            watcher.take_frames()
        for turn in range(2 * (pairs := int(seconds / interval / 2)) + 1):
            if watcher:
                watcher.let_run(turn % 2 == 1)
            rates.append(await steps_a_second(job, interval))
            frames += watcher.take_frames() if watcher else 0
    # Each watched turn against the two beside it.
    losses = [1 - 2 * rates[turn] / (rates[turn - 1] + rates[turn + 1]) for turn in range(1, len(rates), 2)]
    loss, error = statistics.mean(losses), 2 * statistics.stdev(losses) / math.sqrt(pairs)
    share = interval / DEFAULT_INTERVAL * pairs / max(frames, 1)
    if watcher:
        print(f"every {interval:g} s: {frames} looks in {pairs} turns, at {statistics.median(rates):.0f} steps/s")
        print(f"  {loss:.2%} +- {error:.2%} slower; by default {loss * share:.2%} +- {error * share:.2%}")
    return loss * share if watcher else 0


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--interval", type=float, default=0.2)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--check", action="store_true", help="fail unless the job is slowed by under 1%%")
    args = parser.parse_args()
    async with aiocoll.elastic({"weights": np.full((128, 128), 1e-3, "float32")}) as job:
        loss = await measure(job, args.interval, args.seconds)
    if args.check and loss >= TARGET:
        raise SystemExit("aiocoll misses its target")


if __name__ == "__main__":
    aiocoll.run(main())
