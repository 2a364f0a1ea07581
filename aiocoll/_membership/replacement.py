"""Replaces a group by one of some of its members and any newcomers."""

import concurrent.futures
import contextlib
import logging

from .._base.threads import outcome_of
from .._base.values import printable
from .._diagnostics.diagnosis import raised
from .._rendezvous.meeting import Card
from .._runtime.ballots import ADMIT, convene, poll
from .._runtime.communicator import Mesh
from .._runtime.forming import WORLD, Roll, announce, form, is_own_failure
from ..errors import AbortedError, GroupError
from . import newcomers

log = logging.getLogger("aiocoll")


class NotFormedError(Exception):
    """On every member alike. `failure` tells of a member that failed by itself, if one did."""

    def __init__(self, failure: AbortedError | None = None) -> None:
        self.failure = failure


async def _newcomers(mesh: Mesh) -> list[Card]:
    """They wait for the job, not for a part of it."""
    return await newcomers.waiting(mesh.node) if mesh.name == WORLD and not mesh.closing else []


async def admit(mesh: Mesh) -> Mesh | None:
    """None if no newcomer got in, which leaves the group as it was. Must not be cancelled."""
    if mesh.name != WORLD:
        return None
    async with mesh.turn:
        topic = mesh.next_label("lobby")
        if mesh.rank == 0:
            mesh.tell(topic, bool(await _newcomers(mesh)))
        await mesh.until(lambda: mesh.broken or not mesh.unheard(topic, [0]))
        if mesh.broken or not (await mesh.collect(topic, [0])).get(0):
            return None
        await convene(mesh, ADMIT)
        if list((await poll(mesh, ADMIT)).values()) == [ADMIT] * mesh.size:
            with contextlib.suppress(NotFormedError):
                return await replace(mesh, list(range(mesh.size)), mesh.size + 1)
    return None


async def admitted(mesh: Mesh, admission: concurrent.futures.Future[Mesh | None]) -> Mesh | None:
    """The outcome of `admit`, unless a fault comes first. The larger group may still form, and `recover` gives it."""
    try:
        return await mesh.unless_broken(outcome_of(admission))
    except (GroupError, RuntimeError):  # being replaced closes the group
        if mesh.successor is None:
            raise
        return mesh.successor


def _first_failure(reasons: dict[int, str]) -> AbortedError | None:
    if not reasons:
        return None
    failure = AbortedError(min(reasons), printable(reasons[min(reasons)]))
    log.warning("forming the next group failed: %s", failure)
    return failure


async def replace(mesh: Mesh, members: list[int], least: int) -> Mesh | None:
    """Form the group of `members` and any newcomers, unless they would be fewer than `least`.

    The first member draws up the roll. The group is kept only if all members then agree that they have formed it.
    """
    node, new, leader = mesh.node, None, members[0]
    topic, too_few = mesh.next_label("roll"), False

    failed = f"{topic}/failed"

    def problem() -> Exception | None:
        if mesh.heard(failed):
            return NotFormedError()
        return next((mesh.loss(rank) for rank in members if rank in mesh.gone), None)

    with newcomers.Invitations(node) as invitations:
        try:
            if leader == mesh.rank:
                cards, waiting = [mesh.cards[rank] for rank in members], await _newcomers(mesh)
                roll = await invitations.enrol(mesh.name, cards, waiting if len(cards) + len(waiting) >= least else [])
                mesh.tell(topic, roll, members)
            for fields in (await mesh.unless(mesh.collect(topic, [leader]), problem)).values():
                if not (too_few := len((roll := Roll(*fields)).cards) < least):
                    rank, patience = members.index(mesh.rank), newcomers.forming_patience(node)
                    new = await form(node, roll, rank, patience, lambda phase, _: mesh.unless(phase, problem))
        except NotFormedError:
            pass  # the reason is logged below
        except Exception as error:
            if is_own_failure(error):
                mesh.tell(failed, raised(error), members)
            else:
                log.warning("forming the next group failed: %s", error)
        try:
            if await poll(mesh, new is not None or too_few) != dict.fromkeys(members, True):
                raise NotFormedError(_first_failure(await mesh.collect(failed, [])))
            # Cut off during that ballot, a minority may count it differently, and newcomers could make it a majority.
            if sum(not mesh.left_out(rank) for rank in members) < min(least, mesh.majority):
                raise NotFormedError
            if new is not None:
                if leader == mesh.rank and mesh.name == WORLD:
                    announce(node, new.cards, [mesh.cards[rank] for rank in mesh.gone if mesh.left_out(rank)])
                newcomers.welcome(new, len(members))
                node.next_id = max(node.next_id, new.cards[-1]["id"] + 1)
                mesh.hand_over_to(new)
            return new
        finally:
            if new is not None and not new.is_successor:
                new.begin_close(0)
