"""Builds a state from its message. Arrays stay where the engine put them."""

import collections
import importlib
from typing import Any, Protocol

import msgpack
import numpy as np

from ..._base.collector import collector_paused
from ..dtypes import build_dtype, build_torch_dtype
from ..objects import check_shape, refusing_malformed, unpack_checked
from .layout import ALIGNMENT, BIG_INTEGER, COLLECTIONS, DEFAULT_FACTORIES, LENGTH_BYTES, MAPPINGS, Kind


class Source(Protocol):
    """A message that the engine has received, or a file."""

    def take(self, offset: int, size: int, /) -> Any:
        """A writable buffer of those bytes. Each must lie after the last."""


@collector_paused()
def unpack(blob: Source) -> Any:
    """Raises `ValueError` for malformed bytes, or if they need a library that is not installed."""
    with refusing_malformed("state"):
        length = int.from_bytes(blob.take(0, LENGTH_BYTES))
        outline = memoryview(blob.take(LENGTH_BYTES, length))
        sizes, tree = unpack_checked(outline, ext_hook=_big_integer, unicode_errors="surrogatepass")
        buffers, end = [], LENGTH_BYTES + length
        for size in sizes:
            start = end + -end % ALIGNMENT
            buffers.append((blob.take(start, size), size))
            end = start + size
        return _Unpacker(buffers).values([tree])[0]


def _big_integer(code: int, data: bytes) -> int:
    if code != BIG_INTEGER:
        raise msgpack.FormatError(f"unknown extension {code}")
    return int.from_bytes(data, signed=True)


class _Unpacker:
    def __init__(self, buffers: list[tuple[Any, int]]) -> None:
        self._buffers = buffers
        self._numbered: list[Any] = []

    def values(self, nodes: list[Any]) -> list[Any]:
        return [_BUILDERS[node[0]](self, *node[1:]) if type(node) is list else node for node in nodes]

    def _number(self, value: Any) -> Any:
        self._numbered.append(value)
        return value

    def same(self, number: int) -> Any:
        return self._numbered[number]

    def collection(self, which: int, nodes: list[Any]) -> Any:
        return self._number(COLLECTIONS[which](self.values(nodes)))

    def mapping(self, which: int, keys: list[Any], values: list[Any], extra: Any) -> Any:
        kind, items = MAPPINGS[which], dict(zip(self.values(keys), self.values(values), strict=True))
        if kind is collections.defaultdict:
            return self._number(kind(DEFAULT_FACTORIES[extra], items))
        mapping = items if kind is dict else kind(items)
        if extra:
            vars(mapping).update(zip(extra[0], self.values(extra[1]), strict=True))
        return self._number(mapping)

    def deque(self, nodes: list[Any], maxlen: int | None) -> Any:
        return self._number(collections.deque(self.values(nodes), maxlen))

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
        jnp, (data,) = importlib.import_module("jax.numpy"), self.values([node])
        array = jnp.full(data.shape, data.dtype.type(0).item()).at[...].set(data) if weak_type else jnp.asarray(data)
        if array.dtype != data.dtype:
            raise ValueError(
                f"JAX would make {array.dtype} of {data.dtype} here: set jax_enable_x64 alike on all ranks"
            )
        return array

    def jax_key(self, node: list[Any], generator: str) -> Any:
        return importlib.import_module("jax.random").wrap_key_data(self.values([node])[0], impl=generator)

    def tensor(
        self, buffer: int, name: str, shape: list[int], axes: list[int] | None, requires_grad: bool, parameter: bool
    ) -> Any:
        torch, dtype = build_torch_dtype(name)
        memory = self._fitting(buffer, shape, dtype.itemsize)
        if 0 in shape:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        elif len(shape) == 1:
            tensor = torch.frombuffer(memory, dtype=dtype)
        else:
            tensor = torch.frombuffer(memory, dtype=dtype).resize_(shape)  # unlike a view, this has no hidden base
        if axes is not None:
            tensor = tensor.permute(axes).detach()
        if parameter:
            return self._number(torch.nn.Parameter(tensor, requires_grad))
        return self._number(tensor.requires_grad_() if requires_grad else tensor)

    def torch_dtype(self, name: str) -> Any:
        return build_torch_dtype(name, of_elements=False)[1]

    def torch_size(self, lengths: list[int]) -> Any:
        return importlib.import_module("torch").Size(lengths)

    def torch_device(self, name: str) -> Any:
        return importlib.import_module("torch").device(name)

    def _fitting(self, buffer: int, shape: list[int], itemsize: int) -> Any:
        memory, size = self._buffers[buffer]
        check_shape(shape, itemsize, size)
        return memory


_BUILDERS = {int(kind): getattr(_Unpacker, kind.name.lower()) for kind in Kind}
