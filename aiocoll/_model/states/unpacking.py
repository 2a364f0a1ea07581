"""Builds a state from its message. Arrays stay where the engine put them."""

import collections
import importlib
import math
from typing import Any, Protocol

import numpy as np

from ..._base.collector import collector_paused
from ..arrays import to_jax
from ..dtypes import build_dtype, build_torch_dtype
from ..member import Member
from .layout import ALIGNMENT, COLLECTIONS, DEFAULT_FACTORIES, LENGTH_BYTES, MAPPINGS, MAX_NESTING, PLAIN, Kind
from .outline import decode_outline

_LEAVES = PLAIN | {bytes}
_MAX_AXES = 64


class Source(Protocol):
    """A message that the engine has received, or a file."""

    def take(self, offset: int, size: int, /) -> Any:
        """Return a writable buffer of those bytes, which must lie after those last taken."""


@collector_paused()
def unpack(blob: Source) -> Any:
    """Build a state. Raises `ValueError` for malformed bytes, or if they need a library that is not installed."""
    return Unpacker().unpack(blob)


class Unpacker:
    """Builds one state. It has a method named for each `Kind` of node."""

    noun = "state"  # for errors

    def __init__(self) -> None:
        self._buffers: list[tuple[Any, int]] = []
        self._numbered: list[Any] = []
        self._depth = 0

    def unpack(self, blob: Source) -> Any:
        try:
            length = int.from_bytes(blob.take(0, LENGTH_BYTES))
            sizes, tree = decode_outline(blob.take(LENGTH_BYTES, length))
            end = LENGTH_BYTES + length
            for size in sizes:
                start = end + -end % ALIGNMENT
                self._buffers.append((blob.take(start, size), size))
                end = start + size
            return self._value(tree)
        except ImportError as error:
            raise ValueError(f"the {self.noun} needs {error.name}, which cannot be imported here") from error
        except MemoryError:
            raise
        except Exception as error:  # NumPy and torch refuse bad input with errors of their own
            raise ValueError(f"the {self.noun} received is malformed: {str(error) or type(error).__name__}") from error

    def _value(self, node: Any) -> Any:
        return node if type(node) in _LEAVES else _BUILDERS[node[0]](self, *node[1:])

    def _items(self, nodes: list[Any]) -> list[Any]:
        """Build a container's items."""
        if self._depth >= MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if _LEAVES.issuperset(map(type, nodes)):
            return nodes
        self._depth += 1
        items = list(map(self._value, nodes))
        self._depth -= 1
        return items

    def _number(self, value: Any) -> Any:
        self._numbered.append(value)
        return value

    def same(self, number: int) -> Any:
        return self._numbered[number]

    def collection(self, which: int, nodes: list[Any]) -> Any:
        return self._number(COLLECTIONS[which](self._items(nodes)))

    def mapping(self, which: int, keys: list[Any], values: list[Any], extra: Any) -> Any:
        kind, items = MAPPINGS[which], dict(zip(self._items(keys), self._items(values), strict=True))
        if kind is collections.defaultdict:
            return self._number(kind(DEFAULT_FACTORIES[extra], items))
        mapping = items if kind is dict else kind(items)
        if extra:
            vars(mapping).update(zip(extra[0], self._items(extra[1]), strict=True))
        return self._number(mapping)

    def deque(self, nodes: list[Any], maxlen: int | None) -> Any:
        return self._number(collections.deque(self._items(nodes), maxlen))

    def range(self, start: int, stop: int, step: int) -> Any:
        return range(start, stop, step)

    def complex(self, real: float, imaginary: float) -> Any:
        return complex(real, imaginary)

    def bytes(self, buffer: int, mutable: bool) -> Any:
        return (bytearray if mutable else bytes)(memoryview(self._buffers[buffer][0]))

    def dtype(self, description: Any, as_type: bool) -> Any:
        return build_dtype(description).type if as_type else build_dtype(description)

    def scalar(self, description: Any, data: Any) -> Any:
        return np.ndarray((), build_dtype(description), bytearray(memoryview(data)))[()]

    def array(self, buffer: int, description: Any, shape: list[int], axes: list[int] | None) -> Any:
        dtype = build_dtype(description)
        array: Any = np.ndarray(shape, dtype, self._fitting(buffer, shape, dtype.itemsize))
        return self._number(array if axes is None else array.transpose(axes))

    def jax_array(self, node: list[Any], weak_type: bool) -> Any:
        array = to_jax(data := self._value(node), weak_type)
        if array.dtype != data.dtype:
            raise ValueError(
                f"JAX would make {array.dtype} of {data.dtype} here: set jax_enable_x64 alike on all ranks"
            )
        return array

    def jax_key(self, node: list[Any], generator: str) -> Any:
        return importlib.import_module("jax.random").wrap_key_data(self._value(node), impl=generator)

    def tensor(
        self, buffer: int, name: str, shape: list[int], axes: list[int] | None, requires_grad: bool, parameter: bool
    ) -> Any:
        torch, dtype = build_torch_dtype(name)
        memory = self._fitting(buffer, shape, dtype.itemsize)
        if 0 in shape:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            tensor = self._tensor_over(torch, memory, dtype, shape)
        if axes is not None:
            tensor = tensor.permute(axes).detach()
        if parameter:
            return self._number(torch.nn.Parameter(tensor, requires_grad))
        return self._number(tensor.requires_grad_() if requires_grad else tensor)

    def _tensor_over(self, torch: Any, memory: Any, dtype: Any, shape: list[int]) -> Any:
        tensor = torch.frombuffer(memory, dtype=dtype)
        return tensor if len(shape) == 1 else tensor.resize_(shape)  # unlike a view, this has no hidden base

    def torch_dtype(self, name: str) -> Any:
        return build_torch_dtype(name, of_elements=False)[1]

    def torch_size(self, lengths: list[int]) -> Any:
        return importlib.import_module("torch").Size(lengths)

    def torch_device(self, name: str) -> Any:
        return importlib.import_module("torch").device(name)

    def member(self, fields: list[Any]) -> Any:
        return Member(*self._items(fields))

    def _fitting(self, buffer: int, shape: list[int], itemsize: int) -> Any:
        """Return a buffer's memory, having checked that an array of this shape fills it."""
        memory, size = self._buffers[buffer]
        if not isinstance(shape, list) or len(shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("an array's shape is not a short list of counts")
        if math.prod(shape) * itemsize != size:
            raise ValueError(f"an array of shape {tuple(shape)} came with {size} bytes")
        return memory


_BUILDERS = {int(kind): getattr(Unpacker, kind.name.lower()) for kind in Kind}
