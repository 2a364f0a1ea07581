"""Gives a job's steps out, one attempt at a time, and counts or undoes each."""

from typing import Any

from .._base import log
from .._diagnostics.diagnosis import raised
from ..errors import GroupError
from .buffers import BufferSharer, persistent_buffers
from .replica import Replica
from .roster import Roster
from .shares import Shares
from .step import Follower, Step, is_absorbed
from .undo import Snapshot


class Attempts:
    """The inside of a `Job`, which is also what a gradient averager follows."""

    def __init__(self, roster: Roster, replica: Replica) -> None:
        self._roster, self._replica = roster, replica
        self.followers: list[Follower] = []
        self.step: Step | None = None  # from when it is given out until it has ended
        self.shares = Shares(0, 1)  # of that step
        self._entered = False  # whether its `async with` has begun
        self._snapshot: Snapshot | None = None  # and, if it has failed, until the program comes for the next
        self._group, self._buffers = roster.group, BufferSharer(roster.group)
        self._attached: list[Follower] = []  # to that group
        self.is_applying = False  # a step has been committed, and the program may not have applied it yet
        followers = self.followers
        replica.include_gradients_of(lambda: (each for follower in followers for each in follower.parameters))

    async def attach_followers(self) -> bool:
        """Attach the followers, and return whether the group still works."""
        try:
            await self.attach_now()
        except GroupError as error:
            self._roster.fail(str(error))
        except BaseException:
            self._roster.fail("It was interrupted.")
            raise
        return self._roster.fault is None

    async def attach_now(self) -> None:
        if self._group is not (group := self._roster.group):
            self._group, self._buffers, self._attached = group, BufferSharer(group), []
        for follower in self.followers:
            if follower not in self._attached:
                await follower.attach(group)
                self._attached.append(follower)

    async def follow(self, follower: Follower) -> None:
        """Have `follower` attached to each of the job's groups: to this one at once, if a step is under way."""
        self.followers.append(follower)
        if self.step is not None:
            await self.attach_now()

    def unfollow(self, follower: Follower) -> None:
        for followers in self.followers, self._attached:
            if follower in followers:
                followers.remove(follower)

    def tensors_kept_equal(self) -> list[Any]:
        """Return the parameters and buffers that the job itself keeps equal."""
        return [*self._replica.parameters().values(), *persistent_buffers(self._replica.state).values()]

    @property
    def is_in_step(self) -> bool:
        return self.step is not None and self._entered

    def on_step_begin(self) -> None:
        self._entered = True

    def begin(self) -> Step:
        self._snapshot = self._replica.snapshot()
        return self._open_step()

    def _open_step(self) -> Step:
        self.shares, self._entered = Shares(self._group.rank, self._group.size), False
        self.step = Step(self._replica.step, self._group, self.shares, self)
        return self.step

    async def sit_out(self) -> None:
        """Take part in a step in place of a program whose loop has no step left."""
        self._replica.doubt()
        async with self._open_step():
            pass

    def withdraw(self) -> None:
        """Drop the last step and its snapshot, since what the program does from now on is no part of it."""
        if self._snapshot is not None:
            self._snapshot.release()
        self.step = self._snapshot = None
        self.is_applying = False

    async def before_vote(self) -> None:
        if buffers := persistent_buffers(self._replica.state):
            await self._buffers.share(buffers)

    def on_step_end(self, committed: bool, error: BaseException | None, skipped: bool) -> None:
        snapshot, self.step, self._snapshot = self._snapshot, None, None
        if committed:
            self._roster.on_commit()
            self.is_applying = snapshot is not None
            self._replica.commit(snapshot, self.shares.tally, skipped)
            return
        cause = "another rank has failed." if error is None else str(error) if is_absorbed(error) else raised(error)
        # A new group also keeps this attempt's messages from the next.
        self._roster.fail(f"It was not committed, and comes again: {cause}")
        if snapshot is not None:
            self._snapshot = snapshot
            self._replica.roll_back(snapshot)
            if error is not None and not is_absorbed(error):  # a program that catches it may mean to change the state
                self.withdraw()

    def undo_since_failure(self) -> None:
        """Undo what the program has done since a step failed, as if that had been committed."""
        self.is_applying = False
        if self.step is None and (snapshot := self._snapshot) is not None:
            self.withdraw()
            if path := self._replica.roll_back(snapshot):
                log.warning(
                    "step %d was not committed, so the change to %s after it is undone", self._replica.step, path
                )
