"""Agreeing on a broken group, and replacing a group by one of its survivors or by a larger one."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Sequence
from typing import Any

from .._values import name_ranks
from ..errors import AuthError, GroupError, InitTimeoutError, OpTimeoutError, PeerLostError, StoreError
from . import lobby
from .consensus import Ballot
from .formation import Roll, form
from .mesh import CLOSE_PATIENCE, Mesh, bounded
from .node import Node
from .rendezvous import Card

log = logging.getLogger("aiocoll")

WORLD = "world"
ATTEMPTS = 5  # at forming a group while no member dies
_LOBBY_CHECK = 0.05


def _sum_up(votes: dict[int, Any]) -> dict[str, Any]:
    """A vote is a bool from `agree`, or from `recover` the fewest ranks wanted: callers of either still meet."""
    sizes = [vote for vote in votes.values() if not isinstance(vote, bool)]
    return {
        "voters": sorted(votes),
        "agreed": all(vote is True for vote in votes.values()),
        "least": max(sizes) if len(sizes) == len(votes) else None,
    }


async def agree(mesh: Mesh, ok: bool, timeout: float) -> bool:
    if mesh.closing:
        raise RuntimeError("the group is closed, or has been replaced")
    loop = asyncio.get_running_loop()
    ballot, started = Ballot(mesh, ok, _sum_up), loop.time()
    try:
        await asyncio.wait([ballot.task], timeout=bounded(timeout))
    except asyncio.CancelledError:
        if not ballot.task.done():
            _give_up(mesh, ballot, f"was cancelled after {(loop.time() - started) * 1e3:.0f} ms")
        raise
    if ballot.task.done():
        return bool(ballot.task.result()["agreed"])
    elapsed = loop.time() - started
    line = _give_up(mesh, ballot, f"timed out after {elapsed * 1e3:.0f} ms (timeout {timeout * 1e3:.0f} ms)")
    facts: dict[str, Any] = {"seq": None, "op": "agree", "numel_in": 0, "numel_out": 0}
    raise OpTimeoutError(line, rank=mesh.rank, timeout=timeout, elapsed=elapsed, missing=ballot.missing, **facts)


def _give_up(mesh: Mesh, ballot: Ballot, what: str) -> str:
    late = ", ".join(map(mesh.witness.name, ballot.missing[:8]))
    line = f'rank {mesh.rank}: agree in group "{mesh.name}" {what}.' + f" Not yet called by {late}." * bool(late)
    log.error("%s", line)
    mesh.abort(line)
    return line


class Recovery:
    """Runs in the background, so that a caller who gives up waiting cannot leave the others half way."""

    def __init__(self, mesh: Mesh, min_size: int | None) -> None:
        self._mesh, self._majority = mesh, mesh.size // 2 + 1
        self._least = min_size or self._majority
        self._ballot = Ballot(mesh, self._least, _sum_up)
        self.task = mesh.spawn(self._run())

    async def wait(self, timeout: float) -> Mesh:
        mesh = self._mesh
        await asyncio.wait([self.task], timeout=bounded(timeout))
        late = self._ballot.missing
        if not self.task.done() and mesh.size - len(mesh.gone) - len(late) >= self._least:
            for rank in late:
                mesh.core.exclude(rank)
            await asyncio.wait([self.task], timeout=bounded(lobby.forming_patience(mesh.node)))
        if self.task.done():
            return self.task.result()
        why = f"{name_ranks(late)} did not call recover()" if late else "too few newcomers came"
        raise InitTimeoutError(
            f'rank {mesh.rank}: group "{mesh.name}" could not gather {self._least} ranks in {timeout:g} s: {why}.', late
        )

    async def _run(self) -> Mesh:
        mesh, failures = self._mesh, 0
        while True:
            result = await self._ballot.task
            survivors, least = result["voters"], result["least"]
            if least is not None:  # else some were in agree(), which has now told them no
                self._check_quorum(survivors, least)
                plan = await self._plan(survivors, least)
                if new := await _replace(mesh, plan and Roll(*plan), survivors):
                    return new
                failures += not any(rank in mesh.gone for rank in survivors)
                if failures == ATTEMPTS:
                    raise GroupError(f"rank {mesh.rank}: the survivors could not connect to each other; see their logs")
            self._ballot = Ballot(mesh, self._least, _sum_up)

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

    async def _plan(self, survivors: list[int], least: int) -> Any:
        """The first survivor sees to the store and the newcomers, and tells the rest. None if it died."""
        mesh, node, leader = self._mesh, self._mesh.node, survivors[0]
        topic, venue = mesh.next_label("plan"), node.venue
        if leader == mesh.rank:
            if mesh.stores_hosted.get(venue.store_id, leader) not in survivors or await _store_is_dead(node):
                await venue.host_next(node.endpoint.bind_host)
            waiting: Sequence[Card] = ()
            while mesh.name == WORLD and len(survivors) + len(waiting := await _waiting(node)) < least:
                await mesh.unless(asyncio.sleep(_LOBBY_CHECK), lambda: None)
            roll = await lobby.enrol(node, mesh.name, [mesh.cards[rank] for rank in survivors], waiting)
            host = mesh.cards[leader]["address"] if venue.hosting else venue.address[0]
            mesh.tell(topic, [roll, venue.store_id, host, venue.address[1]], survivors)
        note = (await mesh.collect(topic, [leader])).get(leader)
        if note is None:
            return None
        plan, store_id, host, port = note
        if store_id != venue.store_id or venue.store._closed:
            with contextlib.suppress(StoreError, TimeoutError):  # the group can live without it
                async with asyncio.timeout(lobby.forming_patience(node)):
                    await venue.move(host, port)
        return plan


async def recover(mesh: Mesh, min_size: int | None, timeout: float) -> Mesh:
    if mesh.successor:
        return mesh.successor
    if mesh.closing:
        raise RuntimeError("the group is closed")
    if mesh.recovery is None or mesh.recovery.task.done():
        mesh.abort("it called recover()")  # so that ranks which wait in a collective come too
        mesh.recovery = Recovery(mesh, min_size)
    return await mesh.recovery.wait(timeout)


async def _store_is_dead(node: Node) -> bool:
    """One that is only silent is kept, since newcomers know no other address. One that was restarted is used again."""
    if node.venue.store._closed:
        with contextlib.suppress(StoreError, AuthError, TimeoutError):
            async with asyncio.timeout(lobby.CALL_PATIENCE):
                await node.venue.move(*node.venue.address)
    return node.venue.store._closed


async def _waiting(node: Node) -> list[Card]:
    """The newcomers in the lobby, or none if the store does not answer."""
    with contextlib.suppress(StoreError, TimeoutError):
        async with asyncio.timeout(lobby.CALL_PATIENCE):
            return await node.venue.store._roster(waiting_only=True)
    return []


async def recruit(mesh: Mesh) -> Roll | None:
    """For rank 0 in `admit`: the roll of a larger group, if anyone waits."""
    if mesh.broken or mesh.closing or not (waiting := await _waiting(mesh.node)):
        return None
    roll = await lobby.enrol(mesh.node, mesh.name, mesh.cards, waiting)
    return roll if len(roll.cards) > mesh.size else None


async def admit(mesh: Mesh, plan: list[Any]) -> Mesh | None:
    """None if a newcomer failed, which leaves the group as it was."""
    # Rank 0 may get here long before the others, and the time allowed for forming must not count that.
    await mesh.unless_broken(mesh.exchange(f"admit {plan[0]}", None))
    new = await asyncio.shield(mesh.spawn(_replace(mesh, Roll(*plan), list(range(mesh.size)))))
    if new is None and mesh.broken:
        raise mesh.error()
    return new


async def _replace(mesh: Mesh, roll: Roll | None, members: list[int]) -> Mesh | None:
    """Try to form the new group, and keep it only if all of `members` agree that they did."""
    node, new = mesh.node, None

    def problem() -> Exception | None:
        if mesh.broken and not mesh.recovery:  # in admit, those who heard of it sooner will not come
            return mesh.error()
        return next((mesh.loss(rank) for rank in members if rank in mesh.gone), None)

    def watch(phase: Awaitable[Any], _: bool) -> Awaitable[Any]:
        return mesh.unless(phase, problem)

    if roll is not None:
        try:
            new = await form(node, roll, members.index(mesh.rank), lobby.forming_patience(node), watch)
        except (GroupError, InitTimeoutError, OSError) as error:
            log.warning("forming the next group failed: %s", error)
    try:
        result = await Ballot(mesh, new is not None, _sum_up).task
        if new is None or not result["agreed"] or result["voters"] != members:
            return None
        new.tell(lobby.CONFIRMED, True, range(len(members), new.size))
        node.next_id = max(node.next_id, new.cards[-1]["id"] + 1)
        new.parent, new.is_successor, mesh.successor = mesh, True, new
        mesh.children.add(new)
        mesh.begin_close(CLOSE_PATIENCE)
        return new
    finally:
        if new is not None and new is not mesh.successor:
            new.begin_close(0)
