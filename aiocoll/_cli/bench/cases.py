"""The arrays, the call and the right answer for each collective that `aiocoll bench` times."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._api.group import Group
from ..._model.arrays import as_array
from ..._model.operands import reduction

_PERIOD = 251  # a prime, so that a block in the wrong place shows
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


class Case(NamedTuple):
    call: Callable[[], Awaitable[Any]]
    is_right: Callable[[], bool]  # after the first call
    source: NDArray[Any]
    nbytes: int
    bus_factor: float  # bus bandwidth over algorithm bandwidth


def find_dtype(name: str, op: str | None = None) -> np.dtype[Any]:
    """Raises `TypeError` or `ValueError` unless the type exists and has the reduction."""
    if name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401
        except ImportError:
            raise ValueError("bfloat16 needs the package ml_dtypes") from None
    dtype = np.dtype(name)
    if dtype.kind not in "biufc" and name != "bfloat16":
        raise TypeError(f"{name} is not a type of number")
    if op:
        reduction(op, [as_array(np.empty(0, dtype), "dtype")])
    return dtype


def make_case(group: Group, name: str, nbytes: int, dtype: np.dtype[Any], op: str) -> Case:
    """The size is rounded down to whole elements and equal blocks, but never to nothing. Rank 0 is the root."""
    rank, size = group.rank, group.size
    blocks = size if name in ("all_gather", "gather", "scatter", "reduce_scatter", "all_to_all") else 1
    count = 0 if name == "barrier" else max(1, nbytes // dtype.itemsize // blocks)

    def period(of: int) -> NDArray[Any]:
        # Small whole numbers of both signs: sums and products are then exact in any order, even in bfloat16.
        values = (-1, 1) if op == "prod" else (-2, -1, 0, 1, 2)
        return np.random.default_rng(of).choice(values, _PERIOD).astype(dtype)

    def tile(values: NDArray[Any], length: int, start: int = 0) -> NDArray[Any]:
        return np.tile(np.roll(values, -start), length // _PERIOD + 1)[:length]

    def reduced() -> NDArray[Any]:
        total: NDArray[Any] = _UFUNCS[op].reduce(np.stack([period(other) for other in range(size)]), dtype=dtype)
        return (total / size).astype(dtype) if op == "avg" else total

    def joined(start: int) -> NDArray[Any]:
        return np.concatenate([tile(period(other), count, start) for other in range(size)])

    x = tile(period(rank), count if "gather" in name else count * blocks)
    out = x if name in ("all_reduce", "broadcast", "reduce") else np.zeros(count, dtype)
    if name in ("all_gather", "gather", "all_to_all"):
        out = np.zeros(count * size, dtype)
    after, before, share = (rank + 1) % size, (rank - 1) % size, (size - 1) / size
    table: dict[str, tuple[Callable[[], Awaitable[Any]], Callable[[], NDArray[Any]], float]] = {
        "all_reduce": (lambda: group.all_reduce(x, op), lambda: tile(reduced(), count), 2 * share),
        "broadcast": (lambda: group.broadcast(x), lambda: tile(period(0), count), 1),
        "reduce": (lambda: group.reduce(x, 0, op), lambda: tile(period(rank) if rank else reduced(), count), 1),
        "all_gather": (lambda: group.all_gather(x, out=out), lambda: joined(0), share),
        "gather": (lambda: group.gather(x, out=out), lambda: out if rank else joined(0), share),
        "scatter": (lambda: group.scatter(whole, out=out), lambda: tile(period(0), count, rank * count), share),
        "reduce_scatter": (
            lambda: group.reduce_scatter(x, op, out=out),
            lambda: tile(reduced(), count, rank * count),
            share,
        ),
        "all_to_all": (lambda: group.all_to_all(x, out=out), lambda: joined(rank * count), share),
        "send_recv": (
            lambda: asyncio.gather(group.recv(out, before), group.send(x, after)),
            lambda: tile(period(before), count),
            1,
        ),
        "barrier": (group.barrier, lambda: out, 0),
    }
    whole = None if rank else x
    call, expected, factor = table[name]

    def is_right() -> bool:
        if op == "avg" and "reduce" in name:  # the one result that is rounded
            return bool(np.allclose(out.astype(np.complex64), expected().astype(np.complex64), rtol=2**-6, atol=1e-6))
        return np.array_equal(out, expected())

    return Case(call, is_right, x, count * blocks * dtype.itemsize, factor)
