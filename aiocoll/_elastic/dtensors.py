"""Turns each DTensor of a state into a plain dict around this rank's part of it, and back."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._model.states.layout import MAX_NESTING, PLAIN
from .._weights.shards import cut_by_runs, is_dtensor, runs_of

_LAYOUT = "aiocoll.dtensor"  # the key that marks such a dict
_layouts: dict[str, tuple[Any, Any]] = {}  # the mesh and the placements last seen under each name


def are_in_use() -> bool:
    """Whether a job with `replica=` has met any. Otherwise no state is searched for them at each step."""
    return bool(_layouts)


def local_of(tensor: Any) -> Any:
    """Return this rank's part of a DTensor, which shares its memory, or else the tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def find(value: Any) -> list[Any]:
    found: list[Any] = []
    _replace(value, is_dtensor, found.append)
    return found


def register(tensor: Any) -> str:
    """Return the name of a DTensor's layout, which is the same in every replica."""
    mesh = tensor.device_mesh
    name = f"{tuple(tensor.placements)} over {mesh.mesh_dim_names or ''}{tuple(mesh.shape)}"
    _layouts[name] = mesh, tuple(tensor.placements)
    return name


def to_plain(value: Any) -> Any:
    return _replace(value, is_dtensor, _describe)


def from_plain(value: Any) -> Any:
    return _replace(value, _is_described, _rebuild)


def _describe(tensor: Any) -> dict[str, Any]:
    return {**_description(tensor._spec), "local": local_of(tensor).detach()}


@functools.lru_cache(maxsize=4096)
def _description(spec: Any) -> dict[str, Any]:
    is_reduced = not any(placement.is_partial() for placement in spec.placements)
    runs = runs_of(spec.device_mesh, tuple(spec.placements), tuple(spec.shape)) if is_reduced else None
    return {_LAYOUT: register(spec), "shape": tuple(spec.shape), "strides": tuple(spec.stride), "runs": runs}


def _is_described(value: Any) -> bool:
    return type(value) is dict and _LAYOUT in value


def _rebuild(plain: dict[str, Any]) -> Any:
    if plain[_LAYOUT] not in _layouts:
        raise ValueError(f"the job has a DTensor with the layout {plain[_LAYOUT]}, and this rank has none like it")
    (mesh, placements), module = _layouts[plain[_LAYOUT]], sys.modules["torch.distributed.tensor"]
    local, shape = plain["local"].to(mesh.device_type), sys.modules["torch"].Size(plain["shape"])
    return module.DTensor.from_local(local, mesh, placements, shape=shape, stride=tuple(plain["strides"]))


def _replace(value: Any, matches: Callable[[Any], bool], function: Callable[[Any], Any], depth: int = 0) -> Any:
    """Return the value with what the function gives for each match. Only the containers of those are copied."""
    if type(value) in PLAIN or depth > MAX_NESTING:
        return value
    if matches(value):
        return function(value)
    if isinstance(value, dict):
        items = {key: _replace(each, matches, function, depth + 1) for key, each in value.items()}
        if any(each is not value[key] for key, each in items.items()):
            value = copy.copy(value)
            value.update(items)
    elif type(value) in (list, tuple):
        replaced = [_replace(each, matches, function, depth + 1) for each in value]
        if any(new is not old for new, old in zip(replaced, value, strict=True)):
            value = type(value)(replaced)
    return value


def join(states: Sequence[Any]) -> Any:
    """Make one state of all the shards' own, with whole tensors. Without DTensors it is a list of them, by shard."""
    described: list[Any] = []
    _replace(states[0], _is_described, described.append)
    return _join(states) if described else list(states)


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if _is_described(first):
        return _assemble(parts)
    if isinstance(first, dict):
        joined = copy.copy(first)
        for key in dict.fromkeys(key for part in parts for key in part):  # a pipeline's stages have different ones
            joined[key] = _join([part[key] for part in parts if key in part])
        return joined
    if type(first) in (list, tuple) and all(len(part) == len(first) for part in parts):
        return type(first)(map(_join, zip(*parts, strict=True)))
    return first


def _assemble(parts: Sequence[dict[str, Any]]) -> Any:
    whole = parts[0]["local"].new_zeros(parts[0]["shape"])
    for part in parts:
        if (runs := part["runs"]) is None:
            raise ValueError(f"a DTensor with the layout {part[_LAYOUT]} had yet to be reduced when it was saved")
        for shard in cut_by_runs(part["local"], runs, whole.shape) if part["local"].numel() else ():
            place = tuple(slice(start, start + n) for start, n in zip(shard.offset, shard.array.shape, strict=True))
            whole[place] = shard.array
    return whole
