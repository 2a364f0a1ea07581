"""A group of ranks, as one of them sees it."""

import asyncio
import contextlib
import time
import warnings
import weakref
from collections.abc import Coroutine, Iterable, Sequence
from threading import get_ident
from types import TracebackType
from typing import Any, Self, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from .._base.threads import LoopStoppedError, in_daemon_thread
from .._base.values import DEFAULT, MAX_RANKS, Duration, finite, integer, seconds
from .._diagnostics.diagnosis import Member, raised
from .._engine import IN_PLACE, StartFlag
from .._model import collectives
from .._model.arrays import empty_shared
from .._model.spec import Spec
from .._runtime import new_groups
from .._runtime.changes import Changes
from .._runtime.companions import Companion
from .._runtime.local_group import CLOSE_TIMEOUT, LocalGroup
from .._runtime.options import read_quorum
from .._runtime.runtime import Runtime
from .._store.store import Store
from ..errors import GroupError, InitTimeoutError, OpTimeoutError
from .blocking import Blocking
from .dispatcher import Dispatcher
from .dynamo import hide_group_calls
from .handles import HandleCalls
from .signatures import AwaitableCalls
from .starter import Timeout
from .work import LoopWaiter, Work, is_cancelling, resumer, waiter_of_running_loop

T = TypeVar("T")
_Scalar = TypeVar("_Scalar", bound=np.generic)
_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_AGREE, _ADMIT = Spec(collectives.AGREE), Spec(collectives.ADMIT)
# An elastic job's. They differ from those, so that no call of the user's can pass for one.
_COMMIT, _BETWEEN_STEPS = Spec(collectives.AGREE, op="commit"), Spec(collectives.ADMIT, op="job.steps")


