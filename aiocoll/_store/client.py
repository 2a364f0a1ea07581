"""The library's own client of the store."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, Self

from .._base.threads import LoopStoppedError, run_on
from .._base.values import MAX_RANKS, Duration, finite, integer, name_ranks, printable, seconds
from .._net.addresses import host_of, is_loopback, show
from .._net.credentials import Credentials
from .._net.handshake import DIAL_TIMEOUT, dial
from .._net.messages import typed
from .._net.sockets import OUT_OF_DESCRIPTORS, Retries
from ..errors import InitTimeoutError, StoreError
from .channel import Channel
from .protocol import MAX_KEY, NOTICE, OK, TIMED_OUT, Hello, ProtocolError, decode, encode

TIMEOUT = 300.0
_GRACE = 2.0  # the server times a waiting request, and has this much longer to say what it lacked


class _Expired(Exception):
    """The server timed a request out. Its argument is the keys or ranks that were missing."""


class Connection:
    """Pairs requests with replies on one socket. Used on one loop."""

    hello: Hello

    def __init__(self, sock: socket.socket, address: tuple[str, int], dialled: str) -> None:
        self.address, self.dialled = address, dialled
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_notice: Callable[[bytes], None] = lambda _: None
        self.local_host = host_of(sock.getsockname())
        self.remote_host = host_of(sock.getpeername())
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[tuple[int, Any, bytes] | None]] = {}
        self._ending = "was lost: the process that hosts it closed it or died, or the network reset it"
        self.channel = Channel(sock, self._on_frame, self._on_close, throttled=False)

    @classmethod
    async def open(cls, host: str, port: int, credentials: Credentials, via: str | None = None) -> Self:
        """Make one attempt; `OSError` means that another may succeed. Cancelling closes the socket.

        `via` is dialled in place of `host`, which stays the name that others know it by.
        """
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(await dial((via or host, port), credentials, "store"))
                connection = cls(sock, (host, port), via or host)
                on_failure.callback(connection.close)
                connection.hello = typed(await connection.request(["hello"], b"", DIAL_TIMEOUT), Hello)
                on_failure.pop_all()
                return connection
        except StoreError as error:
            raise ConnectionResetError(str(error)) from None
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                raise StoreError(f"no file descriptors to reach the store at {show(host, port)}: {error}") from error
            raise

    def seen_from_here(self, host: str) -> str:
        """Return where to reach another client's `host`. One on the store's machine may give loopback, or nothing."""
        is_stores = not host or (is_loopback(host) and not is_loopback(self.remote_host))
        return self.remote_host if is_stores else host

    def close(self) -> None:
        if not self.channel.closed:
            self._ending = "is closed"
            self.channel.close()

    async def request(self, request: list[Any], body: bytes, timeout: float) -> Any:
        """Send a request, and return the value of its reply. Cancelling withdraws a request that waits."""
        if self.channel.closed:
            raise self._ended()
        loop, id = asyncio.get_running_loop(), next(self._ids)
        self.channel.send([id, *request], body)
        future = self._replies[id] = loop.create_future()
        timer = loop.call_later(timeout, self._expire, future) if timeout < math.inf else None
        try:
            reply = await future
        finally:
            if timer is not None:
                timer.cancel()
            if self._replies.pop(id, None) is not None:
                self.channel.send([id, "cancel"])
        if reply is None:
            if self.channel.closed:
                raise self._ended()
            raise TimeoutError(f"the store at {show(*self.address)} did not answer {request[0]} in {timeout:g} s")
        status, detail, value = reply
        if status == TIMED_OUT:
            raise _Expired(detail)
        if status != OK:
            raise StoreError(printable(str(detail)))
        try:
            return decode(value)
        except ProtocolError as error:
            raise StoreError(str(error)) from None

    def notify(self, request: list[Any], body: bytes = b"") -> None:
        """Make a request that gets no reply."""
        self.channel.send([NOTICE, *request], body)

    def listen(self, on_notice: Callable[[bytes], None]) -> None:
        """Set the callback for what the server says unasked."""
        self._on_notice = on_notice

    def _ended(self) -> StoreError:
        return StoreError(f"the connection to the store at {show(*self.address)} {self._ending}")

    def _expire(self, future: asyncio.Future[Any]) -> None:
        self.channel.read()  # the reply may have come while the loop was blocked
        if not future.done():
            future.set_result(None)

    def _on_frame(self, head: list[Any], body: bytes) -> None:
        if len(head) != 3:
            raise ProtocolError("a reply is malformed")
        if head[0] == NOTICE and body:
            self._on_notice(body)
        future = self._replies.pop(head[0], None)
        if future is not None and not future.done():
            future.set_result((head[1], head[2], body))

    def _on_close(self) -> None:
        self.ended.set_result(None)
        for future in self._replies.values():
            if not future.done():
                future.set_result(None)


def checked_key(key: str, what: str = "a key") -> str:
    if not isinstance(key, str):
        raise TypeError(f"{what} must be a string, not {type(key).__name__}")
    if len(key.encode()) > MAX_KEY:
        raise ValueError(f"{what} takes at most {MAX_KEY} bytes, got {len(key.encode())}")
    return key


class StoreClient:
    """Makes requests from any loop, over a connection that can be replaced. Users get it wrapped in a `Store`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._loop, self._thread, self._pid = asyncio.get_running_loop(), threading.current_thread(), os.getpid()
        self._expects_return, self._switched = False, asyncio.Event()

    @property
    def closed(self) -> bool:
        return self.connection.channel.closed or os.getpid() != self._pid

    def switch_to(self, connection: Connection) -> None:
        self.connection.close()
        self.connection = connection
        self._switched.set()
        self._switched.clear()

    def expect_return(self, expect: bool) -> None:
        """Set whether a request that finds the connection lost waits a little for the next."""
        self._expects_return = expect

    async def close(self) -> None:
        async def disconnect() -> None:
            self._expects_return = False
            self.connection.close()

        if not self.closed:
            with contextlib.suppress(LoopStoppedError):
                await run_on(self._loop, self._thread, disconnect())

    async def gather(self, name: str, rank: int, size: int, value: Any, timeout: Duration) -> list[Any]:
        """Wait in a barrier, and return every rank's value, in rank order."""
        return list(await self.arrive(name, rank, size, encode(value), timeout))

    async def members(self) -> list[Any]:
        """Return the cards of the members of this client's job."""
        return list(await self.ask(["members"], b"", TIMEOUT))

    async def queue(self) -> list[Any]:
        """Return the cards of those that wait to be admitted to it, oldest first."""
        return list(await self.ask(["queue"], b"", TIMEOUT))

    async def arrive(self, name: str, rank: int, size: int, body: bytes, timeout: Duration) -> Any:
        size = integer(size, "size", 1, MAX_RANKS)
        request = ["barrier", checked_key(name, "a barrier's name"), integer(rank, "rank", 0, size - 1), size]
        try:
            return await self._ask_and_wait(request, body, timeout)
        except _Expired as expired:
            (missing,) = expired.args
            message = f"rank {rank}: barrier {name!r} timed out: {name_ranks(missing)} of {size} never came"
            raise InitTimeoutError(message, missing) from None

    async def await_keys(self, request: list[Any], timeout: Duration) -> Any:
        try:
            return await self._ask_and_wait(request, b"", timeout)
        except _Expired as expired:
            absent = ", ".join(map(repr, expired.args[0]))
            raise TimeoutError(f"nobody set {absent} in the store within {seconds(timeout, 'timeout'):g} s") from None

    async def _ask_and_wait(self, request: list[Any], body: bytes, timeout: Duration) -> Any:
        limit = seconds(timeout, "timeout")
        return await self.ask([*request, finite(limit)], body, limit + _GRACE)

    async def ask(self, request: list[Any], body: bytes, timeout: Duration) -> Any:
        limit = seconds(timeout, "timeout")
        if os.getpid() != self._pid:
            raise StoreError("a store's client cannot be used in a forked child: connect again there")
        try:
            return await run_on(self._loop, self._thread, self._request(request, body, limit))
        except LoopStoppedError:
            raise StoreError(f"the connection to the store at {show(*self.connection.address)} is closed") from None

    async def _request(self, request: list[Any], body: bytes, limit: float) -> Any:
        if self.connection.channel.closed and self._expects_return:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(limit, _GRACE)):
                    await self._switched.wait()
        return await self.connection.request(request, body, limit)


async def connect_client(
    host: str, port: int, credentials: Credentials, job: str | None, limit: float = TIMEOUT
) -> StoreClient:
    """Connect, retrying for `limit` seconds. The client uses the keys of that `job`, or of the only one there."""
    retries = Retries()
    try:
        async with asyncio.timeout(finite(limit)):
            connection = await retries.until_success(lambda: Connection.open(host, port, credentials))
    except TimeoutError:
        raise StoreError(f"could not reach a store at {show(host, port)} in {limit:g} s: {retries.problem}") from None
    connection.notify(["scope", job])
    return StoreClient(connection)
