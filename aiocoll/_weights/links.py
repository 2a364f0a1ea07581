"""The connection from a source to a follower. It is a group of two, in which a message takes one trip."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from .._api.group import Group
from .._base import log
from .._base.threads import ignore_outcome
from .._model.member import Member
from ..errors import Error
from .concurrency import tasks
from .copying import Bytes
from .messages import Message, from_state, to_state
from .topic import Pool

LINK_ERRORS = Error, OSError
TICK, RETRY_AFTER = 0.25, 0.5

_KNOCK, _RAW_TAG = "follow", 1
_CONNECT_TIMEOUT = 30.0
# Messages in flight share the link, and a relay has none of them until it has nearly all. So their bytes are kept to
# what the link has lately carried in a short time.
MOST_IN_FLIGHT, _LEAST_IN_FLIGHT, _LEAST_BYTES_IN_FLIGHT, _WINDOW_SECONDS = 64, 2, 2 << 20, 0.2
_STALLED_TICKS = 40  # after which a follower that takes nothing loses its link, and the version that it kept in memory
# Compressing pays below this many bytes a second. It takes more bytes than sockets buffer to tell.
_FAST, _MEASURED_BYTES = 500e6, 32 << 20


class Link:
    def __init__(self, group: Group) -> None:
        self._group, self._other = group, 1 - group.rank
        self._sends: collections.deque[tuple[asyncio.Future[None], int]] = collections.deque()
        self._receives: collections.deque[asyncio.Future[Any]] = collections.deque()
        self._carried: collections.deque[tuple[float, int]] = collections.deque(maxlen=MOST_IN_FLIGHT)  # when, and what
        self._was_fast, self._measured, self._waited = False, 0, 0.0

    @property
    def bytes_sent(self) -> int:
        return self._count("bytes_sent")

    @property
    def bytes_received(self) -> int:
        return self._count("bytes_received")

    @property
    def is_local(self) -> bool:
        return bool(self._group.stats()["bytes_sent_shm"])

    @property
    def is_fast(self) -> bool:
        """Whether it has been taking bytes faster than they were made ready, so that compressing only delays them."""
        return self._was_fast or self.is_local

    @property
    def is_idle(self) -> bool:
        return all(work.done() for work, _ in self._sends)

    def post(self, message: Message, size: int = 0) -> None:
        """Start to send a message. If that fails, so does `receive`."""
        self._track(self._group.send_state(to_state(message), self._other, timeout=None), size)

    async def send(self, message: Message, size: int, raw: Bytes | None) -> None:
        """Post a large message, or one and the bytes for `receive_raw`, once few enough are in flight."""
        started = time.monotonic()
        while not self._has_room(size):
            await self._finish_oldest()
        self.post(message, size * (raw is None))
        if raw is not None:
            self._track(self._group.send(raw, self._other, _RAW_TAG, timeout=None), size)
        self._measured, self._waited = self._measured + size, self._waited + time.monotonic() - started
        if self._measured >= _MEASURED_BYTES:
            self._was_fast, self._measured, self._waited = self._waited * _FAST < self._measured, 0, 0.0

    async def flush(self) -> None:
        self._measured, self._waited = 0, 0.0
        while self._sends:
            await self._finish_oldest()

    async def receive(self, kind: Any, ahead: int = 1) -> Any:
        """Return the next message. A large one starts to move only once a receive waits, so post some ahead."""
        while len(self._receives) < ahead:
            self._receives.append(work := self._group.recv_state(self._other, timeout=None))
            work.add_done_callback(ignore_outcome)
        message = from_state(await self._receives.popleft())
        if not isinstance(message, kind):
            raise ConnectionError(f"the other end sent a {type(message).__name__} out of turn")
        return message

    def receive_raw(self, memory: Bytes) -> asyncio.Future[Bytes]:
        work = self._group.recv(memory, self._other, _RAW_TAG, timeout=None)
        work.add_done_callback(ignore_outcome)
        return work

    async def close(self) -> None:
        self._group.abort("it has no more use for this link")
        await self._group.close(timeout=0)

    async def _finish_oldest(self) -> None:
        work, still, sent = self._sends[0][0], 0, self.bytes_sent
        while not work.done() and not (await asyncio.wait([work], timeout=TICK))[0]:
            still, sent = (still + 1) * (sent == self.bytes_sent), self.bytes_sent
            if still >= _STALLED_TICKS:
                raise TimeoutError("the follower has stopped taking messages")
        work.result()
        self._forget_done()

    def _track(self, work: asyncio.Future[None], size: int) -> None:
        self._forget_done()
        work.add_done_callback(ignore_outcome)
        self._sends.append((work, size))

    def _forget_done(self) -> None:
        while self._sends and self._sends[0][0].done():
            self._carried.append((time.monotonic(), self._sends.popleft()[1]))

    def _has_room(self, size: int) -> bool:
        since = time.monotonic() - _WINDOW_SECONDS
        window = max(_LEAST_BYTES_IN_FLIGHT, sum(each for when, each in self._carried if when > since))
        fits = len(self._sends) < MOST_IN_FLIGHT and sum(each for _, each in self._sends) + size <= window
        return fits or len(self._sends) < _LEAST_IN_FLIGHT

    def _count(self, name: str) -> int:
        stats = self._group.stats()
        return int(stats[f"{name}_tcp"] + stats[f"{name}_shm"])


@contextlib.asynccontextmanager
async def _linked(pool: Pool, source: Member, follower: Member) -> AsyncIterator[Link]:
    try:
        link = Link(await pool.group([source, follower], timeout=_CONNECT_TIMEOUT))
    except ValueError as error:  # this member was left out, and has come back with a new id
        raise ConnectionError(error) from None
    try:
        yield link
    finally:
        await link.close()


@contextlib.asynccontextmanager
async def connect(pool: Pool, source: Member) -> AsyncIterator[Link]:
    await pool.send(None, source, _KNOCK, timeout=None)
    async with _linked(pool, source, pool.me) as link:
        yield link


async def accept(pool: Pool, serve: Callable[[Link], Coroutine[Any, Any, None]]) -> None:
    """Serve each follower that connects, for ever. One that is lost comes again, or goes elsewhere."""

    async def attend(follower: Member) -> None:
        try:
            async with _linked(pool, pool.me, follower) as link:
                await serve(link)
        except LINK_ERRORS as error:
            log.debug("the link to the subscriber with pid %d on %s has ended: %s", follower.pid, follower.host, error)

    async with tasks() as scope:
        while True:
            follower, _ = await pool.recv(None, _KNOCK, timeout=None)
            scope.start(attend(follower))
