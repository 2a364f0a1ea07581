"""The ways in at the store. A process applies to a job, and then founds it or is admitted; a pool takes it at once."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgspec

from .._base import log
from .._base.machine import process_id
from .._base.values import finite, printable
from .._diagnostics.diagnosis import raised
from .._model.spec import hex_digest
from .._net.addresses import LOOPBACK, is_loopback, show
from .._net.messages import typed
from .._net.reach import chosen_interface
from .._net.sockets import Retries
from .._store.lease import SHORTEST_TERM
from .._store.registrations import (
    Application,
    EntryMode,
    Finished,
    Founded,
    GivenUp,
    Obstacle,
    PoolChange,
    PoolSeat,
    Refused,
    Seated,
    Slot,
)
from ..errors import AbortedError, InitTimeoutError, JobFinishedError, StoreError
from .job_store import JobStore, open_seats
from .launchers import JobAddress
from .obstacles import describe
from .peer import Peer
from .store_finder import StoreFinder

Listen: TypeAlias = Callable[[JobStore, str | None], Peer]

REPORT_AFTER = 10.0  # seconds until a waiting rank first says so; the interval then doubles, up to two minutes
FAILURE_LINGER = 2.0  # for which a rank that cannot listen waits to tell the others so


class Joiner(Protocol):
    """The part of a process that gets it into a running job."""

    async def be_admitted(self, job_store: JobStore, own: Peer) -> None: ...

    def has_made_progress(self) -> bool:
        """Whether more of the job's state has come since this was last asked, so that it should wait longer."""


class Founding(NamedTuple):
    peers: list[Peer]  # by rank
    rank: int


async def meet(
    job: JobAddress, timeout: float, listen: Listen, joiner: Joiner | None = None
) -> tuple[JobStore, Founding | None]:
    """Wait until the store has this process found the job, or until `joiner` is admitted, which gives None.

    `listen(job_store, bind_host)` opens this rank's listener, on all interfaces for None. Both are used again if the
    store is lost meanwhile. Cancelling withdraws and leaves nothing open.
    """
    search = _Search(job, timeout)
    while True:
        job_store = await search.reach()
        try:
            with contextlib.suppress(_StoreLostError):
                return job_store, await _apply(job_store, search, listen, joiner)
        except BaseException:
            await job_store.close()
            raise
        await job_store.close()


async def take_pool_seat(
    job: JobAddress, timeout: float, listen: Listen, on_news: Callable[[Peer, Seated | PoolChange], None]
) -> None:
    """Enter a pool, and stay in it until the `JobStore` that `listen` is given closes. `on_news` gets its own card."""
    search = _Search(job, timeout)
    job_store = await search.reach()
    own = _listen(job_store, job, listen)
    term = max(own.peer_timeout, SHORTEST_TERM)
    seat = PoolSeat(id=own.local_name, term=term, card=msgspec.to_builtins(own), name=job.name, tag=job.tag)

    def hear(news: Seated | PoolChange) -> None:
        if isinstance(news, Seated):
            job_store.amend(msgspec.structs.replace(seat, name=news.name, number=news.number))
        on_news(own, news)

    job_store.send_pool_news_to(hear)
    job_store.keep_address()
    job_store.register(seat)
    if not (await asyncio.wait([job_store.answer], timeout=finite(search.remaining())))[0]:
        raise search.timed_out(job_store, None)
    if isinstance(answer := job_store.answer.result(), Refused):
        raise _refusal(job_store, job, answer)


def report_intervals() -> Iterator[float]:
    interval = REPORT_AFTER
    while True:
        yield interval
        interval = min(2 * interval, 120.0)


class _StoreLostError(Exception):
    """The store went away, as the last job's does when that closes."""


class _Search:
    """Retries until a store answers, under one deadline however often it is lost again."""

    def __init__(self, job: JobAddress, timeout: float) -> None:
        self.job, self.timeout = job, timeout
        self._finder = StoreFinder(job)
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + timeout

    def remaining(self) -> float:
        return max(0.0, self._deadline - self._loop.time())

    async def reach(self) -> JobStore:
        retries = Retries()

        async def report() -> None:
            for interval in report_intervals():
                await asyncio.sleep(interval)
                log.warning("%s", self._finder.describe_wait(retries.problem))

        reporter = self._loop.create_task(report())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(finite(self._deadline)):
                    return await retries.until_success(self._finder.attempt)
        finally:
            reporter.cancel()
        raise await self._finder.failure(self.timeout, retries.problem)

    def timed_out(self, job_store: JobStore, obstacle: Obstacle | None) -> InitTimeoutError:
        where = show(*job_store.address)
        if obstacle is None:
            return InitTimeoutError(f"{self.job.who}: the store at {where} did not answer in {self.timeout:g} s", [0])
        cause, advice = describe(obstacle, self.job, where)
        missing = () if obstacle.members else obstacle.missing
        return InitTimeoutError(f"{self.job.who}: {cause} (timeout {self.timeout:g} s). {advice}", missing)


