"""Makes a state equal to a tree that was read from another: in place where it can, and else by assignment."""

import collections
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from .._model.arrays import is_array, is_cupy, is_jax, is_tensor
from .._model.cuda import import_cupy, on_device
from . import dtensors
from .contents import SEQUENCES, accessors, children_of, form, is_named_tuple, is_optimizer, like, with_children
from .leaves import differing


def fill(state: MutableMapping[Any, Any], given: dict[Any, Any], in_place: set[str]) -> None:
    """Make `state` equal to `given`. Arrays are written to only at the paths that are to be filled `in_place`."""
    _Filler(in_place).fill(state, given, "state")


def load(owner: Any, given: Any, path: str) -> None:
    """Give an object that state, unless it has it already: loading replaces parts that the program may hold on to."""
    found = accessors(owner)
    assert found is not None
    if not any(differing(found[0](), given)):
        return
    try:
        _load_optimizer(owner, dtensors.from_plain(given)) if is_optimizer(owner) else found[1](given)
    except Exception as error:
        error.add_note(f"aiocoll was loading {path} with the job's state. Build it as the job has it by now.")
        raise


def _load_optimizer(optimizer: Any, given: Any) -> None:
    """Load an optimizer, and undo torch's making new `param_groups` and casting moments to their parameter's dtype."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(given)
    for index, (old, new) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        if old is not new:
            old.clear()
            old.update(new)
            optimizer.param_groups[index] = old
    loaded = optimizer.state_dict().get("state", {})  # whose inner dicts are the optimizer's own
    for number, moments in given.get("state", {}).items():
        for name, moment in moments.items() if isinstance(moments, dict) else ():
            if is_tensor(moment) and is_tensor(cast := loaded[number].get(name)) and cast.dtype != moment.dtype:
                loaded[number][name] = moment.to(cast.device)


def copy_into(target: Any, source: Any) -> None:
    if is_tensor(target):
        target.detach().copy_(source.detach())
    elif is_cupy(target):
        with on_device(target.data.device_id):
            target[...] = import_cupy().asarray(source)
    else:
        target[...] = source


class _Filler:
    def __init__(self, in_place: set[str]) -> None:
        self._in_place = in_place
        # What each array was filled from. One that stands at two paths cannot take two different values.
        self._sources: dict[int, tuple[Any, Any]] = {}

    def fill(self, own: Any, given: Any, path: str) -> Any:
        """Fill one value, and return what is to stand at its path."""
        if accessors(own):
            load(own, given, path)
            return own
        if (children := children_of(own)) is not None and isinstance(given, dict):
            return self._fill_node(own, children, given, path)
        if is_jax(own) and is_jax(given) and own.committed and own.shape == given.shape:
            return sys.modules["jax"].device_put(given, own.sharding)
        if isinstance(own, Mapping) and isinstance(given, dict):
            return self._fill_mapping(own, given, path)
        if isinstance(own, SEQUENCES) and isinstance(given, SEQUENCES):
            return self._fill_sequence(own, given, path)
        if isinstance(own, set) and isinstance(given, set):
            own.clear()
            own.update(given)
            return own
        if is_array(own) and is_array(given):
            return self._fill_array(own, given, path)
        return given

    def _fill_node(self, own: Any, children: dict[Any, Any], given: dict[Any, Any], path: str) -> Any:
        if children.keys() != given.keys():
            raise ValueError(f"{path} holds {list(children)} on this rank, but {list(given)} in the job")
        return with_children(own, [self.fill(each, given[key], f"{path}[{key!r}]") for key, each in children.items()])

    def _fill_mapping(self, own: Mapping[Any, Any], given: dict[Any, Any], path: str) -> Any:
        items = {
            key: self.fill(own[key], each, f"{path}[{key!r}]") if key in own else each for key, each in given.items()
        }
        if own.keys() == items.keys() and all(own[key] is each for key, each in items.items()):
            return own
        if not isinstance(own, MutableMapping):
            return items
        for key in list(own):
            del own[key]
        for key, each in items.items():  # not update(), with which a Counter adds
            own[key] = each
        return own

    def _fill_sequence(self, own: Any, given: Any, path: str) -> Any:
        pairs = enumerate(zip(own, given, strict=False))
        items = [self.fill(mine, each, f"{path}[{index}]") for index, (mine, each) in pairs] + list(given)[len(own) :]
        if isinstance(own, list | collections.deque):
            own.clear()
            own.extend(items)
            return own
        if len(own) == len(items) and all(mine is each for mine, each in zip(own, items, strict=True)):
            return own
        named = (type(each) for each in (given, own) if is_named_tuple(each) and len(each) == len(items))
        return tuple.__new__(kind, items) if (kind := next(named, None)) else like(given, items)

    def _fill_array(self, own: Any, given: Any, path: str) -> Any:
        writable = path in self._in_place and (not isinstance(own, np.ndarray) or own.flags.writeable)
        if writable and form(own) == form(given) and self._sources.setdefault(id(own), (own, given))[1] is given:
            copy_into(own, given)
            return own
        if is_cupy(own) and isinstance(given, np.ndarray):
            with on_device(own.data.device_id):
                return import_cupy().asarray(given)
        return given.to(own.device) if is_tensor(own) and is_tensor(given) else given
