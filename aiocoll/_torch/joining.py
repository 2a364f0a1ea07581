"""Makes the group behind a process group. torch's store only tells the ranks where ours is."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._api.init import _options
from .._base.machine import machine_id
from .._base.threads import ControlThread, LoopStoppedError
from .._base.values import name_ranks
from .._net.addresses import (
    LOOPBACK,
    bind_address,
    clean_host,
    family_of,
    host_of,
    interface_address,
    resolve,
    show,
    socket_name,
)
from .._net.handshake import find_token, listen
from .._rendezvous.job_store import PROBE_TIMEOUT
from .._rendezvous.launchers import Target
from .._runtime import new_groups
from .._runtime.communicator import CLOSE_PATIENCE, Mesh
from .._runtime.runtime import Node
from .._store.client import Connection, pauses
from .._store.server import Server
from ..errors import AuthError, InitTimeoutError

T = TypeVar("T")

PEER_TIMEOUT = 30.0
_NOTICE = "aiocoll/store"


def run_in(thread: ControlThread, coroutine: Coroutine[Any, Any, T]) -> T:
    """Block for the result. Ctrl-C cancels the coroutine."""
    future = thread.submit(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


def found(store: Store, rank: int, size: int, timeout: float) -> Mesh:
    """torch's store outlives groups and restarts, so rank 0 removes our keys from it before any rank returns."""
    options, keys = _options(timeout, timeout, PEER_TIMEOUT, "auto", None, None), _place_keys(size)
    store.set(keys[rank], json.dumps([_machine(), _store_host(store)]))
    if rank == 0:
        _await_keys(store, rank, dict(enumerate(keys)), time.monotonic() + timeout)
        secret, host, port = secrets.token_hex(16), "", 0
    else:
        secret, host, port = _read_notice(store, rank, time.monotonic() + timeout)
    node = Node(options, _token(secret))
    server: Server | None = None
    try:
        if rank == 0:
            host, server = run_in(node.thread, _host([json.loads(store.get(key)) for key in keys], node.token))
            port = server.port
            store.set(_NOTICE, json.dumps([secret, host, port]))
        mesh = run_in(node.thread, new_groups.found(node, Target(host, port, rank, size, node.token)))
        if server is not None:
            node.venue._server, server = server, None  # it now ends with the node
            for key in [_NOTICE, *keys]:
                store.delete_key(key)
        run_in(node.thread, mesh.exchange("torch ready", None))
    except BaseException:
        with contextlib.suppress(LoopStoppedError):
            if server is not None:
                run_in(node.thread, server.close())
            node.thread.submit(node._close(None, 0))
        raise
    return mesh


def subgroup(world: Mesh, ranks: list[int]) -> Mesh:
    """It shares the world's threads and store."""
    return run_in(world.node.thread, new_groups.assemble(world, ranks))


def leave(mesh: Mesh) -> None:
    node = mesh.node
    with contextlib.suppress(LoopStoppedError):  # closed already, or the parent's of this forked process
        closing = node.thread.submit(node._close(mesh, CLOSE_PATIENCE))
        with contextlib.suppress(concurrent.futures.CancelledError):  # by the end of the node
            closing.result()
        if node._ending:
            node.thread.join()


def _place_keys(size: int) -> list[str]:
    return [f"aiocoll/place/{rank}" for rank in range(size)]


def _token(secret: str) -> str:
    """Anyone who can reach torch's store can read the secret, but not AIOCOLL_TOKEN."""
    return secret + (find_token(None) or "")


def _machine() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        return f"{machine_id()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _store_host(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return clean_host(store.host) if isinstance(store, TCPStore) else None


def _await_keys(store: Store, rank: int, keys: dict[int, str], deadline: float) -> None:
    """Each key is owed by a rank. Polls, because torch's own wait names no rank and ignores Ctrl-C."""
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


def _read_notice(store: Store, rank: int, deadline: float) -> tuple[str, str, int]:
    """A job that was killed while it met leaves the notice of a dead store, so this tries the address."""
    thread = ControlThread()
    try:
        while True:
            _await_keys(store, rank, {0: _NOTICE}, deadline)
            secret, host, port = json.loads(notice := store.get(_NOTICE))
            try:
                run_in(thread, _knock(host, port, _token(secret)))
                return secret, host, port
            except AuthError:
                if store.get(_NOTICE) == notice:
                    raise
            except OSError as error:
                if time.monotonic() > deadline:
                    raise InitTimeoutError(
                        f"rank {rank} cannot reach rank 0 at {show(host, port)} ({error}). If that is the wrong "
                        "network, set AIOCOLL_INTERFACE.",
                        [0],
                    ) from None
                time.sleep(0.05)
    finally:
        thread.stop()
        thread.join()


async def _knock(host: str, port: int, token: str) -> None:
    async with asyncio.timeout(PROBE_TIMEOUT):
        (await Connection.open(host, port, token)).close()


async def _host(places: list[list[Any]], token: str | None) -> tuple[str, Server]:
    host, bind_host = await _address(places)
    return host, Server(listen(bind_host, 0), token)


async def _address(places: list[list[Any]]) -> tuple[str, str | None]:
    """How the others reach rank 0, and where it listens, from each rank's machine and its name for torch's store."""
    if interface := os.environ.get("AIOCOLL_INTERFACE", "").strip():
        return (address := interface_address(interface)), address
    remote = [store_host for machine, store_host in places if machine != places[0][0]]
    if not remote:
        return LOOPBACK, LOOPBACK
    landmark = remote[0] or socket.gethostname()
    with contextlib.suppress(OSError):
        return landmark, await bind_address(landmark)
    address = (await resolve(landmark))[0]  # torch's store is on another machine: use the interface that leads there
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as route:
        route.connect(socket_name(address, 9))  # sends nothing
        return (local := host_of(route.getsockname())), local
