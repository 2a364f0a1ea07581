"""Numbers, alone or in a list or a dict, as the calls on arrays also take them.

They travel as objects and are reduced as Python would, so one rank's 0 goes with another's 0.5, and no integer wraps.
"""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.values import choice
from .arrays import Array, is_cupy, is_jax, is_random_key, is_tensor
from .collectives import REDUCTIONS
from .cuda import to_host
from .operands import key_of
from .spec import Key

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: a if a < b or a != a else b,  # so that a NaN is never lost
    "max": lambda a, b: a if a > b or a != a else b,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}
_IDENTITIES = {"sum": 0, "prod": 1, "min": np.inf, "max": -np.inf, "band": -1, "bor": 0, "bxor": 0}


def is_number(x: Any) -> bool:
    if isinstance(x, np.generic):
        return x.dtype.kind in "biufc" or type(x).__module__ == "ml_dtypes"
    return isinstance(x, int | float | complex)


def _is_scalar_array(x: Any) -> bool:
    if type(x) is np.ndarray:
        return not x.ndim and is_number(x[()])
    return (is_tensor(x) or is_cupy(x) or (is_jax(x) and not is_random_key(x))) and not x.ndim


class Numbers(NamedTuple):
    """A call's numbers, in an order that all ranks share. A 0-d array beside one counts as a number too."""

    source: Any  # a copy, since the caller's container may change
    keys: tuple[Key, ...] | None
    given: list[Any]

    @classmethod
    def of(cls, x: Any) -> "Numbers | None":
        if is_number(x):
            return cls(x, None, [x])
        items = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else ()
        if not (all(is_number(each) or _is_scalar_array(each) for each in items) and any(map(is_number, items))):
            return None
        given = [each if is_number(each) else (to_host(each) if is_cupy(each) else each).item() for each in items]
        if not isinstance(x, Mapping):
            return cls(x if isinstance(x, tuple) else [], tuple(range(len(x))), given)
        named = dict(zip((key_of(key, "x") for key in x), given, strict=True))
        keys = tuple(sorted(named, key=lambda key: (isinstance(key, str), key)))
        return cls(copy.copy(x) if isinstance(x, dict) else dict(x), keys, [named[key] for key in keys])

    @property
    def values(self) -> list[Any]:
        return list(map(_plain, self.given))

    def check(self, op: Any) -> str:
        """Return the name of a reduction that these numbers have."""
        name = choice(op, "op", REDUCTIONS)
        for value in self.values:
            try:
                _OPERATORS[name](value, value)
            except TypeError:
                raise TypeError(f"op {name!r} is not defined for a {type(value).__name__}") from None
        return name

    def reduced(self, op: str, by_rank: Sequence[list[Any]]) -> Any:
        """Reduce the ranks' `values` in rank order, into a container and types like this rank's own."""
        if not by_rank:
            return self.rebuilt([_identity_of(op, given) for given in self.given])
        totals = [functools.reduce(_OPERATORS[op], column) for column in zip(*by_rank, strict=True)]
        return self.rebuilt([total / len(by_rank) for total in totals] if op == "avg" else totals)

    def rebuilt(self, values: list[Any]) -> Any:
        values = list(map(_like, self.given, values))
        if self.keys is None:
            return values[0]
        if isinstance(self.source, dict):
            new, named = copy.copy(self.source), dict(zip(self.keys, values, strict=True))
            for key in new:
                new[key] = named[key_of(key, "x")]
            return new
        return getattr(self.source, "_make", tuple if isinstance(self.source, tuple) else list)(values)


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def _like(given: Any, value: Any) -> Any:
    """Give a result the NumPy type of this rank's number, unless that cannot hold it."""
    if not isinstance(given, np.generic):
        return value
    limits = np.iinfo(given.dtype) if isinstance(given, np.integer) else None
    if type(value) is not type(given.item()) or (limits and not limits.min <= value <= limits.max):
        return value
    with np.errstate(over="ignore"):
        narrow = given.dtype.type(value)
    return narrow if np.isfinite(narrow) or not np.isfinite(value) else value


def _identity_of(op: str, given: Any) -> Any:
    if isinstance(given, np.generic):
        return _identity(op, given.dtype).item()
    if isinstance(given, bool) and op in ("min", "max", "band", "bor", "bxor"):
        return op in ("min", "band")
    return _IDENTITIES[op] + (0 if isinstance(given, int) else type(given)(0))


def identity_like(array: Array, op: str) -> Array:
    """Return what a reduction of no arrays like this one gives. It takes the memory of one element."""
    if array.dtype == "bfloat16":  # which NumPy may lack
        element = (_identity(op, np.dtype("float32")).view("uint32") >> 16).astype("uint16")
    else:
        element = _identity(op, np.dtype(array.dtype))
    return Array(None, np.broadcast_to(element, array.data.shape), array.dtype)


def _identity(op: str, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "b":
        return np.array(op in ("prod", "min", "band"))
    if dtype.kind in "iu" and op in ("min", "max"):
        return np.array(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min, dtype)
    return np.array(_IDENTITIES[op]).astype(dtype)
