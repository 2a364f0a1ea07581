"""Injects seeded faults into a pool of five on three hosts, whose members swap messages and make keyed calls.

    python tests/service_chaos.py --faults 300 --seed 1

Each member checks its own sums. At the end the senders' outcomes are held against what was received. Without root there
are no network namespaces, and so no faults of the network. The seed fixes the faults, not the scheduling.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import hosts as namespaces
from control_support import kill_all, reserve_port

PLACES = (0, 0, 1, 1, 2)
PEER_TIMEOUT = 1.0
HANG = 90


class Service:
    def __init__(self, hosts, port):
        self.hosts, self.port, self.processes, self.readers = hosts, port, {}, []
        self.address = hosts.address(hosts.HUB) if hosts else "127.0.0.1"
        self.env = {**os.environ, "AIOCOLL_TOKEN": "chaos", "MASTER_ADDR": self.address, "MASTER_PORT": str(port)}
        self.sent, self.unsent, self.received, self.killed = {}, set(), collections.Counter(), set()
        self.reached, self.summed, self.stopped = collections.defaultdict(set), {}, set()
        self.sums, self.failure, self.changed = 0, None, asyncio.Event()

    async def spawn(self, host, *arguments, **env):
        command = [sys.executable, *map(str, arguments)]
        command = self.hosts.command(host, *command) if self.hosts else command
        return await asyncio.create_subprocess_exec(*command, env={**self.env, **env}, stdout=asyncio.subprocess.PIPE)

    async def start_store(self):
        command = "-m", "aiocoll", "store", "--host", self.address, "--port", self.port
        self.processes["store"] = await self.spawn(namespaces.Hosts.HUB, *command)
        await self.processes["store"].stdout.readline()

    async def start_member(self, slot):
        transport = "auto" if self.hosts or PLACES[slot] == 0 else "tcp"
        script = Path(__file__).with_name("service_member.py")
        process = await self.spawn(PLACES[slot], script, PEER_TIMEOUT, len(self.readers), AIOCOLL_TRANSPORT=transport)
        self.processes[slot] = process
        self.readers.append(asyncio.create_task(self.read(process)))

    async def read(self, process):
        async for line in process.stdout:
            match json.loads(line) if line.endswith(b"\n") else None:
                case ["sent", message, receiver]:
                    self.sent[message] = process.pid, receiver
                    self.reached[process.pid].add(receiver)
                case ["unsent", message]:
                    self.unsent.add(message)
                case ["received", message]:
                    self.received[message] += 1
                case ["summed", pids, count]:
                    self.summed[process.pid], self.sums = set(pids), self.sums + count
                case ["stopped"]:
                    self.stopped.add(process.pid)
            self.changed.set()
        if await process.wait() != -signal.SIGKILL:
            self.failure = f"pid {process.pid} ended with status {process.returncode}"
            self.changed.set()

    async def until(self, condition, what):
        try:
            async with asyncio.timeout(HANG):
                while not self.failure and not condition():
                    self.changed.clear()
                    await self.changed.wait()
        except TimeoutError:
            raise AssertionError(f"a hang before {what}: {dict(self.reached)}, {self.summed}") from None
        assert not self.failure, self.failure

    def pids(self, slots=None):
        return {self.processes[slot].pid for slot in slots or range(len(PLACES))}

    async def together(self, slots=None, with_sums=True):
        """Wait until each of these has since reached every other, and summed in a group of exactly them."""
        pids = self.pids(slots)
        self.reached.clear(), self.summed.clear()
        await self.until(lambda: all(self.reached[pid] >= pids for pid in pids), f"{pids} reached each other")
        await self.until(lambda: not with_sums or all(self.summed.get(pid) == pids for pid in pids), f"{pids} summed")

    async def kill(self, slot):
        self.killed.add(self.processes[slot].pid)
        self.processes[slot].kill()
        await self.processes[slot].wait()

    async def check(self):
        """Stop the senders, and wait for the last messages."""
        for slot in range(len(PLACES)):
            self.processes[slot].terminate()
        await self.until(lambda: self.stopped == self.pids(), "the senders stopped")
        owed = {message for message, ends in self.sent.items() if self.killed.isdisjoint(ends)}
        await self.until(lambda: owed <= self.received.keys(), "every message that was sent had come")
        assert max(self.received.values()) == 1, "a message came twice"
        assert not self.unsent & self.received.keys(), "a message came whose sender was told that it had not"

    async def stop(self):
        await kill_all(self.processes.values())
        await asyncio.gather(*self.readers)


async def inject(service, rng, fault):
    victim = rng.randrange(len(PLACES))
    process, others = service.processes[victim], [slot for slot in range(len(PLACES)) if slot != victim]
    await asyncio.sleep(rng.uniform(0, 0.05))
    if fault == "kill":
        await service.kill(victim)
        await service.start_member(victim)
    elif fault in ("stop", "pause"):
        process.send_signal(signal.SIGSTOP)
        await (service.together(others) if fault == "stop" else asyncio.sleep(rng.uniform(0, 1.3 * PEER_TIMEOUT)))
        process.send_signal(signal.SIGCONT)
    elif fault == "hang":
        process.send_signal(signal.SIGUSR1)
        await service.together(others, with_sums=False)
        process.send_signal(signal.SIGUSR2)
    elif fault == "store":
        await service.kill("store")
        await service.together(with_sums=False)
        await service.start_store()
    elif fault == "reset":
        service.hosts.reset(PLACES[victim])
    elif fault == "cut link":
        service.hosts.cut_between(*(pair := rng.sample(range(3), 2)), one_way=rng.random() < 0.5)
        await asyncio.sleep(rng.uniform(0, 2 * PEER_TIMEOUT))
        service.hosts.mend_between(*pair)
    else:
        service.hosts.cut(PLACES[victim])
        await service.together([slot for slot in others if PLACES[slot] != PLACES[victim]])
        service.hosts.mend(PLACES[victim])
    await service.together()


async def chaos(faults, seed):
    """Return how many faults of each kind the pool survived, and how many messages and sums were checked."""
    rng, survived = random.Random(seed), collections.Counter()
    with (
        namespaces.Hosts(3) if namespaces.available() else contextlib.nullcontext() as hosts,
        reserve_port() as reserved,
    ):
        kinds = ["kill", "stop", "pause", "hang", "store"]
        kinds += ["partition", "cut link"] + ["reset"] * namespaces.can_reset() if hosts else []
        service = Service(hosts, reserved.getsockname()[1])
        try:
            await service.start_store()
            for slot in range(len(PLACES)):
                await service.start_member(slot)
            await service.together()
            while survived.total() < faults:
                for fault in rng.sample(kinds, len(kinds))[: faults - survived.total()]:
                    started = time.monotonic()
                    await inject(service, rng, fault)
                    survived[fault] += 1
                    print(f"{survived.total()}: {fault}, whole after {time.monotonic() - started:.2f} s", flush=True)
            await service.check()
        finally:
            await service.stop()
    return survived, {"received": len(service.received), "withdrawn": len(service.unsent), "sums": service.sums}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    print("survived, and checked:", *map(dict, asyncio.run(chaos(**vars(parser.parse_args())))))
