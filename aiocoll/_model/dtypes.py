"""Element types as plain values, for the objects and states that carry arrays of any type."""

import importlib
import re
import sys
from typing import Any

import numpy as np

from .fields import extents_between_gaps

_FIXED_DTYPE = re.compile(r"[<>|][biufcmMSUV]\d+(\[\w+\])?")
# The usual ones, for speed. NumPy keeps a single object for each.
_BY_NAME = {dtype.str: dtype for dtype in map(np.dtype, "?bBhHiIlLefdFD")}
_NUMBERS = {id(dtype): name for name, dtype in _BY_NAME.items()}


def describe(dtype: np.dtype[Any]) -> object:
    """Describe a dtype in plain values. `dtype.str` alone would lose fields, and calls bfloat16 two bytes of void."""
    if number := _NUMBERS.get(id(dtype)):
        return number
    if dtype.names is not None and dtype.fields is not None:
        fields = [[name, describe(dtype.fields[name][0]), *dtype.fields[name][1:]] for name in dtype.names]
        if not all(isinstance(title, str) for field in fields for title in field[3:]):
            raise TypeError(f"cannot send an array of dtype {dtype}: a field's title must be a str")
        return ["struct", fields, dtype.itemsize, dtype.isalignedstruct]
    if dtype.subdtype is not None:
        return ["subarray", describe(dtype.base), dtype.shape]
    if dtype.type.__module__ == "ml_dtypes":
        return ["ml_dtypes", dtype.type.__name__, dtype.str[0]]
    if dtype.isbuiltin == 2 or not _FIXED_DTYPE.fullmatch(dtype.str):  # 2 marks another library's dtype
        raise TypeError(f"cannot send an array of dtype {dtype}: its elements are not plain bytes of a known type")
    return dtype.str


def build_dtype(description: Any) -> np.dtype[Any]:
    """Invert `describe`. Every leaf is checked, since raw bytes read as objects would be wild pointers."""
    dtype: np.dtype[Any]
    match description:
        case str() if description in _BY_NAME:
            dtype = _BY_NAME[description]
        case str() if _FIXED_DTYPE.fullmatch(description):
            dtype = np.dtype(description)
        case ["struct", list(fields), int(itemsize), bool(aligned)]:
            layout: Any = {
                "names": [field[0] for field in fields],
                "formats": [build_dtype(field[1]) for field in fields],
                "offsets": [field[2] for field in fields],
                "titles": [field[3] if len(field) > 3 else None for field in fields],
                "itemsize": itemsize,
            }
            dtype = np.dtype(layout, align=aligned)
        case ["subarray", base, list(shape)] if all(type(n) is int for n in shape):
            dtype = np.dtype((build_dtype(base), tuple(shape)))
        case ["ml_dtypes", str(name), "<" | ">" | "|" as order]:
            kind = vars(importlib.import_module("ml_dtypes")).get(name)
            if not (isinstance(kind, type) and issubclass(kind, np.generic)):
                raise ValueError(f"ml_dtypes has no dtype {name!r}")
            dtype = np.dtype(kind)
            if dtype.str[0] != order:
                dtype = dtype.newbyteorder()
        case _:
            raise ValueError("an array's dtype is not one that can be sent")
    return dtype


def build_torch_dtype(name: str, of_elements: bool = True) -> tuple[Any, Any]:
    """Return torch, and its dtype of that name. Quantized elements are refused, being more than their bytes."""
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or (of_elements and name.startswith("q")):
        raise ValueError(f"unknown tensor dtype {name!r}")
    return torch, dtype


def with_blank_gaps(array: Any) -> Any:
    """Return the array, or a copy with its elements' gaps zeroed: they may hold fields not meant to be sent."""
    if extents_between_gaps(array.dtype) is None:
        return array
    copy = np.zeros(array.shape, array.dtype)
    copy[...] = array
    return copy
