"""The store's requests about jobs, which it passes to the rules for ranks, pools and launchers. No I/O."""

from collections.abc import Iterable
from typing import Any

import msgspec

from .machines import Machines
from .protocol import MAX_REGISTRATION, NOTICE, OK, Client, ProtocolError
from .registrations import Application, ArbitrationRequest, Machine, Notice, PoolSeat, Registration, Seat


class Jobs:
    def __init__(self, store_id: str, return_time: float, restarted: bool) -> None:
        self._id = store_id
        self._machines = Machines(store_id, return_time, restarted, _notify)
        self.registry, self.pools = self._machines.registry, self._machines.pools
        self._returned: set[str] = set()

    @property
    def has_launchers(self) -> bool:
        return bool(self._machines)

    def scope_of(self, client: Client) -> str:
        """Return the name of the job whose keys a client uses."""
        name = self.registry.name_of(client)
        return client.scope if name is None else name

    def has_lost_keys(self, name: str) -> bool:
        """Whether that job began on another store."""
        return name in self._returned

    def handle(self, client: Client, request: list[Any], body: bytes) -> bytes:
        """Carry out a request, and return its reply. Raises `ProtocolError` if the request is malformed."""
        try:
            reply = self._dispatch(client, request, body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ProtocolError(f"a request is malformed: {error}") from None
        self._machines.brief()
        return msgspec.msgpack.encode(reply)

    def tick(self, elapsed: float) -> None:
        self.registry.tick(elapsed)
        self.pools.tick(elapsed)
        self._machines.tick()
        self._machines.brief()

    def disconnect(self, client: Client) -> None:
        self.registry.disconnect(client)
        self.pools.disconnect(client)
        self._machines.disconnect(client)
        self._machines.brief()

    def _dispatch(self, client: Client, request: list[Any], body: bytes) -> object:
        registry = self.registry
        match request:
            case ["register"] if len(body) <= MAX_REGISTRATION:
                self._register(client, msgspec.msgpack.decode(body, type=Registration))
            case ["renew"]:
                registry.renew(client)
                self._machines.renew(client)
                self.pools.renew(client)
                is_seated = registry.name_of(client) is not None or self.pools.name_of(client) is not None
                return is_seated or client in self._machines
            case ["release"]:
                registry.release(client)
                self.pools.release(client)
                self._machines.release(client)
            case ["announce"]:
                self.pools.announce()
            case ["pools"]:
                return {
                    name: {seat.number: seat.card for seat in self.pools.members(name)} for name in self.pools.names()
                }
            case ["scope", str() | None as name]:
                client.use_keys_of((registry.only_job() or "") if name is None else name)
            case ["obstacle", bool(give_up)]:
                return registry.obstacle(client, give_up)
            case ["appeal"]:
                return registry.rule(client, msgspec.msgpack.decode(body, type=ArbitrationRequest))
            case ["queue"]:
                registry.call_for_newcomers(self.scope_of(client))
                return [each.card for each in registry.queue(self.scope_of(client))]
            case ["jobs"]:
                return [self._describe(name) for name in sorted({*registry.names(), *self._machines.waiting()})]
            case ["members"]:
                return [seat.card for seat in registry.members(self.scope_of(client))]
            case _:
                raise ProtocolError("a request is malformed")
        return None

    def _register(self, client: Client, registration: Registration) -> None:
        match registration:
            case Application():
                self.registry.apply(client, registration)
            case Seat():
                client.use_keys_of(registration.charter.name)
                self.registry.seat(client, registration)
                if self.registry.name_of(client) == client.scope:
                    (self._returned.discard if registration.charter.store == self._id else self._returned.add)(
                        client.scope
                    )
            case PoolSeat():
                self.pools.seat(client, registration)
                client.use_keys_of(self.pools.name_of(client) or "")
            case Machine():
                client.use_keys_of(registration.name)
                self._machines.update(client, registration)

    def _describe(self, name: str) -> tuple[str, list[Any], list[Any], int]:
        members, applicants = self.registry.members(name), self.registry.applicants(name)
        machines = self._machines.waiting().get(name, 0)
        return name, [seat.card for seat in members], [lease.registration.card for lease in applicants], machines


def _notify(clients: Iterable[Client], notice: Notice) -> None:
    body = msgspec.msgpack.encode(notice)
    for client in clients:
        client.send([NOTICE, OK, None], body)
