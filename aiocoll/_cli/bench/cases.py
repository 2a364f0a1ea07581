"""The arrays, the call and the right answer for each collective that `aiocoll bench` times."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._api.group import Group
from ..._model import collectives
from ..._model.arrays import as_array
from ..._model.collectives import ALL_REDUCE, BARRIER, RECV, SEND, Payload
from ..._model.operands import reduction

# Every collective but the scans, and those of objects and of membership. A send is timed together with its receive.
COLLECTIVES = {
    "send_recv" if each is SEND else name: each
    for name, each in collectives.COLLECTIVES.items()
    if each is BARRIER or (each.payload is Payload.ARRAYS and each is not RECV and not each.prefix)
}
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
    """Look a dtype up. Raises `TypeError` or `ValueError` unless it exists and has the reduction."""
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
    """Build a call to time, with root 0. Its size is rounded down to whole elements and equal blocks, but not to 0."""
    rank, size, collective = group.rank, group.size, COLLECTIVES[name]
    blocks = size if collective.has_blocks else 1
    count = 0 if collective is BARRIER else max(1, nbytes // dtype.itemsize // blocks)

    def period(of: int) -> NDArray[Any]:
        # Small whole numbers of both signs: sums and products are then exact in any order, even in bfloat16.
        values = (-1, 1) if op == "prod" else (-2, -1, 0, 1, 2)
        return np.random.default_rng(of).choice(values, _PERIOD).astype(dtype)

    def tile(values: NDArray[Any], length: int, start: int = 0) -> NDArray[Any]:
        return np.tile(np.roll(values, -start), length // _PERIOD + 1)[:length]

    def reduced() -> NDArray[Any]:
        total: NDArray[Any] = _UFUNCS[op].reduce(np.stack([period(other) for other in range(size)]), dtype=dtype)
        return (total / size).astype(dtype) if op == "avg" else total

    def expected() -> NDArray[Any]:
        start = rank * count * collective.scatters
        if rank and collective.rooted and (collective.gathers or collective.reduces):  # only the root gets a result
            return out if collective.gathers else tile(period(rank), count)
        if collective.gathers:
            return np.concatenate([tile(period(other), count, start) for other in range(size)])
        return tile(reduced() if collective.reduces else period(before if collective is SEND else 0), count, start)

    def is_right() -> bool:
        if op == "avg" and collective.reduces:  # the one result that is rounded
            return bool(np.allclose(out.astype(np.complex64), expected().astype(np.complex64), rtol=2**-6, atol=1e-6))
        return np.array_equal(out, expected())

    def send_and_receive() -> Awaitable[Any]:
        return asyncio.gather(group.recv(out, before), group.send(x, after))

    after, before, share = (rank + 1) % size, (rank - 1) % size, (size - 1) / size
    x = out = tile(period(rank), count * (size if collective.scatters else 1))
    if collective.has_blocks or collective is SEND:
        out = np.zeros(count * (size if collective.gathers else 1), dtype)
    options: dict[str, Any] = {"out": out} if collective.has_blocks else {}
    options |= {"op": op} if collective.reduces else {}
    arrays = [] if collective is BARRIER else [x]
    call = send_and_receive if collective is SEND else functools.partial(getattr(group, name), *arrays, **options)
    bus_factor = 2 * share if collective is ALL_REDUCE else share if collective.has_blocks else 1
    return Case(call, is_right, x, count * blocks * dtype.itemsize, bus_factor)
