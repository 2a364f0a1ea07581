"""The loop itself: between two steps it recovers, admits, and hands the state over."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from .._api.group import Group, abort_family, admit_if, resign
from .._base import log
from .._base.opening import Opening
from .._base.values import MAX_RANKS, integer, printable
from .._diagnostics.diagnosis import Member
from ..errors import GroupError, PeerLostError
from .entry import Entrance
from .handover import Replica, pack
from .step import Follower, Step, has_begun

MOST_RETRIES = 20  # in a row, with the same members
_LOOK_EVERY = 0.02  # for newcomers, where steps are shorter than that
_LAST_STEP = 2**63 - 1
_LEAVING_PATIENCE = 1.0  # with a recovery that waits for others


def elastic(state: Mapping[Any, Any], *, min_size: int | None = None, **options: Any) -> "Opening[Job]":
    """Start a job that survives failures, or enter a running one. Await the result, or use it with `async with`.

    The values of `state` are objects with `state_dict` and `load_state_dict`, random generators, or arrays, also in
    lists and dicts. They are filled in place: at first with rank 0's, and on a newcomer with the job's. `min_size` is
    that of `recover`, and `options` are those of `init`. Cancelling leaves nothing open.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f'state must be a dict, such as {{"model": model}}, not {type(state).__name__}')
    pack(state)  # now, and not when the first newcomer comes
    least = None if min_size is None else integer(min_size, "min_size", 1, MAX_RANKS)
    entrance = Entrance(options)

    async def enter() -> Job:
        group, newcomer = await entrance.enter()
        job = Job(group, Replica(state, newcomer), least)
        try:
            await job._get_state()
        except BaseException as error:
            await job.__aexit__(type(error), error, None)
            raise
        return job

    return Opening(enter)


