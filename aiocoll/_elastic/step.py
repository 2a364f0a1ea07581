"""One attempt at a step: it counts on every survivor, or on none."""

import contextlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Protocol, TypeVar

from .._api.group import Group
from .._api.scope import CALL_FAILURES, CallScope
from .._diagnostics.diagnosis import raised
from ..errors import GroupError
from .shares import Shares

_Items = TypeVar("_Items")
# How long an interrupted rank waits to vote. Peers that come later find the group broken.
_INTERRUPTED_VOTE_TIMEOUT = 1.0


class Follower(Protocol):
    """Makes calls of its own in each step, on a group that it derives from the job's, as a gradient averager does."""

    @property
    def parameters(self) -> Iterable[Any]:
        """The parameters whose gradients it changes."""

    async def attach(self, group: Group) -> None:
        """Move to this group, before its first step. Every rank calls it."""

    def on_empty_share(self) -> None:
        """Note that this rank's share is empty, so that the program may skip its calls."""

    async def before_vote(self) -> None:
        """Finish its calls. The step's block has raised nothing."""

    async def end_step(self, committed: bool) -> bool:
        """End what still runs. Returns whether it has made calls that the program had skipped."""


class Host(Protocol):
    """What a step needs of its job."""

    followers: list[Follower]

    def on_step_begin(self) -> None: ...
    async def before_vote(self) -> None: ...
    def on_step_end(self, committed: bool, error: BaseException | None, skipped: bool) -> None: ...


class Step:
    """One attempt at a step. Run its work in `async with step as group`, then apply it if it is `committed`.

    Attributes:
        number: Counts from 0. A step that is not committed comes again with the same number.
    """

    def __init__(self, number: int, group: Group, shares: Shares, host: Host) -> None:
        self.number: int = number
        self._committed = self._inside = self._skipped = False
        self._group, self._shares, self._host = group, shares, host
        self._scope: CallScope | None = None

    def __repr__(self) -> str:
        return f"<aiocoll.Step {self.number}{', committed' * self._committed}>"

    @property
    def committed(self) -> bool:
        """Whether every rank that began the step has voted for it. It is the same on all that go on."""
        if self._inside:
            raise RuntimeError("step.committed is known only once the step has ended: read it after `async with step`")
        return self._committed

    def share(self, items: _Items) -> _Items:
        """Return this rank's slice of a batch, which every rank must pass alike.

        The batch is a sequence or an array, a dict of those, or a `DataLoader`'s `[x, y]` if those differ in dtype or
        dimensions. The lower ranks get the items that are left over, and a share may be empty. If samples of the ranks'
        batches differ, the next comparison raises `DivergedError`.

        `average_gradients` weights the next `backward()` by the share, so that a mean over the share gives the gradient
        of the mean over the batch.
        """
        part: _Items = self._shares.take(items)
        for follower in () if self._shares.weight else self._host.followers:
            follower.on_empty_share()
        return part

    async def __aenter__(self) -> Group:
        if self._scope is not None:
            raise RuntimeError(f"step {self.number} has been entered before: job.steps() gives it again if need be")
        self._scope, self._inside = CallScope(), True
        self._host.on_step_begin()
        return self._group

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        assert self._scope is not None
        self._scope.close()
        own = error
        try:
            if error is None:
                try:
                    await self._finish_calls(self._scope)
                except BaseException as raised_now:
                    error = raised_now
            await self._vote(self._scope, error)
        finally:  # a rank that is interrupted here applies nothing, and so gets the state again if the others have
            self._inside = False
            self._host.on_step_end(self._committed, error, self._skipped)
        if error is None or is_absorbed(error):
            return True
        if error is own:
            return False
        raise error

    async def _finish_calls(self, scope: CallScope) -> None:
        for follower in self._host.followers:
            await follower.before_vote()
        await self._host.before_vote()
        await scope.finish_needed()
        if not self._group._internal.local.core.working():
            raise await self._group.wait_broken()

    async def _vote(self, scope: CallScope, error: BaseException | None) -> None:
        """Vote, and only then cancel the step's other calls, since others' sends may need its receives."""
        committed = False
        try:
            if error is not None:  # which ends the calls here, and frees the ranks that wait for this one
                self._group._internal.abort_family(raised(error))
            with contextlib.suppress(GroupError):
                if error is None or isinstance(error, Exception):
                    committed = await self._group._internal.commit(error is None)
                else:
                    await self._group._internal.commit(False, _INTERRUPTED_VOTE_TIMEOUT)
        finally:
            try:
                for follower in self._host.followers:
                    self._skipped |= await follower.end_step(committed)
            finally:
                await scope.cancel_rest(f"step {self.number}" if committed else None)
        self._committed = committed


def is_absorbed(error: BaseException, kind: type[Exception] | tuple[type[Exception], ...] = CALL_FAILURES) -> bool:
    """Whether an error is of that kind, or is a `TaskGroup`'s that holds only such."""
    return error.split(kind)[1] is None if isinstance(error, BaseExceptionGroup) else isinstance(error, kind)
