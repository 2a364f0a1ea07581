"""Memory for copies that must be made quickly. Its first use, which is the slow one, happens in a thread."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._model import states

CHUNK = 8 << 20
_PAGE = 4096


def chunks_in(size: int) -> int:
    return -(-size // CHUNK)


def cut_in_chunks(data: Any) -> list[Any]:
    return [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]


def touched(size: int) -> Any:
    array = np.empty(size, np.uint8)
    array[::_PAGE] = 0
    return array


class Spares:
    def __init__(self) -> None:
        self._free: list[Any] = []
        self._wanted = 0
        self._thread: threading.Thread | None = None

    @property
    def size(self) -> int:
        return len(self._free) * CHUNK

    def prepare(self, size: int) -> None:
        """Keep so many bytes at hand."""
        self._wanted = chunks_in(size)
        if len(self._free) < self._wanted and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._fill, name="aiocoll-spares", daemon=True)
            self._thread.start()

    def _fill(self) -> None:
        while len(self._free) < self._wanted:
            self._free.append(touched(CHUNK))

    def copy(self, packed: states.Packed) -> list[Any]:
        """Return a message's bytes, in chunks."""
        size = packed.nbytes
        chunks = [self._free.pop() if self._free else np.empty(CHUNK, np.uint8) for _ in range(chunks_in(size))]
        done = 0
        for piece in packed.pieces:
            data = np.frombuffer(states.bytes_of(piece), np.uint8)
            while len(data):
                index, at = divmod(done, CHUNK)
                part, data = data[: CHUNK - at], data[CHUNK - at :]
                chunks[index][at : at + len(part)] = part
                done += len(part)
        return [*chunks[:-1], chunks[-1][: size - CHUNK * (len(chunks) - 1)]]

    def give_back(self, chunks: Iterable[Any]) -> None:
        self._free += (chunk if chunk.base is None else chunk.base for chunk in chunks)

    def drop(self) -> None:
        self._wanted, self._free = 0, []
