"""Opens connections on which both ends have proved that they hold the token, without sending it.

Each end opens with a nonce, and says whether it wants TLS, which starts if either does. The dialler then sends its
proof, and the listener gives its verdict and its proof. So a stranger learns nothing to guess a token from. Every read
is exact: afterwards the socket holds only what the peer sent next, and can be handed to the engine.
"""

import asyncio
import contextlib
import errno
import hashlib
import hmac
import os
import socket
import struct

from .. import _engine
from ..errors import AuthError
from .addresses import host_of, show
from .credentials import HOW_TO_GET_TLS, Credentials
from .sockets import TurnedAwayError, closed_on_error, connect, peer_process, ready, recv_exactly, send_all
from .stream import Stream

VERSION = 11
DIAL_TIMEOUT = 30.0
MAGIC = b"aiocoll\0"

# Their sizes are those of every earlier version, which can therefore be told that it differs.
_GREETING = struct.Struct("!8sH8sB32s")  # magic, version, service, flags, nonce
_OPENING = struct.Struct("!8sHB31s")  # magic, version, flags, nonce
_OUT_OF_DESCRIPTORS, _OFFERS_TLS, _WANTS_TLS, _WANTS_TLS_IF_RELAYED = 1, 2, 4, 8
_PATH_SIZE = 12  # bytes at the start of a nonce
_PROOF_SIZE = 32
_VERDICT = struct.Struct("!?32s")  # accepted, proof


class WrongServiceError(ConnectionError):
    """Something has answered, and is not what was dialled."""


async def dial(address: tuple[str, int] | str, credentials: Credentials, service: str) -> socket.socket:
    """Make one attempt to reach `service` at a host and port, or at an abstract unix name.

    Raises `OSError` if it is refused, dropped or met by something else, and `AuthError` for another token or
    version. Cancelling closes the socket.
    """
    where = f"@{address}" if isinstance(address, str) else show(*address)
    try:
        async with asyncio.timeout(DIAL_TIMEOUT):
            sock = await connect(address)
            with closed_on_error(sock):
                await _prove(sock, credentials, service, where)
    except TimeoutError:
        raise TimeoutError(f"{where} does not answer") from None
    return sock


def _proof(credentials: Credentials, role: str, service: str, nonces: bytes) -> bytes:
    return credentials.sign(f"aiocoll {VERSION} {service} {role} ".encode() + nonces)


def _same_user(sock: socket.socket) -> bool:
    """Whether the peer of a unix socket is the same user, since abstract names have no permissions."""
    return sock.family != socket.AF_UNIX or peer_process(sock)[1] == os.geteuid()


def _tls_flags(sock: socket.socket, credentials: Credentials) -> int:
    flags = _OFFERS_TLS * _engine.HAS_TLS | _WANTS_TLS * credentials.wants_tls(sock)
    return flags | _WANTS_TLS_IF_RELAYED * (credentials.encrypt is None)


def _nonce(sock: socket.socket, size: int) -> bytes:
    """Make a nonce that starts with a digest of the connection's two ends, as this one sees them."""
    ends = [] if sock.family == socket.AF_UNIX else [sock.getsockname(), sock.getpeername()]
    path = repr(sorted((host_of(end), end[1]) for end in ends)).encode()
    return hashlib.blake2b(path, digest_size=_PATH_SIZE).digest() + os.urandom(size - _PATH_SIZE)


def _needs_tls(flags: int, ours: bytes, theirs: bytes) -> bool:
    """Whether a connection must be encrypted.

    What relays a connection may be a tunnel to another machine, or another user who wants to take it over.
    """
    return bool(flags & _WANTS_TLS or (flags & _WANTS_TLS_IF_RELAYED and ours[:_PATH_SIZE] != theirs[:_PATH_SIZE]))


def _lacks_tls(who: str, peer: str) -> AuthError:
    return AuthError(
        f"the connection with {peer} is to be encrypted, but the aiocoll of {who} was built without OpenSSL. "
        f"{HOW_TO_GET_TLS} On a network that you trust, you can instead set AIOCOLL_ENCRYPT=0 on every machine."
    )


