"""How newcomers get into a running job. They wait in the store's roster until a member calls on them."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Sequence
from typing import Any

from .._values import MAX_RANKS
from ..errors import AuthError, GroupError, InitTimeoutError, StoreError
from .addresses import show
from .endpoint import MAX_MESSAGE, request
from .formation import Roll, form
from .handshake import recv_message, send_message
from .launchers import Target
from .mesh import Mesh, bounded
from .node import Node
from .rendezvous import Card, visit

CALL_PATIENCE = 2.0  # for a newcomer to answer; one that does not stays in the lobby
CONFIRMED = "confirmed"
_STORE_CHECK = 0.1


def forming_patience(node: Node) -> float:
    """Nobody yet watches a newcomer's heartbeat, so forming a group with one needs a bound of its own."""
    return min(node.options.timeout, max(node.options.peer_timeout, 5.0))


async def enrol(node: Node, name: str, cards: Sequence[Card], waiting: Sequence[Card]) -> Roll:
    """The roll of `cards` and of those `waiting` who answer, who have then been sent it."""
    with contextlib.ExitStack() as stack:

        async def call_on(card: Card) -> socket.socket | None:
            with contextlib.suppress(OSError, AuthError):
                async with asyncio.timeout(CALL_PATIENCE):
                    sock = stack.enter_context(await request((card["address"], card["port"]), node.token, "invite"))
                    return sock if await recv_message(sock, 16) else None
            return None

        waiting = waiting[: MAX_RANKS - len(cards)]
        answers = await asyncio.gather(*map(call_on, waiting))
        willing = [(card, sock) for card, sock in zip(waiting, answers, strict=True) if sock]
        newcomers = [{**card, "waiting": False, "id": node.next_id + i} for i, (card, _) in enumerate(willing)]
        roll = Roll(secrets.token_hex(16), name, [*cards, *newcomers])
        for rank, (_, sock) in enumerate(willing, len(cards)):
            with contextlib.suppress(OSError):  # forming then fails, and is tried again without it
                await send_message(sock, [roll, rank, len(cards)])
        return roll


async def join(node: Node, target: Target) -> Mesh:
    """Wait in the lobby until a group with this process in it has formed."""
    invitations: asyncio.Queue[Any] = asyncio.Queue()
    free = True

    async def on_invite(sock: socket.socket) -> None:
        nonlocal free
        if not free:
            return await send_message(sock, False)
        free = False
        try:
            await send_message(sock, True)
            async with asyncio.timeout(forming_patience(node)):
                invitations.put_nowait(await recv_message(sock, MAX_MESSAGE))
        except OSError:
            free = True

    node.endpoint.handlers["invite"] = on_invite
    timeout = node.options.timeout
    node.venue, card = await visit(target, timeout, node.make_card)
    try:
        async with asyncio.timeout(bounded(timeout)):
            while True:
                with contextlib.suppress(StoreError):
                    await node.venue.store._enlist({**card, "waiting": True})
                while invitations.empty() and not node.venue.store._closed:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_STORE_CHECK):
                            invitations.put_nowait(await invitations.get())
                if invitations.empty():  # the store died with its host, and a survivor may host the next
                    await node.venue.close()
                    node.venue, card = await visit(target, timeout, node.make_card)
                elif mesh := await _accept(node, *invitations.get_nowait()):
                    return mesh
                else:
                    free = True
    except TimeoutError:
        raise InitTimeoutError(
            f"nobody admitted this newcomer to the job at {show(target.host, target.port)} within {timeout:g} s. "
            "Its ranks must call admit() or recover()."
        ) from None


async def _accept(node: Node, fields: list[Any], rank: int, members: int) -> Mesh | None:
    roll = Roll(*fields)
    with contextlib.suppress(StoreError):
        await node.venue.store._enlist(roll.cards[rank])
    try:
        mesh = await form(node, roll, rank, forming_patience(node))
    except (GroupError, InitTimeoutError):
        return None
    if await mesh.collect(CONFIRMED, range(members)):
        node.next_id, node.entering = roll.cards[-1]["id"] + 1, False
        return mesh
    mesh.begin_close(0)
    return None
