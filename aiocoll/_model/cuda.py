"""CuPy, and the few calls of CUDA's driver that CuPy lacks or makes in a way that harms the caller."""

import contextlib
import ctypes
import functools
import sys
import uuid
from typing import Any

from ..errors import DeviceError

WHICH_EXTRA = (
    "Install aiocoll[cuda13], which fits PyPI's torch, or aiocoll[cuda12] if the rest of your packages use CUDA 12."
)

_DRIVER = "libcuda.so.1"
_CAPTURE_RELAXED, _DEVICE_ORDINAL, _NOT_READY = 2, 9, 600


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(f"arrays on a GPU need CuPy and NCCL ({error}). {WHICH_EXTRA}") from error
    return cupy


@functools.cache
def driver() -> ctypes.CDLL:
    """Load the driver so that its calls release the GIL."""
    return ctypes.CDLL(_DRIVER)


@functools.cache
def _driver_holding_gil() -> ctypes.CDLL:
    """Load the driver so that its calls keep the GIL, which is slow to get back. Only for those that never wait."""
    return ctypes.PyDLL(_DRIVER)


def check(status: int, doing: str) -> None:
    if status:
        name = ctypes.c_char_p()
        _driver_holding_gil().cuGetErrorName(status, ctypes.pointer(name))
        raise DeviceError(f"CUDA failed while {doing}: {(name.value or b'error %d' % status).decode()}")


def start_driver() -> None:
    """Start CUDA without the GIL, which CuPy would hold for up to a second. CuPy's next call reports a failure."""
    with contextlib.suppress(OSError):
        driver().cuInit(0)


def current_ordinal() -> int:
    """Return this thread's device, without starting CUDA."""
    torch, ordinal = sys.modules.get("torch"), ctypes.c_int(0)
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    with contextlib.suppress(OSError):
        _driver_holding_gil().cuCtxGetDevice(ctypes.pointer(ordinal))  # which leaves it alone if the thread has none
    return ordinal.value


def device_at(address: int) -> int:
    """Return the device that holds an address. Asking CUDA's runtime would open a context on the thread's device."""
    if not address:  # an empty array
        return current_ordinal()
    ordinal = ctypes.c_int()
    status = driver().cuPointerGetAttribute(ctypes.pointer(ordinal), _DEVICE_ORDINAL, ctypes.c_uint64(address))
    check(status, "finding an array's device")
    return ordinal.value


def _device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    check(driver().cuDeviceGet(ctypes.pointer(device), ordinal), f"finding device {ordinal}")
    return device


def uuid_of(ordinal: int) -> str:
    """Return a device's UUID. Unlike its PCI address, that differs between the partitions of one GPU."""
    name = ctypes.create_string_buffer(16)
    check(driver().cuDeviceGetUuid_v2(name, _device(ordinal)), f"naming device {ordinal}")
    return str(uuid.UUID(bytes=name.raw))


class PrimaryContext:
    """Makes a device current for a block."""

    def __init__(self, ordinal: int) -> None:
        self._handle = ctypes.c_void_p()
        self._push, self._pop = _driver_holding_gil().cuCtxPushCurrent_v2, _driver_holding_gil().cuCtxPopCurrent_v2
        status = driver().cuDevicePrimaryCtxRetain(ctypes.pointer(self._handle), _device(ordinal))
        check(status, f"opening device {ordinal}")
        self.address = self._handle.value

    def __enter__(self) -> None:
        check(self._push(self._handle), "selecting a device")

    def __exit__(self, *error: object) -> None:
        self._pop(None)


@functools.cache
def on_device(ordinal: int) -> PrimaryContext:
    """Make a device current for a block.

    Leaving CuPy's `Device` selects the one before, which in a thread that had chosen none opens a context on GPU 0.
    """
    return PrimaryContext(ordinal)


def to_host(array: Any) -> Any:
    """Copy a CuPy array to a NumPy one. Left to itself, `get` ends by selecting the thread's earlier device."""
    with on_device(array.data.device_id):
        return array.get()


def is_busy(stream: int) -> bool:
    """Whether kernels may still run on it. After an error none does."""
    return bool(driver().cuStreamQuery(ctypes.c_void_p(stream)) == _NOT_READY)


def is_pending(event: int) -> bool:
    return bool(driver().cuEventQuery(ctypes.c_size_t(event)) == _NOT_READY)


def ignore_captures() -> None:
    """Keep this thread's queries and allocations from spoiling a CUDA graph that another thread is recording."""
    mode = ctypes.c_int(_CAPTURE_RELAXED)
    check(_driver_holding_gil().cuThreadExchangeStreamCaptureMode(ctypes.pointer(mode)), "starting a thread")


def address_of(function: str) -> int:
    """Return the address of one of the driver's functions, for the engine to call."""
    return ctypes.cast(getattr(driver(), function), ctypes.c_void_p).value or 0
