"""Both ends of `aiocoll status`: what a rank says of its groups, and putting the answers together."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._diagnostics.diagnosis import Member, Status
from .._net.handshake import recv_message, send_message
from .._rendezvous.meeting import Card
from ..errors import AuthError
from .ballots import absentees
from .communicator import Mesh
from .endpoint import MAX_MESSAGE, request

_PATIENCE = 30.0  # with an inquirer that stops half way
_AT_ONCE = 256  # connections, well within the usual limit on descriptors


class Vote(NamedTuple):
    """A rank's wait in `recover` or `agree`, of which the engine of a broken group knows nothing."""

    call: str
    age: float
    absent: list[int]


async def answer(meshes: Collection[Mesh], sock: socket.socket) -> None:
    """Describe this rank in each of its groups, and its peers too in the groups that the inquirer lists."""
    async with asyncio.timeout(_PATIENCE):
        surveyed = await recv_message(sock, MAX_MESSAGE)
        if isinstance(surveyed, list):
            await send_message(sock, [_describe(mesh, mesh.id in surveyed) for mesh in meshes if not mesh.closed])


def _describe(mesh: Mesh, peers: bool) -> list[Any]:
    survey = mesh.core.survey()
    ranks = range(mesh.size) if peers else [mesh.rank]
    rows = [(mesh.members[rank], mesh.cards[rank]["local_name"], survey[rank]) for rank in ranks]
    fault = str(mesh.error(at_fault=True)) if mesh.broken else None
    vote = mesh.convening and Vote(mesh.convening.call, time.monotonic() - mesh.convening.since, absentees(mesh))
    return [mesh.id, mesh.name, mesh.size, mesh.rank, fault, vote, rows]


@dataclass
class GroupView:
    """`answered` are the ranks that spoke for themselves. Other rows are from their last heartbeat to `witness`."""

    name: str
    size: int
    witness: int  # an index into the cards
    fault: str | None = None
    rows: dict[int, tuple[Member, Status]] = field(default_factory=dict)
    votes: dict[int, Vote] = field(default_factory=dict)
    answered: set[int] = field(default_factory=set)


async def inquire(cards: Sequence[Card], token: str | None, timeout: float) -> tuple[list[GroupView], list[Card]]:
    """The groups of the processes with these cards, and the cards of those that are in none or did not answer."""
    views: dict[str, GroupView] = {}
    seen: set[str] = set()  # not by host and pid, which containers share
    turns = asyncio.Semaphore(_AT_ONCE)

    async def ask(index: int, surveyed: list[str]) -> None:
        card = cards[index]
        with contextlib.suppress(OSError, AuthError, KeyError, TypeError, ValueError):  # the last three: garbled
            async with turns, asyncio.timeout(timeout):
                with await request((card["address"], card["port"]), token, "status") as sock:
                    await send_message(sock, surveyed)
                    groups = await recv_message(sock, MAX_MESSAGE)
            for id, name, size, own, fault, vote, rows in groups:
                view = views.setdefault(id, GroupView(name, size, index))
                view.fault = view.fault or fault
                for member, local_name, raw in rows:
                    seen.add(local_name)
                    status = Status.read(raw)
                    if status.rank == own or status.rank not in view.answered:
                        view.rows[status.rank] = Member(*member), status
                if vote:
                    view.votes[own] = Vote(*vote)
                view.answered.add(own)

    await asyncio.gather(*(ask(index, []) for index in range(len(cards))))
    # One witness for each group with gaps: if every rank described every other, the traffic would be quadratic.
    gaps: dict[int, list[str]] = {}
    for id, view in views.items():
        if len(view.rows) < view.size:
            gaps.setdefault(view.witness, []).append(id)
    await asyncio.gather(*(ask(index, ids) for index, ids in gaps.items()))
    strays = [card for card in cards if str(card.get("local_name")) not in seen]
    return sorted(views.values(), key=lambda view: view.name), strays
