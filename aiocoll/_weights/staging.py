"""Copies many arrays to or from host memory. Those on a GPU go a chunk at a time, through a few pinned buffers.

The calling thread does all that touches a GPU, so the copies follow its current stream. Other threads move the bytes
between the buffers and their place, which takes one thread several times as long as they take to cross the bus.
"""

import collections
import concurrent.futures
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from .._model.arrays import is_cupy
from . import copying
from .boxes import Box
from .concurrency import THREADS
from .copying import Bytes

CHUNK_BYTES = 16 << 20  # of a buffer, and of the GPU's memory in which a chunk is converted or made contiguous
LEAST_STAGED = 1 << 20 if THREADS > 1 else CHUNK_BYTES + 1  # less is not worth a thread, and on one core nothing is


class Copy(NamedTuple):
    """An array, and the host memory for its elements, in index order and as that dtype."""

    array: Any
    memory: Bytes
    dtype: str


def copy_out(copies: Iterable[Copy]) -> None:
    direct, staged = _sort(copies)
    for each in direct:
        copying.copy_out(*each)
    with _Movers() as movers:
        for chunk, buffer in zip(staged, _buffers_for(staged), strict=True):
            movers.wait(leaving=THREADS - 1)
            copying.copy_out(chunk.array, buffer, chunk.dtype)
            movers.start(chunk.memory, buffer)
        movers.wait(leaving=0)


def copy_in(copies: Iterable[Copy]) -> None:
    """Write the arrays. If there is too little memory for that, on the host or a GPU, it raises before the first."""
    direct, staged = _sort(copies)
    buffers = _buffers_for(staged)
    for each in direct + staged:
        copying.make_room(each.array)
    with _Movers() as movers:
        moves = zip(buffers, (chunk.memory for chunk in staged), strict=True)
        for move in itertools.islice(moves, THREADS):
            movers.start(*move)
        for each in direct:
            copying.copy_in(each.array, each.memory)
        for chunk, buffer in zip(staged, buffers, strict=True):
            movers.wait(leaving=len(movers) - 1)
            copying.copy_in(chunk.array, buffer)
            for move in itertools.islice(moves, 1):
                movers.start(*move)


def _sort(copies: Iterable[Copy]) -> tuple[list[Copy], list[Copy]]:
    """Return the copies to make directly, and those to make through a buffer."""
    direct, staged = list[Copy](), list[Copy]()
    for each in copies:
        if not copying.is_on_gpu(each.array):
            direct.append(each)
            continue
        for chunk in _chunks(each):
            (staged if chunk.memory.size >= LEAST_STAGED else direct).append(chunk)
    return direct, staged


def _chunks(copy: Copy) -> Iterator[Copy]:
    whole, start = Box.whole(tuple(copy.array.shape)), 0
    itemsize = copy.memory.size // whole.size
    widest = max(itemsize, copy.array.itemsize) if is_cupy(copy.array) else itemsize  # CuPy's may leave unconverted
    for box in whole.cut(CHUNK_BYTES // widest):
        array = copy.array if box is whole else copying.view(copy.array, box.within(whole))
        yield Copy(array, copy.memory[start : (start := start + box.size * itemsize)], copy.dtype)


def _buffers_for(chunks: list[Copy]) -> list[Bytes]:
    """Return a buffer for each chunk. Those of any `THREADS` in a row are different ones."""
    buffers = [copying.pinned(CHUNK_BYTES, chunk.array) for chunk in chunks[:THREADS]]
    return [buffer[: chunk.memory.size] for chunk, buffer in zip(chunks, itertools.cycle(buffers))]


class _Movers:
    """Copies within host memory that are under way, on threads that end with the block."""

    def __init__(self) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(THREADS, "aiocoll-staging")
        self._moves: collections.deque[concurrent.futures.Future[None] | None] = collections.deque()

    def __len__(self) -> int:
        return len(self._moves)

    def start(self, target: Bytes, source: Bytes) -> None:
        try:
            self._moves.append(self._threads.submit(np.copyto, target, source))
        except RuntimeError:  # there are no more threads, as while the interpreter exits
            self._threads.shutdown()  # which may have queued it all the same
            np.copyto(target, source)
            self._moves.append(None)

    def wait(self, leaving: int) -> None:
        """Wait for all but the latest so many."""
        while len(self._moves) > leaving:
            if move := self._moves.popleft():
                move.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown()