class Job:
    """This rank's part in an elastic job. Get one from `elastic`, and make collective calls only inside its steps."""

    def __init__(self, group: Group, replica: Replica, min_size: int | None) -> None:
        self._first = self._group = group  # closing the first closes them all
        self._replica, self._min_size = replica, min_size
        self._followers: list[Follower] = []
        self._attached: list[Follower] = []  # those that have this group
        self._step: Step | None = None  # from when it is given out until it has ended
        self._fault: str | None = None  # why the group must be recovered
        self._retries, self._next_look = 0, 0.0
        self._settled = self._leaving = self._closed = False

    def __repr__(self) -> str:
        return f"<aiocoll.Job at step {self.step}: rank {self._group.rank} of {self._group.size}>"

    @property
    def group(self) -> Group:
        """The current group. Another replaces it, between two steps, whenever ranks come or go or a step fails."""
        return self._group

    @property
    def step(self) -> int:
        """The number of the next step, which is how many have been committed. If it is set, rank 0's state counts."""
        return self._replica.version.step

    @step.setter
    def step(self, number: int) -> None:
        self._replica.set_step(integer(number, "job.step", 0, _LAST_STEP))
        self._settled = False

    def steps(self, count: int | None = None) -> AsyncIterator[Step]:
        """The steps from `job.step` up to `count`, or for ever. One that was not committed comes again.

        Cancelling breaks the group, which a later loop recovers.
        """
        return self._steps(_LAST_STEP if count is None else integer(count, "count", 0, _LAST_STEP))

    def leave(self) -> None:
        """End this rank's loop after the current step, and close its group. Safe in a signal handler or any thread."""
        self._leaving = True

    async def close(self) -> None:
        """Leave the job now. If this is cancelled, closing goes on in the background."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._resign()
        await self._first.__aexit__(kind, error, trace)

    def _resign(self) -> None:
        if not self._closed:
            self._closed = True
            resign(self._group)

    async def _steps(self, count: int) -> AsyncIterator[Step]:
        if self._closed and not self._leaving:
            raise RuntimeError("the job is closed")
        self._step = None
        while not self._closed and await self._prepare(count):
            step = self._step = Step(self.step, self._group, self._followers, self._on_step_end)
            yield step
            if self._step is step:
                raise RuntimeError(f"step {step.number} was never run: its work goes inside `async with step as group`")

    def _on_step_end(self, committed: bool, cause: str) -> None:
        self._step = None
        if committed:
            self._replica.advance()
            self._retries = 0
        else:  # a new group also keeps this attempt's messages from the next
            self._fault = f"It was not committed, and comes again: {cause or 'another rank voted no.'}"

    async def _get_state(self) -> None:
        while not self._replica.informed:
            if self._fault is not None:
                await self._recover()
            try:
                await self._replica.hand_over(self._group)
            except GroupError as error:
                self._fault = str(error)

    async def _prepare(self, count: int) -> bool:
        """Whether there is a step to take. If so, every rank of the group has the state, and has not left."""
        while self._fault is None or await self._recover():
            try:
                while not self._settled:  # a second round waits until the newcomers are ready
                    self._settled = await self._replica.hand_over(self._group)
                if self.step >= count:
                    return False
                if self._leaving and self._group.size > 1:
                    break
                if self._group.size < (self._min_size or 1):
                    self._fault = f"It had {self._group.size} ranks, and min_size is {self._min_size}."
                elif (larger := await self._admit()) is not self._group:
                    self._move_to(larger, "")
                elif self._leaving and self._group.size == 1:  # and nobody waits to take the state over
                    break
                else:
                    await self._attach_followers()
                    return True
            except GroupError as error:
                self._fault = "" if isinstance(error, PeerLostError) and error.ranks else str(error)
            except BaseException:
                self._fault = "It was interrupted."
                raise
        log.info("step %d: %s leaves the job", self.step, _name([self._group.members[self._group.rank]]))
        self._resign()
        await self._first.close(timeout=0)  # other tasks' receives would keep the rest waiting
        return False

    async def _admit(self) -> Group:
        """Every rank calls it before every step, which is also how the others find that one has left."""
        if look := self._leaving or time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY
        return await admit_if(self._group, look)

    async def _attach_followers(self) -> None:
        for follower in self._followers:
            if follower not in self._attached:
                await follower.attach(self._group)
                self._attached.append(follower)

    async def _recover(self) -> bool:
        """False if this rank is to leave instead."""
        if self._leaving:
            return False
        if (retries := self._retries + 1) > MOST_RETRIES:
            raise GroupError(f"step {self.step} has failed {retries} times in a row with the same ranks. {self._fault}")
        abort_family(self._group, "it is recovering the job")
        recovery = asyncio.ensure_future(self._group.recover(self._min_size))
        try:
            while not (await asyncio.wait([recovery], timeout=_LEAVING_PATIENCE))[0]:
                if self._leaving:
                    return False
            group = recovery.result()
        except PeerLostError as error:
            if self._group.rank in error.ranks:
                error.add_note("In an elastic job, enter aiocoll.elastic() again, or start the process again.")
            elif "min_size" in str(error):
                error.add_note("In an elastic job, give that min_size to aiocoll.elastic().")
            raise
        finally:
            recovery.cancel()
        self._retries = retries
        self._move_to(group, self._fault or "")
        return True

    def _move_to(self, group: Group, cause: str) -> None:
        before, after = set(self._group.members), set(group.members)
        self._group, self._fault, self._settled, self._attached = group, None, False, []
        if before != after:
            self._retries = 0
        changes = {"left": sorted(before - after), "came": sorted(after - before)}
        news = " and ".join(f"{_name(members)} {verb}" for verb, members in changes.items() if members)
        level = logging.INFO if group.rank else logging.WARNING  # so that it shows once, with logging unconfigured
        text = f"step {self.step}: {news or 'nobody left'}, so the group's size is {group.size}. {cause}"
        log.log(level, "%s", printable(text.rstrip()))


def _name(members: Sequence[Member]) -> str:
    names = [f"member {member.id} (host {member.host}, pid {member.pid})" for member in members[:8]]
    return ", ".join(names) + (f" and {len(members) - 8} more" if members[8:] else "")


async def follow(job: Job, follower: Follower) -> None:
    """Have `follower` attached to each of the job's groups: to this one at once, if a step is under way."""
    job._followers.append(follower)
    if job._step is not None:
        await job._attach_followers()


def unfollow(job: Job, follower: Follower) -> None:
    for followers in job._followers, job._attached:
        if follower in followers:
            followers.remove(follower)


def is_in_step(job: Job) -> bool:
    return job._step is not None and has_begun(job._step)
