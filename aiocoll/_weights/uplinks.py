"""Keeps a subscriber connected to the best source that serves, and goes round one that dies or freezes."""

import asyncio
import contextlib
import functools
import secrets

from .._base import log
from .._model.member import Member
from . import chain, links
from .chain import Seat
from .concurrency import Signal, Tasks, tasks
from .links import LINK_ERRORS, MOST_IN_FLIGHT, RETRY_AFTER, TICK, Link
from .messages import Beat, Delivery, End, Header, Hello
from .mirror import Inlet, Mirror
from .topic import Pool

# Time is counted in ticks, so that a process which was itself frozen does not blame its source.
_SILENT_TICKS = 5  # after which a relay is taken for frozen
_OVERDUE_TICKS = 12  # after which the next source is tried beside one that has yet to serve
_STRANDED_TICKS = 40


class _Uplink:
    """The links to one source: a relay, or all of a publisher's ranks. They are made again whenever they fail."""

    def __init__(self, pool: Pool, source: Member, request: bytes, mirror: Mirror, signal: Signal) -> None:
        self._pool, self._source, self._request, self._mirror, self._signal = pool, source, request, mirror, signal
        self._seat = Seat.of(source)
        self.is_ready, self.is_successor, self.ticks = False, False, 0
        self._chosen, self._had = asyncio.Event(), mirror.version

    @property
    def is_overdue(self) -> bool:
        return self.ticks >= _OVERDUE_TICKS

    def choose(self) -> None:
        self._chosen.set()

    async def run(self) -> None:
        while True:
            try:
                await self._use_links()
            except LINK_ERRORS as error:
                log.debug("the link from pid %d on %s has ended: %s", self._source.pid, self._source.host, error)
            self.is_ready, self.ticks = False, _OVERDUE_TICKS
            self._chosen.clear()
            self._signal.notify()
            await asyncio.sleep(RETRY_AFTER)

    async def _use_links(self) -> None:
        hello = Hello(secrets.token_hex(8), self._request)
        async with contextlib.AsyncExitStack() as stack, tasks() as scope:

            async def connect(role: str | None) -> tuple[Link, Beat]:
                rank = self._source if role is None else (await self._pool.wait_for(role))[-1]
                link = await stack.enter_async_context(links.connect(self._pool, rank))
                link.post(hello)
                return link, await link.receive(Beat)

            roles = [None, *(self._seat.roles_of_crew()[1:] if self._seat else ())]
            greetings = [await each for each in [scope.start(connect(role)) for role in roles]]
            inlets, self._had = [Inlet(link, asyncio.Queue()) for link, _ in greetings], self._mirror.version
            self._hear(greetings[0][1])
            for inlet in inlets:
                scope.start(self._read(inlet))
            if self._seat is None:
                scope.start(self._watch(inlets[0].link))
            await self._chosen.wait()
            await self._mirror.pull(inlets)

    async def _read(self, inlet: Inlet) -> None:
        while True:
            message = await inlet.link.receive(Beat | Header | Delivery | End, MOST_IN_FLIGHT)
            self._hear(message) if isinstance(message, Beat) else inlet.messages.put_nowait(message)
            del message  # which may be a piece, and the next may be long in coming

    def _hear(self, beat: Beat) -> None:
        is_ahead = beat.version > self._mirror.version
        if not is_ahead and (beat.is_stranded or (self.is_successor and self.is_ready)):
            raise ConnectionError("it has nothing to give")
        # A beat is old by the time it comes, so it is compared with what was here at the last.
        if not self.is_ready and (is_ahead if self.is_successor else self._seat or beat.version >= self._had):
            self.is_ready = True
            self._signal.notify()
        self._had = self._mirror.version

    async def _watch(self, link: Link) -> None:
        silent, received = 0, 0
        while silent < _SILENT_TICKS:
            await asyncio.sleep(TICK)
            silent, received = (silent + 1) * (received == link.bytes_received), link.bytes_received
        raise TimeoutError("it has fallen silent")


class Uplinks:
    def __init__(self, pool: Pool, request: bytes, mirror: Mirror, signal: Signal) -> None:
        self._pool, self._signal = pool, signal
        self._make = functools.partial(_Uplink, pool, request=request, mirror=mirror, signal=signal)
        self._uplinks: dict[Member, tuple[_Uplink, asyncio.Task[None]]] = {}
        self._current: Member | None = None
        self._unfed_ticks = 0

    @property
    def is_stranded(self) -> bool:
        return self._unfed_ticks >= _STRANDED_TICKS

    async def run(self) -> None:
        async with tasks() as scope:
            scope.start(self._keep_time())
            await self._signal.repeat(lambda: self._review(scope))

    def _review(self, scope: Tasks) -> None:
        uplinks, me, members = self._uplinks, self._pool.me, self._pool.members()
        self._current, kept = chain.choose(
            chain.sources(me, members),
            self._current,
            lambda source: source in uplinks and uplinks[source][0].is_ready,
            lambda source: source in uplinks and uplinks[source][0].is_overdue,
        )
        for source in uplinks.keys() - kept:
            uplinks.pop(source)[1].cancel()
        for source in kept - uplinks.keys():
            uplink = self._make(source)
            uplinks[source] = uplink, scope.start(uplink.run())
        successors = set(chain.successors(me, members))
        for source, (uplink, _) in uplinks.items():
            uplink.is_successor = source in successors
        if self._current:
            uplinks[self._current][0].choose()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            waiting = [uplink for uplink, _ in self._uplinks.values() if not uplink.is_ready]
            for uplink in waiting:
                uplink.ticks += 1
            is_unfed = self._current is None and bool(chain.leaders(self._pool.members()))
            self._unfed_ticks = (self._unfed_ticks + 1) * is_unfed
            if waiting:
                self._signal.notify()
