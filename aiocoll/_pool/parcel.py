"""A state as it is when `send` is called."""

from typing import Any

import numpy as np

from .._model import states

INLINE = 16 << 10  # bytes of a state that is copied, and goes with its offer
_SAMPLES, _LEAST_SAMPLES = 128, 4  # bytes of a state, and of each of its arrays


class Parcel:
    """A large state's arrays are not copied. Samples of them show a program that goes on to change them all."""

    def __init__(self, state: Any) -> None:
        self._packed = states.pack(state)
        self.size = self._packed.nbytes
        self.payload = self.copy() if self.size <= INLINE else self._packed
        self._samples = self._sample()

    def copy(self) -> bytes:
        return b"".join(map(states.bytes_of, self._packed.pieces))

    def check_unchanged(self) -> None:
        if self._sample() != self._samples:
            raise RuntimeError(
                "the state's arrays were changed before its send had ended, so it is not delivered. Await the send "
                "first, or send a copy, such as copy.deepcopy(model.state_dict())"
            )

    def _sample(self) -> list[bytes]:
        pieces = self._packed.pieces if self.size > INLINE else ()
        return [_sample_of(piece, self.size) for piece in pieces if type(piece) is not bytes]


def _sample_of(piece: Any, total: int) -> bytes:
    count = _LEAST_SAMPLES + _SAMPLES * states.size_of(piece) // total
    if isinstance(piece, np.ndarray):
        return piece.flat[:: piece.size // count | 1].tobytes()
    return states.bytes_of(piece)[:: states.size_of(piece) // count | 1].tobytes()
