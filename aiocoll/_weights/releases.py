"""One version as a cohort gets it, and its sending to a follower. The publisher and the relays send alike."""

import abc
from collections.abc import Iterable
from typing import NamedTuple

from . import deltas, history
from .concurrency import Signal, in_thread, pipeline
from .copying import Bytes
from .deltas import Frames
from .history import History
from .links import Link
from .manifest import Path
from .messages import Delivery, End, Header, Version, Want
from .plan import Piece, Plan


def worthwhile_size(piece: Piece, is_fast: bool) -> float:
    """Return the size past which patches are slower than the whole piece, raw or compressed."""
    return piece.size * (1 / 8 if is_fast else 2 / 3)


class Content(NamedTuple):
    digests: list[int]
    history: History  # which leads to this version
    packed: Frames | None = None  # if it came so


class _Prepared(NamedTuple):
    delivery: Delivery
    raw: Bytes | None = None

    @property
    def size(self) -> int:
        if self.raw is not None:
            return self.raw.size
        return deltas.size_of(self.delivery.packed or ()) + history.weigh(self.delivery.patches or ())


class Release(abc.ABC):
    """Its pieces become known one by one, as they are computed or as they come, and can be sent on at once."""

    def __init__(self, version: Version, plan: Plan, values: dict[Path, bytes]) -> None:
        self.version, self.plan, self.values = version, plan, values
        self.contents: dict[int, Content] = {}
        self.is_abandoned, self.signal = False, Signal()

    def add(self, index: int, content: Content) -> None:
        self.contents[index] = content
        self.signal.notify()

    def abandon(self) -> None:
        """Note that no more of its pieces will come."""
        self.is_abandoned = True
        self.signal.notify()

    @abc.abstractmethod
    async def read(self, index: int) -> Bytes | None:
        """Return a piece's bytes, or None if they will never be here."""

    async def send(self, link: Link, want: Want, indices: Iterable[int], *, with_header: bool = True) -> None:
        manifest = self.plan.manifest
        is_known = want.manifest == manifest.digest
        if with_header:
            link.post(Header(self.version, None if is_known else manifest.encoded, self.values))
        held = want.numbers if is_known and want.epoch == self.version[0] else [0] * len(self.plan.pieces)

        async def send_one(prepared: _Prepared | None) -> None:
            if prepared:
                await link.send(prepared.delivery, prepared.size, prepared.raw)

        await pipeline((self._prepare(index, held[index], link) for index in indices), send_one)
        link.post(End())
        await link.flush()

    async def _prepare(self, index: int, held: int, link: Link) -> _Prepared | None:
        await self.signal.until(lambda: index in self.contents or self.is_abandoned)
        if (content := self.contents.get(index)) is None:
            return None
        piece, patches = self.plan.pieces[index], history.route(content.history, held, self.version[1])
        if patches is not None and history.weigh(patches) <= worthwhile_size(piece, link.is_local):
            return _Prepared(Delivery(index, content.digests, patches))
        if content.packed and not link.is_local:
            return _Prepared(Delivery(index, content.digests, packed=content.packed))
        if (memory := await self.read(index)) is None:
            return None
        if link.is_fast:
            return _Prepared(Delivery(index, content.digests), memory)
        return _Prepared(Delivery(index, content.digests, packed=await in_thread(deltas.pack, memory, piece.itemsize)))
