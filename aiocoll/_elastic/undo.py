"""Puts back what a failed step has changed.

All that is small is copied before each step. Large arrays, such as parameters, are only watched, since most programs
change them after the commit. They are copied just before an optimizer steps too early, and before each step of a
program that has been seen to write them in any other way.
"""

import collections
import gc
import sys
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

from .._model.arrays import is_array
from .._model.states.layout import MAX_NESTING, PLAIN
from .contents import SEQUENCES, accessors, children_of, is_module, is_optimizer, like
from .filling import copy_into, load
from .generators import global_generators
from .gradients import Gradients, GradientSnapshot
from .leaves import differing, equal, flatten
from .marks import copy_of, is_large, mark_of


class Undo:
    """Takes a snapshot of one state before each step."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        self._copies_large = False
        self._scalers: weakref.WeakSet[Any] | None = None

    def snapshot(self, values: list[tuple[str, Any]], parameters: list[Any], thorough: bool) -> "Snapshot":
        if self._scalers is None and parameters:
            self._scalers = weakref.WeakSet(_all_scalers())
        return Snapshot(self, values, parameters, list(self._scalers or ()), thorough)


def _all_scalers() -> list[Any]:
    """Find every `GradScaler`. One remembers that it has unscaled, whether or not it is in the state."""
    kind = sys.modules["torch"].amp.GradScaler
    kinds = (kind, *kind.__subclasses__())
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds and hasattr(each, "_per_optimizer_states")]


class Snapshot:
    """A state as it was before a step, with its gradients and with the generators that libraries draw from."""

    def __init__(
        self, undo: Undo, values: list[tuple[str, Any]], parameters: list[Any], scalers: list[Any], thorough: bool
    ) -> None:
        self._undo, self._parameters, self._thorough = undo, parameters, thorough
        self._containers: list[tuple[str, Any, Any]] = []  # with their items
        self._arrays: list[tuple[str, Any, Any]] = []  # with their copies
        self._objects: list[tuple[str, Any, Any]] = []  # with their states
        self._watched: list[tuple[str, Any, Any, object]] = []  # the path and state that an array is in, it, its mark
        for path, value in values:
            self._keep(path, value)
        self._lost: str | None = None
        optimizers = [each for _, each in values if is_optimizer(each) and hasattr(each, "_optimizer_step_pre_hooks")]
        self._hooks = [each.register_step_pre_hook(self._copy_watched) for each in optimizers if self._watched]
        self._gradients = GradientSnapshot(undo._gradients, parameters)
        self._scalers = [(each, _copy_entries(each._per_optimizer_states)) for each in scalers]
        self._generators = global_generators()

    def _keep(self, path: str, value: Any) -> None:
        if found := accessors(value):
            state, buffers = found[0](), dict(value.named_buffers()) if is_module(value) else {}
            self._arrays += [(path, each, copy_of(each)) for name, each in buffers.items() if name not in state]
            copied = {id(state[name]) for name in buffers if name in state}
            kept = _map_arrays(
                state, lambda each: copy_of(each) if id(each) in copied else self._hold(path, state, each)
            )
            self._objects.append((path, value, kept))
        elif is_array(value):
            if (copy := self._hold(path, value, value)) is not value:
                self._arrays.append((path, value, copy))
        elif isinstance(value, MutableMapping):
            self._containers.append((path, value, dict(value)))
        elif isinstance(value, list | collections.deque | set | bytearray):
            self._containers.append((path, value, list(value)))
        elif hasattr(value, "__dict__") and children_of(value) is not None:  # such as a dataclass that is not frozen
            self._containers.append((path, vars(value), dict(vars(value))))

    def _hold(self, path: str, state: Any, array: Any) -> Any:
        if self._undo._copies_large or not is_large(array):
            return copy_of(array)
        self._watched.append((path, state, array, mark_of(array, self._thorough)))
        return array

    def _copy_watched(self, *_: object) -> None:
        """Copy the watched arrays, since an optimizer is about to step before the commit."""
        self.lost()
        self._arrays += [(path, array, copy_of(array)) for path, _, array, _ in self._watched]
        self._watched = []

    def release(self) -> None:
        """Remove its hooks."""
        while self._hooks:
            self._hooks.pop().remove()
        self._gradients.release()

    def on_commit(self) -> None:
        self.release()
        self._undo._gradients.on_commit(self._parameters)
        self.lost()

    def lost(self) -> str | None:
        """Return the path of an array that has been written to, and of which there is no copy."""
        for path, state, array, mark in self._watched:
            if mark_of(array, self._thorough) != mark:
                self._undo._copies_large = True
                self._lost = next((place for place, leaf in flatten(state, path) if leaf is array), path)
                break
        return self._lost

    def restore(self) -> str | None:
        """Put the state back, and return the path of something that had changed. It may be called again."""
        self._gradients.release()
        changed = []
        for path, container, items in self._containers:
            changed += _refill(path, container, items)
        for path, array, copy in self._arrays:
            if not equal(array, copy):
                copy_into(array, copy)
                changed.append(path)
        watched = {id(array) for _, _, array, _ in self._watched}
        for path, owner, kept in self._objects:
            found = accessors(owner)
            if found and (difference := next(differing(found[0](), kept, path), None)):
                load(owner, _map_arrays(kept, lambda each: each if id(each) in watched else copy_of(each)), path)
                changed.append(difference[0])
        if changed:  # loading counts as a write, even of an array to itself
            self._watched = [(*each[:3], mark_of(each[2], self._thorough)) for each in self._watched]
        self._gradients.restore()
        for scaler, entries in self._scalers:
            scaler._per_optimizer_states.clear()
            scaler._per_optimizer_states.update(_copy_entries(entries))
        for set_state, state in self._generators:
            set_state(state)
        return changed[0] if changed else None


def _refill(path: str, container: Any, items: Any) -> list[str]:
    """Put a container's items back, and return the paths of those that were not in their place."""
    if isinstance(items, dict):
        moved = [key for key in {**items, **container} if container.get(key, ...) is not items.get(key, ...)]
        for key in moved:
            if key in items:
                container[key] = items[key]
            else:
                del container[key]
        return [f"{path}[{key!r}]" for key in moved]
    if len(container) == len(items) and all(now is then for now, then in zip(container, items, strict=True)):
        return []
    container.clear()
    container.update(items) if isinstance(container, set) else container.extend(items)
    return [path]


def _map_arrays(value: Any, function: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy an object's state, with what the function gives in place of each array."""
    if type(value) in PLAIN or depth > MAX_NESTING:
        return value
    if is_array(value):
        return function(value)
    if isinstance(value, dict):
        copy = value.copy()
        if type(value) is collections.OrderedDict:
            vars(copy).update(vars(value))  # torch's versions of each module
        for key, each in value.items():
            if type(each) not in PLAIN:
                copy[key] = _map_arrays(each, function, depth + 1)
        return copy
    if isinstance(value, SEQUENCES):
        plain = PLAIN.issuperset(map(type, value))
        return like(value, list(value) if plain else [_map_arrays(each, function, depth + 1) for each in value])
    return value.copy() if isinstance(value, set | bytearray) else value


def _copy_entries(entries: dict[int, Any]) -> dict[int, Any]:
    return {key: dict(entry) for key, entry in entries.items()}
