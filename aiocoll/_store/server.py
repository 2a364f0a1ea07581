"""Serves the store."""

import asyncio
import contextlib
import errno
import secrets
import socket
import time
from collections.abc import Callable, Hashable
from typing import Any, Self

import msgspec

from .._base import log
from .._base.machine import network_id
from .._base.opening import Opening
from .._base.threads import ControlThread, LoopStoppedError
from .._base.values import integer
from .._net.acceptor import Acceptor
from .._net.addresses import LOOPBACK, bind_address, clean_host, host_of, is_loopback, show
from .._net.bookmarks import Bookmark
from .._net.credentials import Credentials, find_credentials
from .._net.messages import typed
from .._net.sockets import listen, probe_engine
from ..errors import StoreError
from .channel import Channel
from .jobs import Jobs
from .protocol import NOTICE, OK, Client, Hello, Host
from .registrations import PoolSeat, Seat
from .registry import LeaseRecord
from .state import StoreState

_FLUSH_TIMEOUT = 2.0
_TICK = 0.2
_NEWS_DELAY = 2e-4  # for each member that is to hear of a change, so that those of a large pool go out together
# For the members of a job to find the store again, from this machine or from others.
_RETURN_TIME, _EXPOSED_RETURN_TIME = 1.0, 3.0


class _Listener(msgspec.Struct):
    """The part of a member's card that says where its engine listens."""

    address: str
    port: int


class Server:
    """A store on the running loop, which owns the listening socket given.

    It is `restarted` unless no job can have had this address before, as with a port that the kernel has chosen.
    """

    def __init__(self, sock: socket.socket, credentials: Credentials, host: Host, *, restarted: bool) -> None:
        self.port: int = sock.getsockname()[1]
        self.id, bound = secrets.token_hex(8), host_of(sock.getsockname())
        exposed = not is_loopback(bound)
        self._hello = Hello(self.id, host, network_id(), None if bound in ("::", "0.0.0.0") else bound, exposed, None)
        self._jobs = Jobs(self.id, _EXPOSED_RETURN_TIME if exposed else _RETURN_TIME, restarted)
        self.state = StoreState(asyncio.get_running_loop().call_later, self._jobs, lambda: self._hello)
        self._channels: dict[Client, Channel] = {}
        self._acceptor = Acceptor(sock, credentials, "store", self._serve)
        self._bookmark = Bookmark(self._hello.bound or LOOPBACK, self.port, credentials)
        self._probes: dict[Hashable, asyncio.Task[None]] = {}
        self._announcement: asyncio.TimerHandle | None = None
        self._clock = asyncio.create_task(self._keep_time())
        self._clock.add_done_callback(lambda _: self._bookmark.close())  # as when its loop ends without `close`

    @property
    def has_clients(self) -> bool:
        return bool(self._channels)

    def mark_finished(self, name: str) -> None:
        self._jobs.registry.mark_finished(name)

    async def _keep_time(self) -> None:
        last = time.monotonic()
        while True:
            await asyncio.sleep(_TICK)
            elapsed, last = min(time.monotonic() - last, 2 * _TICK), time.monotonic()
            try:
                self._jobs.tick(elapsed)
            except Exception:  # or no lease would ever end again
                log.exception("the store could not review its jobs")
            doubtful: list[LeaseRecord[Any]] = [*self._jobs.registry.quiet(), *self._jobs.pools.doubtful()]
            for lease in doubtful:
                if lease.client not in self._probes:
                    self._probes[lease.client] = asyncio.create_task(self._probe(lease))
            self._announce_soon()

    async def _probe(self, lease: LeaseRecord[Seat] | LeaseRecord[PoolSeat]) -> None:
        """Extend a quiet member's lease if its engine answers: one that holds the GIL cannot renew it.

        A pool's member that has hung up, and whose port refuses, is dead.
        """
        try:
            card, client = typed(lease.registration.card, _Listener), lease.client
            assert isinstance(client, Client)
            client.send([NOTICE, OK, None], b"")  # which a restarted machine answers with a reset
            await probe_engine(
                (card.address or LOOPBACK, card.port), min(lease.registration.term, _EXPOSED_RETURN_TIME)
            )
            if client in self._channels:
                self._jobs.registry.extend(client)
                self._jobs.pools.renew(client)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) and not lease.connected:
                self._jobs.pools.lose(lease.client)
                self._announce_soon()
            await asyncio.sleep(1)
        finally:
            del self._probes[lease.client]

    def _announce_soon(self) -> None:
        def announce() -> None:
            self._announcement = None
            self._jobs.pools.announce()

        if self._announcement is None and (audience := self._jobs.pools.audience()):
            self._announcement = asyncio.get_running_loop().call_later(_NEWS_DELAY * audience, announce)

    async def _serve(self, sock: socket.socket) -> None:
        def handle(head: list[Any], body: bytes) -> None:
            self.state.handle(client, head, body)
            self._announce_soon()

        def forget() -> None:
            del self._channels[client]
            self.state.drop(client)

        if not is_loopback(host := host_of(sock.getsockname())):
            self._hello = self._hello._replace(reached_at=host)
        channel = Channel(sock, handle, forget, throttled=True)
        client = Client(channel.send)
        self._channels[client] = channel

    async def close(self, linger: float = 0.0) -> None:
        """Free the port, flush replies and drop the clients. Cancelling drops them at once.

        If the store holds users' keys or requests, clients first get `linger` seconds to finish and leave.
        """
        self._acceptor.close()
        self._bookmark.close()
        try:
            self._dismiss_next_job()
            if self.state.has_users():
                await self._wait_while(lambda: bool(self._channels), linger)
            await self._wait_while(lambda: any(channel.unsent for channel in self._channels.values()), _FLUSH_TIMEOUT)
        finally:
            for task in (self._clock, *self._probes.values()):
                task.cancel()
            for channel in list(self._channels.values()):
                channel.close()

    def _dismiss_next_job(self) -> None:
        """Drop the ranks that came early for the next `init` on this address. They belong to the next store."""
        for client, channel in list(self._channels.items()):
            if self._jobs.registry.is_applicant(client):
                channel.close()

    async def _wait_while(self, busy: Callable[[], bool], limit: float) -> None:
        deadline = asyncio.get_running_loop().time() + limit
        while busy() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.005)
            self._dismiss_next_job()


