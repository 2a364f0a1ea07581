"""Ranks as plain scripts, for tests of how a process starts and ends."""

import asyncio
import contextlib
import os
import signal
import sys
import textwrap
import threading
from pathlib import Path

PRELUDE = "import asyncio, os, signal, sys, numpy as np, aiocoll\nRANK = int(os.environ['RANK'])\n"


def is_engine(task):
    """A thread that has been joined can still be listed for a moment, flagged as exiting."""
    try:
        name, _, fields = (task / "stat").read_text().rpartition(") ")
    except (FileNotFoundError, ProcessLookupError):
        return False
    return name.endswith("aiocoll-engine") and not int(fields.split()[6]) & 4


def holdings():
    """What a leak would pile up. Python's own view of threads would miss the engine's."""
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": sum(map(is_engine, Path("/proc/self/task").iterdir()))
        + sum(thread.name.startswith("aiocoll") for thread in threading.enumerate()),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:aiocoll "),
    }


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@contextlib.asynccontextmanager
async def scripts(source, size, port, *, ranks=None, wrap=lambda rank, *command: command, **env):
    """Start `source` once for each rank, with output and errors on one pipe. Kills what is left at the end."""
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size), **env}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), env.get("PYTHONPATH")]))
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    processes = []
    try:
        for rank in range(size) if ranks is None else ranks:
            command = wrap(rank, sys.executable, "-P", "-u", "-c", PRELUDE + textwrap.dedent(source))
            processes.append(await asyncio.create_subprocess_exec(*command, env={**env, "RANK": str(rank)}, **pipes))
        yield processes
    finally:
        for process in processes:
            if process.returncode is None:
                process.kill()
            await process.communicate()


async def line(process):
    return (await process.stdout.readline()).decode().rstrip()


async def finish(process, status=0):
    output = (await process.stdout.read()).decode()
    assert await process.wait() == status, output
    return output


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


async def after_all_are_ready(group, rank, fault):
    """The fault comes once every other rank has passed this point, which a barrier alone would not promise."""
    if group.rank != rank:
        return await group.send_object(None, rank)
    for other in range(group.size):
        if other != rank:
            await group.recv_object(other)
    fault()


def survivors(outcomes, *dead):
    assert all(isinstance(outcomes[rank], ChildProcessError) for rank in dead), outcomes
    return [outcome for rank, outcome in enumerate(outcomes) if rank not in dead]
