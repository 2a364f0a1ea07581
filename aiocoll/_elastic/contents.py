"""What a job's state may hold, and how to read that out as a tree of values that can be sent and saved."""

import collections
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from .._model import states
from .._model.arrays import as_array, form_of, is_array, is_tensor
from .._model.operands import check_output
from .._model.states.layout import MAX_NESTING, PLAIN
from .._weights.shards import is_dtensor
from . import dtensors

SEQUENCES = (list, tuple, collections.deque)
OBJECT, _PLAIN_VALUE = "an object with a state", "a plain value"
_COPIED_KEYS = {"state", "param_groups"}, {"base_lrs", "last_epoch"}  # of an optimizer's state_dict(), a scheduler's


def check(state: Any) -> int:
    """Refuse now a state that would fail when the first newcomer comes. Returns its size in bytes."""
    values = list(walk(state))
    held = [found[0]() for _, value in values if (found := accessors(value))]
    lacking = [
        keys for keys in _COPIED_KEYS if not any(isinstance(each, dict) and keys <= each.keys() for each in held)
    ]
    for path, value in values:
        if is_array(value) and not is_dtensor(value):
            check_output(as_array(value, path), path)
        elif isinstance(value, dict) and any(keys <= value.keys() for keys in lacking):
            raise TypeError(f"{path} is a state_dict(), which training does not update: give the object itself")
    return states.pack(read(state), from_gpu=True).nbytes


def walk(value: Any, path: str = "state", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the value and all that it contains, with their paths. Objects are not opened; plain items are skipped."""
    check_depth(depth)
    yield path, value
    if accessors(value):
        return
    if (items := children_of(value)) is not None or isinstance(items := value, Mapping):
        for key, each in items.items():
            yield from walk(each, f"{path}[{key!r}]", depth + 1)
    elif isinstance(value, SEQUENCES) and not PLAIN.issuperset(map(type, value)):
        for index, each in enumerate(value):
            if type(each) not in PLAIN:
                yield from walk(each, f"{path}[{index}]", depth + 1)


def read(value: Any, depth: int = 0) -> Any:
    """Return the value as a tree, with each object's state in place of the object. Arrays are not copied."""
    if type(value) in PLAIN:
        return value
    check_depth(depth)
    if found := accessors(value):
        return found[0]()
    if (children := children_of(value)) is not None:
        return read(children, depth)
    if isinstance(value, Mapping):
        items = {key: read(each, depth + 1) for key, each in value.items()}
        return collections.Counter(items) if type(value) is collections.Counter else items
    if isinstance(value, SEQUENCES):
        return like(value, [read(each, depth + 1) for each in value])
    return as_array(value, "an array in the state").data if isinstance(value, np.ndarray) else value


def children_of(value: Any) -> dict[Any, Any] | None:
    """Return what a node of JAX's trees holds, by name, unless it is a leaf or one of Python's own containers."""
    if (jax := sys.modules.get("jax")) is None or value is None or isinstance(value, (MutableMapping, *SEQUENCES)):
        return None
    if jax.tree_util.all_leaves([value]):
        return None
    found, _ = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
    return {_name_of(key): child for (key,), child in found}


def structures_of(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the structure of each of JAX's nodes in a `walk`, which includes its static fields."""
    return {path: _structure_of(each) for path, each in values if not accessors(each) and children_of(each) is not None}


def _structure_of(node: Any) -> Any:
    return sys.modules["jax"].tree_util.tree_structure(node, is_leaf=lambda each: each is not node)


def _name_of(key: Any) -> Any:
    return next((getattr(key, name) for name in ("name", "key", "idx") if hasattr(key, name)), str(key))


def with_children(node: Any, children: Iterable[Any]) -> Any:
    return _structure_of(node).unflatten(children)


def like(sequence: Any, items: list[Any]) -> Any:
    """Put the items in the built-in kind of that sequence."""
    if isinstance(sequence, collections.deque):
        return collections.deque(items, sequence.maxlen)
    return tuple(items) if isinstance(sequence, tuple) else items


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"the state is nested more than {MAX_NESTING} deep, or contains itself")


def accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """Return the getter and the setter of an object's state, or None if it has none."""
    if type(value) in PLAIN or type(value) is dict or type(value) is np.ndarray:
        return None
    if is_dtensor(value):
        return lambda: dtensors.to_plain(value), lambda plain: dtensors.local_of(value).detach().copy_(plain["local"])
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        if dtensors.are_in_use():
            return (
                lambda: dtensors.to_plain(value.state_dict()),
                lambda plain: value.load_state_dict(dtensors.from_plain(plain)),
            )
        return value.state_dict, value.load_state_dict
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    if isinstance(value, random.Random) or value is random:
        return value.getstate, value.setstate
    generators: Any = np.random.RandomState, getattr(sys.modules.get("torch"), "Generator", ())
    if isinstance(value, generators) or value is np.random:
        return value.get_state, value.set_state
    return None


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_module(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def is_optimizer(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.optim.Optimizer)


def form(array: Any) -> str:
    return f"{'a tensor' if is_tensor(array) else 'an array'} {form_of(as_array(array, 'it'))}"


def blueprint_of(values: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Return the kind of value at each path of a `walk`. Ranks that run the same program begin with the same."""
    kinds = {}
    for path, value in values:
        if accessors(value):
            kinds[path] = OBJECT
        elif is_array(value):
            kinds[path] = form(value)
        elif not isinstance(value, Mapping):
            kinds[path] = _PLAIN_VALUE
    return kinds


def check_blueprint(own: dict[str, str], first: dict[str, str], latest: dict[str, str], where: str) -> None:
    """Raise unless each value that a rank has built is as the job's was at first, or as that is now."""
    for path in {**own, **first}:
        if own.get(path) not in (first.get(path), latest.get(path)):
            raise ValueError(
                f"{path} is {own.get(path, 'missing')} on this rank, but {first.get(path, 'missing')} in {where}: "
                "every rank must build the same state"
            )
