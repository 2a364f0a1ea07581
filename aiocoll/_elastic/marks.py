"""Finds out cheaply whether an array has been written to, where a copy or a hash would cost too much."""

from typing import Any

import numpy as np

from .._model.arrays import is_cupy, is_dense, is_tensor, raw_bytes
from .._model.cuda import on_device
from .leaves import bytes_of, digest_of

_SMALL = 64 << 10  # bytes that are copied at every step without a thought
_SAMPLES = 64


def is_large(array: Any) -> bool:
    return (not is_tensor(array) or is_dense(array)) and bool(array.nbytes > _SMALL)


def copy_of(array: Any) -> Any:
    if is_tensor(array):
        return array.detach().clone()
    if is_cupy(array):
        with on_device(array.data.device_id):
            return array.copy()
    return array.copy("K")


def mark_of(array: Any, thorough: bool = False) -> object:
    """Changes if it is written to. torch counts writes, but not those of fused optimizers or through `.data`, so a
    sample is looked at too. NumPy counts none, so to be `thorough` all of the array is."""
    if is_tensor(array):
        return (0 if array.is_inference() else array._version), sample_of(array) if array.is_cpu else None
    return digest_of(array) if thorough else sample_of(array)


def sample_of(array: Any) -> bytes:
    """Some words from all over a large array."""
    if is_tensor(array):
        if (raw := raw_bytes(array)) is None:
            array = array.detach()
            thinned = array[tuple(slice(None, None, max(length // 8, 1)) for length in array.shape)]
            return bytes(bytes_of(raw_bytes(thinned.cpu().resolve_conj().resolve_neg().contiguous())))
        array = np.frombuffer(bytes_of(raw), np.uint32, raw[2] // 4)
    elif is_cupy(array):
        with on_device(array.data.device_id):
            return bytes(array.reshape(-1)[:: array.size // _SAMPLES | 1].get().tobytes())
    return bytes(array.flat[:: array.size // _SAMPLES | 1].tobytes())
