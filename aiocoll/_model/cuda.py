"""CuPy, and the few calls of CUDA's driver that CuPy lacks or makes in a way that harms the caller."""

import contextlib
import ctypes
import functools
import sys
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
def _slow() -> ctypes.CDLL:
    """Its calls let go of the GIL."""
    return ctypes.CDLL(_DRIVER)


@functools.cache
def _quick() -> ctypes.CDLL:
    """Its calls keep the GIL, which can take milliseconds to get back. Only for those that never wait."""
    return ctypes.PyDLL(_DRIVER)


def check(status: int, doing: str) -> None:
    if status:
        name = ctypes.c_char_p()
        _quick().cuGetErrorName(status, ctypes.pointer(name))
        raise DeviceError(f"CUDA failed while {doing}: {(name.value or b'error %d' % status).decode()}")


def start_driver() -> None:
    """CuPy would hold the GIL for the second that this can take. If it fails, CuPy's next call says why."""
    with contextlib.suppress(OSError):
        _slow().cuInit(0)


def current_ordinal() -> int:
    """This thread's device, found without starting CUDA."""
    torch, ordinal = sys.modules.get("torch"), ctypes.c_int(0)
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    with contextlib.suppress(OSError):
        _quick().cuCtxGetDevice(ctypes.pointer(ordinal))  # which leaves it alone if the thread has none
    return ordinal.value


def device_at(address: int) -> int:
    """Where that memory is. Asking CUDA's runtime would open a context on the thread's device."""
    if not address:  # an empty array
        return current_ordinal()
    ordinal = ctypes.c_int()
    status = _slow().cuPointerGetAttribute(ctypes.pointer(ordinal), _DEVICE_ORDINAL, ctypes.c_uint64(address))
    check(status, "finding an array's device")
    return ordinal.value


class _PrimaryContext:
    def __init__(self, ordinal: int) -> None:
        self._handle, device = ctypes.c_void_p(), ctypes.c_int()
        self._push, self._pop = _quick().cuCtxPushCurrent_v2, _quick().cuCtxPopCurrent_v2
        doing = f"opening device {ordinal}"
        check(_slow().cuDeviceGet(ctypes.pointer(device), ordinal), doing)
        check(_slow().cuDevicePrimaryCtxRetain(ctypes.pointer(self._handle), device), doing)

    def __enter__(self) -> None:
        check(self._push(self._handle), "selecting a device")

    def __exit__(self, *error: object) -> None:
        self._pop(None)


@functools.cache
def on_device(ordinal: int) -> contextlib.AbstractContextManager[None]:
    """Makes a device current for a block.

    Leaving CuPy's `Device` selects the one before, which in a thread that had chosen none opens a context on GPU 0.
    """
    return _PrimaryContext(ordinal)


def is_capturing(stream: int) -> bool:
    """Whether what goes to this stream is being recorded as a CUDA graph."""
    if not stream:
        return False
    capturing = ctypes.c_int(0)
    _slow().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.pointer(capturing))
    return bool(capturing.value)


def is_busy(stream: int) -> bool:
    """Whether kernels may still run on it. After an error none does."""
    return bool(_slow().cuStreamQuery(ctypes.c_void_p(stream)) == _NOT_READY)


def is_pending(event: int) -> bool:
    return bool(_slow().cuEventQuery(ctypes.c_size_t(event)) == _NOT_READY)


def ignore_captures() -> None:
    """Or this thread's queries and allocations would spoil a CUDA graph that another thread is recording."""
    check(
        _quick().cuThreadExchangeStreamCaptureMode(ctypes.pointer(ctypes.c_int(_CAPTURE_RELAXED))), "starting a thread"
    )


def event_query() -> int:
    """The address of `cuEventQuery`."""
    return ctypes.cast(_slow().cuEventQuery, ctypes.c_void_p).value or 0
