"""A job's group, and how the next one replaces it when ranks die, leave or come."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from .._api.group import Group, public_group
from .._api.internal import InternalGroup
from .._base import log
from .._base.values import printable
from .._model.member import Member
from ..errors import GroupError, PeerLostError
from .mail import collect_mail

MOST_RETRIES = 20  # in a row, with the same members
_POLL_INTERVAL = 0.02  # for newcomers, where steps are shorter than that
_LEAVE_CHECK_INTERVAL = 1.0  # for `job.leave()`, while a recovery waits for others


class Roster:
    def __init__(self, group: Group, min_size: int | None) -> None:
        self.first = self.group = group  # closing the first closes them all
        self.min_size = min_size
        self.fault: str | None = None  # why the group must be recovered
        self.leaving = self.closed = False
        self._retries, self._next_poll = 0, 0.0
        self._proven = group.members  # those of the last committed step
        self._defers_newcomers = False  # newcomers have cost a step, so the next wait until one is committed

    @property
    def internal(self) -> InternalGroup:
        return self.group._internal

    @property
    def is_too_small(self) -> bool:
        return self.group.size < (self.min_size or 1)

    def fail(self, cause: str) -> None:
        self.fault = cause

    def on_commit(self) -> None:
        self._retries, self._proven, self._defers_newcomers = 0, self.group.members, False

    def ask_to_leave(self) -> None:
        self.leaving = True

    async def newcomers_wait(self, now: bool) -> bool:
        """Whether newcomers wait. Only rank 0 asks the store, and unless it is to do so `now`, only every so often."""
        if (
            self.group.rank
            or (self._defers_newcomers and not self.leaving)
            or not (now or time.monotonic() >= self._next_poll)
        ):
            return False
        self._next_poll = time.monotonic() + _POLL_INTERVAL
        return await self.internal.newcomers_wait()

    async def admit(self, step: int) -> bool:
        """Admit the newcomers that wait, and return whether any got in."""
        await collect_mail(self.internal)
        if (larger := await self.group.admit()) is self.group:
            self.internal.local.seal(False)
            return False
        self._move_to(larger, step, "")
        return True

    async def part_with(self, leavers: Sequence[int]) -> None:
        """Collect the leavers' messages, on all ranks together. Those that stay must then recover."""
        with contextlib.suppress(GroupError):  # as when a quicker rank has begun to
            await collect_mail(self.internal, leavers)
        self.fault, self._proven = "", self.group.members

    async def recover(self, step: int, on_wait: Callable[[], Awaitable[None]]) -> bool:
        """Replace the broken group, or return False to leave instead. A wait for newcomers calls `on_wait` once."""
        if self.leaving:
            return False
        if (retries := self._retries + 1) > MOST_RETRIES:
            raise GroupError(f"step {step} has failed {retries} times in a row with the same ranks. {self.fault}")
        self.internal.abort_family("it is recovering the job")
        self._defers_newcomers |= not set(self.group.members) <= set(self._proven)
        recovery = asyncio.ensure_future(self.internal.recover(self.min_size, invite=not self._defers_newcomers))
        may_wait = self.min_size is not None
        try:
            while not (await asyncio.wait([recovery], timeout=_LEAVE_CHECK_INTERVAL))[0]:
                if self.leaving:
                    return False
                if may_wait:
                    may_wait = False
                    await on_wait()
            group = public_group(recovery.result())
        except PeerLostError as error:
            if self.group.rank in error.ranks:
                error.add_note("In an elastic job, enter aiocoll.elastic() again, or start the process again.")
            elif "quorum=" in str(error):
                error.add_note("In an elastic job, give that quorum to aiocoll.elastic().")
            raise
        finally:
            recovery.cancel()
        self._retries = retries
        self._move_to(group, step, self.fault or "")
        return True

    def resign(self) -> None:
        """Tell the others that this rank leaves on purpose, before its group is closed."""
        if not self.closed:
            self.closed = True
            self.internal.local.note_leaving()

    async def depart(self, step: int) -> None:
        log.info("step %d: %s leaves the job", step, _name([self.group.members[self.group.rank]]))
        self.resign()
        await self.first.close(timeout=0)  # other tasks' receives would keep the rest waiting

    def _move_to(self, group: Group, step: int, cause: str) -> None:
        before, after = set(self.group.members), set(group.members)
        self.group, self.fault = group, None
        if before != after:
            self._retries = 0
        changes = {"left": sorted(before - after), "came": sorted(after - before)}
        news = " and ".join(f"{_name(members)} {verb}" for verb, members in changes.items() if members)
        level = logging.INFO if group.rank else logging.WARNING  # so that it shows once, with logging unconfigured
        text = f"step {step}: {news or 'the members are the same'}, so the group's size is {group.size}. {cause}"
        log.log(level, "%s", printable(text.rstrip()))


async def until_all_know(group: Group) -> None:
    """Wait for all ranks before raising what a collective has shown, or a slower one would only see the group break."""
    with contextlib.suppress(GroupError):
        await group.barrier()


def _name(members: Sequence[Member]) -> str:
    names = [f"member {member.id} (host {member.host}, pid {member.pid})" for member in members[:8]]
    return ", ".join(names) + (f" and {len(members) - 8} more" if members[8:] else "")
