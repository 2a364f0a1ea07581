"""Compares states, leaf by leaf: by a hash, bit for bit, or allowing for rounding.

What does not affect a result is ignored: an array's layout and device, a dict's order, and the kinds of containers.
"""

import asyncio
import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from .._base.machine import usable_cores
from .._base.threads import in_daemon_thread
from .._model import states
from .._model.arrays import as_array, is_array, is_cupy, is_dense, is_jax, is_random_key, is_tensor, raw_bytes
from .._model.cuda import to_host
from .._model.dtypes import with_blank_gaps
from .._model.pins import pin
from .._model.states import bytes_of
from .._model.states.layout import PLAIN
from .contents import SEQUENCES, check_depth, like

_BYTES_ON_THE_LOOP, _MOST_THREADS = 8 << 20, 4  # more is hashed in threads
_BATCH_BYTES = 128 << 20  # bounds the copies of a GPU's arrays
BLOCK = 1 << 20  # bytes with a digest of their own, which travel only if that differs
_CHUNK = 1 << 20  # elements to compare at a time, which bounds the temporary arrays
_ULPS_A_STEP, _MOST_ROUNDING = 16, 0.02


def flatten(value: Any, path: str = "state", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the leaves, with their paths. An empty dict has none: merely reading `optimizer.state[p]` makes one."""
    check_depth(depth)
    if isinstance(value, dict):
        for key, each in value.items():
            yield from flatten(each, f"{path}[{key!r}]", depth + 1)
    elif not isinstance(value, SEQUENCES):
        yield path, value
    elif PLAIN.issuperset(map(type, value)):
        yield path, list(value)
    else:
        for index, each in enumerate(value):
            yield from flatten(each, f"{path}[{index}]", depth + 1)


def map_leaves(value: Any, function: Callable[[str, Any], Any], path: str = "state") -> Any:
    """Copy a tree, with what the function gives for each leaf and its path."""
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, each in value.items():
            mapped[key] = map_leaves(each, function, f"{path}[{key!r}]")
        return mapped
    if not isinstance(value, SEQUENCES):
        return function(path, value)
    if PLAIN.issuperset(map(type, value)):
        return value
    return like(value, [map_leaves(each, function, f"{path}[{index}]") for index, each in enumerate(value)])


class Digests(NamedTuple):
    """The hashes of a tree, by path."""

    leaves: dict[str, int]  # each with its path
    blocks: dict[str, list[int]]  # of the large arrays. One that is a rank's own has a single hash, of its form.

    @property
    def total(self) -> int:
        return total(self.leaves.values())


async def digests_of(tree: Any, own: tuple[str, ...] = ()) -> Digests:
    """Hash each leaf, except the arrays under the paths that are each rank's `own`."""
    digests, batch, size = Digests({}, {}), list[_Unhashed](), 0
    for path, leaf in list(flatten(tree)):
        if is_own(path, leaf, own):
            digests.blocks[path] = [xxhash.xxh3_64_intdigest(f"{leaf.dtype}{leaf.shape}".encode())]
            continue
        label, piece = split(leaf)
        seed = xxhash.xxh3_64_intdigest(f"{path}{label}".encode(errors="surrogatepass"))
        batch.append(
            _Unhashed(path, seed, data := bytes_of(piece), is_array(leaf) or is_jax(leaf), (piece, pin(piece)))
        )
        if (size := size + len(data)) >= _BATCH_BYTES:
            await _hash_into(digests, batch, size)
            batch, size = [], 0
    await _hash_into(digests, batch, size)
    return digests


class _Unhashed(NamedTuple):
    path: str
    seed: int
    data: memoryview
    is_array: bool
    keeps: object  # its memory in place


async def _hash_into(digests: Digests, batch: list[_Unhashed], size: int) -> None:
    blocks = [(each, start) for each in batch for start in range(0, len(each.data), BLOCK)]

    def hash_all(some: list[tuple[_Unhashed, int]]) -> list[int]:
        return [xxhash.xxh3_64_intdigest(each.data[at : at + BLOCK], (each.seed + at) % 2**64) for each, at in some]

    if size < _BYTES_ON_THE_LOOP:
        hashes: Iterator[int] = iter(hash_all(blocks))
    else:
        each_has = -(-len(blocks) // min(_MOST_THREADS, math.ceil(usable_cores())))
        parts = (blocks[start : start + each_has] for start in range(0, len(blocks), each_has))
        hashes = itertools.chain(
            *await asyncio.gather(*(in_daemon_thread(functools.partial(hash_all, part)) for part in parts))
        )
    for each in batch:
        own = list(itertools.islice(hashes, -(-len(each.data) // BLOCK)))
        digests.leaves[each.path] = total([each.seed, *own])
        if each.is_array and len(each.data) >= BLOCK // 16:
            digests.blocks[each.path] = own


def is_own(path: str, leaf: Any, own: tuple[str, ...]) -> bool:
    return bool(own) and is_array(leaf) and path.startswith(own)


def total(digests: Collection[int]) -> int:
    return sum(digests) % 2**64


def digest_of(leaf: Any) -> int:
    label, piece = split(leaf)
    return xxhash.xxh3_64_intdigest(bytes_of(piece), xxhash.xxh3_64_intdigest(label.encode(errors="surrogatepass")))


def split(leaf: Any) -> tuple[str, Any]:
    """Return a text and a piece of memory, which together say all about a leaf."""
    if type(leaf) in PLAIN or type(leaf) is list:
        return repr(leaf), b""
    if isinstance(leaf, set | frozenset):
        return repr(sorted(map(repr, leaf))), b""
    try:
        if is_tensor(leaf):
            leaf = on_host(leaf)
            return f"{leaf.dtype}{tuple(leaf.shape)}", raw_bytes(leaf) or as_array(leaf, "it").data
        if isinstance(leaf, np.ndarray) or is_cupy(leaf):
            array = as_array(on_host(leaf), "it").data
            return f"{array.dtype.str}{array.shape}", with_blank_gaps(array)
        if is_jax(leaf) and not is_random_key(leaf):
            return f"jax {leaf.dtype}{leaf.shape}", np.asarray(leaf)
        if not isinstance(leaf, getattr(sys.modules.get("torch"), "device", ())):
            return "", b"".join(map(bytes_of, states.pack(leaf).pieces))
    except (TypeError, ValueError):  # it cannot be sent either, which is an error once a newcomer needs it
        pass
    return type(leaf).__name__, b""


def on_host(array: Any) -> Any:
    if is_tensor(array):
        dense = array.detach() if is_dense(array) else array.detach().to_dense()
        return dense.cpu().resolve_conj().resolve_neg()
    return to_host(array) if is_cupy(array) else array


def differing(own: Any, other: Any, path: str = "state") -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and both values of each leaf that differs. One that is missing is `...`."""
    others = dict(flatten(other, path))
    for place, leaf in flatten(own, path):
        if not equal(leaf, given := others.pop(place, ...)):
            yield place, leaf, given
    yield from ((place, ..., given) for place, given in others.items())


def equal(own: Any, other: Any) -> bool:
    if own is other or (is_tensor(own) and is_tensor(other) and _place_of(own) == _place_of(other)):
        return True
    return digest_of(own) == digest_of(other)


def _place_of(tensor: Any) -> object:
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if is_dense(tensor) else id(tensor)


def is_rounding(own: Any, other: Any, steps: int) -> bool:
    """Whether two processors' rounding could explain how two leaves differ, so many steps after they were equal."""
    own, other = _as_floats(own), _as_floats(other)
    if own is None or other is None or type(own) is not type(other):
        return False
    if own.dtype != other.dtype or own.shape != other.shape:
        return False
    library: Any = sys.modules["torch"] if is_tensor(own) else np
    largest = gap = 0.0
    own, other = own.reshape(-1), other.reshape(-1)
    for start in range(0, len(own), _CHUNK):
        mine, theirs = own[start : start + _CHUNK], other[start : start + _CHUNK]
        finite = library.isfinite(theirs)
        if not bool((finite | (mine == theirs) | (library.isnan(mine) & library.isnan(theirs))).all()):
            return False
        if bool(finite.any()):
            if not math.isfinite(apart := float(abs(mine[finite] - theirs[finite]).max())):
                return False
            gap, largest = max(gap, apart), max(largest, float(abs(theirs[finite]).max()))
    share = _ULPS_A_STEP * math.sqrt(max(steps, 1)) * float(library.finfo(own.dtype).eps)
    return gap <= min(share, _MOST_ROUNDING) * largest


def _as_floats(leaf: Any) -> Any:
    if is_tensor(leaf):
        return on_host(leaf) if leaf.is_floating_point() or leaf.is_complex() else None
    if (
        is_array(leaf)
        or (is_jax(leaf) and not is_random_key(leaf))
        or isinstance(leaf, float | complex | np.generic | list)
    ):
        array = np.asarray(on_host(leaf))
        return array if array.dtype.kind in "fc" else None
    return None
