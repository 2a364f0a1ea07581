"""One process of service_chaos.py. It gives calls up at random, checks all that comes, and reports each outcome."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import signal
import sys

import numpy as np

import aiocoll

LENGTHS, WEIGHTS = (1, 1000, 50_000, 700_000), (20, 8, 4, 1)
ORDERS = 2  # the tag on which the oldest member names a group
REQUESTS = 12

rng = random.Random(int(sys.argv[2]))


def report(*event):
    print(json.dumps(event), flush=True)


async def impatiently(call, *arguments, patience, **options):
    """Give a call up after a random time, by its own timeout or by cancelling it."""
    limit = rng.choice([0, 0.0005, 0.005, *[patience] * 12])
    if rng.random() < 0.5:
        return await call(*arguments, **options, timeout=limit)
    async with asyncio.timeout(limit):
        return await call(*arguments, **options)


async def keep_sending(pool, numbers, stopping):
    while not stopping.is_set():
        name, receiver = f"{os.getpid()}-{(number := next(numbers))}", rng.choice(pool.members())
        x = np.full(rng.choices(LENGTHS, WEIGHTS)[0], number)
        try:
            await impatiently(pool.send, (name, x), receiver, rng.randrange(2), patience=rng.choice([0.1, 3]))
            report("sent", name, receiver.pid)
        except (TimeoutError, aiocoll.PeerLostError):
            report("unsent", name)
        x[:] = -1
        await asyncio.sleep(rng.uniform(0, 0.02))


async def keep_receiving(pool, tag):
    while True:
        named = rng.choice(pool.members()) if rng.random() < 0.2 else None
        with contextlib.suppress(TimeoutError, aiocoll.PeerLostError):
            sender, (name, x) = await impatiently(pool.recv, named, tag, patience=0.02)
            pid, number = map(int, name.split("-"))
            assert pid == sender.pid == (named or sender).pid and (x == number).all(), name
            report("received", name)


async def request(group, key):
    await asyncio.sleep(rng.uniform(0, 0.03))
    x = np.full(random.Random(key).choices(LENGTHS, WEIGHTS)[0], 100 * key + group.rank)
    try:
        await impatiently(group.all_reduce, x, key=key, patience=1)
    except (TimeoutError, aiocoll.AbandonedError):
        x[:] = -1
        return False
    assert (x == 100 * key * group.size + sum(range(group.size))).all(), f"a wrong sum for key {key}"
    return True


async def sum_in(group, pool):
    """Until the group breaks, or the pool has other members."""
    for first in itertools.count(0, REQUESTS):
        keys = range(first, first + REQUESTS)
        outcomes = await asyncio.gather(*(request(group, key) for key in keys), return_exceptions=True)
        for error in sorted((each for each in outcomes if isinstance(each, Exception)), key=is_group_error):
            raise error
        if any(outcomes):
            report("summed", [member.pid for member in group.members], sum(outcomes))
        if not await group.all_reduce(list(group.members) == pool.members(), "min", timeout=2):
            return


def is_group_error(error):
    return isinstance(error, aiocoll.GroupError)


async def keep_summing(pool):
    while True:
        with contextlib.suppress(TimeoutError, aiocoll.GroupError):
            if (members := pool.members())[0] == pool.me:
                await asyncio.gather(*(pool.send(members, each, ORDERS, timeout=2) for each in members[1:]))
            else:
                _, members = await pool.recv(tag=ORDERS, timeout=0.5)
            async with asyncio.timeout(2):
                group = await pool.group(members)
            try:
                await sum_in(group, pool)
            finally:
                await group.close(timeout=0)
        await asyncio.sleep(0.02)


async def main():
    logging.getLogger("aiocoll").setLevel(logging.CRITICAL)
    loop, stopping, numbers = asyncio.get_running_loop(), asyncio.Event(), itertools.count()
    loop.set_exception_handler(lambda _, context: (print(context, file=sys.stderr), os._exit(3)))
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_signal_handler(signal.SIGUSR1, signal.sigwait, [signal.SIGUSR2])
    async with aiocoll.pool(peer_timeout=float(sys.argv[1])) as pool, asyncio.TaskGroup() as tasks:
        for work in (keep_summing(pool), *(keep_receiving(pool, tag) for tag in (0, 0, 1, 1))):
            tasks.create_task(work)
        await asyncio.gather(*(keep_sending(pool, numbers, stopping) for _ in range(3)))
        report("stopped")


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    aiocoll.run(main())
