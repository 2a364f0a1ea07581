"""A call in flight, and what its end means. Futures, blocking calls and torch differ only in waiting."""

import contextlib
from typing import Any

import msgspec

from .._backends.job import Job
from .._base import log
from .._engine import CallKind, Cause, Event, EventKind, EventQueue, StartFlag
from .._model.pins import Pins, pin
from .._plans.program import Program
from ..errors import AbortedError
from .dispatcher import Dispatcher

COMPUTED = 2 * max(StartFlag)  # a flag beside the engine's: `result` is a function of the blobs received


class Request(msgspec.Struct, eq=False):
    """A call in flight. It keeps its arrays alive, and its group open."""

    dispatcher: Dispatcher
    program: Program
    source: Any  # for a backend's call, the job; `target` then holds all its arrays
    target: Any
    flags: int
    result: Any
    events: EventQueue  # where its end will come
    id: int
    pins: Pins | None = None
    moved: Exception | None = None  # if its memory was taken away in spite of the pins

    def cancel(self) -> None:
        """Give it up. Its end still comes as an event."""
        self.dispatcher.local.core.cancel(self.id, self.events)

    def resume(self) -> None:
        self.dispatcher.local.core.resume(self.id)

    def pin(self) -> None:
        """For its waiter to call, once that can handle a Ctrl-C."""
        self.pins = pin(self.source, self.target)

    def unpin(self) -> Exception | None:
        if self.pins is not None:
            self.moved = self.pins.release() or self.moved
        return self.moved

    def drop_arrays(self) -> None:
        self.target = self.result = None

    def outcome(self, end: Event, patience: float | None = None) -> tuple[Any, Exception | None]:
        """The result or the error. Errors are returned, not raised, so that no traceback leads back to the arrays.

        With a `patience`, it was cancelled for outlasting a wait of that length, which counts as a timeout.
        """
        local, spec = self.dispatcher.local, self.program.spec
        self._clear_up(end)
        if end.kind is EventKind.DONE:
            return (None, self.moved) if self.moved else value_of(self.result, self.flags, end.detail)
        if end.kind is EventKind.FAILED:
            if isinstance(end.detail, Exception):
                return None, end.detail
            if isinstance(self.source, Job) and self.source.error:
                return None, self.source.error
            fault = local.faults.fault()
            if end.detail and fault.cause in (Cause.TIMEOUT, Cause.CANCEL):
                if fault.cause is Cause.CANCEL and patience is not None:
                    fault = fault._replace(cause=Cause.TIMEOUT, timeout=patience)
                _log_line(local.faults.reporter.explain(fault))
            return None, local.faults.reporter.error(fault, at_fault=bool(end.detail))
        call = spec.summary().text
        if end.kind is EventKind.EXPIRED or patience is not None:
            news = (
                f"rank {spec.peer} sent anything, or before all of it had come" if spec.peer >= 0 else "a message came"
            )
            return None, TimeoutError(f"rank {local.rank}: {call} timed out before {news}")
        return None, AbortedError(local.rank, f"it closed the group while {call} still waited")

    def abandon(self, end: Event) -> str | None:
        """In place of `outcome`, if nobody wants that. Returns the timeout line, if giving up broke the group."""
        faults, spec = self.dispatcher.local.faults, self.program.spec
        self._clear_up(end)
        if end.kind is EventKind.DONE and spec.collective.kind is CallKind.RECEIVE:  # too late to put it back
            faults.abort(f"{spec.summary().text} was cancelled after its message had come, which is now lost")
        if end.kind is EventKind.FAILED and end.detail == 1:
            _log_line(line := faults.reporter.explain(faults.fault()))
            return line
        return None

    def _clear_up(self, end: Event) -> None:
        self.unpin()
        if end.kind in (EventKind.WITHDRAWN, EventKind.EXPIRED) and self.program.spec.peer >= 0:
            self.dispatcher.local.core.rematch(self.program.call)


def value_of(result: Any, flags: int, blobs: Any) -> tuple[Any, Exception | None]:
    try:
        return result(blobs) if flags & COMPUTED else result, None
    except Exception as error:  # such as an object that this rank cannot decode
        return None, error.with_traceback(None)


def _log_line(line: str) -> None:
    with contextlib.suppress(Exception):  # a log handler that fails must not hide the call's own error
        log.error("%s", line)
