"""What goes into the state machine, and what comes out."""

from typing import NamedTuple, TypeAlias

from msgspec import Struct

from .._engine import Contact, Presence
from .messages import Message, ProposedView, Refusal, Shortfall


class Loss(NamedTuple):
    """Why a rank is gone."""

    presence: Presence
    other_end: int = -1  # of the link that failed


# From the network.


class Received(Struct):
    peer: int
    message: Message


class ContactChanged(Struct):
    peer: int
    contact: Contact


class Reported(Struct):
    """What a peer's engine now says of the others. It replaces what that peer said before."""

    peer: int
    unheard: set[int]
    gone: dict[int, Loss]


class Departed(Struct):
    """It has said goodbye, or is certainly dead. For a rank that is gone already, it only echoes the verdict."""

    peer: int
    presence: Presence


class Broke(Struct):
    """The engine runs no more calls. Every `Tallied` that it had reached must come first."""


# From the user.


class Voted(Struct):
    """A call of `agree`. They are numbered from 1."""

    ok: bool
    quorum: int | None = None  # as in a RecoverRequest, if it is a commit


class Tallied(Struct):
    """The engine's call has brought every rank's vote. If it is `final`, every rank is known to have them too."""

    number: int
    answer: bool
    final: bool


class Withdrew(Struct):
    """The vote becomes a no, unless it has been cast."""

    number: int


class Admitting(Struct):
    """Every rank has made this call of `admit`, and newcomers wait."""

    number: int


class Recovering(Struct):
    """The fields are those of a RecoverRequest."""

    min_size: int = 1
    invite: bool = True
    quorum: int = 0


class RollCall(Struct):
    """A call may soon time out, and will then need to know who is late."""


class RecoverTimedOut(Struct):
    """A call of `recover` has timed out."""

    newcomers: int = 0  # that wait in the join queue


# In answer to an action.


class Tick(Struct):
    pass


class ViewBuilt(Struct):
    attempt: int
    view: ProposedView | None  # None if there are too few newcomers


class Formed(Struct):
    view_id: str
    ok: bool
    reason: str | None = None  # if this rank failed by itself


class Ruled(Struct):
    appeal: int
    granted: bool


Event: TypeAlias = (
    Received
    | ContactChanged
    | Reported
    | Departed
    | Broke
    | Voted
    | Tallied
    | Withdrew
    | Admitting
    | Recovering
    | RollCall
    | RecoverTimedOut
    | Tick
    | ViewBuilt
    | Formed
    | Ruled
)


class Send(Struct):
    ranks: list[int]
    message: Message


class Expel(Struct):
    """Break the group, hear no more from these, and report that to all before any later message."""

    losses: dict[int, Loss]


class Answer(Struct):
    number: int
    answer: bool


class SetTimer(Struct):
    """Give a `Tick` after one heartbeat."""


class BuildView(Struct):
    """Find a store and invite newcomers, then give `ViewBuilt`. It replaces any earlier one."""

    attempt: int
    absent: list[int]
    min_size: int
    invite: bool
    recovering: bool
    ends_probation: bool


class Appeal(Struct):
    """Ask the store whether this side may go on without a majority, then give `Ruled`."""

    number: int
    side: list[int]
    missing: list[int]  # the ranks that may be running elsewhere
    is_tie: bool


class Form(Struct):
    """Open this group beside the present one, then give `Formed`."""

    view: ProposedView


class Discard(Struct):
    """Close the group of the last `Form`."""


class Install(Struct):
    """The group of the last `Form` replaces this one."""


Action: TypeAlias = (
    Send | Expel | Answer | SetTimer | BuildView | Appeal | Form | Discard | Install | Shortfall | Refusal
)
