"""What a process tells the others about itself."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from .._base.machine import Quota
from .._base.values import name_ranks, printable
from .._model.member import Member
from .._net.addresses import is_loopback, show
from .._store.registrations import Place
from ..errors import AuthError


class Peer(msgspec.Struct, frozen=True, kw_only=True):
    """The process behind one `init`, `join` or `pool`."""

    host: str
    pid: int
    process: str  # unlike those two, no container shares it
    machine: str
    cores: str  # those that it may run on, as a mask in hexadecimal
    quota: Quota | None
    port: int  # on which it listens
    local_name: str  # of its unix socket, and no other peer's
    neighbourhood: str | None  # equal for peers that may be able to share memory
    peer_timeout: float
    encrypt: bool | None = None
    voting: bool = True
    role: str | None = None  # in a pool
    place: Place | None = None  # in an elastic job with `replica=`
    is_catching_up: bool = False  # a newcomer that is to get the job's state before it is admitted
    no_shared_memory: str | None = None  # why, if it has tried and failed
    preferred_local_rank: int | None = None
    local_rank: int = -1  # as in `Group`, once it is a member
    # These are known only at the store.
    address: str = ""
    store_host: str = ""  # the address by which it reached the store
    tag: str = ""  # by which `aiocoll run` knows it
    id: int = -1  # as in `Member`
    on_probation: bool = False  # it has no vote until a step with it is committed

    @property
    def member(self) -> Member:
        return Member(self.id, self.host, self.pid, self.role)

    @property
    def where(self) -> str:
        return show(self.address, self.port)

    def may_share_memory(self, other: "Peer") -> bool:
        near = self.neighbourhood is not None and self.neighbourhood == other.neighbourhood
        return near and not (self.no_shared_memory or other.no_shared_memory)

    def replace(self, **changes: Any) -> "Peer":
        return msgspec.structs.replace(self, **changes)


def check_encryption(peers: Sequence[Peer], own: Peer | None = None) -> None:
    """Raise `AuthError` if settings differ: a rank relays others' data, so one that encrypts less would expose it."""
    everyone = [*peers, own] if own else peers
    settings = {peer.encrypt for peer in everyone}
    if len(settings) < 2 or (True not in settings and all(is_loopback(peer.address) for peer in everyone)):
        return
    if own:
        theirs = next(peer.encrypt for peer in peers if peer.encrypt != own.encrypt)
        difference = f"the job has encrypt={theirs}, and this process encrypt={own.encrypt}"
    else:
        ranks = {each: [rank for rank, peer in enumerate(peers) if peer.encrypt == each] for each in settings}
        difference = "ranks differ about encryption: " + ", and ".join(
            f"encrypt={each} on {name_ranks(ranks[each])}" for each in sorted(settings, key=str)
        )
    raise AuthError(f"{difference}. Give every process the same encrypt= or AIOCOLL_ENCRYPT.")


def check_compatible(peers: Sequence[Peer]) -> None:
    """Raise if these peers cannot form a group. Every rank comes to the same verdict, before any of them dials."""
    check_encryption(peers)
    holders: dict[str, int] = {}
    for rank, peer in enumerate(peers):
        if (first := holders.setdefault(peer.where, rank)) != rank:
            raise ValueError(
                f"ranks {first} and {rank} both say that they are reached at {printable(peer.where)}. Give each host "
                "its own advertise= (AIOCOLL_ADVERTISE) or, behind one address, its own ports= (AIOCOLL_PORTS)."
            )


def read_peers(cards: Iterable[Any]) -> list[Peer]:
    peers = []
    for card in cards:
        # Any client can post one, and must not spoil it for the rest.
        with contextlib.suppress(msgspec.ValidationError):
            peers.append(msgspec.convert(card, Peer))
    return peers


def read_numbered_peers(cards: Mapping[int, Any], seen_from_here: Callable[[str], str]) -> list[Peer]:
    """Read the cards of a pool's members, which the store keeps by their ids."""
    numbered = ((id, peer) for id, card in cards.items() for peer in read_peers([card]))
    return [peer.replace(id=id, address=seen_from_here(peer.address)) for id, peer in numbered]
