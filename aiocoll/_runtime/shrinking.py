"""Makes a group of the ranks that remain of another, which may be broken, for torch's `shrink_group`."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from .._base.values import finite, name_ranks
from .._model.spec import hex_digest
from ..errors import InitTimeoutError
from .forming import form
from .local_group import LocalGroup
from .new_groups import view_of
from .runtime import Runtime

# After this, a rank that has not come to a shrink that aborts is taken to be stuck in a call. Breaking the group at
# once would fail, on a rank that is a moment behind, a call that this one has finished.
CATCH_UP = 1.0


async def shrink(runtime: Runtime, parent: LocalGroup, ranks: list[int], timeout: float, aborts: bool) -> LocalGroup:
    """Form the group of `ranks`, once they have all asked for it. Closing the parent leaves it open.

    With `aborts`, the parent is broken if some rank has not come after `CATCH_UP`.
    """
    parent.check_open()
    attempt = Attempt(parent, ranks)

    def watch(phase: Awaitable[Any], connected: bool) -> Awaitable[Any]:
        return phase if connected else parent.control.unless(phase, attempt.problem)

    try:
        await attempt.meet(timeout, aborts)
        view = view_of(parent, ranks, attempt.label, name_ranks(ranks))
        return await form(runtime, view, ranks.index(parent.rank), timeout, watch, parent, ranks)
    except BaseException:
        attempt.give_up()
        raise


class Attempt:
    """One rank's attempt at a shrink, which meets the others' however many each has given up before.

    Each rank tells the others a number: odd while it is in an attempt, and even once it has given that up. A rank that
    waits takes the first odd number from the highest that it has heard.
    """

    def __init__(self, parent: LocalGroup, ranks: list[int]) -> None:
        self._parent, self._ranks = parent, ranks
        self._topic, self._number = f"shrink-{hex_digest(ranks)}", 0
        self._call = f"shrink_group({sorted(set(range(parent.size)).difference(ranks))})"

    @property
    def label(self) -> str:
        return f"{self._topic}.{self._number}"

    async def meet(self, timeout: float, aborts: bool) -> None:
        """Wait until all the ranks are in this attempt."""
        parent, loop = self._parent, asyncio.get_running_loop()
        timer = loop.call_later(CATCH_UP, parent.faults.abort, "shrink_group() aborted it") if aborts else None
        try:
            async with asyncio.timeout(finite(timeout)):
                await parent.control.until(self._keep_up)
        except TimeoutError:
            missing = self._missing()
            message = f"rank {parent.rank}: {name_ranks(missing)} did not come to {self._call} within {timeout:g} s"
            parent.faults.abort(message)
            raise InitTimeoutError(message, missing) from None
        finally:
            if timer:
                timer.cancel()
        if loss := self._loss():
            raise loss

    def problem(self) -> Exception | None:
        """Say why the ranks that have met cannot form their group, if so."""
        if (loss := self._loss()) or not (missing := self._missing()):
            return loss
        return InitTimeoutError(f"rank {self._parent.rank}: {name_ranks(missing)} gave up on {self._call}", missing)

    def give_up(self) -> None:
        self._tell((self._number | 1) + 1)

    def _keep_up(self) -> bool:
        """Move on to the latest attempt, and return whether the wait is over."""
        if (latest := max(self._numbers().values(), default=0) | 1) != self._number:
            self._tell(latest)
        return not self._missing() or self._loss() is not None

    def _tell(self, number: int) -> None:
        self._number = number
        self._parent.control.tell(self._topic, number, self._ranks)

    def _numbers(self) -> dict[int, int]:
        return self._parent.control.notes(self._topic, int)

    def _missing(self) -> list[int]:
        numbers = self._numbers()
        return [rank for rank in self._ranks if numbers.get(rank) != self._number]

    def _loss(self) -> Exception | None:
        parent = self._parent
        lost = (rank for rank in (parent.rank, *self._ranks) if rank in parent.membership.gone)
        return next(map(parent.faults.loss, lost), None)
