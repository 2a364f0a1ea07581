"""Groups that carry a part of another group's step, as a gradient averager's does.

A rank that skips a step's calls and votes no meets the others in the group's order, and they hear of it at once. Those
that wait in a companion would not. So it tells them how far it has come there. In an elastic job it is the other way
round: ranks that have waited for a while say so, and one that has skipped the calls makes them after all.
"""

import asyncio
import contextlib
import contextvars
import weakref

from .local_group import LocalGroup
from .runtime import Runtime

_VOTING, _WAITING = "voting", "waiting"


class Companion:
    def __init__(self, runtime: Runtime, parent: LocalGroup, group: LocalGroup) -> None:
        self._runtime, self._parent, self._group = runtime, parent, group
        self.faults = group.faults
        self._turn: contextvars.ContextVar[object] = contextvars.ContextVar("aiocoll.turn", default=None)
        self._latest_turn = object()
        self._user: weakref.ref[asyncio.Task[object]] | None = None

    def note_user(self) -> None:
        """Note that the running task waits for this group's calls."""
        task, self._latest_turn = asyncio.current_task(), object()
        self._user = weakref.ref(task) if task else None
        self._turn.set(self._latest_turn)

    def before_no(self) -> None:
        """Tell the peers how far this rank has come, unless a task beside the user's votes, which holds up no call."""
        user = self._user() if self._user else None
        if user is None or user.done() or self._turn.get() is self._latest_turn:
            # This rank will start no call here until the parent's next agreement is over.
            self._group.control.tell(_VOTING, [self._parent.membership.agreements + 1, self._calls()])

    def say_waiting(self) -> None:
        self._group.control.tell(_WAITING, self._calls())

    async def until_waited_for(self) -> None:
        """Wait until a rank waits in a call that this one has not made. Raises `RuntimeError` if the group closes."""
        control = self._group.control
        await self._runtime.thread.call(
            control.until(lambda: max(control.notes(_WAITING, int).values(), default=0) > self._calls())
        )

    async def break_if_skipped(self) -> None:
        """Break the group if a peer votes without making the call that this rank waits in. Cancelling is harmless."""
        with contextlib.suppress(RuntimeError):  # it has closed
            await self._runtime.thread.call(self._watch())

    async def _watch(self) -> None:
        control, parent = self._group.control, self._parent.membership

        def skippers() -> list[int]:
            notes, voted = control.notes(_VOTING, tuple[int, int]).items(), parent.agreements
            return [rank for rank, (agreement, calls) in notes if agreement > voted and calls < self._calls()]

        await control.until(skippers)
        self.faults.abort(f"it waited for the gradients of rank {skippers()[0]}, which has skipped wait() and voted")

    def _calls(self) -> int:
        return int(self._group.core.counters()["calls_started"])
