"""Copies arrays of any library and device to and from plain bytes in host memory."""

import functools
import importlib
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._model.arrays import as_array, check_storage, is_cupy, is_dense, is_jax, is_tensor, tensor_type
from .._model.cuda import import_cupy, on_device
from .._model.dtypes import build_torch_dtype

Bytes: TypeAlias = NDArray[np.uint8]

_FLOATS = ("float", "bfloat")  # how their names begin
# From float32. CuPy lacks smaller floats, and between float32 and float64 it flushes subnormal numbers to zero.
_CUPY_NARROWS_TO = ("float16", "bfloat16")


def read_dtype(dtype: Any) -> str | None:
    """Return the name of a floating-point dtype of any library."""
    if dtype is None:
        return None
    is_named = isinstance(dtype, str) or type(dtype).__module__ == "torch"
    name = str(dtype).strip().lower().removeprefix("torch.") if is_named else np.dtype(dtype).name
    if not name.startswith(_FLOATS) or name in _FLOATS:
        raise ValueError(f"dtype must be a floating-point type, such as torch.bfloat16 or 'float16', not {dtype!r}")
    return name


def element_type(array: Any, cast: str | None) -> tuple[str, int]:
    """Return the name and the size that an array's elements are copied with. Raises if it cannot be copied."""
    if is_tensor(array):
        if not is_dense(array) or array.is_meta:
            raise TypeError(f"it must be a dense tensor that has memory, not {array.layout} on {array.device}")
        check_storage(array, "it")
        name = tensor_type(array.dtype)[0]
    elif array.dtype.kind in "biufc" or array.dtype.type.__module__ == "ml_dtypes":
        name = array.dtype.name
    else:
        raise TypeError(f"its elements must be numbers, not {array.dtype}")
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("it is a masked array, and its mask would be ignored: pass its .filled() or .data")
    name = cast if cast and name.startswith(_FLOATS) else name
    return name, (build_torch_dtype(name)[1] if is_tensor(array) else _numpy_dtype(name)).itemsize


def check_writable(array: Any) -> None:
    if is_jax(array):
        raise TypeError("JAX's arrays cannot be written: leave into out, and take the state that apply() returns")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError("it is read-only")
    strides = array.stride() if is_tensor(array) else array.strides
    if 0 not in array.shape and any(step == 0 < length - 1 for step, length in zip(strides, array.shape, strict=True)):
        raise ValueError("it is expanded or broadcast, so its elements share memory")


def place_of(array: Any) -> object:
    """Return what is equal for two arrays only if they are the same elements, as tied weights are."""
    if is_tensor(array):
        view = array.dtype, array.shape, array.stride(), array.is_conj(), array.is_neg()
        return array.device, array.data_ptr(), view
    if is_jax(array):
        return id(array)
    return array.data.ptr if is_cupy(array) else array.ctypes.data, array.dtype, array.shape, array.strides


def empty(shape: tuple[int, ...], dtype: str, as_tensor: bool) -> Any:
    if as_tensor:
        torch, kind = build_torch_dtype(dtype)
        return torch.empty(shape, dtype=kind, device="cpu")
    return np.empty(shape, _numpy_dtype(dtype))


def is_on_gpu(array: Any) -> bool:
    return bool(array.is_cuda) if is_tensor(array) else is_cupy(array)


def view(array: Any, index: tuple[Any, ...]) -> Any:
    """Return `array[index]`, of which autograd knows nothing."""
    return (array.detach() if is_tensor(array) else array)[index]


def pinned(size: int, like: Any) -> Bytes:
    """Return pinned memory from the library of a GPU's array, which caches it: freeing it would wait for the GPU."""
    if is_tensor(like):
        torch = sys.modules["torch"]
        with torch.cuda.device(like.device):
            memory: Bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return memory
    with on_device(like.data.device_id):
        return np.frombuffer(import_cupy().cuda.alloc_pinned_memory(size), np.uint8, size)


def copy_out(array: Any, memory: Bytes, dtype: str) -> None:
    """Copy an array's elements to `memory`, in index order and as that dtype. On a GPU that may take a copy there."""
    if is_tensor(array):
        torch, kind = build_torch_dtype(dtype)
        source = array.detach()
        if source.is_cuda:  # or else torch would bring it over as it is, and convert it here
            source = source.to(kind, memory_format=torch.contiguous_format)
        torch.from_numpy(memory).view(kind).view(array.shape).copy_(source)
        return
    target = memory.view(_numpy_dtype(dtype)).reshape(array.shape)
    if not is_cupy(array):
        return np.copyto(target, array, casting="unsafe")
    with on_device(array.data.device_id):
        if array.dtype == np.float32 and dtype in _CUPY_NARROWS_TO:
            array = array.astype(target.dtype, order="C")
        if array.dtype == target.dtype:
            array.get(out=target)
        else:
            np.copyto(target, array.get(), casting="unsafe")


def make_room(array: Any) -> None:
    """Raise unless the GPU has memory to write a strided array through. Its library then has that in its cache."""
    if is_tensor(array):
        if array.is_cuda and not array.is_contiguous():
            array.new_empty(array.shape)
    elif is_cupy(array) and not array.flags.c_contiguous:
        with on_device(array.data.device_id):
            import_cupy().empty(array.shape, array.dtype)


def copy_in(array: Any, memory: Bytes) -> None:
    """Copy elements from `memory` to an array. A GPU has them when this returns, whichever stream reads them."""
    if is_tensor(array):
        torch = sys.modules["torch"]
        with torch.inference_mode():  # the one mode in which every kind of tensor may be written
            array.copy_(torch.from_numpy(memory).view(array.dtype).view(array.shape))
        return
    source = memory.view(array.dtype.newbyteorder("=")).reshape(array.shape)
    if not is_cupy(array):
        return np.copyto(array, source)
    with on_device(array.data.device_id):
        cupy = import_cupy()
        row = array if array.flags.c_contiguous else cupy.empty(array.shape, array.dtype)
        row.set(source, stream := cupy.cuda.get_current_stream())
        if row is not array:
            cupy.copyto(array, row)
        stream.synchronize()


def host_view(array: Any) -> Any:
    """Return a NumPy array over the same memory, or None if that is on a device or is not simply its elements."""
    if is_tensor(array):
        return as_array(array, "it").data if array.is_cpu and not (array.is_conj() or array.is_neg()) else None
    return array if isinstance(array, np.ndarray) and array.dtype.isnative else None


def bytes_in(view: Any) -> Bytes:
    """Return a NumPy array's bytes in index order. They are copied only if they do not lie so."""
    return np.ascontiguousarray(view).reshape(-1).view(np.uint8)


@functools.cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(
            name if hasattr(np, name) else getattr(importlib.import_module("ml_dtypes"), name)
        )
    except ImportError:
        raise ValueError(f"NumPy has {name} only from the package ml_dtypes, which is not installed") from None
    except AttributeError:
        raise ValueError(f"there is no dtype named {name!r}") from None
    return dtype
