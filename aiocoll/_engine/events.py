"""What the engine tells of a group, apart from the ends of its calls. `Engine.take_events` gives them in order."""

from typing import NamedTuple, TypeAlias

from msgspec import Struct

from .native import Contact, Presence


class Loss(NamedTuple):
    """Why a rank is gone."""

    presence: Presence
    other_end: int = -1  # of the link that failed


class Greeted(Struct):
    """Every rank has opened the group."""

    greetings: list[bytes]  # by rank


class Opened(Struct):
    """Every rank knows that all have opened the group, so no later frame meets an engine that lacks it."""


class NoteReceived(Struct):
    """A peer has called `post_note`."""

    peer: int
    note: bytes


class ContactChanged(Struct):
    """This rank hears a peer better or worse than before."""

    peer: int
    contact: Contact


class Reported(Struct):
    """What a peer's engine now says of the others. It replaces what that peer said before."""

    peer: int
    unheard: set[int]
    gone: dict[int, Loss]


class Departed(Struct):
    """A peer has said goodbye, or is certainly dead."""

    peer: int
    presence: Presence


class Broke(Struct):
    """The engine runs no more of the group's calls, and its `fault` says why."""


class Closed(Struct):
    """The group's last event."""


GroupEvent: TypeAlias = Greeted | Opened | NoteReceived | ContactChanged | Reported | Departed | Broke | Closed
