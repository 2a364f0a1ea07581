"""Calls as futures of a loop."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextvars import Context
from threading import get_ident
from typing import Any, TypeVar

from .._engine import COMPUTED, CompletionQueue
from .._runtime.runtime import Runtime
from .completion import Completion, attempt
from .dispatcher import Dispatcher
from .scope import current_scope
from .signatures import AwaitableCalls

T = TypeVar("T", covariant=True)  # so that a list may hold the works of different calls


class LoopWaiter:
    """The queue through which the engine wakes one loop. It lives as long as the loop reads it, or a call needs it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.queue = loop, CompletionQueue()
        self.thread = 0  # in which the loop was last seen running
        loop.add_reader(self.queue.fileno(), self._run)

    @classmethod
    def of_running_loop(cls, runtime: Runtime) -> "LoopWaiter":
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("no event loop runs in this thread: use group.blocking here") from None
        waiter = runtime.for_loop(loop, cls)
        waiter.thread = get_ident()
        return waiter

    def give_next_turn(self, result: Any) -> "Work[Any]":
        """Return a future for a call that has succeeded within its start, when other tasks are due a turn first."""
        work: Work[Any] = Work(loop=self.loop)
        self.queue.run_soon(lambda: None if work.done() else work.set_result(result), self.loop)
        return work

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


class Work(asyncio.Future[T]):  # type: ignore[type-var]
    """A call in flight, as a future. It runs whether or not it is awaited.

    Once it has ended, in any way, nothing touches its arrays, and only its result refers to them.
    """

    _call: Completion | None = None  # until it has settled
    _waiter: LoopWaiter | None = None
    _message: Any = None
    # Its callbacks, and an iterator each step of which calls one, so that Ctrl-C can neither lose nor repeat that.
    _wakeups: tuple[list[tuple[Context, Callable[[Any], object], Any]], Iterator[object]] | None = None

    def cancel(self, msg: Any = None) -> bool:
        """Give the call up. That breaks the group, unless the call has finished, is a probe, or receives on the CPU.

        The future ends, cancelled, a moment later: once the arrays are free and the late rank is known. Without a
        `msg`, its `CancelledError` carries the line that names that rank.
        """
        if self.done() or self._call is None:
            return super().cancel(msg)
        if self._message is None:
            self._message = msg
        self._call.cancel()
        return True

    def cancelling(self) -> bool:
        """Return whether it has been cancelled, even if it has yet to end."""
        return ((call := self._call) is not None and call.cancelled) or self.cancelled()

    def _settle(self) -> None:
        """End the future as its call has. If a signal's exception interrupts this, the queue calls it again."""
        if (call := self._call) is None or self._waiter is None:
            return
        if not call.ended:  # it is putting its message back
            return call.report_to(self._waiter.queue, self._settle, False)
        if not self.done():
            if call.takes_a_message and (self._callbacks or self._wakeups):
                self._take_callbacks()
            _, error = attempt(self._resolve, call)
            if error is not None:
                self.set_exception(error)  # the future must end all the same
        call.release()
        while self._wakeups:
            self._call_back(self._wakeups[1])
        self._call = self._waiter = None

    def _resolve(self, call: Completion) -> None:
        if self.done():
            return
        if call.cancelled:
            line = call.abandon()
            super().cancel(line if self._message is None else self._message)  # anyio knows its own by the message
            return
        value, error = call.outcome()
        self.set_result(value) if error is None else self.set_exception(error)

    def _take_callbacks(self) -> None:
        """Arrange to wake its task in this turn: by the next, that might be cancelled and drop the message."""
        if self._wakeups is None:
            waiting = [(context, callback, self) for callback, context in self._callbacks or ()]
            self._wakeups = waiting, itertools.starmap(Context.run, waiting)
        for _, callback, _ in self._wakeups[0]:
            self.remove_done_callback(callback)

    def _call_back(self, calls: Iterator[object]) -> None:
        try:
            for _ in calls:
                pass
            self._wakeups = None
        except Exception as error:
            self.get_loop().call_exception_handler({"message": "Exception in a Work's callback", "exception": error})


class FutureCalls(AwaitableCalls):
    """Calls that give a `Work` of the running loop."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._shortcuts.give_futures(Work)
        self._last_waiter = LoopWaiter.of_running_loop(dispatcher.runtime)

    def _loop_waiter(self) -> LoopWaiter:
        waiter = self._last_waiter
        # Cheaper than get_running_loop(), which makes a system call on Python 3.11.
        if waiter.thread != get_ident() or not waiter.loop.is_running():
            waiter = self._last_waiter = LoopWaiter.of_running_loop(self._dispatcher.runtime)
        return waiter

    def _hand_over(self, call: Completion) -> Work[Any]:
        waiter = self._loop_waiter()
        work: Work[Any] = Work(loop=waiter.loop)
        if not call.ended:
            work._call, work._waiter = call, waiter
            call.pin()
            call.report_to(waiter.queue, work._settle, False)
        elif call.succeeded and not call.flags & COMPUTED and not waiter.queue.turn_is_due():
            work.set_result(call.result)
            return work
        else:  # in a later turn of the loop: decoding may take long, and retrying a call that fails must not spin
            work._call, work._waiter = call, waiter
            waiter.queue.run_soon(work._settle, waiter.loop)
        if (scope := current_scope.get()) is not None:
            scope.add(work, call.program.spec)
        return work

    @staticmethod
    def _resumer(work: Work[Any]) -> Callable[[], None]:
        """Return what lets a call that was started HELD go on, from any thread."""
        return work._call.resume if work._call else lambda: None


async def until_ended(call: Completion) -> None:
    """Wait in the running loop until `call` can be polled. Cancelling ends only the wait."""
    while not call.poll():
        ended = asyncio.Event()
        call.report_to(LoopWaiter.of_running_loop(call.dispatcher.runtime).queue, ended.set, False)
        await ended.wait()
