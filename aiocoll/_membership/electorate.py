"""Which ranks a quorum counts.

A rank that one of a side has itself seen end counts for neither side: had it gone with another, it would have told
that witness first. So two sides that each have more than half of the rest share a rank.

A rank on probation gains its vote with the group's first yes. Ranks learn of that at different moments, so one that
has the tally, but does not know that all have, needs a quorum both with those ranks and without them.
"""

import enum
from collections.abc import Collection, Set


class Share(enum.IntEnum):
    MINORITY, HALF, MAJORITY = range(3)


class Probation(enum.IntEnum):
    """How far a rank has seen the group's first yes come."""

    RUNNING, ENDING, OVER = range(3)


class Electorate:
    def __init__(self, size: int, nonvoters: Collection[int] = (), on_probation: Collection[int] = ()) -> None:
        self._size, self._on_probation = size, set(on_probation)
        self._nonvoters = set(nonvoters) if len(nonvoters) < size else set()  # among workers alone, all count
        self.probation = Probation.RUNNING if on_probation else Probation.OVER

    @property
    def nonvoters(self) -> set[int]:
        """The ranks that have no vote, as far as this rank knows."""
        if self.probation is Probation.OVER or len(self._nonvoters | self._on_probation) == self._size:
            return self._nonvoters
        return self._nonvoters | self._on_probation

    @property
    def size(self) -> int:
        return self._size - len(self.nonvoters)

    def on_yes(self, final: bool) -> None:
        self.probation = max(self.probation, Probation.OVER if final else Probation.ENDING)

    def without(self, absent: Collection[int]) -> int:
        """How many voters remain."""
        return self.size - len(set(absent) - self.nonvoters)

    def reaches(self, quorum: int, absent: Collection[int]) -> bool:
        """Whether as many remain as the user asks for, if that is not 0."""
        return 0 < quorum <= self._size - len(self._nonvoters.union(absent))

    def share(self, absent: Set[int], ended: Set[int], probation: Probation) -> Share:
        """What the side that lacks the `absent` has of the votes. Of those, it has seen the `ended` end."""
        voteless = self._nonvoters | ended
        voteless_so_far = voteless | self._on_probation
        uncounted = {
            Probation.RUNNING: [voteless_so_far],
            Probation.ENDING: [voteless_so_far, voteless],
            Probation.OVER: [voteless],
        }[probation if len(voteless_so_far) < self._size else Probation.OVER]
        return min(_share(self._size - len(ranks | absent), len(absent - ranks)) for ranks in uncounted)


def _share(present: int, missing: int) -> Share:
    if present > missing:
        return Share.MAJORITY
    return Share.HALF if present == missing > 0 else Share.MINORITY
