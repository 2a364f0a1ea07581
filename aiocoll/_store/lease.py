"""Keeps a process's registration at the store: renews it, and brings it back to a store that has been away."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable

import msgspec

from .._base import log
from .._base.machine import network_id
from .._base.threads import ignore_outcome, unless
from .._net.addresses import show
from .._net.bookmarks import Bookmark
from .._net.credentials import Credentials
from .._net.sockets import knock, listen, pauses
from ..errors import AuthError, StoreError
from .client import Connection, StoreClient
from .protocol import Host, ProtocolError
from .registrations import Notice, Registration
from .server import Server

SHORTEST_TERM = 1.0  # since a renewal needs the GIL
LINGER = 5.0
_RENEW_EVERY, _RENEWALS_PER_TERM = 1.0, 5
_REDIAL_AFTER = 1.0  # without an answer, and then the address is tried afresh
_LONGEST_SILENCE = 30.0


@dataclasses.dataclass
class Address:
    """How to reach the store again, and as what this process may host it."""

    connect: Callable[[], Awaitable[Connection]]
    credentials: Credentials
    role: Host


class Lease:
    """Owns a connection, and the server if this process hosts it. `client` stays the same. Used on one loop."""

    def __init__(
        self, connection: Connection, server: Server | None, address: Address, on_notice: Callable[[Notice], None]
    ) -> None:
        self.client = StoreClient(connection)
        self.registration: Registration | None = None
        self._lost_at: float | None = None
        self._server, self._address, self._on_notice = server, address, on_notice
        self._keeps_address, self._stranded = asyncio.Event(), asyncio.Event()
        self._has_warned = False
        self._bookmark: Bookmark | None = None
        connection.listen(self._read_notice)
        self._task: asyncio.Task[None] | None = None

    @property
    def in_touch(self) -> bool:
        return self._lost_at is None

    @property
    def has_been_away(self) -> bool:
        """Whether the store has been lost for longer than it takes another process here to host it."""
        return self._lost_at is not None and time.monotonic() - self._lost_at > _REDIAL_AFTER

    @property
    def keeps_address(self) -> bool:
        return self._keeps_address.is_set()

    def register(self, registration: Registration | None) -> None:
        """Register with the store, now and whenever it has forgotten; None withdraws. It does not wait."""
        self.registration = registration
        if registration is None:
            return self.client.connection.notify(["release"])
        self.client.connection.notify(["register"], msgspec.msgpack.encode(registration))
        if self._task is None:
            connection, self._task = self.client.connection, asyncio.create_task(self._run())
            bookmark = self._bookmark = Bookmark(connection.dialled, connection.address[1], self._address.credentials)
            self._task.add_done_callback(lambda _: bookmark.close())  # as when its loop ends without `close`

    def amend(self, registration: Registration) -> None:
        """Add to the registration what the store has itself decided, for the next store to hear."""
        self.registration = self.registration and registration

    def keep_address(self, keep: bool = True) -> None:
        """From now on, go back to a store that was lost. If a process like this one hosted it here, host the next."""
        (self._keeps_address.set if keep else self._keeps_address.clear)()
        self.client.expect_return(keep)
        (self._stranded.set if self.client.closed and not keep else self._stranded.clear)()

    async def until_stranded(self) -> None:
        """Wait until the store is lost, unless this process keeps its address."""
        await self._stranded.wait()

    async def close(self) -> None:
        """Disconnect, and stop a hosted store once others are done with it. Cancelling stops it at once."""
        if self._task is not None:
            self._task.cancel()
        if self._bookmark is not None:
            self._bookmark.close()
        self.client.expect_return(False)
        self.register(None)
        self.client.connection.close()
        server, self._server = self._server, None
        if server is not None:
            await server.close(LINGER)

    def _read_notice(self, body: bytes) -> None:
        try:
            notice = msgspec.msgpack.decode(body, type=Notice)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"a notice is malformed: {error}") from None
        self._on_notice(notice)

    async def _run(self) -> None:
        while True:
            connection = await self._renew()
            if connection is None:
                self._lost_at = self._lost_at or time.monotonic()
                self.client.connection.close()
                connection = await self._return()
            connection.listen(self._read_notice)
            self.client.switch_to(connection)
            self._lost_at = None
            self.register(self.registration)
            log.info("the store at %s answers again", show(*connection.address))

    async def _renew(self) -> Connection | None:
        """Renew the lease until the connection ends, or return a better connection."""
        connection = self.client.connection
        while not connection.channel.closed:
            term = self.registration.term if self.registration else _LONGEST_SILENCE
            if (await asyncio.wait([connection.ended], timeout=min(_RENEW_EVERY, term / _RENEWALS_PER_TERM)))[0]:
                break
            answer = asyncio.create_task(connection.request(["renew"], b"", float("inf")))
            try:
                if not (await asyncio.wait([answer], timeout=_REDIAL_AFTER))[0]:
                    self._lost_at = time.monotonic()
                    with contextlib.suppress(InterruptedError):
                        return await unless(self._redial(term), answer, InterruptedError)
                with contextlib.suppress(StoreError):
                    if not await answer and self.registration:  # it was silent for so long that the store forgot it
                        self.register(self.registration)
                    self._lost_at = None
            finally:
                answer.cancel()
                answer.add_done_callback(ignore_outcome)
        return None

    async def _redial(self, term: float) -> Connection | None:
        """Dial the address afresh: a host that vanishes ends no connection, and TCP is slow to notice its successor."""
        loop = asyncio.get_running_loop()
        deadline, known = loop.time() + min(term, _LONGEST_SILENCE), self.client.connection.hello.id
        while True:
            if connection := await self._attempt():
                is_same = connection.hello.id == known
                if (is_same and loop.time() >= deadline) or (not is_same and self.keeps_address):
                    return connection
                connection.close()
                if not is_same:
                    return None
            await asyncio.sleep(deadline - loop.time() if connection else _REDIAL_AFTER / 4)

    async def _return(self) -> Connection:
        waits = pauses()
        while True:
            if not self.keeps_address:
                self._stranded.set()
                await self._keeps_address.wait()
            self._host_if_vacant()
            if connection := await self._attempt():
                return connection
            await asyncio.sleep(next(waits))

    async def _attempt(self) -> Connection | None:
        old = self.client.connection
        try:
            # The kernel would go on trying a silent address, ever more rarely.
            if await knock((old.dialled, old.address[1]), _REDIAL_AFTER):
                return await self._address.connect()
        except (OSError, StoreError):
            pass
        except AuthError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("this job cannot return to its store: %s", error)
        return None

    def _host_if_vacant(self) -> None:
        """Host the store if it was on this machine. Of the processes that try, the kernel lets one have the port."""
        hello, port = self.client.connection.hello, self.client.connection.address[1]
        if self._server is None and hello.host is self._address.role and hello.network == network_id():
            with contextlib.suppress(OSError):
                self._server = Server(listen(hello.bound, port), self._address.credentials, hello.host, restarted=True)
