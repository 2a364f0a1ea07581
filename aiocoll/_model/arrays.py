"""The one place that knows array libraries: any array becomes a view of its memory, never a copy."""

import functools
import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._engine import shared_pages
from ..errors import DeviceError
from .cuda import device_at, import_cupy, on_device
from .fields import extents_between_gaps
from .spec import Form, Shape

_DLPACK_CUDA = (2, 13)  # device memory and managed memory


@dataclass(eq=False, repr=False, slots=True)
class Array:
    """An array as backends see it.

    Attributes:
        data: A NumPy or CuPy array over the caller's own memory. It may be strided, 0-d, empty or big-endian.
        dtype: The element type's name. If NumPy lacks it, as with a tensor's bfloat16, `data` holds the bits as
            unsigned integers.
        device: A CUDA ordinal, or None.
        source: The object that the caller passed.
    """

    source: Any
    data: Any
    dtype: str
    device: int | None = None


class _Borrowed:
    """Memory that another library owns, in the form that NumPy and CuPy adopt."""

    def __init__(self, owner: Any, protocol: str, address: int, typestr: str, shape: Shape, strides: Any) -> None:
        self.owner = owner
        interface = {"version": 3, "data": (address, False), "typestr": typestr, "shape": shape, "strides": strides}
        setattr(self, protocol, interface)


def as_array(x: Any, name: str) -> Array:
    """View any array's memory as an `Array`. `name` is the argument's, for errors."""
    if type(x) is np.ndarray:
        return Array(x, x, _dtype_name(x.dtype))
    if is_tensor(x):
        return _from_tensor(x, name)
    if is_cupy(x):
        return Array(x, x, _dtype_name(x.dtype), x.data.device_id)
    if _is_on_gpu(x, name):
        data = _from_device_memory(x)
        return Array(x, data, _dtype_name(data.dtype), data.data.device_id)
    if "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, and its mask would be ignored: pass {name}.filled() or {name}.data")
    data = _from_host_memory(x, name)
    return Array(x, data, _dtype_name(data.dtype))


def describe_on_device(x: Any) -> tuple[int, int, int, int, Shape] | bool:
    """Return a contiguous CuPy array's address, size, device, dtype number and shape, on which its checks depend.

    Of anything else, return whether it is a tensor that holds its own elements.
    """
    if is_cupy(x) and x.flags.c_contiguous and (dtype := x.dtype).isbuiltin:
        return (memory := x.data).ptr, x.nbytes, memory.device_id, dtype.num, x.shape
    return is_tensor(x) and not hasattr(x, "wait") and is_dense(x)


def _from_device_memory(x: Any) -> Any:
    cupy = import_cupy()
    if hasattr(x, "__dlpack__"):
        with on_device(int(x.__dlpack_device__()[1])):
            return cupy.from_dlpack(x)
    facts = x.__cuda_array_interface__
    if facts.get("mask") is not None:
        raise TypeError("a masked array's mask would be ignored: pass its data")
    address, shape = facts["data"][0], tuple(facts["shape"])
    return _device_view(x, device_at(address), address, facts["typestr"], shape, facts.get("strides"))


def _device_view(owner: Any, device: int, address: int, typestr: str, shape: Shape, strides: Any) -> Any:
    """View a GPU's memory. `cupy.asarray(owner)` would block on the owner's stream, and copy to the current device."""
    try:
        cupy = import_cupy()
    except DeviceError:  # enough to check the call, which the group then refuses in a way that tells the other ranks
        view = np.asarray(_Borrowed(owner, "__array_interface__", address or 1, typestr, shape, strides))
        facts = {name: getattr(view, name) for name in ("dtype", "itemsize", "ndim", "shape", "size", "strides")}
        flags = SimpleNamespace(c_contiguous=view.flags.c_contiguous)
        return SimpleNamespace(**facts, flags=flags, data=SimpleNamespace(ptr=address))
    with on_device(device):
        return cupy.asarray(_Borrowed(owner, "__cuda_array_interface__", address, typestr, shape, strides))


def producer_stream(array: Array) -> int | None:
    """Return the stream that a foreign array's users must wait for. DLPack has already made the current one wait."""
    return None if hasattr(x := array.source, "__dlpack__") else x.__cuda_array_interface__.get("stream")


def is_cupy(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))  # another thread may be importing it


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: Any) -> bool:
    """Whether it is NumPy's, torch's or CuPy's. JAX's arrays, which cannot be written, do not count."""
    return isinstance(x, np.ndarray) or is_tensor(x) or is_cupy(x)


