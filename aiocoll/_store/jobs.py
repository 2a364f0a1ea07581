"""The store's requests about jobs, which it passes to the rules for ranks and for launchers. No I/O."""

from collections.abc import Iterable
from typing import Any

import msgspec

from .machines import Machines
from .protocol import MAX_STANDING, NOTICE, OK, Client, ProtocolError
from .standings import Appeal, Application, Machine, Notice, Seat, Standing


class Jobs:
    def __init__(self, store_id: str, return_time: float, restarted: bool) -> None:
        self._id = store_id
        self._machines = Machines(store_id, return_time, restarted, _tell)
        self.registry = self._machines.registry
        self._returned: set[str] = set()

    @property
    def has_launchers(self) -> bool:
        return bool(self._machines)

    def scope_of(self, client: Client) -> str:
        """The name of the job whose keys it uses."""
        name = self.registry.name_of(client)
        return client.scope if name is None else name

    def has_lost_keys(self, name: str) -> bool:
        """Whether that job began on another store."""
        return name in self._returned

    def handle(self, client: Client, request: list[Any], body: bytes) -> bytes:
        """The reply. Raises `ProtocolError` if the request is malformed."""
        try:
            reply = self._dispatch(client, request, body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ProtocolError(f"a request is malformed: {error}") from None
        self._machines.brief()
        return msgspec.msgpack.encode(reply)

    def tick(self, elapsed: float) -> None:
        self.registry.tick(elapsed)
        self._machines.tick()
        self._machines.brief()

    def disconnect(self, client: Client) -> None:
        self.registry.disconnect(client)
        self._machines.disconnect(client)
        self._machines.brief()

    def _dispatch(self, client: Client, request: list[Any], body: bytes) -> object:
        registry = self.registry
        match request:
            case ["stand"] if len(body) <= MAX_STANDING:
                self._stand(client, msgspec.msgpack.decode(body, type=Standing))
            case ["renew"]:
                registry.renew(client)
                self._machines.renew(client)
                return registry.name_of(client) is not None or client in self._machines
            case ["release"]:
                registry.release(client)
                self._machines.release(client)
            case ["scope", str() | None as name]:
                client.use_keys_of((registry.only_job() or "") if name is None else name)
            case ["obstacle", bool(give_up)]:
                return registry.obstacle(client, give_up)
            case ["appeal"]:
                return registry.rule(client, msgspec.msgpack.decode(body, type=Appeal))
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

    def _stand(self, client: Client, standing: Standing) -> None:
        match standing:
            case Application():
                self.registry.apply(client, standing)
            case Seat():
                client.use_keys_of(standing.charter.name)
                self.registry.seat(client, standing)
                if self.registry.name_of(client) == client.scope:
                    (self._returned.discard if standing.charter.store == self._id else self._returned.add)(client.scope)
            case Machine():
                client.use_keys_of(standing.name)
                self._machines.update(client, standing)

    def _describe(self, name: str) -> tuple[str, list[Any], list[Any], int]:
        members, applicants = self.registry.members(name), self.registry.applicants(name)
        machines = self._machines.waiting().get(name, 0)
        return name, [seat.card for seat in members], [lease.standing.card for lease in applicants], machines


def _tell(clients: Iterable[Client], notice: Notice) -> None:
    body = msgspec.msgpack.encode(notice)
    for client in clients:
        client.send([NOTICE, OK, None], body)
