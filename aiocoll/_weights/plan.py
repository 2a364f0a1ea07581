"""Cuts what a cohort asks for into the pieces that travel. Every process derives the same plan. No I/O."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .boxes import Box
from .manifest import Holder, Manifest, Part, Request

ALIGNMENT = 64
# Small pieces let a relay start early, and large ones compress better.
_PIECES, _SMALLEST_PIECE, _LARGEST_PIECE = 32, 64 << 10, 2 << 20


class Segment(NamedTuple):
    """A box of one rank's part, and where its bytes lie in a subscriber's snapshot."""

    number: int  # of the part
    box: Box
    start: int
    end: int


class Piece(NamedTuple):
    """Adjacent segments from one rank, whose elements have one size."""

    rank: int
    itemsize: int
    segments: list[Segment]

    @property
    def start(self) -> int:
        return self.segments[0].start

    @property
    def end(self) -> int:
        return self.segments[-1].end

    @property
    def size(self) -> int:
        return self.end - self.start


class Plan:
    """Raises `ValueError` if the manifest does not fit the request."""

    def __init__(self, manifest: Manifest, request: Request) -> None:
        self.manifest, self.size = manifest, 0  # of a snapshot
        parts = manifest.select(request)
        sources = {part: list(manifest.sources(part.path, part.box)) if part.itemsize else [] for part in parts}
        itemsizes = {holder: part.itemsize for part, holders in sources.items() for holder in holders}
        total = sum(holder.box.size * itemsize for holder, itemsize in itemsizes.items())
        self._piece_size = min(max(total // _PIECES, _SMALLEST_PIECE), _LARGEST_PIECE)
        self._cuts: dict[Holder, list[Segment]] = {holder: [] for holder in itemsizes}
        by_rank: dict[int, list[Piece]] = {}
        in_order = sorted(itemsizes, key=lambda holder: (holder.rank, itemsizes[holder], holder))
        for (rank, itemsize), holders in itertools.groupby(in_order, lambda holder: (holder.rank, itemsizes[holder])):
            by_rank.setdefault(rank, []).extend(self._pack(rank, itemsize, holders))
        # The ranks send at once, so this is about the order in which a relay gets them.
        self.pieces = [piece for turn in itertools.zip_longest(*by_rank.values()) for piece in turn if piece]
        self.segments: dict[Part, list[Segment]] = {
            part: [segment for holder in holders for segment in self._cuts[holder]] for part, holders in sources.items()
        }
        # The same uncut: one for each holder, whose segments lie in a row.
        self.stretches: dict[Part, list[Segment]] = {
            part: [self._uncut(holder) for holder in holders] for part, holders in sources.items()
        }

    def pieces_of(self, rank: int) -> list[int]:
        return [index for index, piece in enumerate(self.pieces) if piece.rank == rank]

    def _uncut(self, holder: Holder) -> Segment:
        return Segment(holder.number, holder.box, self._cuts[holder][0].start, self._cuts[holder][-1].end)

    def _pack(self, rank: int, itemsize: int, holders: Iterator[Holder]) -> Iterator[Piece]:
        self.size += -self.size % ALIGNMENT
        segments: list[Segment] = []
        for holder in holders:
            for box in holder.box.cut(self._piece_size // itemsize):
                end = self.size + box.size * itemsize
                if segments and end - segments[0].start > self._piece_size:
                    yield Piece(rank, itemsize, segments)
                    segments = []
                segments.append(Segment(holder.number, box, self.size, end))
                self._cuts[holder].append(segments[-1])
                self.size = end
        yield Piece(rank, itemsize, segments)
