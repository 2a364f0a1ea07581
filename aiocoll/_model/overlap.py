"""Finds which of many NumPy views share memory, without comparing each with each."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

_EFFORT = 100_000  # the exact question is NP-hard

_Extent = tuple[int, int, int]  # a start, an end, and the view's number


def place_of(view: Any) -> tuple[object, ...]:
    """Return what is equal for views of the very same elements."""
    return view.ctypes.data, view.shape, view.strides, view.dtype.isnative


def shares_memory(a: Any, b: Any) -> bool:
    return bool(np.may_share_memory(a, b, max_work=_EFFORT))  # type: ignore[arg-type]


def overlapping_pair(views: dict[int, Any]) -> tuple[int, int] | None:
    """Return the numbers of two views that overlap, if any do. None of them may be empty."""
    for crowd in _crowds([(*byte_bounds(view), number) for number, view in views.items()]):
        for suspects in _suspects({number: views[number] for _, _, number in crowd}, math.inf):
            for later, (start, _, number) in enumerate(suspects):
                for _, end, other in suspects[:later]:
                    if end > start and shares_memory(views[number], views[other]):
                        return number, other
    return None


def _crowds(extents: list[_Extent]) -> Iterator[list[_Extent]]:
    """Yield each run of two extents or more that are chained by overlaps."""
    crowd: list[_Extent] = []
    reach = 0
    for extent in sorted(extents):
        if extent[0] >= reach:
            if len(crowd) > 1:
                yield crowd
            crowd = []
        crowd.append(extent)
        reach = max(reach, extent[1])
    if len(crowd) > 1:
        yield crowd


def _suspects(views: dict[int, Any], last_period: float) -> Iterator[list[_Extent]]:
    """Split views that interleave, as a matrix's columns do, by where they lie within a period of their strides."""
    bounds = {number: byte_bounds(view) for number, view in views.items()}
    strides = {
        number: [(abs(step), n) for step, n in zip(view.strides, view.shape, strict=True) if n > 1]
        for number, view in views.items()
    }
    period = math.gcd(*(max((step for step, _ in axes if step % last_period), default=0) for axes in strides.values()))
    if not 0 < period < last_period:
        yield sorted((*bounds[number], number) for number in views)
        return
    origin, extents = min(bounds.values())[0], []
    for number, view in views.items():
        start = (bounds[number][0] - origin) % period
        end = start + view.itemsize + sum(step * (n - 1) for step, n in strides[number] if step % period)
        extents.append((start, end, number) if end <= period else (0, period, number))
    for crowd in _crowds(extents):
        yield from _suspects({number: views[number] for _, _, number in crowd}, period)
