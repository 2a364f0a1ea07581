"""What a process tells the others about itself."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec

from .._base.machine import Quota
from .._base.values import name_ranks, printable
from .._net.addresses import show
from .._net.handshake import SAME_ENCRYPTION
from .._store.client import StoreClient
from ..errors import AuthError


class Peer(msgspec.Struct, frozen=True, kw_only=True):
    """One `init` or `join`."""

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
    encrypts: bool = False
    voting: bool = True
    no_shared_memory: str | None = None  # why, if it has tried and failed
    # These are known only at the store.
    address: str = ""
    id: int = -1  # as in `Member`
    newcomer: bool = False
    waiting: bool = False  # in the join queue

    @property
    def where(self) -> str:
        return show(self.address, self.port)

    def may_share_memory(self, other: "Peer") -> bool:
        near = self.neighbourhood is not None and self.neighbourhood == other.neighbourhood
        return near and not (self.no_shared_memory or other.no_shared_memory)

    def replace(self, **changes: Any) -> "Peer":
        return msgspec.structs.replace(self, **changes)


def check_compatible(peers: Sequence[Peer]) -> None:
    """Every rank comes to the same verdict, before any of them dials."""
    plain = [rank for rank, peer in enumerate(peers) if not peer.encrypts]
    if 0 < len(plain) < len(peers):
        raise AuthError(f"some ranks encrypt, but not {name_ranks(plain)}. {SAME_ENCRYPTION}")
    holders: dict[str, int] = {}
    for rank, peer in enumerate(peers):
        if (first := holders.setdefault(peer.where, rank)) != rank:
            raise ValueError(
                f"ranks {first} and {rank} both say that they are reached at {printable(peer.where)}. Give each host "
                "its own advertise= (AIOCOLL_ADVERTISE) or, behind one address, its own ports= (AIOCOLL_PORTS)."
            )


def check_encryption(roster: Sequence[Peer], encrypts: bool) -> None:
    """For one who comes to a running job. A launcher's store serves both kinds, so reaching it has proved nothing."""
    if any(peer.encrypts != encrypts and not peer.waiting for peer in roster):
        how = "does not encrypt, and this process does" if encrypts else "encrypts, and this process does not"
        raise AuthError(f"the job {how}. {SAME_ENCRYPTION}")


async def read_roster(client: StoreClient, waiting_only: bool = False) -> list[Peer]:
    """The peers that are connected to the store, oldest first."""
    peers = []
    for entry in await client.roster(waiting_only):
        with contextlib.suppress(msgspec.ValidationError):  # any client can enlist, and must not spoil it for the rest
            peers.append(msgspec.convert(entry, Peer))
    return peers
