"""Calls that start at once in any thread, and whose end any thread can wait for."""

import asyncio
import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from .. import _engine
from .._base.values import DEFAULT, seconds
from .._engine.codes import DONE, EXPIRED, FAILED, NOT_PLAIN, WITHDRAWN, Cause
from .._model.pins import Pins, pin
from .._nccl import GpuJob
from .._plans.program import Program
from .._runtime.communicator import Mesh
from .blocking import CANCEL_PATIENCE, SIGNAL_CHECK, raise_if_cancelled
from .calls import NEEDS_CHECKS, Calls, Timeout
from .dispatcher import Router
from .work import Flight, log_timeout, outcome

log = logging.getLogger("aiocoll")


class Op:
    """A call in flight. It has a port of its own, so whoever waits for it depends on no other thread.

    It is *usable* once it has ended or, if it orders streams, once it is launched: `follow` must then come before its
    tensors are used.
    """

    def __init__(self, mesh: Mesh, flight: Flight) -> None:
        self.port, self.id = _engine.Port(), 0
        self.pins: Pins | None = None
        self.ended = self.followed = False
        self.error: Exception | None = None
        self._mesh = mesh
        self._flight = flight
        self._callbacks: list[Callable[[], object]] = []
        self._patience: float | None = None  # of the wait that gave it up
        job = flight[2]
        self._job = job if isinstance(job, GpuJob) and job.orders_streams else None
        if self._job is not None:
            self._job.on_launch = self.port.interrupt

    @property
    def usable(self) -> bool:
        return self.ended or ((job := self._job) is not None and job.launched and self._mesh.core.working())

    def poll(self, wait: float = 0.0) -> bool:
        """Whether it has ended. The thread that finds it usable runs the callbacks."""
        if not self.ended:
            for _, _, kind, _, detail in self.port.take(wait):
                self.end(kind, detail)
            if self._callbacks and self.usable:
                self._call_back()
        return self.ended

    def poll_usable(self, wait: float = 0.0) -> bool:
        if self.poll(0.0 if self.usable else wait):
            return True
        if usable := self.usable:  # perhaps only since the poll
            self.port.interrupt()  # another thread may be waiting too
            self._call_back()
        return usable

    def when_usable(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.usable:
            self._call_back()

    def wait(self, limit: float | None = None) -> None:
        """Block until it is usable or, with a `limit`, has ended. After that, or on Ctrl-C, give it up."""
        try:
            if limit is None:
                while not self.poll_usable(SIGNAL_CHECK):
                    raise_if_cancelled()
            elif not self._ends_within(limit, raise_if_cancelled):
                self._patience = limit
                self.give_up()
                self._ends_within(math.inf)
        except BaseException:
            self.give_up()
            self._ends_within(CANCEL_PATIENCE)
            raise

    def follow(self) -> None:
        """Make torch's current stream wait for the call, which is usable. Its tensors are then the caller's again."""
        if (job := self._job) is None:
            return
        job.follow()
        self.followed = True
        if self.pins and (moved := self.pins.release()):
            self.error = moved
        # torch reuses freed memory on the stream that allocated it, which is safe only if that one has waited.
        if job.gpu.torch_stream() in job.streams:
            job.inputs = job.outputs = []
            self._flight = (*self._flight[:2], job, None, 0, None)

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
        flight, moved = self._flight, (self.pins.release() if self.pins else None) or self.error
        self._flight, self._job = (*flight[:2], None, None, 0, None), None
        if kind == WITHDRAWN:
            self._mesh.core.rematch(flight[1].call)
        if kind == FAILED and detail == 1 and (fault := self._mesh.fault()).cause is Cause.CANCEL:
            if self._patience is not None:
                fault = fault._replace(cause=Cause.TIMEOUT, timeout=self._patience)
            log_timeout(self._mesh.witness.explain(fault))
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

    def __init__(self, router: Router, *, orders_streams: bool = False) -> None:
        super().__init__(router)
        self._orders_streams = orders_streams
        self._pending: collections.deque[Op] = collections.deque()

    def _start(self, program: Program, source: Any, target: Any, flags: int, timeout: Timeout, result: Any) -> Op:
        limit = self._op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        op = Op(self._router.mesh, (self, program, source, target, flags, result))
        op.id = self._core.start(program.call, source, target, flags, limit, op.port, op)
        if op.id == NOT_PLAIN:
            return NEEDS_CHECKS  # type: ignore[no-any-return]
        if op.id <= 0:
            op.end(DONE, None)
            return op
        op.pins = pin(source, target)
        self.sweep(2)
        self._pending.append(op)
        return op

    def finish_followed(self) -> None:
        """Before leaving: the caller takes the calls that it has waited for to be done, and the peers need them."""
        for op in self._pending.copy():
            if op.followed:
                op.wait(math.inf)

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
