"""The host memory in which a version lies. Once written it never changes, so any thread may read it."""

import collections
import threading
import weakref

import numpy as np

from . import copying, staging
from .copying import Bytes
from .leaves import Leaf
from .plan import ALIGNMENT, Piece


class Buffers:
    """Hands memory out again once nothing refers to it: fresh pages would cost more than the copy into them."""

    def __init__(self) -> None:
        self._spares: collections.deque[Bytes] = collections.deque(maxlen=1)
        self._is_stocked = False

    def take(self, size: int) -> Bytes:
        memory = self._spares.pop() if self._spares else None
        if memory is None or memory.size != size:
            memory = np.empty(size, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8)  # unlike a plain view, this is the base of its own views
        weakref.finalize(lent, self._spares.append, memory).atexit = False
        return lent

    def stock(self, size: int) -> None:
        """After the first version, get the memory for the second in the background."""
        if not self._is_stocked:
            self._is_stocked = True
            threading.Thread(target=lambda: self._spares.append(np.full(size, 0, np.uint8)), daemon=True).start()


class Snapshot:
    """A copy of one rank's arrays."""

    def __init__(self, leaves: list[Leaf], buffers: Buffers) -> None:
        self._parts, self._spans, size = [leaf.part for leaf in leaves], {}, 0
        for number, part in enumerate(self._parts):
            if part.tied_to is None and (length := part.box.size * part.itemsize):
                self._spans[number] = slice(size, size + length)
                size += length + -length % ALIGNMENT
        self._memory = buffers.take(size)
        staging.copy_out(
            staging.Copy(leaves[number].content, self._memory[span], self._parts[number].dtype)
            for number, span in self._spans.items()
        )
        buffers.stock(size)

    def read(self, piece: Piece) -> Bytes:
        """Return a piece's bytes, which are copied only if they do not lie together."""
        chunks = []
        for segment in piece.segments:
            part = self._parts[segment.number]
            array = self._memory[self._spans[segment.number]].view(f"V{part.itemsize}").reshape(part.box.shape)
            chunks.append(copying.bytes_in(array[segment.box.within(part.box)]))
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
