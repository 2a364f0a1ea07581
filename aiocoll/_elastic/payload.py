"""A state as it travels to a newcomer or a checkpoint: its values, and what is needed to put them back as they were."""

import collections
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any

from .._model import states
from .._model.arrays import is_array
from . import contents, patches
from .filling import fill


class Payloads:
    """Packs one rank's state, and fills it from another's payload."""

    def __init__(self, state: MutableMapping[Any, Any]) -> None:
        self._state, values = state, list(contents.walk(state))
        self._own_blueprint = self._first_blueprint = contents.blueprint_of(values)  # the second is the job's
        self._first_arrays = {path: weakref.ref(each) for path, each in values if is_array(each)}
        self._first_structures = contents.structures_of(values)
        self._objects: list[str] = []  # the paths at which the last payload had one

    def pack(self, values: list[tuple[str, Any]], held: patches.Held, **extras: Any) -> states.Packed:
        """Pack the state, given its `walk`. Raises `ValueError` or `TypeError` for a value that cannot travel."""
        for path, structure in contents.structures_of(values).items():
            if structure != self._first_structures.get(path):
                raise ValueError(
                    f"{path} was not in the state at first, or its static fields have changed. Only a tree's leaves "
                    "are sent and saved: give elastic() the whole tree, with all that changes as leaves."
                )
        unreplaced = self._unreplaced(values)
        replaced = {path for path, each in values if is_array(each)}.difference(unreplaced)
        tree, rest = patches.cut(contents.read(self._state), held, replaced.__contains__)
        extras |= {"patches": rest} if rest else {}
        named = {path: (type(each).__name__, each._fields) for path, each in values if contents.is_named_tuple(each)}
        payload = {
            "state": tree,
            "first_blueprint": self._first_blueprint,
            "blueprint": contents.blueprint_of(values),
            "unreplaced": unreplaced,
            "named_tuples": named,
        }
        try:
            return states.pack(payload | extras, from_gpu=True)
        except (TypeError, ValueError):
            states.pack(tree, from_gpu=True)  # whose error has the path as the user knows it
            raise

    def _unreplaced(self, values: Iterable[tuple[str, Any]]) -> list[str]:
        """Return the paths of the program's first arrays. Only those are filled in place: another may view its data."""
        return [path for path, each in values if path in self._first_arrays and self._first_arrays[path]() is each]

    def mend(self, payload: dict[str, Any], in_place: bool, where: str) -> None:
        """Put this rank's arrays in the places that the sender has left empty, and bring them up to date."""
        if not (rest := payload.pop("patches", None)):
            return
        contents.check_blueprint(self._own_blueprint, payload["first_blueprint"], payload["blueprint"], where)
        values = contents.walk(self._state)
        # Another object may have to hear of the change, through its `load_state_dict`.
        owners = tuple(f"{path}[" for path, each in values if contents.is_module(each) or contents.is_optimizer(each))
        unreplaced = set(payload["unreplaced"])

        def may_change(path: str) -> bool:
            return in_place and (path in unreplaced or path.startswith(owners))

        payload["state"] = patches.mend(payload["state"], rest, contents.read(self._state), may_change)

    def take(self, payload: dict[str, Any], where: str) -> None:
        contents.check_blueprint(self._own_blueprint, payload["first_blueprint"], payload["blueprint"], where)
        tree, named = payload["state"], payload["named_tuples"]
        fill(self._state, _NamedTuples(named).revive(tree, "state") if named else tree, set(payload["unreplaced"]))
        self._first_blueprint = payload["first_blueprint"]
        self._objects = [path for path, kind in payload["blueprint"].items() if kind == contents.OBJECT]

    def refill(self, tree: Any) -> None:
        """Fill the state with values that this rank has chosen."""
        fill(self._state, tree, set(self._unreplaced(contents.walk(self._state))))

    def check_objects(self) -> None:
        """Raise if the program lacks an object that the last payload had. It may build them until its first step."""
        paths, self._objects = self._objects, []
        own = contents.blueprint_of(contents.walk(self._state)) if paths else {}
        if path := next((path for path in paths if own.get(path) != contents.OBJECT), None):
            raise ValueError(
                f"{path} has become an object in the job, and this rank has none to load its state into. Put the "
                "object in the state before the first step."
            )


class _NamedTuples:
    """Restores named tuples, which travel plain. Each class is found among this process's, and is never imported."""

    def __init__(self, named: dict[str, tuple[str, tuple[str, ...]]]) -> None:
        self._named = named
        bases = [each for each in tuple.__subclasses__() if hasattr(each, "_fields")]
        kinds: list[Any] = [kind for base in bases for kind in (base, *base.__subclasses__())]
        self._kinds = {(kind.__name__, kind._fields): kind for kind in kinds}

    def revive(self, value: Any, path: str) -> Any:
        if isinstance(value, dict):
            for key, each in value.items():
                value[key] = self.revive(each, f"{path}[{key!r}]")
        elif isinstance(value, contents.SEQUENCES):
            items = [self.revive(each, f"{path}[{index}]") for index, each in enumerate(value)]
            if (key := self._named.get(path)) is None:
                return contents.like(value, items)
            if key not in self._kinds:
                self._kinds[key] = collections.namedtuple(*key, rename=True)
            return tuple.__new__(self._kinds[key], items)
        return value
