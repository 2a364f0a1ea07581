"""What takes part in a job's steps beside the program, as a gradient averager does."""

import abc
from collections.abc import Iterable
from typing import Any

from .._api.group import Group


class Follower:
    """Makes calls of its own in each step. A job calls these methods in their order here, and each does nothing."""

    @property
    def parameters(self) -> Iterable[Any]:
        """The parameters whose gradients it changes."""
        return ()

    async def attach(self, group: Group) -> None:
        """Move to this group, before its first step. Every rank calls it."""

    async def before_step(self, number: int) -> None:
        """Prepare an attempt, before the program gets it."""

    def on_share(self) -> None:
        """Note that the step, which has been entered, has a new share. It may be called from any thread."""

    def is_own_failure(self, error: BaseException) -> bool:
        """Whether an error that the step's block has raised only stands for a failure of its calls."""
        return False

    async def before_vote(self) -> None:
        """Finish its calls. The step's block has raised nothing."""

    async def end_step(self, committed: bool) -> bool:
        """End what still runs. Returns whether it has made calls that the program had skipped."""
        return False

    def after_commit(self) -> None:
        """Change the state, in the same moment as the job's step goes up."""

    def close(self) -> None:
        """Let go of what it holds, since the job has ended."""


class LocalSteps(Follower, abc.ABC):
    """Lets the ranks step alone, with no meeting and no vote, and syncs them now and then in the background.

    That is safe since all that they share changes alike with each step: one that falls behind takes another's state.
    """

    calls_meeting = False  # every rank has learnt from a sync that one of them has asked for a meeting

    @abc.abstractmethod
    def syncs_at(self, step: int) -> bool:
        """Whether a sync begins before that step."""

    @abc.abstractmethod
    def ask_for_meeting(self) -> None:
        """Have the next sync call one."""

    @abc.abstractmethod
    async def pause(self) -> None:
        """Stop syncing until the next step. Ranks that begin another sync then fail, and so come to the meeting."""

    @abc.abstractmethod
    def is_unmerged(self, step: int) -> bool:
        """Whether the ranks' models may differ."""

    @abc.abstractmethod
    async def merge(self, group: Group, step: int) -> bool:
        """Make the models equal, on all ranks together. Returns whether all have."""
