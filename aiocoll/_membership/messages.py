"""What the ranks' state machines tell each other. Followers send their state, and the leader sends the rest."""

from typing import Any, NamedTuple, TypeAlias

import msgspec

from .electorate import Probation

Ballot: TypeAlias = tuple[int, int]  # a leader, and the number of its attempt


class ProposedView(NamedTuple):
    """A group that may replace this one."""

    id: str
    absent: list[int]  # the ranks of this one that it lacks
    details: Any  # its newcomers and its store, which only the driver reads


class RecoverRequest(NamedTuple):
    """A call of `recover`."""

    serial: int
    min_size: int
    invite: bool = True  # newcomers, even if they are not needed for that size
    quorum: int = 0  # the voters that are enough, or 0 for more than half


class Failure(NamedTuple):
    """Why a rank could not form a view. There is no `reason` if it only could not connect."""

    ballot: Ballot
    rank: int
    reason: str | None


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Proposal(_Message, frozen=True):
    ballot: Ballot
    excused: list[int]  # the ranks whose acceptance it does not need
    view: ProposedView


class FollowerState(_Message, frozen=True, tag="Follower"):
    """All that a leader must know of a rank. Sending it promises to heed no lower leader again."""

    leader: int
    called: int = 0  # agreements
    decided: int = 0
    answer: bool = False  # to the last one decided
    vote: bool | None = None  # on the next, once it is cast
    retired: bool = False  # it has called `recover`, and so votes no
    request: RecoverRequest | None = None
    accepted: Proposal | None = None
    failure: Failure | None = None
    roll_call: bool = False  # it went to every rank, and all are to send theirs so
    commit_quorum: int | None = None  # if its vote is a yes to a commit: the quorum for that, as in a RecoverRequest
    gone: tuple[int, ...] = ()  # then, or with a request: the ranks that it has parted with
    witnessed: tuple[int, ...] = ()  # and those of them that it has itself seen end
    probation: Probation = Probation.RUNNING


class CastVotes(_Message, frozen=True):
    """Every rank has come to this agreement. With `against`, one has voted no, and all are to do the same."""

    number: int
    against: bool


class Decision(_Message, frozen=True):
    number: int
    answer: bool


class Abandon(_Message, frozen=True):
    ballot: Ballot


class Commit(_Message, frozen=True):
    view_id: str


class Shortfall(_Message, frozen=True):
    """The survivors wait for newcomers."""

    survivors: int
    min_size: int
    askers: list[int]


class Refusal(_Message, frozen=True):
    """Ends a request: for want of a quorum if there are `lost` ranks, and else because every attempt failed."""

    serial: int
    lost: list[int]
    failure: Failure | None


class Admit(_Message, frozen=True):
    """To rank 0, from any rank, since its own loop may be blocked: all have made this call, and newcomers wait."""

    number: int


class Decline(_Message, frozen=True):
    """No newcomer gets in at this call of `admit`, or at those before it."""

    number: int


Message: TypeAlias = (
    FollowerState | CastVotes | Decision | Proposal | Abandon | Commit | Shortfall | Refusal | Admit | Decline
)
