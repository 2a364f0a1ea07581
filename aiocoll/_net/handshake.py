"""Opens connections on which both ends have proved that they hold the token, without sending it.

Each end opens with a nonce; the dialler then sends its proof; the listener gives its verdict and its proof. So a
stranger learns nothing to guess a token from. Every read is exact: afterwards the socket holds only what the peer
sent next, and can be handed to the engine.
"""

import asyncio
import contextlib
import errno
import hmac
import os
import socket
import struct
from typing import Any

import msgpack

from .._base.fork import close_in_child
from ..errors import AuthError
from .addresses import family_of, resolve, show, socket_name

VERSION = 3
DIAL_TIMEOUT = 30.0
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
# Errors that say what this machine lacks, and nothing of the peer.
_SHORTAGES = (*OUT_OF_DESCRIPTORS, errno.ENOMEM, errno.ENOBUFS)

_MAGIC = b"aiocoll\0"
_GREETING = struct.Struct("!8sH8s?32s")  # magic, version, service, out of descriptors, nonce
_OPENING = struct.Struct("!8sH32s")  # magic, version, nonce
_PROOF_SIZE = 32
_VERDICT = struct.Struct("!?32s")  # accepted, proof
_LENGTH = struct.Struct("!I")
_BACKLOG = 8192


class TurnedAwayError(OSError):
    """The listener has run out of descriptors, not the process that dialled."""


def is_shortage(error: BaseException) -> bool:
    """Whether this process is what lacks something."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES and not isinstance(error, TurnedAwayError)


def find_token(token: str | None) -> str | None:
    """The token given, or else AIOCOLL_TOKEN. An empty one is none."""
    if token is not None and not isinstance(token, str):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    return (os.environ.get("AIOCOLL_TOKEN") if token is None else token) or None


def listen(host: str | None, port: int) -> socket.socket:
    """A listening socket on an IP address, or for None on all interfaces of both families."""
    if host is None:
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return _listen(family_of(host), socket_name(host, port))


def listen_local(name: str) -> socket.socket:
    """A listening unix socket with an abstract name, which leaves no file behind."""
    return _listen(socket.AF_UNIX, "\0" + name)


def _listen(family: socket.AddressFamily, name: Any) -> socket.socket:
    sock = _new_socket(family)
    try:
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind(name)
        sock.listen(_BACKLOG)
    except BaseException:
        sock.close()
        raise
    return sock


def _new_socket(family: socket.AddressFamily) -> socket.socket:
    sock = socket.socket(family)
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


async def dial(address: tuple[str, int] | str, token: str | None, service: str) -> socket.socket:
    """Make one attempt to reach `service` at a host and port, or at an abstract unix name.

    Raises `OSError` if it is refused, dropped or met by something else, and `AuthError` for another token or
    version. Cancelling closes the socket.
    """
    where = f"@{address}" if isinstance(address, str) else show(*address)
    try:
        async with asyncio.timeout(DIAL_TIMEOUT):
            sock = await _connect_any(address)
            try:
                await _prove(sock, token, service, where)
            except BaseException:
                sock.close()
                raise
    except TimeoutError:
        raise TimeoutError(f"{where} does not answer") from None
    return sock


async def knock(address: tuple[str, int], patience: float) -> None:
    """Raises `ConnectionRefusedError` if nothing listens there. The kernel answers, however busy the process is."""
    try:
        async with asyncio.timeout(patience):
            (await _connect_any(address)).close()
    except ConnectionRefusedError:
        raise
    except OSError:
        pass  # which says nothing of the process


async def _connect_any(address: tuple[str, int] | str) -> socket.socket:
    if isinstance(address, str):
        return await _connect(socket.AF_UNIX, "\0" + address)
    errors = []
    for host in await resolve(address[0]):
        try:
            return await _connect(family_of(host), socket_name(host, address[1]))
        except OSError as error:
            errors.append(error)
    raise errors[0]


async def _connect(family: socket.AddressFamily, name: Any) -> socket.socket:
    sock = _new_socket(family)
    try:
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
    except BaseException:
        sock.close()
        raise
    return sock


def _proof(token: str | None, role: str, service: str, nonces: bytes) -> bytes:
    key = (token or "").encode(errors="surrogateescape")
    return hmac.digest(key, f"aiocoll {VERSION} {service} {role} ".encode() + nonces, "sha256")


def _same_user(sock: socket.socket) -> bool:
    """Abstract unix names have no permissions, so each end checks the other's user."""
    if sock.family != socket.AF_UNIX:
        return True
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


