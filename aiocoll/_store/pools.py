"""Keeps each pool's list of members, and tells them how it changes. No I/O.

A member is in its pool while it renews its lease. One that has lost that gets a new id when it comes back, so an id
comes and leaves once. Ids are the store's time in microseconds, which spares a restarted store from knowing the last.
"""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from .._base.values import MAX_RANKS
from .registrations import TOPIC_MARK, Departure, PoolChange, PoolSeat, Refused, Seated
from .registry import LeaseRecord, Notify, Observer

_LONGEST_SETTLING = 600.0


@dataclass(eq=False)
class _Pool:
    leases: dict[int, LeaseRecord[PoolSeat]] = field(default_factory=dict)  # by the member's id
    # What the members have yet to be told.
    came: dict[int, object] = field(default_factory=dict)
    left: list[int] = field(default_factory=list)


class Pools:
    """The pools at one store. Time passes only by `tick`, and news goes out only by `announce`, many changes at once.

    A store that is `restarted` lets members keep their ids for as long as one of them may be silent.
    """

    def __init__(self, return_time: float, restarted: bool, notify: Notify, observer: Observer) -> None:
        self._return_time, self._notify, self._observer = return_time, notify, observer
        self._now, self._settles_at, self._is_settled = 0.0, return_time, not restarted
        self._pools: dict[str, _Pool] = {}
        self._by_client: dict[Hashable, LeaseRecord[PoolSeat]] = {}
        self._with_news: set[str] = set()
        self._latest = 0
        self._spent: set[int] = set()  # the ids that have left, until it has settled

    def names(self) -> list[str]:
        return sorted(self._pools)

    def name_of(self, client: Hashable) -> str | None:
        return self._by_client[client].registration.name if client in self._by_client else None

    def members(self, name: str) -> list[PoolSeat]:
        return [lease.registration for lease in self._pools.get(name, _Pool()).leases.values()]

    def is_running(self, name: str) -> bool:
        return name in self._pools

    def audience(self) -> int:
        """Return how many members have news to hear."""
        return sum(len(self._pools[name].leases) for name in self._with_news)

    def seat(self, client: Hashable, seat: PoolSeat) -> None:
        """Register a member that comes, or comes back."""
        names = [name for name in self.names() if TOPIC_MARK not in name]
        if seat.name is None and len(names) > 1 and "" not in names:
            reason = f"the store has several pools: {', '.join(map(repr, names))}. Say which, with job= or AIOCOLL_JOB"
            return self._notify([client], Refused(reason=reason))
        name = min(names, default="") if seat.name is None else seat.name
        pool = self._pools.get(name, _Pool())
        earlier = self._by_client.get(client) or pool.leases.get(seat.number or 0)
        if earlier and (earlier.registration.id, earlier.registration.name) == (seat.id, name):
            del self._by_client[earlier.client]  # perhaps a connection that it has given up
            number = earlier.registration.number or 0
        elif len(pool.leases) >= MAX_RANKS:
            return self._notify([client], Refused(reason=f"the pool has {MAX_RANKS} members, which is the limit"))
        else:
            self.release(client)
            number = self._number_for(seat, pool)
            pool.came[number] = seat.card
            self._with_news.add(name)
        seat = replace(seat, name=name, number=number)
        lease = LeaseRecord(client, seat, self._now, self._now, self._now + seat.term)
        pool.leases[number] = self._by_client[client] = lease
        if name not in self._pools:
            self._pools[name] = pool
            self._observer.on_job_change(name)
        cards = {number: each.registration.card for number, each in pool.leases.items()}
        members = PoolChange(came=cards, left=[], is_settled=self._is_settled)
        self._notify([client], Seated(name=name, number=number, members=members))
        self._observer.on_member(seat)

    def renew(self, client: Hashable) -> None:
        if lease := self._by_client.get(client):
            lease.renew(self._now)

    def disconnect(self, client: Hashable) -> None:
        """Note a closed connection. A member stays for a moment, since after a reset it comes back at once."""
        if lease := self._by_client.get(client):
            lease.disconnect(self._now + self._return_time)

    def doubtful(self) -> Iterator[LeaseRecord[PoolSeat]]:
        """List the members that are disconnected, or have let half of their lease pass."""
        for lease in self._by_client.values():
            if not lease.connected or lease.expires - self._now < lease.registration.term / 2:
                yield lease

    def lose(self, client: Hashable) -> None:
        """Drop a member that is dead or silent."""
        if lease := self._by_client.get(client):
            self.release(client)
            self._observer.on_departure(Departure(lease.registration.id, lease.registration.tag, lease.connected))

    def release(self, client: Hashable) -> None:
        if (lease := self._by_client.pop(client, None)) is None:
            return
        name, number = lease.registration.name or "", lease.registration.number or 0
        pool = self._pools[name]
        del pool.leases[number]
        pool.left.append(number)
        self._with_news.add(name)
        if not self._is_settled:
            self._spent.add(number)
        if not pool.leases:
            del self._pools[name]
            self._with_news.remove(name)
            self._observer.on_job_change(name)

    def tick(self, elapsed: float) -> None:
        self._now += elapsed
        for client in [client for client, lease in self._by_client.items() if lease.expires <= self._now]:
            self.lose(client)
        if not self._is_settled and self._now >= self._settles_at:
            self._is_settled, self._spent = True, set()
            self._with_news.update(self._pools)

    def announce(self) -> None:
        while self._with_news:
            pool = self._pools[self._with_news.pop()]
            change = PoolChange(came=pool.came, left=pool.left, is_settled=self._is_settled)
            pool.came, pool.left = {}, []
            self._notify([lease.client for lease in pool.leases.values()], change)

    def _number_for(self, seat: PoolSeat, pool: _Pool) -> int:
        if seat.number and not (self._is_settled or seat.number in self._spent or seat.number in pool.leases):
            self._settles_at = max(self._settles_at, self._now + self._return_time, min(seat.term, _LONGEST_SETTLING))
            self._latest = max(self._latest, seat.number)
            return seat.number
        self._latest = max(self._latest + 1, (seat.number or 0) + 1, time.time_ns() // 1000)
        return self._latest
