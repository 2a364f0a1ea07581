"""Describes what a publisher's ranks hold, and what a subscriber asks for. No I/O."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from .._base.values import printable
from .boxes import Box

Path: TypeAlias = tuple[str | int | tuple[int], ...]  # keys of mappings, and (index,) for sequences
PLAIN_VALUE = "plain value"  # the dtype of a leaf that is no array


def show(path: Path) -> str:
    return printable("".join(f"[{step[0] if isinstance(step, tuple) else step!r}]" for step in path))


class Part(NamedTuple):
    """What one process holds of one leaf."""

    path: Path
    dtype: str
    itemsize: int
    shape: tuple[int, ...]  # of the whole
    box: Box
    is_tensor: bool = False
    tied_to: int | None = None  # an earlier part in the same memory

    @property
    def form(self) -> str:
        return "a plain value" if self.dtype == PLAIN_VALUE else f"{self.dtype} of shape {self.shape}"


class Request(NamedTuple):
    """What a subscriber asks for. Those with equal requests form a cohort, and pass updates on to each other."""

    parts: list[Part] | None  # None for all that is published
    strict: bool

    @classmethod
    def of(cls, parts: Sequence[Part], strict: bool) -> "Request":
        """Leave out what does not affect the bytes: the order of the parts, their library, and which are tied."""
        return cls(sorted(set(map(bare, parts)), key=repr), strict)

    @property
    def cohort(self) -> str:
        return xxhash.xxh3_64_hexdigest(encode(self))


def bare(part: Part) -> Part:
    return part._replace(is_tensor=False, tied_to=None)


encode = msgspec.msgpack.Encoder().encode
decode_parts = msgspec.msgpack.Decoder(list[Part]).decode
decode_request = msgspec.msgpack.Decoder(Request).decode


class Holder(NamedTuple):
    rank: int
    number: int  # of the part, among that rank's. Of tied parts it is the first.
    box: Box


class _Index(NamedTuple):
    """The distinct boxes that are held of one leaf."""

    holders: dict[Box, Holder]
    boxes: list[Box]  # in index order
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class Manifest:
    """The parts of all of a publisher's ranks. Raises `ValueError` unless they agree about each leaf."""

    def __init__(self, encoded: Sequence[bytes]) -> None:
        self.encoded = list(encoded)
        self.digest = xxhash.xxh3_64_intdigest(b"".join(encoded))
        self.leaves: dict[Path, Part] = {}  # each as a whole
        self._holders: dict[Path, list[Holder]] = {}
        self._indexes: dict[Path, _Index] = {}
        for rank, parts in enumerate(map(decode_parts, encoded)):
            for number, part in enumerate(parts):
                first = self.leaves.setdefault(part.path, part._replace(box=Box.whole(part.shape), tied_to=None))
                holders = self._holders.setdefault(part.path, [])
                if (first.dtype, first.shape) != (part.dtype, part.shape):
                    raise ValueError(
                        f"state{show(part.path)} is {first.form} on rank {holders[0].rank}, but {part.form} on rank "
                        f"{rank}. Give each rank's part of a larger array as an aiocoll.Shard."
                    )
                holders.append(Holder(rank, number if part.tied_to is None else part.tied_to, part.box))

    def check_complete(self) -> None:
        """Raise `ValueError` unless the ranks together hold every element."""
        for part in self.leaves.values():
            list(self.sources(part.path, part.box))

    def sources(self, path: Path, box: Box) -> Iterator[Holder]:
        """Yield disjoint boxes that make up this one, each with a rank that holds it."""
        holders, held, starts, ends = self._index(path)
        near = np.flatnonzero(((starts < box.ends) & (ends > box.offset)).all(1))
        found, missing = _cover(box, tuple(held[index] for index in near))
        for source, overlap in found:
            yield holders[source]._replace(box=overlap)
        if missing:
            advice = "Pass the group of all the ranks that hold a part, as in pool.publisher(name, group=group)."
            who = "no rank holds" if len(self.encoded) > 1 else "this process does not hold"
            raise ValueError(f"state{show(path)} is incomplete: {who} its elements {missing[0]}. {advice}")

    def _index(self, path: Path) -> _Index:
        if path not in self._indexes:
            # Of ranks with the same box the first counts, as in DDP, whose ranks' buffers may differ.
            holders = {holder.box: holder for holder in reversed(self._holders[path])}
            held = sorted(holders)
            starts = np.array([box.offset for box in held], np.int64)
            self._indexes[path] = _Index(holders, held, starts, np.array([box.ends for box in held], np.int64))
        return self._indexes[path]

    def select(self, request: Request) -> list[Part]:
        """Return the parts that answer a request. Raises `ValueError`, with a path, if this state does not fit it."""
        if request.parts is None:
            return list(map(bare, self.leaves.values()))
        wanted = dict.fromkeys(part.path for part in request.parts)
        lacking = [path for path in wanted if path not in self.leaves]
        surplus = [path for path in self.leaves if path not in wanted]
        if (lacking and surplus) or (request.strict and (lacking or surplus)):
            sides = ("into", lacking, "not published"), ("state", surplus, "published, but not in into")
            problems = [f"{_list(name, paths)} {verdict}" for name, paths, verdict in sides if paths]
            advice = _find_prefix(lacking, surplus) if lacking and surplus else " If that is meant, pass strict=False."
            raise ValueError(f"the published state does not fit into: {', and '.join(problems)}.{advice}")
        parts = [part for part in request.parts if part.path in self.leaves]
        for part in parts:
            if (leaf := self.leaves[part.path]).form != part.form:
                advice = ""
                if leaf.shape == part.shape and PLAIN_VALUE not in (leaf.dtype, part.dtype):
                    advice = ". Convert it, or publish with dtype="
                elif len(leaf.shape) == len(part.shape) > 0:
                    advice = ". Build the same model on both sides, or give a slice as an aiocoll.Shard"
                raise ValueError(f"into{show(part.path)} is {part.form}, but it is published as {leaf.form}{advice}")
        return parts


@functools.lru_cache(maxsize=256)  # since a model's layers are cut alike
def _cover(box: Box, held: tuple[Box, ...]) -> tuple[list[tuple[Box, Box]], list[Box]]:
    """Return the boxes that are used, each with what is taken from it, and what is then still missing."""
    found, missing = [], [box] * bool(box.size)
    for source in held:
        rest: list[Box] = []
        for each in missing:
            if overlap := each.overlap(source):
                found.append((source, overlap))
            rest += each.without(overlap) if overlap else [each]
        missing = rest
    return found, missing


def _find_prefix(lacking: Sequence[Path], surplus: Sequence[Path]) -> str:
    own, *others = (".".join(map(str, path)) for path in (lacking[0], *surplus))
    for shorter, longer in (sorted((own, other), key=len) for other in others):
        if longer.endswith(f".{shorter}"):
            return f" One side has {printable(longer.removesuffix(f'.{shorter}'))!r} before its names."
    return ""


def _list(name: str, paths: Sequence[Path]) -> str:
    return f"{name}{show(paths[0])} " + (f"and {len(paths) - 1} more are" if len(paths) > 1 else "is")
