"""What processes and the store tell each other about jobs.

Each client has one *registration*, which says all that the store must know of it. It sends that again when it
changes, and to a store that has been restarted. The store answers with *notices*, whenever it has news.
"""

import collections
import enum
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import msgspec

from .._base.values import MAX_RANKS

_Name: TypeAlias = Annotated[str, msgspec.Meta(max_length=1024)]
_Rank: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
_Size: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=MAX_RANKS)]
_Term: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]  # seconds of silence after which a client is forgotten

# In the name of the pool in which a publisher and its subscribers meet, between their own pool's name and the weights'.
# No name that a user gives has it.
TOPIC_MARK = "\t"


def split_topic(name: str) -> tuple[str, str | None]:
    """Return the name of a pool, and that of the weights whose publisher and subscribers meet under `name`, if any."""
    pool, _, weights = name.partition(TOPIC_MARK)
    return pool, weights or None


_Item = TypeVar("_Item")


class _Message(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    pass


class EntryMode(enum.IntEnum):
    """What a process asks for: `init` founds a job, `join` joins one, and `elastic` does whichever fits."""

    FOUND, JOIN, EITHER = range(3)


class Slot(NamedTuple):
    """The place that a launcher has given a process."""

    rank: _Rank
    size: _Size
    arguments: _Name = ""  # a digest of its command line, which a restart does not change


class Place(NamedTuple):
    """Which part a process holds of a model that is sharded over several."""

    replica: _Name  # an id that the holders of the other parts share
    shard: _Rank
    shards: _Size


def in_whole_replicas(items: Sequence[_Item], place_of: Callable[[_Item], Place | None]) -> list[_Item]:
    """Return the items that have no place, or whose replica has all its shards among them."""
    counts = collections.Counter(place.replica for place in set(map(place_of, items)) if place)
    return [item for item in items if not (place := place_of(item)) or counts[place.replica] == place.shards]


class JobIdentity(NamedTuple):
    """One job, from its founding to its end."""

    name: _Name  # empty if it has none
    family: _Name  # shared by jobs that the same processes hold open side by side
    id: _Name
    store: _Name  # the id of the store that founded it


class Application(_Message, frozen=True):
    """A process waits to found a job, or to be admitted to one."""

    id: _Name  # of this call of `init`
    term: _Term
    card: Any  # what the others must know of it, which the store only passes on
    name: _Name | None  # None for the one job that is there
    way: EntryMode
    slot: Slot | None = None
    start_size: _Size | None = None
    open_seats: tuple[_Name, ...] = ()  # the ids of those that its process holds in other jobs
    tag: _Name = ""  # by which its launcher knows it
    place: Place | None = None
    is_veteran: bool = False  # of an earlier job, whose state it may hold. Such founders get the first ranks


class Departure(NamedTuple):
    id: _Name
    tag: _Name
    left_out: bool  # so that it may still be running


class Seat(_Message, frozen=True):
    """A process is a member of a job, or has accepted an invitation to it."""

    id: _Name
    term: _Term
    card: Any
    charter: JobIdentity
    slot: Slot | None = None
    tag: _Name = ""
    epoch: int = 0  # how many groups the job has had before its latest
    departures: tuple[Departure, ...] = ()  # the latest members that it has gone on without
    favoured: bool = False  # a store has granted its appeal in this epoch


class ArbitrationRequest(NamedTuple):
    """One side of a broken group asks to go on without a majority."""

    epoch: int
    side: list[_Name]
    missing: dict[_Name, _Name]  # the id and the tag of each rank that may be running elsewhere
    is_tie: bool


class Obstacle(NamedTuple):
    """Why a process still waits."""

    name: str  # of the job that it waits for
    members: int  # if that job is running
    is_queued: bool  # to be admitted
    waiting: int  # processes that would found the job with it
    missing: list[int]  # ranks
    others: list[str]  # the names of the store's other jobs


class Phase(enum.IntEnum):
    WAITING, RUNNING, FINISHED = range(3)


class JobOutcome(enum.IntEnum):
    UNKNOWN, FINISHED, FAILED = range(3)


class Round(NamedTuple):
    """One start of a job by `aiocoll run`, and one machine's part in it."""

    id: _Name
    node_rank: int
    nodes: int
    first_rank: int
    size: int
    master_host: _Name
    master_port: int
    joins: bool = False  # the job was already running


class Machine(_Message, frozen=True):
    """One `aiocoll run`. The tag of its n-th process is its id, a slash, and n."""

    id: _Name
    term: _Term
    name: _Name
    command: _Name  # a digest
    ranks: _Size
    min_nodes: _Size
    max_nodes: _Size
    node_rank: _Rank | None
    host: _Name
    master_port: int  # which it keeps free, in case it gets rank 0
    may_restart: bool = False
    is_ending: bool = False  # as it was last told, which a restarted store must know
    phase: Phase = Phase.WAITING
    round: Round | None = None  # its latest
    started: int = 0  # processes
    alive: tuple[int, ...] = ()


class PoolSeat(_Message, frozen=True):
    """A process is a member of a pool."""

    id: _Name
    term: _Term
    card: Any
    name: _Name | None  # None for the one pool that is there
    tag: _Name = ""
    number: Annotated[int, msgspec.Meta(gt=0, lt=2**62)] | None = None  # its id as a member, once it has one


Registration: TypeAlias = Application | Seat | Machine | PoolSeat


class Founded(_Message, frozen=True):
    charter: JobIdentity
    cards: list[Any]  # by rank


class Refused(_Message, frozen=True):
    reason: str


class Finished(_Message, frozen=True):
    """The job has run to its end, and is not founded again."""


class GivenUp(_Message, frozen=True):
    """Another founder has timed out, so no job can form."""

    obstacle: Obstacle


class Superseded(_Message, frozen=True):
    """The store had given this job up, and another now has its name."""

    family: str


class Briefing(_Message, frozen=True):
    """What the store tells a launcher about its job."""

    round: Round | None = None
    waiting: int = 0  # machines, while it is one of them
    active: int = 0  # and those that have a round
    running: bool | None = None  # None while members may still come back to a new store
    members: dict[str, int] = {}  # the tag and the pid of each of its processes that has been let in
    departed: dict[str, bool] = {}  # the tags of those that the job has gone on without, and whether they were left out
    has_lost_machine: bool = False  # of its round
    has_other_command: bool = False  # some machine that takes part
    is_ending: bool = False  # the run that it came for has finished, or a machine of it has exited
    outcome: JobOutcome = JobOutcome.UNKNOWN


class PoolChange(_Message, frozen=True):
    came: dict[int, Any]  # each member's card, by its id
    left: list[int]
    is_settled: bool  # the members of an earlier store have had their time to come back


class Seated(_Message, frozen=True):
    name: str
    number: int
    members: PoolChange  # all of them


Notice: TypeAlias = Founded | Refused | Finished | GivenUp | Superseded | Briefing | Seated | PoolChange
