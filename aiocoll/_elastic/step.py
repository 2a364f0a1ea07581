"""One attempt at a step: it counts on every survivor, or on none."""

import contextlib
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Protocol

from .._api.group import Group, abort_family, is_working
from .._api.scope import CallScope
from .._diagnostics.diagnosis import raised
from ..errors import GroupError

_PARTING_VOTE = 1.0  # how long an interrupted rank waits to vote. Peers that come later find the group broken.


class Follower(Protocol):
    """Has calls of its own in each step, on a group that it makes from the job's."""

    async def attach(self, group: Group) -> None:
        """Every rank calls it, before the first step in that group."""

    async def end_step(self, failed: bool) -> None:
        """See its calls to their end."""


class Step:
    """Use it with `async with`, which gives the group. Afterwards `committed` says whether to apply the step."""

    def __init__(
        self, number: int, group: Group, followers: Sequence[Follower], on_end: Callable[[bool, str], None]
    ) -> None:
        self.number: int = number
        self._committed = self._inside = False
        self._group, self._followers, self._on_end = group, followers, on_end
        self._scope: CallScope | None = None

    def __repr__(self) -> str:
        return f"<aiocoll.Step {self.number}{', committed' * self._committed}>"

    @property
    def committed(self) -> bool:
        """The same on every survivor."""
        if self._inside:
            raise RuntimeError("step.committed is known only once the step has ended: read it after `async with step`")
        return self._committed

    async def __aenter__(self) -> Group:
        if self._scope is not None:
            raise RuntimeError(f"step {self.number} has been entered before: job.steps() gives it again if need be")
        self._scope, self._inside = CallScope(), True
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
            self._committed = await self._vote(self._scope, error)
        finally:  # a rank that is interrupted here applies nothing, and so gets the state again if the others have
            self._inside = False
            self._on_end(self._committed, "" if error is None else _describe(error))
        if error is None or _is_absorbed(error):
            return True
        if error is own:
            return False
        raise error

    async def _finish_calls(self, scope: CallScope) -> None:
        for follower in self._followers:
            await follower.end_step(False)
        await scope.finish_needed()
        if not is_working(self._group):
            raise await self._group.wait_broken()

    async def _vote(self, scope: CallScope, error: BaseException | None) -> bool:
        """Receives stay posted until all have voted, since the others' sends may need them."""
        committed = False
        try:
            if error is not None:  # which ends the calls here, and frees the ranks that wait for this one
                abort_family(self._group, raised(error))
                for follower in self._followers:
                    await follower.end_step(True)
            with contextlib.suppress(GroupError):
                if error is None or isinstance(error, Exception):
                    committed = await self._group.agree(error is None)
                else:
                    await self._group.agree(False, timeout=_PARTING_VOTE)
        finally:
            await scope.cancel_rest(f"step {self.number}" if committed else None)
        return committed


def has_begun(step: Step) -> bool:
    return step._scope is not None


def _is_absorbed(error: BaseException) -> bool:
    """A `TaskGroup` raises its tasks' errors together."""
    return (
        error.split(GroupError)[1] is None if isinstance(error, BaseExceptionGroup) else isinstance(error, GroupError)
    )


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, GroupError) else raised(error)
