"""The recent changes to one piece, by which a subscriber that is behind catches up. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .deltas import Frames, size_of

_KEPT_SHARE, _MOST_KEPT = 1 / 4, 256  # of the piece's size, and patches


class Patch(NamedTuple):
    """The changes from one version's number to a later one's."""

    base: int
    number: int
    changes: Frames


History: TypeAlias = tuple[Patch, ...]  # oldest first, each the base of the next


def extend(history: History, patches: Sequence[Patch], piece_size: int) -> History:
    """Add patches, and forget the oldest if they take too much memory. The newest always stays."""
    kept = (*history, *patches)[-_MOST_KEPT:]
    size = weigh(kept)
    for index, patch in enumerate(kept[:-1]):
        if size <= _KEPT_SHARE * piece_size:
            return kept[index:]
        size -= size_of(patch.changes)
    return kept[-1:]


def route(history: History, held: int, number: int) -> History | None:
    """Return the patches from the version held to the latest, which has this number. None if there is no way."""
    if held == number:
        return ()
    return next((history[index:] for index, patch in enumerate(history) if patch.base == held), None)


def weigh(patches: History) -> int:
    return sum(size_of(patch.changes) for patch in patches)
