"""Kills, freezes and adds processes at random, while a trainer publishes rows to subscribers that hold columns.

    python tests/weights_chaos.py --faults 300 --seed 1

Each subscriber checks every element before and after each update. After each fault all that run must get a new version.
The seed fixes the faults, not the scheduling.
"""

import argparse
import asyncio
import collections
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from control_support import kill_all, reserve_port

MEMBER = Path(__file__).with_name("weights_member.py")
FAULTS = ("kill", "kill", "kill two", "join", "join", "freeze", "pause", "pause", "trainer", "trainer pause", "store")
SLICES = ((0, 2), (1, 2), (0, 1))  # which part of how many
FEWEST, MOST, HANG = 5, 8, 90


class Fleet:
    def __init__(self, port, peer_timeout, rng):
        self.port, self.peer_timeout, self.rng = port, peer_timeout, rng
        self.env = {**os.environ, "AIOCOLL_TOKEN": "chaos", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        self.store, self.trainers, self.subscribers, self.readers = [], [], [], []
        self.published, self.applied, self.updates, self.generation = (0, 0), {}, 0, 0
        self.failure, self.changed = None, asyncio.Event()

    async def spawn(self, *arguments):
        env = {**self.env, "AIOCOLL_TRANSPORT": self.rng.choice(["auto", "tcp"]), "OPENBLAS_NUM_THREADS": "1"}
        command = sys.executable, *map(str, arguments)
        return await asyncio.create_subprocess_exec(*command, env=env, stdout=asyncio.subprocess.PIPE)

    async def start_member(self, *arguments):
        process = await self.spawn(MEMBER, self.peer_timeout, *arguments)
        self.readers.append(asyncio.create_task(self.read(process)))
        return process

    async def start_store(self):
        self.store = [await self.spawn("-m", "aiocoll", "store", "--host", "127.0.0.1", "--port", self.port)]
        await self.store[0].stdout.readline()

    async def start_trainer(self, size):
        self.generation += 1
        self.trainers = [await self.start_member("trainer", self.generation, rank, size) for rank in range(size)]

    async def start_subscriber(self, part, parts):
        self.subscribers.append(await self.start_member("subscriber", part, parts))

    async def read(self, process):
        async for line in process.stdout:
            match json.loads(line) if line.endswith(b"\n") else None:
                case ["published", *stamp]:
                    self.published = max(self.published, tuple(stamp))
                case ["applied", *stamp]:
                    self.applied[process], self.updates = tuple(stamp), self.updates + 1
            self.changed.set()
        if await process.wait() != -signal.SIGKILL:
            self.failure = f"pid {process.pid} ended with status {process.returncode}"
            self.changed.set()

    async def all_advance(self, but=()):
        """Wait until every subscriber has a version that is yet to be published."""
        goal = max(self.published, (self.generation, 0))
        try:
            async with asyncio.timeout(HANG):
                while not self.failure and any(
                    self.applied.get(each, (0, 0)) <= goal for each in self.subscribers if each not in but
                ):
                    self.changed.clear()
                    await self.changed.wait()
        except TimeoutError:
            have = {each.pid: self.applied.get(each) for each in self.subscribers}
            raise AssertionError(f"a hang with {self.published} published: {have}") from None
        assert not self.failure, self.failure

    async def kill_trainer(self):
        for process in self.trainers:  # or the others would end by themselves, with an error
            process.send_signal(signal.SIGSTOP)
        await kill_all(self.trainers)
        self.trainers = []

    async def stop(self):
        await self.kill_trainer()
        await kill_all([*self.subscribers, *self.store])
        await asyncio.gather(*self.readers)


async def inject(fleet, rng, fault):
    await asyncio.sleep(rng.uniform(0, 0.05))
    victim = rng.choice(fleet.trainers if fault == "trainer pause" else fleet.subscribers)
    if fault in ("kill", "kill two", "join"):
        count = {"kill": 1, "kill two": 2, "join": len(fleet.subscribers) >= MOST}[fault]
        await kill_all([fleet.subscribers.pop(rng.randrange(len(fleet.subscribers))) for _ in range(count)])
        for _ in range(max(fault == "join", FEWEST - len(fleet.subscribers))):
            await fleet.start_subscriber(*rng.choice(SLICES))
    elif fault == "trainer":
        await fleet.kill_trainer()
        await fleet.start_trainer(rng.choice([1, 3, 3]))
    elif fault == "store":
        await kill_all(fleet.store)
        await fleet.all_advance()
        await fleet.start_store()
    else:
        victim.send_signal(signal.SIGSTOP)
        if fault == "freeze":  # for long enough that it may be left out
            await asyncio.gather(
                fleet.all_advance(but=[victim]), asyncio.sleep(rng.uniform(0, 1.5 * fleet.peer_timeout))
            )
        else:
            await asyncio.sleep(rng.uniform(0, 1.5 if fault == "pause" else 0.5))
        victim.send_signal(signal.SIGCONT)
    await fleet.all_advance()


async def chaos(faults, seed):
    """Return how many faults of each kind were survived, and how many updates were checked."""
    rng, survived = random.Random(seed), collections.Counter()
    with reserve_port() as reserved:
        fleet = Fleet(reserved.getsockname()[1], 5.0, rng)
        try:
            await fleet.start_store()
            await fleet.start_trainer(3)
            for slot in range(FEWEST + 1):
                await fleet.start_subscriber(*SLICES[slot % 2])
            await fleet.all_advance()
            while survived.total() < faults:
                for fault in rng.sample(FAULTS, len(FAULTS))[: faults - survived.total()]:
                    started = time.monotonic()
                    await inject(fleet, rng, fault)
                    survived[fault] += 1
                    print(f"{survived.total()}: {fault}, whole after {time.monotonic() - started:.2f} s", flush=True)
        finally:
            await fleet.stop()
    return survived, fleet.updates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    survived, updates = asyncio.run(chaos(**vars(parser.parse_args())))
    print(f"survived {dict(survived)}, and checked {updates} updates")
