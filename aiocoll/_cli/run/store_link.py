"""A launcher's hold on the job's store, where it meets the other machines and hears what becomes of its ranks."""

import contextlib
import functools
import os
import secrets
import socket
import sys
from collections.abc import Callable

import msgspec

from ..._base.values import printable
from ..._model.spec import hex_digest
from ..._net.addresses import LOOPBACK, bind_address, show
from ..._net.credentials import Credentials, find_credentials
from ..._net.reach import chosen_interface, find_reach
from ..._net.sockets import Retries, listen, reserve
from ..._net.token_file import NoHomeError
from ..._store.client import Connection
from ..._store.lease import Address, Lease
from ..._store.protocol import Host, encode
from ..._store.registrations import Briefing, JobOutcome, Machine, Notice, Phase, Refused, Round
from ..._store.server import Server
from ...errors import AuthError, StoreError
from .settings import Settings

_TERM = 30.0  # as the ranks' default `peer_timeout`


class StoreLink:
    """A launcher's connection to the store. It calls `on_news` whenever `briefing` or `refusal` changes."""

    def __init__(self, settings: Settings, on_news: Callable[[], None]) -> None:
        self._settings, self._on_news = settings, on_news
        self._credentials, self._reach = _credentials(settings), find_reach()
        self.id, self.briefing = secrets.token_hex(8), Briefing()
        self.outcome = JobOutcome.UNKNOWN  # which a restarted store has forgotten
        self.refusal: StoreError | None = None
        self.retries = Retries()  # while it has yet to reach the store
        self._lease: Lease | None = None
        self._reserved: socket.socket | None = None

    @property
    def in_touch(self) -> bool:
        return self._lease is not None and self._lease.in_touch

    async def open(self) -> None:
        """Reach or host the store, retrying until it answers, and register there. Cancelling leaves nothing open."""
        settings = self._settings
        try:
            self._reserved = reserve((settings.store and self._reach.ports) or [settings.master_port])
        except OSError as error:
            raise StoreError(f"no port is free for MASTER_PORT: {error}") from None
        self._lease = await self.retries.until_success(self._reach_store)
        connection = self._lease.client.connection
        self.address = connection.address
        machine = Machine(
            id=self.id,
            term=_TERM,
            name=settings.job,
            command=hex_digest(settings.program),
            may_restart=settings.max_restarts > 0,
            ranks=settings.size,
            min_nodes=settings.min_nodes,
            max_nodes=settings.max_nodes,
            node_rank=settings.node_rank,
            host=(settings.store and (self._reach.advertise or chosen_interface())) or connection.local_host,
            master_port=self._reserved.getsockname()[1],
        )
        self._lease.keep_address()
        self._lease.register(machine)

    def report(self, phase: Phase, round: Round | None, started: int, alive: list[int]) -> None:
        self._update(phase=phase, round=round, started=started, alive=tuple(alive))

    def set(self, key: str, value: object) -> None:
        if self._lease is not None:
            self._lease.client.connection.notify(["set", key], encode(value))

    def seen_from_here(self, round: Round) -> Round:
        """Return the round with an address for its master that this machine can reach."""
        assert self._lease is not None
        return round._replace(master_host=self._lease.client.connection.seen_from_here(round.master_host))

    async def close(self) -> None:
        if self._reserved is not None:
            self._reserved.close()
        if self._lease is not None:
            await self._lease.close()

    async def _reach_store(self) -> Lease:
        server = await self._host()
        host, port = self._settings.store or (LOOPBACK, server.port if server else 0)
        address = Address(
            functools.partial(Connection.open, host, port, self._credentials), self._credentials, Host.LAUNCHER
        )
        try:
            return Lease(await address.connect(), server, address, self._take_notice)
        except BaseException:
            if server is not None:
                await server.close()
            raise

    async def _host(self) -> Server | None:
        settings = self._settings
        if settings.store is None:
            try:
                return Server(listen(LOOPBACK, settings.port), self._credentials, Host.LAUNCHER, restarted=False)
            except OSError as error:
                raise StoreError(
                    f"cannot host the store on port {settings.port}: {error}. Choose another --port."
                ) from None
        host, port = settings.store
        with contextlib.suppress(OSError):  # the address is another machine's, or a store is there
            bind_host = chosen_interface() if host == self._reach.advertise else await bind_address(host)
            return Server(listen(bind_host, port), self._credentials, Host.LAUNCHER, restarted=True)
        return None

    def _update(self, **changes: object) -> None:
        if self._lease is not None and self._lease.registration is not None:
            self._lease.register(msgspec.structs.replace(self._lease.registration, **changes))

    def _take_notice(self, notice: Notice) -> None:
        if isinstance(notice, Briefing):
            if notice.is_ending != self.briefing.is_ending:
                self._update(is_ending=notice.is_ending)
            self.briefing, self.outcome = notice, self.outcome or notice.outcome
        elif isinstance(notice, Refused) and self._lease is not None:
            self.refusal = StoreError(f"refused at {show(*self.address)}: {printable(notice.reason)}")
            self._lease.register(None)
        self._on_news()


def _credentials(settings: Settings) -> Credentials:
    try:
        return find_credentials()
    except AuthError as error:
        if settings.store:
            raise
        if not isinstance(error, NoHomeError):
            print(f"aiocoll run: this run gets a token of its own, since {error}", file=sys.stderr)
    os.environ["AIOCOLL_TOKEN"] = secrets.token_hex(32)  # only its own ranks need one
    return find_credentials()