class Group(AwaitableCalls):
    """The ranks that call collectives together, as one of them sees it.

    Get one from `init`, `join` or another group, and close it, best by `async with`. One that is dropped unclosed
    gives a `ResourceWarning`, and closes.

    Attributes:
        rank: This process's number in the group, from 0.
        size: The number of ranks.
        local_rank: This process's number among the group's ranks on this host.
        members: A `Member` for each rank.
        store: A client of the job's `Store`.
        blocking: The calls that move data, as methods that wait and return the result, from any thread.
    """

    def __init__(self, runtime: Runtime, local: LocalGroup) -> None:
        super().__init__(Dispatcher(runtime, local))
        self._shortcuts.give_futures(Work)
        hide_group_calls()
        self._runtime, self._local, self._changes = runtime, local, Changes(runtime, local)
        self._admissions = 0
        self._companions: weakref.WeakSet[Companion] = weakref.WeakSet()
        self._loop_waiter = waiter_of_running_loop(runtime)
        places = [(peer.machine, peer.host) for peer in local.view.peers]
        self.members: tuple[Member, ...] = local.members
        self.local_rank: int = places[: self.rank].count(places[self.rank])
        self.store: Store = runtime.job_store.store
        self.blocking = Blocking(self._dispatcher)
        # A recovered group stays open until the one it came from closes. The dispatcher outlives work in flight.
        if not local.lineage.is_successor:
            weakref.finalize(self._dispatcher, _dropped, runtime, local).atexit = False

    def __repr__(self) -> str:
        return f"<aiocoll.Group {self._local.view.name!r}: rank {self.rank} of {self.size}>"

    def _waiter(self) -> LoopWaiter:
        waiter = self._loop_waiter
        # Cheaper than get_running_loop(), which makes a system call on Python 3.11.
        if waiter.thread != get_ident() or not waiter.loop.is_running():
            waiter = self._loop_waiter = waiter_of_running_loop(self._runtime)
        return waiter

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
        if color is not None and not isinstance(color, str):
            color = int(color) if isinstance(color, bool) else integer(color, "color", -(2**63), 2**63 - 1)
        key = self.rank if key is None else integer(key, "key", -(2**63), 2**63 - 1)
        label = self._local.control.next_label("split")
        choices = await self._collect(collectives.SPLIT, [color, key], None, DEFAULT)
        if color is None:
            return None
        ranks = sorted((rank for rank in range(self.size) if choices[rank][0] == color), key=lambda r: choices[r][1])
        return await self._make(new_groups.derive(self._runtime, self._local, ranks, f"{label}[{color!r}]"))

    async def dup(self) -> "Group":
        """Make a group of the same ranks with its own order of calls, for a task that calls independently of others.

        Every rank calls it. Cancelling breaks this group.
        """
        label = self._local.control.next_label("dup")
        await self._collect(collectives.DUP, None, None, DEFAULT)
        return await self._make(new_groups.derive(self._runtime, self._local, list(range(self.size)), label))

    async def new_group(self, ranks: Iterable[int]) -> "Group":
        """Make a group of `ranks`, in that order. Only they call it. Cancelling breaks this group."""
        chosen = [self._rank(rank, "each of ranks") for rank in ranks]
        if len(set(chosen)) != len(chosen):
            raise ValueError(f"ranks names a rank twice: {chosen}")
        if self.rank not in chosen:
            raise ValueError(f"rank {self.rank} is not in {chosen}: only the members call new_group")
        return await self._make(new_groups.assemble(self._runtime, self._local, chosen, self._runtime.options.timeout))

    async def agree(self, ok: object, *, timeout: Timeout = DEFAULT) -> bool:
        """Return whether every living rank passed true. All survivors get the same answer, on a broken group too.

        It takes its place in the group's order. A rank that made another call there gets `MismatchError`, and may then
        vote. A timeout or cancelling breaks the group, and counts as a no unless every rank had already come.
        """
        return await self._agree(ok, None, timeout)

    async def _agree(self, ok: object, commit_quorum: int | None, timeout: Timeout) -> bool:
        limit = self._limit(timeout)
        ok, driver, started = bool(ok), self._local.driver, time.monotonic()
        if self._local.successor:  # perhaps unknown to a caller who gave up waiting for it, and must now recover()
            return False
        if self._local.closing:
            raise RuntimeError("the group is closed")
        for companion in () if ok else self._companions:
            companion.before_no()
        if (vote := driver.vote(ok, commit_quorum)) is None:
            return False
        meeting = self._meet(_AGREE if commit_quorum is None else _COMMIT, vote.tally, 0, timeout)
        vote.withdraw_if(lambda: is_cancelling(meeting))
        try:
            try:
                await meeting
                return driver.finish(vote)
            except GroupError as error:
                if isinstance(error, OpTimeoutError) and driver.withdraw(vote):
                    raise
            return await self._on_control_loop(self._changes.answer(vote, started, limit))
        except asyncio.CancelledError:
            if vote.answer is None:
                self.abort("agree() was cancelled")
                driver.withdraw(vote)
            raise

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
        return await self._recover(min_size, quorum, timeout, True)

    async def _recover(self, min_size: int | None, quorum: int | None, timeout: Timeout, invite: bool) -> "Group":
        least = 1 if min_size is None else integer(min_size, "min_size", 1, MAX_RANKS)
        votes = read_quorum(quorum) or self._runtime.options.quorum
        limit = self._runtime.options.timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        for companion in self._companions:
            companion.faults.abort("it called recover()")
        local = self._local.successor or await self._on_control_loop(self._changes.recover(least, votes, limit, invite))
        group = await _open_successor(self._runtime, local)
        if self._changes.has_dead_ranks(local):  # the inherited view includes dead ranks, so recover again
            return await group._recover(min_size, quorum, timeout, invite)
        return group

    async def admit(self) -> "Group":
        """Take in the newcomers that wait in `join`, and return the larger group that replaces this one.

        If none wait, it returns this group, as it always does on one from `split`, `dup` or `new_group`. Every rank
        calls it. Cancelling breaks this group.
        """
        nobody_waits, asks = bytearray([True]), self.rank == 0 and self._local.is_world
        meeting = self._meet(_ADMIT, nobody_waits, StartFlag.HELD * asks, DEFAULT)
        number = self._admissions = self._admissions + 1
        if asks:
            self._runtime.thread.submit(self._changes.look_for_newcomers(nobody_waits, resumer(meeting)))
        try:
            await meeting
            larger = None if nobody_waits[0] else await self._on_control_loop(self._changes.admission(number))
        except asyncio.CancelledError:
            self.abort("admit() was cancelled")
            raise
        return await _open_successor(self._runtime, larger) if larger else self

    async def wait_broken(self) -> GroupError:
        """Wait until the group is broken, and return its error, after `close` too.

        It raises `RuntimeError` if the group closes without having broken. Cancelling is harmless.
        """
        if not self._local.faults.found():
            await self._on_control_loop(self._local.control.wait_broken())
        return self._local.faults.error(at_fault=True)

    def abort(self, reason: str = "abort() was called") -> None:
        """Break the group on every rank, with `AbortedError`. This does nothing if it is already broken."""
        self._local.faults.abort(str(reason))

    def stats(self) -> dict[str, float]:
        """Return this rank's counters for the group. They start from zero in a recovered group.

        - `calls_started`, `calls_completed`, `calls_failed`: calls, sends and receives included.
        - `calls_pending`: calls in flight now. It is the only value that can fall.
        - `call_seconds`: the time from call to end, summed over the ended calls.
        - `bytes_sent_tcp`, `bytes_received_tcp`, `bytes_sent_shm`, `bytes_received_shm`: traffic over TCP, and through
          shared memory.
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
            abort_family(self, raised(error))
        await self.close()

    def _meet(self, spec: Spec, votes: bytearray, flags: int, timeout: Timeout) -> Work[Any]:
        """Start the engine's part of `agree` or `admit`."""
        work: Work[Any] = self._start(self._dispatcher.program(spec), None, votes, IN_PLACE | flags, timeout, None)
        return work

    async def _on_control_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._runtime.thread.call(coroutine)
        except LoopStoppedError:
            raise RuntimeError("the group is closed, or belongs to the parent of this forked process") from None

    async def _make(self, forming: Coroutine[Any, Any, LocalGroup]) -> "Group":
        try:
            return await open_group(self._runtime, await self._on_control_loop(forming))
        except asyncio.CancelledError:
            self.abort("it was cancelled while making a new group")
            raise


