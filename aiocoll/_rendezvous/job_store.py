"""A rank's hold on its job's store: finding it, hosting it, and moving to the next."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Sequence

import msgspec

from .._net.addresses import LOOPBACK, bind_address, is_loopback, show
from .._net.reach import chosen_interface
from .._net.sockets import listen, pauses
from .._store.client import Connection, StoreClient
from .._store.server import Server
from .._store.store import Store
from ..errors import AuthError, StoreError
from .launchers import JobAddress
from .peer import Peer
from .torchrun import Agent

ANSWER_PATIENCE = 2.0  # for the store or a newcomer to answer, where the job can go on without
LINGER = 5.0
PROBE_TIMEOUT = 3.0  # for whatever holds the port to prove itself a store, or to let go


async def open_connection(host: str, port: int, job: JobAddress) -> Connection:
    """A store at this rank's own advertised address is looked for on this host first: NAT seldom leads back to it."""
    if host != job.reach.advertise:
        return await Connection.open(host, port, job.credentials)
    with contextlib.suppress(ConnectionError):
        return await Connection.open(host, port, job.credentials, via=chosen_interface() or LOOPBACK)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(PROBE_TIMEOUT):
            return await Connection.open(host, port, job.credentials)
    raise TimeoutError(f"{show(host, port)} does not answer")


class JobStore:
    """`store` stays the same object when the job moves to another server. Used on one loop."""

    def __init__(self, connection: Connection, server: Server | None, job: JobAddress) -> None:
        self.client = StoreClient(connection)
        self.store = Store(self.client)
        self._enlisted: Peer | None = None
        self.choosing = asyncio.Lock()  # groups that recover together choose their stores in turn
        self.jobs_store_id = self.store_id
        self._server, self._job = server, job
        self._first_host, self._first_port = connection.remote_host, connection.address[1]

    @property
    def store_id(self) -> str:
        return self.client.connection.hello.id

    @property
    def hosting(self) -> bool:
        return self._server is not None

    @property
    def address(self) -> tuple[str, int]:
        return self.client.connection.address

    async def enlist(self, peer: Peer) -> None:
        """Show this process in the roster, here and in any store that it moves to."""
        self._enlisted = peer
        await self.client.enlist(msgspec.to_builtins(peer))

    def announce(self, members: Sequence[Peer], left_out: Sequence[Peer] = ()) -> None:
        """Tell a launcher that hosts the store which processes now make up the job. A silent store delays nothing."""
        self.client.connection.notify(["members", *([peer.pid for peer in peers] for peers in (members, left_out))])

    async def reconnect(self) -> bool:
        """Whether this rank has a store, perhaps a restarted one. One that is only silent counts."""
        if self.client.closed:
            with contextlib.suppress(StoreError, AuthError, TimeoutError):
                async with asyncio.timeout(ANSWER_PATIENCE):
                    await self.move(*self.address)
        return not self.client.closed

    async def answers(self) -> bool:
        with contextlib.suppress(StoreError, TimeoutError):
            return bool(await self.client.ask(["hello"], b"", ANSWER_PATIENCE))
        return False

    def take_over(self, server: Server) -> None:
        """Own the server that this process started by itself, and is connected to."""
        self._server = server

    async def host_next(self, bind_host: str | None) -> None:
        """Start a new store here, and move to it. Cancelling stops it again."""
        try:
            sock = self._job.reach.listen(bind_host)
        except OSError as error:
            raise StoreError(f"cannot host the next store on {bind_host or 'all interfaces'}: {error}") from error
        server = Server(sock, self._job.credentials)
        try:
            await self._move(bind_host or LOOPBACK, server.port, server)
        except BaseException:
            await server.close()
            raise

    def adopt_for_job(self, bind_host: str | None) -> None:
        """The whole job uses this store now. If hosted here it takes the first one's port, where newcomers look."""
        self.jobs_store_id = self.store_id
        if bind_host and is_loopback(bind_host) and is_loopback(self._first_host):
            bind_host = self._first_host  # such as 127.0.1.1, which ranks dial from 127.0.0.1
        if self._server is not None:
            self._server.claim(bind_host, self._first_port)

    async def move(self, host: str, port: int) -> None:
        """Go over to another store, taking this rank's entry in the roster along. Calls that wait on the old one fail.

        If this fails with `StoreError` or is cancelled, it may be called again.
        """
        await self._move(host, port, None)

    async def _move(self, host: str, port: int, server: Server | None) -> None:
        try:
            connection = await open_connection(host, port, self._job)
        except OSError as error:
            raise StoreError(f"cannot reach the next store at {show(host, port)}: {error}") from error
        self.client.switch_to(connection)
        if self._server is None or self._server.id != self.store_id:
            old, self._server = self._server, server
            if old is not None:
                await old.close()
        if self._enlisted is not None:
            await self.enlist(self._enlisted)

    async def close(self) -> None:
        """Disconnect, and stop a hosted store once others are done with it. Cancelling stops it at once."""
        self.client.connection.close()
        server, self._server = self._server, None
        if server is not None:
            await server.close(LINGER)


