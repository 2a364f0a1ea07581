"""Compresses a piece, or the changes to one, without loss. The work is done without the GIL."""

import math
from typing import TypeAlias

import numpy as np
import xxhash
import zstandard

from .._engine import LONG_GAP, apply_changes, find_changes
from .copying import Bytes
from .plan import Piece

Frames: TypeAlias = tuple[bytes, ...]  # of Zstandard, one for each kind of byte, which then has a code of its own

# These bytes repeat only by chance, or in long runs. Hardly looking for repeats is both quicker and smaller.
_SETTINGS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_WIDEST = 8
_SAMPLE = 1 << 16  # changes


def diff(before: Bytes, after: Bytes, itemsize: int, most_changed: float, most_bytes: float) -> Frames | None:
    """Return the changes. None if more than this share of the elements have changed, or they take more bytes."""
    width = math.gcd(itemsize, _WIDEST)
    elements = after.size // width
    planes = np.empty((width, math.ceil(elements * most_changed)), np.uint8)
    gaps = np.empty(planes.shape[1] + elements // LONG_GAP, np.uint8)
    if (found := find_changes(before, after, gaps, planes)) is None:
        return None
    gap_bytes, count = found
    is_doubtful = count * width > most_bytes and count > _SAMPLE  # then a sample may spare compressing them in vain
    if is_doubtful and size_of(_compress(*planes[:, :_SAMPLE])) * count / _SAMPLE > most_bytes:
        return None
    changes = _compress(gaps[:gap_bytes], *planes[:, :count]) if count else ()
    return changes if size_of(changes) <= most_bytes else None


def patch(memory: Bytes, changes: Frames) -> None:
    """Make the changes in place. Raises `ValueError` if they are malformed."""
    if changes:
        gaps, *planes = (_expand(frame, memory.size) for frame in changes)
        apply_changes(memory, gaps, np.stack(planes))


def pack(memory: Bytes, itemsize: int) -> Frames:
    """Compress a whole piece. It is the exponents' bytes that shrink."""
    return _compress(*map(np.ascontiguousarray, memory.reshape(-1, math.gcd(itemsize, _WIDEST)).T))


def unpack(memory: Bytes, frames: Frames) -> None:
    for plane, frame in zip(memory.reshape(-1, len(frames)).T, frames, strict=True):
        plane[:] = _expand(frame, plane.size)


def size_of(frames: Frames) -> int:
    return sum(map(len, frames))


def digest(memory: Bytes) -> int:
    return xxhash.xxh3_64(memory.data).intdigest()  # in xxhash 3, xxh3_64_intdigest keeps the GIL


def digests_of(piece: Piece, memory: Bytes) -> list[int]:
    """Hash each segment of a piece."""
    return [digest(memory[segment.start - piece.start : segment.end - piece.start]) for segment in piece.segments]


def _compress(*planes: Bytes) -> Frames:
    compressor = zstandard.ZstdCompressor(compression_params=_SETTINGS)
    return tuple(compressor.compress(plane.data) for plane in planes)


def _expand(frame: bytes, most: int) -> Bytes:
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= most:
            raise ValueError("a frame is larger than its piece")
        return np.frombuffer(zstandard.decompress(frame), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(f"a frame is malformed: {error}") from None
