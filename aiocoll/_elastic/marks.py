"""Finds out whether a large array has been written to, without keeping a copy of it."""

from typing import Any

from .._model.arrays import is_cupy, is_dense, is_tensor, raw_bytes
from .._model.cuda import on_device
from .._model.states import bytes_of
from .leaves import digest_of

_SMALL = 64 << 10  # bytes that are copied at every step without a thought
_SAMPLES = 64


def is_large(array: Any) -> bool:
    """Whether to watch an array in place of copying it. Never CuPy's, which costs far more to hash than to copy."""
    return (is_dense(array) if is_tensor(array) else not is_cupy(array)) and bool(array.nbytes > _SMALL)


def copy_of(array: Any) -> Any:
    if is_tensor(array):
        return array.detach().clone()
    if is_cupy(array):
        with on_device(array.data.device_id):
            return array.copy()
    return array.copy("K")


def mark_of(array: Any, thorough: bool = False) -> object:
    """Return a value that changes if the array is written to. NumPy counts no writes, so its arrays are hashed.

    torch counts them, but not those of fused optimizers or through `.data`. So a sample is looked at too, or to be
    `thorough` the whole tensor.
    """
    if not is_tensor(array):
        return digest_of(array)
    version = 0 if array.is_inference() else array._version
    return version, digest_of(array) if thorough else sample_of(array) if array.is_cpu else None


def sample_of(tensor: Any) -> bytes:
    """Return some words from all over a large tensor."""
    if raw := raw_bytes(tensor):
        words = bytes_of(raw)[: raw[2] // 4 * 4].cast("I")
        return words[:: len(words) // _SAMPLES | 1].tobytes()
    thinned = tensor.detach()[tuple(slice(None, None, max(length // 8, 1)) for length in tensor.shape)]
    sample = raw_bytes(thinned.cpu().resolve_conj().resolve_neg().contiguous())
    return bytes(bytes_of(sample))
