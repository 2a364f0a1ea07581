"""A group as the package itself uses it. `Group` is the part of this that users see."""

import asyncio
import concurrent.futures
import contextlib
import time
import warnings
import weakref
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from .._base.threads import LoopStoppedError, in_daemon_thread
from .._base.values import DEFAULT, MAX_RANKS, finite, integer, seconds
from .._diagnostics.diagnosis import raised
from .._engine import IN_PLACE, StartFlag
from .._model import collectives
from .._model.spec import Spec
from .._rendezvous.peer import Peer
from .._runtime import new_groups
from .._runtime.changes import Changes
from .._runtime.companions import Companion
from .._runtime.local_group import CLOSE_TIMEOUT, LocalGroup
from .._runtime.options import read_quorum
from .._runtime.runtime import Runtime
from ..errors import GroupError, InitTimeoutError, OpTimeoutError
from .completion import guarded
from .dispatcher import Dispatcher
from .starter import Timeout
from .work import FutureCalls, Work

T = TypeVar("T")

_AGREE, _ADMIT = Spec(collectives.AGREE), Spec(collectives.ADMIT)
# An elastic job's. They differ from those, so that no call of the user's can pass for one.
_COMMIT, _BETWEEN_STEPS = Spec(collectives.AGREE, op="commit"), Spec(collectives.ADMIT, op="job.steps")
_INTERRUPTS = asyncio.CancelledError, KeyboardInterrupt


class _Succession:
    """A group and those that replace it. Each leads to the latest, which is closed once all have been dropped."""

    def __init__(self, runtime: Runtime, first: LocalGroup) -> None:
        self.groups: weakref.WeakSet[InternalGroup] = weakref.WeakSet()
        weakref.finalize(self, _close_dropped, runtime, first).atexit = False


