"""A group's control channels, as Python uses them: notes between ranks, and waits that end when a rank is gone."""

import asyncio
import collections
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from .. import _engine
from .._base import codec
from .._base.threads import ignore_outcome, unless
from .._diagnostics.faults import Faults
from .._engine.events import Closed, GroupEvent, NoteReceived
from .._membership.machine import Membership
from .._net.messages import typed, unpack

T = TypeVar("T")

MEMBERSHIP = b"M"  # begins the notes that are not for a topic, but for the membership machine


class Control:
    """Sends and collects notes, on the control loop. A note is a small value under a topic, and outlives faults."""

    def __init__(self, core: _engine.Group, faults: Faults, membership: Membership, rank: int, size: int) -> None:
        self._core, self._faults, self._membership = core, faults, membership
        self.rank, self.size = rank, size
        self.closed = False
        self._labels: collections.Counter[str] = collections.Counter()
        self._notes: dict[str, dict[int, Any]] = {}
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    def on_event(self, event: GroupEvent) -> None:
        match event:
            case NoteReceived(peer, note) if not note.startswith(MEMBERSHIP):
                topic, value = unpack(note, tuple[str, Any])
                self._notes.setdefault(topic, {})[peer] = value
            case Closed():
                self.closed = True

    def notify(self) -> None:
        """Have every `until` look at its condition again."""
        self._changed.set()
        self._changed.clear()

    def next_label(self, kind: str) -> str:
        """Return a new label. Ranks that ask in the same order get the same label."""
        self._labels[kind] += 1
        return f"{kind}{self._labels[kind]}"

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. Raises `RuntimeError` if the group closes first."""
        while not condition():
            if self.closed:
                raise RuntimeError("the group is closed")
            await self._changed.wait()

    async def wait_broken(self) -> None:
        await self.until(lambda: self._membership.broken)

    async def unless(self, work: Awaitable[T], problem: Callable[[], Exception | None]) -> T:
        """Await `work`, but cancel it and raise as soon as news of this group makes `problem` return an error."""
        watch = self.spawn(self.until(problem))
        try:
            return await unless(work, watch, lambda: problem() or RuntimeError("the group is closed"))
        finally:
            watch.cancel()

    async def unless_broken(self, work: Awaitable[T]) -> T:
        return await self.unless(work, lambda: self._faults.error() if self._membership.broken else None)

    def tell(self, topic: str, value: Any, ranks: Iterable[int] | None = None) -> None:
        """Send a note to `ranks`, or to all; to this rank too."""
        ranks = list(range(self.size) if ranks is None else ranks)
        self._core.post_note(ranks, codec.encode([topic, value]))
        if self.rank in ranks:
            self._notes.setdefault(topic, {})[self.rank] = value

    def heard(self, topic: str) -> bool:
        return topic in self._notes

    def notes(self, topic: str, kind: Any) -> dict[int, Any]:
        """Return the latest note that each rank has sent."""
        return dict(typed(self._notes.get(topic, {}).copy(), dict[int, kind]))

    def unheard(self, topic: str, ranks: Iterable[int] | None = None) -> list[int]:
        """List the living ranks whose note has not come. A rank that was left out waits for none."""
        if self._membership.left_out:
            return []
        notes, ranks = self._notes.get(topic, {}), range(self.size) if ranks is None else ranks
        return [rank for rank in ranks if rank not in notes and rank not in self._membership.gone]

    async def collect(self, topic: str, kind: Any, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """Take the notes of `ranks`, or of all, once each has sent one or is gone. They must be of type `kind`."""
        waiting = self.unheard(topic, ranks)

        def all_heard() -> bool:
            while waiting and not self.unheard(topic, waiting[-1:]):
                waiting.pop()
            return not waiting

        await self.until(all_heard)
        notes = self._notes.pop(topic, {})
        if self._membership.left_out:
            raise self._faults.loss(self.rank)
        return dict(typed(notes, dict[int, kind]))

    async def exchange(self, topic: str, value: Any, kind: Any, ranks: Sequence[int] | None = None) -> list[Any]:
        """Swap values with `ranks`, and return them in that order. Raises `PeerLostError` if one of them is gone."""
        ranks = range(self.size) if ranks is None else ranks
        self.tell(topic, value, ranks)
        notes = await self.collect(topic, kind, ranks)
        for rank in ranks:
            if rank not in notes:
                raise self._faults.loss(rank)
        return [notes[rank] for rank in ranks]

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that outlives whoever waits for it."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(ignore_outcome)
        return task
