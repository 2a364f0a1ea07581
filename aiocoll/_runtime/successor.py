"""Does for the membership machine what the next group needs: finds its newcomers, forms it, and hands over to it."""

import asyncio
import secrets
from typing import NamedTuple

import msgspec

from .._base import log
from .._diagnostics.answers import Turnover
from .._diagnostics.diagnosis import RAISED, raised
from .._engine import Presence
from .._membership import events
from .._membership.events import Action
from .._membership.messages import ProposedView
from .._net.messages import typed
from .._rendezvous.local_ranks import with_local_ranks
from .._rendezvous.peer import Peer
from .._store.registrations import ArbitrationRequest, Departure
from . import joining
from .forming import form, is_own_failure
from .local_group import LocalGroup, View
from .runtime import Runtime

_QUEUE_CHECK = 0.05  # between looks for newcomers, while there are too few
_EXPELLED = (Presence.SILENT, Presence.UNLINKED, Presence.EXCLUDED)  # gone though it may live, and not by choice
_LOSSES = {
    Presence.SILENT: "it was frozen or cut off",
    Presence.REFUSED: "it refused connections",
    Presence.UNLINKED: "a link to it failed",
    Presence.EXCLUDED: "it did not come in time",
}


class _Details(NamedTuple):
    newcomers: list[Peer]
    ends_probation: bool  # of the members that it keeps


