"""Keeps the memory under arrays from being freed, closed or resized while something else uses it."""

from typing import Any

from numpy import ndarray

from .._engine import Pins
from .arrays import is_storage, owner_of, stand_in_for


def pin(*values: Any, pins: Pins | None = None) -> Pins:
    """Add arrays, or lists of them, to `pins` or to new ones. They hold until they are dropped."""
    pins = Pins() if pins is None else pins
    for value in values:
        for array in value if type(value) is list else (value,):
            if type(array) is ndarray and array.base is None:  # the usual case, in which NumPy guards the memory
                continue
            if (owner := owner_of(array)) is not None:
                pins.add_storage(owner, stand_in_for) if is_storage(owner) else pins.add_buffer(owner)
    return pins
