"""An elastic job as its program sees it: a loop of steps, each of which is a transaction."""

import asyncio
import os
import sys
import weakref
from collections.abc import AsyncIterator, MutableMapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

from .._api.group import Group
from .._api.init import Entrance
from .._base.opening import Opening
from .._base.values import MAX_RANKS, integer
from ..errors import LeftError
from . import contents
from .attempts import Attempts
from .buffers import persistent_buffers
from .checkpoints import Checkpoints
from .coordinator import Coordinator
from .meeting import Move
from .names import Names
from .replica import Replica
from .roster import Roster
from .shares import Shares
from .step import Follower, Step, has_begun, is_absorbed

_LAST_STEP = 2**63 - 1


def elastic(
    state: MutableMapping[Any, Any],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | timedelta | None = None,
    min_size: int | None = None,
    start_size: int | None = None,
    **options: Any,
) -> "Opening[Job]":
    """Start a job that survives failures, or enter a running one. Await the result, or use it with `async with`.

    `state` is a dict of all that the ranks hold in common: models, optimizers, generators, arrays and plain values. It
    is filled with rank 0's at first, and on a newcomer with the job's. With a `checkpoint` folder the job resumes from
    that, and saves there at its end and every so many steps or so much time, by default 10 minutes.

    Processes that have no rank start the job once `start_size` of them wait, and later ones join it. The job waits for
    newcomers while it has fewer than `min_size` ranks. `options` are those of `init`. Cancelling leaves nothing open.
    """
    contents.check(state)
    if checkpoint is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs checkpoint, the folder to save in")
    checkpoints = None if checkpoint is None else Checkpoints(checkpoint, checkpoint_every)
    least = None if min_size is None else integer(min_size, "min_size", 1, MAX_RANKS)
    founders = None if start_size is None else integer(start_size, "start_size", 1, MAX_RANKS)
    entrance, names = Entrance.of_elastic_job(options, founders), Names(sys._getframe(1), state)

    async def enter() -> Job:
        if checkpoints:
            await checkpoints.open()
        group, newcomer = await entrance.enter()
        try:
            job = Job(Roster(group, least), Replica(state, names, newcomer), checkpoints)
        except BaseException as error:
            await group.__aexit__(type(error), error, None)
            raise
        try:
            await job._coordinator.enter()
        except BaseException as error:
            await job.__aexit__(type(error), error, None)
            raise
        return job

    return Opening(enter)


