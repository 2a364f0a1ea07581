"""A subscription's work on its own loop: it takes versions, passes them on, and reports to the publisher."""

import asyncio
import contextlib
from collections.abc import Callable

from .._base import log
from . import chain, links
from .concurrency import Signal, tasks
from .links import LINK_ERRORS, RETRY_AFTER, TICK, Link
from .manifest import Request, encode
from .messages import APPLIED, NO_VERSION, RECEIVED, Beat, Hello, Version, Want
from .mirror import Arrival, Mirror
from .topic import Enter, Pool, membership
from .uplinks import Uplinks

_WARN_AFTER = 30.0  # with no publisher and no weights


class Relay:
    def __init__(self, name: str, request: Request) -> None:
        self._name, self._request, self._signal = name, request, Signal()
        self._mirror, self._applied = Mirror(request, self._signal), NO_VERSION

    async def run(self, enter: Enter) -> None:
        async with membership(enter, chain.subscriber_role(self._request.cohort), self._signal) as (pool, scope):
            self._uplinks = Uplinks(pool, encode(self._request), self._mirror, self._signal)
            scope.start(links.accept(pool, self._serve))
            scope.start(self._report(pool, RECEIVED, lambda: (self._mirror.version, self._mirror.pulse)))
            scope.start(self._report(pool, APPLIED, lambda: (self._applied, 0)))
            scope.start(self._warn_if_alone(pool))
            try:
                await self._uplinks.run()
            finally:
                self._mirror.clear()

    async def next_after(self, version: Version) -> Arrival:
        await self._signal.until(lambda: self._mirror.version > version)
        assert self._mirror.latest is not None
        return self._mirror.latest

    def note_applied(self, version: Version) -> None:
        self._applied = version
        self._signal.notify()

    async def _serve(self, link: Link) -> None:
        async def beat() -> None:
            while True:
                if link.is_idle:
                    link.post(Beat(self._mirror.version, self._uplinks.is_stranded))
                await asyncio.sleep(TICK)

        async def answer(want: Want) -> None:
            await self._signal.until(lambda: self._mirror.later_than(want.after))
            arrival = self._mirror.later_than(want.after)
            assert arrival is not None
            await arrival.send(link, want, range(len(arrival.plan.pieces)))

        await link.receive(Hello)
        async with tasks() as scope:
            scope.start(beat())
            while True:
                scope.start(answer(await link.receive(Want)))

    async def _report(self, pool: Pool, tag: str, news: Callable[[], tuple[Version, int]]) -> None:
        """Tell the publisher whenever it or the news is another. Only the latest counts, so none pile up."""

        def addressing() -> object:
            return pool.me, chain.leaders(pool.members())[-1:]

        async def tell() -> None:
            told = None
            while True:
                await self._signal.until(lambda: news() != told)  # noqa: B023
                try:
                    await pool.send(latest := news(), leader, tag, timeout=None)
                    told = latest
                except LINK_ERRORS:
                    await asyncio.sleep(RETRY_AFTER)

        while True:
            await self._signal.until(lambda: chain.leaders(pool.members()))
            leader, before = chain.leaders(pool.members())[-1], addressing()
            async with tasks() as scope:
                telling = scope.start(tell())
                await self._signal.until(lambda: addressing() != before)  # noqa: B023
                telling.cancel()

    async def _warn_if_alone(self, pool: Pool) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WARN_AFTER):
                return await self._signal.until(lambda: self._mirror.latest or chain.leaders(pool.members()))
        log.warning("nobody in the pool has published %r in %g s. The subscription waits on", self._name, _WARN_AFTER)
