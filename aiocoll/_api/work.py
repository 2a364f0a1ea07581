"""The future that a call returns, and how the engine's news reaches it."""

import asyncio
import collections
import contextlib
import logging
from typing import Any, TypeAlias, TypeVar

from .. import _engine
from .._backends.executor import Job
from .._engine.codes import COMPUTED, DONE, EXPIRED, FAILED, WITHDRAWN
from .._model.pins import Pins
from .._plans.program import Program
from .._runtime.communicator import Mesh
from ..errors import AbortedError

log = logging.getLogger("aiocoll")

T = TypeVar("T")

# A call in flight: its group, which it keeps open, then its program, source, target, flags and result.
Flight: TypeAlias = tuple[Any, Program, Any, Any, int, Any]


class Work(asyncio.Future[T]):
    """A call in flight. It runs whether or not it is awaited. Once it has ended, nothing touches its arrays.

    Cancelling gives the call up, which breaks the group unless the call has in fact finished, or is a receive that has
    not begun. The future ends, cancelled, a moment later: once the arrays are free and the late rank is known.
    """

    _op: tuple[_engine.Group, int, _engine.Port] | None = None
    _pins: Pins | None = None
    _cancelling = False
    _message: Any = None

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self._cancelling, self._message = True, msg
        if self._op is not None:
            core, op, port = self._op
            core.cancel(op, port)
        return True

    def _settle(self, flight: Flight, kind: int, detail: Any) -> None:
        pins, self._op, self._pins = self._pins, None, None
        moved = pins.release() if pins else None
        if self.done():  # by its user, or by a delivery that was interrupted
            return
        try:
            if self._cancelling:
                super().cancel(abandon(flight, kind, detail) or self._message)
                return
            value, error = outcome(flight, kind, detail, moved)
        except Exception as raised:  # the future must end all the same
            value, error = None, raised.with_traceback(None)
        if error is None:
            self.set_result(value)
        else:
            self.set_exception(error)


def outcome(flight: Flight, kind: int, detail: Any, moved: Exception | None) -> tuple[Any, Exception | None]:
    """The result or the error. Errors are returned, not raised, so that no traceback leads back to the arrays.

    `moved` is what releasing the call's pins gave.
    """
    owner, program, source, _, flags, result = flight
    mesh: Mesh = owner._router.mesh
    if kind == DONE:
        if moved:
            return None, moved
        try:
            return result(detail) if flags & COMPUTED else result, None
        except Exception as error:  # such as an object that this rank cannot decode
            return None, error.with_traceback(None)
    if kind == FAILED:
        if isinstance(detail, Exception):
            return None, detail
        if isinstance(source, Job) and source.error:
            return None, source.error
        failure = mesh.error(at_fault=bool(detail))
        if isinstance(failure, TimeoutError):
            log_timeout(failure)
        return None, failure
    call = program.spec.facts().text
    if kind == EXPIRED:
        return None, TimeoutError(f"rank {mesh.rank}: {call} timed out before rank {program.spec.peer} sent anything")
    return None, AbortedError(mesh.rank, f"it closed the group while {call} still waited")


def log_timeout(line: object) -> None:
    with contextlib.suppress(Exception):  # a log handler that fails must not hide the call's own error
        log.error("%s", line)


def abandon(flight: Flight, kind: int, detail: Any) -> str | None:
    """Clear up after a call that was given up. Returns the timeout line, if giving up broke the group."""
    owner, program, *_ = flight
    mesh: Mesh = owner._router.mesh
    if kind == WITHDRAWN:
        mesh.core.rematch(program.call)
    if kind == DONE and program.spec.name.startswith("recv"):  # only the engine can put a message back
        mesh.abort(f"{program.spec.facts().text} was cancelled after its message had come, which is now lost")
    if kind == FAILED and detail == 1:
        line = mesh.explain()
        log_timeout(line)
        return line
    return None


class Inbox:
    """Settles the futures of one loop, which the engine wakes through one descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.port = loop, _engine.Port()
        self.thread = 0  # in which the loop was last seen running
        self._ends: collections.deque[tuple[Any, int, int, int, Any]] = collections.deque()
        loop.add_reader(self.port.fileno(), self._deliver)

    def _deliver(self) -> None:
        ends = self._ends
        try:
            ends += self.port.take(0)
            while ends:
                (work, flight), _, kind, _, detail = ends[0]
                work._settle(flight, kind, detail)
                ends.popleft()
        finally:
            if ends:  # Ctrl-C came between them, and the loop may run on
                self.loop.call_soon(self._deliver)

    def finish_next_turn(self, work: Work[Any], flight: Flight) -> None:
        """Awaiting a finished future does not yield, so now and then one must finish late, to let other tasks in."""
        self.port.mark_turn()
        work._settle(flight, DONE, None)

    def close(self) -> None:
        """From any thread, once the engine has ended every call."""
        try:
            self.loop.call_soon_threadsafe(self._close)
        except RuntimeError:  # the loop is closed, and nobody is left to tell
            self.port.take(0)

    def _close(self) -> None:
        self.loop.remove_reader(self.port.fileno())
        self._deliver()
        self.port.close()
