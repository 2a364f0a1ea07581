"""The same calls for code that cannot await."""

import asyncio
import time
from typing import Any

from .. import _engine
from .._base.values import DEFAULT, seconds
from .._engine.codes import COMPUTED, NOT_PLAIN
from .._model.pins import pin
from .._plans.program import Program
from .calls import NEEDS_CHECKS, Calls, Timeout
from .work import abandon, outcome

SIGNAL_CHECK = 0.05  # Python handles Ctrl-C only between waits
CANCEL_PATIENCE = 6.0  # longer than a cancelled call can take to end


class Blocking(Calls[Any]):
    """Each call returns its result, and shares the group's order. Safe from any thread; Ctrl-C cancels the call."""

    def _start(self, program: Program, source: Any, target: Any, flags: int, timeout: Timeout, result: Any) -> Any:
        limit = self._op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        flight = self, program, source, target, flags, result
        port = _engine.Port()
        try:
            op = self._core.start(program.call, source, target, flags, limit, port, flight)
        except RuntimeError:
            if not self._router.mesh.recovered:
                raise
            raise self._router.mesh.error() from None
        if op <= 0:
            return NEEDS_CHECKS if op == NOT_PLAIN else result(None) if flags & COMPUTED else result
        taken: list[Any] = []
        pins = None
        try:
            pins = pin(source, target)
            while not _wait(port, taken):
                raise_if_cancelled()
        except BaseException:
            self._core.cancel(op, port)
            deadline = time.monotonic() + CANCEL_PATIENCE  # the interrupt may have lost an end that was just taken
            while not _wait(port, taken) and time.monotonic() < deadline:
                pass
            if taken:
                abandon(flight, *taken[0])
            raise
        finally:
            moved = pins.release() if pins else None
        kind, detail = taken[0]
        value, error = outcome(flight, kind, detail, moved)
        if error is None:
            return value
        try:
            raise error
        finally:
            del error, moved  # or it and this frame would keep each other, and the arrays, alive


def raise_if_cancelled() -> None:
    """Under `asyncio.run`, Ctrl-C raises nothing: it cancels the main task, which a blocking wait must notice."""
    loop = asyncio._get_running_loop()
    # Unlike cancelling(), this is false again once the cancellation is delivered, so clean-up code can still block.
    if loop is not None and getattr(asyncio.current_task(loop), "_must_cancel", False):
        raise asyncio.CancelledError


def _wait(port: _engine.Port, taken: list[Any]) -> bool:
    """Wait briefly for the call's end, and put it in `taken`."""
    # Apart from taking, so that a Ctrl-C during the wait finds the end still there.
    if not taken and port.wait(SIGNAL_CHECK):
        taken += [(kind, detail) for _, _, kind, _, detail in port.take(0)]
    return bool(taken)
