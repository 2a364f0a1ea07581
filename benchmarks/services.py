"""Measures keyed calls and pools.

keys       a keyed all-reduce of 8 B beside an unkeyed one, 1,000 in flight beside 10, and as many tasks
messages   a pool's send beside `send_state` between the same two processes
isolation  the longest gap between two healthy members' messages, while one member hangs, one freezes and one is killed
scale      how long 256 members take to find each other, and the processor time of an idle one
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

import aiocoll

MOST_KEYED, MOST_IN_FLIGHT, MOST_MESSAGE, LONGEST_GAP, MOST_IDLE = 3, 1, 1.1, 0.1, 1e-3
CALLS_PER_BATCH = 10_000


@contextlib.contextmanager
def store() -> Iterator[str]:
    command = [sys.executable, "-m", "aiocoll", "store", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"tcp://127.0.0.1:{process.stdout.readline().strip().rpartition(':')[2]}"
        finally:
            process.kill()


def run(member: Callable[..., Awaitable[Any]], count: int, *args: Any, answers: int | None = None) -> list[Any]:
    """Fork processes that each run `member(address, number, *args)`, and return the first answers that are not None."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def main(number: int) -> None:
        if (result := aiocoll.run(member(address, number, *args))) is not None:
            results.put(result)

    with store() as address:
        processes = [context.Process(target=main, args=(number,)) for number in range(count)]
        try:
            for process in processes:
                process.start()
            return [results.get(timeout=600) for _ in range(answers or count)]
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()


async def in_turns(group: aiocoll.Group, rounds: int, *batches: Callable[[], Awaitable[int]]) -> np.ndarray:
    """Return the slowest rank's seconds a call, by round and batch. Each batch returns how many calls it made."""
    times = np.zeros((1 + rounds, len(batches)))
    for place in np.ndindex(times.shape):
        await group.barrier()
        started = time.perf_counter()
        calls = await batches[place[1]]()
        times[place] = (time.perf_counter() - started) / calls
    return (await group.all_reduce(times, "max"))[1:]


def compare(label: str, times: np.ndarray) -> float:
    """Print how the first column of times compares with the second, and return that."""
    (ours, theirs), (low, ratio, high) = np.median(times, 0), np.percentile(times[:, 0] / times[:, 1], [25, 50, 75])
    print(f"  {label}: {ours * 1e6:.1f} against {theirs * 1e6:.1f} µs, {ratio:.2f} times ({low:.2f}-{high:.2f})")
    return ratio


