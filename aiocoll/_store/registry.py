"""Decides whether a process founds a job, joins it or is refused, by the job's name and its living members. No I/O.

A member lives while it renews its lease. A job is founded only if no member of that name lives, and only once those of
an earlier store have had time to come back. A job that comes back too late is told that it is superseded.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from .._base.values import name_ranks
from .registrations import (
    Application,
    ArbitrationRequest,
    Departure,
    EntryMode,
    Finished,
    Founded,
    GivenUp,
    JobIdentity,
    Notice,
    Obstacle,
    PoolSeat,
    Refused,
    Registration,
    Seat,
    Superseded,
    in_whole_replicas,
)

RIVAL_GRACE = 1.0  # for the last job's holder of a rank to leave
FRESH = 3.0  # a founder that has been silent for longer may be gone, and would hold up the others

T = TypeVar("T", bound=Registration)
Notify: TypeAlias = Callable[[Iterable[Any], Notice], None]


@dataclass(eq=False)
class LeaseRecord(Generic[T]):
    """A client's lease, as the store keeps it."""

    client: Hashable
    registration: T
    since: float
    heard: float
    expires: float
    connected: bool = True

    def renew(self, now: float) -> None:
        self.heard, self.expires = now, now + self.registration.term

    def disconnect(self, latest: float) -> None:
        self.connected, self.expires = False, min(self.expires, latest)


_Holders: TypeAlias = dict[int, list[LeaseRecord[Seat]]]  # the members that hold each rank


class Observer(Protocol):
    """What the jobs and the pools tell and ask the launchers' side of the store."""

    def on_member(self, seat: Seat | PoolSeat) -> None: ...
    def on_departure(self, departure: Departure) -> None: ...
    def on_job_change(self, name: str) -> None: ...
    def has_ended(self, tag: str) -> bool: ...


@dataclass(eq=False)
class _Run:
    """What is known of one charter."""

    leases: dict[str, LeaseRecord[Seat]] = field(default_factory=dict)
    epoch: int = 0
    seen: set[str] = field(default_factory=set)  # the members that have been here, and so appeal to no earlier store
    departed: dict[str, Departure] = field(default_factory=dict)
    favoured: list[set[str]] = field(default_factory=list)  # the sides that may go on from this epoch

    def living(self) -> Iterator[LeaseRecord[Seat]]:
        return (lease for id, lease in self.leases.items() if id not in self.departed)


@dataclass(eq=False)
class _NameScope:
    """The runs and the applicants that go by one name."""

    runs: dict[JobIdentity, _Run] = field(default_factory=dict)
    applicants: dict[Hashable, LeaseRecord[Application]] = field(default_factory=dict)
    arguments: dict[tuple[int, int], str] = field(default_factory=dict)  # of each slot's process
    admits: bool = False  # its members have asked for newcomers
    absences: dict[int, tuple[int, list[int]]] = field(default_factory=dict)  # by the world size, since the last change

    def living(self) -> Iterator[LeaseRecord[Seat]]:
        return itertools.chain.from_iterable(run.living() for run in self.runs.values())

    @property
    def running(self) -> bool:
        return any(self.living())

    def holders(self) -> _Holders:
        found: _Holders = {}
        for lease in self.living():
            if slot := lease.registration.slot:
                found.setdefault(slot.rank, []).append(lease)
        return found


