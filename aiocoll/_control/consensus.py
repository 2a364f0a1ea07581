"""One answer on every survivor, whoever dies meanwhile.

Every rank sends its vote to all, and sums up those that it gets. Then each rank in turn sends all its current answer,
and the others adopt it, unless that rank is gone. After the turn of the first rank that lives to the end, all hold the
same answer. This rests on the engines counting the same ranks as gone, which they ensure by cutting those off.
"""

from collections.abc import Callable
from typing import Any

from .mesh import Mesh


class Ballot:
    """Starts at once, and runs to its end whether or not `task` is awaited, since the peers depend on it."""

    def __init__(self, mesh: Mesh, vote: Any, sum_up: Callable[[dict[int, Any]], Any]) -> None:
        self._mesh, self._topic, self._counted = mesh, mesh.next_label("ballot"), False
        mesh.tell(self._topic, vote)
        self.task = mesh.spawn(self._run(sum_up))

    @property
    def missing(self) -> list[int]:
        """The living ranks that have not voted."""
        return [] if self._counted else self._mesh.unheard(self._topic)

    async def _run(self, sum_up: Callable[[dict[int, Any]], Any]) -> Any:
        mesh = self._mesh
        votes = await mesh.collect(self._topic)
        self._counted = True
        answer = sum_up(votes)
        for leader in range(mesh.size):
            topic = f"{self._topic}/{leader}"
            if leader == mesh.rank:
                mesh.tell(topic, answer)
            answer = (await mesh.collect(topic, [leader])).get(leader, answer)
        return answer