async def _prove(sock: socket.socket, token: str | None, service: str, where: str) -> None:
    if not _same_user(sock):
        raise PermissionError(f"{where} belongs to another user")
    ours = os.urandom(32)
    # Speak first. A listener that closes during TCP's handshake may send no reset until data reaches it.
    with contextlib.suppress(BrokenPipeError):  # one that has hung up may have said why
        await _send_all(sock, _OPENING.pack(_MAGIC, VERSION, ours))
    magic, version, offered, full, theirs = _GREETING.unpack(await _recv_exactly(sock, _GREETING.size))
    if magic == _MAGIC and version != VERSION:
        raise AuthError(
            f"the {service} at {where} speaks version {version} of aiocoll's protocol, and this process version "
            f"{VERSION}. Install the same aiocoll everywhere."
        )
    if magic != _MAGIC or offered.rstrip(b"\0") != service.encode():
        raise ConnectionError(f"what answers at {where} is not an aiocoll {service}")
    if full:
        problem = f"the {service} at {where} has run out of file descriptors; raise its `ulimit -n`"
        raise TurnedAwayError(errno.EMFILE, problem)
    await _send_all(sock, _proof(token, "dialler", service, theirs + ours))
    accepted, proof = _VERDICT.unpack(await _recv_exactly(sock, _VERDICT.size))
    if not accepted or not hmac.compare_digest(proof, _proof(token, "listener", service, theirs + ours)):
        held = "holds another token, or none" if token else "wants a token, and this process has none"
        raise AuthError(f"the {service} at {where} {held}. Give every process the same AIOCOLL_TOKEN or token=.")


async def challenge(sock: socket.socket, token: str | None, service: str) -> bool:
    """The listener's side: whether the peer proved the token. Cancelling leaves the socket fit only to close."""
    if not _same_user(sock):
        return False
    ours = os.urandom(32)
    await _send_all(sock, _GREETING.pack(_MAGIC, VERSION, service.encode(), False, ours))
    magic, version, theirs = _OPENING.unpack(await _recv_exactly(sock, _OPENING.size))
    if (magic, version) != (_MAGIC, VERSION):
        return False
    proof = await _recv_exactly(sock, _PROOF_SIZE)
    accepted = hmac.compare_digest(proof, _proof(token, "dialler", service, ours + theirs))
    await _send_all(sock, _VERDICT.pack(accepted, _proof(token, "listener", service, ours + theirs) * accepted))
    return accepted


def out_of_descriptors(service: str) -> bytes:
    """The greeting of a listener that cannot keep the connection."""
    return _GREETING.pack(_MAGIC, VERSION, service.encode(), True, b"")


async def send_message(sock: socket.socket, value: Any) -> None:
    """Send one msgpack value. Cancelling leaves the socket fit only to close."""
    data = msgpack.packb(value)
    await _send_all(sock, _LENGTH.pack(len(data)) + data)


async def recv_message(sock: socket.socket, limit: int) -> Any:
    """Receive one msgpack value of at most `limit` bytes, and nothing after it.

    Anything else is a `ConnectionError`. Cancelling leaves the socket fit only to close.
    """
    (length,) = _LENGTH.unpack(await _recv_exactly(sock, _LENGTH.size))
    if length > limit:
        raise ConnectionError(f"the peer sent a message of {length} bytes, and the limit is {limit}")
    data = await _recv_exactly(sock, length)
    try:
        return msgpack.unpackb(data, strict_map_key=False)
    except (ValueError, TypeError) as error:
        raise ConnectionError("the peer sent a message that is not msgpack") from error


async def _recv_exactly(sock: socket.socket, count: int) -> bytearray:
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


async def _send_all(sock: socket.socket, data: bytes) -> None:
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