class Registry:
    """The jobs at one store. Time passes only by `tick`, so a frozen store does not take its clients for silent.

    `return_time` is how long a member needs to reach the store again. A store that is `restarted`, or may be, founds
    no elastic job before that has passed.
    """

    def __init__(self, id: str, return_time: float, restarted: bool, notify: Notify, observer: Observer) -> None:
        self._id, self.return_time, self._notify, self._observer = id, return_time, notify, observer
        self.now, self._settled_at, self._foundings = 0.0, return_time * restarted, 0
        self._jobs: dict[str, _NameScope] = {}
        self._leases: dict[Hashable, tuple[str, LeaseRecord[Any]]] = {}  # each client's, with its job's name
        self._finished: set[str] = set()

    @property
    def is_settled(self) -> bool:
        return self.now >= self._settled_at

    def name_of(self, client: Hashable) -> str | None:
        return self._leases[client][0] if client in self._leases else None

    def is_applicant(self, client: Hashable) -> bool:
        return client in self._leases and isinstance(self._leases[client][1].registration, Application)

    def is_running(self, name: str) -> bool:
        return name in self._jobs and self._jobs[name].running

    def admits(self, name: str) -> bool:
        job = self._jobs.get(name, _NameScope())
        return job.admits and any(lease.connected for lease in job.living())

    def names(self) -> list[str]:
        return sorted(self._jobs)

    def only_job(self) -> str | None:
        """Return the job that a client with no name means: the unnamed, or else the only one. None if ambiguous."""
        names = [name for name, job in self._jobs.items() if job.running]
        return "" if "" in names or not names else names[0] if len(names) == 1 else None

    def members(self, name: str) -> list[Seat]:
        return [lease.registration for lease in self._jobs.get(name, _NameScope()).living() if lease.connected]

    def applicants(self, name: str) -> list[LeaseRecord[Application]]:
        return list(self._jobs.get(name, _NameScope()).applicants.values())

    def departures(self, name: str) -> list[Departure]:
        return [each for run in self._jobs.get(name, _NameScope()).runs.values() for each in run.departed.values()]

    def queue(self, name: str) -> list[Application]:
        """Return those that wait to be admitted, oldest first."""
        if (job := self._jobs.get(name)) is None or not job.applicants:
            return []
        holders = job.holders()
        return [each.registration for each in job.applicants.values() if self._may_join(name, each, holders)]

    def call_for_newcomers(self, name: str) -> None:
        if (job := self._jobs.get(name)) and not job.admits:
            job.admits = True
            self._observer.on_job_change(name)

    def mark_finished(self, name: str) -> None:
        """Found no further elastic job of this name, and turn away those that wait for it once its members are gone."""
        self._finished.add(name)

    def apply(self, client: Hashable, application: Application) -> None:
        self.release(client)
        lease = LeaseRecord(client, application, self.now, self.now, self.now + application.term)
        self._file(application.name or "", lease)
        if application.name is None:
            self._direct(lease)
        name = self.name_of(client)
        least = application.slot.size if application.slot else application.start_size or 1
        if name is not None and len(self._jobs[name].applicants) >= least:  # or each arrival would cost a pass over all
            self._found_if_ready(name)

    def seat(self, client: Hashable, seat: Seat) -> None:
        """Register a member that comes, comes back, or has news."""
        name, family = seat.charter.name, seat.charter.family
        runs = [run for charter, run in self._jobs.get(name, _NameScope()).runs.items() if charter.family != family]
        rivals = [lease for run in runs for lease in run.living()]
        # Until then only `init` founds a job, without waiting for one that may come back.
        if rivals and (self.is_settled or any(each.registration.charter.store != self._id for each in rivals)):
            return self._notify([client], Superseded(family=family))
        self._take_seat(client, seat)
        for lease in rivals:
            self._notify([lease.client], Superseded(family=lease.registration.charter.family))
            self.release(lease.client)

    def renew(self, client: Hashable) -> None:
        if client in self._leases:
            self._leases[client][1].renew(self.now)

    def extend(self, client: Hashable) -> None:
        """Extend the lease of a process that has shown that it lives, though it cannot renew just now."""
        if client in self._leases:
            lease = self._leases[client][1]
            lease.expires = self.now + lease.registration.term

    def quiet(self) -> list[LeaseRecord[Seat]]:
        """Return the members that have let half of their lease pass."""
        living = (lease for job in self._jobs.values() for lease in job.living())
        return [each for each in living if each.connected and each.expires - self.now < each.registration.term / 2]

    def disconnect(self, client: Hashable) -> None:
        """Note a closed connection. A member keeps its seat for a moment, since after a reset it comes back at once."""
        if client in self._leases and isinstance((lease := self._leases[client][1]).registration, Seat):
            lease.disconnect(self.now + self.return_time)
        else:
            self.release(client)

    def release(self, client: Hashable) -> None:
        if client not in self._leases:
            return
        name, lease = self._leases.pop(client)
        job = self._jobs[name]
        if isinstance(seat := lease.registration, Seat):
            run = job.runs[seat.charter]
            del run.leases[seat.id]
            if not run.leases:
                del job.runs[seat.charter]
            if not job.running:
                job.admits = False
                self._observer.on_job_change(name)
        else:
            del job.applicants[client]
            job.absences.clear()
        if not job.runs and not job.applicants:
            self._jobs.pop(name, None)

    def tick(self, elapsed: float) -> None:
        self.now += elapsed
        for client in [client for client, (_, lease) in self._leases.items() if lease.expires <= self.now]:
            self.release(client)
        for lease in self.applicants(""):
            if lease.registration.name is None:
                self._direct(lease)
        for name in [name for name, job in self._jobs.items() if job.applicants]:
            self._jobs[name].absences.clear()
            self._refuse_rivals(name)
            self._found_if_ready(name)

    def obstacle(self, client: Hashable, give_up: bool) -> Obstacle | None:
        """Say why a client still waits. If a founder with a rank is to `give_up`, the others are told to as well."""
        name, lease = self._leases.get(client, ("", None))
        if lease is None or not isinstance(own := lease.registration, Application):
            return None
        job, size = self._jobs[name], own.slot.size if own.slot else 0
        if size not in job.absences:  # all the ranks of a large job ask at once
            founders = [each.registration for each in self._founders(job, bool(size)) if self._is_fresh(each)]
            present = {each.slot.rank for each in founders if each.slot}
            job.absences[size] = len(founders), [rank for rank in range(size) if rank not in present]
        members, others = sum(1 for _ in job.living()), [other for other in self.names() if other != name]
        obstacle = Obstacle(name, members, self._may_join(name, lease, job.holders()), *job.absences[size], others)
        if give_up and size and own.way is not EntryMode.JOIN and not members:
            rest = [each for each in self._founders(job, ranked=True) if each is not lease]
            self._dismiss(rest, GivenUp(obstacle=obstacle))
        return obstacle

    def rule(self, client: Hashable, appeal: ArbitrationRequest) -> bool | None:
        """Decide whether that side may go on. None if not yet, but it would if launchers saw the missing ranks end."""
        name, lease = self._leases.get(client, ("", None))
        if lease is None or not isinstance(seat := lease.registration, Seat):
            return False
        run, side = self._jobs[name].runs[seat.charter], set(appeal.side)
        self._advance(run, appeal.epoch)
        if run.epoch > appeal.epoch or not all(side & earlier for earlier in run.favoured):
            return False
        if not run.seen.issuperset(appeal.missing):  # one of them may have been favoured before a restart
            return None
        if not appeal.is_tie:
            # The missing may have gone on with newcomers before they ended.
            strangers = any(each.connected and each.registration.id not in side for each in run.living())
            if strangers or not all(map(self._observer.has_ended, appeal.missing.values())):
                return None
        run.favoured.append(side)
        return True

    def _file(self, name: str, lease: LeaseRecord[Application]) -> None:
        self._jobs.setdefault(name, _NameScope()).applicants[lease.client] = lease
        self._jobs[name].absences.clear()
        self._leases[lease.client] = name, lease

    def _take_seat(self, client: Hashable, seat: Seat) -> None:
        name = seat.charter.name
        held = self._leases[client][1].registration if client in self._leases else None
        if not (isinstance(held, Seat) and (held.charter, held.id) == (seat.charter, seat.id)):
            self.release(client)
        job = self._jobs.setdefault(name, _NameScope())
        was_running, run = job.running, job.runs.setdefault(seat.charter, _Run())
        if earlier := run.leases.get(seat.id):  # perhaps on a connection that it has given up
            del self._leases[earlier.client]
        run.leases[seat.id] = lease = LeaseRecord(client, seat, self.now, self.now, self.now + seat.term)
        self._leases[client] = name, lease
        self._advance(run, seat.epoch)
        if seat.favoured and seat.epoch == run.epoch and not any(seat.id in side for side in run.favoured):
            run.favoured.append({seat.id})
        if seat.slot:
            job.arguments[seat.slot.rank, seat.slot.size] = seat.slot.arguments
        if seat.id not in run.departed:
            run.seen.add(seat.id)
            self._observer.on_member(seat)
        for departure in seat.departures:
            if run.departed.setdefault(departure.id, departure) is departure:
                run.seen.discard(departure.id)
                self._observer.on_departure(departure)
        if job.running != was_running:
            self._observer.on_job_change(name)

    @staticmethod
    def _advance(run: _Run, epoch: int) -> None:
        if epoch > run.epoch:
            run.epoch, run.favoured = epoch, []

    def _direct(self, lease: LeaseRecord[Application]) -> None:
        """Send a process with no name to the one job here, once all jobs have had time to come back."""
        if not self.is_settled:
            return
        if (name := self.only_job()) is None:
            names = ", ".join(repr(each) for each in self.names() if self.is_running(each))
            reason = f"the store has several jobs: {names}. Say which to enter, with job= or AIOCOLL_JOB"
            self._dismiss([lease], Refused(reason=reason))
        elif name:
            self.release(lease.client)
            self._file(name, lease)

    def _may_join(self, name: str, lease: LeaseRecord[Application], holders: _Holders) -> bool:
        own, job = lease.registration, self._jobs[name]
        if own.way is EntryMode.FOUND or (own.name is None and not self.is_settled and self._has_named_jobs()):
            return False
        if own.way is EntryMode.JOIN or own.slot is None:
            return True
        if _holds_own_rank(own, holders):  # so it means to open a second job
            return False
        if name:
            return True
        # With no name to go by, only a process that stands in for a lost one belongs to this job.
        rank, size, arguments = own.slot
        sizes = {size for _, size in job.arguments} or {size}
        return rank not in holders and size in sizes and job.arguments.get((rank, size), arguments) == arguments

    def _has_named_jobs(self) -> bool:
        return any(name and job.running for name, job in self._jobs.items())

    @staticmethod
    def _founders(job: _NameScope, ranked: bool) -> list[LeaseRecord[Application]]:
        founders = (lease for lease in job.applicants.values() if lease.registration.way is not EntryMode.JOIN)
        return [lease for lease in founders if bool(lease.registration.slot) == ranked]

    def _is_fresh(self, lease: LeaseRecord[Any]) -> bool:
        return self.now - lease.heard <= FRESH

    def _found_if_ready(self, name: str) -> None:
        if (job := self._jobs.get(name)) is None or not job.applicants:
            return
        if name in self._finished and not job.running:
            late = [lease for lease in job.applicants.values() if lease.registration.way is EntryMode.EITHER]
            self._dismiss(late, Finished())
        if founders := self._ranked_founders(name, job) or self._unranked_founders(name, job):
            self._found(name, job, founders)

    def _ranked_founders(self, name: str, job: _NameScope) -> list[LeaseRecord[Application]]:
        present = list(filter(self._is_fresh, self._founders(job, ranked=True)))
        by_slot = {lease.registration.slot[:2]: lease for lease in reversed(present) if lease.registration.slot}
        if not by_slot or len(by_slot) != max(by_slot)[1] or _conflict(name, present):
            return []
        founders = [by_slot[slot] for slot in sorted(by_slot)]
        if job.running:
            holders = job.holders()
            return founders if any(_holds_own_rank(each.registration, holders) for each in founders) else []
        # `init` would not join a job that came back, so it has nothing to wait for.
        return founders if self.is_settled or all(each.registration.way is EntryMode.FOUND for each in founders) else []

    def _unranked_founders(self, name: str, job: _NameScope) -> list[LeaseRecord[Application]]:
        if job.running or not self.is_settled:
            return []
        fresh = list(filter(self._is_fresh, self._founders(job, ranked=False)))
        fresh.sort(key=lambda lease: not lease.registration.is_veteran)
        founders = in_whole_replicas(fresh, lambda lease: lease.registration.place)
        if not name and any(each.registration.name is None for each in founders) and self._has_named_jobs():
            return []  # `_direct` has yet to send them there
        needed = max((each.registration.start_size or 1 for each in founders), default=1)
        return founders if len(founders) >= needed else []

    def _found(self, name: str, job: _NameScope, founders: list[LeaseRecord[Application]]) -> None:
        self._foundings += 1
        id, sibling = f"{self._id}-{self._foundings}", next(job.living(), None)
        charter = JobIdentity(name, sibling.registration.charter.family if sibling else id, id, self._id)
        if sibling is None:
            job.arguments.clear()
        notice = Founded(charter=charter, cards=[lease.registration.card for lease in founders])
        self._notify([lease.client for lease in founders], notice)
        for lease in founders:
            self._take_seat(lease.client, seat_for(lease.registration, charter))

    def _refuse_rivals(self, name: str) -> None:
        """Refuse conflicting claims, but only between processes heard since the conflict began: others may be gone."""
        job = self._jobs.get(name, _NameScope())
        holders, founders = job.holders(), self._founders(job, ranked=True)
        if job.running:
            contests = {lease: holder for lease in founders if (holder := _rival_of(name, lease.registration, holders))}
            proven = [lease for lease, holder in contests.items() if holder.heard > lease.since + RIVAL_GRACE]
            runs = {lease.registration.slot[1:] for lease in proven if lease.registration.slot}
            for lease, holder in contests.items():
                if (slot := lease.registration.slot) and slot[1:] in runs:  # or the rest of its run would wait for it
                    self._dismiss([lease], Refused(reason=_taken(lease.registration, holder.registration)))
        elif founders:
            latest = max(lease.since for lease in founders)
            if reason := _conflict(name, [lease for lease in founders if lease.heard > latest]):
                self._dismiss(founders, Refused(reason=reason))

    def _dismiss(self, leases: list[LeaseRecord[Application]], notice: Notice) -> None:
        self._notify([lease.client for lease in leases if lease.client in self._leases], notice)
        for lease in leases:
            self.release(lease.client)


