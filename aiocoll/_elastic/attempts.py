"""Gives a job's steps out, one attempt at a time, and counts or undoes each."""

import sys
from typing import Any

from .._api.group import Group
from .._base import log
from .._diagnostics.diagnosis import raised
from ..errors import GroupError
from . import contents, fsdp
from .buffers import BufferSharer, persistent_buffers
from .coordinator import Coordinator
from .followers import Follower, LocalSteps
from .gradients import find_owners
from .roster import Roster
from .shares import Shares
from .state_copy import StateCopy
from .step import Step, is_absorbed
from .undo import Snapshot

# How long a rank waits to vote if others may be stuck until it has ended. Peers that come later find the group broken.
_HASTY_VOTE_TIMEOUT = 1.0


class Attempts:
    """The inside of a `Job`, which is also what a gradient averager follows."""

    def __init__(self, roster: Roster, copy: StateCopy, coordinator: Coordinator) -> None:
        self._roster, self.copy, self.coordinator = roster, copy, coordinator
        self.followers: list[Follower] = []
        self.step: Step | None = None  # from when it is given out until it has ended
        self.shares = Shares(0, 1)  # of that step
        self._entered = False  # whether its `async with` has begun
        self._is_harmless = True  # what it has raised
        self._snapshot: Snapshot | None = None  # and, if it has failed, until the program comes for the next
        self._group: Group | None = None  # of the latest step
        self._data_split = 0, 1  # among the ranks of its replica
        self._attached: list[Follower] = []  # to that group
        self.is_applying = False  # a step has been committed, and the program may not have applied it yet
        self.has_left = False  # before the job's end, once it is closed
        self._ledger = roster.internal.runtime.ledger
        self._ledger.note_step(copy.step)
        followers = self.followers
        copy.include_gradients_of(lambda: (each for follower in followers for each in follower.parameters))

    @property
    def group(self) -> Group:
        return self._roster.group

    @property
    def is_sharded(self) -> bool:
        return self._roster.place is not None

    def modules(self) -> list[Any]:
        return [each for _, each in find_owners(contents.walk(self.copy.state)) if contents.is_module(each)]

    async def attach_followers(self) -> bool:
        """Attach the followers, and return whether the group still works."""
        try:
            await self.attach_now()
            for follower in self.followers:
                await follower.before_step(self.copy.step)
        except GroupError as error:
            self._roster.fail(str(error))
        except BaseException as error:
            self._roster.fail("It was interrupted.")
            if isinstance(error, RuntimeError):
                self._roster.raise_if_orphaned()
            raise
        return await self._roster.all_go_on()

    async def attach_now(self) -> None:
        if self._group is not (group := self._roster.group):
            self._group, self._buffers, self._attached = group, BufferSharer(group), []
            self._data_split = fsdp.data_split(self.modules()) if self.is_sharded else (0, 1)
        for follower in self.followers:
            if follower not in self._attached:
                await follower.attach(group)
                self._attached.append(follower)

    async def follow(self, follower: Follower) -> None:
        """Have `follower` attached to each of the job's groups: to this one at once, if a step is under way."""
        self.followers.append(follower)
        if self.step is not None:
            await self.attach_now()

    def follow_from_next_step(self, follower: Follower) -> None:
        if self.step is not None:
            raise RuntimeError("a step is under way: call this before the loop")
        self.followers.append(follower)
        if isinstance(follower, LocalSteps):
            self.coordinator.take_local_steps(follower)

    def close(self, has_left: bool) -> None:
        self.has_left = has_left
        self.withdraw()
        for follower in self.followers:
            follower.close()

    def unfollow(self, follower: Follower) -> None:
        for followers in self.followers, self._attached:
            if follower in followers:
                followers.remove(follower)

    def tensors_kept_equal(self) -> list[Any]:
        """Return the parameters and buffers that the job itself keeps equal."""
        return [*self.copy.parameters().values(), *persistent_buffers(self.copy.state).values()]

    @property
    def is_in_step(self) -> bool:
        return self.step is not None and self._entered

    @property
    def vote_confirms_calls(self) -> bool:
        """Whether a vote is to come in the order of the program's group, and so fails if a call made now does."""
        return self.is_in_step and not self.is_sharded and not self.coordinator.steps_alone

    def on_step_begin(self) -> None:
        self._entered, self._is_harmless = True, True
        # A failure that ended the block on only some ranks of a replica would leave the rest in a call with those.
        self.group._internal.dispatcher.defer_failures(self.is_sharded)

    def on_block_end(self) -> None:
        self.group._internal.dispatcher.defer_failures(False)

    def absorbs(self, error: BaseException) -> bool:
        """Whether an error only means that the step has failed. That of a replica's own process group ends it."""
        if self.is_sharded and isinstance(error, sys.modules["torch.distributed"].DistBackendError):
            self._is_harmless = False
        else:
            self._is_harmless = is_absorbed(error) or any(each.is_own_failure(error) for each in self.followers)
        if not self._is_harmless and isinstance(error, Exception) and self.shares.rank in self.shares.idle_ranks:
            error.add_note(
                "This rank's share had no rows, since the batch was smaller than the job. To leave out an epoch's "
                "short last batch, pass drop_last=True."
            )
        return self._is_harmless

    def begin(self) -> Step:
        self._snapshot = self.copy.snapshot()
        return self._open_step()

    def _open_step(self) -> Step:
        group, (part, parts) = self.group, self._data_split
        self.shares, self._entered = Shares(group.rank * parts + part, group.size * parts), False
        self.step = Step(self.copy.step, group, self.shares, self)
        self._ledger.note_step(self.copy.step)
        return self.step

    async def sit_out(self) -> None:
        """Take part in a step in place of a program whose loop has no step left."""
        self.copy.doubt()
        async with self._open_step():
            pass

    def withdraw(self) -> None:
        """Drop the last step and its snapshot, since what the program does from now on is no part of it."""
        if self._snapshot is not None:
            self._snapshot.release()
        self.step = self._snapshot = None
        self.is_applying = False

    async def before_vote(self) -> None:
        own = self.copy.own_paths
        if buffers := {at: each for at, each in persistent_buffers(self.copy.state).items() if not at.startswith(own)}:
            await self._buffers.share(buffers)

    async def vote(self, error: BaseException | None) -> bool:
        world = self._roster.internal
        if error is not None:  # which ends the calls here, and frees the ranks that wait for this one
            world.abort_family(raised(error))
        if self.coordinator.steps_alone:
            return error is None
        is_hasty = error is not None and (
            not isinstance(error, Exception) or (self.is_sharded and not self._is_harmless)
        )
        try:
            return await (world.commit(False, _HASTY_VOTE_TIMEOUT) if is_hasty else world.commit(error is None))
        except GroupError:
            return False
        except RuntimeError:
            self._roster.raise_if_orphaned()
            raise

    def on_step_end(self, committed: bool, error: BaseException | None, skipped: bool) -> None:
        snapshot, self.step, self._snapshot = self._snapshot, None, None
        self._ledger.note_attempt(committed)
        if committed:
            self._roster.on_commit()
            self.is_applying = snapshot is not None
            self.copy.commit(snapshot, self.shares.tally, skipped)
            self._ledger.note_step(self.copy.step)
            for follower in self.followers:
                follower.after_commit()
            return
        # A new group also keeps this attempt's messages from the next.
        self._roster.fail(f"It was not committed: {self._explain(error)}")
        if snapshot is not None:
            self._snapshot = snapshot
            self.copy.roll_back(snapshot)
            if not self._is_harmless:  # a program that catches it may mean to change the state
                self.withdraw()

    def _explain(self, error: BaseException | None) -> str:
        if error is not None and not self._is_harmless:
            return raised(error)
        if error is not None and is_absorbed(error):
            return str(error)
        if error is not None:  # torch wraps the text of a failure, and adds a traceback
            return str(error).rpartition("callback: ")[2].partition("\n")[0]
        faults = self._roster.internal.local.faults
        return str(faults.error()) if faults.found() else "another rank has failed."

    def undo_since_failure(self) -> None:
        """Undo what the program has done since a step failed, as if that had been committed."""
        self.is_applying = False
        if self.step is None and (snapshot := self._snapshot) is not None:
            self.withdraw()
            if path := self.copy.roll_back(snapshot):
                log.warning("step %d was not committed, so the change to %s after it is undone", self.copy.step, path)
