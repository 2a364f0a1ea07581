"""Opens a control channel to each process of a new group that this one has none to yet. Of each pair the lower dials.

On one host that is a unix socket, over which the engines later pass shared memory.
"""

import asyncio
import contextlib
import errno
import os
import socket
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._base.values import printable
from .._engine import TlsKey
from .._net.addresses import host_of, resolve
from .._net.credentials import Credentials
from .._net.reach import ADVICE
from .._net.sockets import TurnedAwayError, closed_on_error, is_shortage, knock, latency, recv_exactly
from .._net.stream import Stream
from .._rendezvous.peer import Peer
from ..errors import PeerLostError
from .endpoint import KEPT, KEY_SIZE, ChannelRequest, Endpoint, request

_KNOCK_EVERY, _KNOCK_EVERY_PER_PEER = 0.25, 0.05  # more slowly in a large group, whose ranks take longer to dial
_DIALS_AT_ONCE = 32  # or a large job's handshakes would share the processors until they all timed out
_SLOW_DIAL = 1.0  # after which a crowded listener may have dropped it
_STAY = 0.5


class NewChannel(NamedTuple):
    """A new control channel, as `Engine.open_group` takes it."""

    sock: socket.socket
    key: bytes
    engine: tuple[str, int] | None  # where the peer's listens; None on one host
    dials: bool
    tls: TlsKey | None


class Connector(contextlib.ExitStack):
    """Owns the sockets until the engine takes them. `known` are the ranks that need none, this one among them."""

    def __init__(
        self,
        endpoint: Endpoint,
        credentials: Credentials,
        group: str,
        rank: int,
        peers: Sequence[Peer],
        known: Collection[int],
    ) -> None:
        super().__init__()
        self._endpoint, self._credentials = endpoint, credentials
        self._group, self._rank, self._peers, self._known = group, rank, peers, known
        self._turns = asyncio.Semaphore(_DIALS_AT_ONCE)
        self.channels: dict[int, NewChannel] = {}
        self.latencies: dict[int, float] = {}  # to each new peer that shares no memory with this rank

    @property
    def missing(self) -> list[int]:
        return [peer for peer in range(len(self._peers)) if peer not in self._known and peer not in self.channels]

    def address(self, peer: int) -> str:
        return self._peers[peer].where

    async def connect(self) -> None:
        """Open the missing channels. One that fails does not stop the others, for which their peers wait.

        A failure of this rank's own is raised at once, and is for the caller to tell the others.
        """
        if not (missing := self.missing):
            return
        with self._endpoint.forming(self._group):
            try:
                async with asyncio.TaskGroup() as tasks:
                    attempts = [tasks.create_task(self._connect(peer)) for peer in missing]
                    knocking = tasks.create_task(self._knock())
                    await asyncio.wait(attempts)
                    knocking.cancel()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        for attempt in attempts:
            if loss := attempt.result():
                # Hanging up at once would make this rank look dead to peers that have yet to find who really is.
                await asyncio.sleep(_STAY)
                raise loss

    async def _connect(self, peer: int) -> PeerLostError | None:
        other, dials = self._peers[peer], peer > self._rank
        try:
            sock, key = await (self._dial(peer) if dials else self._endpoint.channel(self._group, peer))
            self.enter_context(sock)
            engine = None if sock.family == socket.AF_UNIX else (await _numeric_address(other, sock), other.port)
        except OSError as error:
            if is_shortage(error):
                raise
            who = printable(f"host {other.host}, pid {other.pid}")
            where = f"rank {self._rank} cannot connect to rank {peer} at {self.address(peer)} ({who})"
            other_cause = "" if dials else f", or given up on reaching this one at {self.address(self._rank)}"
            advice = f" That rank may have died{other_cause}. {ADVICE}"
            loss = PeerLostError(f"{where}: {error}.{advice * (not isinstance(error, TurnedAwayError))}", [peer])
            loss.__cause__ = error
            return loss
        if engine:
            self.latencies[peer] = latency(sock)
        tls = self._credentials.tls_key if isinstance(sock, Stream) and sock.tls else None
        self.channels[peer] = NewChannel(sock, key, engine, dials, tls)
        return None

    async def _dial(self, peer: int) -> tuple[socket.socket, bytes]:
        other = self._peers[peer]
        opening = ChannelRequest(self._group, self._rank, other.local_name, os.urandom(KEY_SIZE))
        near = self._peers[self._rank].may_share_memory(other)
        turned_away = None
        while True:
            try:
                async with self._turns:
                    started = time.monotonic()
                    return await self._request(other.local_name if near else (other.address, other.port), opening)
            except TimeoutError:
                pass  # a peer that holds its GIL is only late, and the caller has a deadline
            except BlockingIOError:
                await asyncio.sleep(0.01)  # its backlog is full
            except TurnedAwayError as error:
                turned_away = error
                await asyncio.sleep(0.01)  # once it waits for this channel it notices too, and tells everyone
            except (ConnectionError, PermissionError) as error:
                if turned_away:
                    raise turned_away from None
                if near and isinstance(error, ConnectionRefusedError | PermissionError):
                    near = False  # another user's container, or another machine cloned from the same running image
                elif time.monotonic() - started < _SLOW_DIAL:
                    raise

    async def _request(self, address: tuple[str, int] | str, opening: ChannelRequest) -> tuple[socket.socket, bytes]:
        sock = await request(address, self._credentials, opening)
        with closed_on_error(sock):
            if await recv_exactly(sock, len(KEPT)) != KEPT:
                raise OSError(errno.EHOSTUNREACH, "that address leads to another process")
        return sock, opening.key

    async def _knock(self) -> None:
        """Once channels stop coming, check that their peers still listen, since one may have died before it dialled."""
        while awaited := [peer for peer in self.missing if peer < self._rank]:
            before = len(self.channels)
            await asyncio.sleep(_KNOCK_EVERY + _KNOCK_EVERY_PER_PEER * len(awaited))
            if len(self.channels) == before:
                await asyncio.gather(*map(self._knock_at, awaited))

    async def _knock_at(self, peer: int) -> None:
        other = self._peers[peer]
        with contextlib.suppress(ConnectionRefusedError):  # first, since NAT may not lead back to this host
            if self._peers[self._rank].may_share_memory(other) and await knock(other.local_name, _SLOW_DIAL):
                return
        try:
            await knock((other.address, other.port), _SLOW_DIAL)
        except ConnectionRefusedError as error:
            self._endpoint.fail(self._group, peer, error)


async def _numeric_address(peer: Peer, sock: socket.socket) -> str:
    """Resolve a peer's name, preferring the address that this connection leads to."""
    addresses = [address.partition("%")[0] for address in await resolve(peer.address)]
    with contextlib.suppress(OSError):  # the engine finds out if the connection has been reset
        if (connected := host_of(sock.getpeername()).partition("%")[0]) in addresses:
            addresses = [connected]
    _, percent, interface = host_of(sock.getsockname()).partition("%")  # this host's name for a link-local one's
    return addresses[0] + percent + interface
