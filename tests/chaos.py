"""Injects seeded faults into a running job of five ranks on three hosts, and checks that it always becomes whole again.

    python tests/chaos.py --faults 1000 --seed 1

Ranks on one host share memory and the hosts use TCP. Without root there are no network namespaces, and so no faults of
the network: all ranks run on this host, and some are told to use TCP. The seed fixes the faults, not the scheduling.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import time
from pathlib import Path

import hosts as namespaces
from control_support import kill_all

PLACES = (0, 0, 1, 1, 2)
LONE = 4  # the slot that has a host to itself
PEER_TIMEOUT = 0.5
HANG = 60
QUIET_LOOKS = 9


class Job:
    def __init__(self, hosts):
        self.hosts, self.processes, self.readers = hosts, {}, set()
        self.latest, self.baseline, self.applied = {}, {}, {}
        self.failure, self.changed, self.departures = None, asyncio.Event(), 0
        self.env = {**os.environ, "AIOCOLL_TOKEN": "chaos", "OMP_NUM_THREADS": "1"}

    async def spawn(self, host, *arguments, **env):
        command = [sys.executable, *map(str, arguments)]
        command = self.hosts.command(host, *command) if self.hosts else command
        return await asyncio.create_subprocess_exec(*command, env={**self.env, **env}, stdout=asyncio.subprocess.PIPE)

    async def start(self):
        address = self.hosts.address(self.hosts.HUB) if self.hosts else "127.0.0.1"
        store = await self.spawn(namespaces.Hosts.HUB, "-m", "aiocoll", "store", "--host", address, "--port", 0)
        self.processes["store"] = store
        port = (await store.stdout.readline()).decode().strip().rpartition(":")[2]
        self.env.update(MASTER_ADDR=address, MASTER_PORT=port)
        for slot in range(len(PLACES)):
            await self.start_rank(slot, RANK=str(slot), WORLD_SIZE=str(len(PLACES)))

    async def start_rank(self, slot, **env):
        env["AIOCOLL_TRANSPORT"] = "auto" if self.hosts or PLACES[slot] == 0 else "tcp"
        script = Path(__file__).with_name("chaos_rank.py")
        self.processes[slot] = process = await self.spawn(PLACES[slot], script, PEER_TIMEOUT, **env)
        reader = asyncio.create_task(self.read(slot, process))
        self.readers.add(reader)
        reader.add_done_callback(self.readers.discard)

    async def read(self, slot, process):
        async for line in process.stdout:
            event = json.loads(line)
            if "group" in event:
                self.latest[slot] = event
            elif "left_out" in event:
                self.departures += 1
            elif event.get("applied"):
                group, steps = event["applied"]
                if self.applied.setdefault(group, steps) != steps:
                    self.failure = f"survivors applied {steps} and {self.applied[group]} steps"
            self.changed.set()
        if await process.wait() != -signal.SIGKILL:
            self.failure = f"the rank in slot {slot} ended with status {process.returncode}"
            self.changed.set()

    async def together(self, slots):
        """Wait until exactly these have since done good steps in one group, and nothing has leaked."""
        self.latest.clear()

        def done():
            events = [self.latest.get(slot) for slot in slots]
            if not all(
                event and (event["group"], event["size"]) == (events[0]["group"], len(slots)) for event in events
            ):
                return False
            return len(slots) < len(PLACES) or all(map(self.holds_no_more, self.baseline))

        try:
            async with asyncio.timeout(HANG):
                while not self.failure and not done():
                    self.changed.clear()
                    await self.changed.wait()
        except TimeoutError:
            for slot in slots:
                self.processes[slot].send_signal(signal.SIGUSR2)
            await asyncio.sleep(1)
            raise AssertionError(f"a hang or a leak: {slots} show {self.latest}, from {self.baseline}") from None
        assert not self.failure, self.failure

    async def take_baseline(self):
        """What each rank holds before any fault. One look may catch a socket that is being opened or closed."""
        looks = []
        for _ in range(QUIET_LOOKS):
            await self.together(range(len(PLACES)))
            looks.append({slot: event["holds"] for slot, event in self.latest.items()})
        for slot, kinds in looks[0].items():
            self.baseline[slot] = {kind: statistics.median(look[slot][kind] for look in looks) for kind in kinds}

    def holds_no_more(self, slot):
        return all(count <= self.baseline[slot][kind] for kind, count in self.latest[slot]["holds"].items())

    async def stop(self):
        await kill_all(self.processes.values())
        await asyncio.gather(*self.readers)


async def inject(job, rng, fault):
    everyone = list(range(len(PLACES)))
    victim, second = rng.sample(everyone, 2)
    process = job.processes[victim]
    await asyncio.sleep(rng.uniform(0, 0.03))
    if fault == "cancel":
        process.send_signal(signal.SIGUSR1)
    elif fault in ("kill", "two kills"):
        victims = [victim, second][: 1 + (fault == "two kills")]
        for slot in victims:
            job.processes[slot].kill()
            await job.processes[slot].wait()
            await asyncio.sleep(rng.uniform(0, 0.03))
        for slot in victims:
            await job.start_rank(slot)
    elif fault in ("stop", "pause"):
        process.send_signal(signal.SIGSTOP)
        if fault == "stop":
            await job.together([slot for slot in everyone if slot != victim])
        else:
            await asyncio.sleep(rng.uniform(0, 1.2 * PEER_TIMEOUT))
        process.send_signal(signal.SIGCONT)
    elif fault == "reset":
        departures = job.departures
        job.hosts.reset(PLACES[victim])
        await job.together(everyone)
        assert job.departures == departures, "a reset lost a rank"
    elif fault in ("cut link", "one-way cut"):
        # The third host reaches both. The lone rank has the most bad links, and so is the one to leave.
        pair = rng.sample([PLACES[LONE], rng.randrange(2)], 2)
        job.hosts.cut_between(*pair, one_way=fault == "one-way cut")
        await job.together([slot for slot in everyone if slot != LONE])
        job.hosts.mend_between(*pair)
    else:
        job.hosts.cut(PLACES[victim])
        await job.together([slot for slot in everyone if PLACES[slot] != PLACES[victim]])
        job.hosts.mend(PLACES[victim])
    await job.together(everyone)


async def chaos(faults, seed):
    """Returns how many faults of each kind the job survived."""
    rng, survived = random.Random(seed), collections.Counter()
    with namespaces.Hosts(3) if namespaces.available() else contextlib.nullcontext() as hosts:
        kinds = ["cancel", "kill", "stop", "cancel", "pause", "two kills"]
        if hosts:
            kinds += ["partition", "cut link", "one-way cut"] + ["reset"] * 2 * namespaces.can_reset()
        job = Job(hosts)
        try:
            await job.start()
            await job.take_baseline()
            while survived.total() < faults:
                for fault in rng.sample(kinds, len(kinds))[: faults - survived.total()]:
                    started = time.monotonic()
                    await inject(job, rng, fault)
                    survived[fault] += 1
                    print(
                        f"{survived.total()}: {fault}, whole again after {time.monotonic() - started:.2f} s", flush=True
                    )
        finally:
            await job.stop()
    return survived


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("survived:", dict(asyncio.run(chaos(options.faults, options.seed))))
