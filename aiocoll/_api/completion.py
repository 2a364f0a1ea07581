"""How a call ends. Futures, blocking calls, gradients and torch all wait on this one object.

    RUNNING ──(LAUNCHED, on a GPU)──> SUCCEEDED | FAILED | WITHDRAWN | EXPIRED | ABANDONED

The engine moves it to the right, and there has let go of the arrays. FAILED means that the group broke. A receive, a
probe or a keyed call ends alone: WITHDRAWN if it is cancelled or its group closes, EXPIRED if it times out, and
ABANDONED if another rank gives its key up. `cancel` hurries the end, and takes a receive or a probe that has SUCCEEDED
back to RUNNING until its message is put back. So while anyone can still cancel it, only `commit` (which `release`
includes) makes a success final. The methods that are not defined here are compiled: `_engine/native.pyi` has them.

A call always has an owner. From its start that is the `guarded` function which makes it: if any exception leaves that,
Ctrl-C included, `give_up` cancels the call, waits for its end and `abandon`s it, before the caller hears. Otherwise:

    blocking.py    waits within the guard, and returns the `outcome`
    work.py        has a loop's queue hold it, and there or in an `await` gives a future the `outcome`, or `abandon`s it
    detached.py    has a queue hold it, and gives it to torch or an averager, whose first `poll` of its end commits it
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from .. import _engine
from .._backends.operation import Operation
from .._base import log
from .._base.private_loop import give_a_turn
from .._engine import COMPUTED, CallKind, CallState, Cause
from .._model.pins import pin
from .._model.spec import Summary
from ..errors import AbortedError, KeyTimeoutError
from .dispatcher import Dispatcher

SIGNAL_CHECK = 0.05  # Python handles Ctrl-C only between waits

_MOVED = (
    "a tensor's storage was resized or moved while a call used it, so the call's result is lost. Wait for a call to "
    "end before freeing, resizing or sharing its tensors."
)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def guarded(function: _Function) -> _Function:
    """Make `function` the owner of the calls that it starts, until it returns."""
    return cast(_Function, _engine.Guarded(function))


# A value, or else an error. That is returned and not raised, so that no traceback leads back to the arrays.
Outcome: TypeAlias = tuple[Any, Exception | None]


def attempt(step: Callable[..., Any], *arguments: Any) -> Outcome:
    """Run a step that is safe to repeat. An error that does not come again was a signal handler's, and is raised."""
    try:
        return step(*arguments), None
    except Exception as first:
        try:
            step(*arguments)
        except Exception as error:
            return None, error.with_traceback(None)
        raise first.__cause__ or first from None


class _Meeting(NamedTuple):
    key: bytes
    missing: list[int]
    quitter: int  # the rank that gave it up
    is_retired: bool  # its key, since that rank gave up an earlier call too late
    elapsed: float


