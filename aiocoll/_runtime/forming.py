"""Forms a group from its members' cards. No rank returns before all have connected."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._base.values import finite, name_ranks
from .._net.handshake import OUT_OF_DESCRIPTORS
from .._rendezvous.meeting import Card
from ..errors import GroupError, InitTimeoutError
from .communicator import Mesh
from .connector import Wiring
from .runtime import Node

WORLD = "world"  # names the first group and its successors

# Awaits a phase of forming, and may cut it short. It is told whether the connections are already up.
Watch: TypeAlias = Callable[[Awaitable[Any], bool], Awaitable[Any]]


class Roll(NamedTuple):
    """A group to be formed. Its id is new, so nothing meant for another group can reach it."""

    id: str
    name: str
    cards: Sequence[Card]


def announce(node: Node, members: Sequence[Card], left_out: Sequence[Card] = ()) -> None:
    """Tell a launcher that hosts the store which processes now make up the job. A silent store delays nothing."""
    node.venue.store._connection.notify(["roll", *([card["pid"] for card in cards] for cards in (members, left_out))])


def is_own_failure(error: Exception) -> bool:
    """Whether forming failed in this process, and not for something that a peer did or failed to do."""
    return not isinstance(error, GroupError | TimeoutError | ConnectionError)


async def form(node: Node, roll: Roll, rank: int, timeout: float, watch: Watch = lambda phase, _: phase) -> Mesh:
    """If this fails or is cancelled, the peers see this rank's connections end, and fail too.

    Those that it had yet to connect to see nothing, so the caller must pass on any failure that `is_own_failure`.
    """
    mesh = None
    try:
        with Wiring(node.endpoint, node.token, roll.id, rank, roll.cards) as wiring:
            async with asyncio.timeout(finite(timeout)):
                await watch(wiring.connect(), False)
                hosted = node.venue.store_id if node.venue.hosting else None
                greeting = [wiring.first_neighbour, hosted]
                mesh = node.open_mesh(roll.id, roll.name, rank, roll.cards, wiring)
                greetings = await watch(mesh.exchange("greeting", greeting), True)
    except BaseException as error:
        if mesh is not None:
            mesh.begin_close(0)
        if isinstance(error, OSError) and error.errno in OUT_OF_DESCRIPTORS:
            card = roll.cards[rank]
            raise OSError(
                error.errno,
                f'pid {card["pid"]} on {card["host"]} ran out of file descriptors while forming group "{roll.name}"; '
                "raise its `ulimit -n`, or close some groups",
            ) from error
        if type(error) is not TimeoutError:
            raise
        missing = mesh.unheard("greeting") if mesh else wiring.missing
        where = f" (the first at {wiring.address(missing[0])})" if missing else ""
        raise InitTimeoutError(
            f'rank {rank}: {name_ranks(missing)} of group "{roll.name}" did not connect within {timeout:g} s{where}. '
            "Check that the ranks can reach each other, and set AIOCOLL_INTERFACE if hosts have several addresses.",
            missing,
        ) from None
    mesh.layout = tuple(neighbour for neighbour, _ in greetings)
    mesh.stores_hosted = {store: host for host, (_, store) in enumerate(greetings) if store}
    return mesh
