"""Checks the arrays of a call: that outputs can be written, that shapes and counts fit, and what overlaps what."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .. import _engine
from .._base.values import choice, integer
from .arrays import Array, as_array, form_of, geometry, is_writable
from .collectives import REDUCTIONS
from .overlap import overlapping_pair, place_of, shares_memory
from .spec import Form, Key, Shape


class Bundle(NamedTuple):
    """One array, or those of a list or dict in an order that all ranks share."""

    arrays: list[Array]
    keys: tuple[Key, ...] | None = None
    ties: tuple[tuple[Key, Key], ...] = ()

    @property
    def forms(self) -> tuple[Form, ...]:
        return tuple(map(form_of, self.arrays))

    @property
    def numel(self) -> int:
        return sum(array.data.size for array in self.arrays)


def bundle(x: Any, name: str) -> Bundle:
    if not isinstance(x, list | tuple | Mapping):
        return Bundle([as_array(x, name)])
    items, numbers = [], []
    for key, value in x.items() if isinstance(x, Mapping) else enumerate(x):
        if type(value) in (bool, int, float, complex):  # blamed last, since it may be the others that are wrong
            numbers.append(key)
        else:
            items.append((key_of(key, name), as_array(value, f"{name}[{key!r}]")))
    if numbers:
        raise number_among_arrays(f"{name}[{numbers[0]!r}]")
    return sorted_bundle(items)


def number_among_arrays(name: str) -> TypeError:
    return TypeError(f"{name} must be an array, not a number: make it one, or give numbers a call of their own")


def sorted_bundle(items: list[tuple[Key, Array]]) -> Bundle:
    items.sort(key=lambda item: (item[1].dtype, isinstance(item[0], str), item[0]))
    return Bundle([array for _, array in items], tuple(key for key, _ in items))


def key_of(key: Any, name: str) -> Key:
    if not isinstance(key, str | int | np.integer):
        raise TypeError(f"the keys of {name} must be strings or integers, not {type(key).__name__}")
    return str.__str__(key) if isinstance(key, str) else int(key)


def check_outputs(outputs: Bundle, name: str) -> dict[int, int]:
    """Refuse what cannot be written. Returns each array that is the same as an earlier one, by index, with that one."""
    arrays, keys = outputs.arrays, outputs.keys
    if all(array.device is None for array in arrays) and _engine.is_plain([array.data for array in arrays]):
        return {}
    names = [name] if keys is None else [f"{name}[{key!r}]" for key in keys]
    for array, label in zip(arrays, names, strict=True):
        check_output(array, label)
    if len(arrays) == 1:
        return {}
    views = list(map(geometry, arrays))
    first: dict[object, int] = {}
    twins = {}
    for index, (array, view) in enumerate(zip(arrays, views, strict=True)):
        if view.size and (twin := first.setdefault((form_of(array), place_of(view)), index)) != index:
            twins[index] = twin
    if pair := overlapping_pair({index: views[index] for index in first.values()}):
        raise ValueError(f"{names[pair[0]]} and {names[pair[1]]} overlap in memory without being the same array")
    return twins


def without_twins(arrays: Bundle, twins: dict[int, int]) -> Bundle:
    """Drop the repeats of tied arrays, so that tied weights are reduced once."""
    keys = arrays.keys
    if not twins or keys is None:
        return arrays
    kept = [index for index in range(len(keys)) if index not in twins]
    ties = tuple((keys[index], keys[twin]) for index, twin in sorted(twins.items()))
    return Bundle([arrays.arrays[index] for index in kept], tuple(keys[index] for index in kept), ties)


def check_output(array: Array, name: str) -> None:
    if not is_writable(array):
        raise ValueError(
            f"{name} is read-only, and this call writes to it: pass numpy.array({name}), or use out= if it has one"
        )
    data = array.data
    if data.flags.c_contiguous or not data.size:
        return
    extent = data.itemsize
    for stride, length in sorted(zip(map(abs, data.strides), data.shape, strict=True)):
        if length > 1 and stride < extent:
            raise ValueError(f"{name} overlaps itself in memory, as a broadcast or expanded view does: pass a copy")
        extent += stride * (length - 1)


def check_fit(array: Array, name: str, like: Array, *shapes: Shape) -> None:
    if array.dtype != like.dtype:
        raise TypeError(f"{name} must have dtype {like.dtype}, like the call's other array, not {array.dtype}")
    if array.data.shape not in shapes:
        raise ValueError(f"{name} must have shape {shapes[0]}, not {array.data.shape}")


def clashes(block: Array, whole: Array, offset: int | None) -> bool:
    """Whether they overlap, other than by `block` being the very part of `whole` from element `offset` on."""
    part, full = geometry(block), geometry(whole)
    if not shares_memory(part, full):
        return False
    if offset is None or part.dtype.isnative != full.dtype.isnative:
        return True
    if part.flags.c_contiguous and full.flags.c_contiguous:
        return bool(part.ctypes.data != full.ctypes.data + offset * full.itemsize)
    return not _same_place(part, full)


def any_clash(inputs: list[Array], outputs: list[Array], twins: dict[int, int]) -> bool:
    """Whether an input may overlap an output other than its own twin. Tied outputs must come from tied inputs."""
    sources, targets = list(map(geometry, inputs)), list(map(geometry, outputs))
    if not all(_same_place(sources[index], sources[twin]) for index, twin in twins.items()):
        raise ValueError("out holds one array twice, where x holds two different arrays")
    apart = [source for source, target in zip(sources, targets, strict=True) if not _same_place(source, target)]
    reach = [0, 0]
    for (start, end), side in sorted(
        (byte_bounds(view), side) for side, views in enumerate((apart, targets)) for view in views if view.size
    ):
        if start < reach[not side]:
            return True
        reach[side] = max(reach[side], end)
    return False


def _same_place(a: Any, b: Any) -> bool:
    return place_of(a) == place_of(b)


def reduction(op: Any, arrays: Iterable[Array]) -> str:
    name = choice(op, "op", REDUCTIONS)
    for dtype in {array.dtype for array in arrays}:
        if not _engine.can_reduce(dtype, name):
            offered = ", ".join(other for other in REDUCTIONS if _engine.can_reduce(dtype, other))
            raise TypeError(f"op {name!r} is not defined for dtype {dtype}, which has {offered or 'no reductions'}")
    return name


def check_compressible(op: str, arrays: Iterable[Array]) -> None:
    if op not in ("sum", "avg"):
        raise ValueError(f"compress is only for the ops sum and avg, not for {op!r}")
    if others := {array.dtype for array in arrays} - {"float16", "bfloat16", "float32", "float64"}:
        raise TypeError(f"compress is only for floats, not for dtype {min(others)}: reduce that in a call of its own")


def rows_of(array: Array, name: str) -> int:
    if not array.data.ndim:
        raise ValueError(f"{name} is 0-d, and has no axis 0 to cut into blocks")
    return int(array.data.shape[0])


def read_counts(counts: Any, name: str, size: int, total: int | None = None) -> Shape:
    if isinstance(counts, str | bytes | Mapping | set) or not hasattr(counts, "__len__"):
        raise TypeError(f"{name} must be a sequence of integers, not {type(counts).__name__}")
    if len(counts) != size:
        raise ValueError(f"{name} must have one entry for each of the {size} ranks, not {len(counts)}")
    rows = tuple(integer(count, f"each of {name}", 0, 2**62) for count in counts)
    if total is not None and sum(rows) != total:
        raise ValueError(f"{name} add up to {sum(rows)}, but axis 0 has length {total}")
    return rows


def equal_counts(rows: int, name: str, size: int, hint: str) -> Shape:
    if rows % size:
        raise ValueError(f"axis 0 of {name} has length {rows}, which {size} ranks cannot share equally: give {hint}")
    return (rows // size,) * size
