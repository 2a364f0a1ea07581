"""Serves the store."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable
from typing import Any, Self

from .._base.opening import Opening
from .._base.threads import ControlThread, LoopStoppedError
from .._base.values import integer
from .._net.acceptor import Acceptor
from .._net.addresses import bind_address, clean_host, host_of, is_loopback, show
from .._net.credentials import Credentials, find_credentials
from .._net.sockets import listen, pauses
from ..errors import StoreError
from .channel import Channel
from .protocol import MEETING, Hello, encode
from .state import Client, OnMembers, StoreState

_FLUSH_TIMEOUT = 2.0


class Server:
    """A store on the running loop, which owns the listening socket given."""

    def __init__(self, sock: socket.socket, credentials: Credentials, on_members: OnMembers = lambda *_: None) -> None:
        self.port: int = sock.getsockname()[1]
        self.id = secrets.token_hex(8)
        self._hello = Hello(self.id, not is_loopback(host_of(sock.getsockname())), None)
        self.state = StoreState(asyncio.get_running_loop().call_later, lambda: self._hello, on_members)
        self._channels: dict[Client, Channel] = {}
        self._credentials = credentials
        self._acceptors = [Acceptor(sock, credentials, "store", self._serve)]
        self._claim: asyncio.Task[None] | None = None

    def claim(self, host: str | None, port: int) -> None:
        """Listen on `port` too, as soon as it is free: a host that is only frozen holds it until it wakes or dies."""

        async def keep_trying() -> None:
            for pause in pauses():
                with contextlib.suppress(OSError):
                    return self._acceptors.append(Acceptor(listen(host, port), self._credentials, "store", self._serve))
                await asyncio.sleep(pause)

        if port != self.port and self._claim is None:
            self._claim = asyncio.create_task(keep_trying())

    def set(self, key: str, value: Any) -> None:
        self.state.handle(Client(lambda *_: None), [0, "set", key], encode(value))

    async def _serve(self, sock: socket.socket) -> None:
        def handle(head: list[Any], body: bytes) -> None:
            self.state.handle(client, head, body)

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
        if self._claim is not None:
            self._claim.cancel()
        for acceptor in self._acceptors:
            acceptor.close()
        try:
            self._dismiss_next_job()
            if self.state.has_users():
                await self._wait_while(lambda: bool(self._channels), linger)
            await self._wait_while(lambda: any(channel.unsent for channel in self._channels.values()), _FLUSH_TIMEOUT)
        finally:
            for channel in list(self._channels.values()):
                channel.close()

    def _dismiss_next_job(self) -> None:
        """Ranks that came early for the next `init` on this address belong to the next store."""
        if meeting := self.state.barriers.get(MEETING):
            for client in {wait.client for wait in meeting.arrived.values()}:
                self._channels[client].close()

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
    host: str | None, port: int, token: str | None = None, *, encrypt: bool = False
) -> Opening[StoreServer]:
    """Host a store. Await the result, or use it with `async with`; cancelling leaves nothing running.

    `host` None or "" means all interfaces, and `port` 0 any free port. `token` defaults to AIOCOLL_TOKEN. With
    `encrypt`, or AIOCOLL_ENCRYPT, every client must use TLS.
    """
    name = "" if host is None else clean_host(host)
    port, credentials = integer(port, "port", 0, 65535), find_credentials(token, encrypt)

    async def start() -> Server:
        try:
            return Server(listen(await bind_address(name) if name else None, port), credentials)
        except OSError as error:
            raise StoreError(f"cannot host a store at {show(name or '*', port)}: {error}") from error

    async def serve() -> StoreServer:
        thread = ControlThread()
        try:
            return StoreServer(thread, await thread.call(start()))
        except BaseException:
            await thread.aclose()
            raise

    return Opening(serve)
