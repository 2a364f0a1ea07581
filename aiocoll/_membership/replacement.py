"""Replaces a group by one of some of its members and any newcomers."""

import concurrent.futures
import contextlib

from .._base import log
from .._base.threads import outcome_of
from .._base.values import printable
from .._diagnostics.diagnosis import raised
from .._rendezvous.peer import Peer
from .._runtime.ballots import ADMIT
from .._runtime.forming import form, is_own_failure
from .._runtime.local_group import LocalGroup, View
from .._runtime.runtime import Runtime
from ..errors import AbortedError, GroupError
from . import joining


class NotFormedError(Exception):
    """On every member alike. `failure` tells of a member that failed by itself, if one did."""

    def __init__(self, failure: AbortedError | None = None) -> None:
        self.failure = failure


async def _newcomers(runtime: Runtime, group: LocalGroup) -> list[Peer]:
    """They wait for the job, not for a part of it."""
    return await runtime.join_queue.waiting() if group.is_world and not group.closing else []


async def admit(runtime: Runtime, group: LocalGroup) -> LocalGroup | None:
    """None if no newcomer got in, which leaves the group as it was. Must not be cancelled."""
    if not group.is_world:
        return None
    async with group.ballots.turn:
        topic = group.control.next_label("newcomers")
        if group.rank == 0:
            group.control.tell(topic, bool(await _newcomers(runtime, group)))
        await group.control.until(lambda: group.control.broken or not group.control.unheard(topic, [0]))
        if group.control.broken or not (await group.control.collect(topic, bool, [0])).get(0):
            return None
        await group.ballots.convene(ADMIT)
        if list((await group.ballots.poll(ADMIT)).values()) == [ADMIT] * group.size:
            with contextlib.suppress(NotFormedError):
                return await replace(runtime, group, list(range(group.size)), group.size + 1)
    return None


async def admitted(group: LocalGroup, admission: concurrent.futures.Future[LocalGroup | None]) -> LocalGroup | None:
    """The outcome of `admit`, unless a fault comes first. The larger group may still form, and `recover` gives it."""
    try:
        return await group.control.unless_broken(outcome_of(admission))
    except (GroupError, RuntimeError):  # being replaced closes the group
        if group.successor is None:
            raise
        return group.successor


def _first_failure(reasons: dict[int, str]) -> AbortedError | None:
    if not reasons:
        return None
    failure = AbortedError(min(reasons), printable(reasons[min(reasons)]))
    log.warning("forming the next group failed: %s", failure)
    return failure


async def replace(runtime: Runtime, group: LocalGroup, members: list[int], least: int) -> LocalGroup | None:
    """Form the group of `members` and any newcomers, unless they would be fewer than `least`.

    The first member draws up the view. The group is kept only if all members then agree that they have formed it.
    """
    control, new, leader, too_few = group.control, None, members[0], False
    topic = control.next_label("view")
    failed = f"{topic}/failed"

    def problem() -> Exception | None:
        if control.heard(failed):
            return NotFormedError()
        return next((group.faults.loss(rank) for rank in members if rank in control.gone), None)

    with joining.Invitations(runtime) as invitations:
        try:
            if leader == group.rank:
                peers, waiting = [group.view.peers[rank] for rank in members], await _newcomers(runtime, group)
                invited = waiting if len(peers) + len(waiting) >= least else []
                control.tell(topic, await invitations.next_view(group.view, peers, invited), members)
            for view in (await control.unless(control.collect(topic, View, [leader]), problem)).values():
                if not (too_few := len(view.peers) < least):
                    rank, patience = members.index(group.rank), joining.forming_patience(runtime)
                    new = await form(runtime, view, rank, patience, lambda phase, _: control.unless(phase, problem))
        except NotFormedError:
            pass  # the reason is logged below
        except Exception as error:
            if is_own_failure(error):
                control.tell(failed, raised(error), members)
            else:
                log.warning("forming the next group failed: %s", error)
        try:
            if await group.ballots.poll(new is not None or too_few) != dict.fromkeys(members, True):
                raise NotFormedError(_first_failure(await control.collect(failed, str, [])))
            # Cut off during that ballot, a minority may count it differently, and newcomers could make it a majority.
            if sum(not control.left_out(rank) for rank in members) < min(least, group.majority):
                raise NotFormedError
            if new is not None:
                if leader == group.rank and group.is_world:
                    left_out = [group.view.peers[rank] for rank in control.gone if control.left_out(rank)]
                    runtime.job_store.announce(new.view.peers, left_out)
                joining.welcome(new, len(members))
                group.hand_over_to(new)
            return new
        finally:
            if new is not None and not new.lineage.is_successor:
                new.begin_close(0)
