"""Numbers a job's processes on each host, so that each can pick a GPU that no other has."""

import collections
import itertools
import os
from collections.abc import Sequence

from .._base.values import MAX_RANKS, env
from .peer import Peer

_VARIABLES = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"  # innermost launcher first

# By a store's host and port, this process's number when it last entered a job there. It still has that GPU.
_earlier: dict[tuple[str, int], int] = {}
os.register_at_fork(after_in_child=_earlier.clear)


def preferred_local_rank(store: tuple[str, int]) -> int | None:
    """Return the number that this process had before, or else the launcher's."""
    text = env(*_VARIABLES)
    return _earlier.get(store, int(text) if text.isdecimal() and int(text) < MAX_RANKS else None)


def remember_local_rank(store: tuple[str, int], local_rank: int) -> None:
    _earlier[store] = local_rank


def with_local_ranks(peers: Sequence[Peer]) -> list[Peer]:
    """Give each peer that has no number the one that it prefers if that is free on its host, and else the lowest."""
    numbered, taken = list(peers), collections.defaultdict(set)
    for peer in peers:
        taken[peer.machine, peer.host].add(peer.local_rank)

    def give(rank: int, number: int) -> None:
        numbered[rank] = peer = peers[rank].replace(local_rank=number)
        taken[peer.machine, peer.host].add(number)

    for rank, peer in enumerate(numbered):
        wish = peer.preferred_local_rank
        if peer.local_rank < 0 and wish is not None and wish not in taken[peer.machine, peer.host]:
            give(rank, wish)
    counts = {host: itertools.count() for host in taken}
    for rank, peer in enumerate(numbered):
        if peer.local_rank < 0:
            host = peer.machine, peer.host
            give(rank, next(number for number in counts[host] if number not in taken[host]))
    return numbered
