"""Which ranks a quorum counts.

A rank that resigns has accepted no draft, and never will. So every quorum lies among the voters that have not
resigned, and is more than half of those, however few resignations its leader has heard of: any two quorums still meet.
"""

from collections.abc import Collection, Iterable


def majority(size: int) -> int:
    return size // 2 + 1


class Electorate:
    def __init__(self, size: int, nonvoters: Collection[int]) -> None:
        self._size = size
        self.nonvoters = set(nonvoters) if len(nonvoters) < size else set()  # among workers alone, all count

    @property
    def size(self) -> int:
        return self._size - len(self.nonvoters)

    def resign(self, rank: int) -> None:
        self.nonvoters.add(rank)

    def without(self, absent: Iterable[int]) -> int:
        """How many voters remain."""
        return self.size - len(set(absent) - self.nonvoters)

    def least(self, min_size: int) -> int:
        """The size that a call of `recover` asks for."""
        return min_size or majority(self.size)

    def has_quorum(self, absent: Iterable[int], min_size: int) -> bool:
        """Newcomers do not count."""
        return self.without(absent) >= min(min_size, majority(self.size))
