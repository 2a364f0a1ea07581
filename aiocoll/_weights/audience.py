"""How far a publisher's subscribers have come, by their own reports, and the waits for them."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from .._base.values import printable
from .._model.member import Member
from ..errors import InitTimeoutError
from . import chain
from .concurrency import Signal, tasks
from .links import TICK
from .messages import APPLIED, NO_VERSION, RECEIVED, Version
from .topic import Pool

_NAMED = 4
_SHORTEST_PATIENCE = 2.0  # two pulses
# Servers that start beside their trainer get so long after its first version to subscribe, before nobody counts as all.
_SETTLING = 1.0


class Standing(NamedTuple):
    """What rank 0 shares with the other ranks."""

    subscribers: int = 0
    # The lowest numbers among them, which mean nothing if there are none.
    received: int = 0
    applied: int = 0
    is_settled: bool = False
    pulse: int = 0  # changes each second while pieces move anywhere


class Audience:
    def __init__(self, name: str, signal: Signal) -> None:
        self._name, self._signal = name, signal
        self.standing, self.has_had_any = Standing(), False
        # These matter on rank 0 alone.
        self._is_settled = False
        self._pool: Pool | None = None
        self._reports: dict[tuple[int, str], Version] = {}  # by the member's id, and the tag
        self._epoch = self._pulse = 0

    def has_received(self, number: int) -> bool:
        return self.standing.is_settled and (not self.standing.subscribers or self.standing.received >= number)

    def has_applied(self, number: int) -> bool:
        return self.standing.is_settled and (not self.standing.subscribers or self.standing.applied >= number)

    def hear(self, standing: Standing) -> None:
        self.standing = standing
        self.has_had_any |= standing.subscribers > 0

    def note_first_version(self) -> None:
        asyncio.get_running_loop().call_later(_SETTLING, self._settle)

    async def watch(self, pool: Pool, epoch: int, share: Callable[[Standing], None]) -> None:
        """Take the reports, on rank 0."""

        async def take_reports(tag: str) -> None:
            while True:
                member, (version, _) = await pool.recv(None, tag, timeout=None)
                self._reports[member.id, tag], self._pulse = version, int(time.monotonic())
                self._signal.notify()

        def review() -> None:
            present = chain.subscribers(pool.members())
            if len(self._reports) > 4 * len(present):  # one that is newer than all these may be yet to be listed
                ids, newest = {each.id for each in present}, pool.members()[-1].id
                self._reports = {key: each for key, each in self._reports.items() if key[0] in ids or key[0] > newest}
            received, applied = (min((self._number(each, tag) for each in present), default=0) for tag in tags)
            if (standing := Standing(len(present), received, applied, self._is_settled, self._pulse)) != self.standing:
                share(standing)

        self._pool, self._epoch, tags = pool, epoch, (RECEIVED, APPLIED)
        async with tasks() as scope:
            for tag in tags:
                scope.start(take_reports(tag))
            await self._signal.repeat(review)

    async def wait_until_applied(self, number: int, timeout: float) -> None:
        if not await self._signal.within(timeout, lambda: self.has_applied(number)) and self._may_be_late(number):
            what = f"not every subscriber to {self._name!r} has applied version {number}"
            raise TimeoutError(f"after {timeout:g} s {what}: {self.describe_late(number)}")

    async def wait_for_subscribers(self, count: int, timeout: float) -> None:
        if not await self._signal.within(timeout, lambda: self.standing.subscribers >= count):
            raise InitTimeoutError(
                f"after {timeout:g} s {self._name!r} has {self.standing.subscribers} of {count} subscribers. They must "
                "be in the same pool, and give the same name."
            )
        self._settle()

    async def wait_while_moving(self, is_done: Callable[[], bool], sent: Callable[[], int], patience: float) -> bool:
        """Return whether `is_done` came true before nothing had moved for so long."""
        patience = patience and max(patience, _SHORTEST_PATIENCE)
        seen, deadline = (sent(), self.standing), time.monotonic() + patience
        while not await self._signal.within(min(TICK, patience), is_done):
            if seen != (seen := (sent(), self.standing)) and patience:
                deadline = time.monotonic() + patience
            if time.monotonic() >= deadline:
                return False
        return True

    def describe_late(self, number: int) -> str:
        if self._pool is None:
            return "the publisher's rank 0 knows who is late"
        late = [each for each in chain.subscribers(self._pool.members()) if self._number(each, APPLIED) < number]
        lines = [f"pid {member.pid} on {member.host} {self._describe(member, number)}" for member in late[:_NAMED]]
        return printable("; ".join(lines + [f"and {len(late) - _NAMED} more are late"] * (len(late) > _NAMED)))

    def _may_be_late(self, number: int) -> bool:
        """A timeout that ends before the settling time blames nobody who is not there."""
        return bool(self.standing.subscribers) and self.standing.applied < number

    def _describe(self, member: Member, number: int) -> str:
        if (received := self._number(member, RECEIVED)) >= number:
            return f"has received version {received}, but has not called apply()"
        return f"has received only version {received}" if received else "has received none"

    def _number(self, member: Member, tag: str) -> int:
        epoch, number = self._reports.get((member.id, tag), NO_VERSION)
        return number if epoch == self._epoch else 0

    def _settle(self) -> None:
        self._is_settled = True
        self._signal.notify()
