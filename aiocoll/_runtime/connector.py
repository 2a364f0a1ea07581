"""Opens the connections of a new group, and passes shared memory along those that stay on one host.

Of each pair the lower rank dials. Shared memory is an anonymous file sent over a unix socket: no other user can open
it, nothing remains after a kill, and the size of /dev/shm does not matter.
"""

import array  # noqa: F401  # or socket.send_fds would import it, perhaps when no descriptor is left to read it with
import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Sequence

from .. import _engine
from .._base.values import printable
from .._net.addresses import show
from .._net.handshake import Credentials
from .._net.sockets import TurnedAwayError, is_shortage, knock, peer_process, ready
from .._rendezvous.peer import Peer
from ..errors import PeerLostError
from .endpoint import Endpoint, LinkRequest, request

DATA_LINKS = ("collectives", "mail")
_KNOCK_EVERY, _KNOCK_EVERY_PER_RANK = 0.25, 0.01  # more slowly in a large group, whose ranks take longer to dial
_STAY = 0.5


def reserve(size: int) -> int:
    """A file whose pages all exist, so that touching one can never raise SIGBUS."""
    file = _engine.create_shared_file()
    try:
        os.fchmod(file, 0o600)
        os.posix_fallocate(file, 0, size)
    except OSError:
        os.close(file)
        raise
    return file


class Connector(contextlib.ExitStack):
    """Owns every descriptor until `hand_over`. `fallback` says why shared memory was given up, if it was."""

    def __init__(
        self, endpoint: Endpoint, credentials: Credentials, group: str, rank: int, peers: Sequence[Peer]
    ) -> None:
        super().__init__()
        self._endpoint, self._credentials = endpoint, credentials
        self._group, self._rank, self._peers = group, rank, peers
        own = peers[rank].neighbourhood
        near = [other for other, each in enumerate(peers) if own and each.neighbourhood == own]
        self._slots = {other: slot for slot, other in enumerate(near)}
        self.fallback: str | None = None
        self._sockets: dict[int, list[socket.socket]] = {}
        self._files: dict[int, int] = {}
        self.callback(self._close_files)

    def _close_files(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    @property
    def missing(self) -> list[int]:
        return [peer for peer in range(len(self._peers)) if peer != self._rank and peer not in self._sockets]

    @property
    def first_neighbour(self) -> int:
        """The lowest rank that shares memory with this one. Only until `hand_over`."""
        return min([self._rank, *self._files])

    def address(self, peer: int) -> str:
        return show(self._peers[peer].address, self._peers[peer].port)

    async def connect(self) -> None:
        """A peer that cannot be reached does not stop the other connections, for which their peers wait.

        A failure of this rank's own is raised at once, and is for the caller to tell the others.
        """
        if len(self._slots) > 1:
            try:
                self._files[self._rank] = reserve(_engine.shared_file_size(len(self._slots)))
            except OSError as error:
                self.fallback = f"rank {self._rank} cannot reserve shared memory ({error})"
        with self._endpoint.forming(self._group):
            try:
                async with asyncio.TaskGroup() as tasks:
                    attempts = [tasks.create_task(self._connect(peer)) for peer in self.missing]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        for attempt in attempts:
            if loss := attempt.result():
                # Hanging up at once would make this rank look dead to peers that have yet to find who really is.
                await asyncio.sleep(_STAY)
                raise loss

    def hand_over(self) -> tuple[dict[int, socket.socket], list[_engine.Transports]]:
        """The control channels and the links, as `Engine.open_group` takes them."""
        pids = {peer: peer_process(self._sockets[peer][0])[0] for peer in self._files if peer != self._rank}
        near = {peer: (file, self._slots[peer], pids.get(peer, 0)) for peer, file in self._files.items()}
        transports = [_engine.open_shm(self._rank, len(self._slots), near)]
        self._close_files()
        transports.append(_engine.open_tcp({peer: own[1:] for peer, own in self._sockets.items() if peer not in near}))
        return {peer: own[0] for peer, own in self._sockets.items()}, transports

    async def _connect(self, peer: int) -> PeerLostError | None:
        try:
            sockets = [await self._link(peer, "control")]
            if sockets[0].family != socket.AF_UNIX or not await self._swap_files(sockets[0], peer):
                sockets += [await self._link(peer, purpose) for purpose in DATA_LINKS]
        except OSError as error:
            if is_shortage(error):
                raise
            other = self._peers[peer]
            who = printable(f"host {other.host}, pid {other.pid}")
            where = f"rank {self._rank} cannot connect to rank {peer} at {self.address(peer)} ({who})"
            advice = " If that rank is alive, check the firewall, or set AIOCOLL_INTERFACE there."
            loss = PeerLostError(f"{where}: {error}.{advice * (not isinstance(error, TurnedAwayError))}", [peer])
            loss.__cause__ = error
            return loss
        self._sockets[peer] = sockets
        return None

    async def _link(self, peer: int, purpose: str) -> socket.socket:
        if peer < self._rank:
            return self.enter_context(await self._await_link(peer, purpose))
        other, opening = self._peers[peer], LinkRequest(self._group, self._rank, purpose)
        near = purpose == "control" and peer in self._slots
        turned_away = None
        while True:
            try:
                address = other.local_name if near else (other.address, other.port)
                return self.enter_context(await request(address, self._credentials, opening))
            except TimeoutError:
                pass  # a peer that holds its GIL is only late, and the caller has a deadline
            except BlockingIOError:
                await asyncio.sleep(0.01)  # its backlog is full
            except TurnedAwayError as error:
                turned_away = error
                await asyncio.sleep(0.01)  # once it waits for this link it notices too, and tells everyone
            except (ConnectionError, PermissionError) as error:
                if turned_away:
                    raise turned_away from None
                if not near or not isinstance(error, ConnectionRefusedError | PermissionError):
                    raise
                near = False  # another user's container, or another machine cloned from the same running image

    async def _await_link(self, peer: int, purpose: str) -> socket.socket:
        """Nothing else would show that a peer died before it dialled."""
        other, interval = self._peers[peer], _KNOCK_EVERY + _KNOCK_EVERY_PER_RANK * len(self._peers)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    return await self._endpoint.link(self._group, peer, purpose)
            await knock((other.address, other.port), interval)

    async def _swap_files(self, sock: socket.socket, peer: int) -> bool:
        own = [self._files[self._rank]] if self._rank in self._files else []
        # The listener goes first: a file sent to a rank that is not ready would count against the user's limit.
        if peer < self._rank:
            await _send_files(sock, own)
        await ready(sock, write=False)
        data, files, flags, _ = socket.recv_fds(sock, 1, 1)
        if files and own:
            self._files[peer] = files[0]
        elif files:
            os.close(files[0])
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            raise ConnectionResetError("it closed the connection")
        if peer > self._rank:
            await _send_files(sock, own)
        if not files:
            self.fallback = self.fallback or f"rank {peer} cannot reserve shared memory"
        return peer in self._files


async def _send_files(sock: socket.socket, files: list[int]) -> None:
    while True:
        try:
            socket.send_fds(sock, [b"f"], files)
            return
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
        await asyncio.sleep(0.01)
