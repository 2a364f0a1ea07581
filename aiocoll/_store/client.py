"""The store's client."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

from .._base.opening import Opening
from .._base.threads import LoopStoppedError, run_on
from .._base.values import MAX_RANKS, Duration, finite, integer, name_ranks, printable, seconds
from .._net.addresses import clean_host, host_of, show
from .._net.handshake import DIAL_TIMEOUT, OUT_OF_DESCRIPTORS, dial, find_token
from ..errors import InitTimeoutError, StoreError
from .channel import Channel
from .protocol import MAX_KEY, OK, TIMED_OUT, ProtocolError, decode, encode

TIMEOUT = 300.0
_GRACE = 2.0  # the server times a waiting request, and has this much longer to say what it lacked


class _Expired(Exception):
    """The server timed a request out. Its argument is the keys or ranks that were missing."""


def pauses() -> Iterator[float]:
    """How long to sleep between attempts to connect: briefly at first, since ranks mostly start together."""
    pause = 0.002
    while True:
        yield pause
        pause = min(pause * 1.3, 0.5)


class Connection:
    """Pairs requests with replies on one socket. Used on one loop."""

    def __init__(self, sock: socket.socket, address: tuple[str, int]) -> None:
        self.address = address
        self.hello: dict[str, Any] = {}
        self.local_host = host_of(sock.getsockname())
        self.remote_host = host_of(sock.getpeername())
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[tuple[int, Any, bytes] | None]] = {}
        self._ending = "was lost: the process that hosts it closed it or died"
        self.channel = Channel(sock, self._on_frame, self._on_close, throttled=False)

    @classmethod
    async def open(cls, host: str, port: int, token: str | None) -> Self:
        """Make one attempt; `OSError` means that another may succeed. Cancelling closes the socket."""
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(await dial((host, port), token, "store"))
                connection = cls(sock, (host, port))
                on_failure.callback(connection.close)
                connection.hello = await connection.request(["hello"], b"", DIAL_TIMEOUT)
                on_failure.pop_all()
                return connection
        except StoreError as error:
            raise ConnectionResetError(str(error)) from None
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                raise StoreError(f"no file descriptors to reach the store at {show(host, port)}: {error}") from error
            raise

    def close(self) -> None:
        if not self.channel.closed:
            self._ending = "is closed"
            self.channel.close()

    async def request(self, request: list[Any], body: bytes, timeout: float) -> Any:
        """The value that the server replies with. Cancelling withdraws a request that waits."""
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

    def notify(self, request: list[Any]) -> None:
        """Make a request, and ignore what comes of it."""
        self.channel.send([next(self._ids), *request])

    def _ended(self) -> StoreError:
        return StoreError(f"the connection to the store at {show(*self.address)} {self._ending}")

    def _expire(self, future: asyncio.Future[Any]) -> None:
        self.channel.read()  # the reply may have come while the loop was blocked
        if not future.done():
            future.set_result(None)

    def _on_frame(self, head: list[Any], body: bytes) -> None:
        if len(head) != 3:
            raise ProtocolError("a reply is malformed")
        future = self._replies.pop(head[0], None)
        if future is not None and not future.done():
            future.set_result((head[1], head[2], body))

    def _on_close(self) -> None:
        for future in self._replies.values():
            if not future.done():
                future.set_result(None)


def _key(key: str, what: str = "a key") -> str:
    if not isinstance(key, str):
        raise TypeError(f"{what} must be a string, not {type(key).__name__}")
    if len(key.encode()) > MAX_KEY:
        raise ValueError(f"{what} takes at most {MAX_KEY} bytes, got {len(key.encode())}")
    return key


class Store:
    """A client of a key-value store. Keys are strings and values are plain msgpack values.

    Its methods work from any loop. Each raises `TimeoutError` after `timeout`, and `StoreError` if the store is
    gone or refuses.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop, self._thread, self._pid = asyncio.get_running_loop(), threading.current_thread(), os.getpid()
        self._card: dict[str, Any] | None = None

    async def set(self, key: str, value: Any, *, timeout: Duration = TIMEOUT) -> None:
        """Store `value`. If this is cancelled, it may have been stored."""
        await self._ask(["set", _key(key)], encode(value), timeout)

    async def get(self, key: str, *, timeout: Duration = TIMEOUT) -> Any:
        """The value of `key`, once it has one. Cancelling is harmless."""
        return await self._await_keys(["get", _key(key)], timeout)

    async def wait(self, keys: Iterable[str], *, timeout: Duration = TIMEOUT) -> None:
        """Wait until each of `keys` has been set. Cancelling is harmless."""
        await self._await_keys(["wait", [_key(key) for key in ([keys] if isinstance(keys, str) else keys)]], timeout)

    async def add(self, key: str, amount: int, *, timeout: Duration = TIMEOUT) -> int:
        """Add to an integer, 0 if absent, and return the sum. If this is cancelled, it may have been added."""
        amount = integer(amount, "amount", -(2**63), 2**63 - 1)
        return int(await self._ask(["add", _key(key), amount], b"", timeout))

    async def compare_set(self, key: str, expected: Any, value: Any, *, timeout: Duration = TIMEOUT) -> Any:
        """Store `value` if the key holds `expected`, where None stands for absent; return what it now holds.

        Values are compared by their encoding. If this is cancelled, the value may have been stored.
        """
        old = encode(expected)
        return await self._ask(["compare_set", _key(key), len(old)], old + encode(value), timeout)

    async def delete(self, key: str, *, timeout: Duration = TIMEOUT) -> bool:
        """Remove `key`, and return whether it was there. If this is cancelled, it may have been removed."""
        return bool(await self._ask(["delete", _key(key)], b"", timeout))

    async def barrier(self, name: str, rank: int, size: int, *, timeout: Duration = TIMEOUT) -> None:
        """Wait until ranks 0 to `size` - 1 have all entered. Cancelling withdraws this rank.

        The first timeout fails every waiting rank with `InitTimeoutError`. The name is free again at once.
        """
        await self._arrive(name, rank, size, b"", timeout)

    async def close(self) -> None:
        """Disconnect; calls in progress raise `StoreError`. If this is cancelled, call it again."""

        async def disconnect() -> None:
            self._connection.close()

        if not self._closed:
            with contextlib.suppress(LoopStoppedError):
                await run_on(self._loop, self._thread, disconnect())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    @property
    def _closed(self) -> bool:
        return self._connection.channel.closed or os.getpid() != self._pid

    async def _gather(self, name: str, rank: int, size: int, value: Any, timeout: Duration) -> list[Any]:
        """A barrier that gives every rank's value, in rank order."""
        return list(await self._arrive(name, rank, size, encode(value), timeout))

    async def _missing(self, name: str) -> list[int]:
        """The ranks that a barrier still waits for."""
        return list(await self._ask(["missing", name], b"", TIMEOUT))

    async def _enlist(self, card: dict[str, Any] | None) -> None:
        """Show `card` in the roster until it is replaced or this client leaves."""
        self._card = card
        await self._ask(["enlist"], encode(card), TIMEOUT)

    async def _roster(self, waiting_only: bool = False) -> list[dict[str, Any]]:
        """The cards of the clients now connected, oldest first."""
        return list(await self._ask(["roster", waiting_only], b"", TIMEOUT))

    async def _arrive(self, name: str, rank: int, size: int, body: bytes, timeout: Duration) -> Any:
        size = integer(size, "size", 1, MAX_RANKS)
        request = ["barrier", _key(name, "a barrier's name"), integer(rank, "rank", 0, size - 1), size]
        try:
            return await self._ask_and_wait(request, body, timeout)
        except _Expired as expired:
            (missing,) = expired.args
            message = f"rank {rank}: barrier {name!r} timed out: {name_ranks(missing)} of {size} never came"
            raise InitTimeoutError(message, missing) from None

    async def _await_keys(self, request: list[Any], timeout: Duration) -> Any:
        try:
            return await self._ask_and_wait(request, b"", timeout)
        except _Expired as expired:
            absent = ", ".join(map(repr, expired.args[0]))
            raise TimeoutError(f"nobody set {absent} in the store within {seconds(timeout, 'timeout'):g} s") from None

    async def _ask_and_wait(self, request: list[Any], body: bytes, timeout: Duration) -> Any:
        limit = seconds(timeout, "timeout")
        return await self._ask([*request, finite(limit)], body, limit + _GRACE)

    async def _ask(self, request: list[Any], body: bytes, timeout: Duration) -> Any:
        limit = seconds(timeout, "timeout")
        if os.getpid() != self._pid:
            raise StoreError("a store's client cannot be used in a forked child: connect again there")
        try:
            return await run_on(self._loop, self._thread, self._connection.request(request, body, limit))
        except LoopStoppedError:
            raise StoreError(f"the connection to the store at {show(*self._connection.address)} is closed") from None


def connect_store(host: str, port: int, token: str | None = None, *, timeout: Duration = TIMEOUT) -> Opening[Store]:
    """Connect to a store, trying for `timeout` until it is up. `token` defaults to AIOCOLL_TOKEN.

    Await the result, or use it with `async with`. Cancelling leaves nothing open.
    """
    host, port, token = clean_host(host), integer(port, "port", 1, 65535), find_token(token)
    limit = seconds(timeout, "timeout")

    async def connect() -> Store:
        problem = "no answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(finite(limit)):
                for pause in pauses():
                    try:
                        return Store(await Connection.open(host, port, token))
                    except OSError as error:
                        problem = str(error)
                    await asyncio.sleep(pause)
        raise StoreError(f"could not reach a store at {show(host, port)} in {limit:g} s: {problem}")

    return Opening(connect)
