"""JAX's arrays cannot be written, so a call on one, or on a tree that holds any, works into new arrays."""

import sys
from typing import Any

import numpy as np

from .arrays import Array, as_array, empty_like, is_jax, is_random_key, result_of, to_jax
from .numbers import is_number
from .operands import Bundle, number_among_arrays, sorted_bundle
from .spec import Key


def holds_jax(x: Any) -> bool:
    if type(x) is np.ndarray or (jax := sys.modules.get("jax")) is None:
        return False
    try:
        return any(map(is_jax, jax.tree_util.tree_leaves(x)))
    except (TypeError, ValueError):  # as for a dict whose keys cannot be sorted, which is then no tree
        return False


class Tree:
    """The leaves of a tree as a call's `inputs`. A flat list or dict matches one of other arrays on another rank."""

    def __init__(self, x: Any, *, reduces: bool) -> None:
        self._jax, self._reduces = sys.modules["jax"], reduces
        found, self._structure = self._jax.tree_util.tree_flatten_with_path(x)
        self._leaves = [leaf for _, leaf in found]
        self._inputs = [self._read(leaf, f"x{self._jax.tree_util.keystr(path)}") for path, leaf in found]
        self._keys = [self._key(path) for path, _ in found] if found[0][0] else None
        self._outputs: list[Array] = []
        self.inputs = self._bundle(self._inputs)

    def make_outputs(self) -> Bundle:
        self._outputs = [empty_like(array, array.data.shape) for array in self._inputs]
        return self._bundle(self._outputs)

    def result(self, _: object) -> Any:
        """Build the new tree, once the outputs have been written."""
        return self._structure.unflatten(map(self._new_leaf, self._leaves, self._inputs, self._outputs))

    def _read(self, leaf: Any, name: str) -> Array:
        if self._reduces and is_number(leaf):  # which would wrap or be cut as an array, and does not as a number
            raise number_among_arrays(name)
        if self._reduces and is_random_key(leaf):
            raise TypeError(f"{name} is a random key, which cannot be reduced: leave it out, or broadcast it")
        if is_random_key(leaf):
            leaf = self._jax.random.key_data(leaf)
        return as_array(np.asarray(leaf) if is_number(leaf) else leaf, name)

    def _new_leaf(self, leaf: Any, given: Array, output: Array) -> Any:
        if is_number(leaf):
            return output.data[()] if isinstance(leaf, np.generic) else output.data.item()
        made, computed = result_of(output, given)
        if not computed:
            return made
        array = to_jax(output.data, True) if getattr(leaf, "weak_type", False) and output.device is None else made(None)
        if is_random_key(leaf):
            array = self._jax.random.wrap_key_data(array, impl=self._jax.random.key_impl(leaf))
        return self._jax.device_put(array, leaf.sharding) if leaf.committed else array

    def _key(self, path: Any) -> Key:
        step: Any = getattr(path[0], "key", getattr(path[0], "idx", None))
        key: Key = step if len(path) == 1 and type(step) in (str, int) else self._jax.tree_util.keystr(path)
        return key

    def _bundle(self, arrays: list[Array]) -> Bundle:
        return Bundle(arrays) if self._keys is None else sorted_bundle(list(zip(self._keys, arrays, strict=True)))
