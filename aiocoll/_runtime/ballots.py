"""One set of votes on every survivor, whoever dies meanwhile.

Every rank sends its vote to all, and lists those that it gets. Then each rank in turn sends all its current list, and
the others adopt it, unless that rank is gone. After the turn of the first rank that lives to the end, all hold the same
list. This rests on the engines counting the same ranks as gone, which they ensure by cutting those off.

Ballots pair up by their order. So a call holds `turn`, in a task that its caller cannot cancel, and opens with
`convene` and a `poll` of its vote or its name. More polls may follow only if that shows every rank in the same call.
"""

import asyncio
import contextlib
import time
from typing import Any, NamedTuple, TypeAlias

from ..errors import GroupError
from .control import Control

ADMIT, AGREE, RECOVER = "admit", "agree", "recover"
Vote: TypeAlias = bool | int | str


class Convening(NamedTuple):
    topic: str
    call: str
    since: float


class Ballots:
    def __init__(self, control: Control) -> None:
        self._control = control
        self.turn = asyncio.Lock()
        self.convening: Convening | None = None

    async def convene(self, call: str) -> None:
        """Wait until every living rank's user has made one of these calls. Nothing after it waits for a user."""
        self.convening = Convening(topic := self._control.next_label("present"), call, time.monotonic())
        try:
            self._control.tell(topic, None)
            await self._control.collect(topic, None)
        finally:
            self.convening = None

    def absentees(self) -> list[int]:
        """The living ranks that `convene` waits for."""
        return self._control.unheard(self.convening.topic) if self.convening else []

    async def poll(self, vote: Vote) -> dict[int, Any]:
        """Each living rank's vote, in rank order."""
        control = self._control
        control.tell(topic := control.next_label("ballot"), vote)
        listed = sorted((await control.collect(topic, Vote)).items())
        for leader in range(control.size):
            if leader == control.rank:
                control.tell(f"{topic}/{leader}", listed)
            listed = (await control.collect(f"{topic}/{leader}", list[tuple[int, Vote]], [leader])).get(leader, listed)
        return dict(listed)

    async def finish(self) -> None:
        """Wait for those under way, unless the group is broken, when the others may never come."""

        async def take_turn() -> None:
            async with self.turn:
                pass

        if self.turn.locked():
            with contextlib.suppress(GroupError, RuntimeError):
                await self._control.unless_broken(take_turn())
