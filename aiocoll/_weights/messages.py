"""What a source and its follower say over their link.

The follower opens with `Hello`. Then, over and over, it sends a `Want`, and once the source has a later version that
sends a `Header`, a `Delivery` for each piece, and an `End`. A `Beat` may come at any time.
"""

from typing import Any, NamedTuple, TypeAlias

from .deltas import Frames
from .history import History, Patch
from .manifest import Path

# A publisher's epoch, which is higher for one that starts later, and the number that users see.
Version: TypeAlias = tuple[int, int]
NO_VERSION = (0, 0)

# Apart from its link, each subscriber sends the publisher's rank 0 a version and a pulse, with these tags of the pool.
RECEIVED, APPLIED = "received", "applied"


class Hello(NamedTuple):
    link_id: str  # the same for its links to all of a publisher's ranks
    request: bytes


class Want(NamedTuple):
    after: Version
    # What the follower holds, which after a transfer that broke off may be ahead of that version in some pieces.
    epoch: int
    manifest: int  # its digest
    numbers: list[int]  # by the piece, with 0 for none


class Header(NamedTuple):
    version: Version
    manifest: list[bytes] | None  # None if the follower has it
    values: dict[Path, bytes]


class Delivery(NamedTuple):
    """A piece, as patches or packed. If it is neither, its raw bytes follow, and are received into their place."""

    piece: int
    digests: list[int]
    patches: History | None = None
    packed: Frames | None = None


class End(NamedTuple):
    """No more pieces come. Some are missing if the source has lost its own."""


class Beat(NamedTuple):
    """The source lives, and has this version whole."""

    version: Version
    is_stranded: bool  # for long it has had no source, though there is a publisher


Message: TypeAlias = Hello | Want | Header | Delivery | End | Beat
_KINDS: tuple[Any, ...] = (Hello, Want, Header, Delivery, End, Beat)


def to_state(message: Message) -> tuple[Any, ...]:
    if isinstance(message, Delivery) and message.patches:
        return _KINDS.index(Delivery), message.piece, message.digests, tuple(map(tuple, message.patches))
    return _KINDS.index(type(message)), *message


def from_state(state: tuple[Any, ...]) -> Message:
    message: Message = _KINDS[state[0]](*state[1:])
    if isinstance(message, Delivery) and message.patches:
        return message._replace(patches=tuple(Patch(*each) for each in message.patches))
    return message
