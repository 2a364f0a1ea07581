"""Calls as futures of a loop. The binding's py_work.cpp makes, awaits and ends them."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _engine
from .._backends.operation import Replayer
from .._engine import CompletionQueue
from .._runtime.runtime import Runtime
from .completion import Completion, attempt
from .detached import replayer_for
from .dispatcher import Dispatcher
from .scope import CallScope, current_scope
from .signatures import AwaitableCalls

T = TypeVar("T", covariant=True)  # so that a list may hold the works of different calls


class LoopWaiter:
    """The queue in which one loop finds the ends of its calls. It lives while the loop reads it, or a call needs it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.queue = loop, CompletionQueue()
        loop.add_reader(self.queue.fileno(), self._run)

    @classmethod
    def of_running_loop(cls, runtime: Runtime) -> "LoopWaiter":
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("no event loop runs in this thread: use group.blocking here") from None
        return runtime.for_loop(loop, cls)

    def _run(self) -> None:
        self.queue.run()

    def close(self) -> None:
        """Free the descriptor, from any thread, once the engine has ended every call or the loop is closed."""
        try:
            self.loop.call_soon_threadsafe(self._close)
        except RuntimeError:  # the loop is closed, and nobody is left to tell
            self.queue.close()
            while self.queue.take(0):
                pass

    def _close(self) -> None:
        self.loop.remove_reader(self.queue.fileno())
        self.queue.run()
        self.queue.close()


class Work(_engine.Future[T]):  # type: ignore[type-var]
    """A call in flight, as a future. It runs whether or not it is awaited.

    Once it has ended, in any way, nothing touches its arrays, and only its result refers to them.

    Attributes:
        counts: Once a call that finds its counts has succeeded, the number of rows from each rank. Otherwise None.
    """

    __slots__ = ("_call",)  # a `Completion`, which is set only until the future has ended
    counts: list[int] | None = None
    _message: Any = None

    def cancel(self, msg: Any = None) -> bool:
        """Give the call up. That breaks the group, unless it has finished, has a key, probes, or receives on the CPU.

        The future ends, cancelled, a moment later: once the arrays are free and the late rank is known. Without a
        `msg`, its `CancelledError` carries the line that names that rank.
        """
        if (call := _call_of(self)) is None or self.done():
            return super().cancel(msg)
        if self._message is None:
            self._message = msg
        call.cancel()
        return True

    def cancelling(self) -> bool:
        """Return whether it has been cancelled, even if it has yet to end."""
        return ((call := _call_of(self)) is not None and call.cancelled) or self.cancelled()

    def _ending(self, call: Completion) -> tuple[Callable[..., object], Any]:
        """Return the method that ends it as its call has ended, and that one's argument."""
        found, error = attempt(call.abandon if call.cancelled else call.outcome)
        if error is None and call.cancelled:
            return asyncio.Future.cancel, found if self._message is None else self._message  # anyio knows its own by it
        value, error = found if error is None else (None, error)
        return (Work.set_result, value) if error is None else (Work.set_exception, error)

    def _report(self, error: Exception) -> None:
        self.get_loop().call_exception_handler({"message": "Exception in a Work's callback", "exception": error})


_engine.set_work_type(Work)


def _call_of(work: Work[Any]) -> Completion | None:
    return getattr(work, "_call", None)


def has_ended(work: Work[Any]) -> bool:
    """Whether its call has, even if the loop has yet to hear of that."""
    return (call := _call_of(work)) is None or call.ended


class FutureCalls(AwaitableCalls):
    """Calls that give a `Work` of the running loop."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._shortcuts.give_futures(current_scope)
        self._loop_waiter()  # now, so that no call fails for want of its descriptor

    def _loop_waiter(self) -> LoopWaiter:
        return LoopWaiter.of_running_loop(self._dispatcher.runtime)

    def _replayer(self) -> Replayer:
        return replayer_for(self._dispatcher)

    def _keep_track(self, work: Work[Any], call: Completion, scope: CallScope | None) -> None:
        if not call.ended:
            call.pin()
        if scope is not None:
            scope.add(work, call.kind, call.summary)

    @staticmethod
    def _resumer(work: Work[Any]) -> Callable[[], None]:
        """Return what lets a call that was started HELD go on, from any thread."""
        return call.resume if (call := _call_of(work)) else lambda: None


async def until_ended(call: Completion) -> None:
    """Wait in the running loop until `call` can be polled. Cancelling ends only the wait."""
    while not call.poll():
        ended = asyncio.Event()
        call.report_to(LoopWaiter.of_running_loop(call.dispatcher.runtime).queue, ended.set, False)
        await ended.wait()
