"""Reads a state out of the user's objects and arrays, and fills them in place with another rank's."""

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._model.arrays import as_array, form_of, is_cupy, is_tensor
from .._model.cuda import import_cupy, on_device
from .._model.operands import check_output
from .._model.states.layout import MAX_NESTING


def read(value: Any, path: str = "state", depth: int = 0) -> Any:
    """Raises `TypeError` for a value that could not be filled in place."""
    if depth > MAX_NESTING:
        raise ValueError(f"the state is nested more than {MAX_NESTING} deep, or contains itself")
    if accessors := _accessors(value):
        return accessors[0]()
    if isinstance(value, Mapping):
        return {key: read(each, f"{path}[{key!r}]", depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [read(each, f"{path}[{index}]", depth + 1) for index, each in enumerate(value)]
    if not _is_array(value):
        raise TypeError(
            f"{path} is of type {type(value).__name__}, which cannot be filled in place. Keep it in an array, such as "
            "numpy.array(0), or in an object with state_dict() and load_state_dict()."
        )
    check_output(array := as_array(value, path), path)
    return array.data if isinstance(value, np.ndarray) else value


def fill(value: Any, given: Any, path: str = "state") -> None:
    """Raises `ValueError` if the other rank's state is of another make."""
    if accessors := _accessors(value):
        try:
            accessors[1](given)
        except Exception as error:
            error.add_note(f"aiocoll was loading {path} with the job's state.")
            raise
    elif isinstance(value, Mapping):
        _require_alike(path, _show_keys(value), _show_keys(given) if type(given) is dict else _show(given))
        for key, each in value.items():
            fill(each, given[key], f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        _require_alike(path, f"a list of {len(value)}", _show(given))
        for index, each in enumerate(value):
            fill(each, given[index], f"{path}[{index}]")
    else:
        _require_alike(path, _show(value), _show(given))
        _copy(value, given)


def _accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict, value.load_state_dict
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    generators: Any = np.random.RandomState, getattr(sys.modules.get("torch"), "Generator", ())
    if isinstance(value, generators):
        return value.get_state, value.set_state
    return None


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or is_cupy(value)


def _copy(target: Any, source: Any) -> None:
    if is_tensor(target):
        target.detach().copy_(source.detach())
    elif is_cupy(target):
        with on_device(target.data.device_id):
            target[...] = import_cupy().asarray(source)
    else:
        target[...] = source


def _show(value: Any) -> str:
    if _is_array(value):
        return f"{'a tensor' if is_tensor(value) else 'an array'} {form_of(as_array(value, 'it'))}"
    return f"a list of {len(value)}" if type(value) is list else f"a {type(value).__name__}"


def _show_keys(mapping: Mapping[Any, Any]) -> str:
    return f"a dict with the keys {', '.join(sorted(map(repr, mapping)))}"


def _require_alike(path: str, own: str, given: str) -> None:
    if own != given:
        raise ValueError(f"{path} is {own} on this rank, but {given} in the job: every rank must build the same state")
