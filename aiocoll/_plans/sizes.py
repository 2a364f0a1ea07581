"""Sizes that stand for a whole class, so that one plan serves every call in it.

A `Size` is an integer, the largest of its class, and an algorithm is chosen and its memory reserved by that. Sums,
differences and multiples of sizes also keep their formula, from which the engine finds each call's own offsets and
lengths. Any other arithmetic gives a plain integer, which must not end up in a span.
"""

import itertools
from typing import NamedTuple


class Mark(NamedTuple):
    """Where `part` starts, if a call's size number `size` is cut into `parts` at multiples of `unit`."""

    size: int
    part: int = 1
    parts: int = 1
    unit: int = 1


Terms = dict[Mark | None, int]  # each mark's factor, and under None a constant


class Size(int):
    terms: Terms

    def __new__(cls, largest: int, terms: Terms) -> "Size":
        size = super().__new__(cls, largest)
        size.terms = {mark: factor for mark, factor in terms.items() if factor}
        return size

    def __add__(self, other: int) -> "Size":
        ours, theirs = self.terms, terms_of(other)
        return Size(int(self) + int(other), {mark: ours.get(mark, 0) + theirs.get(mark, 0) for mark in ours | theirs})

    def __mul__(self, factor: int) -> "Size":
        if isinstance(factor, Size):
            raise TypeError("the product of two sizes has no formula")
        return Size(int(self) * factor, {mark: each * factor for mark, each in self.terms.items()})

    def __sub__(self, other: int) -> "Size":
        return self + other * -1

    def __rsub__(self, other: int) -> "Size":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


def terms_of(value: int) -> Terms:
    return value.terms if isinstance(value, Size) else {None: value}


def whole_size(number: int, largest: int) -> Size:
    """Return the call's size of this number."""
    return Size(largest, {Mark(number): 1})


def block_sizes(first: int, blocks: int, largest: int) -> tuple[int, ...]:
    """Return the lengths of blocks whose ends are the call's sizes from number `first` on."""
    ends = [whole_size(first + block, (block + 1) * largest) for block in range(blocks)]
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))


def start_of(count: int, part: int, parts: int, unit: int) -> int:
    """Return where a part starts. Parts begin at multiples of `unit`, and are as even as that allows."""
    if part in (0, parts):
        return count if part else 0
    units, longer = divmod(-(-int(count) // unit), parts)
    start = min(int(count), unit * (part * units + min(part, longer)))
    if not isinstance(count, Size):
        return start
    match list(count.terms.items()):
        case [(Mark(number, 1, 1, 1), 1)]:
            return Size(start, {Mark(number, part, parts, unit): 1})
    raise TypeError("only a whole size can be cut")
