"""The settings that `init` and `join` take, and that all their groups share."""

from typing import Literal, NamedTuple, TypeAlias, get_args

from .._backends.executor import BackendChoice
from .._base.values import MAX_RANKS, Duration, choice, env, integer, seconds

Transport: TypeAlias = Literal["auto", "tcp"]
TRANSPORTS: tuple[str, ...] = get_args(Transport)
SHORTEST_PEER_TIMEOUT = 0.05  # a healthy process can be off the processor for about this long


class Options(NamedTuple):
    timeout: float
    op_timeout: float
    peer_timeout: float
    shared_memory: bool
    backend: BackendChoice
    device: int | None
    voting: bool
    quorum: int  # 0 for more than half
    elastic: bool


def read_quorum(quorum: int | None) -> int:
    return 0 if quorum is None else integer(quorum, "quorum", 1, MAX_RANKS)


def read_options(
    timeout: Duration,
    op_timeout: Duration,
    peer_timeout: Duration,
    backend: BackendChoice,
    transport: str = "auto",
    device: int | None = None,
    voting: bool = True,
    quorum: int | None = None,
    elastic: bool = False,
) -> Options:
    transport = choice(transport, "transport", TRANSPORTS)
    if transport == "auto":
        transport = choice(env("AIOCOLL_TRANSPORT") or "auto", "AIOCOLL_TRANSPORT", TRANSPORTS)
    if (silence := seconds(peer_timeout, "peer_timeout")) < SHORTEST_PEER_TIMEOUT:
        raise ValueError(f"peer_timeout must be at least {SHORTEST_PEER_TIMEOUT} s, got {silence:g}")
    if isinstance(device, str):
        raise TypeError(f"device must be a CUDA ordinal, such as device=0 for 'cuda:0', not {device!r}")
    if voting not in (True, False):
        raise TypeError(f"voting must be True or False, not {voting!r}")
    return Options(
        timeout=seconds(timeout, "timeout"),
        op_timeout=seconds(op_timeout, "op_timeout"),
        peer_timeout=silence,
        shared_memory=transport == "auto",
        backend=backend,
        device=None if device is None else integer(device, "device", 0, 2**31 - 1),
        voting=bool(voting),
        quorum=read_quorum(quorum),
        elastic=elastic,
    )