class StoreFinder:
    """Makes attempts to reach a job's store, or to host it if that falls to this rank."""

    def __init__(self, job: JobAddress) -> None:
        self._job = job
        self._agent = Agent(job.host, job.port) if job.behind_agent else None

    async def attempt(self) -> JobStore:
        """`OSError` means that another attempt may succeed. Cancelling leaves nothing open."""
        job = self._job
        if self._agent is not None:
            return await self._through(self._agent)
        if job.rank != 0 and not job.first_on_node:
            return await self._connect(job.host, job.port)
        try:
            bind_host = await bind_address(job.host, one_host=job.one_host)
        except OSError as foreign:
            try:
                return await self._connect(job.host, job.port)
            except OSError as error:
                if job.rank != 0:
                    raise
                if job.host == job.reach.advertise:
                    return await self._host_or_share(chosen_interface())
                advice = (
                    f"if nothing hosts one there, set MASTER_ADDR to rank 0's host, {socket.gethostname()}, or "
                    "behind NAT give rank 0 that address as advertise= (AIOCOLL_ADVERTISE)"
                )
                raise OSError(f"{error}; and rank 0 cannot host it, because {foreign}: {advice}") from error
        return await self._host_or_share(bind_host)

    async def _connect(self, host: str, port: int, server: Server | None = None) -> JobStore:
        return JobStore(await open_connection(host, port, self._job), server, self._job)

    async def _host(self, host: str, sock: socket.socket) -> JobStore:
        server = Server(sock, self._job.credentials)
        try:
            return await self._connect(host, server.port, server)
        except BaseException:
            await server.close()
            raise

    async def _host_or_share(self, bind_host: str | None) -> JobStore:
        host, port = self._job.host, self._job.port
        cannot = f"rank {self._job.rank} cannot host the store at {show(host, port)}"
        deadline = asyncio.get_running_loop().time() + PROBE_TIMEOUT
        for pause in pauses():
            try:
                sock = listen(bind_host, port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise StoreError(f"{cannot}: {error}") from error
            else:
                return await self._host(host, sock)
            if asyncio.get_running_loop().time() > deadline:
                break
            with contextlib.suppress(OSError):
                async with asyncio.timeout(PROBE_TIMEOUT):
                    return await self._connect(host, port)
            await asyncio.sleep(pause)
        raise StoreError(
            f"{cannot}: the port is in use by something that is not an aiocoll store. Stop that program, or choose "
            "another port (MASTER_PORT)."
        )

    async def _through(self, agent: Agent) -> JobStore:
        if notice := await agent.read():
            with contextlib.suppress(OSError, AuthError) if self._job.rank == 0 else contextlib.nullcontext():
                async with asyncio.timeout(PROBE_TIMEOUT):
                    found = await self._connect(*notice[:2])
                if found.store_id == notice[2]:
                    return found
                await found.close()
        if self._job.rank != 0:
            raise ConnectionRefusedError("rank 0 has not told torchrun's agent where it hosts the store")
        try:
            host = LOOPBACK if self._job.one_host else self._job.host
            bind_host = await bind_address(host)
        except OSError:  # the agent's store is on another machine
            host, bind_host = socket.gethostname(), None
        if advertise := self._job.reach.advertise:
            host, bind_host = advertise, chosen_interface()
        try:
            sock = self._job.reach.listen(bind_host)
        except OSError as error:
            raise StoreError(f"rank 0 cannot host the store: {error}") from error
        found = await self._host(host, sock)
        try:
            await agent.post(*found.address, found.store_id)
        except BaseException:
            await found.close()
            raise
        return found