class Completion(_engine.Completion):
    """One call, from its start to its outcome. It keeps its arrays alive, and its group open.

    Any thread may use it, and each method may be interrupted and called again.
    """

    dispatcher: Dispatcher
    _wait_limit: float | None = None  # of a wait that ran out and cancelled it, which counts as a timeout
    _timeout_line: str | None = None
    _kept: Outcome | None = None
    join_capture: Callable[[], None] | None = None  # if it is in a CUDA graph: its way to `follow`

    @property
    def text(self) -> str:
        return self._summary.text

    @property
    def _summary(self) -> Summary:
        return Summary.unpack(self.summary, self._meeting.key if self._meeting else b"")

    @property
    def _meeting(self) -> _Meeting | None:
        return _Meeting(*raw) if (raw := self.meeting()) else None

    def pin(self) -> None:
        """Keep the memory under its arrays from being freed or resized until `clean_up`."""
        pin(self.source, self.target, pins=self.pins)

    def wait(self, limit: float = math.inf, *, or_launch: bool = False) -> None:
        """Block until it has ended, cancelling it after `limit`. Whoever catches an exception should `give_up`."""
        deadline = time.monotonic() + limit
        while not self.wait_once(min(SIGNAL_CHECK, deadline - time.monotonic()), or_launch and self.group_works):
            if time.monotonic() >= deadline:
                self.time_out(limit)
                deadline = math.inf
            _raise_if_task_is_cancelled()
            give_a_turn()

    def finish_at_once(self) -> None:
        """Wait for a call that is being captured, and raise its error, since nothing may await it."""
        self.pin()
        self.wait()
        self.join_capture = self.source.join_capture
        if not self.succeeded and (error := self.outcome()[1]) is not None:
            raise error

    def time_out(self, limit: float) -> None:
        """Cancel it, with the error of a call whose timeout was `limit`."""
        self._wait_limit = limit
        self.cancel()

    @property
    def group_works(self) -> bool:
        return self.dispatcher.local.core.working()

    def outcome(self) -> Outcome:
        """Return the result or the error of a call that has ended."""
        stayed_put = self.clean_up()
        if not self.succeeded:
            error = self._error()
            if self.dispatcher.defers_failures and self.state is CallState.FAILED and self.kind is CallKind.COLLECTIVE:
                with contextlib.suppress(Exception):  # some results cannot be made without the others' part
                    return self.result({}) if self.flags & COMPUTED else self.result, None
            return None, error
        if not stayed_put:
            return None, RuntimeError(_MOVED)
        if self.flags & COMPUTED:  # which can fail, as for an object that this rank cannot decode
            return attempt(self._compute_result)
        return self.result, None

    def _compute_result(self) -> Any:
        return self.result(self.blobs())

    def abandon(self) -> str | None:
        """Finish a cancelled call whose outcome nobody wants. Returns the line that names the late rank, if any."""
        if self.committed or not self.ended:
            return None
        self.clean_up()
        if self.succeeded and self.kind is CallKind.RECEIVE:  # a backend cannot put it back
            reason = f"{self.text} was cancelled after its message had come, which is now lost"
            self.dispatcher.local.faults.abort(reason)
        if self.at_fault:
            self._error()
        elif self.state is CallState.WITHDRAWN and self._meeting:
            return self._lateness(self._meeting, "was cancelled")
        return self._timeout_line

    def _error(self) -> Exception:
        local = self.dispatcher.local
        if self.state is CallState.FAILED:
            return self._failure()
        call = self.text
        key, meeting = self._summary.key, self._meeting
        if self.state is CallState.ABANDONED and meeting:
            return local.faults.reporter.abandoned(self._summary, meeting.quitter, meeting.is_retired)
        if self.state is CallState.EXPIRED or self._wait_limit is not None:
            if meeting and key is not None:
                return KeyTimeoutError(self._lateness(meeting, "timed out"), key, meeting.missing)
            news = "a message came"
            if self.peer >= 0:
                news = f"rank {self.peer} sent anything, or before all of it had come"
            return TimeoutError(f"rank {local.rank}: {call} timed out before {news}")
        if self.cancelled:
            return RuntimeError(f"rank {local.rank}: {call} was given up by a wait that was interrupted")
        return AbortedError(local.rank, f"it closed the group while {call} still waited")

    def _lateness(self, meeting: _Meeting, fate: str) -> str:
        """Say for whom a keyed call waited when it was given up."""
        faults, event = self.dispatcher.local.faults, f"{self.text} {fate} after {meeting.elapsed * 1e3:.0f} ms"
        return faults.reporter.withdrawn(event, faults.statuses(meeting.missing))

    def _failure(self) -> Exception:
        if isinstance(self.source, Operation) and self.source.error:
            return self.source.error
        faults = self.dispatcher.local.faults
        fault = faults.fault()
        if self.at_fault and fault.cause in (Cause.TIMEOUT, Cause.CANCEL):
            if fault.cause is Cause.CANCEL and self._wait_limit is not None:
                fault = fault._replace(cause=Cause.TIMEOUT, timeout=self._wait_limit)
            if self._timeout_line is None:
                self._timeout_line = faults.reporter.explain(fault)
                with contextlib.suppress(Exception):  # a log handler that fails must not hide the call's own error
                    log.error("%s", self._timeout_line)
        return faults.reporter.error(fault, at_fault=self.at_fault)

    # The rest is for those who keep a completion, and ask it again and again.

    def poll(self) -> bool:
        """Commit it if it has ended, and say so. It then has its `value` or its `error`, and holds no array."""
        if not self.commit():
            return False
        if self._kept is None:
            outcome = self.outcome()
            self._kept = self._kept or outcome  # another thread may have finished first, and released the arrays
        self.release()
        return True

    def poll_usable(self) -> bool:
        """Return whether it has ended, or has been launched so that a stream can `follow` it."""
        return self.poll() or (self.state is CallState.LAUNCHED and self.group_works)

    def follow(self) -> None:
        """Make torch's current stream wait for a usable call. Its tensors are then the caller's again."""
        if self.join_capture is not None:
            self.join_capture()
        elif isinstance(operation := self.source, Operation) and self.state is CallState.LAUNCHED:
            if operation.follow():
                self.release_to_stream()
            if not self.clean_up():
                self._kept = None, RuntimeError(_MOVED)
            if not self.group_works:  # perhaps too early for the executor to see that it is followed
                operation.report_spoiled(self.dispatcher.local.faults.error())

    @property
    def value(self) -> Any:
        return self._kept and self._kept[0]

    @property
    def error(self) -> Exception | None:
        return None if self._kept is None else self._kept[1]


def _raise_if_task_is_cancelled() -> None:
    """Under `asyncio.run`, Ctrl-C raises nothing: it cancels the main task, which a blocking wait must notice."""
    loop = asyncio._get_running_loop()
    # Unlike cancelling(), this is false again once an `await` has raised, so clean-up after that can block.
    if loop is not None and getattr(asyncio.current_task(loop), "_must_cancel", False):
        raise asyncio.CancelledError
