"""A group of ranks, as one of them sees it."""

import weakref
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from .._base.values import DEFAULT, Duration, seconds
from .._diagnostics.diagnosis import raised
from .._model.arrays import empty_shared
from .._model.member import Member
from .._runtime.local_group import CLOSE_TIMEOUT
from .._store.store import Store
from ..errors import GroupError
from .blocking import Blocking
from .dynamo import hide_group_calls
from .internal import InternalGroup
from .starter import Timeout
from .work import FutureCalls

_Scalar = TypeVar("_Scalar", bound=np.generic)
_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_by_internal_id: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()


class Group(FutureCalls):
    """The ranks that call collectives together, as one of them sees it.

    Get one from `init`, `join` or another group, and close it, best by `async with`. One that is dropped unclosed
    gives a `ResourceWarning`, and closes.

    Attributes:
        rank: This process's number in the group, from 0.
        size: The number of ranks.
        local_rank: This process's number on its host, by which to pick a GPU. It is the same in all of the job's
            groups, and through recoveries. It is the launcher's number if that is free, and else the lowest that is, so
            a replacement gets that of the rank that it replaces. A pool's groups are each numbered afresh.
        members: A `Member` for each rank.
        store: A client of the job's `Store`.
        blocking: The calls that move data, as methods that wait and return the result, from any thread.
    """

    def __init__(self, internal: InternalGroup) -> None:
        super().__init__(internal.dispatcher)
        hide_group_calls()
        self._internal, self._runtime, self._local = internal, internal.runtime, internal.local
        self.members: tuple[Member, ...] = self._local.members
        self.local_rank: int = self._local.view.peers[self.rank].local_rank
        self.store: Store = self._runtime.job_store.store
        self.blocking = Blocking(self._dispatcher)

    def __repr__(self) -> str:
        return f"<aiocoll.Group {self._local.view.name!r}: rank {self.rank} of {self.size}>"

    @overload
    def empty(self, shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]) -> NDArray[_Scalar]: ...
    @overload
    def empty(self, shape: _Shape, dtype: object) -> Any: ...
    def empty(self, shape: _Shape, dtype: object) -> Any:
        """Make an uninitialised array that the other ranks on this host can read and write where it lies.

        Collectives on it, or on a contiguous view of it, skip the copies between those ranks. A torch dtype gives a CPU
        tensor. This is no collective, and is safe in any thread: other ranks may pass ordinary arrays. The array serves
        any group, outlives this one, and is freed like any other. It takes its memory at once, and cannot be resized.

        The array is an ordinary one if it is under 32 KiB, if the process already has 16,384 shared ones, or if the
        system refuses the memory.
        """
        return empty_shared(shape, dtype)

    async def split(self, color: int | str | None, key: int | None = None) -> "Group | None":
        """Make a group of the ranks that give the same `color`, ordered by `key` and then by rank.

        Every rank calls it. One whose `color` is None joins no group, and gets None. Cancelling breaks this group.
        """
        part = await self._internal.split(color, key)
        return None if part is None else public_group(part)

    async def dup(self) -> "Group":
        """Make a group of the same ranks with its own order of calls, for a task that calls independently of others.

        Every rank calls it. Cancelling breaks this group.
        """
        return public_group(await self._internal.dup())

    async def new_group(self, ranks: Iterable[int]) -> "Group":
        """Make a group of `ranks`, in that order. Only they call it. Cancelling breaks this group."""
        return public_group(await self._internal.new_group(ranks))

    async def agree(self, ok: object, *, timeout: Timeout = DEFAULT) -> bool:
        """Return whether every living rank passed true. All survivors get the same answer, on a broken group too.

        It takes its place in the group's order. A rank that made another call there gets `MismatchError`, and may then
        vote. A timeout or cancelling breaks the group, and counts as a no unless every rank had already come.
        """
        return await self._internal.agree(ok, timeout)

    async def recover(
        self, min_size: int | None = None, timeout: Timeout = DEFAULT, *, quorum: int | None = None
    ) -> "Group":
        """Replace this group with one of the living ranks in their old order, then any newcomers, and return that.

        Every living rank calls it. Cancelling ends only the wait: calling it again gives the group that has replaced
        this one.

        Args:
            min_size: Wait for newcomers until there are so many ranks.
            timeout: Leave out the ranks that have not called it by then. By default it is the `timeout` of `init`.
            quorum: How many voting ranks are enough. By default it is that of `init`, or else more than half of those
                that may still be running.

        Raises:
            PeerLostError: There is no quorum, or this rank was left out.
            InitTimeoutError: Too few ranks came in time. It may be called again.
        """
        return public_group(await self._internal.recover(min_size, quorum, timeout))

    async def admit(self) -> "Group":
        """Take in the newcomers that wait in `join`, and return the larger group that replaces this one.

        If none wait, it returns this group, as it always does on one from `split`, `dup` or `new_group`. Every rank
        calls it. Cancelling breaks this group.
        """
        return public_group(await self._internal.admit())

    async def wait_broken(self) -> GroupError:
        """Wait until the group is broken, and return its error, after `close` too.

        It raises `RuntimeError` if the group closes without having broken. Cancelling is harmless.
        """
        if not self._local.faults.found():
            await self._internal.on_control_loop(self._local.control.wait_broken())
        return self._local.faults.error(at_fault=True)

    def abort(self, reason: str = "abort() was called") -> None:
        """Break the group on every rank, with `AbortedError`. This does nothing if it is already broken."""
        self._local.faults.abort(str(reason))

    def stats(self) -> dict[str, float]:
        """Return this rank's counters for the group. They start from zero in a recovered group, unlike a `Job`'s.

        - `calls_started`, `calls_completed`, `calls_failed`: calls, sends and receives included.
        - `calls_pending`: calls in flight now. It is the only value that can fall.
        - `call_seconds`: the time from call to end, summed over the ended calls.
        - `wait_seconds`: the time for which any collective has been in flight, up to now.
        - `receive_seconds`: the part of `call_seconds` that went to receives and probes.
        - `bytes_sent_tcp`, `bytes_received_tcp`, `bytes_sent_shm`, `bytes_received_shm`: traffic over TCP, and through
          shared memory.
        - `bytes_offloaded`: the size of the arrays of the calls that a backend has carried, as on a GPU.
        """
        return self._core.counters()

    async def close(self, *, timeout: Duration = CLOSE_TIMEOUT) -> None:
        """Leave the group, and close every group made from it, by `recover` and `admit` too.

        It waits up to `timeout` for this rank's calls to end, and for the peers to hear its goodbye. It does not raise
        because the group is broken. If it is cancelled, closing goes on in the background.
        """
        await self._runtime.close_from_outside(self._local, seconds(timeout, "timeout"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._internal.abort_family(raised(error))
        await self.close()


def public_group(internal: InternalGroup) -> Group:
    """Return the `Group` of `internal`, which is the same for as long as anyone holds it."""
    return _by_internal_id.get(id(internal)) or _by_internal_id.setdefault(id(internal), Group(internal))
