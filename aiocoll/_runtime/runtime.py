"""What the groups made from one `init` share: two threads, the listeners and the store. It ends with its last group."""

import asyncio
import atexit
import contextlib
import functools
import logging
import math
import operator
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _engine
from .._base import at_exit
from .._base.threads import ControlThread, LoopStoppedError
from .._base.values import finite
from .._diagnostics import trace_file
from .._diagnostics.diagnosis import raised
from .._engine.codes import BROKEN, CLOSED
from .._plans.tuning import spin_time
from .._rendezvous.meeting import Card, Venue
from ..backend import Backend
from . import status
from .communicator import CLOSE_PATIENCE, Mesh
from .connector import Wiring
from .endpoint import Endpoint

log = logging.getLogger("aiocoll")

EXIT_PATIENCE = 2.0
BEATS_PER_TIMEOUT = 10

_open_nodes: set["Node"] = set()  # only so that exit can close them


class Options(NamedTuple):
    timeout: float
    op_timeout: float
    peer_timeout: float
    shared_memory: bool
    backend: Backend | None
    device: int | None


class Node:
    """Methods run on the control loop, unless they say otherwise."""

    venue: Venue

    def __init__(self, options: Options, token: str | None) -> None:
        self.options, self.token = options, token
        self.endpoint = Endpoint(token, options.shared_memory, options.timeout)
        self.meshes: set[Mesh] = set()
        self.endpoint.handlers["status"] = functools.partial(status.answer, self.meshes)
        self._traces = trace_file.trace_directory()
        self.entering = True  # keeps the node open while it has no group yet
        self.next_id = 0  # for the next newcomer
        self.shunned: set[str] = set()  # what the lobby leaves alone for now
        self._pid = os.getpid()
        self._engine, self._port = _engine.Engine(), _engine.Port()
        self._per_loop: dict[asyncio.AbstractEventLoop, Any] = {}
        self._per_loop_lock = threading.Lock()
        self._warned = self._ending = False
        self._cleanups: set[asyncio.Task[None]] = set()
        self.thread = ControlThread()
        self.thread.loop.call_soon_threadsafe(self.thread.loop.add_reader, self._port.fileno(), self._dispatch)
        _open_nodes.add(self)

    def make_card(self, bind_host: str | None) -> Card:
        return {**self.endpoint.open(bind_host), "peer_timeout": self.options.peer_timeout}

    def for_loop(self, loop: asyncio.AbstractEventLoop, make: Callable[[asyncio.AbstractEventLoop], Any]) -> Any:
        """From `loop`'s thread: the one object made for it, which is closed with the node."""
        if os.getpid() != self._pid:
            raise RuntimeError("this group belongs to the parent process: a forked child cannot use it")
        with self._per_loop_lock:
            if loop not in self._per_loop:
                if self._ending:
                    raise RuntimeError("the group is closed")
                self._per_loop[loop] = make(loop)
            return self._per_loop[loop]

    def open_mesh(self, id: str, name: str, rank: int, cards: Sequence[Card], wiring: Wiring) -> Mesh:
        """Hand a new group's connections to the engine."""
        if self._ending:
            raise RuntimeError("the group is closed")
        if wiring.fallback and not self._warned:
            self._warned = True
            log.warning("rank %d uses TCP within its host, which is slower: %s", rank, wiring.fallback)
        spin = _spin_time(cards[rank], cards)
        heartbeat = min(1.0, *(card["peer_timeout"] / BEATS_PER_TIMEOUT for card in cards))
        mesh = Mesh(self, id, name, rank, cards)
        file, peers = wiring.hand_over()
        slot, slots, silence = wiring.slots.get(rank, 0), len(wiring.slots), self.options.peer_timeout
        mesh.core = self._engine.open_group(self._port, mesh, rank, file, slot, slots, peers, silence, heartbeat, spin)
        self.meshes.add(mesh)
        return mesh

    def _dispatch(self) -> None:
        for mesh, _, kind, peer, detail in self._port.take(0):
            try:
                if kind in (BROKEN, CLOSED):
                    trace_file.write(mesh, self._traces)
                mesh.on_event(kind, peer, detail)
            except Exception as error:  # whoever waits for this event must hear, and other groups must not suffer
                mesh.abort(f"it could not take in news of rank {peer}: {error!r}")
            if kind == CLOSED:
                cleanup = asyncio.create_task(self._forget(mesh))
                self._cleanups.add(cleanup)
                cleanup.add_done_callback(self._cleanups.discard)

    async def _forget(self, mesh: Mesh) -> None:
        try:
            await mesh.finish_close()
        except Exception:
            log.exception("the backend of group %r failed to close", mesh.name)
        self.meshes.discard(mesh)
        await self._end_if_unused()

    async def _end_if_unused(self) -> None:
        if self.meshes or self.entering or self._ending:
            return
        self._ending = True
        try:
            self.endpoint.close()
            self._engine.stop()
            asyncio.get_running_loop().remove_reader(self._port.fileno())
            self._port.close()
            with self._per_loop_lock:
                for each in self._per_loop.values():
                    each.close()
            if hasattr(self, "venue"):
                await self.venue.close()
        finally:
            _open_nodes.discard(self)
            self.thread.stop()

    async def _close(self, mesh: Mesh | None, patience: float) -> None:
        def chosen() -> list[Mesh]:
            return mesh.family() if mesh else list(self.meshes)

        if mesh is None:
            self.entering = False
        loop = asyncio.get_running_loop()
        deadline = loop.time() + patience
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(finite(deadline)):
                for each in chosen():
                    await each.finish_ballots()
        meshes = chosen()
        for each in meshes:
            each.begin_close(max(0.0, deadline - loop.time()))
        for each in meshes:
            await each.until(lambda: each.closed)  # noqa: B023
        if self._cleanups:
            await asyncio.wait(self._cleanups)
        await self._end_if_unused()

    async def close_from_outside(self, mesh: Mesh | None, patience: float) -> None:
        """From any loop: close a mesh and its family, or for None everything. Cancelling ends only the wait."""
        with contextlib.suppress(LoopStoppedError):
            await asyncio.wait([asyncio.wrap_future(self.thread.submit(self._close(mesh, patience)))])
        if self._ending:
            await self.thread.aclose()

    def close_soon(self, mesh: Mesh) -> bool:
        """From a finalizer, in any thread. Returns whether there was anything to close."""
        if mesh.closing or os.getpid() != self._pid or self._ending:
            return False
        mesh.begin_close(CLOSE_PATIENCE)
        return True