async def keyed_rank(address: str, rank: int, transport: str, rounds: int) -> np.ndarray:
    async def lone(is_keyed: bool) -> int:
        for key in range(2000):
            await (group.all_reduce(x, key=key) if is_keyed else group.all_reduce(x))
        return 2000

    async def in_flight(count: int) -> int:
        for order in random.permuted(np.tile(range(count), (CALLS_PER_BATCH // count, 1)), axis=1).tolist():
            await asyncio.gather(*(group.all_reduce(arrays[key], key=key) for key in order))
        return CALLS_PER_BATCH

    async def request(key: int, calls: int) -> None:
        for _ in range(calls):
            await group.all_reduce(arrays[key], key=key)

    async def tasks(count: int) -> int:
        await asyncio.gather(*(request(key, CALLS_PER_BATCH // count) for key in random.permutation(count).tolist()))
        return CALLS_PER_BATCH

    arrays, random = [np.zeros(2, np.float32) for _ in range(1000)], np.random.default_rng(rank)
    x = arrays[0]
    async with aiocoll.init(address, rank=rank, world_size=2, transport=transport) as group:
        cases = (lone, True), (lone, False), (in_flight, 1000), (in_flight, 10), (tasks, 1000), (tasks, 10)
        batches = itertools.starmap(functools.partial, cases)
        return await in_turns(group, rounds, *batches)


def keys(args: argparse.Namespace) -> bool:
    met = True
    for transport in ("auto", "tcp"):
        times = run(keyed_rank, 2, transport, args.rounds)[0]
        print("Keyed calls", "over TCP" if transport == "tcp" else "through shared memory")
        met &= compare("a lone one, against an unkeyed one", times[:, :2]) <= MOST_KEYED
        met &= compare("each of 1,000 in flight, against each of 10", times[:, 2:4]) <= MOST_IN_FLIGHT
        compare("a call of each of 1,000 tasks, against one of each of 10", times[:, 4:])
    return met


async def message_member(address: str, number: int, transport: str, size: int, rounds: int) -> np.ndarray:
    async def batch(call: Callable[[], Awaitable[Any]]) -> int:
        for _ in range(count := max(8, min(200, (32 << 20) // size))):
            # Kept, as by any receiver. One that is dropped at once is freed at different moments by the two calls.
            latest[0] = await call()
        return count

    state, latest = {"weights": np.ones(size, np.uint8)}, [None]
    async with aiocoll.pool(address, transport=transport) as pool:
        members = await pool.wait_for(None, 2)
        group = await pool.group(members)
        pooled, plain = (lambda: pool.send(state, members[1])), lambda: group.send_state(state, 1)
        if group.rank:
            pooled, plain = pool.recv, lambda: group.recv_state(0)
        return await in_turns(group, rounds, lambda: batch(pooled), lambda: batch(plain))


def messages(args: argparse.Namespace) -> bool:
    met = True
    for transport in ("auto", "tcp"):
        print("A pool's message against send_state,", "over TCP" if transport == "tcp" else "through shared memory")
        for label, size in ("8 B", 8), ("1 MiB", 1 << 20), ("16 MiB", 16 << 20):
            ratio = compare(label, run(message_member, 2, transport, size, args.rounds)[0])
        met &= ratio <= MOST_MESSAGE
    return met


async def isolated_member(address: str, number: int, size: int, fault_at: float) -> Any:
    """Member 0 answers whoever sends to it. The others send and wait for the answer, until the last three fail."""
    state = np.ones(size, np.uint8)
    async with aiocoll.pool(address, role="hub" if number == 0 else "spoke") as pool:
        (hub,) = await pool.wait_for("hub")
        await pool.wait_for("spoke", 4)
        answers = set()
        while number == 0:
            sender, _ = await pool.recv()
            answers.add(task := asyncio.create_task(pool.send(state, sender)))
            task.add_done_callback(lambda task: answers.discard(task) or task.cancelled() or task.exception())
        faults = {2: (time.sleep, 1000), 3: (signal.raise_signal, signal.SIGSTOP), 4: (signal.raise_signal, 9)}
        if number in faults:
            asyncio.get_running_loop().call_later(fault_at, *faults[number])
        started, times = time.perf_counter(), []
        while time.perf_counter() < started + fault_at + 1:
            await pool.send(state, hub)
            await pool.recv(hub)
            times.append(time.perf_counter() - started)
        gaps = [(end, end - start) for start, end in itertools.pairwise(times)]
        return [max(gap for end, gap in gaps if (end > fault_at - 0.05) is later) for later in (False, True)]


def isolation(args: argparse.Namespace) -> bool:
    print("The longest round trip of a healthy member, while three others send to the same one and then fail")
    met, random = True, np.random.default_rng(0)
    for label, size in ("1 KiB", 1 << 10), ("1 MiB", 1 << 20), ("8 MiB", 8 << 20):
        trials = [run(isolated_member, 5, size, random.uniform(0.5, 0.6), answers=1)[0] for _ in range(args.trials)]
        before, after = np.max(trials, 0)
        print(f"  {label}: {after * 1e3:.0f} ms in {args.trials} trials, and before the faults {before * 1e3:.0f} ms")
        met &= after <= LONGEST_GAP
    return met


async def idle_member(address: str, number: int, count: int, seconds: float) -> tuple[float, float, float]:
    """Return when it began, when it saw all the others, and its share of a core while it then waited for a message."""
    began = time.monotonic()
    pool = await aiocoll.pool(address)
    members = await pool.wait_for(None, count)
    formed, place = time.monotonic(), members.index(pool.me)
    await asyncio.gather(pool.send(None, members[place - 1]), pool.recv())  # so that it has two pairs to keep
    waiting = asyncio.create_task(pool.recv())
    await asyncio.sleep(10)
    used = time.process_time()
    await asyncio.sleep(seconds)
    share = (time.process_time() - used) / seconds
    await asyncio.sleep(10)  # so that none leaves while another measures
    waiting.cancel()
    return began, formed, share


def scale(args: argparse.Namespace) -> bool:
    began, formed, shares = np.transpose(run(idle_member, args.members, args.members, 20))
    print(f"{args.members} members, each a process")
    print(f"  all have seen all {formed.max() - began.min():.1f} s after the first began to enter")
    print(f"  an idle one takes {np.median(shares):.3%} of a core, and at most {shares.max():.3%}")
    return shares.max() <= MOST_IDLE


if __name__ == "__main__":
    parts = {part.__name__: part for part in (keys, messages, isolation, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--members", type=int, default=256)
    parser.add_argument("--check", action="store_true", help="fail if a target is missed")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    met = [parts[name](options) for name in options.parts or parts]
    if options.check and not all(met):
        raise SystemExit("a target is missed")
