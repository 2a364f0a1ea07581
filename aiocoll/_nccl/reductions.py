"""How each reduction of each dtype is put in terms that NCCL has. Arrays here are flat and contiguous."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# The bits of infinity: any larger magnitude is a NaN.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000, "float64": 0x7FF0_0000_0000_0000}
_FOLDS = {"band": "bitwise_and", "bor": "bitwise_or", "bxor": "bitwise_xor", "prod": "multiply"}
_ON_BOOL = {"sum": "max", "max": "max", "bor": "max", "prod": "min", "min": "min", "band": "min"}


class Recipe(NamedTuple):
    """Reduce `encode(x)` as NCCL's `dtype` with NCCL's `op`; `decode` of that has the bits of the result.

    Without them the array is reduced as it is. With `fold`, a ufunc's name, NCCL only gathers and CuPy reduces.
    """

    dtype: str = ""
    op: str = ""
    itemsize: int = 0
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    fold: str = ""


def _as(dtype: str, op: str, *coding: Callable[[Any], Any]) -> Recipe:
    itemsize = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
    return Recipe(f"NCCL_{dtype.upper()}", f"NCCL_{op.upper()}", itemsize, *coding)  # type: ignore[arg-type]


@functools.cache
def recipe_for(dtype: str, op: str, size: int) -> Recipe:
    if op == "avg" and size == 1:  # before 2.29.7, NCCL's average of one rank leaves the last elements unwritten
        op = "sum"
    if dtype == "bool":
        if op == "bxor":  # a sum keeps its parity when it wraps
            return _as("uint8", "sum", lambda x: x.astype("uint8"), lambda x: x & 1)
        return _as("uint8", _ON_BOOL[op])
    if op in ("band", "bor", "bxor") or (op == "prod" and dtype.startswith("complex")):
        return Recipe(fold=_FOLDS[op])
    if dtype.startswith("complex"):
        return _as("float32" if dtype == "complex64" else "float64", op)
    if dtype in ("int16", "uint16"):
        return _as("int32", op, lambda x: x.astype("int32"), lambda x: x.astype(dtype))
    if dtype in _INFINITY and op in ("min", "max"):
        return _by_order(dtype, op)
    return _as(dtype, op)


def _by_order(dtype: str, op: str) -> Recipe:
    """Reduce floats as integers that sort alike, with NaN as the winner, since NCCL's min and max drop NaN."""
    width = 16 if dtype == "bfloat16" else np.dtype(dtype).itemsize * 8
    bits, wire, magnitude = f"int{width}", f"int{max(width, 32)}", 2 ** (width - 1) - 1
    winner = magnitude if op == "max" else ~magnitude  # both decode to a NaN

    def flip(x: Any) -> Any:
        """Flip the negative floats, which sort backwards. It is its own inverse."""
        return x ^ ((x >> (width - 1)) & magnitude)

    def encode(x: Any) -> Any:
        x = x.view(bits)
        nan = (_INFINITY[dtype] - (x & magnitude)) >> (width - 1)  # all ones for a NaN, else zero
        return ((flip(x) & ~nan) | (nan & winner)).astype(wire, copy=False)

    return _as(wire, op, encode, lambda x: flip(x.astype(bits, copy=False)))
