"""A job's group, and how the next one replaces it when ranks die, leave or come."""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from .._api.group import Group, public_group
from .._api.internal import InternalGroup
from .._base import log
from .._base.values import printable
from .._engine import Presence
from .._model.member import Member
from .._rendezvous.peer import Peer
from .._store.registrations import Place
from ..errors import GroupError, PeerLostError
from .mail import collect_mail
from .sharding import Layout

MOST_RETRIES = 20  # in a row, with the same members
_POLL_INTERVAL = 0.02  # for newcomers, where steps are shorter than that
_STALE = 1.0  # is the age at which the store's answer on them no longer counts
_LEAVE_CHECK_INTERVAL = 1.0  # for `job.leave()`, while a recovery waits for others


class Roster:
    """All ranks vote and meet in `world`. The program's `group` is that, or else those that hold the same shard."""

    def __init__(self, world: Group, min_size: int | None) -> None:
        self.first = self.world = self.group = world  # closing the first closes them all
        self.min_size = min_size  # in ranks
        self.fault: str | None = None  # why the world must be recovered
        self.leaving = self.closed = False
        self.place = self.peers[world.rank].place
        self.shard = self.place.shard if self.place else 0
        self.layout = Layout([], [])
        self.pupils: list[Peer] = []  # newcomers that wait for a lesson from this rank
        self._arranged: Group | None = None  # the world that `layout` and `group` are of
        self._retries, self._asked_at = 0, 0.0
        self._answer: concurrent.futures.Future[list[Peer]] | None = None  # of the store, on who waits
        self._proven = world.members  # those of the last committed step
        self._defers_newcomers = False  # newcomers have cost a step, so the next wait until one is committed
        self._orphaned: str | None = None  # how its replica has lost a rank

    @property
    def internal(self) -> InternalGroup:
        return self.world._internal

    @property
    def peers(self) -> list[Peer]:
        return self.internal.local.view.peers

    @property
    def is_too_small(self) -> bool:
        return self.world.size < (self.min_size or 1)

    def fail(self, cause: str) -> None:
        self.fault = cause

    def on_commit(self) -> None:
        self._retries, self._proven, self._defers_newcomers = 0, self.world.members, False

    def ask_to_leave(self) -> None:
        self.leaving = True

    async def arrange(self) -> bool:
        """Sort a new world into replicas. Returns False if some ranks fit none: they raise, and the rest recover."""
        if self._arranged is (world := self.world):
            return True
        places = [peer.place for peer in self.peers]
        if world.rank in (layout := Layout.of(places)).misfits:
            self._refuse_misfit(places[0])
        if layout.misfits:
            self.fail("")
            return False
        if self.place:
            mates = next(replica for replica in layout.replicas if world.rank in replica)
            self.internal.runtime.thread.submit(self._close_if_orphaned(self.internal, mates))
            earlier, self.group = self.group, await world.new_group(layout.columns[self.shard])
            if earlier is not self.first:
                earlier._internal.local.note_leaving()
                earlier._internal.local.begin_close(0)
        self.layout, self._arranged = layout, world
        return True

    def _refuse_misfit(self, oldest: Place | None) -> None:
        own, theirs = (f"{place.shards} shards" if place else "no replica=" for place in (self.place, oldest))
        if own != theirs:
            raise ValueError(f"this rank's model has {own}, but the job's has {theirs}")
        self._orphaned = "another of its ranks is gone"
        self.raise_if_orphaned()

    async def _close_if_orphaned(self, world: InternalGroup, mates: list[int]) -> None:
        """Leave at once if a mate is lost, or the job would wait while this rank hangs in a call with that one."""
        gone = world.local.membership.gone

        def lost() -> list[int]:
            return [rank for rank in mates if rank in gone and gone[rank].presence is not Presence.LEFT]

        with contextlib.suppress(RuntimeError):  # the group has closed
            await world.local.control.until(lost)
            self._orphaned = f"{_name([world.local.members[lost()[0]]])} is lost"
            for each in world.local.lineage.family():
                each.note_leaving()
                each.begin_close(0)

    def raise_if_orphaned(self) -> None:
        if self._orphaned:
            raise PeerLostError(
                f"this rank's replica is out of the job, since {self._orphaned}. Start all its processes again.", []
            ) from None

    async def all_go_on(self) -> bool:
        """Return whether to go back to the program, on all ranks together.

        A failure may reach only some ranks. If a replica's others went on, they would wait for those in its own calls.
        """
        if self.place:
            if self.fault is not None:
                self.internal.abort_family(self.fault)
            try:
                if not await self.internal.commit(self.fault is None):
                    self.fail(self.fault or "")
            except GroupError as error:
                self.fail(str(error))
            except RuntimeError:
                self.raise_if_orphaned()
                raise
        return self.fault is None

    async def newcomers_wait(self, now: bool) -> bool:
        """Whether any can be admitted. The first replica asks the store: a step ahead, unless it must know `now`."""
        if self.group.rank or (self._defers_newcomers and not self.leaving):
            return False
        age, queue = time.monotonic() - self._asked_at, self.internal.runtime.join_queue
        if now or age > _STALE:
            self._asked_at, self._answer = time.monotonic(), None
            waiting = await self.internal.newcomers()
        elif age < _POLL_INTERVAL or (self._answer and not self._answer.done()):
            return False
        else:  # so that a short step does not wait for the store
            waiting = self._answer.result() if self._answer else []
            self._asked_at, self._answer = time.monotonic(), self.internal.ask_for_newcomers()
        self.pupils = [peer for peer in waiting if peer.is_catching_up and (peer.place or (0, 0))[1] == self.shard]
        if self.leaving:
            queue.hurry()
        return self.world.rank == 0 and bool(queue.ready(waiting))

    async def admit(self, step: int) -> bool:
        """Admit the newcomers that wait, and return whether any got in."""
        await collect_mail(self.internal)
        if (larger := await self.world.admit()) is self.world:
            self.internal.local.seal(False)
            return False
        self._move_to(larger, step, "")
        return True

    async def part_with(self, leavers: Sequence[int]) -> None:
        """Collect the leavers' messages, on all ranks together. Those that stay must then recover."""
        with contextlib.suppress(GroupError):  # as when a quicker rank has begun to
            await collect_mail(self.internal, leavers)
        self.fault, self._proven = "", self.world.members

    async def recover(self, step: int, on_wait: Callable[[], Awaitable[None]]) -> bool:
        """Replace the broken group, or return False to leave instead. A wait for newcomers calls `on_wait` once."""
        if self.leaving and not self.place:  # a replica leaves as a whole, which takes a meeting
            return False
        if (retries := self._retries + 1) > MOST_RETRIES:
            raise GroupError(f"step {step} has failed {retries} times in a row with the same ranks. {self.fault}")
        self.internal.abort_family("it is recovering the job")
        self._defers_newcomers |= not set(self.world.members) <= set(self._proven)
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
            if self.world.rank in error.ranks:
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
        log.info("step %d: %s leaves the job", step, _name([self.world.members[self.world.rank]]))
        self.resign()
        await self.first.close(timeout=0)  # other tasks' receives would keep the rest waiting

    def _move_to(self, group: Group, step: int, cause: str) -> None:
        before, after = set(self.world.members), set(group.members)
        self.world, self.group, self.fault, self.pupils = group, self.group if self.place else group, None, []
        self._answer = None
        if before != after:
            self._retries = 0
        changes = {"left": sorted(before - after), "came": sorted(after - before)}
        news = " and ".join(f"{_name(members)} {verb}" for verb, members in changes.items() if members)
        level = logging.INFO if group.rank else logging.WARNING  # so that it shows once, with logging unconfigured
        size = f"the job has {group.size} ranks" if self.place else f"the group's size is {group.size}"
        text = f"step {step}: {news or 'the members are the same'}, so {size}. {cause}"
        log.log(level, "%s", printable(text.rstrip()))


async def until_all_know(group: Group) -> None:
    """Wait for all ranks before raising what a collective has shown, or a slower one would only see the group break."""
    with contextlib.suppress(GroupError):
        await group.barrier()


def _name(members: Sequence[Member]) -> str:
    names = [f"member {member.id} (host {member.host}, pid {member.pid})" for member in members[:8]]
    return ", ".join(names) + (f" and {len(members) - 8} more" if members[8:] else "")
