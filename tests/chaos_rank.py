"""One process of a chaos run: it checks every result, survives what it can, and rejoins when it is left out."""

import asyncio
import json
import logging
import os
import random
import signal
import sys
import threading
import zlib

import numpy as np
from processes import holdings

import aiocoll
from aiocoll._engine import shared_pages
from aiocoll._rendezvous import join_queue

LENGTHS = (1, 1000, 40_000, 700_000)
PATTERN = np.arange(max(LENGTHS)) % 1009
in_flight = []
cancel_wanted = False


def report(**event):
    print(json.dumps(event), flush=True)


def cancel_when_possible():
    global cancel_wanted
    cancel_wanted = not any(work.cancel() for work in in_flight)


def start_calls(group, step):
    """Each call's work, the array that it writes, and what that must then hold."""
    rng, rank, size = random.Random(step), group.rank, group.size
    base = PATTERN[: rng.choice(LENGTHS)] + step
    sharers = rng.choice([(), range(size), range(size), range(0, size, 2)])

    def placed(values):
        return np.positive(values, out=group.empty(values.shape, values.dtype)) if rank in sharers else values

    total, copy, letter = placed(base + rank), placed(base * (rank + 1)), placed(np.zeros_like(base))
    rows = placed(np.zeros((size, min(len(base), 50_000)), base.dtype))
    root, row = step % size, base[: rows.shape[1]]
    calls = [
        (group.all_reduce(total), total, base * size + sum(range(size))),
        (group.broadcast(copy, root), copy, base * (root + 1)),
        (group.all_gather(placed(row + rank), out=rows), rows, row + np.arange(size)[:, None]),
        (group.send(base - rank, (rank + 1) % size), base, base),
        (group.recv(letter, (rank - 1) % size), letter, base - (rank - 1) % size),
    ]
    if step == 0:  # open every link, so that what a rank holds does not depend on its place in the group
        ones, got = np.ones(size, int), np.zeros((size, size), int)
        blocks, swapped = group.empty((size, 1 << 13), int), np.zeros((size, 1 << 13), int)  # which passes on the heap
        blocks[:] = 1
        calls.append((group.all_to_all(blocks, out=swapped), swapped, blocks))
        for peer in range(size):
            calls += (group.send(ones, peer, 1), ones, ones), (group.recv(got[peer], peer, 1), got[peer], ones)
    return calls


async def run_step(group, step, sealed):
    calls = start_calls(group, step)
    for work, array, _ in calls:
        work.add_done_callback(lambda _, array=array: sealed.append((array, zlib.crc32(array))))
    in_flight[:] = [work for work, _, _ in calls]
    if cancel_wanted:
        cancel_when_possible()
    ok = True
    for work, array, expected in calls:
        await asyncio.wait([work])
        if work.cancelled() or work.exception():
            assert work.cancelled() or isinstance(work.exception(), aiocoll.GroupError), work.exception()
            group.abort("a call failed")  # a cancelled receive does not break the group by itself
            ok = False
        else:
            assert np.array_equal(array, expected), f"wrong result at step {step}"
    in_flight.clear()
    return ok


def check_sealed(sealed):
    assert all(zlib.crc32(array) == checksum for array, checksum in sealed), "an array was written after its work ended"
    sealed.clear()


async def train(group):
    step, sealed, verdicts = 0, [], []
    while True:
        try:
            agreed = await group.agree(await run_step(group, step, sealed))
            verdicts[:] = [group._local.view.id, step + agreed]
            if not agreed:
                raise aiocoll.GroupError
            if step % 5 == 1:
                report(group=group._local.view.id, size=group.size, holds=holdings())
            step += 1
            larger = await group.admit()
        except aiocoll.GroupError:
            larger = await group.recover()
        check_sealed(sealed)
        if larger is not group:
            # Survivors of one group must have applied the same steps of it.
            report(applied=verdicts)
            group, step, verdicts = larger, 0, []


def show_tasks():
    """For finding where a hang is."""
    for loop in [asyncio.get_running_loop(), *(getattr(thread, "loop", None) for thread in threading.enumerate())]:
        for task in asyncio.all_tasks(loop) if loop else ():
            places, coroutine = [], task.get_coro()
            while frame := getattr(coroutine, "cr_frame", None):
                places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
                coroutine = coroutine.cr_await
            print(os.getpid(), *places, file=sys.stderr)


async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, show_tasks)
    logging.getLogger("aiocoll").setLevel(logging.CRITICAL)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, cancel_when_possible)
    options = {"peer_timeout": float(sys.argv[1]), "timeout": 120, "op_timeout": None}
    way_in = aiocoll.init if "RANK" in os.environ else aiocoll.join
    join_queue.RETRY_AFTER = 0.5  # or each cut would keep its rank out for ten seconds more
    shared_pages(1 << 20)  # the heap is the process's for good
    bare = holdings()
    while True:
        group = await way_in(**options)
        try:
            await train(group)
        except aiocoll.PeerLostError as error:
            report(left_out=str(error))
        await group.close(timeout=0)
        assert holdings() == bare, f"a closed group left {holdings()}, from {bare}"
        way_in = aiocoll.join


if __name__ == "__main__":
    aiocoll.run(main())
