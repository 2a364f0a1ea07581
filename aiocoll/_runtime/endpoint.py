"""Where other processes reach this rank. Each connection opens with one message that says what it is for."""

import asyncio
import collections
import contextlib
import os
import secrets
import select
import socket
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple, TypeAlias

from .. import _engine
from .._base.machine import cpu_quota, machine_id, network_id, process_id
from .._net.acceptor import HANDSHAKE_TIMEOUT, Acceptor
from .._net.credentials import Credentials
from .._net.handshake import dial
from .._net.messages import recv_message, send_message
from .._net.reach import Reach
from .._net.sockets import OUT_OF_DESCRIPTORS, closed_on_error, listen_local
from .._rendezvous.peer import Peer

SERVICE = "rank"
MAX_MESSAGE = 16 << 20
KEY_SIZE = 16
KEPT, MISDIRECTED = b"k", b"m"  # the answers to a ChannelRequest
_MAX_OPENING = 1024
_CHECK_EVERY = 0.5

Handler: TypeAlias = Callable[[socket.socket], Coroutine[Any, Any, None]]


class ChannelRequest(NamedTuple):
    group: str
    rank: int  # that dials
    callee: str  # the local name of the peer that it means, since all ranks hold the same token
    key: bytes  # by which the two engines will know each other's connections


async def request(
    address: tuple[str, int] | str, credentials: Credentials, opening: ChannelRequest | str
) -> socket.socket:
    """Connect to a rank and say what for: a channel, or a service by name. Cancelling closes the socket."""
    sock = await dial(address, credentials, SERVICE)
    with closed_on_error(sock):
        await send_message(sock, opening)
    return sock


class Endpoint:
    """This rank's listeners. It keeps each control channel that comes until the group that it is for claims it."""

    def __init__(
        self, credentials: Credentials, engine: _engine.Engine, shared_memory: bool, claim_timeout: float
    ) -> None:
        self._engine = engine
        self._handlers: dict[str, Handler] = {}
        self._name = ""
        self._credentials, self._shared_memory, self._claim_timeout = credentials, shared_memory, claim_timeout
        self._acceptors: list[Acceptor] = []
        self._channels: dict[str, dict[int, asyncio.Future[tuple[socket.socket, bytes]]]] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._finished: collections.deque[str] = collections.deque(maxlen=64)

    def offer(self, service: str, handler: Handler) -> None:
        self._handlers[service] = handler

    def open(self, reach: Reach, bind_host: str | None, peer_timeout: float) -> Peer:
        """Listen, and describe this process."""
        self.close()
        self._name = f"aiocoll-{secrets.token_hex(12)}"
        with reach.listen(bind_host) as tcp:
            port = tcp.getsockname()[1]
            self._acceptors.append(
                Acceptor(tcp, self._credentials, SERVICE, self._serve, self._fail_awaited, self._engine)
            )
        neighbourhood = no_shared_memory = None
        if self._shared_memory:
            try:
                _engine.check_shared_memory()
            except OSError as error:
                if error.errno in OUT_OF_DESCRIPTORS:
                    raise
                no_shared_memory = os.strerror(error.errno or 0)
            self._acceptors.append(
                Acceptor(listen_local(self._name), self._credentials, SERVICE, self._serve, self._fail_awaited)
            )
            # Only a hint of who can share memory: reaching the abstract name is the proof.
            neighbourhood = f"{network_id()}/{os.geteuid()}"
        return Peer(
            host=socket.gethostname(),
            pid=os.getpid(),
            process=process_id(),
            port=port,
            local_name=self._name,
            neighbourhood=neighbourhood,
            machine=machine_id(),
            cores=f"{sum(1 << core for core in os.sched_getaffinity(0)):x}",
            quota=cpu_quota(),
            peer_timeout=peer_timeout,
            encrypt=self._credentials.encrypt,
            no_shared_memory=no_shared_memory,
        )

    def close(self) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        self._acceptors.clear()
        for group in list(self._channels):
            self._discard(group)

    @contextlib.contextmanager
    def forming(self, group: str) -> Iterator[None]:
        """Keep the channels for `group`. Those that are unclaimed when this ends, or come later, are closed."""
        self._channels.setdefault(group, {})
        if expiry := self._expiries.pop(group, None):
            expiry.cancel()
        try:
            yield
        finally:
            self._discard(group)

    async def channel(self, group: str, peer: int) -> tuple[socket.socket, bytes]:
        """Wait for the channel that `peer` opens to this rank, and return it with its key."""
        if group in self._finished:
            raise ConnectionResetError("a rank gave up before this one was ready")
        channels = self._channels[group]
        arrived = await asyncio.shield(channels.setdefault(peer, asyncio.get_running_loop().create_future()))
        del channels[peer]
        return arrived

    def fail(self, group: str, peer: int, error: OSError) -> None:
        """Fail the wait for a channel that cannot come, if there is one."""
        if (arrival := self._channels[group].get(peer)) and not arrival.done():
            del self._channels[group][peer]
            arrival.set_exception(error)
            arrival.exception()  # nobody may be waiting just now

    def _fail_awaited(self, shortage: OSError) -> None:
        for group, channels in self._channels.items():
            for peer in list(channels):
                self.fail(group, peer, OSError(*shortage.args))

    def _check_later(self, group: str, deadline: float) -> None:
        """Close the group's channels once a peer has given up, since this rank may never start to form it."""
        loop = asyncio.get_running_loop()

        def check() -> None:
            hung_up = select.poll()
            for arrival in self._channels[group].values():
                hung_up.register(arrival.result()[0], select.POLLRDHUP)
            if hung_up.poll(0) or loop.time() > deadline:
                self._discard(group)
            else:
                self._check_later(group, deadline)

        self._expiries[group] = loop.call_later(_CHECK_EVERY, check)

    def _discard(self, group: str) -> None:
        self._finished.append(group)
        if expiry := self._expiries.pop(group, None):
            expiry.cancel()
        for arrival in self._channels.pop(group, {}).values():
            if arrival.done():
                arrival.result()[0].close()

    async def _serve(self, sock: socket.socket) -> None:
        kept = False
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                opening = await recv_message(sock, _MAX_OPENING, ChannelRequest | str)
            match opening:
                case ChannelRequest(callee=callee) if callee != self._name:
                    sock.send(MISDIRECTED, socket.MSG_NOSIGNAL)
                case ChannelRequest(group, peer, _, key) if self._acceptors and len(key) == KEY_SIZE:
                    kept = self._keep(sock, group, peer, key)
                case str(name) if name in self._handlers:
                    await self._handlers[name](sock)
        except OSError:
            pass  # the caller went away, and it is for the caller to report
        finally:
            if not kept:
                sock.close()

    def _keep(self, sock: socket.socket, group: str, peer: int, key: bytes) -> bool:
        loop = asyncio.get_running_loop()
        if group in self._finished:
            return False
        arrival = self._channels.get(group, {}).get(peer) or loop.create_future()
        if arrival.done():
            return False
        sock.send(KEPT, socket.MSG_NOSIGNAL)
        if group not in self._channels:
            self._check_later(group, loop.time() + self._claim_timeout)
        self._channels.setdefault(group, {})[peer] = arrival
        arrival.set_result((sock, key))
        return True
