"""How far a publisher's subscribers have come, by their own reports. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from .._base.values import printable
from .._model.member import Member
from .messages import NO_VERSION, Version

RECEIVED, APPLIED = "received", "applied"  # the tags of the reports

_NAMED = 4


class Standing(NamedTuple):
    subscribers: int = 0
    # The lowest numbers among them, which mean nothing if there are none.
    received: int = 0
    applied: int = 0


class Progress:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._reports: dict[tuple[int, str], Version] = {}  # by the member's id, and the tag

    def hear(self, member: Member, tag: str, version: Version) -> None:
        self._reports[member.id, tag] = version

    def forget_all_but(self, subscribers: Sequence[Member]) -> None:
        """Forget those that have left. One that is newer than all these may be yet to be listed."""
        ids = {member.id for member in subscribers}
        newest = max(ids, default=0)
        self._reports = {key: each for key, each in self._reports.items() if key[0] in ids or key[0] > newest}

    def standing(self, subscribers: Sequence[Member]) -> Standing:
        lowest = (min((self._number(each, tag) for each in subscribers), default=0) for tag in (RECEIVED, APPLIED))
        return Standing(len(subscribers), *lowest)

    def describe_late(self, subscribers: Sequence[Member], number: int) -> str:
        late = [member for member in subscribers if self._number(member, APPLIED) < number]
        lines = [f"pid {member.pid} on {member.host} {self._describe(member, number)}" for member in late[:_NAMED]]
        return printable("; ".join(lines + [f"and {len(late) - _NAMED} more are late"] * (len(late) > _NAMED)))

    def _describe(self, member: Member, number: int) -> str:
        if (received := self._number(member, RECEIVED)) >= number:
            return f"has received version {received}, but has not called apply()"
        return f"has received only version {received}" if received else "has received none"

    def _number(self, member: Member, tag: str) -> int:
        epoch, number = self._reports.get((member.id, tag), NO_VERSION)
        return number if epoch == self._epoch else 0
