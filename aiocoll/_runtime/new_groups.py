"""Makes the first group of a job, and groups from some of a group's ranks."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable
from typing import Any

from .._base.threads import unless
from .._base.values import finite, name_ranks, printable
from .._diagnostics.diagnosis import raised
from .._engine import Presence
from .._net.messages import typed
from .._rendezvous.launchers import JobAddress
from .._rendezvous.peer import check_compatible
from .._store.protocol import FAILURE
from ..errors import AbortedError, GroupError, InitTimeoutError, MismatchError, PeerLostError, StoreError
from .forming import form, is_own_failure
from .local_group import WORLD, LocalGroup, View
from .runtime import Runtime

_LAST_WORD = 0.5  # for the news that explains a loss: the store's answer, or what the parent group saw


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=16).hexdigest()


async def form_world(runtime: Runtime, job: JobAddress) -> LocalGroup:
    loop, timeout = asyncio.get_running_loop(), runtime.options.timeout
    deadline = loop.time() + timeout
    peers = await runtime.meet(job)
    check_compatible(peers)
    if job.rank == 0:
        runtime.job_store.announce(peers)
    view = View(_digest(peers[0].local_name), WORLD, peers, len(peers))
    # All have come, so ranks that met at the last moment still get time to connect.
    remaining = max(deadline - loop.time(), min(timeout, 5.0))
    group = await _form_first(runtime, view, job.rank, remaining)
    store = runtime.job_store.store
    barrier = group.control.spawn(store.barrier(f"aiocoll/{view.id}", group.rank, group.size, timeout=remaining))
    try:
        await group.control.unless_broken(asyncio.shield(barrier))
    except (GroupError, StoreError):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORD):
                await asyncio.gather(group.control.wait_broken(), asyncio.wait([barrier]))
        if not barrier.done() or barrier.exception():
            if group.control.broken:
                raise group.faults.error() from None
            raise
    runtime.entered()
    return group


async def _form_first(runtime: Runtime, view: View, rank: int, timeout: float) -> LocalGroup:
    """With no group yet, only the store can tell the others of a rank that fails."""
    store, key = runtime.job_store.store, FAILURE + view.id

    async def listen() -> AbortedError:
        try:
            culprit, reason = typed(await store.get(key, timeout=None), tuple[int, str])
        except StoreError:  # the connections may succeed without it, and else say why not
            return await asyncio.Future()
        return AbortedError(culprit, printable(reason))

    news = asyncio.create_task(listen())
    try:
        return await form(runtime, view, rank, timeout, lambda phase, _: unless(phase, news, news.result))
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


async def derive(runtime: Runtime, parent: LocalGroup, ranks: list[int], label: str) -> LocalGroup:
    """The group of `ranks`, all of whom are about to call this with the same label."""

    def problem(connected: bool) -> Exception | None:
        # Once connected, a peer may already be done, and be free to break or close the parent.
        for rank, presence in parent.control.gone.items():
            if rank in ranks and presence is not Presence.LEFT:
                return parent.faults.loss(rank)
        if connected:
            return None
        if parent.control.broken:
            return parent.faults.error()
        return next((parent.faults.loss(rank) for rank in parent.control.gone if rank in ranks), None)

    def watch(phase: Awaitable[Any], connected: bool) -> Awaitable[Any]:
        return parent.control.unless(phase, lambda: problem(connected))

    whole = parent.view
    view = View(_digest(whole.id, label), f"{whole.name}/{label}"[-200:], [whole.peers[rank] for rank in ranks])
    try:
        group = await form(runtime, view, ranks.index(parent.rank), runtime.options.timeout, watch, parent, ranks)
    except PeerLostError as error:
        # To a half-made group, a rank that gave up on it looks dead. The parent knows better, and has the user's ranks.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORD):
                await parent.control.until(lambda: problem(False))
        if (explained := problem(False)) is None:  # a peer that lives could not be reached, and may wait for ever
            parent.faults.abort(raised(error))
        raise explained or error from None
    except Exception as error:
        if is_own_failure(error):
            parent.faults.abort(raised(error))
        raise
    parent.lineage.add_child(group.lineage)
    return group


async def assemble(runtime: Runtime, parent: LocalGroup, ranks: list[int], timeout: float) -> LocalGroup:
    """The group of `ranks`, once they have all asked for it."""
    parent.check_open()
    label = parent.control.next_label(f"ranks-{_digest(sorted(ranks))[:8]}.")
    try:
        async with asyncio.timeout(finite(timeout)):
            orders = await parent.control.unless_broken(parent.control.exchange(label, ranks, list[int], ranks))
    except TimeoutError:
        missing = parent.control.unheard(label, ranks)
        message = f"rank {parent.rank}: {name_ranks(missing)} did not call new_group({ranks}) within {timeout:g} s"
        parent.faults.abort(message)
        raise InitTimeoutError(message, missing) from None
    if any(order != ranks for order in orders):
        calls = {rank: f"new_group({order})" for rank, order in zip(ranks, orders, strict=True)}
        shown = "; ".join(f"rank {rank} called {call}" for rank, call in list(calls.items())[:8])
        message = f"rank {parent.rank}: calls differ: {shown}."
        parent.faults.abort(message)
        raise MismatchError(message, seq=None, calls=calls)
    return await derive(runtime, parent, ranks, label)
