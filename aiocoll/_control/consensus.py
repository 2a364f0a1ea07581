"""One set of votes on every survivor, whoever dies meanwhile.

Every rank sends its vote to all, and lists those that it gets. Then each rank in turn sends all its current list, and
the others adopt it, unless that rank is gone. After the turn of the first rank that lives to the end, all hold the same
list. This rests on the engines counting the same ranks as gone, which they ensure by cutting those off.

Ballots pair up by their order. So whoever holds one also holds `mesh.turn`, in a task that no caller can cancel, and
begins with `convene`: further ballots may follow only if that shows that every rank is in the same call.
"""

from typing import Any

from .mesh import Mesh

ADMIT, RECOVER = "admit", "recover"


async def convene(mesh: Mesh, call: bool | str) -> dict[int, Any]:
    """What each living rank's user has called: ADMIT, RECOVER, or `agree` with that vote."""
    topic = mesh.convening = mesh.next_label("ballot")
    try:
        mesh.tell(topic, call)
        votes = await mesh.collect(topic)
    finally:
        mesh.convening = None
    return await _settle(mesh, topic, votes)


def absentees(mesh: Mesh) -> list[int]:
    """The living ranks whose users `convene` waits for."""
    return mesh.unheard(mesh.convening) if mesh.convening else []


async def poll(mesh: Mesh, vote: Any) -> dict[int, Any]:
    """Each living rank's vote, in rank order."""
    mesh.tell(topic := mesh.next_label("ballot"), vote)
    return await _settle(mesh, topic, await mesh.collect(topic))


async def _settle(mesh: Mesh, topic: str, votes: dict[int, Any]) -> dict[int, Any]:
    listed = sorted(votes.items())
    for leader in range(mesh.size):
        if leader == mesh.rank:
            mesh.tell(f"{topic}/{leader}", listed)
        listed = (await mesh.collect(f"{topic}/{leader}", [leader])).get(leader, listed)
    return dict(listed)
