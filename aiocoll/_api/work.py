"""The future that a call returns, and how the engine's news reaches it."""

import asyncio
import collections
from collections.abc import Callable
from contextvars import Context
from threading import get_ident
from typing import Any, TypeAlias, TypeVar

from .._engine import CallKind, Event, EventKind, EventQueue
from .._runtime.runtime import Runtime
from .request import Request
from .scope import current_scope

T = TypeVar("T", covariant=True)  # so that a list may hold the works of different calls

_Callback: TypeAlias = tuple[Callable[[Any], object], "Work[Any]", Context]

_TAKERS = (CallKind.RECEIVE, CallKind.PROBE)
_RECEIVES_A_TURN = 64


class Work(asyncio.Future[T]):  # type: ignore[type-var]
    """A call in flight. It runs whether or not it is awaited. Once it has ended, nothing touches its arrays.

    Cancelling gives the call up, which breaks the group unless the call has in fact finished, or is a probe or a
    receive on the CPU. The future ends, cancelled, a moment later: once the arrays are free and the late rank is known.
    """

    _request: Request | None = None
    _cancelling = False
    _message: Any = None

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self._cancelling, self._message = True, msg
        if self._request is not None:
            self._request.cancel()
        return True

    def _settle(self, request: Request, end: Event) -> None:
        try:
            if self._cancelling:
                super().cancel(request.abandon(end) or self._message)
            else:
                self._end(*request.outcome(end))
        except Exception as raised:  # the future must end all the same
            self.set_exception(raised.with_traceback(None))

    def _take_callbacks(self) -> list[_Callback]:
        callbacks = [(callback, self, context) for callback, context in self._callbacks or ()]
        for callback, _, _ in callbacks:
            self.remove_done_callback(callback)
        return callbacks

    def _end(self, value: Any, error: Exception | None) -> None:
        if self._cancelling:
            super().cancel(self._message)
        elif error is None:
            self.set_result(value)
        else:
            self.set_exception(error)


def is_cancelling(work: Work[Any]) -> bool:
    return work._cancelling


def resumer(work: Work[Any]) -> Callable[[], None]:
    """Lets a call that was started HELD go on, from any thread."""
    return work._request.resume if work._request else lambda: None


class LoopWaiter:
    """Makes and settles the futures of one loop, which the engine wakes through one descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.events = loop, EventQueue()
        self.thread = 0  # in which the loop was last seen running
        self._pending: dict[int, Work[Any]] = {}
        self._ends: collections.deque[Event] = collections.deque()
        self._due: collections.deque[_Callback] = collections.deque()
        self.events.mark_turn()
        loop.add_reader(self.events.fileno(), self._deliver)

    def ended(self, value: Any, error: Exception | None, slowly: bool = False) -> Work[Any]:
        work: Work[Any] = Work(loop=self.loop)
        if slowly:
            self.loop.call_soon(self._end_late, work, value, error)
        elif error is None:
            work.set_result(value)
        else:
            work.set_exception(error)
        return work

    def _end_late(self, work: Work[Any], value: Any, error: Exception | None) -> None:
        self.events.mark_turn()
        if not work.done():
            work._end(value, error)

    def track(self, request: Request) -> Work[Any]:
        work: Work[Any] = Work(loop=self.loop)
        self._pending[request.id], work._request = work, request
        request.pin()
        if (scope := current_scope.get()) is not None:
            scope.add(work, request.program.spec)
        return work

    def _deliver(self) -> None:
        """A task that awaits a message is woken here. A turn later it may have been cancelled, and would drop it."""
        ends, due = self._ends, self._due
        self.events.mark_turn()
        try:
            for _ in range(_RECEIVES_A_TURN):
                if not ends and not due:
                    ends += self.events.take_through_receive()
                received = self._settle_taken()
                while due:
                    _call_back(*due.popleft())
                if not received:
                    break
        finally:
            if ends or due:  # Ctrl-C came between them, and the loop may run on
                self.loop.call_soon(self._deliver)

    def _settle_taken(self) -> bool:
        """Whether the last was a receive's or a probe's success, after which the queue may hold more."""
        ends, received = self._ends, False
        while ends:
            # There is none if Ctrl-C came just as the call started.
            if (work := self._pending.get(ends[0].id)) and (request := work._request):
                request.unpin()
                if received := request.program.spec.collective.kind in _TAKERS and ends[0].kind is EventKind.DONE:
                    self._due += work._take_callbacks()
                if not work.done():  # by its user, or by a delivery that was interrupted
                    work._settle(request, ends[0])
                work._request = None
            self._pending.pop(ends.popleft().id, None)
        return received

    def close(self) -> None:
        """From any thread, once the engine has ended every call."""
        try:
            self.loop.call_soon_threadsafe(self._close)
        except RuntimeError:  # the loop is closed, and nobody is left to tell
            self.events.take(0)
            self._pending.clear()

    def _close(self) -> None:
        self.loop.remove_reader(self.events.fileno())
        self._ends += self.events.take(0)
        self._deliver()
        self.events.close()


def _call_back(callback: Callable[[Any], object], work: Work[Any], context: Context) -> None:
    try:
        context.run(callback, work)
    except Exception as error:
        work.get_loop().call_exception_handler({"message": f"Exception in callback {callback!r}", "exception": error})


def waiter_of_running_loop(runtime: Runtime) -> LoopWaiter:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError("no event loop runs in this thread: use group.blocking here") from None
    waiter: LoopWaiter = runtime.for_loop(loop, LoopWaiter)
    waiter.thread = get_ident()
    return waiter
