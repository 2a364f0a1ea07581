"""The table of collectives and reductions. Planning, the backends, torch, traces and `aiocoll bench` all read it."""

import enum
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from .._engine import CallKind

Reduction: TypeAlias = Literal["sum", "avg", "prod", "min", "max", "band", "bor", "bxor"]
REDUCTIONS: tuple[str, ...] = get_args(Reduction)
Compression: TypeAlias = Literal["bf16", "int8"]
COMPRESSIONS: tuple[str, ...] = get_args(Compression)

Payload = enum.Enum("Payload", "ARRAYS OBJECT STATE VOTE NOTHING")  # a vote is a byte, of which the least counts

COLLECTIVES: dict[str, "Collective"] = {}


@dataclass(frozen=True, eq=False)
class Collective:
    """A row of the table, which it joins by being made. Sends and receives have rows too."""

    name: str  # of its method on `Group`, and on `Backend` if it moves arrays
    payload: Payload = Payload.ARRAYS
    kind: CallKind = CallKind.COLLECTIVE
    rooted: bool = False  # it takes `root`
    reduces: bool = False  # it takes `op`
    scatters: bool = False  # its input is a block for each rank
    gathers: bool = False  # its output is a block from each rank
    prefix: bool = False  # a rank's output depends on no later rank

    def __post_init__(self) -> None:
        COLLECTIVES[self.name] = self

    @property
    def has_blocks(self) -> bool:
        return self.scatters or self.gathers


ALL_REDUCE = Collective("all_reduce", reduces=True)
BROADCAST = Collective("broadcast", rooted=True)
REDUCE = Collective("reduce", rooted=True, reduces=True)
ALL_GATHER = Collective("all_gather", gathers=True)
GATHER = Collective("gather", rooted=True, gathers=True)
SCATTER = Collective("scatter", rooted=True, scatters=True)
REDUCE_SCATTER = Collective("reduce_scatter", reduces=True, scatters=True)
ALL_TO_ALL = Collective("all_to_all", scatters=True, gathers=True)
SCAN = Collective("scan", reduces=True, prefix=True)
EXSCAN = Collective("exscan", reduces=True, prefix=True)
SEND = Collective("send", kind=CallKind.SEND)
RECV = Collective("recv", kind=CallKind.RECEIVE)
BARRIER = Collective("barrier", Payload.NOTHING)

BROADCAST_OBJECT = Collective("broadcast_object", Payload.OBJECT, rooted=True)
ALL_GATHER_OBJECT = Collective("all_gather_object", Payload.OBJECT, gathers=True)
GATHER_OBJECT = Collective("gather_object", Payload.OBJECT, rooted=True, gathers=True)
SCATTER_OBJECT = Collective("scatter_object", Payload.OBJECT, rooted=True, scatters=True)
ALL_TO_ALL_OBJECT = Collective("all_to_all_object", Payload.OBJECT, scatters=True, gathers=True)
SEND_OBJECT = Collective("send_object", Payload.OBJECT, CallKind.SEND)
RECV_OBJECT = Collective("recv_object", Payload.OBJECT, CallKind.RECEIVE)

BROADCAST_STATE = Collective("broadcast_state", Payload.STATE, rooted=True)
SEND_STATE = Collective("send_state", Payload.STATE, CallKind.SEND)
RECV_STATE = Collective("recv_state", Payload.STATE, CallKind.RECEIVE)
PROBE = Collective("probe", Payload.NOTHING, CallKind.PROBE)

# These methods open with a collective of their own name, which gives them its order, checks and diagnosis.
SPLIT = Collective("split", Payload.OBJECT, gathers=True)
DUP = Collective("dup", Payload.OBJECT, gathers=True)
AGREE = Collective("agree", Payload.VOTE)
ADMIT = Collective("admit", Payload.VOTE)

GRAPH_REPLAY = Collective("graph_replay", Payload.NOTHING)  # which follows a CUDA graph's replay, and has no method
