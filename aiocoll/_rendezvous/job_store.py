"""A rank's hold on its job's store: finding it, hosting it, and moving to the next."""

import asyncio
import contextlib
import errno
import socket

from .._net.addresses import LOOPBACK, bind_address, is_loopback, show
from .._net.handshake import listen
from .._store.client import Connection, Store, pauses
from .._store.server import Server
from ..errors import AuthError, StoreError
from .launchers import Target
from .torchrun import Agent

LINGER = 5.0
PROBE_TIMEOUT = 3.0  # for whatever holds the port to prove itself a store, or to let go


class Venue:
    """`store` stays the same object when the job moves to another server. Used on one loop."""

    def __init__(self, connection: Connection, server: Server | None, token: str | None) -> None:
        self.store = Store(connection)
        self.choosing = asyncio.Lock()  # groups that recover together choose their stores in turn
        self.jobs_store_id = self.store_id
        self._server, self._token = server, token
        self._first_host, self._first_port = connection.remote_host, connection.address[1]

    @property
    def store_id(self) -> str:
        return str(self.store._connection.hello["id"])

    @property
    def hosting(self) -> bool:
        return self._server is not None

    @property
    def address(self) -> tuple[str, int]:
        return self.store._connection.address

    async def host_next(self, bind_host: str | None) -> None:
        """Start a new store here, and move to it. Cancelling stops it again."""
        try:
            sock = listen(bind_host, 0)
        except OSError as error:
            raise StoreError(f"cannot host the next store on {bind_host or 'all interfaces'}: {error}") from error
        server = Server(sock, self._token)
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
        """Go over to another store, taking this rank's card along. Calls that wait on the old one fail.

        If this fails with `StoreError` or is cancelled, it may be called again.
        """
        await self._move(host, port, None)

    async def _move(self, host: str, port: int, server: Server | None) -> None:
        try:
            connection = await Connection.open(host, port, self._token)
        except OSError as error:
            raise StoreError(f"cannot reach the next store at {show(host, port)}: {error}") from error
        self.store._connection.close()
        self.store._connection = connection
        if self._server is None or self._server.id != self.store_id:
            old, self._server = self._server, server
            if old is not None:
                await old.close()
        if self.store._card is not None:
            await self.store._enlist(self.store._card)

    async def close(self) -> None:
        """Disconnect, and stop a hosted store once others are done with it. Cancelling stops it at once."""
        self.store._connection.close()
        server, self._server = self._server, None
        if server is not None:
            await server.close(LINGER)


class Finder:
    """Makes attempts to reach a target's store, or to host it if that falls to this rank."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._agent = Agent(target.host, target.port) if target.behind_agent else None

    async def attempt(self) -> Venue:
        """`OSError` means that another attempt may succeed. Cancelling leaves nothing open."""
        target = self._target
        if self._agent is not None:
            return await self._through(self._agent)
        if target.rank != 0 and not target.first_on_node:
            return await self._connect(target.host, target.port)
        try:
            bind_host = await bind_address(target.host, one_host=target.one_host)
        except OSError as foreign:
            try:
                return await self._connect(target.host, target.port)
            except OSError as error:
                if target.rank != 0:
                    raise
                advice = f"if nothing hosts one there, set MASTER_ADDR to rank 0's host, {socket.gethostname()}"
                raise OSError(f"{error}; and rank 0 cannot host it, because {foreign}: {advice}") from error
        return await self._host_or_share(bind_host)

    async def _connect(self, host: str, port: int, server: Server | None = None) -> Venue:
        return Venue(await Connection.open(host, port, self._target.token), server, self._target.token)

    async def _host(self, host: str, sock: socket.socket) -> Venue:
        server = Server(sock, self._target.token)
        try:
            return await self._connect(host, server.port, server)
        except BaseException:
            await server.close()
            raise

    async def _host_or_share(self, bind_host: str | None) -> Venue:
        host, port = self._target.host, self._target.port
        cannot = f"rank {self._target.rank} cannot host the store at {show(host, port)}"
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

    async def _through(self, agent: Agent) -> Venue:
        if notice := await agent.read():
            with contextlib.suppress(OSError, AuthError) if self._target.rank == 0 else contextlib.nullcontext():
                async with asyncio.timeout(PROBE_TIMEOUT):
                    venue = await self._connect(*notice[:2])
                if venue.store_id == notice[2]:
                    return venue
                await venue.close()
        if self._target.rank != 0:
            raise ConnectionRefusedError("rank 0 has not told torchrun's agent where it hosts the store")
        try:
            host = LOOPBACK if self._target.one_host else self._target.host
            bind_host = await bind_address(host)
        except OSError:  # the agent's store is on another machine
            host, bind_host = socket.gethostname(), None
        venue = await self._host(host, listen(bind_host, 0))
        try:
            await agent.post(*venue.address, venue.store_id)
        except BaseException:
            await venue.close()
            raise
        return venue