def _spin_time(own: Card, cards: Sequence[Card]) -> float:
    here = [card for card in cards if card["machine"] == own["machine"]]
    cores = functools.reduce(operator.or_, (int(card["cores"], 16) for card in here)).bit_count()
    in_process = sum(card["process"] == own["process"] for card in here)
    share = own["quota"][0] / sum(card["quota"] == own["quota"] for card in here) if own["quota"] else math.inf
    return spin_time(len(here), cores, in_process, share)


def _own_nodes() -> list[Node]:
    return [node for node in _open_nodes.copy() if node._pid == os.getpid()]


@atexit.register
def _abort_if_raising() -> None:
    """Tell the peers of an exception that ends this process."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if error is None:
        return
    for node in _own_nodes():
        for mesh in node.meshes.copy():
            mesh.abort(raised(error))


def _close_at_exit() -> None:
    """Say goodbye, and stop the engine before the arrays are freed."""
    nodes = _own_nodes()
    for node in nodes:
        with contextlib.suppress(LoopStoppedError):
            node.thread.submit(node._close(None, 0))
    for node in nodes:
        node.thread.join(EXIT_PATIENCE)
        for mesh in node.meshes.copy():  # those that did not close in time
            trace_file.write(mesh, node._traces)
        node._engine.stop()


at_exit.after_handlers(_close_at_exit)