def seat_for(application: Application, charter: JobIdentity) -> Seat:
    shared = {name: getattr(application, name) for name in ("id", "term", "card", "slot", "tag")}
    return Seat(charter=charter, **shared)


def _holds_own_rank(application: Application, holders: _Holders) -> bool:
    rivals = holders.get(application.slot.rank, ()) if application.slot else ()
    return any(each.registration.id in application.open_seats for each in rivals)


def _rival_of(name: str, application: Application, holders: _Holders) -> LeaseRecord[Seat] | None:
    """Return the member whose rank an applicant claims, unless both may have that rank."""
    if not application.slot or (name and application.way is EntryMode.EITHER) or _holds_own_rank(application, holders):
        return None
    return max(holders.get(application.slot.rank, ()), key=lambda holder: holder.heard, default=None)


def _may_share_rank(name: str, *leases: LeaseRecord[Application]) -> bool:
    """Whether they may claim one rank: if they name their job, one founds it and the other joins."""
    return bool(name) and all(lease.registration.way is EntryMode.EITHER for lease in leases)


def _conflict(name: str, founders: list[LeaseRecord[Application]]) -> str | None:
    by_rank: dict[int, LeaseRecord[Application]] = {}
    sizes: dict[int, list[int]] = {}
    for lease in founders:
        assert lease.registration.slot
        rank, size, _ = lease.registration.slot
        sizes.setdefault(size, []).append(rank)
        first = by_rank.setdefault(rank, lease)
        if first is not lease and size > 1 and not _may_share_rank(name, first, lease):
            return f"two processes claim rank {rank}. {_OWN_NAME}"
    if len(sizes) < 2:
        return None
    claims = ", against ".join(f"{size} from {name_ranks(ranks)}" for size, ranks in sizes.items())
    return f"ranks disagree on the world size: {claims}. {_OWN_NAME}"


_OWN_NAME = "Give each job a name of its own, with job= or AIOCOLL_JOB, and each of its processes a rank of its own"


def _taken(application: Application, holder: Seat) -> str:
    assert application.slot
    card = holder.card if isinstance(holder.card, dict) else {}
    entry = (
        "call aiocoll.join()" if application.way is EntryMode.FOUND else "give it no rank, or give all the same job="
    )
    return (
        f"two processes claim rank {application.slot.rank}: pid {card.get('pid')} on {card.get('host')} holds it in a "
        f"job that is already running there. If this process belongs to another job, name that with job= or "
        f"AIOCOLL_JOB. To enter the one that runs, {entry}"
    )
