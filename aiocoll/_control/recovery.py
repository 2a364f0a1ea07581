"""Replaces a group by one of its survivors or by a larger one."""

import asyncio
import contextlib
import logging

from .._values import finite, name_ranks
from ..errors import GroupError, InitTimeoutError, PeerLostError, StoreError
from . import lobby
from .addresses import show
from .consensus import Ballot
from .formation import Roll, form
from .mesh import Mesh
from .rendezvous import Card

log = logging.getLogger("aiocoll")

WORLD = "world"
ATTEMPTS = 5  # at forming a group while no member dies
_LOBBY_CHECK = 0.05


class Recovery:
    """Runs in the background, so that a caller who gives up waiting cannot leave the others half way."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._majority = mesh, mesh.size // 2 + 1
        self._least, self._all_came = self._majority, False
        self._task: asyncio.Task[Mesh] | None = None

    async def wait(self, min_size: int | None, timeout: float) -> Mesh:
        mesh, self._least = self._mesh, min_size or self._majority
        if self._task is None or self._task.done():
            self._ballot, self._all_came = Ballot(mesh, self._least), False
            self._task = mesh.spawn(self._run())
        task = self._task
        await asyncio.wait([task], timeout=finite(timeout))
        late = [] if self._all_came else self._ballot.missing
        if not task.done() and mesh.size - len(mesh.gone) - len(late) >= self._least:
            for rank in late:
                mesh.core.exclude(rank)
            await asyncio.wait([task], timeout=finite(lobby.forming_patience(mesh.node)))
        if task.done():
            return task.result()
        why = f"{name_ranks(late)} did not call recover()" if late else "too few newcomers came"
        raise InitTimeoutError(
            f'rank {mesh.rank}: group "{mesh.name}" could not gather {self._least} ranks in {timeout:g} s: {why}.', late
        )

    async def _run(self) -> Mesh:
        mesh, failures = self._mesh, 0
        while True:
            result = await self._ballot.task
            survivors, least = result["voters"], result["least"]
            self._all_came = least is not None  # else some were in agree(), which has now told them no
            if self._all_came:
                self._check_quorum(survivors, least)
                await self._keep_store(survivors)
                try:
                    if new := await _replace(mesh, survivors, least, mesh.next_label("recover")):
                        return new
                    await asyncio.sleep(_LOBBY_CHECK)
                except _NotFormed:
                    failures += not any(rank in mesh.gone for rank in survivors)
                if failures == ATTEMPTS:
                    raise GroupError(f"rank {mesh.rank}: the survivors could not connect to each other; see their logs")
            self._ballot = Ballot(mesh, self._least)

    def _check_quorum(self, survivors: list[int], least: int) -> None:
        mesh = self._mesh
        if mesh.rank not in survivors:
            raise PeerLostError(f'rank {mesh.rank} was left out of group "{mesh.name}"', [mesh.rank])
        if len(survivors) < min(least, self._majority):
            lost = sorted(set(range(mesh.size)) - set(survivors))
            raise PeerLostError(
                f'rank {mesh.rank}: group "{mesh.name}" lost {name_ranks(lost)}, and {len(survivors)} of {mesh.size} '
                f"ranks are too few to go on, since the others may be running elsewhere. If they cannot be, call "
                f"recover(min_size={len(survivors)}).",
                lost,
            )

    async def _keep_store(self, survivors: list[int]) -> None:
        """All go over to the first survivor's store, which it hosts itself if the last one is dead."""
        mesh, node, leader = self._mesh, self._mesh.node, survivors[0]
        topic, venue = mesh.next_label("store"), node.venue
        if leader == mesh.rank:
            if mesh.stores_hosted.get(venue.store_id, leader) not in survivors or not await lobby.reconnect(node):
                await venue.host_next(node.endpoint.bind_host)
                log.info("the store is gone, and rank %d now hosts one at %s", mesh.rank, show(*venue.address))
            host = mesh.cards[leader]["address"] if venue.hosting else venue.address[0]
            mesh.tell(topic, [venue.store_id, host, venue.address[1]], survivors)
        for store_id, host, port in (await mesh.collect(topic, [leader])).values():
            if store_id != venue.store_id or venue.store._closed:
                with contextlib.suppress(StoreError, TimeoutError):  # the group can live without it
                    async with asyncio.timeout(lobby.CALL_PATIENCE):
                        await venue.move(host, port)


async def recover(mesh: Mesh, min_size: int | None, timeout: float) -> Mesh:
    if mesh.successor:
        return mesh.successor
    if mesh.closing:
        raise RuntimeError("the group is closed, or has been replaced")
    mesh.abort("it called recover()")  # so that ranks which wait in a collective come too
    mesh.recovery = mesh.recovery or Recovery(mesh)
    return await mesh.recovery.wait(min_size, timeout)


async def newcomers(mesh: Mesh) -> list[Card]:
    """They wait for the job, not for a part of it."""
    return await lobby.waiting(mesh.node) if mesh.name == WORLD and not mesh.closing else []


async def admit(mesh: Mesh) -> Mesh | None:
    """None if no newcomer got in, which leaves the group as it was."""
    # Rank 0 may get here long before the others, and must not keep newcomers waiting for them.
    await mesh.unless_broken(mesh.exchange(label := mesh.next_label("admit"), None))
    with contextlib.suppress(_NotFormed):
        return await asyncio.shield(mesh.spawn(_replace(mesh, list(range(mesh.size)), mesh.size + 1, label)))
    if mesh.broken:
        raise mesh.error()
    return None


class _NotFormed(Exception):
    """On every member alike."""


async def _replace(mesh: Mesh, members: list[int], least: int, label: str) -> Mesh | None:
    """Form the group of `members` and any newcomers, unless they would be fewer than `least`.

    The first member draws up the roll. The group is kept only if all members then agree that they have formed it.
    """
    node, new, leader = mesh.node, None, members[0]
    topic, too_few = f"{label}/roll", False

    def problem() -> Exception | None:
        if mesh.broken and not mesh.recovery:  # in admit, those who heard of it sooner will not come
            return mesh.error()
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
            result = await Ballot(mesh, new is not None or too_few).task
            if not result["agreed"] or result["voters"] != members:
                raise _NotFormed
            if new is not None:
                await invitations.confirm()
                node.next_id = max(node.next_id, new.cards[-1]["id"] + 1)
                mesh.hand_over_to(new)
            return new
        finally:
            if new is not None and new is not mesh.successor:
                new.begin_close(0)
