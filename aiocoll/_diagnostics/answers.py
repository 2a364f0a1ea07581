"""What a member of a job or a pool says of itself to `aiocoll status`."""

from typing import Literal, NamedTuple

from .._model.member import Member
from .diagnosis import Status


class Wait(NamedTuple):
    """A call that waits, of which the engine's `Status` says nothing.

    `missing` are ranks of its group, or ids of a pool. It is None if they are all who do not wait likewise.
    """

    call: str
    site: str | None
    seconds: float
    missing: list[int] | None


class Rates(NamedTuple):
    """Of the last few seconds or steps."""

    steps_per_second: float | None  # 0 if the next is long overdue
    seconds_since_step: float | None
    bytes_per_second: float  # that it has sent, or given to a backend
    waiting_share: float  # of the time, in collectives and receives
    group_shares: dict[int, float]  # the same for each group's collectives, by its `number`


class Turnover(NamedTuple):
    """A member has come or gone."""

    member: Member
    event: Literal["came", "left", "died", "lost"]
    reason: str | None = None
    step: int | None = None
    age: float = 0.0


class GroupAnswer(NamedTuple):
    id: str
    number: int  # in this process
    name: str
    is_world: bool
    size: int
    rank: int
    heartbeat: float
    fault: str | None
    rows: list[tuple[Member, str, Status]]  # each with its peer's local name
    waits: list[Wait]  # in `recover` or `agree`, and the oldest for keys
    keys_waiting: int


class Answer(NamedTuple):
    groups: list[GroupAnswer]
    stats: dict[str, int | float]
    rates: Rates | None
    turnover: list[Turnover]  # the latest
    waits: list[Wait]  # a pool's oldest
    last: Wait | None  # a pool's latest to end
