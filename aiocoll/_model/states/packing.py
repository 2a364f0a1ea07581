"""Lays a state out as a message. Its plain values are copied into the outline, and its arrays are only pointed to."""

import collections
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ..._base.collector import collector_paused
from ..arrays import as_array, is_cupy, is_jax, raw_bytes, tensor_type
from ..dtypes import describe, with_blank_gaps
from .layout import ALIGNMENT, BIG_INTEGER, COLLECTIONS, DEFAULT_FACTORIES, LENGTH_BYTES, MAPPINGS, MAX_NESTING, Kind

_PLAIN = frozenset([type(None), bool, int, float, str])
_ARRAY, _TENSOR = int(Kind.ARRAY), int(Kind.TENSOR)  # which are several times faster
_LONGEST_INLINE = 4096  # of bytes
_PADDING = [bytes(size) for size in range(ALIGNMENT)]


class Packed(NamedTuple):
    pieces: list[Any]  # whose bytes, in index order, are the message


class _Refusal(Exception):
    """Gathers its path on the way out, which costs a good state nothing."""

    def __init__(self, error: Exception) -> None:
        self.error, self.path = error, ""


@collector_paused()
def pack(state: Any, *, from_gpu: bool = False) -> Packed:
    """Raises `TypeError`, with its path, for a value that cannot be carried. `from_gpu` copies a GPU's arrays first."""
    packer = _Packer(from_gpu)
    try:
        (tree,) = packer.nodes([state], None)
    except _Refusal as refusal:
        kind = ValueError if isinstance(refusal.error, ValueError) else TypeError
        path = refusal.path if len(refusal.path) < 300 else f"{refusal.path[:200]}...{refusal.path[-80:]}"
        raise kind(f"state{path}: {refusal.error}") from None
    outline = msgpack.packb([packer.sizes, tree], default=_big_integer, unicode_errors="surrogatepass")
    padding = _PADDING[-(LENGTH_BYTES + len(outline)) % ALIGNMENT]
    return Packed([len(outline).to_bytes(LENGTH_BYTES), outline, padding, *packer.pieces])


