"""Brings a job's ranks together at the store, where each tells the others how to reach it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import msgspec

from .._base import log
from .._base.values import finite, name_ranks, printable
from .._diagnostics.diagnosis import raised
from .._net.addresses import LOOPBACK, is_loopback, show
from .._net.messages import typed
from .._net.reach import chosen_interface
from .._net.sockets import pauses
from .._store.client import StoreClient
from .._store.protocol import MEETING
from ..errors import AbortedError, InitTimeoutError, StoreError
from .job_store import JobStore, StoreFinder
from .launchers import JobAddress
from .peer import Peer, read_roster

Listen: TypeAlias = Callable[[str | None], Peer]

REPORT_AFTER = 10.0  # seconds until a waiting rank first says so; the interval then doubles, up to two minutes
FAILURE_STAY = 2.0  # for which a rank that cannot listen waits to tell the others so
RIVAL_GRACE = 1.0  # for the last job's holder of our rank to leave


class _Arrival(NamedTuple):
    peer: Peer | str  # or why the rank could not listen
    store_host: str  # the address by which it reached the store


async def meet(job: JobAddress, timeout: float, listen: Listen) -> tuple[JobStore, list[Peer]]:
    """Wait for all ranks, and return them in rank order. Cancelling withdraws and leaves nothing open.

    `listen(bind_host)` opens this rank's listener, on all interfaces for None. It is called again on a retry.
    """
    search = _Search(job, timeout)
    while True:
        job_store = await search.reach()
        try:
            peers = await _exchange(job_store, search, listen)
            if peers is not None:
                with contextlib.suppress(StoreError):  # the job has formed, and can outlive its store
                    await job_store.enlist(peers[job.rank])
                return job_store, peers
        except BaseException:
            await job_store.close()
            raise
        await job_store.close()


async def visit(job: JobAddress, timeout: float, listen: Listen) -> tuple[JobStore, Peer]:
    """Reach a running job's store as a newcomer, and return this process as a peer. Cancelling leaves nothing open."""
    job_store = await _Search(dataclasses.replace(job, rank=-1), timeout).reach()
    try:
        bind_host = _bind_host(job_store, job)
        address = job.reach.advertise or bind_host or job_store.client.connection.hello.reached_at or LOOPBACK
        return job_store, listen(bind_host).replace(address=address, newcomer=True)
    except BaseException:
        await job_store.close()
        raise


def report_intervals() -> Iterator[float]:
    interval = REPORT_AFTER
    while True:
        yield interval
        interval = min(2 * interval, 120.0)


class _Search:
    """Retries until a store answers, under one deadline however often it is lost again."""

    def __init__(self, job: JobAddress, timeout: float) -> None:
        self.job, self.timeout = job, timeout
        self.who = f"rank {job.rank}" if job.rank >= 0 else "a newcomer"
        self._finder = StoreFinder(job)
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + timeout

    def remaining(self) -> float:
        return max(0.0, self._deadline - self._loop.time())

    async def reach(self) -> JobStore:
        where, problem = show(self.job.host, self.job.port), "no answer"

        async def report() -> None:
            for interval in report_intervals():
                await asyncio.sleep(interval)
                log.warning(
                    "%s is waiting for rank 0 or a launcher to host the store at %s (%s)", self.who, where, problem
                )

        reporter = self._loop.create_task(report())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(finite(self._deadline)):
                    for pause in pauses():
                        try:
                            return await self._finder.attempt()
                        except OSError as error:
                            problem = str(error)
                        await asyncio.sleep(pause)
        finally:
            reporter.cancel()
        raise InitTimeoutError(
            f"{self.who}: no store answered at {where} within {self.timeout:g} s ({problem}). Check that rank 0, "
            "which hosts it, has started, that this address leads to it, and that no firewall bars the port.",
            [0],
        )


def _bind_host(job_store: JobStore, job: JobAddress) -> str | None:
    if (interface := chosen_interface()) or job.reach.advertise:  # which may lead to any interface
        return interface
    connection = job_store.client.connection
    # On the store's own machine the way to it may be loopback, which says nothing of how other machines get here.
    return None if is_loopback(connection.local_host) and connection.hello.exposed else connection.local_host


async def _exchange(job_store: JobStore, search: _Search, listen: Listen) -> list[Peer] | None:
    """All the peers; None if the store went away first, as the last job's does when it closes."""
    client, job = job_store.client, search.job
    try:
        bind_host = _bind_host(job_store, job)
        own = listen(bind_host).replace(id=job.rank, address=job.reach.advertise or bind_host or "")
    except Exception as error:
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(min(FAILURE_STAY, search.remaining())):
                await client.gather(MEETING, job.rank, job.size, _Arrival(raised(error), ""), None)
        raise
    arrival = msgspec.to_builtins(_Arrival(own, client.connection.remote_host))
    gather = asyncio.create_task(client.gather(MEETING, job.rank, job.size, arrival, search.remaining()))
    watch = asyncio.create_task(_watch(client, own))
    try:
        await asyncio.wait([gather, watch], return_when=asyncio.FIRST_COMPLETED)
        arrivals = typed((gather if gather.done() else watch).result(), list[_Arrival])
    except InitTimeoutError as error:
        raise InitTimeoutError(
            f"{search.who}: {name_ranks(error.missing)} of {job.size} never came to the store at "
            f"{show(*job_store.address)} (timeout {search.timeout:g} s). Check that every rank has started, and "
            "uses this address.",
            error.missing,
        ) from None
    except TimeoutError as error:
        raise InitTimeoutError(f"{search.who}: {error}", [0]) from None
    except StoreError:
        if client.closed:
            return None
        raise
    finally:
        gather.cancel()
        watch.cancel()
        await asyncio.gather(gather, watch, return_exceptions=True)
    store_host = next((each.store_host for each in arrivals if not is_loopback(each.store_host)), LOOPBACK)
    peers = []
    for rank, (peer, _) in enumerate(arrivals):
        if isinstance(peer, str):
            raise AbortedError(rank, printable(peer))
        peers.append(peer.replace(address=peer.address or store_host))
    return peers


async def _watch(client: StoreClient, own: Peer) -> Any:
    """Runs while this rank waits for the others: raises if its rank is taken, and otherwise logs who is late."""
    await asyncio.sleep(RIVAL_GRACE)
    for other in await read_roster(client):
        elsewhere = (other.host, other.pid, other.process) != (own.host, own.pid, own.process)
        if other.id == own.id and not other.newcomer and elsewhere:
            raise StoreError(
                f"two processes claim rank {own.id}: pid {other.pid} on {printable(other.host)} holds it "
                f"in a job that has already formed at {show(*client.connection.address)}. Give each process a rank of "
                "its own, and each job an address of its own."
            )
    for interval in report_intervals():
        await asyncio.sleep(interval)
        if missing := await client.missing(MEETING):
            log.warning("rank %d is waiting for %s to call init", own.id, name_ranks(missing))