class InternalGroup(FutureCalls):
    """Makes groups, votes and recovers. `Group` documents the methods that it has too."""

    def __init__(self, runtime: Runtime, local: LocalGroup, succession: _Succession | None) -> None:
        self._succession = succession or _Succession(runtime, local)
        self.dispatcher = Dispatcher(runtime, local, keeps=self._succession)
        super().__init__(self.dispatcher)
        self.runtime, self.local, self._changes = runtime, local, Changes(runtime, local)
        self._admissions = 0
        self._companions: weakref.WeakSet[Companion] = weakref.WeakSet()
        self._latest: tuple[LocalGroup, asyncio.Task[InternalGroup]] | None = None  # once it has been replaced
        self._succession.groups.add(self)

    async def split(self, color: int | str | None, key: int | None) -> "InternalGroup | None":
        if color is not None and not isinstance(color, str):
            color = int(color) if isinstance(color, bool) else integer(color, "color", -(2**63), 2**63 - 1)
        key = self.rank if key is None else integer(key, "key", -(2**63), 2**63 - 1)
        label = self.local.control.next_label("split")
        choices = await self._exchange(collectives.SPLIT, [color, key])
        if color is None:
            return None
        ranks = sorted((rank for rank in range(self.size) if choices[rank][0] == color), key=lambda r: choices[r][1])
        name = f"split {color!r}"
        return await self._make(new_groups.derive(self.runtime, self.local, ranks, f"{label}[{color!r}]", name))

    async def dup(self, purpose: str | None = None) -> "InternalGroup":
        label = self.local.control.next_label("dup")
        await self._exchange(collectives.DUP, None)
        name = purpose or label.replace("dup", "dup ")
        return await self._make(new_groups.derive(self.runtime, self.local, list(range(self.size)), label, name))

    async def new_group(self, ranks: Iterable[int]) -> "InternalGroup":
        chosen = [self._rank(rank, "each of ranks") for rank in ranks]
        if len(set(chosen)) != len(chosen):
            raise ValueError(f"ranks names a rank twice: {chosen}")
        if self.rank not in chosen:
            raise ValueError(f"rank {self.rank} is not in {chosen}: only the members call new_group")
        return await self._make(new_groups.assemble(self.runtime, self.local, chosen, self.runtime.options.timeout))

    @guarded
    def _exchange(self, collective: collectives.Collective, value: object) -> Any:
        return self._collect(Spec(collective), value, None, DEFAULT)

    async def _make(self, forming: Coroutine[Any, Any, LocalGroup]) -> "InternalGroup":
        try:
            return await open_group(self.runtime, await self.on_control_loop(forming))
        except _INTERRUPTS:
            self.local.faults.abort("it was cancelled while making a new group")
            raise

    async def commit(self, ok: bool, timeout: Timeout = DEFAULT) -> bool:
        """Vote as in `agree`. It is true only if ranks that are gone voted yes too, and this side can `recover`."""
        return await self.agree(ok, timeout, self.runtime.options.quorum)

    async def agree(self, ok: object, timeout: Timeout, commit_quorum: int | None = None) -> bool:
        limit = self._limit(timeout)
        ok, driver, started = bool(ok), self.local.driver, time.monotonic()
        if self.local.successor:  # perhaps unknown to a caller who gave up waiting for it, and must now recover()
            return False
        if self.local.closing:
            raise RuntimeError("the group is closed")
        for companion in () if ok else self._companions:
            companion.before_no()
        if (vote := driver.vote(ok, commit_quorum)) is None:
            return False
        meeting = self._meet(_AGREE if commit_quorum is None else _COMMIT, vote.tally, 0, timeout)
        vote.withdraw_if(meeting.cancelling)
        try:
            try:
                await meeting
                return driver.finish(vote)
            except GroupError as error:
                if isinstance(error, OpTimeoutError) and driver.withdraw(vote):
                    raise
            return await self.on_control_loop(self._changes.answer(vote, started, limit))
        except _INTERRUPTS:
            if vote.answer is None:
                self.local.faults.abort("agree() was cancelled")
                driver.withdraw(vote)
            raise

    async def all_ready(self, ready: bool) -> bool:
        """Return whether every rank passed true. It takes one round, not two, and fails as any collective does."""
        await self._meet(_BETWEEN_STEPS, votes := bytearray([ready]), 0, DEFAULT)
        return bool(votes[0])

    async def recover(
        self, min_size: int | None, quorum: int | None = None, timeout: Timeout = DEFAULT, invite: bool = True
    ) -> "InternalGroup":
        """Recover as `Group` does. Unless all ranks `invite` newcomers, take in none but to reach `min_size`."""
        least = 1 if min_size is None else integer(min_size, "min_size", 1, MAX_RANKS)
        votes = read_quorum(quorum) or self.runtime.options.quorum
        limit = self.runtime.options.timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        for companion in self._companions:
            companion.faults.abort("it called recover()")
        local = self.local.successor or await self.on_control_loop(self._changes.recover(least, votes, limit, invite))
        group = await self._open_successor(local)
        if self._changes.has_dead_ranks(local):  # it was inherited from a leader that is gone, so recover again
            return await group.recover(min_size, quorum, timeout, invite)
        return group

    async def admit(self) -> "InternalGroup":
        nobody_waits, asks = bytearray([True]), self.rank == 0 and self.local.is_world
        meeting = self._meet(_ADMIT, nobody_waits, StartFlag.HELD * asks, DEFAULT)
        number = self._admissions = self._admissions + 1
        if asks:
            self.runtime.thread.submit(self._changes.look_for_newcomers(nobody_waits, self._resumer(meeting)))
        try:
            await meeting
            larger = None if nobody_waits[0] else await self.on_control_loop(self._changes.admission(number))
        except _INTERRUPTS:
            self.local.faults.abort("admit() was cancelled")
            raise
        return await self._open_successor(larger) if larger else self

    async def newcomers(self) -> list[Peer]:
        """Ask the store which newcomers wait. It is no collective."""
        return await self.on_control_loop(self._changes.newcomers())

    def ask_for_newcomers(self) -> concurrent.futures.Future[list[Peer]]:
        """As `newcomers`, without the caller's loop."""
        return self.runtime.thread.submit(self._changes.newcomers())

    async def _open_successor(self, local: LocalGroup) -> "InternalGroup":
        """Return the same object to all who ask, through whichever of the groups that it has replaced."""
        if self._latest is None or self._latest[0] is not local:
            task = asyncio.create_task(open_group(self.runtime, local, self._succession, even_if_broken=True))
            self._latest = local, task
            for group in self._succession.groups:
                group._latest = self._latest
        opening = self._latest[1]
        return opening.result() if opening.done() else await asyncio.shield(opening)

    def add_companion(self, dup: "InternalGroup") -> Companion:
        """For as long as the result is kept, a no vote or a recovery here frees the ranks that wait in `dup`."""
        self._companions.add(companion := Companion(self.runtime, self.local, dup.local))
        return companion

    def abort_family(self, reason: str) -> None:
        """Break it, and every group that was made from it."""
        with contextlib.suppress(RuntimeError):  # in a forked child, where the group is not ours to break
            for each in self.local.lineage.family():
                each.faults.abort(reason)

    @guarded
    def _meet(self, spec: Spec, votes: bytearray, flags: int, timeout: Timeout) -> Work[Any]:
        """Start the engine's part of `agree` or `admit`."""
        work: Work[Any] = self._start(self.dispatcher.program(spec), None, votes, IN_PLACE | flags, timeout, None)
        return work

    async def on_control_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return await self.runtime.thread.call(coroutine)
        except LoopStoppedError:
            raise RuntimeError("the group is closed, or belongs to the parent of this forked process") from None

    async def connect_backend(self) -> None:
        """Return once the backend is ready on every rank."""
        executor, control, timeout = self.dispatcher.executor(), self.local.control, self.runtime.options.timeout

        async def connect() -> None:
            await control.unless_broken(in_daemon_thread(executor.connect))
            await control.unless_broken(control.exchange("backend ready", None, None))

        try:
            async with asyncio.timeout(finite(timeout)):
                await self.on_control_loop(connect())
        except TimeoutError:
            raise InitTimeoutError(
                f"rank {self.rank}: the backend {executor.name!r} did not connect in {timeout:g} s"
            ) from None


async def open_group(
    runtime: Runtime, local: LocalGroup, succession: _Succession | None = None, *, even_if_broken: bool = False
) -> InternalGroup:
    """Wrap a group that has formed. A backend that was asked for is ready on every rank when this returns.

    A group that replaces another is wanted `even_if_broken`, since only it can be recovered.
    """
    try:
        group = InternalGroup(runtime, local, succession)
        if runtime.options.backend.connects_at_once or runtime.options.device is not None:
            try:
                await group.connect_backend()
            except GroupError:
                if not even_if_broken:
                    raise
    except BaseException as error:  # as for want of a descriptor. The peers must not wait for a rank that never calls.
        local.faults.abort(raised(error))
        await runtime.close_from_outside(local, CLOSE_TIMEOUT)
        raise
    return group


def _close_dropped(runtime: Runtime, first: LocalGroup) -> None:
    if runtime.close_soon(latest := first.lineage.latest):
        warnings.warn(
            f"the aiocoll group {latest.view.name!r} was dropped without close()", ResourceWarning, stacklevel=1
        )
