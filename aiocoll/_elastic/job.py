"""An elastic job as its program sees it: a loop of steps, each of which is a transaction."""

import asyncio
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from types import TracebackType
from typing import Any, Self

from .._api.group import Group
from .._base.values import integer
from ..errors import LeftError
from .attempts import Attempts
from .checkpoints import Checkpoints
from .coordinator import Coordinator
from .meeting import Move
from .roster import Roster
from .state_copy import StateCopy
from .step import Step, is_absorbed

_LAST_STEP = 2**63 - 1


class Job:
    """This rank's part in an elastic job. Get one from `elastic`."""

    def __init__(
        self, roster: Roster, copy: StateCopy, checkpoints: Checkpoints | None, on_finish: Callable[[], Awaitable[None]]
    ) -> None:
        self._roster, self._copy, self._checkpoints, self._on_finish = roster, copy, checkpoints, on_finish
        self._coordinator = Coordinator(roster, copy, checkpoints)
        self._internal = Attempts(roster, copy, self._coordinator)
        self._left = self._was_dropped = False  # the latter if a loop was left before a step was surely applied
        self._task: asyncio.Task[Any] | None = None  # that runs the loop

    def __repr__(self) -> str:
        return f"<aiocoll.Job at step {self.step}: rank {self.group.rank} of {self.group.size}>"

    @property
    def group(self) -> Group:
        """The current group. Another replaces it, between two steps, whenever ranks come or go or a step fails.

        With `replica=` it joins the ranks that hold the same shard, so its `rank` numbers the replicas.
        """
        return self._roster.group

    @property
    def state(self) -> MutableMapping[Any, Any]:
        """The dict that `elastic` was given. The job reads it afresh at each use, so its values may be replaced."""
        return self._copy.state

    @property
    def left(self) -> bool:
        """Whether this rank has left the job before its end. `steps` then raises `LeftError`."""
        return self._left

    @property
    def step(self) -> int:
        """The number of the next step, which is how many have been committed.

        It may be set, as to resume from a file of your own. The highest number that a rank sets counts, with that
        rank's state. A newcomer's does not count.
        """
        return self._copy.step

    @step.setter
    def step(self, number: int) -> None:
        self._coordinator.set_step(integer(number, "job.step", 0, _LAST_STEP))

    def stats(self) -> dict[str, float]:
        """Return this rank's counters since it entered the job, from any thread, and after its end too.

        Those of `Group.stats` are summed over all the groups that the job has had, and all that were made from them,
        as for gradients. It also has:

        - `step`: as `job.step`.
        - `steps`, `retries`: the attempts at a step that were committed, and those that were not.
        - `members`, `members_came`, `members_left`: the job's ranks now, and how many have come and gone.
        """
        return self._roster.internal.runtime.ledger.stats() | {"step": self.step}

    def steps(self, count: int | None = None) -> AsyncIterator[Step]:
        """Yield each `Step` from `job.step` to `count - 1`, or for ever. One that was not committed comes again.

        To end sooner, have all ranks `break` after the same committed step. Cancelling breaks the group, which a later
        loop recovers.

        Raises:
            GroupError: A step has failed 21 times in a row with the same ranks.
            PeerLostError: Too few ranks remain, or this one was left out.
            DivergedError: The ranks' states differ.
            LeftError: This rank has left the job.
        """
        self._refuse_if_left()
        steps = self._steps(None if count is None else integer(count, "count", 0, _LAST_STEP))
        weakref.finalize(steps, self._on_loop_dropped).atexit = False
        return steps

    def _on_loop_dropped(self) -> None:
        """Note that a loop was left. A generator is not told of a `break` or an exception, but is dropped just then."""
        self._was_dropped = self._internal.is_applying
        if self._was_dropped and self._checkpoints and self._task and self._task.cancelling():
            self._checkpoints.set_torn(True)

    async def save(self) -> None:
        """Write a checkpoint now, and return once the file is on the disk.

        Every rank calls it from the loop's task, between two steps, once it has applied the last. It raises
        `CheckpointError` if no rank could write it. Cancelling breaks the group, and spoils no checkpoint.
        """
        if not self._checkpoints:
            raise RuntimeError("the job has nowhere to save: give aiocoll.elastic() a checkpoint folder")
        if self._internal.is_in_step:
            raise RuntimeError("job.save() was called inside a step: call it once the step is committed and applied")
        if self._left:  # and has saved, if it was the last
            return
        self._refuse_if_closed()
        if self._was_dropped and sys.exception() is not None:
            self._checkpoints.set_torn(True)
        self._internal.undo_since_failure()
        # With a step in hand its group must not change, as it could in a meeting.
        if await self._coordinator.save(alone=self._internal.step is not None) is Move.LEAVE:
            await self._depart()

    def leave(self) -> None:
        """End this rank's loop after the current step, and close its group. Safe in a signal handler or any thread."""
        self._roster.ask_to_leave()

    async def close(self) -> None:
        """End this rank's part in the job, as leaving `async with` does.

        It waits for the other ranks if there is anything to compare or to save. If it is cancelled, closing goes on.
        """
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if absorbed := error is not None and self._left and is_absorbed(error, LeftError):
            error = None
        try:
            if error is None and not self._roster.closed and not self._internal.is_in_step:
                self._internal.withdraw()
                self._left = await self._coordinator.exit()
                if not self._left:
                    await self._on_finish()
        except BaseException as raised_now:
            error = raised_now
            raise
        finally:
            self._internal.close(self._left)
            self._coordinator.close()
            self._copy.close()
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
        self._coordinator.close()
        await self._roster.depart(self.step)

    async def _steps(self, count: int | None) -> AsyncIterator[Step]:
        self._refuse_if_left()
        self._refuse_if_closed()
        attempts, coordinator = self._internal, self._coordinator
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
                    raise RuntimeError(
                        f"step {step.number} was never run: its work goes inside `async with step`, or `with step`"
                    )
                attempts.undo_since_failure()
