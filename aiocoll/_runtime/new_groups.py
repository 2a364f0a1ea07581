"""Makes the first group of a job, and groups from some of a group's ranks."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Awaitable
from typing import Any

from .._base.threads import unless
from .._base.values import finite, name_ranks, printable
from .._diagnostics.diagnosis import raised
from .._engine.codes import Presence
from .._net.addresses import show
from .._rendezvous.launchers import Target
from .._rendezvous.meeting import meet
from .._store.protocol import FAILURE
from ..errors import AbortedError, GroupError, InitTimeoutError, MismatchError, PeerLostError, StoreError
from .communicator import Mesh
from .forming import WORLD, Roll, announce, form, is_own_failure
from .runtime import Node

log = logging.getLogger("aiocoll")

_LAST_WORD = 0.5  # for the news that explains a loss: the store's answer, or what the parent group saw


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=16).hexdigest()


async def found(node: Node, target: Target) -> Mesh:
    loop, timeout = asyncio.get_running_loop(), node.options.timeout
    deadline = loop.time() + timeout
    node.venue, cards = await meet(target, timeout, node.make_card)
    node.next_id = len(cards)
    if target.rank == 0:
        announce(node, cards)
    roll = Roll(_digest(cards[0]["local_name"]), WORLD, [{**card, "id": card["rank"]} for card in cards])
    # All have come, so ranks that met at the last moment still get time to connect.
    remaining = max(deadline - loop.time(), min(timeout, 5.0))
    mesh = await _form_first(node, roll, target.rank, remaining)
    barrier = mesh.spawn(node.venue.store.barrier(f"aiocoll/{roll.id}", mesh.rank, mesh.size, timeout=remaining))
    try:
        await mesh.unless_broken(asyncio.shield(barrier))
    except (GroupError, StoreError):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORD):
                await asyncio.gather(mesh.wait_broken(), asyncio.wait([barrier]))
        if not barrier.done() or barrier.exception():
            if mesh.broken:
                raise mesh.error() from None
            raise
    node.entering = False
    if mesh.rank == 0:  # most launchers leave the port to us, so the user cannot know it
        log.info("the job has formed; to see it, run: aiocoll status %s", show(*node.venue.address))
    return mesh


async def _form_first(node: Node, roll: Roll, rank: int, timeout: float) -> Mesh:
    """With no group yet, only the store can tell the others of a rank that fails."""
    store, key = node.venue.store, FAILURE + roll.id

    async def listen() -> AbortedError:
        try:
            culprit, reason = await store.get(key, timeout=None)
        except StoreError:  # the connections may succeed without it, and else say why not
            return await asyncio.Future()
        return AbortedError(culprit, printable(reason))

    news = asyncio.create_task(listen())
    try:
        return await form(node, roll, rank, timeout, lambda phase, _: unless(phase, news, news.result))
    except PeerLostError as error:
        await asyncio.wait([news], timeout=_LAST_WORD)
        raise news.result() if news.done() else error from error.__cause__
    except Exception as error:
        if is_own_failure(error):
            with contextlib.suppress(StoreError, TimeoutError):
                await store.compare_set(key, None, [rank, raised(error)], timeout=_LAST_WORD)
        raise
    finally:
        news.cancel()


async def derive(parent: Mesh, ranks: list[int], label: str) -> Mesh:
    """The group of `ranks`, all of whom are about to call this with the same label."""

    def problem(connected: bool) -> Exception | None:
        # Once connected, a peer may already be done, and be free to break or close the parent.
        for rank, presence in parent.gone.items():
            if rank in ranks and presence is not Presence.LEFT:
                return parent.loss(rank)
        if connected:
            return None
        if parent.broken:
            return parent.error()
        return next((parent.loss(rank) for rank in parent.gone if rank in ranks), None)

    def watch(phase: Awaitable[Any], connected: bool) -> Awaitable[Any]:
        return parent.unless(phase, lambda: problem(connected))

    roll = Roll(_digest(parent.id, label), f"{parent.name}/{label}"[-200:], [parent.cards[rank] for rank in ranks])
    try:
        mesh = await form(parent.node, roll, ranks.index(parent.rank), parent.node.options.timeout, watch)
    except PeerLostError as error:
        # To a half-made group, a rank that gave up on it looks dead. The parent knows better, and has the user's ranks.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORD):
                await parent.until(lambda: problem(False))
        if (explained := problem(False)) is None:  # a peer that lives could not be reached, and may wait for ever
            parent.abort(raised(error))
        raise explained or error from None
    except Exception as error:
        if is_own_failure(error):
            parent.abort(raised(error))
        raise
    mesh.parent = parent
    parent.children.add(mesh)
    return mesh


async def assemble(parent: Mesh, ranks: list[int]) -> Mesh:
    """The group of `ranks`, once they have all asked for it."""
    if parent.closing and not parent.recovered:
        raise RuntimeError("the group is closed")
    label, timeout = parent.next_label(f"ranks-{_digest(sorted(ranks))[:8]}."), parent.node.options.timeout
    try:
        async with asyncio.timeout(finite(timeout)):
            orders = await parent.unless_broken(parent.exchange(label, ranks, ranks))
    except TimeoutError:
        missing = parent.unheard(label, ranks)
        message = f"rank {parent.rank}: {name_ranks(missing)} did not call new_group({ranks}) within {timeout:g} s"
        parent.abort(message)
        raise InitTimeoutError(message, missing) from None
    if any(order != ranks for order in orders):
        calls = {rank: f"new_group({order})" for rank, order in zip(ranks, orders, strict=True)}
        shown = "; ".join(f"rank {rank} called {call}" for rank, call in list(calls.items())[:8])
        message = f"rank {parent.rank}: calls differ: {shown}."
        parent.abort(message)
        raise MismatchError(message, seq=None, calls=calls)
    return await derive(parent, ranks, label)
