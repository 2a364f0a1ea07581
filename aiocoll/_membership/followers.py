"""What a leader knows of the ranks, and how it finds that all of them are ready for its next step."""

from collections.abc import Callable

from .messages import FollowerState
from .verdicts import Verdicts


class Followers:
    """The latest state of each rank that has taken this one for its leader, as this one does itself."""

    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self.states: dict[int, FollowerState] = {}
        self._laggards: dict[str, int] = {}

    def living(self) -> dict[int, FollowerState]:
        return {rank: state for rank, state in self.states.items() if rank not in self._verdicts.gone}

    def all(self, question: str, test: Callable[[int, FollowerState], object]) -> bool:
        """Whether every living rank passes. Asking again starts at the last that failed, so one test mostly does."""
        size, gone, start = self._verdicts.size, self._verdicts.gone, self._laggards.get(question, 0)
        for step in range(size):
            rank = (start + step) % size
            if rank not in gone and not (rank in self.states and test(rank, self.states[rank])):
                self._laggards[question] = rank
                return False
        return True
