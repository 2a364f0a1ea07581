"""Leaves out of a transfer the blocks of large arrays that the ranks which take it hold already."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._api.group import Group
from .._model.arrays import is_array, is_tensor, raw_bytes
from .leaves import BLOCK, Digests, flatten, map_leaves, on_host

Held: TypeAlias = dict[str, Any]  # for each large array, whether all takers hold each of its blocks
Patches: TypeAlias = dict[str, dict[int, Any]]  # for each array that is left out, the bytes of its other blocks


async def find_held(group: Group, source: int, own: Digests, takes: bool) -> tuple[Digests, Held]:
    """Return the source's digests, and what all takers have of its state. Every rank calls it."""
    given = Digests(*await group.broadcast_object(tuple(own) if group.rank == source else None, source))
    lengths = [len(blocks) for blocks in given.blocks.values()]
    flags = np.ones(sum(lengths), np.uint8)
    held = dict(zip(given.blocks, np.split(flags, np.cumsum(lengths)), strict=False))
    for path, blocks in given.blocks.items() if takes else ():
        mine = own.blocks.get(path, [])
        held[path][:] = len(mine) == len(blocks) and [a == b for a, b in zip(mine, blocks, strict=True)]
    if lengths:
        await group.all_reduce(flags, "min")
    return given, held


def cut(tree: Any, held: Held, is_replaced: Callable[[str], bool]) -> tuple[Any, Patches]:
    """Return the tree without the arrays that are held at least in part, and the rest of those."""
    patches: Patches = {}

    def cut_leaf(path: str, leaf: Any) -> Any:
        # A taker's array at such a path may be the very one that it has at another.
        if path not in held or not held[path].any() or (is_array(leaf) and is_replaced(path)):
            return leaf
        missing, data = np.flatnonzero(held[path] == 0).tolist(), _memory_of(leaf)
        if missing and data is None:
            return leaf
        patches[path] = {index: data[index * BLOCK : (index + 1) * BLOCK] for index in missing}
        return None

    return map_leaves(tree, cut_leaf) if held else tree, patches


def mend(tree: Any, patches: Patches, own_tree: Any, in_place: Callable[[str], bool]) -> Any:
    """Undo `cut`, with this rank's arrays. Those that may not be changed `in_place` are copied first."""
    own = dict(flatten(own_tree))

    def mend_leaf(path: str, leaf: Any) -> Any:
        if path not in patches:
            return leaf
        array = own[path]
        if patches[path]:
            if (data := _memory_of(array)) is None or not (data.flags.writeable and in_place(path)):
                array = on_host(array)
                array = array.contiguous().clone() if is_tensor(array) else np.array(array, order="C")
                data = _memory_of(array)
            for index, block in patches[path].items():
                data[index * BLOCK : (index + 1) * BLOCK] = block
        return array

    return map_leaves(tree, mend_leaf) if patches else tree


def _memory_of(array: Any) -> Any:
    """Return a view of an array's bytes, or None unless they lie in order on the CPU."""
    if is_tensor(array):
        return array.detach().view(-1).view(sys.modules["torch"].uint8).numpy() if raw_bytes(array) else None
    is_plain = isinstance(array, np.ndarray) and array.flags.c_contiguous and not array.dtype.fields
    return array.reshape(-1).view(np.uint8) if is_plain else None
