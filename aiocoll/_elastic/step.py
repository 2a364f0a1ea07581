"""One attempt at a step: it counts on every survivor, or on none."""

from types import TracebackType
from typing import Protocol, TypeVar

from .._api.group import Group
from .._api.scope import CALL_FAILURES, CallScope
from .followers import Follower
from .shares import Shares

_Items = TypeVar("_Items")


class Host(Protocol):
    """What a step needs of its job."""

    followers: list[Follower]

    def on_step_begin(self) -> None: ...
    def on_block_end(self) -> None: ...
    def absorbs(self, error: BaseException) -> bool: ...
    async def before_vote(self) -> None: ...
    async def vote(self, error: BaseException | None) -> bool: ...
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
            raise RuntimeError("step.committed is known only once the step has ended: read it after its block")
        return self._committed

    @property
    def epoch(self) -> int:
        """The epoch of a step from `aiocoll.torch.batches`, counted from 0."""
        return self._position()[0]

    @property
    def ends_epoch(self) -> bool:
        """Whether such a step is its epoch's last."""
        return self._position()[1]

    def _position(self) -> tuple[int, bool]:
        if self._shares.position is None:
            raise AttributeError("only the steps of aiocoll.torch.batches() have an epoch")
        return self._shares.position

    def share(self, items: _Items) -> _Items:
        """Return this rank's slice of a batch, which every rank must pass alike.

        The batch is a sequence or an array, a dict of those, or a `DataLoader`'s `[x, y]` if those differ in dtype or
        dimensions. The lower ranks get the items that are left over, and a share may be empty. If samples of the ranks'
        batches differ, the next comparison raises `DivergedError`.

        `average_gradients`, and DDP on `process_group`, weight the next `backward()` by the share, so that a mean over
        the share gives the gradient of the mean over the batch.
        """
        part: _Items = self._shares.take(items)
        self._announce_share()
        return part

    def _announce_share(self) -> None:
        for follower in self._host.followers if self._inside and self._shares.tally.batches else ():
            follower.on_share()

    async def __aenter__(self) -> Group:
        if self._scope is not None:
            raise RuntimeError(f"step {self.number} has been entered before: job.steps() gives it again if need be")
        self._scope, self._inside = CallScope(), True
        self._host.on_step_begin()
        self._announce_share()
        return self._group

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        assert self._scope is not None
        self._scope.close()
        self._host.on_block_end()
        own = error
        try:
            if error is None:
                try:
                    await self._finish_calls(self._scope)
                except BaseException as raised_now:
                    error = raised_now
            is_harmless = error is None or self._host.absorbs(error)
            await self._vote(self._scope, error)
        finally:  # a rank that is interrupted here applies nothing, and so gets the state again if the others have
            self._inside = False
            self._host.on_step_end(self._committed, error, self._skipped)
        if error is None or is_harmless:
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
            committed = await self._host.vote(error)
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
