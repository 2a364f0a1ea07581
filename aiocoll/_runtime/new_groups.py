"""Makes groups from some of a group's ranks."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any

from .._base.values import finite, name_ranks
from .._diagnostics.diagnosis import raised
from .._engine import Presence
from .._model.spec import hex_digest
from ..errors import InitTimeoutError, MismatchError, PeerLostError
from .forming import LAST_WORD, form, is_own_failure
from .local_group import LocalGroup, View
from .runtime import Runtime


async def derive(runtime: Runtime, parent: LocalGroup, ranks: list[int], label: str, name: str) -> LocalGroup:
    """Form the group of `ranks`, all of whom are about to call this with the same label. Users see its `name`."""

    def problem(connected: bool) -> Exception | None:
        # Once connected, a peer may already be done, and be free to break or close the parent.
        for rank, loss in parent.membership.gone.items():
            if rank in ranks and loss.presence is not Presence.LEFT:
                return parent.faults.loss(rank)
        if connected:
            return None
        if parent.membership.broken:
            return parent.faults.error()
        return next((parent.faults.loss(rank) for rank in parent.membership.gone if rank in ranks), None)

    def watch(phase: Awaitable[Any], connected: bool) -> Awaitable[Any]:
        return parent.control.unless(phase, lambda: problem(connected))

    view = view_of(parent, ranks, label, name)
    try:
        group = await form(runtime, view, ranks.index(parent.rank), runtime.options.timeout, watch, parent, ranks)
    except PeerLostError as error:
        # To a half-made group, a rank that gave up on it looks dead. The parent knows better, and has the user's ranks.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORD):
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
    """Form the group of `ranks`, once they have all asked for it."""
    label = await _meet(parent, ranks, timeout)
    return await derive(runtime, parent, ranks, label, name_ranks(ranks))


def view_of(parent: LocalGroup, ranks: list[int], label: str, name: str) -> View:
    whole = parent.view
    peers = [whole.peers[rank].replace(on_probation=False) for rank in ranks]
    return View(hex_digest((whole.id, label)), (name if parent.is_world else f"{name} of {whole.name}")[:200], peers)


async def _meet(parent: LocalGroup, ranks: list[int], timeout: float) -> str:
    """Wait until all these ranks have called `new_group`, and return a label for their group."""
    parent.check_open()
    label = parent.control.next_label(f"ranks-{hex_digest(sorted(ranks))[:8]}.")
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
    return label