def _bind_host(job_store: JobStore, job: JobAddress) -> str | None:
    if (interface := chosen_interface()) or job.reach.advertise:  # which may lead to any interface
        return interface
    connection = job_store.client.connection
    # On the store's own machine the way to it may be loopback, which says nothing of how other machines get here.
    return None if is_loopback(connection.local_host) and connection.hello.exposed else connection.local_host


def _listen(job_store: JobStore, job: JobAddress, listen: Listen) -> Peer:
    bind_host, store_host = _bind_host(job_store, job), job_store.client.connection.remote_host
    address = job.reach.advertise or bind_host or ""
    own = listen(job_store, bind_host).replace(address=address, store_host=store_host, tag=job.tag)
    return own.replace(place=job.place, is_catching_up=job.catches_up)


def _refusal(job_store: JobStore, job: JobAddress, refused: Refused) -> StoreError:
    return StoreError(f"{job.who} is refused at {show(*job_store.address)}: {printable(refused.reason)}.")


def _application(job: JobAddress, id: str, term: float, card: object) -> Application:
    return Application(
        id=id,
        term=max(term, SHORTEST_TERM),
        card=card,
        name=job.name,
        way=job.way,
        slot=Slot(job.rank, job.size, hex_digest(sys.argv[1:])) if job.rank >= 0 else None,
        start_size=job.start_size,
        open_seats=open_seats(),
        tag=job.tag,
        place=job.place,
        is_veteran=job.is_veteran,
    )


async def _apply(job_store: JobStore, search: _Search, listen: Listen, joiner: Joiner | None) -> Founding | None:
    job = search.job
    try:
        own = _listen(job_store, job, listen)
    except Exception as error:
        if job.rank >= 0:
            failure = _application(job, f"failed-{process_id()}-{job.rank}", FAILURE_LINGER, raised(error))
            job_store.apply(msgspec.structs.replace(failure, way=EntryMode.FOUND))
            await asyncio.wait([job_store.answer], timeout=min(FAILURE_LINGER, search.remaining()))
        raise
    job_store.apply(_application(job, own.local_name, own.peer_timeout, msgspec.to_builtins(own)))
    stranded, reporter = asyncio.create_task(job_store.until_stranded()), asyncio.create_task(_report(job_store, job))
    admission = [asyncio.create_task(joiner.be_admitted(job_store, own))] if joiner else []
    try:
        outcomes: list[asyncio.Future[Any]] = [job_store.answer, stranded, *admission]
        limit = search.remaining()
        while not (await asyncio.wait(outcomes, timeout=finite(limit), return_when=asyncio.FIRST_COMPLETED))[0]:
            if not (joiner and joiner.has_made_progress()):
                break
            limit = search.timeout
        obstacle = None if any(each.done() for each in outcomes) else await job_store.obstacle(give_up=True)
        if admission and admission[0].done():
            return admission[0].result()
        if stranded.done() and not job_store.answer.done():
            raise _StoreLostError
    finally:
        for task in (stranded, reporter, *admission):
            task.cancel()
        await asyncio.gather(stranded, reporter, *admission, return_exceptions=True)
    match job_store.answer.result() if job_store.answer.done() else None:
        case Founded() as founded:
            return _found(job_store, founded, own)
        case Refused() as refused:
            raise _refusal(job_store, job, refused)
        case Finished():
            raise JobFinishedError(
                f"job {job.name!r} has finished, and this process is too late for it. If it is meant for another run, "
                "submit it once the last has finished, or give each run a name of its own with job=."
            )
        case GivenUp(obstacle=obstacle):
            pass
    raise search.timed_out(job_store, obstacle)


def _found(job_store: JobStore, founded: Founded, own: Peer) -> Founding:
    cards: list[Peer | str] = typed(founded.cards, list[Peer | str])
    peers = []
    for rank, card in enumerate(cards):
        if isinstance(card, str):
            raise AbortedError(rank, printable(card))
        peers.append(card)
    store_host = next((peer.store_host for peer in peers if not is_loopback(peer.store_host)), LOOPBACK)
    peers = [peer.replace(id=rank, address=peer.address or store_host) for rank, peer in enumerate(peers)]
    rank = [peer.local_name for peer in peers].index(own.local_name)
    job_store.take_seat(founded.charter, peers[rank])
    return Founding(peers, rank)


async def _report(job_store: JobStore, job: JobAddress) -> None:
    for interval in report_intervals():
        await asyncio.sleep(interval)
        if (obstacle := await job_store.obstacle(give_up=False)) and not (obstacle.members and obstacle.is_queued):
            cause, advice = describe(obstacle, job, show(*job_store.address))
            log.warning("%s is waiting, since so far %s. %s", job.who, cause, advice)
