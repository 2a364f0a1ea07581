"""A subscriber's own copy of the weights, in which each version is put together and checked before anyone sees it."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import log
from . import deltas, history
from .concurrency import Signal, in_thread, tasks
from .copying import Bytes
from .history import History
from .links import Link
from .manifest import Manifest, Path, Request
from .messages import NO_VERSION, Delivery, End, Header, Message, Version, Want
from .plan import Piece, Plan
from .releases import Content, Release
from .snapshots import Buffers

_MOST_DAMAGED = 3  # transfers in a row


class Inlet(NamedTuple):
    """A link from a source, and the messages other than beats that have come over it."""

    link: Link
    messages: asyncio.Queue[Message]

    async def next(self, kind: Any) -> Any:
        if not isinstance(message := await self.messages.get(), kind):
            raise ConnectionError(f"the source sent a {type(message).__name__} out of turn")
        return message


class Arrival(Release):
    def __init__(self, version: Version, plan: Plan, values: dict[Path, bytes], memory: Bytes) -> None:
        super().__init__(version, plan, values)
        self.memory = memory
        self.checked: set[int] = set()

    def bytes_of(self, index: int) -> Bytes:
        return self.memory[self.plan.pieces[index].start : self.plan.pieces[index].end]

    async def read(self, index: int) -> Bytes | None:
        await self.signal.until(lambda: index in self.checked or self.is_abandoned)
        return self.bytes_of(index) if index in self.checked else None


class _Held(NamedTuple):
    number: int
    memory: Bytes
    history: History


class Mirror:
    """Holds the latest of each piece, so that a transfer which breaks off is not done again from its start."""

    def __init__(self, request: Request, signal: Signal) -> None:
        self._request, self._signal, self._buffers = request, signal, Buffers()
        self.latest: Arrival | None = None  # whole
        self.incoming: Arrival | None = None
        self._plan: Plan | None = None
        self._epoch = self._damaged = 0
        self.pulse = 0  # the second in which a piece last came
        self._held: dict[int, _Held] = {}
        self._pulling = asyncio.Lock()

    @property
    def version(self) -> Version:
        return self.latest.version if self.latest else NO_VERSION

    def clear(self) -> None:
        """Let go of the memory."""
        self.latest, self._held, self._buffers = None, {}, Buffers()

    def later_than(self, version: Version) -> Arrival | None:
        """Return what to send a follower. A whole version comes first, since the next may never be."""
        return next((each for each in (self.latest, self.incoming) if each and each.version > version), None)

    async def pull(self, inlets: Sequence[Inlet]) -> None:
        """Take one version after another from a source, which has an inlet for each of its ranks."""
        async with self._pulling:  # the last source's transfer may not have wound up
            while True:
                inlets[0].link.post(self._want())
                await self._receive(await inlets[0].next(Header), inlets)

    def _want(self) -> Want:
        if self._plan is None:
            return Want(self.version, 0, 0, [])
        numbers = [self._held[index].number if index in self._held else 0 for index in range(len(self._plan.pieces))]
        return Want(self.version, self._epoch, self._plan.manifest.digest, numbers)

    async def _receive(self, header: Header, inlets: Sequence[Inlet]) -> None:
        if header.manifest is not None:
            self._plan, self._held = await in_thread(_make_plan, header.manifest, self._request), {}
        if header.version[0] != self._epoch:
            self._epoch, self._held = header.version[0], {}
        assert self._plan is not None
        arrival = Arrival(header.version, self._plan, header.values, self._buffers.take(self._plan.size))
        damaged: list[str] = []

        async def take_from(inlet: Inlet) -> None:
            while isinstance(delivery := await inlet.next(Delivery | End), Delivery):
                scope.start(self._take(arrival, delivery, inlet.link, damaged))

        self.incoming = arrival
        self._signal.notify()
        try:
            async with tasks() as scope:
                for inlet in inlets:
                    scope.start(take_from(inlet))
        finally:
            self.incoming = None
            arrival.abandon()
        if len(arrival.checked) == len(arrival.plan.pieces):
            arrival.contents.update({index: each._replace(packed=None) for index, each in arrival.contents.items()})
            self.latest, self._damaged = arrival, 0
            self._buffers.stock(arrival.plan.size)
            self._signal.notify()
        elif damaged:
            self._damaged += 1
            problem = f"{len(damaged)} pieces of version {header.version[1]} came damaged ({damaged[0]})"
            if self._damaged >= _MOST_DAMAGED:
                raise RuntimeError(f"{problem}, and so did earlier tries: suspect the memory of this or another host")
            log.warning("%s, so they are fetched again", problem)

    async def _take(self, arrival: Arrival, delivery: Delivery, link: Link, damaged: list[str]) -> None:
        if self.pulse != (second := int(time.monotonic())):
            self.pulse = second
            self._signal.notify()
        index = delivery.piece
        piece, memory = arrival.plan.pieces[index], arrival.bytes_of(index)
        base = None if delivery.patches is None else self._held[index]
        recent = history.extend(base.history, delivery.patches or (), piece.size) if base else ()
        arrival.add(index, Content(delivery.digests, recent, delivery.packed))
        if base is None and delivery.packed is None:
            await link.receive_raw(memory)
        try:
            await in_thread(_decode, piece, delivery, base and base.memory, memory)
        except ValueError as error:
            self._held.pop(index, None)
            return damaged.append(str(error))
        self._held[index] = _Held(arrival.version[1], memory, recent)
        arrival.checked.add(index)
        arrival.signal.notify()


def _make_plan(manifest: list[bytes], request: Request) -> Plan:
    return Plan(Manifest(manifest), request)


def _decode(piece: Piece, delivery: Delivery, base: Bytes | None, memory: Bytes) -> None:
    if delivery.packed:
        deltas.unpack(memory, delivery.packed)
    elif base is not None:
        np.copyto(memory, base)
    for patch in delivery.patches or ():
        deltas.patch(memory, patch.changes)
    if deltas.digests_of(piece, memory) != delivery.digests:
        raise ValueError("their hash is not the publisher's")
