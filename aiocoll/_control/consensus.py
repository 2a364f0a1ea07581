"""One answer on every survivor, whoever dies meanwhile.

Every rank sends its vote to all, and sums up those that it gets. Then each rank in turn sends all its current answer,
and the others adopt it, unless that rank is gone. After the turn of the first rank that lives to the end, all hold the
same answer. This rests on the engines counting the same ranks as gone, which they ensure by cutting those off.
"""

from typing import Any

from .mesh import Mesh


def _sum_up(votes: dict[int, bool | int]) -> dict[str, Any]:
    """A vote is a bool from `agree`, or from `recover` the fewest ranks wanted: callers of either still meet."""
    sizes = [vote for vote in votes.values() if not isinstance(vote, bool)]
    return {
        "voters": sorted(votes),
        "agreed": all(vote is True for vote in votes.values()),
        "least": max(sizes) if len(sizes) == len(votes) else None,
    }


class Ballot:
    """Starts at once, and runs to its end whether or not `task` is awaited, since the peers depend on it."""

    def __init__(self, mesh: Mesh, vote: bool | int) -> None:
        self._mesh, self._topic, self._counted = mesh, mesh.next_label("ballot"), False
        mesh.tell(self._topic, vote)
        self.task = mesh.spawn(self._run())

    @property
    def missing(self) -> list[int]:
        """The living ranks that have not voted."""
        return [] if self._counted else self._mesh.unheard(self._topic)

    async def _run(self) -> dict[str, Any]:
        mesh = self._mesh
        votes = await mesh.collect(self._topic)
        self._counted = True
        answer = _sum_up(votes)
        for leader in range(mesh.size):
            topic = f"{self._topic}/{leader}"
            if leader == mesh.rank:
                mesh.tell(topic, answer)
            answer = (await mesh.collect(topic, [leader])).get(leader, answer)
        return answer