def is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def owner_of(x: Any) -> Any:
    """Return what holds the memory of an `Array` or of its `wire_view`, unless that is NumPy itself."""
    if type(x) is Array:
        if x.device is None:
            return owner_of(x.data)
        return x.source.untyped_storage() if is_tensor(x.source) else None
    if type(x) is tuple and len(x) == 3:  # from `raw_bytes`
        return x[0]
    base: Any = getattr(x[0] if type(x) is tuple else x, "base", None)
    while hasattr(base, "base"):
        base = base.base
    return base.owner if type(base) is _Borrowed else base


def increment_versions(outputs: list[Array]) -> None:
    """Tell autograd that the tensors among these are written, so that it refuses to use their old values."""
    for output in outputs:
        if output.source is not output.data and is_tensor(output.source):
            sys.modules["torch"]._C._increment_version((output.source,))


def is_storage(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.UntypedStorage)


def check_storage(tensor: Any, name: str) -> None:
    """Refuse a tensor whose elements lie outside its storage, as they do after that has been freed or shrunk."""
    if not tensor.numel():
        return
    last = tensor.numel() - 1
    if not tensor.is_contiguous():
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if not tensor.data_ptr() or needed > tensor.untyped_storage().nbytes():
        raise ValueError(
            f"{name} has no memory of its own, or too little: its storage was freed or shrunk, or it wraps another "
            "tensor. Of a sharded or wrapped one, pass the local tensor."
        )


