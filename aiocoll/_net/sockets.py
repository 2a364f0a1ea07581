"""Non-blocking sockets: listening, connecting, and exact reads and writes on the running loop."""

import asyncio
import contextlib
import errno
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from .._base.fork import close_in_child
from .._engine import OPENING_SIZE
from .addresses import family_of, resolve, socket_name
from .stream import Stream

T = TypeVar("T")

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
# Errors that say what this machine lacks, and nothing of the peer.
_SHORTAGES = (*OUT_OF_DESCRIPTORS, errno.ENOMEM, errno.ENOBUFS)
_BACKLOG = 8192
_UP_TO_MIN_RTT, _NEVER_TIMED = struct.Struct("148xI"), 2**32 - 1  # of struct tcp_info, in linux/tcp.h


class TurnedAwayError(OSError):
    """The listener has run out of descriptors, not the process that dialled."""


def is_shortage(error: BaseException) -> bool:
    """Whether this process is what lacks something."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES and not isinstance(error, TurnedAwayError)


@contextlib.contextmanager
def closed_on_error(sock: socket.socket) -> Iterator[None]:
    """Close a socket if the block raises or is cancelled."""
    try:
        yield
    except BaseException:
        sock.close()
        raise


def listen(host: str | None, port: int) -> socket.socket:
    """A listening socket on an IP address, or for None on all interfaces of both families."""
    if host is None:
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return _listen(family_of(host), socket_name(host, port))


def reserve(ports: Sequence[int]) -> socket.socket:
    """Keeps the kernel from lending out a port, the last of these that is free, though a server can still take it."""
    for port in reversed(ports):
        sock = _new_socket(socket.AF_INET)
        try:
            sock.bind(("", port))
            return sock
        except OSError as error:
            sock.close()
            if error.errno != errno.EADDRINUSE or port == ports[0]:
                raise
    raise ValueError("there are no ports to choose from")


def listen_local(name: str) -> socket.socket:
    """A listening unix socket with an abstract name, which leaves no file behind."""
    return _listen(socket.AF_UNIX, "\0" + name)


def _listen(family: socket.AddressFamily, name: Any) -> socket.socket:
    sock = _new_socket(family)
    with closed_on_error(sock):
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(name)
        sock.listen(_BACKLOG)
    return sock


def _new_socket(family: socket.AddressFamily) -> Stream:
    sock = Stream(family)
    prepare(sock)
    # On diallers too, so that the port the kernel lends one never keeps a store from binding.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return sock


def prepare(sock: socket.socket) -> None:
    """Set up a socket just created or accepted."""
    close_in_child(sock.fileno())
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def peer_process(sock: socket.socket) -> tuple[int, int]:
    """The pid and the uid at the other end of a unix socket."""
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[:2]


def latency(sock: socket.socket) -> float:
    """Half the shortest round trip that the kernel has timed on a TCP connection, which no busy process lengthens."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _UP_TO_MIN_RTT.size)
    (microseconds,) = _UP_TO_MIN_RTT.unpack(info.ljust(_UP_TO_MIN_RTT.size, b"\0"))
    return 0.0 if microseconds == _NEVER_TIMED else float(microseconds) / 2e6


def pauses() -> Iterator[float]:
    """How long to sleep between attempts to connect: briefly at first, since ranks mostly start together."""
    pause = 0.002
    while True:
        yield pause
        pause = min(pause * 1.3, 0.5)


class Retries:
    """Repeats an attempt to connect, and keeps why the last one failed. The caller sets the deadline."""

    problem = "no answer"

    async def until_success(self, attempt: Callable[[], Awaitable[T]]) -> T:
        waits = pauses()
        while True:
            try:
                return await attempt()
            except OSError as error:
                self.problem = str(error)
            await asyncio.sleep(next(waits))


async def knock(address: tuple[str, int] | str, timeout: float) -> bool:
    """Try to connect, and hang up.

    False if the network did not let it through. Raises `ConnectionRefusedError` if nothing listens there.

    The kernel answers, however busy the process is.
    """
    try:
        async with asyncio.timeout(timeout):
            (await connect(address)).close()
    except ConnectionRefusedError:
        raise
    except OSError as error:
        return is_shortage(error)
    return True


async def connect(address: tuple[str, int] | str) -> Stream:
    if isinstance(address, str):
        return await _connect(socket.AF_UNIX, "\0" + address)
    errors = []
    for host in await resolve(address[0]):
        try:
            return await _connect(family_of(host), socket_name(host, address[1]))
        except OSError as error:
            errors.append(error)
    raise errors[0]


async def _connect(family: socket.AddressFamily, name: Any) -> Stream:
    sock = _new_socket(family)
    with closed_on_error(sock):
        status = sock.connect_ex(name)
        if status == errno.EINPROGRESS:
            await ready(sock, write=True)
            status = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if status:
            raise OSError(status, os.strerror(status))
        if family != socket.AF_UNIX and sock.getsockname() == sock.getpeername():
            # The kernel lent us the very port we dialled. A reset frees it with no TIME_WAIT.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError(errno.ECONNREFUSED, "nothing listens there: the socket connected to itself")
    return sock


async def recv_exactly(sock: socket.socket, count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        try:
            chunk = sock.recv(min(count - len(data), 1 << 18))
        except BlockingIOError:
            await ready(sock, write=False)
            continue
        if not chunk:
            raise ConnectionResetError(errno.ECONNRESET, "the peer closed the connection")
        data += chunk
    return data


async def send_all(sock: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[sock.send(rest, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            await ready(sock, write=True)


async def ready(sock: socket.socket, *, write: bool) -> None:
    # Unlike loop.sock_recv and its kin, this has let go of the descriptor by the time it ends, on every loop.
    loop = asyncio.get_running_loop()
    watch, unwatch = (loop.add_writer, loop.remove_writer) if write else (loop.add_reader, loop.remove_reader)
    ready = asyncio.Event()
    watch(sock, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(sock)


async def probe_engine(address: tuple[str, int], timeout: float) -> None:
    """Raise `OSError` unless a rank's engine answers there, as it does even while its process holds the GIL."""
    async with asyncio.timeout(timeout):
        with await connect(address) as sock:
            await send_all(sock, bytes(OPENING_SIZE))
            await recv_exactly(sock, 1)
