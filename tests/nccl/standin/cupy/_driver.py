"""The calls of libcuda that aiocoll makes through ctypes. Importing this makes ctypes find them here."""

import ctypes
from types import SimpleNamespace

from . import _rules, cuda

_NOT_READY = 600


def _giving(function):
    """The driver returns a status, and its result through the first argument."""

    def call(result, *arguments):
        result[0] = function(*(getattr(each, "value", each) for each in arguments))
        return 0

    return call


def _retain(device):
    _rules.open_context(device)
    return device + 1


def _name(uuid, device):
    ctypes.memmove(uuid, bytes([cuda._visible[device.value]] * 16), 16)
    return 0


def _push(context):
    cuda._current.pushed.append(cuda._current.device)
    cuda._current.device = context.value - 1
    return 0


def _pop(_):
    cuda._current.device = cuda._current.pushed.pop()
    return 0


_LIBRARY = SimpleNamespace(
    cuInit=lambda flags: 0,
    cuGetErrorName=lambda status, name: 1,
    cuDeviceGet=_giving(lambda ordinal: ordinal),
    cuDeviceGetUuid_v2=_name,
    cuDevicePrimaryCtxRetain=_giving(_retain),
    cuCtxGetDevice=_giving(lambda: cuda._current.device),
    cuPointerGetAttribute=_giving(lambda attribute, address: max(_rules.contexts)),
    cuCtxPushCurrent_v2=_push,
    cuCtxPopCurrent_v2=_pop,
    cuStreamGetCaptureInfo_v2=lambda stream, *found: 0,
    cuGraphGetNodes=lambda graph, nodes, count: 0,
    cuStreamQuery=lambda stream: 0 if cuda._streams[stream.value].done else _NOT_READY,
    cuThreadExchangeStreamCaptureMode=ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda mode: 0),
    cuEventQuery=ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(
        lambda event: cuda._failure or (0 if cuda._events[event].done else _NOT_READY)
    ),
)


def _loader(real):
    return lambda name, *args, **options: _LIBRARY if name == "libcuda.so.1" else real(name, *args, **options)


ctypes.CDLL, ctypes.PyDLL = _loader(ctypes.CDLL), _loader(ctypes.PyDLL)
