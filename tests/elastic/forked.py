"""Ranks as real processes, forked from a server that has imported torch, so that each starts in milliseconds."""

import asyncio
import contextlib
import importlib
import inspect
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import aiocoll

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["aiocoll", "pytest", "torch", "torch._dynamo", "torch.distributed.fsdp", "optax", "aiocoll.torch"]
)
_pipe = None


def say(value):
    """In a rank: pass a value to the test, which `hear`s it."""
    _pipe.send(("said", value))


def founder():
    """In a rank: its rank at the job's start, or None for a newcomer."""
    return int(os.environ["RANK"]) if "RANK" in os.environ else None


def enter_replica(backend="gloo"):
    """In a rank of `Cluster.start_replica`: make torch's default group, and return the job's address."""
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.modules["torch"].distributed.init_process_group(backend, os.environ["REPLICA"], **place)
    return os.environ["STORE"]


def _main(pipe, module, name, args, environment):
    global _pipe
    _pipe = pipe
    multiprocessing.set_start_method("fork", force=True)  # for a DataLoader's workers, as in a program of its own
    os.setpgrp()
    os.environ.clear()
    os.environ.update(environment)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.manual_seed(os.getpid())
    try:
        outcome = getattr(importlib.import_module(module), name)(*args)
        outcome = asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = error
    pipe.send(("ended", outcome))


class Rank:
    def __init__(self, program, args, environment, on_news):
        self._pipe, theirs = _context.Pipe(duplex=False)
        file = Path(inspect.getfile(program))
        module = f"{file.parent.name}.{file.stem}"  # pytest's own names for them cannot be imported
        self._process = _context.Process(target=_main, args=(theirs, module, program.__name__, args, environment))
        self._process.start()
        theirs.close()
        self.pid, self.said, self._heard, self._on_news = self._process.pid, [], 0, on_news
        self._news, self._value = asyncio.Event(), "killed"
        self.ended = False
        asyncio.get_running_loop().add_reader(self._pipe.fileno(), self._read)

    def _read(self):
        try:
            kind, value = self._pipe.recv()
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._pipe.fileno())
            self._pipe.close()
            self._process.join()
            self._process.close()
            self.ended = True
        else:
            if kind == "said":
                self.said.append(value)
            else:
                self._value = value
        self._news.set()
        self._on_news()

    async def _until(self, condition):
        while not condition():
            self._news.clear()
            await self._news.wait()

    async def hear(self):
        await self._until(lambda: self.ended or self._heard < len(self.said))
        assert self._heard < len(self.said), self._value
        self._heard += 1
        return self.said[self._heard - 1]

    async def outcome(self):
        """What its program returned or raised, or "killed"."""
        await self._until(lambda: self.ended)
        return self._value

    def signal(self, number=signal.SIGKILL):
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
                if number == signal.SIGKILL:  # its workers too, as a launcher does
                    os.killpg(self.pid, number)


class Cluster(contextlib.AsyncExitStack):
    """A store, and the processes of one job. Those that are left at the end are killed."""

    async def __aenter__(self):
        self.ranks, self._news = [], asyncio.Event()
        self._port = (await self.enter_async_context(aiocoll.serve_store("127.0.0.1", 0))).port
        self.push_async_callback(self.kill_all)
        return self

    def start(self, program, *args, **environment):
        """A newcomer, unless it is given a RANK."""
        environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._port), **environment}
        self.ranks.append(rank := Rank(program, args, environment, self._news.set))
        return rank

    def start_replica(self, size, program, *args):
        """Processes with a torch world of their own, which they make by `enter_replica`."""
        folder = self.enter_context(tempfile.TemporaryDirectory())
        shared = {
            "WORLD_SIZE": str(size),
            "REPLICA": f"file://{folder}/store",
            "STORE": f"tcp://127.0.0.1:{self._port}",
        }
        return [self.start(program, *args, RANK=str(rank), **shared) for rank in range(size)]

    def found(self, size, program, *args):
        return [self.start(program, *args, RANK=str(rank), WORLD_SIZE=str(size)) for rank in range(size)]

    async def until(self, condition):
        """It is checked whenever a rank says something or ends."""
        while not condition():
            self._news.clear()
            await self._news.wait()

    async def kill_all(self):
        for rank in self.ranks:
            rank.signal()
        await outcomes(self.ranks)


async def outcomes(ranks):
    return [await rank.outcome() for rank in ranks]


async def run(program, *args, size=3):
    async with Cluster() as cluster:
        return await outcomes(cluster.found(size, program, *args))


async def run_with_replacement(program, *args):
    """Rank 2 of 3 is to kill itself. Gives the outcomes of the other two, and of the newcomer that follows it."""
    async with Cluster() as cluster:
        *survivors, victim = cluster.found(3, program, *args)
        assert (outcome := await victim.outcome()) == "killed", getattr(outcome, "__notes__", outcome)
        return await outcomes([*survivors, cluster.start(program, *args)])
