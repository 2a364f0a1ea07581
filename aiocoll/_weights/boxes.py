"""Rectangular parts of an array."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Self:
        return cls((0,) * len(shape), shape)

    def __str__(self) -> str:
        return f"[{', '.join(f'{start}:{end}' for start, end in zip(self.offset, self.ends, strict=True))}]"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(start + length for start, length in zip(self.offset, self.shape, strict=True))

    def within(self, outer: "Box") -> tuple[Any, ...]:
        """Return the index of this box in an array that holds `outer`. It gives a view even where there is no axis."""
        bounds = zip(self.offset, self.ends, outer.offset, strict=True)
        return (*(slice(start - origin, end - origin) for start, end, origin in bounds), ...)

    def overlap(self, other: "Box") -> "Box | None":
        starts, ends = tuple(map(max, self.offset, other.offset)), map(min, self.ends, other.ends)
        shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, shape) if all(length > 0 for length in shape) else None

    def without(self, inner: "Box") -> Iterator["Box"]:
        """Yield boxes that together are the rest of this one."""
        rest = self
        for axis, (start, end) in enumerate(zip(inner.offset, inner.ends, strict=True)):
            sides = rest.span(axis, rest.offset[axis], start), rest.span(axis, end, rest.ends[axis])
            yield from (side for side in sides if side.size)
            rest = rest.span(axis, start, end)

    def cut(self, most: int) -> Iterator["Box"]:
        """Yield boxes of at most so many elements, in index order."""
        if self.size <= most:
            yield self
            return
        axis = next(axis for axis, length in enumerate(self.shape) if length > 1)
        length = self.shape[axis]
        count = -(-length // max(1, most // (self.size // length)))
        for index in range(count):
            start, end = (self.offset[axis] + length * each // count for each in (index, index + 1))
            yield from self.span(axis, start, end).cut(most)

    def span(self, axis: int, start: int, end: int) -> "Box":
        offset, shape = self
        return Box((*offset[:axis], start, *offset[axis + 1 :]), (*shape[:axis], end - start, *shape[axis + 1 :]))
