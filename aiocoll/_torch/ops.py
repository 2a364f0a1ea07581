"""Calls that start at once in any thread, and whose end any thread can wait for."""

import asyncio
import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from .._blocking import CANCEL_PATIENCE, SIGNAL_CHECK, raise_if_cancelled
from .._calls import NEEDS_CHECKS, Calls, Timeout
from .._control.mesh import Mesh
from .._cpu import _engine
from .._cpu.codes import DONE, EXPIRED, FAILED, NOT_PLAIN, WITHDRAWN, Cause
from .._cpu.program import Program
from .._offload import Job
from .._pins import Pins, pin
from .._router import Router
from .._values import DEFAULT, seconds
from .._work import Flight, outcome

log = logging.getLogger("aiocoll")


class Op:
    """A call in flight. It has a port of its own, so whoever waits for it depends on no other thread."""

    def __init__(self, mesh: Mesh, flight: Flight) -> None:
        self.port, self.id = _engine.Port(), 0
        self.pins: Pins | None = None
        self.ended = False
        self.error: Exception | None = None
        self._mesh, self._flight = mesh, [flight]
        self._relayed: list[tuple[int, Any]] = []
        self._callbacks: list[Callable[[], object]] = []
        self._patience: float | None = None  # of the wait that gave it up

    def relay(self, kind: int, detail: Any) -> None:
        """How a backend's lane reports the end."""
        self._relayed.append((kind, detail))
        self.port.interrupt()

    def poll(self, wait: float = 0.0) -> bool:
        """Whether it has ended. The thread that finds out runs the callbacks."""
        if not self.ended:
            for _, _, kind, _, detail in self.port.take(wait):
                self.end(kind, detail)
            for kind, detail in _drain(self._relayed):
                self.end(kind, detail)
        return self.ended

    def when_ended(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.ended:
            self._call_back()

    def wait(self, limit: float = math.inf) -> None:
        """Block until it has ended. After `limit` seconds, or on Ctrl-C, give it up."""
        try:
            if not self._ends_within(limit, raise_if_cancelled):
                self._patience = limit
                self.give_up()
                self._ends_within(math.inf)
        except BaseException:
            self.give_up()
            self._ends_within(CANCEL_PATIENCE)
            raise

    async def wait_in_loop(self) -> None:
        """Cancelling ends only the wait."""
        if self.poll():
            return
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.port.fileno(), lambda: ready.set() if self.poll() else None)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(self.port.fileno())

    def give_up(self) -> None:
        if not self.ended:
            self._mesh.core.cancel(self.id, self.port)

    def end(self, kind: int, detail: Any) -> None:
        flight, moved = self._flight.pop(), self.pins.release() if self.pins else None
        if kind == WITHDRAWN:
            self._mesh.core.rematch(flight[1].call)
        if kind == FAILED and detail == 1 and (fault := self._mesh._fault()).cause is Cause.CANCEL:
            if self._patience is not None:
                fault = fault._replace(cause=Cause.TIMEOUT, timeout=self._patience)
            log.error("%s", self._mesh.witness.explain(fault))
            self.error = self._mesh.witness.error(fault, at_fault=True)
        else:
            expired = kind == WITHDRAWN and self._patience is not None
            _, self.error = outcome(flight, EXPIRED if expired else kind, detail, moved)
        self.ended = True
        self.port.interrupt()  # another thread may be waiting too
        self._call_back()

    def _ends_within(self, limit: float, check: Callable[[], None] = lambda: None) -> bool:
        deadline = time.monotonic() + limit
        while not self.poll(min(SIGNAL_CHECK, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return False
            check()
        return True

    def _call_back(self) -> None:
        for callback in _drain(self._callbacks):
            try:
                callback()
            except Exception:
                log.exception("completing a future failed")


def _drain(items: list[Any]) -> list[Any]:
    """Each item goes to one caller, however many threads ask."""
    taken = []
    with contextlib.suppress(IndexError):
        while items:
            taken.append(items.pop(0))
    return taken


class Starter(Calls[Op]):
    """Shares the order of the group whose router it is given."""

    def __init__(self, router: Router) -> None:
        super().__init__(router)
        self._pending: collections.deque[Op] = collections.deque()

    def _start(
        self, program: Program, source: Any, target: Any, flags: int, timeout: Timeout, result: Any, job: Job | None
    ) -> Op:
        limit = self._op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        op = Op(self._router.mesh, (self, program, source, target, flags, result))
        if job is None:
            op.id = self._core.start(program.call, source, target, flags, limit, op.port, op)
        else:
            job.deliver = op.relay
            op.id = self._core.start(program.call, source, target, flags, limit, job.port, job)
        if op.id == NOT_PLAIN:
            return NEEDS_CHECKS  # type: ignore[no-any-return]
        if op.id <= 0:
            op.end(DONE, None)
            return op
        op.pins = pin(source, target)
        self.sweep(2)
        self._pending.append(op)
        return op

    def sweep(self, most_unfinished: int = 16) -> None:
        """Let go of the tensors of calls that have ended, even if nobody waited for them.

        Those that have not go to the back, and a few of them end the sweep, so that its cost does not grow with theirs.
        """
        for _ in range(len(self._pending)):
            try:
                op = self._pending.popleft()
            except IndexError:  # another thread sweeps too
                return
            if not op.ended and (op._callbacks or not op.poll()):  # callbacks may start calls, so not within one
                self._pending.append(op)
                if not (most_unfinished := most_unfinished - 1):
                    return
