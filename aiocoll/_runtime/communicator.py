"""One rank's connections in one group, and what the control plane knows of its peers. Lives on the control loop."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import msgpack

from .. import _engine
from .._base.threads import in_daemon_thread, unless
from .._diagnostics.diagnosis import Fault, Member, Status, Witness
from .._engine.codes import BROKEN, GONE, NOTE, Presence
from .._plans.plan import Layout
from .._rendezvous.meeting import Card
from ..errors import GroupError, PeerLostError

if TYPE_CHECKING:
    from .._membership.recovery import Recovery
    from .runtime import Node

T = TypeVar("T")

CLOSE_PATIENCE = 10.0
_LONGEST_REASON = 4000


class Attachment(Protocol):
    """What runs beside the engine for a group. Both methods may block."""

    def abort(self) -> None: ...
    def close(self) -> None: ...


class Convening(NamedTuple):
    topic: str
    call: str
    since: float


class Mesh:
    """`core` is the engine's side, and safe from any thread, as are `error`, `explain`, `abort` and `attach`."""

    core: _engine.Group
    layout: Layout

    def __init__(self, node: "Node", id: str, name: str, rank: int, cards: Sequence[Card]) -> None:
        self.node, self.id, self.name, self.rank, self.cards, self.size = node, id, name, rank, cards, len(cards)
        self.majority = self.size // 2 + 1
        self.members = tuple(Member(card["id"], card["host"], card["pid"]) for card in cards)
        places = [(card["machine"], card["host"]) for card in cards]
        self.local_rank = places[:rank].count(places[rank])
        self.opened = time.monotonic()  # about the same moment on every rank
        self.witness = Witness(rank, name, self.members)
        self.gone: dict[int, Presence] = {}  # with this rank itself, if it was left out
        self.stores_hosted: dict[str, int] = {}
        self.broken = self.closing = self.closed = False
        self.parent: Mesh | None = None
        self.children: set[Mesh] = set()
        self.is_successor = False
        self._latest = [self]  # shared with the groups that it replaces or is replaced by
        self.opening: asyncio.Task[Any] | None = None  # of a successor's Group, which all who ask must share
        self.recovery: Recovery | None = None
        self.turn = asyncio.Lock()  # to hold ballots; see consensus.py
        self.convening: Convening | None = None
        self._labels: collections.Counter[str] = collections.Counter()
        self._notes: dict[str, dict[int, Any]] = {}
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._attachment: Attachment | None = None
        self._aborting: asyncio.Task[None] | None = None

    @property
    def successor(self) -> "Mesh | None":
        """The open group that has replaced this one, directly or not."""
        (latest,) = self._latest
        return None if latest is self or latest.closed else latest

    @property
    def recovered(self) -> bool:
        """Whether it is closed only because it broke and was replaced.

        Its calls then fail with its error: tasks that have yet to hear of the fault must learn to `recover()`.
        """
        return self.successor is not None and self.core.fault() is not None

    def next_label(self, kind: str) -> str:
        """Ranks that ask in the same order get the same label."""
        self._labels[kind] += 1
        return f"{kind}{self._labels[kind]}"

    def error(self, at_fault: bool = False) -> GroupError:
        return self.witness.error(self.fault(), at_fault)

    def explain(self) -> str:
        return self.witness.explain(self.fault())

    def fault(self) -> Fault:
        raw = self.core.fault()
        assert raw is not None
        return Fault.read(raw)

    def loss(self, rank: int) -> PeerLostError:
        return PeerLostError(self.witness.loss(Status.read(self.core.survey()[rank])), [rank])

    def absences(self, ranks: Iterable[int]) -> str:
        statuses = self.core.survey()
        return self.witness.absences([Status.read(statuses[rank]) for rank in ranks])

    def left_out(self, rank: int) -> bool:
        """Whether it is gone though it may live, and not by its own choice."""
        return self.gone.get(rank) in (Presence.SILENT, Presence.EXCLUDED)

    def abort(self, reason: str) -> None:
        self.core.abort(reason[:_LONGEST_REASON].encode(errors="replace"))

    def family(self) -> list["Mesh"]:
        """This mesh and all that were made from it."""
        found = {self: None}
        waiting = [self]
        while waiting:
            new = [child for child in waiting.pop().children.copy() if child not in found]
            found |= dict.fromkeys(new)
            waiting += new
        return list(found)

    def abort_family(self, reason: str) -> None:
        for mesh in self.family():
            mesh.abort(reason)

    def attach(self, attachment: Attachment) -> None:
        if self.closing and not self.recovered:
            raise RuntimeError("the group is closed")
        self._attachment = attachment
        self.node.thread.loop.call_soon_threadsafe(self._abort_attachment)

    def _abort_attachment(self) -> None:
        if self.broken and self._attachment and not self._aborting:
            self._aborting = self.spawn(in_daemon_thread(self._attachment.abort))
            self._aborting.add_done_callback(lambda _: self.core.release_all())

    def on_event(self, kind: int, peer: int, detail: Any) -> None:
        if kind == NOTE:
            topic, value = msgpack.unpackb(detail[0], strict_map_key=False)
            self._notes.setdefault(topic, {})[peer] = value
        elif kind == GONE:
            self.gone[peer] = Presence(detail)
        elif kind == BROKEN:
            self.broken = True
            self._abort_attachment()
        else:
            self.closed = True
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises `RuntimeError` if the group closes first."""
        while not condition():
            if self.closed:
                raise RuntimeError("the group is closed")
            await self._changed.wait()

    async def wait_broken(self) -> None:
        await self.until(lambda: self.broken)

    async def unless(self, work: Awaitable[T], problem: Callable[[], Exception | None]) -> T:
        """Await `work`, but cancel it and raise as soon as news of this group makes `problem` return an error."""
        watch = self.spawn(self.until(problem))
        try:
            return await unless(work, watch, lambda: problem() or RuntimeError("the group is closed"))
        finally:
            watch.cancel()

    async def unless_broken(self, work: Awaitable[T]) -> T:
        return await self.unless(work, lambda: self.error() if self.broken else None)

    def tell(self, topic: str, value: Any, ranks: Iterable[int] | None = None) -> None:
        """Send a note to `ranks`, or to all; to this rank too. Notes pass on a broken group."""
        note = msgpack.packb([topic, value])
        for rank in range(self.size) if ranks is None else ranks:
            if rank == self.rank:
                self._notes.setdefault(topic, {})[rank] = value
            else:
                self.core.post_note(rank, note)

    def heard(self, topic: str) -> bool:
        return topic in self._notes

    def unheard(self, topic: str, ranks: Iterable[int] | None = None) -> list[int]:
        """The living ranks whose note has not come."""
        notes, ranks = self._notes.get(topic, {}), range(self.size) if ranks is None else ranks
        return [rank for rank in ranks if rank not in notes and rank not in self.gone]

    async def collect(self, topic: str, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """The notes of `ranks`, or of all, once each has sent one or is gone."""
        waiting = self.unheard(topic, ranks)

        def all_heard() -> bool:
            while waiting and not self.unheard(topic, waiting[-1:]):
                waiting.pop()
            return not waiting

        await self.until(all_heard)
        notes = self._notes.pop(topic, {})
        if self.rank in self.gone:
            raise self.loss(self.rank)
        return notes

    async def exchange(self, topic: str, value: Any, ranks: Sequence[int] | None = None) -> list[Any]:
        """A barrier with values, in the order of `ranks`. Raises `PeerLostError` if one of them is gone."""
        ranks = range(self.size) if ranks is None else ranks
        self.tell(topic, value, ranks)
        notes = await self.collect(topic, ranks)
        for rank in ranks:
            if rank not in notes:
                raise self.loss(rank)
        return [notes[rank] for rank in ranks]

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that outlives whoever waits for it."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    def hand_over_to(self, successor: "Mesh") -> None:
        successor._latest, successor.is_successor, successor.parent = self._latest, True, self
        self._latest[0] = successor
        self.children.add(successor)
        if self.closing:  # the user closed this one meanwhile, and with it all that are made from it
            successor.begin_close(0)
        self.begin_close(CLOSE_PATIENCE)

    async def finish_ballots(self) -> None:
        """Unless the group is broken, when the others may never come."""

        async def take_turn() -> None:
            async with self.turn:
                pass

        if self.turn.locked():
            with contextlib.suppress(GroupError, RuntimeError):
                await self.unless_broken(take_turn())

    def begin_close(self, patience: float) -> None:
        self.closing = True
        self.core.close(patience)

    async def finish_close(self) -> None:
        """Once the engine has closed it."""
        if self._aborting:
            await self._aborting
        if self._attachment:
            with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
                await in_daemon_thread(self._attachment.close)
        self.recovery = self.opening = None  # or the first group would keep the second alive
        if self.parent is not None:
            self.parent.children.discard(self)
            self.parent.children |= self.children
            for child in self.children:
                child.parent = self.parent
