"""Does for the membership machine what the next group needs: finds its newcomers, forms it, and hands over to it."""

import asyncio
import secrets
from typing import NamedTuple

import msgspec

from .._base import log
from .._diagnostics.diagnosis import raised
from .._membership import events
from .._membership.events import Action
from .._membership.messages import Draft
from .._net.messages import typed
from .._rendezvous.peer import Peer
from . import joining
from .forming import form, is_own_failure
from .local_group import LocalGroup, View
from .next_store import StoreAddress, choose_store, follow_store
from .runtime import Runtime

_QUEUE_CHECK = 0.05  # between looks for newcomers, while there are too few


class _Details(NamedTuple):
    newcomers: list[Peer]
    store: StoreAddress | None


class SuccessorBuilder:
    """Lives on the control loop."""

    def __init__(self, runtime: Runtime, group: LocalGroup) -> None:
        self._runtime, self._group, self._driver = runtime, group, group.membership
        self._drawing: asyncio.Task[None] | None = None
        self._forming: asyncio.Task[None] | None = None
        self._formed: tuple[LocalGroup, int] | None = None  # with how many of its ranks are not newcomers

    def perform(self, action: Action) -> None:
        match action:
            case events.Draw():
                if self._drawing:
                    self._drawing.cancel()
                self._drawing = self._group.control.spawn(self._draw(action))
            case events.Form(draft):
                self._forming = self._group.control.spawn(self._form(draft))
            case events.Discard() if self._forming:
                self._forming.cancel()
            case events.Install() if self._formed:
                self._install(*self._formed)

    async def newcomers(self) -> list[Peer]:
        """They wait for the job, not for a part of it."""
        return await self._runtime.join_queue.waiting() if self._group.is_world and not self._group.closing else []

    def _members(self, absent: list[int]) -> list[int]:
        return sorted(set(range(self._group.size)).difference(absent))

    def _view(self, view_id: str, members: list[int], newcomers: list[Peer]) -> View:
        old = self._group.view
        return View(
            view_id, old.name, [*(old.peers[rank] for rank in members), *newcomers], old.next_id + len(newcomers)
        )

    async def _draw(self, draw: events.Draw) -> None:
        try:
            if await self._offer_if_enough(draw):
                return
        except Exception as error:  # the others wait for this rank, and the next attempt may succeed
            if self._group.control.closed:
                return
            log.warning("rank %d could not draw up the next group: %r", self._group.rank, error)
        await asyncio.sleep(_QUEUE_CHECK * draw.recovering)
        self._driver.feed_and_notify(events.Drafted(draw.attempt, None))

    async def _offer_if_enough(self, draw: events.Draw) -> bool:
        runtime, group, members = self._runtime, self._group, self._members(draw.absent)
        store = await choose_store(runtime, group, members) if draw.recovering else None
        waiting = await self.newcomers() if draw.invite else []
        with joining.Invitations(runtime) as invitations:
            invited = waiting if len(members) + len(waiting) >= draw.min_size else []
            peers = [group.view.peers[rank] for rank in members]
            newcomers = await invitations.invite(invited, peers, group.view.next_id)
            if len(members) + len(newcomers) >= draw.min_size:
                draft = Draft(secrets.token_hex(16), draw.absent, msgspec.to_builtins(_Details(newcomers, store)))
                await invitations.send(self._view(draft.id, members, newcomers))
                await self._offer(draw, draft, newcomers)
                return True
        return False

    async def _offer(self, draw: events.Draw, draft: Draft, newcomers: list[Peer]) -> None:
        """Returns once the draft is given up."""
        machine = self._driver.machine
        self._driver.feed_and_notify(events.Drafted(draw.attempt, draft))
        await self._group.control.until(lambda: machine.acceptor.draft_id != draft.id)
        if len(machine.verdicts.gone) == len(draw.absent):  # no member is to blame, so two newcomers may be
            for peer in newcomers[1:]:
                self._runtime.join_queue.postpone(peer.local_name, f"no group formed with the newcomer at {peer.where}")

    async def _form(self, draft: Draft) -> None:
        runtime, group, members = self._runtime, self._group, self._members(draft.absent)
        try:
            newcomers, store = typed(draft.details, _Details)
            if store:
                await follow_store(runtime, group, store)
            view, patience = self._view(draft.id, members, newcomers), joining.forming_patience(runtime)
            new = await form(runtime, view, members.index(group.rank), patience, parent=group, ranks=members)
        except Exception as error:
            log.warning("rank %d could not form the next group: %s", group.rank, error)
            reason = raised(error) if is_own_failure(error) else None
            return self._driver.feed_and_notify(events.Formed(draft.id, False, reason))
        try:
            group.lineage.add_child(new.lineage)
            self._formed = new, len(members)
            self._driver.feed_and_notify(events.Formed(draft.id, True))
            await group.control.until(lambda: new.lineage.is_successor)
        finally:
            if not new.lineage.is_successor:
                new.begin_close(0)

    def _install(self, new: LocalGroup, members: int) -> None:
        group, control = self._group, self._group.control
        self._formed = self._drawing = self._forming = None
        if self._driver.machine.verdicts.leader == group.rank and group.is_world:
            left_out = [group.view.peers[rank] for rank in control.gone if control.left_out(rank)]
            self._runtime.job_store.announce(new.view.peers, left_out)
        joining.welcome(new, members)
        group.hand_over_to(new)
