"""Finds the gaps in a structured dtype. In a view such as `table[["x", "z"]]` they hold the fields left out."""

import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Extents: TypeAlias = tuple[tuple[int, int], ...]


def extents_between_gaps(dtype: np.dtype[Any]) -> Extents | None:
    """The offset and size of each run of bytes that belongs to an element; None if all of them do."""
    return None if dtype.names is None else _extents(dtype)


@functools.lru_cache(maxsize=256)
def _extents(dtype: np.dtype[Any]) -> Extents | None:
    if (covered := _covered(dtype)).all():
        return None
    edges = np.flatnonzero(np.diff(covered, prepend=False, append=False)).reshape(-1, 2).tolist()
    return tuple((start, end - start) for start, end in edges)


def _covered(dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    if dtype.subdtype is not None:
        return np.tile(_covered(dtype.base), math.prod(dtype.shape))
    if dtype.fields is None or dtype.kind != "V":  # a number may have fields too, and is still all of its bytes
        return np.ones(dtype.itemsize, bool)
    covered = np.zeros(dtype.itemsize, bool)
    for field, offset, *_ in dtype.fields.values():
        covered[offset : offset + field.itemsize] |= _covered(field)
    return covered
