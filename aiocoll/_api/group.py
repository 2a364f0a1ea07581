"""A group of ranks, as one of them sees it."""

import asyncio
import contextlib
import warnings
import weakref
from collections.abc import Coroutine, Iterable
from threading import get_ident
from types import TracebackType
from typing import Any, Self, TypeVar

from .._base.threads import LoopStoppedError, in_daemon_thread
from .._base.values import DEFAULT, MAX_RANKS, Duration, finite, integer, seconds
from .._diagnostics.diagnosis import Member, raised
from .._engine.codes import COMPUTED, FINISHED_LATE, NOT_PLAIN
from .._membership import recovery
from .._membership.agreement import Agreement
from .._membership.replacement import admit, admitted
from .._model.pins import pin
from .._model.spec import Spec
from .._plans.program import Program
from .._runtime import new_groups
from .._runtime.communicator import CLOSE_PATIENCE, Mesh
from .._store.client import Store
from ..errors import GroupError, InitTimeoutError, OpTimeoutError
from .blocking import Blocking
from .calls import NEEDS_CHECKS, Calls, Timeout
from .dispatcher import Router
from .dynamo import hide_calls
from .work import Inbox, Work

T = TypeVar("T")


class Group(Calls[Work[Any]]):
    """Ranks that call collectives together. Get one from `init`, `join` or another group, and close it when done."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__(Router(mesh))
        hide_calls()
        self._mesh = mesh
        self._inbox = self._current_inbox()
        self.members: tuple[Member, ...] = mesh.members
        self.local_rank: int = mesh.local_rank
        self.store: Store = mesh.node.venue.store
        self.blocking = Blocking(self._router)
        # A recovered group stays open until the one it came from closes. The router outlives work in flight.
        if not mesh.is_successor:
            weakref.finalize(self._router, _dropped, mesh).atexit = False

    def __repr__(self) -> str:
        return f"<aiocoll.Group {self._mesh.name!r}: rank {self.rank} of {self.size}>"

    def _current_inbox(self) -> Inbox:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError("no event loop runs in this thread: use group.blocking here") from None
        inbox: Inbox = self._mesh.node.for_loop(loop, Inbox)
        inbox.thread = get_ident()
        return inbox

    def _start(
        self, program: Program, source: Any, target: Any, flags: int, timeout: Timeout, result: Any
    ) -> Work[Any]:
        limit = self._op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        inbox = self._inbox
        # Cheaper than get_running_loop(), which makes a system call on Python 3.11.
        if inbox.thread != get_ident() or not inbox.loop.is_running():
            inbox = self._inbox = self._current_inbox()
        loop = inbox.loop
        work: Work[Any] = Work(loop=loop)
        flight = self, program, source, target, flags, result
        try:
            op = self._core.start(program[0], source, target, flags, limit, inbox.port, (work, flight))
        except RuntimeError:
            if not self._mesh.recovered:
                raise
            work.set_exception(self._mesh.error())
            return work
        if op > 0:
            work._op, work._pins = (self._core, op, inbox.port), pin(source, target)
        elif op == NOT_PLAIN:
            return NEEDS_CHECKS  # type: ignore[no-any-return]
        elif op == FINISHED_LATE or flags & COMPUTED:
            loop.call_soon(inbox.finish_next_turn, work, flight)
        else:
            work.set_result(result)
        return work

    async def split(self, color: int | str | None, key: int | None = None) -> "Group | None":
        """A new group of the ranks that give the same colour, ordered by key and then by rank; None for no colour.

        Every rank calls it. Cancelling breaks this group.
        """
        if color is not None and not isinstance(color, str):
            color = int(color) if isinstance(color, bool) else integer(color, "color", -(2**63), 2**63 - 1)
        key = self.rank if key is None else integer(key, "key", -(2**63), 2**63 - 1)
        label = self._mesh.next_label("split")
        choices = await self._collect("split", [color, key], None, DEFAULT)
        if color is None:
            return None
        ranks = sorted((rank for rank in range(self.size) if choices[rank][0] == color), key=lambda r: choices[r][1])
        return await self._make(new_groups.derive(self._mesh, ranks, f"{label}[{color!r}]"))

    async def dup(self) -> "Group":
        """A new group of the same ranks, with its own order. Every rank calls it. Cancelling breaks this group."""
        label = self._mesh.next_label("dup")
        await self._collect("dup", None, None, DEFAULT)
        return await self._make(new_groups.derive(self._mesh, list(range(self.size)), label))

    async def new_group(self, ranks: Iterable[int]) -> "Group":
        """A new group of `ranks`, in that order. Only they call it. Cancelling breaks this group."""
        chosen = [self._rank(rank, "each of ranks") for rank in ranks]
        if len(set(chosen)) != len(chosen):
            raise ValueError(f"ranks names a rank twice: {chosen}")
        if self.rank not in chosen:
            raise ValueError(f"rank {self.rank} is not in {chosen}: only the members call new_group")
        return await self._make(new_groups.assemble(self._mesh, chosen))

    async def agree(self, ok: object, *, timeout: Timeout = DEFAULT) -> bool:
        """Whether every living rank passed true: the same answer on every survivor, on a broken group too.

        It takes its place in the group's order. A rank that made another call there gets `MismatchError`, and may then
        vote. A timeout or cancelling breaks the group, and counts as a no unless every rank had already come.
        """
        limit = self._op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        vote = bool(ok)
        if self._mesh.successor:  # perhaps unknown to a caller who gave up waiting for it, and must now recover()
            return False
        if self._mesh.closing:
            raise RuntimeError("the group is closed")
        meeting = self._meet("agree", timeout)
        # Cancelling breaks the group, which may bring the others to the vote before this task runs again.
        agreement = Agreement(self._mesh, lambda: vote and not meeting._cancelling, limit)
        try:
            try:
                await meeting
            except GroupError as error:
                if isinstance(error, OpTimeoutError) and agreement.withdraw():
                    raise
            return agreement.answer.result() if agreement.answer.done() else await self._control(agreement.verdict())
        except asyncio.CancelledError:
            if not agreement.answer.done():
                agreement.withdraw()
                self.abort("agree() was cancelled")
            raise

    async def recover(self, min_size: int | None = None, timeout: Timeout = DEFAULT) -> "Group":
        """A new group of the living ranks in their old order, then any newcomers. This group is spent.

        More than half of the ranks must take part, unless `min_size` says fewer; if it says more, this waits for
        newcomers. Ranks that have not called it after `timeout`, by default that of `init`, are left out. Cancelling
        ends only the wait: a later `recover` of this group gives the one that has replaced it.
        """
        least = None if min_size is None else integer(min_size, "min_size", 1, MAX_RANKS)
        limit = self._mesh.node.options.timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        mesh = self._mesh.successor or await self._control(recovery.recover(self._mesh, least, limit))
        return await _open_successor(mesh)

    async def admit(self) -> "Group":
        """A larger group if newcomers wait in `join`, which then replaces this one; else this group.

        Every rank calls it. Groups from `split` and its kin take no newcomers. Cancelling breaks this group.
        """
        mesh, meeting = self._mesh, self._meet("admit", DEFAULT)
        admission = mesh.node.thread.submit(admit(mesh))
        try:
            await meeting
            larger = admission.result() if admission.done() else await self._control(admitted(mesh, admission))
        except asyncio.CancelledError:
            self.abort("admit() was cancelled")
            raise
        return await _open_successor(larger) if larger else self

    async def wait_broken(self) -> GroupError:
        """The error, once the group is broken. Raises `RuntimeError` if it closes first. Cancelling is harmless."""
        if self._core.fault() is None:
            await self._control(self._mesh.wait_broken())
        return self._mesh.error(at_fault=True)

    def abort(self, reason: str = "abort() was called") -> None:
        """Break the group on every rank. Does nothing if it is already broken."""
        self._mesh.abort(str(reason))

    def stats(self) -> dict[str, float]:
        """This rank's counters. All but `calls_pending` only grow."""
        return self._core.counters()

    async def close(self, *, timeout: Duration = CLOSE_PATIENCE) -> None:
        """Wait up to `timeout` for this rank's work, then leave. Closes the groups made from this one too.

        It does not raise because the group is broken. If it is cancelled, closing goes on in the background.
        """
        await self._mesh.node.close_from_outside(self._mesh, seconds(timeout, "timeout"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            with contextlib.suppress(RuntimeError):  # in a forked child, where the group is not ours to break
                self._mesh.abort_family(raised(error))
        await self.close()

    def _meet(self, name: str, timeout: Timeout) -> Work[Any]:
        """A barrier that gives a call of the control plane the order, checks and diagnosis of a collective."""
        return self._start(self._router.program(Spec(name)), None, None, 0, timeout, None)

    async def _control(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return await self._mesh.node.thread.call(coroutine)
        except LoopStoppedError:
            raise RuntimeError("the group is closed, or belongs to the parent of this forked process") from None

    async def _make(self, forming: Coroutine[Any, Any, Mesh]) -> "Group":
        try:
            return await open_group(await self._control(forming))
        except asyncio.CancelledError:
            self.abort("it was cancelled while making a new group")
            raise


async def open_group(mesh: Mesh, *, even_if_broken: bool = False) -> Group:
    """Wrap a connected mesh. A backend that was asked for is ready on every rank when this returns.

    A group that replaces another is wanted `even_if_broken`, since only it can be recovered.
    """
    try:
        group, options = Group(mesh), mesh.node.options
    except Exception as error:  # as for want of a descriptor. The peers must not be left with a rank that never calls.
        mesh.abort(raised(error))
        await mesh.node.close_from_outside(mesh, 0)
        raise
    if options.backend is None and options.device is None:
        return group
    try:
        offload = group._router.offload()
        try:
            async with asyncio.timeout(finite(options.timeout)):
                await group._control(mesh.unless_broken(in_daemon_thread(offload.connect)))
                await group._control(mesh.unless_broken(mesh.exchange("backend ready", None)))
        except TimeoutError:
            raise InitTimeoutError(
                f"rank {mesh.rank}: the backend {offload.name!r} did not connect in {options.timeout:g} s"
            ) from None
    except BaseException as error:
        if even_if_broken and isinstance(error, GroupError):
            return group
        await group.__aexit__(type(error), error, None)
        raise
    return group


async def _open_successor(mesh: Mesh) -> Group:
    opening = mesh.opening = mesh.opening or asyncio.create_task(open_group(mesh, even_if_broken=True))
    group: Group = opening.result() if opening.done() else await asyncio.shield(opening)
    return group


def _dropped(mesh: Mesh) -> None:
    if mesh.node.close_soon(mesh):
        warnings.warn(f"the aiocoll group {mesh.name!r} was dropped without close()", ResourceWarning, stacklevel=1)
