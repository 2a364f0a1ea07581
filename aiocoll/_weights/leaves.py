"""Takes a user's state apart into parts, and puts one together."""

import numbers
import sys
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple

from .._model.arrays import is_array, is_dense, is_jax, is_tensor
from .._model.states import pack_object
from .._model.states.layout import MAX_NESTING, PLAIN
from . import copying
from .boxes import Box
from .manifest import PLAIN_VALUE, Manifest, Part, Path, show
from .shards import Shard, Shards, is_dtensor, shards_of

_COMPILED = "_orig_mod."  # which torch.compile puts in the names of what it wraps


class Leaf(NamedTuple):
    part: Part
    content: Any  # the array or the plain value
    slot: tuple[Any, Any] = None, None  # a plain value's container, and its key or index there

    @property
    def is_plain(self) -> bool:
        return self.part.dtype == PLAIN_VALUE


def read_state(state: Any, cast: str | None) -> list[Leaf]:
    """List the leaves of a state that is to be published."""
    return _Reader("state", cast).read(state)


class Target(NamedTuple):
    """A state that is to be written."""

    leaves: list[Leaf]
    # A module's `state_dict()` may hold copies, as of its extra state or where a hook converts. Those must be loaded.
    copies: list[tuple[Any, dict[str, Any], list[str]]]  # the module, that dict, and their keys

    def load_copies(self) -> None:
        for module, state, keys in self.copies:
            module.load_state_dict({key: state[key] for key in keys}, strict=False)


def read_target(into: Any) -> Target:
    """List the leaves of a state that is to be written, and refuse any that cannot be."""
    leaves = (reader := _Reader("into", None)).read(into)
    for leaf in leaves:
        with _Blame("into", leaf.part.path):
            if not leaf.is_plain:
                copying.check_writable(leaf.content)
            elif not isinstance(leaf.slot[0], MutableMapping | MutableSequence):
                raise TypeError("it is no array, so it can only be replaced, which needs a dict or a list around it")
    return Target(leaves, [(*each, keys) for each in reader.modules if (keys := _keys_of_copies(*each))])


def _keys_of_copies(module: Any, state: dict[str, Any]) -> list[str]:
    def storage(tensor: Any) -> object:
        local = tensor.detach().to_local() if is_dtensor(tensor) else tensor
        return local.device, is_dense(local) and local.untyped_storage().data_ptr()

    own = set(map(storage, [*module.parameters(), *module.buffers()]))
    return [key for key, value in state.items() if not (is_tensor(value) and storage(value) in own)]


def pack_values(leaves: list[Leaf]) -> dict[Path, bytes]:
    values = {}
    for leaf in leaves:
        if leaf.is_plain:
            with _Blame("state", leaf.part.path):
                values[leaf.part.path] = pack_object(leaf.content)
    return values


def assign(leaf: Leaf, value: Any) -> None:
    container, key = leaf.slot
    container[key] = value


def build(manifest: Manifest, values: Mapping[Path, Any]) -> tuple[Any, Target]:
    """Make a state with new, unwritten arrays, and list those. Its containers are dicts and lists."""
    contents, leaves = dict(values), []
    for path, part in manifest.leaves.items():
        if part.dtype != PLAIN_VALUE:
            contents[path] = copying.empty(part.shape, part.dtype, part.is_tensor)
            leaves.append(Leaf(part, contents[path]))
    return _nest({path: contents[path] for path in manifest.leaves}), Target(leaves, [])


def _nest(contents: dict[Path, Any]) -> Any:
    if () in contents:
        return contents[()]
    children: dict[Any, dict[Path, Any]] = {}
    for path, content in contents.items():
        children.setdefault(path[0], {})[path[1:]] = content
    if all(isinstance(step, tuple) for step in children):
        return [_nest(children[step]) for step in sorted(children)]
    return {step: _nest(child) for step, child in children.items()}


def _unwrap(module: Any) -> Any:
    """Return the model inside torch's wrappers, whose names are the same on both sides."""
    parallel = sys.modules["torch"].nn.parallel if "torch" in sys.modules else None
    while parallel and isinstance(module, parallel.DistributedDataParallel | parallel.DataParallel):
        module = module.module
    return _unwrap(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _step(key: Any, mapping: Any) -> str | int:
    if not isinstance(key, str):
        return int(key)
    name = str.replace(key, _COMPILED, "")
    return str.__str__(key if name != key and name in mapping else name)


class _Blame(NamedTuple):
    """Puts a leaf's path before the errors of a block."""

    noun: str
    path: Path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, TypeError | ValueError):
            blamed = TypeError if isinstance(error, TypeError) else ValueError
            raise blamed(f"{self.noun}{show(self.path)}: {str(error).removeprefix('object: ')}") from None


class _Reader:
    def __init__(self, noun: str, cast: str | None) -> None:
        self._noun, self._cast = noun, cast
        self._leaves: list[Leaf] = []
        self._places: dict[object, int] = {}
        self.modules: list[tuple[Any, dict[str, Any]]] = []  # each with its state_dict()

    def read(self, state: Any) -> list[Leaf]:
        for path, value, slot in self._walk(state, (), (None, None)):
            with _Blame(self._noun, path):
                self._add(path, value, slot)
        if all(leaf.is_plain for leaf in self._leaves):
            raise TypeError(
                f"{self._noun} must be a module, or dicts and lists that hold arrays or tensors, and this "
                f"{type(state).__name__} has none"
            )
        return self._leaves

    def _walk(self, value: Any, path: Path, slot: Any) -> Iterator[tuple[Path, Any, Any]]:
        if len(path) > MAX_NESTING:
            raise ValueError(f"{self._noun} is nested more than {MAX_NESTING} deep, or contains itself")
        if callable(getattr(value, "state_dict", None)) and hasattr(value, "named_parameters"):
            self.modules.append((module := _unwrap(value), value := module.state_dict()))
        if isinstance(value, Mapping) and value:
            for key, each in value.items():
                if not isinstance(key, str | numbers.Integral):
                    raise TypeError(f"{self._noun}{show(path)}: keys must be strings or integers, not {key!r}")
                yield from self._walk(each, (*path, _step(key, value)), (value, key))
        elif isinstance(value, list | tuple) and not PLAIN.issuperset(map(type, value)):
            for index, each in enumerate(value):
                yield from self._walk(each, (*path, (index,)), (value, index))
        else:
            yield path, value, slot

    def _add(self, path: Path, value: Any, slot: Any) -> None:
        if isinstance(value, Shard | Shards) or is_dtensor(value):
            shards = [value] if isinstance(value, Shard) else value.shards if isinstance(value, Shards) else None
            for shard in shards or shards_of(value):
                self._add_array(path, shard.array, shard.offset, shard.shape)
        elif is_array(value) or is_jax(value):
            self._add_array(path, value, (0,) * value.ndim, tuple(value.shape))
        else:
            self._leaves.append(Leaf(Part(path, PLAIN_VALUE, 0, (), Box((), ())), value, slot))

    def _add_array(self, path: Path, array: Any, offset: tuple[int, ...], shape: tuple[int, ...]) -> None:
        dtype, itemsize = copying.element_type(array, self._cast)
        box, number = Box(offset, tuple(array.shape)), len(self._leaves)
        first = self._places.setdefault((copying.place_of(array), offset, shape), number)
        tied_to = first if first < number and box.size else None
        self._leaves.append(Leaf(Part(path, dtype, itemsize, shape, box, is_tensor(array), tied_to), array))
