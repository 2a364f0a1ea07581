"""What the tests of the control plane and of the command line share."""

import asyncio
import contextlib
import os
import secrets
import socket
import time
from pathlib import Path

from aiocoll._rendezvous.peer import Peer

LAUNCHER_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
    "MASTER_",
    "AIOCOLL_",
    "OMPI_",
    "PMI",
    "MPI_",
    "SLURM_",
    "TORCHELASTIC_",
)


def clear_launcher_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(LAUNCHER_VARIABLES):
            monkeypatch.delenv(name)


async def until(condition):
    """Wait for a state that announces itself by no event."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def reserve_port():
    """A socket that keeps a port from other programs, while a store can still bind it and dialling it is refused."""
    sock = socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("", 0))
    return sock


def spin_until(condition):
    """Without a turn of the loop."""
    while not condition():
        time.sleep(0)


def bytes_received(group):
    return sum(count for name, count in group.stats().items() if name.startswith("bytes_received"))


def idle(*groups):
    return lambda: not any(group.stats()["calls_pending"] for group in groups)


def a_peer(**fields):
    """For meeting at a store, with no listener behind it."""
    known = {"host": "here", "pid": os.getpid(), "process": "", "machine": "", "cores": "1", "quota": None}
    return Peer(
        **{**known, "port": 0, "local_name": secrets.token_hex(8), "neighbourhood": None, "peer_timeout": 1.0, **fields}
    )


async def is_frozen(group, rank):
    await is_stopped(group.members[rank].pid)


async def kill_all(processes):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def is_stopped(pid):
    tasks = Path(f"/proc/{pid}/task")
    await until(lambda: all(") T " in path.read_text() for path in tasks.glob("*/stat")))