def is_jax(x: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(x, jax.Array)


def is_random_key(x: Any) -> bool:
    return is_jax(x) and bool((dtypes := sys.modules["jax"].dtypes).issubdtype(x.dtype, dtypes.prng_key))


def _is_on_gpu(x: Any, name: str) -> bool:
    if is_jax(x) and len(devices := x.devices()) > 1:  # which DLPack cannot describe
        if any(device.platform != "cpu" for device in devices):
            raise TypeError(f"{name} is sharded over {len(devices)} devices: pass the data of one of its shards")
        return False
    return hasattr(x, "__cuda_array_interface__") or (
        hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in _DLPACK_CUDA
    )


def _from_host_memory(x: Any, name: str) -> Any:
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if isinstance(x, list | tuple):
        raise TypeError(f"{name} must be one array, not a {type(x).__name__}: stack or concatenate its blocks")
    if isinstance(x, np.generic) or is_jax(x):
        data = np.asarray(x).view()
        data.flags.writeable = False
        return data
    try:
        return np.asarray(memoryview(x))
    except TypeError:
        if hasattr(x, "__dlpack__"):
            return np.from_dlpack(x)
    raise TypeError(
        f"{name} must be an array (NumPy, torch, CuPy, DLPack or a buffer), not {type(x).__name__}. For other values "
        "use the object calls, such as all_gather_object."
    )


@functools.lru_cache(maxsize=256)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject:
        raise TypeError(
            f"arrays of dtype {dtype} hold Python objects, which have no bytes to send: use the object calls"
        )
    return str(dtype) if dtype.names else dtype.name


@functools.cache
def tensor_type(dtype: Any) -> tuple[str, str]:
    """Return a torch dtype's name, and the NumPy type that holds its bits."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith("q"):
        raise TypeError(f"quantized tensors ({dtype}) are not supported: pass tensor.int_repr()")
    return name, np.dtype(name if hasattr(np, name) else f"u{dtype.itemsize}").str


def _from_tensor(x: Any, name: str) -> Array:
    # Not tensor.numpy(): that forbids resizing the storage for ever after, which FSDP needs to do.
    if hasattr(x, "wait"):  # the result of a functional collective, perhaps still in flight
        return Array(x, (inner := _from_tensor(x.wait(), name)).data, inner.dtype, inner.device)
    if not is_dense(x) or not (x.is_cpu or x.is_cuda):
        raise TypeError(f"{name} must be a dense tensor on the CPU or a CUDA device, not {x.layout} on {x.device}")
    if x.is_conj() or x.is_neg():
        raise ValueError(f"{name} is a lazy conjugate or negation: pass {name}.resolve_conj().resolve_neg()")
    dtype, typestr = tensor_type(x.dtype)
    shape, address = tuple(x.shape), x.data_ptr()
    strides = None if x.is_contiguous() else tuple(stride * x.element_size() for stride in x.stride())
    storage = x.untyped_storage()  # held in place of the tensor, whose .data may be replaced meanwhile
    check_storage(x, name)
    if x.is_cuda:
        return Array(x, _device_view(storage, x.device.index, address, typestr, shape, strides), dtype, x.device.index)
    if 0 in shape:
        return Array(x, np.empty(shape, typestr), dtype)
    return Array(x, np.asarray(_Borrowed(storage, "__array_interface__", address, typestr, shape, strides)), dtype)


def raw_bytes(tensor: Any) -> tuple[Any, int, int] | None:
    """Return the storage, address and size of a contiguous CPU tensor, which the engine takes as an input.

    It is several times quicker than `as_array`, to which it leaves all other tensors, sound or not, by giving None.
    """
    if not (tensor.is_cpu and is_dense(tensor) and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    storage, address, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
    return (
        (storage, address, size)
        if size and address and address + size <= storage.data_ptr() + storage.nbytes()
        else None
    )


def form_of(array: Array) -> Form:
    data, extents = array.data, extents_between_gaps(array.data.dtype)
    return Form(array.dtype, data.itemsize if extents is None else sum(size for _, size in extents), data.shape)


def is_writable(array: Array) -> bool:
    if array.device is None:
        return bool(array.data.flags.writeable)
    if array.source is array.data or is_tensor(array.source):
        return True
    interface = getattr(array.source, "__cuda_array_interface__", None)
    return not is_jax(array.source) and not (interface and interface["data"][1])


def geometry(array: Array) -> Any:
    """Return a NumPy array at the same addresses, for tests of overlap. A GPU's must never be read."""
    data = array.data
    if array.device is None:
        return data
    if not data.size:
        return np.empty(data.shape, f"V{data.itemsize}")
    return np.asarray(
        _Borrowed(data, "__array_interface__", data.data.ptr, f"|V{data.itemsize}", data.shape, data.strides)
    )


def wire_view(array: Array) -> Any:
    """Return a view whose bytes, read in index order, are the elements in this machine's byte order.

    If the elements have gaps it comes in a tuple, with the parts of an element that lie between them.
    """
    data = array.data
    if (extents := extents_between_gaps(data.dtype)) is not None:
        return data, extents
    if data.dtype.isnative or data.dtype.names:
        return data
    unit = {"c": data.itemsize // 2, "U": 4}.get(data.dtype.kind, data.itemsize)
    return data[..., None].view(np.uint8).reshape(*data.shape, data.itemsize // unit, unit)[..., ::-1]


def empty_like(array: Array, shape: Shape) -> Array:
    source = array.source
    if is_tensor(source):
        return _from_tensor(sys.modules["torch"].empty(shape, dtype=source.dtype, device=source.device), "out")
    if array.device is None:
        gapped = extents_between_gaps(array.data.dtype) is not None  # nothing will write its gaps
        data = (np.zeros if gapped else np.empty)(shape, array.data.dtype)
    else:
        with on_device(array.device):
            data = import_cupy().empty(shape, array.data.dtype)
    return Array(data, data, array.dtype, array.device)


def empty_shared(shape: Any, dtype: Any) -> Any:
    """Allocate an array in the process's shared heap, unless that would gain nothing or has no room."""
    torch: Any = sys.modules.get("torch")
    as_tensor = torch is not None and isinstance(dtype, torch.dtype)
    bits = np.dtype(tensor_type(dtype)[1] if as_tensor else dtype)
    _dtype_name(bits)
    ordinary = np.empty(shape, bits)  # which checks the shape, and costs nothing until it is touched
    pages: Any = shared_pages(ordinary.nbytes)
    if not as_tensor:
        return np.ndarray(ordinary.shape, ordinary.dtype, pages) if pages else ordinary
    tensor = torch.empty(ordinary.shape, dtype=dtype, device="cpu")
    if pages:
        tensor.set_(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), 0, tensor.shape)
    return tensor


def adopt(like: Array, shape: Shape, take: Callable[[int, int], Any]) -> Array:
    """Make an array of the same kind and dtype over the bytes that `take(0, size)` gives."""
    if 0 in shape:
        return empty_like(like, shape)
    dtype = like.data.dtype if like.data.dtype.names else like.data.dtype.newbyteorder("=")
    memory = take(0, math.prod(shape) * dtype.itemsize)
    if is_tensor(like.source):
        return _from_tensor(sys.modules["torch"].frombuffer(memory, dtype=like.source.dtype).resize_(shape), "out")
    data: Any = np.ndarray(shape, dtype, memory)
    return Array(data, data, like.dtype)


def to_jax(data: Any, weak_type: bool) -> Any:
    """Make a JAX array of a NumPy one. A weak type gives way to the other operand's, as a literal's does."""
    jnp = importlib.import_module("jax.numpy")
    return jnp.full(data.shape, data.dtype.type(0).item()).at[...].set(data) if weak_type else jnp.asarray(data)


def result_of(output: Array, like: Array) -> tuple[Any, bool]:
    """Return what the user gets for an `empty_like`, and whether that is a function to call once it is written."""
    if not is_jax(like.source):
        return output.source, False
    jnp = sys.modules["jax.numpy"]  # its arrays cannot be written, and so are made afterwards
    return lambda _: jnp.asarray(output.data) if output.device is None else jnp.from_dlpack(output.data), True
