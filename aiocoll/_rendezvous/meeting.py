"""Brings a job's ranks together at the store, where they swap cards that say how to reach them."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from .._base.values import finite, name_ranks, printable
from .._diagnostics.diagnosis import raised
from .._net.addresses import LOOPBACK, interface_address, is_loopback, show
from .._store.client import Store, pauses
from .._store.protocol import MEETING
from ..errors import AbortedError, InitTimeoutError, StoreError
from .job_store import Finder, Venue
from .launchers import Target

__all__ = ["Card", "Venue", "meet", "visit"]

log = logging.getLogger("aiocoll")

Card: TypeAlias = dict[str, Any]
MakeCard: TypeAlias = Callable[[str | None], Card]

REPORT_AFTER = 10.0  # seconds until a waiting rank first says so; the interval then doubles, up to two minutes
FAILURE_STAY = 2.0  # for which a rank that cannot listen waits to tell the others so
RIVAL_GRACE = 1.0  # for the last job's holder of our rank to leave


async def meet(target: Target, timeout: float, make_card: MakeCard) -> tuple[Venue, list[Card]]:
    """Wait for all ranks, and return their cards in rank order. Cancelling withdraws and leaves nothing open.

    `make_card(bind_host)` opens this rank's listener, on all interfaces for None. It is called again on a retry.
    """
    search = _Search(target, timeout)
    while True:
        venue = await search.reach()
        try:
            cards = await _swap_cards(venue, search, make_card)
            if cards is not None:
                with contextlib.suppress(StoreError):  # the job has formed, and can outlive its store
                    await venue.store._enlist(cards[target.rank])
                return venue, cards
        except BaseException:
            await venue.close()
            raise
        await venue.close()


async def visit(target: Target, timeout: float, make_card: MakeCard) -> tuple[Venue, Card]:
    """Reach a running job's store as a newcomer, and return its card. Cancelling leaves nothing open."""
    venue = await _Search(dataclasses.replace(target, rank=-1), timeout).reach()
    try:
        bind_host = _bind_host(venue)
        address = bind_host or venue.store._connection.hello["reached_at"] or LOOPBACK
        return venue, {**make_card(bind_host), "address": address}
    except BaseException:
        await venue.close()
        raise


def report_intervals() -> Iterator[float]:
    interval = REPORT_AFTER
    while True:
        yield interval
        interval = min(2 * interval, 120.0)


class _Search:
    """Retries until a store answers, under one deadline however often it is lost again."""

    def __init__(self, target: Target, timeout: float) -> None:
        self.target, self.timeout = target, timeout
        self.who = f"rank {target.rank}" if target.rank >= 0 else "a newcomer"
        self._finder = Finder(target)
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + timeout

    def remaining(self) -> float:
        return max(0.0, self._deadline - self._loop.time())

    async def reach(self) -> Venue:
        where, problem = show(self.target.host, self.target.port), "no answer"

        async def report() -> None:
            for interval in report_intervals():
                await asyncio.sleep(interval)
                log.warning(
                    "%s is waiting for rank 0 or a launcher to host the store at %s (%s)", self.who, where, problem
                )

        reporter = self._loop.create_task(report())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(finite(self._deadline)):
                    for pause in pauses():
                        try:
                            return await self._finder.attempt()
                        except OSError as error:
                            problem = str(error)
                        await asyncio.sleep(pause)
        finally:
            reporter.cancel()
        raise InitTimeoutError(
            f"{self.who}: no store answered at {where} within {self.timeout:g} s ({problem}). Check that rank 0, "
            "which hosts it, has started, and that this address leads to it.",
            [0],
        )


def _bind_host(venue: Venue) -> str | None:
    if interface := os.environ.get("AIOCOLL_INTERFACE", "").strip():
        return interface_address(interface)
    connection = venue.store._connection
    # On the store's own machine the way to it may be loopback, which says nothing of how other machines get here.
    return None if is_loopback(connection.local_host) and connection.hello["exposed"] else connection.local_host


async def _swap_cards(venue: Venue, search: _Search, make_card: MakeCard) -> list[Card] | None:
    """Everyone's cards; None if the store went away first, as the last job's does when it closes."""
    store, target = venue.store, search.target
    try:
        bind_host = _bind_host(venue)
        card = {**make_card(bind_host), "rank": target.rank, "address": bind_host}
    except Exception as error:  # the reason stands in for the card
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(min(FAILURE_STAY, search.remaining())):
                await store._gather(MEETING, target.rank, target.size, [None, raised(error)], None)
        raise
    entry = [card, store._connection.remote_host]
    gather = asyncio.create_task(store._gather(MEETING, target.rank, target.size, entry, search.remaining()))
    watch = asyncio.create_task(_watch(store, card))
    try:
        await asyncio.wait([gather, watch], return_when=asyncio.FIRST_COMPLETED)
        entries = (gather if gather.done() else watch).result()
    except InitTimeoutError as error:
        raise InitTimeoutError(
            f"{search.who}: {name_ranks(error.missing)} of {target.size} never came to the store at "
            f"{show(*venue.address)} (timeout {search.timeout:g} s). Check that every rank has started, and "
            "uses this address.",
            error.missing,
        ) from None
    except TimeoutError as error:
        raise InitTimeoutError(f"{search.who}: {error}", [0]) from None
    except StoreError:
        if store._closed:
            return None
        raise
    finally:
        gather.cancel()
        watch.cancel()
        await asyncio.gather(gather, watch, return_exceptions=True)
    for rank, (other, reason) in enumerate(entries):
        if other is None:
            raise AbortedError(rank, printable(reason))
    store_host = next((host for _, host in entries if not is_loopback(host)), LOOPBACK)
    return [{**card, "address": card["address"] or store_host} for card, _ in entries]


def _process(card: Card) -> list[Any]:
    return [card.get(key) for key in ("host", "pid", "process")]


async def _watch(store: Store, card: Card) -> Any:
    """Runs while this rank waits for the others: raises if its rank is taken, and otherwise logs who is late."""
    await asyncio.sleep(RIVAL_GRACE)
    for other in await store._roster():
        if other.get("rank") == card["rank"] and not other.get("waiting") and _process(other) != _process(card):
            rival = printable(f"pid {other.get('pid')} on {other.get('host')}")
            raise StoreError(
                f"two processes claim rank {card['rank']}: {rival} holds it "
                f"in a job that has already formed at {show(*store._connection.address)}. Give each process a rank of "
                "its own, and each job an address of its own."
            )
    for interval in report_intervals():
        await asyncio.sleep(interval)
        if missing := await store._missing(MEETING):
            log.warning("rank %d is waiting for %s to call init", card["rank"], name_ranks(missing))