async def open_group(runtime: Runtime, local: LocalGroup, *, even_if_broken: bool = False) -> Group:
    """Wrap a group that has formed. A backend that was asked for is ready on every rank when this returns.

    A group that replaces another is wanted `even_if_broken`, since only it can be recovered.
    """
    try:
        group, options = Group(runtime, local), runtime.options
    except Exception as error:  # as for want of a descriptor. The peers must not be left with a rank that never calls.
        local.faults.abort(raised(error))
        await runtime.close_from_outside(local, 0)
        raise
    if options.backend is None and options.device is None:
        return group
    try:
        executor = group._dispatcher.executor()
        try:
            async with asyncio.timeout(finite(options.timeout)):
                await group._on_control_loop(local.control.unless_broken(in_daemon_thread(executor.connect)))
                await group._on_control_loop(
                    local.control.unless_broken(local.control.exchange("backend ready", None, None))
                )
        except TimeoutError:
            raise InitTimeoutError(
                f"rank {local.rank}: the backend {executor.name!r} did not connect in {options.timeout:g} s"
            ) from None
    except BaseException as error:
        if even_if_broken and isinstance(error, GroupError):
            return group
        await group.__aexit__(type(error), error, None)
        raise
    return group


async def _open_successor(runtime: Runtime, local: LocalGroup) -> Group:
    opening = local.wrap_once(lambda: open_group(runtime, local, even_if_broken=True))
    group: Group = opening.result() if opening.done() else await asyncio.shield(opening)
    return group


def handle_calls(group: Group) -> HandleCalls:
    """The group's calls, in its order, for threads that have no loop and must not block."""
    return HandleCalls(group._dispatcher)


def companion_of(group: Group, dup: Group) -> Companion:
    """For as long as the result is kept, a no vote or a recovery in `group` frees the ranks that wait in `dup`."""
    group._companions.add(companion := Companion(group._runtime, group._local, dup._local))
    return companion


async def commit(group: Group, ok: bool, timeout: Timeout = DEFAULT) -> bool:
    """As `agree`, but true only if the ranks that are gone passed true too, and only on a side that can `recover`."""
    return await group._agree(ok, group._runtime.options.quorum, timeout)


async def all_ready(group: Group, ready: bool) -> bool:
    """Whether every rank passed true. It takes one round where `agree` takes two, and fails as any collective does."""
    await group._meet(_BETWEEN_STEPS, votes := bytearray([ready]), 0, DEFAULT)
    return bool(votes[0])


async def newcomers_wait(group: Group) -> bool:
    """Ask the store whether `admit` would find any. It is no collective."""
    return await group._on_control_loop(group._changes.newcomers_wait())


async def recover(group: Group, min_size: int | None, invite: bool) -> Group:
    """As `Group.recover`. Unless all ranks `invite` newcomers, it takes in none but to reach `min_size`."""
    return await group._recover(min_size, None, DEFAULT, invite)


def seal_mail(group: Group, sealed: bool) -> dict[int, int]:
    """Stop moving its sends, or go on. The group that replaces a sealed one keeps the messages that have been read.

    Returns a count for each peer that has been sent anything, which that one passes to `drain_mail`.
    """
    return group._local.seal(sealed)


def drain_mail(group: Group, counts: dict[int, int]) -> bool:
    """Whether all that the peers had sent when they sealed the group has been read. Reading goes on if not."""
    return group._local.core.drain(counts)


def unreceived_from(group: Group, rank: int) -> int:
    return group._local.core.unreceived(rank)


def announce(group: Group, topic: str, value: object) -> None:
    """Leave a small value with every rank, without waiting. It is no collective, and works on a broken group."""
    group._local.control.tell(topic, value)


def announcements(group: Group, topic: str, kind: type[T]) -> list[T]:
    return list(group._local.control.notes(topic, kind).values())


def id_of(group: Group) -> str:
    """The same on all its ranks, and that of no other group."""
    return group._local.view.id


def is_working(group: Group) -> bool:
    return group._local.core.working()


def abort_family(group: Group, reason: str) -> None:
    """Break it, and every group that was made from it."""
    with contextlib.suppress(RuntimeError):  # in a forked child, where the group is not ours to break
        for each in group._local.lineage.family():
            each.faults.abort(reason)


def note_leaving(group: Group) -> None:
    """Before closing it: tasks that still use it are to get a `GroupError`."""
    group._local.note_leaving()


def _dropped(runtime: Runtime, local: LocalGroup) -> None:
    if runtime.close_soon(local):
        warnings.warn(
            f"the aiocoll group {local.view.name!r} was dropped without close()", ResourceWarning, stacklevel=1
        )
