"""Replaces a group by one of some of its members and any newcomers."""

import asyncio
import contextlib
import logging

from ..errors import GroupError, InitTimeoutError
from . import lobby
from .consensus import ADMIT, convene, poll
from .formation import WORLD, Roll, announce, form
from .mesh import Mesh
from .rendezvous import Card

log = logging.getLogger("aiocoll")


class NotFormedError(Exception):
    """On every member alike."""


async def newcomers(mesh: Mesh) -> list[Card]:
    """They wait for the job, not for a part of it."""
    return await lobby.waiting(mesh.node) if mesh.name == WORLD and not mesh.closing else []


async def admit(mesh: Mesh) -> Mesh | None:
    """None if no newcomer got in, which leaves the group as it was.

    If this raises or is cancelled the larger group may form all the same, and `recover` then gives it.
    """

    async def run() -> Mesh | None:
        async with mesh.turn:
            if list((await convene(mesh, ADMIT)).values()) == [ADMIT] * mesh.size:
                with contextlib.suppress(NotFormedError):
                    return await replace(mesh, list(range(mesh.size)), mesh.size + 1)
        return None

    return await mesh.unless_broken(asyncio.shield(mesh.spawn(run())))


async def replace(mesh: Mesh, members: list[int], least: int) -> Mesh | None:
    """Form the group of `members` and any newcomers, unless they would be fewer than `least`.

    The first member draws up the roll. The group is kept only if all members then agree that they have formed it.
    """
    node, new, leader = mesh.node, None, members[0]
    topic, too_few = mesh.next_label("roll"), False

    def problem() -> Exception | None:
        return next((mesh.loss(rank) for rank in members if rank in mesh.gone), None)

    with lobby.Invitations(node) as invitations:
        try:
            if leader == mesh.rank:
                cards, waiting = [mesh.cards[rank] for rank in members], await newcomers(mesh)
                roll = await invitations.enrol(mesh.name, cards, waiting if len(cards) + len(waiting) >= least else [])
                mesh.tell(topic, roll, members)
            for fields in (await mesh.unless(mesh.collect(topic, [leader]), problem)).values():
                if not (too_few := len((roll := Roll(*fields)).cards) < least):
                    rank, patience = members.index(mesh.rank), lobby.forming_patience(node)
                    new = await form(node, roll, rank, patience, lambda phase, _: mesh.unless(phase, problem))
        except (GroupError, InitTimeoutError, OSError) as error:
            log.warning("forming the next group failed: %s", error)
        try:
            if await poll(mesh, new is not None or too_few) != dict.fromkeys(members, True):
                raise NotFormedError
            if new is not None:
                if leader == mesh.rank and mesh.name == WORLD:
                    announce(node, new.cards, [mesh.cards[rank] for rank in mesh.gone if mesh.left_out(rank)])
                await invitations.confirm()
                node.next_id = max(node.next_id, new.cards[-1]["id"] + 1)
                mesh.hand_over_to(new)
            return new
        finally:
            if new is not None and new is not mesh.successor:
                new.begin_close(0)