def _big_integer(number: int) -> object:
    return msgpack.ExtType(BIG_INTEGER, number.to_bytes(number.bit_length() // 8 + 1, signed=True))


class _Packer:
    def __init__(self, from_gpu: bool) -> None:
        self._from_gpu, self._torch = from_gpu, sys.modules.get("torch")
        self.pieces: list[Any] = []
        self.sizes: list[int] = []
        self._buffers: dict[object, int] = {}  # by the memory that each is
        self._numbers: dict[object, int] = {}  # by a container's id, or by all that an array's node says
        self._open: set[int] = set()

    def nodes(self, values: Sequence[Any], names: Sequence[Any] | None, form: str = "[{!r}]") -> Sequence[Any]:
        """Each of `names`, in the `form`, is the last step of a value's path."""
        if _PLAIN.issuperset(map(type, values)):
            return values
        nodes: list[Any] = []
        try:
            for value in values:
                nodes.append(value if type(value) in _PLAIN else self._node(value))
        except (_Refusal, TypeError, ValueError) as error:
            refusal = error if isinstance(error, _Refusal) else _Refusal(error)
            refusal.path = ("" if names is None else form.format(names[len(nodes)])) + refusal.path
            raise refusal from None
        return nodes

    def _node(self, value: Any) -> Any:
        kind, torch = type(value), self._torch
        if kind is np.ndarray:
            return self._array(value)
        if torch and (kind is torch.Tensor or kind is torch.nn.Parameter):
            return self._tensor(value, kind is not torch.Tensor)
        if kind in MAPPINGS or kind in COLLECTIONS or kind is collections.deque:
            return self._container(value)
        if kind is bytes and len(value) <= _LONGEST_INLINE:
            return value
        if kind is bytes or kind is bytearray:
            return [Kind.BYTES, self._buffer(data := bytes(value), len(data), id(data)), kind is bytearray]
        if kind is complex:
            return [Kind.COMPLEX, value.real, value.imag]
        if kind is range:
            return [Kind.RANGE, value.start, value.stop, value.step]
        return self._of_library(value)

    def _of_library(self, value: Any) -> Any:
        torch = self._torch
        if isinstance(value, np.generic):
            array = with_blank_gaps(np.asarray(value))
            return [Kind.SCALAR, describe(array.dtype), array.tobytes()]
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return [Kind.DTYPE, describe(np.dtype(value)), isinstance(value, type)]
        if is_jax(value):
            jax = sys.modules["jax"]
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                return [Kind.JAX_KEY, self._node(jax.random.key_data(value)), str(jax.random.key_impl(value))]
            return [Kind.JAX_ARRAY, self._array(np.asarray(value)), value.weak_type]
        if is_cupy(value):
            if not self._from_gpu:
                raise TypeError("cannot send a CuPy array inside a state: call .get() on it first")
            return self._array(value.get())
        if torch and type(value) is torch.dtype:
            return [Kind.TORCH_DTYPE, str(value).removeprefix("torch.")]
        if torch and type(value) is torch.Size:
            return [Kind.TORCH_SIZE, list(value)]
        if torch and type(value) is torch.device:
            return [Kind.TORCH_DEVICE, str(value)]
        raise TypeError(f"cannot send a value of type {type(value).__name__}. {_advice(value)}")

    def _container(self, value: Any) -> Any:
        if (key := id(value)) in self._numbers:
            return [Kind.SAME, self._numbers[key]]
        if key in self._open:
            raise TypeError(f"cannot send a {type(value).__name__} that contains itself")
        if len(self._open) >= MAX_NESTING:
            raise ValueError(f"the state is nested more than {MAX_NESTING} deep")
        self._open.add(key)
        kind, items = type(value), list(value)
        if kind in MAPPINGS:
            keys, values = self.nodes(items, items, ", key {!r}"), self.nodes(list(value.values()), items)
            node = [Kind.MAPPING, MAPPINGS.index(kind), keys, values, self._extra(value)]
        elif kind is collections.deque:
            node = [Kind.DEQUE, self.nodes(items, range(len(items))), value.maxlen]
        elif kind is list or kind is tuple:
            node = [Kind.COLLECTION, COLLECTIONS.index(kind), self.nodes(items, range(len(items)))]
        else:
            node = [Kind.COLLECTION, COLLECTIONS.index(kind), self.nodes(items, items, ", member {!r}")]
        self._open.remove(key)
        self._numbers[key] = len(self._numbers)
        return node

    def _extra(self, mapping: Any) -> Any:
        if type(mapping) is collections.OrderedDict and (names := list(vars(mapping))):
            return [names, self.nodes(list(vars(mapping).values()), names, ".{}")]  # torch's versions of each module
        if type(mapping) is not collections.defaultdict:
            return None
        if mapping.default_factory not in DEFAULT_FACTORIES:
            raise TypeError(f"cannot send a defaultdict of {mapping.default_factory!r}: make it a dict first")
        return DEFAULT_FACTORIES.index(mapping.default_factory)

    def _array(self, array: Any) -> Any:
        dtype = array.dtype
        description = describe(dtype)
        buffer, shape, axes = self._memory(array if type(description) is str else with_blank_gaps(array))
        return self._once((_ARRAY, buffer, description, shape, axes), (buffer, dtype, shape, axes))

    def _tensor(self, tensor: Any, parameter: bool) -> Any:
        dtype, requires_grad = tensor_type(tensor.dtype)[0], tensor.requires_grad
        if raw := raw_bytes(tensor):
            buffer, shape, axes = self._buffer(raw, raw[2], raw[1:]), tuple(tensor.shape), None
        else:
            if tensor.is_cuda and not self._from_gpu:
                raise TypeError(f"cannot send a Tensor on {tensor.device} inside a state: call .cpu() on it first")
            tensor = tensor.detach().cpu() if tensor.is_cuda else tensor
            buffer, shape, axes = self._memory(as_array(tensor.resolve_conj().resolve_neg(), "it").data)
        node = _TENSOR, buffer, dtype, shape, axes, requires_grad, parameter
        return self._once(node, node)

    def _memory(self, array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...] | None]:
        """An array travels in the order of its memory, and so keeps a layout such as channels_last."""
        axes, size = None, array.nbytes
        if not array.flags.c_contiguous:
            order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
            array, axes = array.transpose(order), tuple(sorted(range(array.ndim), key=order.__getitem__))
        place: object
        whole = array if array.base is None else array.base
        if not array.flags.c_contiguous:
            place = array.ctypes.data, array.itemsize, array.shape, array.strides
        elif type(whole) is np.ndarray and whole.base is None and whole.nbytes == size:
            place = id(whole)  # far quicker to find than an address
        else:
            place = (array.ctypes.data, size) if size else object()
        return self._buffer(array, size, place), array.shape, axes

    def _buffer(self, piece: Any, size: int, place: object) -> int:
        number = self._buffers.setdefault(place, count := len(self.sizes))
        if number == count:
            self.sizes.append(size)
            self.pieces += (piece, _PADDING[-size % ALIGNMENT]) if size % ALIGNMENT else (piece,)
        return number

    def _once(self, node: tuple[Any, ...], key: object) -> Any:
        if key in self._numbers:
            return [Kind.SAME, self._numbers[key]]
        self._numbers[key] = len(self._numbers)
        return node


def _advice(value: Any) -> str:
    if hasattr(value, "state_dict"):
        return "Send its state_dict()."
    if hasattr(value, "bit_generator"):
        return "Send its bit_generator.state."
    if getter := next((name for name in ("get_state", "getstate") if hasattr(value, name)), None):
        return f"Send its {getter}()."
    bases: Iterable[type] = (np.ndarray, *MAPPINGS, *COLLECTIONS, int, float, str, bytes)
    if base := next((base for base in bases if isinstance(value, base)), None):
        return f"It could not come back as that type: convert it to a plain {base.__name__}."
    return "A state may hold dicts, lists, tuples, sets, None, numbers, str, bytes, dtypes, arrays and tensors."
