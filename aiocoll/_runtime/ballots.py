"""One set of votes on every survivor, whoever dies meanwhile.

Every rank sends its vote to all, and lists those that it gets. Then each rank in turn sends all its current list, and
the others adopt it, unless that rank is gone. After the turn of the first rank that lives to the end, all hold the same
list. This rests on the engines counting the same ranks as gone, which they ensure by cutting those off.

Ballots pair up by their order. So a call holds `mesh.turn`, in a task that its caller cannot cancel, and opens with
`convene` and a `poll` of its vote or its name. More polls may follow only if that shows every rank in the same call.
"""

import time
from typing import Any

from .communicator import Convening, Mesh

ADMIT, AGREE, RECOVER = "admit", "agree", "recover"


async def convene(mesh: Mesh, call: str) -> None:
    """Wait until every living rank's user has made one of these calls. Nothing after it waits for a user."""
    mesh.convening = Convening(topic := mesh.next_label("present"), call, time.monotonic())
    try:
        mesh.tell(topic, None)
        await mesh.collect(topic)
    finally:
        mesh.convening = None


def absentees(mesh: Mesh) -> list[int]:
    """The living ranks that `convene` waits for."""
    return mesh.unheard(mesh.convening.topic) if mesh.convening else []


async def poll(mesh: Mesh, vote: Any) -> dict[int, Any]:
    """Each living rank's vote, in rank order."""
    mesh.tell(topic := mesh.next_label("ballot"), vote)
    listed = sorted((await mesh.collect(topic)).items())
    for leader in range(mesh.size):
        if leader == mesh.rank:
            mesh.tell(f"{topic}/{leader}", listed)
        listed = (await mesh.collect(f"{topic}/{leader}", [leader])).get(leader, listed)
    return dict(listed)
