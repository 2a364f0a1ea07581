"""Notices a variable that has parted from the state, as after `w = w + g`: newcomers and checkpoints would lack it."""

from collections.abc import MutableMapping
from types import FrameType
from typing import Any

from .._model.arrays import is_array, is_jax
from .._model.states.layout import PLAIN
from .contents import accessors, children_of, read, walk
from .leaves import differing, total


class Names:
    """The variables from which the caller of `elastic` built its state."""

    def __init__(self, frame: FrameType, state: MutableMapping[Any, Any]) -> None:
        paths = {id(value): path for path, value in walk(state) if _has_identity(value)}
        self._bound: dict[str, tuple[str, Any]] = {}  # each name's path and value
        for name, value in _variables(frame).items():
            if id(value) in paths:
                self._bound[name] = paths[id(value)], value
            elif (key := name.removeprefix("self.")) in state and state[key] is value:
                self._bound[name] = f"state[{key!r}]", value
        self._frame = frame if self._bound else None
        self._unchanged_since: dict[str, tuple[int, int]] = {}  # the digest under each path, and the step

    def close(self) -> None:
        self._frame, self._bound = None, {}

    def note(self, step: int, digests: dict[str, int]) -> None:
        """Record since which step each variable's value is unchanged, given the digests of the state's leaves."""
        for path in {path for path, _ in self._bound.values()}:
            digest = total([each for place, each in digests.items() if place.startswith(path)])
            if self._unchanged_since.get(path, (None,))[0] != digest:
                self._unchanged_since[path] = digest, step

    def forget(self) -> None:
        """Drop that record, since the state has been replaced with that of another step."""
        self._unchanged_since.clear()

    def stale_variable(self, step: int, values: dict[str, Any]) -> str | None:
        """Return an error's text if a variable has been rebound, and the state's value has not changed for steps."""
        if self._frame is None:
            return None
        variables = _variables(self._frame)
        held = {id(value) for value in values.values() if type(value) not in PLAIN}
        for name, (path, first) in self._bound.items():
            now = variables.get(name, first)
            if now is first or id(now) in held or values.get(path, ...) is not first or not _may_replace(now, first):
                continue
            if self._unchanged_since.get(path, (0, step))[1] < step:
                return (
                    f"`{name}` has been given a new value, but {path} still holds the old one, so the job's state "
                    f"lacks the steps since. Change `{name}` in place, or assign to {path}."
                )
        return None


def _has_identity(value: Any) -> bool:
    """Whether `id` tells this value from others. Equal numbers and strings may be one object by chance."""
    is_container = isinstance(value, dict | list) or (isinstance(value, tuple) and bool(value))
    return is_container or is_array(value) or is_jax(value) or bool(accessors(value) or children_of(value))


def _may_replace(now: Any, first: Any) -> bool:
    if isinstance(first, int | float):  # a sum that began as 0 may since have become any kind of number
        alike = isinstance(now, int | float) or getattr(now, "shape", None) == ()
    else:
        alike = getattr(now, "shape", None) == first.shape if is_array(first) else type(now) is type(first)
    return alike and any(differing(read(now), read(first)))


def _variables(frame: FrameType) -> dict[str, Any]:
    variables = {**frame.f_globals, **frame.f_locals}
    attributes = getattr(variables.get("self"), "__dict__", {})
    return variables | {f"self.{name}": value for name, value in attributes.items()}
