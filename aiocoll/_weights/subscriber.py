"""A subscription's work on its own loop: it takes versions, passes them on, and reports to the publisher."""

import asyncio
import contextlib
from collections.abc import Callable

from .._base import log
from . import chain, links
from .arrivals import Arrival, Replica
from .concurrency import Signal, tasks
from .links import LINK_ERRORS, TICK, Link
from .manifest import Request, encode
from .messages import NO_VERSION, Beat, Hello, Version, Want
from .progress import APPLIED, RECEIVED
from .topic import Enter, Pool, membership
from .uplinks import Uplinks

_WARN_AFTER = 60.0  # with no publisher and no weights


class Subscriber:
    def __init__(self, name: str, request: Request) -> None:
        self._name, self._request, self._signal = name, request, Signal()
        self._replica, self._applied = Replica(request, self._signal), NO_VERSION

    async def run(self, enter: Enter) -> None:
        async with membership(enter, chain.subscriber_role(self._request.cohort), self._signal) as (pool, group):
            self._uplinks = Uplinks(pool, encode(self._request), self._replica, self._signal)
            group.start(links.accept(pool, self._relay))
            group.start(self._report(pool, RECEIVED, lambda: self._replica.version))
            group.start(self._report(pool, APPLIED, lambda: self._applied))
            group.start(self._warn_if_alone(pool))
            await self._uplinks.run()

    async def next_after(self, version: Version) -> Arrival:
        await self._signal.until(lambda: self._replica.version > version)
        assert self._replica.latest is not None
        return self._replica.latest

    def note_applied(self, version: Version) -> None:
        self._applied = version
        self._signal.notify()

    async def _relay(self, link: Link) -> None:
        async def beat() -> None:
            while True:
                if link.is_idle:
                    link.post(Beat(self._replica.version, self._uplinks.is_stranded))
                await asyncio.sleep(TICK)

        async def answer(want: Want) -> None:
            await self._signal.until(lambda: self._replica.later_than(want.after))
            arrival = self._replica.later_than(want.after)
            assert arrival is not None
            await arrival.send(link, want, range(len(arrival.plan.pieces)))

        await link.receive(Hello)
        async with tasks() as group:
            group.start(beat())
            while True:
                group.start(answer(await link.receive(Want)))

    async def _report(self, pool: Pool, tag: str, version: Callable[[], Version]) -> None:
        """Tell each new publisher, and each new version. Only the latest counts, so none pile up."""

        def addressing() -> object:
            return pool.me, chain.leaders(pool.members())[-1:]

        async def tell() -> None:
            told = None
            while True:
                await self._signal.until(lambda: version() != told)  # noqa: B023
                try:
                    await pool.send(latest := version(), leader, tag, timeout=None)
                    told = latest
                except LINK_ERRORS:
                    await asyncio.sleep(2 * TICK)

        while True:
            await self._signal.until(lambda: chain.leaders(pool.members()))
            leader, before = chain.leaders(pool.members())[-1], addressing()
            async with tasks() as group:
                telling = group.start(tell())
                await self._signal.until(lambda: addressing() != before)  # noqa: B023
                telling.cancel()

    async def _warn_if_alone(self, pool: Pool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WARN_AFTER):
                return await self._signal.until(lambda: self._replica.latest or chain.leaders(pool.members()))
        log.warning("nobody in the pool has published %r in %g s. The subscription waits on", self._name, _WARN_AFTER)