async def _start_tls(sock: Stream, credentials: Credentials, *, dials: bool) -> bool:
    """Shake hands in TLS. Returns False if the peer has another key."""
    tls = sock.start_tls(credentials.tls_key, dials=dials)
    while True:
        try:
            if tls.shake_hands():
                return True
        except BlockingIOError:
            await ready(sock, write=False)
        except OSError as error:
            if error.errno != errno.EBADMSG:
                raise
            return False
        else:
            raise ConnectionResetError(errno.ECONNRESET, "the peer closed the connection")


async def _prove(sock: Stream, credentials: Credentials, service: str, where: str) -> None:
    if not _same_user(sock):
        raise PermissionError(f"{where} belongs to another user")
    ours, own_flags = _nonce(sock, 31), _tls_flags(sock, credentials)
    # Speak first. A listener that closes during TCP's handshake may send no reset until data reaches it.
    with contextlib.suppress(BrokenPipeError):  # one that has hung up may have said why
        await send_all(sock, _OPENING.pack(MAGIC, VERSION, own_flags, ours))
    magic, version, offered, flags, theirs = _GREETING.unpack(await recv_exactly(sock, _GREETING.size))
    if magic == MAGIC and version != VERSION:
        raise AuthError(
            f"the {service} at {where} speaks version {version} of aiocoll's protocol, and this process version "
            f"{VERSION}. Install the same aiocoll everywhere."
        )
    if magic != MAGIC or offered.rstrip(b"\0") != service.encode():
        raise WrongServiceError(f"what answers at {where} is not an aiocoll {service}")
    if flags & _OUT_OF_DESCRIPTORS:
        problem = f"the {service} at {where} has run out of file descriptors; raise its `ulimit -n`"
        raise TurnedAwayError(errno.EMFILE, problem)
    has_tls = _needs_tls(own_flags | flags, ours, theirs)
    if has_tls and not own_flags & flags & _OFFERS_TLS:
        raise _lacks_tls(f"the {service} at {where}" if _engine.HAS_TLS else "this process", where)
    if not has_tls or await _start_tls(sock, credentials, dials=True):
        await send_all(sock, _proof(credentials, "dialler", service, theirs + ours))
        accepted, proof = _VERDICT.unpack(await recv_exactly(sock, _VERDICT.size))
        if accepted and hmac.compare_digest(proof, _proof(credentials, "listener", service, theirs + ours)):
            return
    raise AuthError(f"the {service} at {where} holds another token. {credentials.how_to_share()}")


async def challenge(sock: Stream, credentials: Credentials, service: str) -> bool:
    """The listener's side: whether the peer proved the token. Cancelling leaves the socket fit only to close.

    Raises `AuthError` if the connection needs TLS, and one end has none.
    """
    if not _same_user(sock):
        return False
    ours, own_flags = _nonce(sock, 32), _tls_flags(sock, credentials)
    await send_all(sock, _GREETING.pack(MAGIC, VERSION, service.encode(), own_flags, ours))
    magic, version, flags, theirs = _OPENING.unpack(await recv_exactly(sock, _OPENING.size))
    if (magic, version) != (MAGIC, VERSION):
        return False
    if _needs_tls(own_flags | flags, ours, theirs):
        if not own_flags & flags & _OFFERS_TLS:
            raise _lacks_tls(
                "that process" if _engine.HAS_TLS else "this process", f"a process that calls the {service}"
            )
        if not await _start_tls(sock, credentials, dials=False):
            return False
    proof = await recv_exactly(sock, _PROOF_SIZE)
    accepted = hmac.compare_digest(proof, _proof(credentials, "dialler", service, ours + theirs))
    await send_all(sock, _VERDICT.pack(accepted, _proof(credentials, "listener", service, ours + theirs) * accepted))
    return accepted


def out_of_descriptors(service: str) -> bytes:
    """The greeting of a listener that cannot keep the connection."""
    return _GREETING.pack(MAGIC, VERSION, service.encode(), _OUT_OF_DESCRIPTORS, b"")
