"""How newcomers get into a running job. They wait in the store's roster until a member calls on them.

The caller keeps that connection while the group forms, and hangs up early if that fails. Whether the members keep the
group is heard from any of them, since the caller may die just then.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import Awaitable, Sequence
from typing import Any

from .._base.threads import unless
from .._base.values import MAX_RANKS, finite, printable
from .._net.addresses import show
from .._net.handshake import is_shortage, ready, recv_message, send_message
from .._rendezvous.launchers import Target
from .._rendezvous.meeting import Card, visit
from .._runtime.communicator import Mesh
from .._runtime.endpoint import MAX_MESSAGE, request
from .._runtime.forming import Roll, form, is_own_failure
from .._runtime.runtime import Node
from ..errors import AuthError, InitTimeoutError, StoreError

log = logging.getLogger("aiocoll")

CALL_PATIENCE = 2.0  # for the store or a newcomer to answer
CALL_AGAIN_AFTER = 10.0  # so that one which does not answer cannot slow every admit()
_STORE, _STORE_CHECK = "store", 0.1
_KEPT = "kept"


def forming_patience(node: Node) -> float:
    """Nobody yet watches a newcomer's heartbeat, so forming a group with one needs a bound of its own."""
    return min(node.options.timeout, max(node.options.peer_timeout, 5.0))


def _shun(node: Node, name: str, problem: str) -> None:
    log.warning("%s; trying again in %g s", printable(problem), CALL_AGAIN_AFTER)
    node.shunned.add(name)
    asyncio.get_running_loop().call_later(CALL_AGAIN_AFTER, node.shunned.discard, name)


async def reconnect(node: Node) -> bool:
    """Whether this rank has a store, perhaps a restarted one. One that is only silent counts."""
    if node.venue.store._closed:
        with contextlib.suppress(StoreError, AuthError, TimeoutError):
            async with asyncio.timeout(CALL_PATIENCE):
                await node.venue.move(*node.venue.address)
    return not node.venue.store._closed


async def waiting(node: Node) -> list[Card]:
    """The newcomers in the lobby, or none if the store does not answer."""
    if _STORE in node.shunned:
        return []
    with contextlib.suppress(StoreError, TimeoutError):
        async with asyncio.timeout(CALL_PATIENCE):
            await reconnect(node)
            cards = await node.venue.store._roster(waiting_only=True)
        return [card for card in cards if card["local_name"] not in node.shunned]
    _shun(node, _STORE, f"no newcomer can be admitted while the store at {show(*node.venue.address)} does not answer")
    return []


class Invitations(contextlib.ExitStack):
    """A member's calls on newcomers. Leaving sends those still connecting back to the lobby."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self._accepted: list[tuple[Card, socket.socket]] = []

    async def enrol(self, name: str, cards: Sequence[Card], newcomers: Sequence[Card]) -> Roll:
        """The roll of `cards` and of the newcomers who answer, who have then been sent it."""
        await asyncio.gather(*map(self._call_on, newcomers[: MAX_RANKS - len(cards)]))
        first = self._node.next_id
        added = [{**card, "waiting": False, "id": first + i} for i, (card, _) in enumerate(self._accepted)]
        roll = Roll(secrets.token_hex(16), name, [*cards, *added])
        for rank, (_, sock) in enumerate(self._accepted, len(cards)):
            with contextlib.suppress(OSError):  # forming then fails, and is tried again without it
                await send_message(sock, [roll, rank, len(cards)])
        return roll

    async def _call_on(self, card: Card) -> None:
        address = card["address"], card["port"]
        try:
            async with asyncio.timeout(CALL_PATIENCE):
                sock = self.enter_context(await request(address, self._node.token, "invite"))
                if await recv_message(sock, 64) == card["local_name"]:
                    self._accepted.append((card, sock))
        except (OSError, AuthError) as error:
            problem = "cannot be called from here" if is_shortage(error) else "does not answer"
            _shun(self._node, card["local_name"], f"the newcomer at {show(*address)} {problem} ({error!r})")


def welcome(mesh: Mesh, members: int) -> None:
    """Tell the newcomers, who rank after the `members`, that the group is kept."""
    mesh.tell(_KEPT, None, range(members, mesh.size))


async def join(node: Node, target: Target) -> Mesh:
    """Wait in the lobby until a group with this process in it has formed."""
    admitted: asyncio.Future[Mesh] = asyncio.get_running_loop().create_future()
    busy, timeout = asyncio.Lock(), node.options.timeout
    card: Card = {}

    async def enlist(card: Card) -> None:
        with contextlib.suppress(StoreError):
            await node.venue.store._enlist(card)

    async def on_invite(sock: socket.socket) -> None:
        if busy.locked() or admitted.done():
            return await send_message(sock, None)
        async with busy:
            try:
                await send_message(sock, card["local_name"])
                async with asyncio.timeout(finite(3 * forming_patience(node))):
                    fields, rank, members = await recv_message(sock, MAX_MESSAGE)
                    roll = Roll(*fields)
                    await enlist(roll.cards[rank])
                    admitted.set_result(await _take_part(node, roll, rank, members, sock))
                return
            except Exception as error:
                if is_own_failure(error):  # it would fail at every admit()
                    return admitted.set_exception(error)
                log.info("an attempt to join failed: %s", error)
        await enlist({**card, "waiting": True})

    node.endpoint.handlers["invite"] = on_invite
    node.venue, card = await visit(target, timeout, node.make_card)
    try:
        async with asyncio.timeout(finite(timeout)):
            await enlist({**card, "waiting": True})
            while not admitted.done():
                if node.venue.store._closed and not busy.locked():  # a survivor may host the next
                    await node.venue.close()
                    node.venue, card = await visit(target, timeout, node.make_card)
                    await enlist({**card, "waiting": True})
                await asyncio.wait([admitted], timeout=_STORE_CHECK)
    except TimeoutError:
        raise InitTimeoutError(
            f"nobody admitted this newcomer to the job at {show(target.host, target.port)} within {timeout:g} s. "
            "Its ranks must call admit() or recover()."
        ) from None
    mesh = admitted.result()
    node.next_id, node.entering = mesh.cards[-1]["id"] + 1, False
    return mesh


async def _take_part(node: Node, roll: Roll, rank: int, members: int, caller: socket.socket) -> Mesh:
    async def watch(phase: Awaitable[Any], connected: bool) -> Any:
        if connected:  # from here on the group's own connections show who gives up
            return await phase
        return await unless(phase, hang_up, lambda: ConnectionResetError("the members gave up forming the group"))

    hang_up = asyncio.create_task(ready(caller, write=False))
    try:
        mesh = await form(node, roll, rank, forming_patience(node), watch)
    finally:
        hang_up.cancel()
        await asyncio.wait([hang_up])
    try:
        await mesh.until(lambda: mesh.heard(_KEPT) or not mesh.unheard(_KEPT, range(members)))
        if not mesh.heard(_KEPT):
            raise ConnectionResetError("the members did not keep the group")
    except BaseException:
        mesh.begin_close(0)
        raise
    return mesh
