"""A rank's hold on its job's store: first as one that waits to enter, and then as a member."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Sequence

import msgspec

from .._net.addresses import LOOPBACK, show
from .._net.messages import typed
from .._net.reach import chosen_interface
from .._store.client import Connection
from .._store.lease import Address, Lease
from .._store.protocol import Host
from .._store.registrations import (
    Application,
    ArbitrationRequest,
    Departure,
    JobIdentity,
    Notice,
    Obstacle,
    PoolChange,
    PoolSeat,
    Seat,
    Seated,
    Superseded,
)
from .._store.registry import seat_for
from .._store.server import Server
from .._store.store import Store
from ..errors import StoreError
from .launchers import JobAddress
from .peer import Peer

ANSWER_TIMEOUT = 2.0  # for the store or a newcomer to answer, where the job can go on without
PROBE_TIMEOUT = 3.0  # for whatever holds the port to prove itself a store, or to let go
_EVIDENCE_TIMEOUT, _APPEAL_EVERY = 1.0, 0.05  # for launchers to report that ranks have ended
_DEPARTURES_KEPT = 32  # from earlier groups, for a store that was away

_open_seats: set[str] = set()
os.register_at_fork(after_in_child=_open_seats.clear)


def open_seats() -> tuple[str, ...]:
    """Return the ids under which this process is a member of any job. The store may remember some that it has left."""
    return tuple(_open_seats.copy())


async def open_connection(host: str, port: int, job: JobAddress) -> Connection:
    """Connect to a store. One at our own advertised address is tried on this host first: NAT seldom leads back."""
    if host != job.reach.advertise:
        return await Connection.open(host, port, job.credentials)
    with contextlib.suppress(ConnectionError):
        return await Connection.open(host, port, job.credentials, via=chosen_interface() or LOOPBACK)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(PROBE_TIMEOUT):
            return await Connection.open(host, port, job.credentials)
    raise TimeoutError(f"{show(host, port)} does not answer")


class JobStore(Lease):
    """A rank's lease at the store. Used on one loop."""

    application: Application

    def __init__(self, connection: Connection, server: Server | None, job: JobAddress) -> None:
        connect = functools.partial(open_connection, *connection.address, job)
        super().__init__(connection, server, Address(connect, job.credentials, Host.RANK), self._take_notice)
        self.store = Store(self.client)
        self.answer: asyncio.Future[Notice] = asyncio.get_running_loop().create_future()  # to the application
        self.is_superseded = False
        self._on_superseded: Callable[[], None] = lambda: None
        self._on_pool_news: Callable[[Seated | PoolChange], None] = lambda _: None

    @property
    def store_id(self) -> str:
        return self.client.connection.hello.id

    @property
    def address(self) -> tuple[str, int]:
        return self.client.connection.address

    @property
    def is_arbiter(self) -> bool:
        """Whether the store is outside the job, and so may break a tie."""
        return self.client.connection.hello.host is not Host.RANK

    @property
    def name(self) -> str:
        """That of the job or the pool that this process is in."""
        match self.registration:
            case Seat(charter=JobIdentity(name=name)) | PoolSeat(name=str(name)):
                return name
        return ""

    @property
    def seat(self) -> Seat:
        assert isinstance(self.registration, Seat)
        return self.registration

    def apply(self, application: Application) -> None:
        self.application, self.is_superseded = application, False
        _open_seats.discard(application.id)
        self.keep_address(False)
        self.register(application)

    def take_seat(self, charter: JobIdentity, own: Peer, epoch: int = 0, tag: str | None = None) -> None:
        seat = seat_for(self.application, charter)
        self.is_superseded = False
        _open_seats.add(seat.id)
        tag = seat.tag if tag is None else tag
        self.register(msgspec.structs.replace(seat, card=msgspec.to_builtins(own), epoch=epoch, tag=tag))

    def move_to(self, epoch: int, departures: Sequence[Departure]) -> None:
        """Tell the store that the job has its next group, and who has left."""
        if isinstance(self.registration, Seat):
            latest = (*self.seat.departures[-_DEPARTURES_KEPT:], *departures)
            self.register(msgspec.structs.replace(self.seat, epoch=epoch, departures=latest, favoured=False))

    async def close(self) -> None:
        if isinstance(self.registration, Seat):
            _open_seats.discard(self.registration.id)
        await super().close()

    def when_superseded(self, callback: Callable[[], None]) -> None:
        self._on_superseded = callback

    def send_pool_news_to(self, callback: Callable[[Seated | PoolChange], None]) -> None:
        self._on_pool_news = callback

    async def confirm(self) -> None:
        """Wait until the store has taken this process's registration. Raises `OSError` if it does not."""
        with contextlib.suppress(StoreError):
            if await self.client.ask(["renew"], b"", ANSWER_TIMEOUT) and not self.is_superseded:
                return
        raise ConnectionError("the store is gone, or has given the job up")

    async def obstacle(self, give_up: bool) -> Obstacle | None:
        """Ask why this process is still waiting to enter. Returns None if the store does not say."""
        with contextlib.suppress(StoreError, OSError):
            answer: Obstacle | None = typed(
                await self.client.ask(["obstacle", give_up], b"", ANSWER_TIMEOUT), Obstacle | None
            )
            return answer
        return None

    async def appeal(self, appeal: ArbitrationRequest, timeout: float) -> bool:
        """Ask the store whether this side may go on. The answer is no unless it is reached within `timeout`."""
        if not appeal.is_tie and not all(appeal.missing.values()):
            return False
        loop, body, ruling = asyncio.get_running_loop(), msgspec.msgpack.encode(appeal), None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout) as limit:
                while ruling is None:
                    with contextlib.suppress(StoreError):
                        ruling = await self.client.ask(["appeal"], body, None)
                        limit.reschedule(min(limit.when() or 0, loop.time() + _EVIDENCE_TIMEOUT))
                    if ruling is None:
                        await asyncio.sleep(_APPEAL_EVERY)
        if ruling and isinstance(self.registration, Seat) and self.seat.epoch == appeal.epoch:
            self.register(msgspec.structs.replace(self.seat, favoured=True))
        return bool(ruling)

    def _take_notice(self, notice: Notice) -> None:
        if isinstance(notice, Seated | PoolChange):
            self._on_pool_news(notice)
        if not isinstance(notice, Superseded):
            if not self.answer.done():
                self.answer.set_result(notice)
        # A group that has never looked for newcomers makes no claim to the address.
        elif isinstance(self.registration, Seat) and notice.family == self.seat.charter.family and self.keeps_address:
            self.is_superseded = True
            self._on_superseded()