class SuccessorBuilder:
    """Carries out the machine's actions that concern the next group, on the control loop."""

    def __init__(self, runtime: Runtime, group: LocalGroup) -> None:
        self._runtime, self._group, self._driver = runtime, group, group.driver
        self._building: asyncio.Task[None] | None = None
        self._forming: asyncio.Task[None] | None = None
        self._formed: tuple[LocalGroup, int] | None = None  # with how many of its ranks are not newcomers

    def perform(self, action: Action) -> None:
        match action:
            case events.BuildView():
                if self._building:
                    self._building.cancel()
                self._building = self._group.control.spawn(self._build_view(action))
            case events.Appeal():
                self._group.control.spawn(self._appeal(action))
            case events.Form(proposed):
                self._forming = self._group.control.spawn(self._form(proposed))
            case events.Discard() if self._forming:
                self._forming.cancel()
            case events.Install() if self._formed:
                self._install(*self._formed)

    async def newcomers(self) -> list[Peer]:
        """List the newcomers that wait. They wait for the job, so a part of it has none."""
        if not (group := self._group).is_world or group.closing:
            return []
        return await self._runtime.join_queue.waiting(group.view.peers[group.rank].address)

    async def _appeal(self, appeal: events.Appeal) -> None:
        view = self._group.view
        side = [view.peers[rank].local_name for rank in appeal.side]
        missing = {view.peers[rank].local_name: view.peers[rank].tag for rank in appeal.missing}
        self._runtime.job_store.keep_address()
        timeout = joining.forming_timeout(self._runtime)
        granted = await self._runtime.job_store.appeal(
            ArbitrationRequest(view.epoch, side, missing, appeal.is_tie), timeout
        )
        self._driver.feed(events.Ruled(appeal.number, granted))

    def _members(self, absent: list[int]) -> list[int]:
        return sorted(set(range(self._group.size)).difference(absent))

    def _view(self, view_id: str, members: list[int], details: _Details) -> View:
        old, (newcomers, ends_probation) = self._group.view, details
        peers = [old.peers[rank] for rank in members]
        if ends_probation:
            peers = [peer.replace(on_probation=False) if peer.on_probation else peer for peer in peers]
        peers = with_local_ranks([*peers, *newcomers])
        return View(view_id, old.name, peers, old.next_id + len(newcomers), old.epoch + 1)

    async def _build_view(self, build: events.BuildView) -> None:
        try:
            if await self._offer_if_enough(build):
                return
        except Exception as error:  # the others wait for this rank, and the next attempt may succeed
            if self._group.control.closed:
                return
            log.warning("rank %d could not draw up the next group: %r", self._group.rank, error)
        await asyncio.sleep(_QUEUE_CHECK * build.recovering)
        self._driver.feed(events.ViewBuilt(build.attempt, None))

    async def _offer_if_enough(self, build: events.BuildView) -> bool:
        runtime, group, members = self._runtime, self._group, self._members(build.absent)
        waiting = await self.newcomers() if build.invite else []
        if len(members) + len(ready := runtime.join_queue.ready(waiting)) >= build.min_size:
            waiting = ready
        with joining.Invitations(runtime) as invitations:
            invited = waiting if len(members) + len(waiting) >= build.min_size else []
            peers = [group.view.peers[rank] for rank in members]
            newcomers = await invitations.invite(invited, peers, group.view.next_id)
            if len(members) + len(newcomers) >= build.min_size:
                details = _Details(newcomers, build.ends_probation)
                proposed = ProposedView(secrets.token_hex(16), build.absent, msgspec.to_builtins(details))
                await invitations.send(self._view(proposed.id, members, details))
                await self._offer(build, proposed, newcomers)
                return True
        return False

    async def _offer(self, build: events.BuildView, proposed: ProposedView, newcomers: list[Peer]) -> None:
        """Give the machine a view to propose, and wait until that is abandoned."""
        membership = self._group.membership
        self._driver.feed(events.ViewBuilt(build.attempt, proposed))
        await self._group.control.until(lambda: membership.next_view_id != proposed.id)
        if len(membership.gone) == len(build.absent):  # no member is to blame, so two newcomers may be
            for peer in newcomers[1:]:
                self._runtime.join_queue.postpone(peer.local_name, f"no group formed with the newcomer at {peer.where}")

    async def _form(self, proposed: ProposedView) -> None:
        runtime, group, members = self._runtime, self._group, self._members(proposed.absent)
        try:
            view = self._view(proposed.id, members, typed(proposed.details, _Details))
            timeout = joining.forming_timeout(runtime)
            new = await form(runtime, view, members.index(group.rank), timeout, parent=group, ranks=members)
        except Exception as error:
            log.warning("rank %d could not form the next group: %s", group.rank, error)
            reason = raised(error) if is_own_failure(error) else None
            return self._driver.feed(events.Formed(proposed.id, False, reason))
        try:
            group.lineage.add_child(new.lineage)
            self._formed = new, len(members)
            self._driver.feed(events.Formed(proposed.id, True))
            await group.control.until(lambda: new.lineage.is_successor)
        finally:
            if not new.lineage.is_successor:
                new.begin_close(0)

    def _install(self, new: LocalGroup, members: int) -> None:
        group, gone = self._group, self._group.membership.gone
        self._formed = self._building = self._forming = None
        if group.is_world:
            kept, peers = {peer.local_name for peer in new.view.peers}, enumerate(group.view.peers)
            lost = [(rank, peer) for rank, peer in peers if peer.local_name not in kept]
            expelled = {rank for rank, loss in gone.items() if loss.presence in _EXPELLED}
            departures = [Departure(peer.local_name, peer.tag, rank in expelled) for rank, peer in lost]
            self._runtime.job_store.move_to(new.view.epoch, departures)
            came = [Turnover(member, "came") for member in new.members[members:]]
            self._runtime.ledger.note_turnover([*(self._describe_departure(rank) for rank, _ in lost), *came])
        joining.welcome(new, members)
        group.hand_over_to(new)

    def _describe_departure(self, rank: int) -> Turnover:
        group, loss = self._group, self._group.membership.gone.get(rank)
        member, presence = group.members[rank], loss.presence if loss else Presence.EXCLUDED
        fault = group.faults.fault() if group.faults.found() else None
        if fault and fault.origin == rank and fault.reason.startswith(RAISED):
            return Turnover(member, "left", fault.reason)
        if presence in _LOSSES:
            return Turnover(member, "lost", _LOSSES[presence])
        return Turnover(member, "left" if presence is Presence.LEFT else "died")