class StoreServer:
    """A store on a thread of its own, so that it answers while the caller's loop is blocked."""

    def __init__(self, thread: ControlThread, server: Server) -> None:
        self._thread, self._server = thread, server
        self.port = server.port

    async def close(self) -> None:
        """Deliver the replies that are due, and stop. Cancelling stops without delivering them."""
        try:
            with contextlib.suppress(LoopStoppedError):
                await self._thread.call(self._server.close())
        finally:
            await self._thread.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


def serve_store(
    host: str | None, port: int, token: str | None = None, *, encrypt: bool | None = None
) -> Opening[StoreServer]:
    """Host a store on a thread of its own, and give an object with its `port` and a coroutine `close()`.

    `host` None or "" means all interfaces, and `port` 0 any free port. `token` and `encrypt` are as for `init`. Await
    the result, or use it with `async with`. Cancelling leaves nothing running.
    """
    name = "" if host is None else clean_host(host)
    port, credentials = integer(port, "port", 0, 65535), find_credentials(token, encrypt)

    async def start() -> Server:
        try:
            sock = listen(await bind_address(name) if name else None, port)
            return Server(sock, credentials, Host.SEPARATE, restarted=port != 0)
        except OSError as error:
            advice = ". If a job on this machine hosts one there, that serves too" * (error.errno == errno.EADDRINUSE)
            raise StoreError(f"cannot host a store at {show(name or '*', port)}: {error}{advice}") from error

    async def serve() -> StoreServer:
        thread = ControlThread()
        try:
            return StoreServer(thread, await thread.call(start()))
        except BaseException:
            await thread.aclose()
            raise

    return Opening(serve)
