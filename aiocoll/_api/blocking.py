"""The same calls for code that cannot await."""

import asyncio
import time
from typing import Any

import msgspec

from .._engine import Event, EventQueue
from .dispatcher import Dispatcher
from .request import Request
from .signatures import BlockingCalls

SIGNAL_CHECK = 0.05  # Python handles Ctrl-C only between waits
CANCEL_PATIENCE = 6.0  # longer than a cancelled call can take to end


class _BlockingWaiter(msgspec.Struct):  # which is made faster than a plain class
    events: EventQueue = msgspec.field(default_factory=EventQueue)

    def ended(self, value: Any, error: Exception | None, slowly: bool = False) -> Any:
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # or it and this frame would keep each other, and the arrays, alive

    def track(self, request: Request) -> Any:
        taken: list[Event] = []
        try:
            request.pin()
            while not _wait(self.events, taken):
                raise_if_cancelled()
        except BaseException:
            request.cancel()
            deadline = time.monotonic() + CANCEL_PATIENCE  # the interrupt may have lost an end that was just taken
            while not _wait(self.events, taken) and time.monotonic() < deadline:
                pass
            if taken:
                request.abandon(taken[0])
            raise
        finally:
            request.unpin()
        return self.ended(*request.outcome(taken[0]))


class Blocking(BlockingCalls):
    """Each call returns its result, and shares the group's order. Safe from any thread; Ctrl-C cancels the call."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._shortcuts.give_values()

    def _waiter(self) -> _BlockingWaiter:
        return _BlockingWaiter()


def raise_if_cancelled() -> None:
    """Under `asyncio.run`, Ctrl-C raises nothing: it cancels the main task, which a blocking wait must notice."""
    loop = asyncio._get_running_loop()
    # Unlike cancelling(), this is false again once the cancellation is delivered, so clean-up code can still block.
    if loop is not None and getattr(asyncio.current_task(loop), "_must_cancel", False):
        raise asyncio.CancelledError


def _wait(events: EventQueue, taken: list[Event]) -> bool:
    """Wait briefly for the call's end, and put it in `taken`."""
    # Apart from taking, so that a Ctrl-C during the wait finds the end still there.
    if not taken and events.wait(SIGNAL_CHECK):
        taken += events.take(0)
    return bool(taken)
