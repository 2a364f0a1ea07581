"""Finds the gaps in a structured dtype. In a view such as `table[["x", "z"]]` they hold the fields left out."""

import functools
import math
from typing import Any, TypeAlias

import numpy as np

Extents: TypeAlias = tuple[tuple[int, int], ...]


def extents_between_gaps(dtype: np.dtype[Any]) -> Extents | None:
    """Return the offset and size of each run of an element's own bytes, or None if it has no gaps."""
    return None if dtype.names is None else _extents(dtype)


@functools.lru_cache(maxsize=256)
def _extents(dtype: np.dtype[Any]) -> Extents | None:
    parts: list[tuple[int, int]] = []
    if dtype.subdtype is not None and (inner := _extents(dtype.base)) is not None:
        step = dtype.base.itemsize
        parts = [(i * step + at, size) for i in range(math.prod(dtype.shape)) for at, size in inner]
    elif dtype.fields is not None and dtype.kind == "V":  # a number may have fields too, and is still all its bytes
        for field, offset, *_ in dtype.fields.values():
            inner = _extents(field)
            parts += [(offset, field.itemsize)] if inner is None else [(offset + at, size) for at, size in inner]
    else:
        return None
    runs: list[list[int]] = []
    for at, size in sorted(parts):
        if runs and at <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], at + size)
        else:
            runs.append([at, at + size])
    if sum(end - start for start, end in runs) == dtype.itemsize:
        return None
    return tuple((start, end - start) for start, end in runs)
