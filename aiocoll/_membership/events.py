"""What goes into the state machine, and what comes out."""

from typing import TypeAlias

from msgspec import Struct

from .._engine.events import Broke, ContactChanged, Departed, Loss, Reported
from .messages import Failure, Message, ProposedView, Shortfall

# From the network. The engine's own events come too, and every `Tallied` that it had reached must precede its `Broke`.


class Received(Struct):
    """A peer's machine has sent a message."""

    peer: int
    message: Message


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
    """A call of `recover`. The fields are those of a `RecoverRequest`."""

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
    """A heartbeat has passed since `SetTimer`."""


class ViewBuilt(Struct):
    """The outcome of `BuildView`."""

    attempt: int
    view: ProposedView | None  # None if there are too few newcomers


class Formed(Struct):
    """The outcome of `Form`."""

    view_id: str
    ok: bool
    reason: str | None = None  # if this rank failed by itself


class Ruled(Struct):
    """The outcome of `Appeal`."""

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
    """Send a message to these peers' machines."""

    ranks: list[int]
    message: Message


class Expel(Struct):
    """Break the group, hear no more from these, and report that to all before any later message."""

    losses: dict[int, Loss]


class Answer(Struct):
    """End a call of `agree`."""

    number: int
    answer: bool


class SetTimer(Struct):
    """Give a `Tick` after one heartbeat."""


class BuildView(Struct):
    """Invite newcomers and list the next group's members, then give `ViewBuilt`. It replaces any earlier one."""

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

    is_stale: bool = False  # it was inherited from a leader that may have committed it, and lists ranks that are gone


class EndAdmission(Struct):
    """End a call of `admit` at which no newcomer got in."""

    number: int


class FailRecovery(Struct):
    """End a call of `recover`: for want of a quorum if there are `lost` ranks, and else as every attempt failed."""

    lost: list[int]
    unaccounted: list[int]  # those of them that may be running elsewhere
    voters: int
    voters_left: int
    has_nonvoters: bool
    failure: Failure | None


Action: TypeAlias = (
    Send
    | Expel
    | Answer
    | SetTimer
    | BuildView
    | Appeal
    | Form
    | Discard
    | Install
    | EndAdmission
    | FailRecovery
    | Shortfall
)
