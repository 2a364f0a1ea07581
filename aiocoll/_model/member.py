"""A process, as users see it."""

from typing import NamedTuple


class Member(NamedTuple):
    """A process in a group or a pool. It may be sent in a state or an object.

    Attributes:
        id: In a job, its rank at `init`, or a new number if it joined; it lasts across recoveries. In a pool, a number
            that grows with the time of coming, and is never used again.
        host: Its machine's name.
        pid: Its process id there.
        role: What it gave to `pool`.
    """

    id: int
    host: str
    pid: int
    role: str | None = None
