"""A layout, arranged for the questions that algorithms ask of it."""

import functools
import itertools

from ..plan import Layout


class Hosts:
    """The ranks, grouped by the memory they share. Host numbers wrap round, so that a shift is an addition.

    `latency` is the seconds of one trip between hosts, as all ranks have agreed on it. They also agree on whether
    they are `crowded`, so that some must take turns to run.
    """

    def __init__(self, layout: Layout, latency: float, crowded: bool) -> None:
        groups: dict[int, list[int]] = {}
        for rank, lowest in enumerate(layout):
            groups.setdefault(lowest, []).append(rank)
        self._ranks = [tuple(group) for group in groups.values()]
        self._host = {rank: host for host, ranks in enumerate(self._ranks) for rank in ranks}
        self._place = {rank: place for place, rank in enumerate(itertools.chain(*self._ranks))}
        self.size, self.latency = len(layout), latency if len(groups) > 1 else 0.0
        self.crowded = crowded
        self.smallest = min(map(len, self._ranks))
        self.largest = max(map(len, self._ranks))

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, host: int) -> tuple[int, ...]:
        return self._ranks[host % len(self._ranks)]

    def of(self, rank: int) -> int:
        return self._host[rank]

    def local(self, rank: int) -> tuple[int, ...]:
        """Return the ranks on this rank's host, itself included."""
        return self._ranks[self._host[rank]]

    def proxy(self, host: int, rank: int) -> int:
        """Return who on `host` handles `rank`'s block: the rank itself at home, and elsewhere each rank in turn."""
        ranks = self[host]
        return rank if ranks is self.local(rank) else ranks[self._place[rank] % len(ranks)]

    def seen_from(self, root: int, position: int) -> tuple[int, ...]:
        """Return the ranks of the host `position` after the root's, leader first. The root leads its own."""
        ranks = self[self._host[root] + position]
        return (root, *(rank for rank in ranks if rank != root)) if ranks is self.local(root) else ranks

    def position(self, root: int, rank: int) -> int:
        """Return how many hosts after the root's this rank's host comes."""
        return (self._host[rank] - self._host[root]) % len(self._ranks)


@functools.lru_cache(maxsize=64)
def hosts_of(layout: Layout, latency: float = 0.0, crowded: bool = False) -> Hosts:
    return Hosts(layout, latency, crowded)
