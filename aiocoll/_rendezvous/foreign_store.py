"""Finds our store through another framework's, such as torch's. Rank 0 hosts ours, and posts a notice of it there."""

import asyncio
import contextlib
import dataclasses
import json
import os
import secrets
import socket
import time
from typing import Any, Protocol

from .._base.machine import machine_id
from .._base.threads import ControlThread
from .._base.values import name_ranks
from .._net.addresses import LOOPBACK, bind_address, family_of, host_of, resolve, show, socket_name
from .._net.credentials import find_credentials
from .._net.reach import ADVICE, chosen_interface, find_reach
from .._net.sockets import pauses
from .._store.server import Server
from ..errors import AuthError, InitTimeoutError
from .job_store import PROBE_TIMEOUT, open_connection
from .launchers import JobAddress

_NOTICE = "aiocoll/store"


class ForeignStore(Protocol):
    def set(self, key: str, value: str, /) -> Any: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> Any: ...


class Notices:
    """Making it blocks until rank 0 has heard from every rank, and on the others until they have reached its store.

    The token is AIOCOLL_TOKEN. Without that it is a secret in the notice, which anyone at the foreign store can read.
    """

    def __init__(self, store: ForeignStore, store_host: str | None, rank: int, size: int, timeout: float) -> None:
        self._store, self._keys = store, [f"aiocoll/place/{each}" for each in range(size)]
        self.job = JobAddress("", 0, rank, size, find_credentials(), find_reach())
        store.set(self._keys[rank], json.dumps([_machine(), store_host]))
        if rank == 0:
            _await_keys(store, rank, dict(enumerate(self._keys)), time.monotonic() + timeout)
            self._secret = secrets.token_hex(16)
            self.job = _noticed(self.job, self._secret, "", 0)
        else:
            self.job = _read_notice(store, self.job, time.monotonic() + timeout)

    def host_store(self, thread: ControlThread) -> Server:
        """On rank 0, for which it completes `job`. `post` then tells the others."""

        async def start(places: list[list[Any]]) -> Server:
            reach = self.job.reach
            host, bind_host = (reach.advertise, chosen_interface()) if reach.advertise else await _address(places)
            server = Server(reach.listen(bind_host), self.job.credentials)
            self.job = dataclasses.replace(self.job, host=host, port=server.port)
            return server

        return thread.block_on(start([json.loads(self._store.get(key)) for key in self._keys]))

    def post(self, server: Server) -> None:
        self._store.set(_NOTICE, json.dumps([self._secret, self.job.host, self.job.port, server.id]))

    def remove(self) -> None:
        for key in [_NOTICE, *self._keys]:
            self._store.delete_key(key)


def _machine() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        return f"{machine_id()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _await_keys(store: ForeignStore, rank: int, keys: dict[int, str], deadline: float) -> None:
    """Each key is owed by a rank. Polls, because torch's wait names no rank and ignores Ctrl-C."""
    for pause in pauses():
        if store.check(list(keys.values())):
            return
        if time.monotonic() > deadline:
            missing = [other for other, key in keys.items() if not store.check([key])]
            still = " (or still waits for another rank)" * bool(rank)
            raise InitTimeoutError(
                f"rank {rank}: {name_ranks(missing)} did not come to make the process group in time{still}", missing
            )
        time.sleep(pause)


def _noticed(job: JobAddress, secret: str, host: str, port: int) -> JobAddress:
    return dataclasses.replace(job, host=host, port=port, credentials=find_credentials(default=secret))


def _read_notice(store: ForeignStore, job: JobAddress, deadline: float) -> JobAddress:
    """A job that was killed while it met leaves the notice of a dead store, so this tries the address."""
    thread = ControlThread()
    try:
        while True:
            _await_keys(store, job.rank, {0: _NOTICE}, deadline)
            posted = json.loads(notice := store.get(_NOTICE))
            job = _noticed(job, *posted[:3])
            try:
                thread.block_on(_knock(job, posted[-1]))
                return job
            except AuthError:
                if store.get(_NOTICE) == notice:
                    raise
            except OSError as error:
                if time.monotonic() > deadline:
                    raise InitTimeoutError(
                        f"rank {job.rank} cannot reach rank 0 at {show(job.host, job.port)} ({error}). {ADVICE}",
                        [0],
                    ) from None
                time.sleep(0.05)
    finally:
        thread.stop()
        thread.join()


async def _knock(job: JobAddress, store_id: str) -> None:
    async with asyncio.timeout(PROBE_TIMEOUT):
        (connection := await open_connection(job.host, job.port, job)).close()
    if connection.hello.id != store_id:
        raise ConnectionRefusedError("another job's store answers there")


async def _address(places: list[list[Any]]) -> tuple[str, str | None]:
    """How the others reach rank 0, and where it listens, from each rank's machine and its name for the other store."""
    if interface := chosen_interface():
        return interface, interface
    remote = [store_host for machine, store_host in places if machine != places[0][0]]
    if not remote:
        return LOOPBACK, LOOPBACK
    landmark = remote[0] or socket.gethostname()
    with contextlib.suppress(OSError):
        return landmark, await bind_address(landmark)
    address = (await resolve(landmark))[0]  # that store is on another machine: use the interface that leads there
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as route:
        route.connect(socket_name(address, 9))  # sends nothing
        return (local := host_of(route.getsockname())), local
