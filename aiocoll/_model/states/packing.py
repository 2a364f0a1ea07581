"""Lays a state out as a message. Its plain values are copied into the outline, and its arrays are only pointed to."""

import collections
import ctypes
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._base.collector import collector_paused
from ..arrays import as_array, is_cupy, is_jax, is_random_key, raw_bytes, tensor_type
from ..cuda import to_host
from ..dtypes import describe, with_blank_gaps
from ..member import Member
from .layout import ALIGNMENT, COLLECTIONS, DEFAULT_FACTORIES, LENGTH_BYTES, MAPPINGS, MAX_NESTING, PLAIN, Kind
from .outline import encode_outline

# Plain integers are several times faster to look up and to encode.
_ARRAY, _TENSOR, _MAPPING = int(Kind.ARRAY), int(Kind.TENSOR), int(Kind.MAPPING)
_LONGEST_INLINE = 4096  # of bytes
_PADDING = [bytes(size) for size in range(ALIGNMENT)]


class Packed(NamedTuple):
    """A state laid out as a message."""

    pieces: list[Any]  # whose bytes, in index order, are the message
    numel: int = 0  # the elements of its arrays

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.pieces))


class _Refusal(Exception):
    """A value cannot be packed. Its path is gathered as the stack unwinds, which costs a good state nothing."""

    def __init__(self, error: Exception) -> None:
        self.error, self.path = error, ""


@collector_paused()
def pack(state: Any, *, from_gpu: bool = False) -> Packed:
    """Lay out `state`, or raise `TypeError` with the path of a bad value. `from_gpu` copies a GPU's arrays first."""
    packer = Packer(from_gpu)
    head, buffers = packer.pack(state)
    return Packed([head, *buffers], packer.numel)


def size_of(piece: Any) -> int:
    """Return the number of bytes in a piece of a packed state."""
    if type(piece) is bytes:
        return len(piece)
    return int(piece[2] if type(piece) is tuple else piece.nbytes)


def bytes_of(piece: Any) -> memoryview:
    """Return the bytes of a piece of a packed state. They last as long as the piece does."""
    if type(piece) is tuple:  # from `raw_bytes`
        return memoryview((ctypes.c_char * piece[2]).from_address(piece[1])).cast("B")
    if isinstance(piece, np.ndarray):
        return np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data if piece.nbytes else memoryview(b"")
    return memoryview(piece)


