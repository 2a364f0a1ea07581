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

from .._base.machine import cpu_quota, machine_id, process_id
from .._net.acceptor import HANDSHAKE_TIMEOUT, Acceptor
from .._net.handshake import Credentials, dial
from .._net.messages import recv_message, send_message
from .._net.sockets import listen, listen_local
from .._rendezvous.peer import Peer

SERVICE = "rank"
MAX_MESSAGE = 16 << 20
_MAX_OPENING = 1024
_CHECK_EVERY = 0.5

Handler: TypeAlias = Callable[[socket.socket], Coroutine[Any, Any, None]]


class LinkRequest(NamedTuple):
    group: str
    rank: int  # that dials
    purpose: str


async def request(
    address: tuple[str, int] | str, credentials: Credentials, opening: LinkRequest | str
) -> socket.socket:
    """Connect to a rank and say what for: a link, or a service by name. Cancelling closes the socket."""
    sock = await dial(address, credentials, SERVICE)
    try:
        await send_message(sock, opening)
    except BaseException:
        sock.close()
        raise
    return sock


class Endpoint:
    """Links are kept until the group that they are for claims them."""

    def __init__(self, credentials: Credentials, shared_memory: bool, patience: float) -> None:
        self._handlers: dict[str, Handler] = {}
        self.bind_host: str | None = None
        self._credentials, self._shared_memory, self._patience = credentials, shared_memory, patience
        self._acceptors: list[Acceptor] = []
        self._links: dict[str, dict[Any, asyncio.Future[socket.socket]]] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._finished: collections.deque[str] = collections.deque(maxlen=64)

    def offer(self, service: str, handler: Handler) -> None:
        self._handlers[service] = handler

    def open(self, bind_host: str | None, peer_timeout: float) -> Peer:
        """Listen, and describe this process."""
        self.close()
        self.bind_host = bind_host
        tcp, name = listen(bind_host, 0), f"aiocoll-{secrets.token_hex(12)}"
        self._acceptors.append(Acceptor(tcp, self._credentials, SERVICE, self._serve, self._fail_links))
        neighbourhood = None
        if self._shared_memory:
            self._acceptors.append(
                Acceptor(listen_local(name), self._credentials, SERVICE, self._serve, self._fail_links)
            )
            # Only a hint of who can share memory: reaching the abstract name is the proof.
            neighbourhood = f"{machine_id()}/{os.stat('/proc/thread-self/ns/net').st_ino}/{os.geteuid()}"
        return Peer(
            host=socket.gethostname(),
            pid=os.getpid(),
            process=process_id(),
            port=tcp.getsockname()[1],
            local_name=name,
            neighbourhood=neighbourhood,
            machine=machine_id(),
            cores=f"{sum(1 << core for core in os.sched_getaffinity(0)):x}",
            quota=cpu_quota(),
            peer_timeout=peer_timeout,
        )

    def close(self) -> None:
        for acceptor in self._acceptors:
            acceptor.close()
        self._acceptors.clear()
        for group in list(self._links):
            self._discard(group)

    @contextlib.contextmanager
    def forming(self, group: str) -> Iterator[None]:
        """Links for `group` that are unclaimed when this ends, or come later, are closed."""
        self._links.setdefault(group, {})
        if expiry := self._expiries.pop(group, None):
            expiry.cancel()
        try:
            yield
        finally:
            self._discard(group)

    async def link(self, group: str, peer: int, purpose: str) -> socket.socket:
        """The link that `peer` opens to this rank. Cancelling is harmless."""
        if group in self._finished:
            raise ConnectionResetError("a rank gave up before this one was ready")
        links = self._links[group]
        arrival = links.setdefault((peer, purpose), asyncio.get_running_loop().create_future())
        sock = await asyncio.shield(arrival)
        del links[peer, purpose]
        return sock

    def _fail_links(self, shortage: OSError) -> None:
        """Those that are awaited cannot come."""
        for links in self._links.values():
            for key in [key for key, arrival in links.items() if not arrival.done()]:
                arrival = links.pop(key)
                arrival.set_exception(OSError(*shortage.args))
                arrival.exception()  # nobody may be waiting just now

    def _check_later(self, group: str, deadline: float) -> None:
        """This rank may never start to form the group, so its links go once a peer has given up."""
        loop = asyncio.get_running_loop()

        def check() -> None:
            hung_up = select.poll()
            for arrival in self._links[group].values():
                hung_up.register(arrival.result(), select.POLLRDHUP)
            if hung_up.poll(0) or loop.time() > deadline:
                self._discard(group)
            else:
                self._check_later(group, deadline)

        self._expiries[group] = loop.call_later(_CHECK_EVERY, check)

    def _discard(self, group: str) -> None:
        self._finished.append(group)
        if expiry := self._expiries.pop(group, None):
            expiry.cancel()
        for arrival in self._links.pop(group, {}).values():
            if arrival.done():
                arrival.result().close()

    async def _serve(self, sock: socket.socket) -> None:
        kept = False
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                opening = await recv_message(sock, _MAX_OPENING, LinkRequest | str)
            match opening:
                case LinkRequest(group, peer, purpose) if self._acceptors:
                    kept = self._keep(sock, group, (peer, purpose))
                case str(name) if name in self._handlers:
                    await self._handlers[name](sock)
        except OSError:
            pass  # the caller went away, and it is for the caller to report
        finally:
            if not kept:
                sock.close()

    def _keep(self, sock: socket.socket, group: str, key: tuple[int, str]) -> bool:
        loop = asyncio.get_running_loop()
        if group in self._finished:
            return False
        if group not in self._links:
            self._links[group] = {}
            self._check_later(group, loop.time() + self._patience)
        arrival = self._links[group].setdefault(key, loop.create_future())
        if arrival.done():
            return False
        arrival.set_result(sock)
        return True
