"""Reaches a job's store, or hosts it if that falls to this process."""

import asyncio
import contextlib
import errno
import socket

from .._base.values import name_ranks
from .._net.addresses import bind_address, show
from .._net.handshake import WrongServiceError
from .._net.reach import ADVICE, chosen_interface
from .._net.sockets import listen, pauses
from .._store.protocol import Host
from .._store.server import Server
from ..errors import AuthError, InitTimeoutError, StoreError
from .foreign_store import ForeignRendezvous, StoreAddress, choose_address
from .job_store import ANSWER_TIMEOUT, PROBE_TIMEOUT, JobStore, open_connection
from .launchers import JobAddress


class StoreFinder:
    def __init__(self, job: JobAddress) -> None:
        self._job = job
        self._is_port_taken = False  # when this process last tried to listen there

    async def attempt(self) -> JobStore:
        """Try once to reach or host the store. `OSError` means to try again. Cancelling leaves nothing open."""
        job = self._job
        if job.foreign_store is not None:
            return await self._through(job.foreign_store)
        if not job.may_host:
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

    def describe_wait(self, problem: str) -> str:
        """Say what this process is waiting for, given why its last attempt failed."""
        job = self._job
        if self._is_port_taken:
            return f"{self._port_in_use()} (it keeps trying)"
        host = "rank 0" if job.rank >= 0 else "another process"
        where = "" if job.foreign_store else f" at {show(job.host, job.port)}"
        return f"{job.who} is waiting for {host} or a launcher to host the store{where} ({problem})"

    async def failure(self, timeout: float, problem: str) -> InitTimeoutError:
        """Build the error that says why no attempt has succeeded."""
        job, missing = self._job, []
        if self._is_port_taken:
            return InitTimeoutError(f"{self._port_in_use()} (timeout {timeout:g} s)", [0])
        if job.foreign_store is None:
            host = "rank 0, which hosts it, has started" if job.rank >= 0 else "a job or a store has been started there"
            return InitTimeoutError(
                f"{job.who}: no store answered at {show(job.host, job.port)} within {timeout:g} s ({problem}). Check "
                f"that {host}, that this address leads to it, and that no firewall bars the port.",
                [0],
            )
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(ANSWER_TIMEOUT):
                if job.rank == 0 or not await job.foreign_store.read():
                    missing = await job.foreign_store.missing(job.size)
        if missing:
            return InitTimeoutError(f"{job.who}: {name_ranks(missing)} did not come within {timeout:g} s", missing)
        return InitTimeoutError(f"{job.who} cannot reach rank 0 within {timeout:g} s ({problem}). {ADVICE}", [0])

    async def _connect(self, host: str, port: int, server: Server | None = None) -> JobStore:
        return JobStore(await open_connection(host, port, self._job), server, self._job)

    async def _host(self, host: str, sock: socket.socket, restarted: bool) -> JobStore:
        server = Server(sock, self._job.credentials, Host.RANK, restarted=restarted)
        try:
            return await self._connect(host, server.port, server)
        except BaseException:
            await server.close()
            raise

    async def _host_or_share(self, bind_host: str | None) -> JobStore:
        host, port = self._job.host, self._job.port
        deadline = asyncio.get_running_loop().time() + PROBE_TIMEOUT
        was_last = is_stranger = False
        for pause in pauses():
            try:
                sock = listen(bind_host, port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise StoreError(self._cannot_host(str(error))) from error
            else:
                self._is_port_taken = False
                return await self._host(host, sock, restarted=True)
            self._is_port_taken = True
            if was_last:
                break
            was_last = asyncio.get_running_loop().time() > deadline  # a probe that outlasts it may have met a stall
            try:
                async with asyncio.timeout(PROBE_TIMEOUT):
                    return await self._connect(host, port)
            except OSError as error:
                is_stranger = isinstance(error, WrongServiceError)
            await asyncio.sleep(pause)
        if self._job.rank < 0 and not is_stranger:  # it may be the store of a process like this one, which is busy
            raise ConnectionError(self._port_in_use())
        raise StoreError(self._port_in_use())

    def _cannot_host(self, cause: str) -> str:
        return f"{self._job.who} cannot host the store at {show(self._job.host, self._job.port)}: {cause}"

    def _port_in_use(self) -> str:
        return self._cannot_host(
            "the port is in use by another program, or by a store that is frozen. Stop that, or choose another port "
            "with MASTER_PORT"
        )

    async def _through(self, foreign: ForeignRendezvous) -> JobStore:
        job = self._job
        try:
            return await self._follow(foreign)
        except (OSError, AuthError) as error:
            if job.rank != 0 and isinstance(error, AuthError):
                raise
            if job.rank >= 0:
                await foreign.sign_in(job.rank)
            if job.rank != 0:
                raise
        if (places := await foreign.places(job.size)) is None:
            raise ConnectionRefusedError("some ranks have not come")
        advertise = job.reach.advertise
        host, bind_host = (advertise, chosen_interface()) if advertise else await choose_address(places)
        try:
            sock = job.reach.listen(bind_host)
        except OSError as error:
            raise StoreError(f"rank 0 cannot host the store: {error}") from error
        found = await self._host(host, sock, restarted=False)
        try:
            await foreign.post(StoreAddress(*found.address, found.store_id), job.size)
        except BaseException:
            await found.close()
            raise
        return found

    async def _follow(self, foreign: ForeignRendezvous) -> JobStore:
        if (notice := await foreign.read()) is None:
            raise ConnectionRefusedError("rank 0 has not said where it hosts the store")
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                found = await self._connect(notice.host, notice.port)
        except OSError as error:
            raise ConnectionError(f"its store at {show(notice.host, notice.port)}: {error!r}") from error
        if found.store_id != notice.store_id:
            await found.close()
            raise ConnectionRefusedError("another job's store answers there")
        return found
