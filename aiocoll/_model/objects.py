"""Turns the values of the object calls into bytes and back: msgpack, never pickle, so a peer's bytes run no code.

Tuples come back as lists, and subclasses of the plain types as those types. An array, a NumPy scalar or a tensor is a
msgpack extension that holds the length of a header, the header, and the elements in C order.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np

from .arrays import is_cupy, is_dense
from .dtypes import build_dtype, build_torch_dtype, describe, with_blank_gaps

MAX_OBJECT_BYTES = 256 * 2**20
MAX_NESTING = 100

_ARRAY, _SCALAR, _TENSOR, _PARAMETER = range(4)  # extension codes
_PREFIX = 4  # bytes that give the length of an extension's header
_KEYS = (type(None), int, float, str, bytes, np.generic)
_BASES: dict[type, Callable[[Any], object]] = {
    dict: lambda value: dict(value.items()),
    list: list,
    tuple: list,
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,  # str() of an enum gives its name
    bytes: bytes,
    bytearray: bytes,
}


def encode(obj: object) -> bytes:
    """Raises `TypeError` for a value that cannot be encoded, and `ValueError` for one past the limits."""
    _measure(obj, set())
    try:
        data: bytes = msgpack.packb(obj, default=_simplify, strict_types=True)
    except UnicodeEncodeError as error:
        raise TypeError(f"cannot send a str that is not valid Unicode: {error.reason}") from None
    _check_size(len(data))
    return data


def decode(data: bytes | bytearray | memoryview) -> Any:
    """Raises `ValueError` for malformed bytes, or if they need a library that is not installed."""
    _check_size(len(data))
    with refusing_malformed("object"):
        obj = unpack_checked(data, ext_hook=_unpack_extension, strict_map_key=False)
        _measure(obj, set())
    return obj


def unpack_checked(data: bytes | bytearray | memoryview, **options: Any) -> Any:
    """msgpack allocates a list at its declared length, so first see that the data holds all that it declares."""
    scanner = msgpack.Unpacker(max_buffer_size=len(data) or 1)
    scanner.feed(data)
    scanner.skip()
    del scanner
    return msgpack.unpackb(data, **options)


@contextlib.contextmanager
def refusing_malformed(what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ValueError(f"the {what} needs {error.name}, which cannot be imported here") from error
    except MemoryError:
        raise
    except Exception as error:  # msgpack, NumPy and torch each refuse bad input with errors of their own
        raise ValueError(f"the {what} received is malformed: {str(error) or type(error).__name__}") from error


def _check_size(size: int) -> int:
    if size > MAX_OBJECT_BYTES:
        raise ValueError(
            f"the object takes at least {size} bytes, and the limit is {MAX_OBJECT_BYTES}. "
            "Send large values with the state calls or the array calls, which have no limit."
        )
    return size


def _measure(obj: Any, parents: set[int]) -> int:
    """Refuse what cannot be sent, before anything is copied, and return a lower bound on the encoded size."""
    if isinstance(obj, np.ndarray | np.generic):
        if hasattr(obj, "mask"):
            raise TypeError(f"cannot send a {type(obj).__name__}: send its data and its mask")
        describe(obj.dtype)
        return _check_size(obj.nbytes + 1)
    if obj is None or isinstance(obj, float):
        return 1
    if isinstance(obj, int):
        if not -(2**63) <= obj < 2**64:
            raise TypeError(f"cannot send an int of {obj.bit_length()} bits: it must fit in int64 or uint64")
        return 1
    if isinstance(obj, str | bytes | bytearray):
        return _check_size(len(obj) + 1)
    if isinstance(obj, memoryview):
        if not obj.c_contiguous:
            raise TypeError("cannot send a memoryview that is not contiguous: call .tobytes() on it first")
        return _check_size(obj.nbytes + 1)
    if isinstance(obj, dict | list | tuple) and not isinstance(obj, msgpack.ExtType):
        return _measure_container(obj, parents)
    torch = sys.modules.get("torch")
    if torch is not None and type(obj) in (torch.Tensor, torch.nn.Parameter):
        if not obj.is_cpu:
            raise TypeError(f"cannot send a Tensor on {obj.device} inside an object: call .cpu() on it first")
        if not is_dense(obj) or obj.is_quantized:
            raise TypeError("cannot send a sparse, quantized or nested Tensor: make it a plain dense one first")
        return _check_size(obj.numel() * obj.element_size() + 1)
    if is_cupy(obj):
        raise TypeError("cannot send a CuPy array inside an object: call .get() on it first")
    raise TypeError(
        f"cannot send a value of type {type(obj).__name__}. An object may hold None, bool, int, float, str, bytes, "
        "lists, tuples, dicts, NumPy arrays and scalars, and CPU tensors."
    )


def _measure_container(obj: dict[Any, Any] | list[Any] | tuple[Any, ...], parents: set[int]) -> int:
    if id(obj) in parents:
        raise TypeError(f"cannot send a {type(obj).__name__} that contains itself")
    if len(parents) >= MAX_NESTING:
        raise ValueError(f"the object is nested more than {MAX_NESTING} deep")
    parents.add(id(obj))
    size = 1
    if isinstance(obj, dict):
        for key in obj:
            if not isinstance(key, _KEYS) or isinstance(key, np.void):
                raise TypeError(f"cannot send a dict with a key of type {type(key).__name__}: use a str or a number")
            size = _check_size(size + _measure(key, parents))
    for value in obj.values() if isinstance(obj, dict) else obj:
        size = _check_size(size + _measure(value, parents))
    parents.remove(id(obj))
    return size


def _simplify(obj: Any) -> object:
    """msgpack calls this for each value that `_measure` passed and that is not exactly of a plain type."""
    if isinstance(obj, np.ndarray | np.generic):
        array = with_blank_gaps(np.asarray(obj))
        code = _ARRAY if isinstance(obj, np.ndarray) else _SCALAR
        return _pack_extension(code, [describe(array.dtype), array.shape], array.tobytes())
    for base, convert in _BASES.items():
        if isinstance(obj, base):
            return convert(obj)
    torch = sys.modules["torch"]
    elements = bytearray(obj.numel() * obj.element_size())
    if elements:  # obj.numpy() would leave the user's storage unable to resize, and does not know bfloat16
        torch.frombuffer(elements, dtype=obj.dtype).view(obj.shape).copy_(obj.detach())
    header = [str(obj.dtype).removeprefix("torch."), list(obj.shape), obj.requires_grad]
    return _pack_extension(_TENSOR if type(obj) is torch.Tensor else _PARAMETER, header, elements)


def _pack_extension(code: int, header: list[Any], elements: bytes | bytearray) -> object:
    packed = msgpack.packb(header)
    return msgpack.ExtType(code, b"".join((len(packed).to_bytes(_PREFIX), packed, elements)))


def _unpack_extension(code: int, data: bytes) -> object:
    start = _PREFIX + int.from_bytes(data[:_PREFIX])
    if start > len(data):
        raise ValueError("an array's header is cut short")
    header, elements = unpack_checked(data[_PREFIX:start]), memoryview(data)[start:]
    if code in (_TENSOR, _PARAMETER):
        return _build_tensor(code, header, elements)
    if code not in (_ARRAY, _SCALAR):
        raise ValueError(f"unknown extension {code}")
    description, shape = header
    dtype = build_dtype(description)
    check_shape(shape, dtype.itemsize, len(elements))
    array: Any = np.ndarray(shape, dtype, bytearray(elements))
    return array[()] if code == _SCALAR else array


def _build_tensor(code: int, header: Any, elements: memoryview) -> object:
    name, shape, requires_grad = header
    torch, dtype = build_torch_dtype(name)
    check_shape(shape, dtype.itemsize, len(elements))
    tensor = torch.empty(shape, dtype=dtype, device="cpu")  # torch's own memory, so that it is aligned and can resize
    if elements:
        tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(bytearray(elements), dtype=torch.uint8))
    return torch.nn.Parameter(tensor, requires_grad) if code == _PARAMETER else tensor.requires_grad_(requires_grad)


def check_shape(shape: Any, itemsize: int, size: int) -> None:
    if not isinstance(shape, list) or len(shape) > 64 or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("an array's shape is not a short list of counts")
    if math.prod(shape) * itemsize != size:
        raise ValueError(f"an array of shape {tuple(shape)} came with {size} bytes")