class Job:
    """This rank's part in an elastic job. Get one from `elastic`."""

    def __init__(self, roster: Roster, replica: Replica, checkpoints: Checkpoints | None) -> None:
        self._roster, self._replica, self._checkpoints = roster, replica, checkpoints
        self._coordinator, self._attempts = Coordinator(roster, replica, checkpoints), Attempts(roster, replica)
        self._left = self._was_dropped = False  # the latter if a loop was left before a step was surely applied
        self._task: asyncio.Task[Any] | None = None  # that runs the loop

    def __repr__(self) -> str:
        return f"<aiocoll.Job at step {self.step}: rank {self.group.rank} of {self.group.size}>"

    @property
    def group(self) -> Group:
        """The current group. Another replaces it, between two steps, whenever ranks come or go or a step fails."""
        return self._roster.group

    @property
    def state(self) -> MutableMapping[Any, Any]:
        """The dict that `elastic` was given. The job reads it afresh at each use, so its values may be replaced."""
        return self._replica.state

    @property
    def left(self) -> bool:
        """Whether this rank has left the job before its end."""
        return self._left

    @property
    def step(self) -> int:
        """The number of the next step. If ranks set it, the highest counts, with that rank's state."""
        return self._replica.step

    @step.setter
    def step(self, number: int) -> None:
        self._coordinator.set_step(integer(number, "job.step", 0, _LAST_STEP))

    def steps(self, count: int | None = None) -> AsyncIterator[Step]:
        """The steps from `job.step` up to `count`, or for ever. One that was not committed comes again.

        Raises `LeftError` once this rank has left. Cancelling breaks the group, which a later loop recovers.
        """
        self._refuse_if_left()
        steps = self._steps(None if count is None else integer(count, "count", 0, _LAST_STEP))
        weakref.finalize(steps, self._on_loop_dropped).atexit = False
        return steps

    def _on_loop_dropped(self) -> None:
        """A generator is not told of a `break` or an exception in its loop, but it is let go of at that moment."""
        self._was_dropped = self._attempts.is_applying
        if self._was_dropped and self._checkpoints and self._task and self._task.cancelling():
            self._checkpoints.set_torn(True)

    async def save(self) -> None:
        """Write a checkpoint now, between two steps. Every rank calls it, and it ends once the file is on the disk.

        Raises `CheckpointError` if no rank could write it. Cancelling breaks the group, and spoils no checkpoint.
        """
        if not self._checkpoints:
            raise RuntimeError("the job has nowhere to save: give aiocoll.elastic() a checkpoint folder")
        if is_in_step(self):
            raise RuntimeError("job.save() was called inside a step: call it once the step is committed and applied")
        if self._left:  # and has saved, if it was the last
            return
        self._refuse_if_closed()
        if self._was_dropped and sys.exception() is not None:
            self._checkpoints.set_torn(True)
        self._attempts.undo_aftermath()
        # With a step in hand its group must not change, as it could in a meeting.
        if await self._coordinator.save(alone=self._attempts.step is not None) is Move.LEAVE:
            await self._depart()

    def leave(self) -> None:
        """End this rank's loop after the current step, and close its group. Safe in a signal handler or any thread."""
        self._roster.ask_to_leave()

    async def close(self) -> None:
        """End this rank's part in the job, as leaving `async with` does. If this is cancelled, closing goes on."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if absorbed := error is not None and self._left and is_absorbed(error, LeftError):
            error = None
        try:
            if error is None and not self._roster.closed and not is_in_step(self):
                self._attempts.withdraw()
                self._left = await self._coordinator.exit()
        except BaseException as raised_now:
            error = raised_now
            raise
        finally:
            self._attempts.withdraw()
            self._replica.close()
            self._roster.resign()
            await self._roster.first.__aexit__(None if error is None else type(error), error, trace)
        return absorbed

    def _refuse_if_left(self) -> None:
        if self._left:
            raise LeftError(f"this rank has left the job, at step {self.step}")

    def _refuse_if_closed(self) -> None:
        if self._roster.closed:
            raise RuntimeError("the job is closed")

    async def _depart(self) -> None:
        self._left = True
        await self._roster.depart(self.step)

    async def _steps(self, count: int | None) -> AsyncIterator[Step]:
        self._refuse_if_left()
        self._refuse_if_closed()
        attempts, coordinator = self._attempts, self._coordinator
        # To end a later loop before its first step would pass that loop off as done.
        is_untouched = coordinator.has_ended_loop
        attempts.withdraw()
        self._task, self._was_dropped = asyncio.current_task(), False
        if self._checkpoints:  # the program goes on from this state, and so answers for it
            self._checkpoints.set_torn(False)
        while not self._roster.closed and (move := await coordinator.next_step(count)) in (Move.STEP, Move.LEAVE):
            if move is Move.LEAVE:
                await self._depart()
                if is_untouched:
                    self._refuse_if_left()
            elif await attempts.attach_followers():
                if coordinator.sits_out:
                    await attempts.sit_out()
                    continue
                step, is_untouched = attempts.begin(), False
                yield step
                if attempts.step is step and not self._roster.closed:
                    raise RuntimeError(f"step {step.number} was never run: its work goes inside `async with step`")
                attempts.undo_aftermath()


async def follow(job: Job, follower: Follower) -> None:
    """Have `follower` attached to each of the job's groups: to this one at once, if a step is under way."""
    job._attempts.followers.append(follower)
    if job._attempts.step is not None:
        await job._attempts.attach_now()


def unfollow(job: Job, follower: Follower) -> None:
    job._attempts.drop(follower)


def is_in_step(job: Job) -> bool:
    return (step := job._attempts.step) is not None and has_begun(step)


def shares_of(job: Job) -> Shares:
    """Those of the step that is under way."""
    return job._attempts.shares


def tensors_in_state(job: Job) -> list[Any]:
    """The parameters and buffers that the job itself keeps equal."""
    return [*job._replica.parameters().values(), *persistent_buffers(job.state).values()]
