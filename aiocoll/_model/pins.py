"""Keeps the memory under arrays from being freed, closed or resized while something else uses it."""

from typing import Any

from .._engine import Pins
from .arrays import is_storage, owner_of, stand_in_for


def pin(arrays: Any, pins: Pins | None = None) -> Pins:
    """Add an array, or a list of them, to `pins` or to new ones. They hold until they are dropped."""
    pins = Pins() if pins is None else pins
    for array in arrays if type(arrays) is list else (arrays,):
        if (owner := owner_of(array)) is not None:
            pins.add_storage(owner, stand_in_for) if is_storage(owner) else pins.add_buffer(owner)
    return pins
