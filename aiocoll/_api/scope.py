"""The calls that a stretch of a task starts, with those of the tasks that it spawns, so that it can see them end."""

import asyncio
import contextvars
from typing import Any

from .._base import log
from .._engine import CallKind
from .._model.spec import Summary
from ..errors import AbandonedError, GroupError, KeyTimeoutError

current_scope: contextvars.ContextVar["CallScope | None"] = contextvars.ContextVar("aiocoll.scope", default=None)

CALL_FAILURES = GroupError, AbandonedError, KeyTimeoutError

_FEWEST_KEPT = 64


class CallScope:
    """Collects the calls that start between its making and `close`."""

    def __init__(self) -> None:
        self._loop, self._open, self._outer = asyncio._get_running_loop(), True, current_scope.get()
        self._calls: list[tuple[asyncio.Future[Any], CallKind, bytes]] = []
        self._room = _FEWEST_KEPT
        self._error: BaseException | None = None
        current_scope.set(self)

    def add(self, work: asyncio.Future[Any], kind: CallKind, summary: bytes) -> None:
        if self._open and work.get_loop() is self._loop:
            self._calls.append((work, kind, summary))
            if len(self._calls) > self._room:  # or their results would pile up
                self._forget_ended()

    def close(self) -> None:
        self._open = False
        current_scope.set(self._outer)

    async def finish_needed(self) -> None:
        """Wait for the calls that other ranks need. Raises the first failure that must not pass unseen."""
        needed = (CallKind.COLLECTIVE, CallKind.SEND)
        if works := [work for work, kind, _ in self._calls if kind in needed and not work.done()]:
            await asyncio.wait(works)
        self._forget_ended()
        if self._error:
            raise self._error

    async def cancel_rest(self, warn_of: str | None) -> None:
        self._forget_ended()
        for work, kind, summary in self._calls:
            if work.cancel() and warn_of and kind is CallKind.RECEIVE:
                log.warning(
                    "%s ended while %s still waited, so that is cancelled", warn_of, Summary.unpack(summary).text
                )
        if self._calls:
            await asyncio.wait([work for work, *_ in self._calls])
        self._calls, self._error = [], None

    def _forget_ended(self) -> None:
        for work, *_ in self._calls:
            if work.done() and not work.cancelled():
                # A keyed call's failure breaks nothing, so a program that has seen it may go on.
                counted = CALL_FAILURES if work._log_traceback else GroupError
                if isinstance(error := work.exception(), counted):
                    self._error = self._error or error
        self._calls = [call for call in self._calls if not call[0].done()]
        self._room = _FEWEST_KEPT + 2 * len(self._calls)