class Packer:
    """Packs one state."""

    noun, one = "state", "a state"  # for errors

    def __init__(self, from_gpu: bool = False) -> None:
        self._from_gpu, self._torch = from_gpu, sys.modules.get("torch")
        self.numel = 0
        self._pieces: list[Any] = []
        self._sizes: list[int] = []
        self._buffers: dict[object, int] = {}  # by the memory that each is
        self._numbers: dict[object, int] = {}  # by a container's id, or by all that an array's node says
        self._open: set[int] = set()

    def pack(self, state: Any) -> tuple[bytes, list[Any]]:
        """Return the message up to its first buffer, and the pieces that follow."""
        try:
            tree = state if type(state) in PLAIN else self._node(state)
        except (_Refusal, TypeError, ValueError) as error:
            refusal = error if isinstance(error, _Refusal) else _Refusal(error)
            kind = ValueError if isinstance(refusal.error, ValueError) else TypeError
            path = refusal.path if len(refusal.path) < 300 else f"{refusal.path[:200]}...{refusal.path[-80:]}"
            raise kind(f"{self.noun}{path}: {refusal.error}") from None
        outline = encode_outline([self._sizes, tree])
        padding = _PADDING[-(LENGTH_BYTES + len(outline)) % ALIGNMENT]
        return b"".join((len(outline).to_bytes(LENGTH_BYTES), outline, padding)), self._pieces

    def nodes(self, values: Sequence[Any], names: Sequence[Any], form: str = "[{!r}]") -> Sequence[Any]:
        """Return a node for each value. Each of `names`, in the `form`, is the last step of a value's path."""
        if PLAIN.issuperset(map(type, values)):
            return values
        nodes: list[Any] = []
        try:
            for value in values:
                nodes.append(value if type(value) in PLAIN else self._node(value))
        except (_Refusal, TypeError, ValueError) as error:
            refusal = error if isinstance(error, _Refusal) else _Refusal(error)
            refusal.path = form.format(names[len(nodes)]) + refusal.path
            raise refusal from None
        return nodes

    def _node(self, value: Any) -> Any:
        kind, torch = type(value), self._torch
        if kind is np.ndarray:
            return self._array(value)
        if torch and (kind is torch.Tensor or kind is torch.nn.Parameter):
            return self._tensor(value, kind is not torch.Tensor)
        if kind is collections.defaultdict and value.default_factory not in DEFAULT_FACTORIES:
            return self._unsupported(value)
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
        if kind is Member:
            return [Kind.MEMBER, self.nodes(list(value), value._fields, ".{}")]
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
            if is_random_key(value):
                return [Kind.JAX_KEY, self._node(jax.random.key_data(value)), str(jax.random.key_impl(value))]
            return [Kind.JAX_ARRAY, self._array(np.asarray(value)), value.weak_type]
        if is_cupy(value):
            if not self._from_gpu:
                raise TypeError(f"cannot send a CuPy array inside {self.one}: call .get() on it first")
            return self._array(to_host(value))
        if torch and type(value) is torch.dtype:
            return [Kind.TORCH_DTYPE, str(value).removeprefix("torch.")]
        if torch and type(value) is torch.Size:
            return [Kind.TORCH_SIZE, list(value)]
        if torch and type(value) is torch.device:
            return [Kind.TORCH_DEVICE, str(value)]
        return self._unsupported(value)

    def _unsupported(self, value: Any) -> Any:
        if type(value) is collections.defaultdict:
            raise TypeError(f"cannot send a defaultdict of {value.default_factory!r}: make it a dict first")
        raise TypeError(f"cannot send a value of type {type(value).__name__}. {_advice(value)}")

    def _container(self, value: Any) -> Any:
        if (key := id(value)) in self._numbers:
            return [Kind.SAME, self._numbers[key]]
        if key in self._open:
            raise TypeError(f"cannot send a {type(value).__name__} that contains itself")
        if len(self._open) >= MAX_NESTING:
            raise ValueError(f"the {self.noun} is nested more than {MAX_NESTING} deep")
        self._open.add(key)
        kind, items = type(value), list(value)
        if kind in MAPPINGS:
            keys, values = self.nodes(items, items, ", key {!r}"), self.nodes(list(value.values()), items)
            node = [_MAPPING, MAPPINGS.index(kind), keys, values, self._extra(value)]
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
        if type(mapping) is collections.OrderedDict and (attributes := self._attributes(mapping)):
            return [names := list(attributes), self.nodes(list(attributes.values()), names, ".{}")]
        return DEFAULT_FACTORIES.index(mapping.default_factory) if type(mapping) is collections.defaultdict else None

    def _attributes(self, mapping: Any) -> dict[str, Any]:
        """Return the attributes that travel with an `OrderedDict`. torch keeps its modules' versions in one."""
        return dict(vars(mapping))

    def _array(self, array: Any) -> Any:
        dtype = array.dtype
        description = describe(dtype)
        buffer, shape, axes = self._memory(array if type(description) is str else with_blank_gaps(array))
        return self._once((_ARRAY, buffer, description, shape, axes), (buffer, dtype, shape, axes), array.size)

    def _tensor(self, tensor: Any, parameter: bool) -> Any:
        dtype, requires_grad = tensor_type(tensor.dtype)[0], tensor.requires_grad
        if raw := raw_bytes(tensor):
            buffer, shape, axes = self._buffer(raw, raw[2], raw[1:]), tuple(tensor.shape), None
        else:
            if tensor.is_cuda and not self._from_gpu:
                raise TypeError(f"cannot send a Tensor on {tensor.device} inside {self.one}: call .cpu() on it first")
            tensor = tensor.detach().cpu() if tensor.is_cuda else tensor
            buffer, shape, axes = self._memory(as_array(tensor.resolve_conj().resolve_neg(), "it").data)
        node = _TENSOR, buffer, dtype, shape, axes, requires_grad, parameter
        return self._once(node, node, tensor.numel())

    def _memory(self, array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...] | None]:
        """Return an array's buffer, shape and axes in the order of its memory, which keeps such as channels_last."""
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
        number = self._buffers.setdefault(place, count := len(self._sizes))
        if number == count:
            self._sizes.append(size)
            self._pieces += (piece, _PADDING[-size % ALIGNMENT]) if size % ALIGNMENT else (piece,)
        return number

    def _once(self, node: tuple[Any, ...], key: object, numel: int) -> Any:
        """Return an array's node, or a reference if it has been seen before."""
        if key in self._numbers:
            return [Kind.SAME, self._numbers[key]]
        self._numbers[key] = len(self._numbers)
        self.numel += numel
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
    return "Use dicts, lists, tuples, sets, None, numbers, str, bytes, dtypes, arrays and tensors."
