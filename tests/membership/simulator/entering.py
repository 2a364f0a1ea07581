"""Schedules in which processes enter through the real registry, at a store that is lost, frozen and restarted.

Every process that ends is started again, with its old rank or with none, and would found the job anew if it could.
"""

import functools
import itertools

from msgspec.structs import replace

from aiocoll._membership import events
from aiocoll._store.registrations import (
    Application,
    ArbitrationRequest,
    Departure,
    EntryMode,
    Founded,
    Seat,
    Slot,
    Superseded,
)
from aiocoll._store.registry import Registry, seat_for

from . import engine
from .checks import require
from .network import TIMEOUT
from .program import Process
from .world import FAULTS, MOST_FAULTS, World

RETURN_TIME = 3
STORE_FAULTS = ("store_restart", "store_loss", "store_freeze", "store_reset", "store_cut", "halves", "blackout")


class Connection:
    """Ordered, and slow. What is on its way while it is cut, or the store is frozen, waits."""

    def __init__(self, store, process):
        self.store, self.process, self.registry = store, process, store.registry
        self.open, self._free_at = True, {}

    def send(self, target, callback):
        """To the store if `target` is None."""
        net = self.store.net
        self._free_at[target] = max(self._free_at.get(target, 0), net.now + net.delay())
        net.at(self._free_at[target], None, self._arrive, target, callback)

    def _arrive(self, target, callback):
        self.store.held.append((self, target, callback))
        self.store.deliver()


class Store:
    """Also the launchers, which report some of the deaths."""

    def __init__(self, world):
        self.world, self.net = world, world.net
        self.registry, self.frozen, self.cut_off, self.held = None, 0, [], []
        self._starts = itertools.count()
        self.start(restarted=False)
        self.net.after(1, None, self._tick)

    def start(self, restarted=True):
        if self.registry is None:
            self.registry = Registry(f"store {next(self._starts)}", RETURN_TIME, restarted, self._tell, self)
            self.net.note("the store starts")

    def stop(self):
        self.registry, self.held = None, []
        for process in self.net.processes:
            if process.connection:
                process.connection.open = False

    def reaches(self, process):
        return self.registry is not None and not self.frozen and process not in self.cut_off

    def deliver(self):
        held, self.held, stalled = self.held, [], set()
        for item in held:
            connection, target, callback = item
            if not connection.open or not self.reaches(connection.process) or connection in stalled:
                self.held += [item] * connection.open
                stalled.add(connection)
            elif target is None:
                callback()
            else:
                self.net.after(0, target, lambda c=connection, call=callback: c is c.process.connection and call())

    def _tell(self, connections, notice):
        if isinstance(notice, Founded):
            self.world.on_founding(notice, [each.process for each in connections])
        for each in connections:
            each.send(each.process, functools.partial(each.process.on_notice, notice))

    def _tick(self):
        self.net.after(1, None, self._tick)
        if self.registry is None or self.frozen:
            return
        self.deliver()
        for process in self.net.processes:
            if process.alive and not process.frozen and process not in self.cut_off:
                process.keep_lease()
        self.registry.tick(1)

    def has_ended(self, tag):
        process = self.net.processes[int(tag)]
        return not process.alive and self.reaches(process)

    def on_member(self, seat): ...
    def on_departure(self, departure): ...
    def on_job_change(self, name): ...


class Entrant(Process):
    """It follows lease.py, job_store.py and joining.py."""

    def __init__(self, world, rank=None):
        super().__init__(world)
        self.rank, self.connection, self._is_slow = rank, None, False
        self.heard = self.reset_at = -float("inf")  # by the clock of its connection's store
        self.min_size, self.has_arbiter = self.rng.choice(world.min_sizes), world.has_arbiter
        self.application = self.registration = Application(
            id=self.name,
            term=TIMEOUT,
            card=None,
            name=world.name,
            way=EntryMode.EITHER,
            slot=None if rank is None else Slot(rank, world.size),
            start_size=world.size if world.checks.views_founded == 0 else self.rng.choice([1, 2, world.size]),
            tag=str(self.net.processes.index(self)) * (self.rng.random() < 0.7),
        )

    def keep_lease(self):
        store = self.world.store
        if not (self.connection and self.connection.open):
            self._is_slow = not self._is_slow and self.rng.random() < 0.5
            if self._is_slow:
                return
            self.connection, self.reset_at = Connection(store, self), -float("inf")
            self.register(self.registration)
        elif store.registry.name_of(self.connection) is None:
            self.register(self.registration)
        store.registry.renew(self.connection)
        self.heard = store.registry.now

    def is_overdue(self):
        """Whether it has been out of touch with the store for so long that it may be taken for gone."""
        registry = self.world.store.registry
        if not self.connection or self.connection.registry is not registry:
            return registry.now >= RETURN_TIME
        return registry.now >= self.heard + TIMEOUT or registry.now >= self.reset_at + RETURN_TIME

    def register(self, registration):
        self.registration = registration
        if registration and (connection := self.connection):
            take = connection.registry.seat if isinstance(registration, Seat) else connection.registry.apply
            connection.send(None, lambda: take(connection, registration))

    def ask(self, question, then):
        if connection := self.connection:

            def answer():
                reply = question(connection.registry, connection)
                connection.send(self, lambda: then(reply))

            connection.send(None, answer)

    def on_notice(self, notice):
        self.net.note(self, "is told", notice)
        if isinstance(notice, Founded) and not self.group:
            self._discard()
            self.register(seat_for(self.application, notice.charter))
            self.enter(engine.Seat(self, self.world.views[notice.charter.id]))
        elif isinstance(notice, Superseded):
            if isinstance(self.registration, Seat) and notice.family == self.registration.charter.family:
                self.world.checks.on_superseded(self)
                self.leave("its job was superseded") if self.group else self._discard()
        elif not self.group and not isinstance(notice, Founded):
            self.registration = None
            self.net.end(self, killed=False)

    def on_action(self, seat, action):
        super().on_action(seat, action)
        if isinstance(action, events.Appeal):
            self._appeal(seat, action)

    def _appeal(self, seat, action):
        processes, ruled = seat.view.processes, []
        missing = {processes[rank].name: processes[rank].application.tag for rank in action.missing}
        appeal = ArbitrationRequest(
            seat.view.epoch, [processes[rank].name for rank in action.side], missing, action.is_tie
        )

        def rule(granted):
            if granted is None or ruled or seat.closed:
                return
            ruled.append(granted)
            if granted:
                self.register(replace(self.registration, favoured=True))
                self.world.checks.on_grant(seat, action)
            seat.queue(events.Ruled(action.number, granted))

        def ask():
            if not ruled and (action.is_tie or all(missing.values())):
                self.ask(lambda registry, connection: registry.rule(connection, appeal), rule)

        for attempt in range(TIMEOUT // 2):
            self.net.after(attempt, self, ask)
        self.net.after(TIMEOUT / 2, self, rule, False)

    def _on_invitation(self, view):
        if self.group or self.forming or self.registration is not self.application:
            return
        self.register(seat := replace(seat_for(self.application, view.charter), epoch=view.epoch - 1, tag=""))

        def take_part(is_seated):
            if is_seated and self.registration is seat:
                Process._on_invitation(self, view)

        self.ask(lambda registry, connection: registry.name_of(connection) is not None, take_part)
        self.net.after(2, self, lambda: self.registration is seat and not self.forming and self._discard())

    def _discard(self):
        super()._discard()
        if not self.group and isinstance(self.registration, Seat):
            self.register(self.application)

    def enter(self, seat):
        view, gone = seat.view, self.group.view.processes if self.group else ()
        departures = tuple(Departure(each.name, "", False) for each in gone if each not in view.processes)
        self.register(replace(seat_for(self.application, view.charter), epoch=view.epoch, departures=departures))
        super().enter(seat)

    def on_end(self, killed):
        if connection := self.connection:
            end = connection.registry.disconnect if killed else connection.registry.release
            connection.send(None, lambda: end(connection))


class EnteringWorld(World):
    def choose_faults(self):
        self.size = self.size if self.size < 8 else self.rng.choice([1, 2, 4])
        return self.rng.choices(FAULTS + STORE_FAULTS * 2, k=self.rng.randint(1, MOST_FAULTS))

    def begin(self):
        rng = self.rng
        self.name, self.has_arbiter = rng.choice(["", "exp"]), rng.random() < 0.8
        self.min_sizes = rng.choice([[1], [1], [(self.size + 1) // 2], range(1, self.size + 1)])
        self._has_ranks, self._reckless = rng.random() < 0.5, self._reckless or rng.random() < 0.3
        self.store = Store(self)
        for rank in range(self.size):
            Entrant(self, rank if self._has_ranks else None)
        for _ in range(0 if self._has_ranks and not self.name else rng.choice([0, 0, 1, 3])):  # they race the others
            Entrant(self, rng.randrange(self.size) if self._has_ranks else None)
        while not (self.views and len(next(iter(self.views.values())).seats) >= self.size):
            require(self.net.now < TIMEOUT, "no progress: the job is not founded")
            self.net.step()

    def on_founding(self, notice, processes):
        self.net.note("the store founds", notice.charter.id, "with", *processes)
        self.checks.on_founding([each for each in self.net.processes if each not in processes])
        self.views[notice.charter.id] = engine.View(
            notice.charter.id, processes, len(processes), charter=notice.charter
        )

    def waiting(self, members):
        leader = next((each for each in members if each.alive and each.connection), None)
        if leader is None or not (leader.connection.open and self.store.reaches(leader)):
            return []
        queued = {application.id for application in self.store.registry.queue(self.name)}
        return [each for each in super().waiting(members) if each.name in queued]

    def may_end(self, active):
        """Not while enough wait to found a job that has ended."""
        waiting = [
            each
            for each in self.net.processes
            if each.alive and not each.frozen and each.registration is each.application
        ]
        is_enough = waiting and all(
            not each.application.slot and each.application.start_size <= len(waiting) for each in waiting
        )
        return not is_enough or active or any(each.group and not each.frozen for each in self.members())

    def on_exit(self, process, killed):
        process.on_end(killed)
        if not self.calm and len(self.net.processes) < 4 * self.size + 8:
            self.net.after(self.rng.choice([0, 1, TIMEOUT]) * self.rng.random(), None, Entrant, self, process.rank)

    def newcomer(self, *_):
        Entrant(self)

    def _later(self, undo, longest=3 * TIMEOUT):
        time = self.rng.choice([1, RETURN_TIME, longest]) * self.rng.random()
        self.net.after(time, None, undo)
        self.calm_at = max(self.calm_at, self.net.now + time + TIMEOUT)

    def store_restart(self, *_):
        self.store.stop()
        self._later(self.store.start)

    def store_loss(self, victim, others):
        """With a rank, as when that hosts it."""
        self.store_restart()
        self.kill(victim, others)

    def store_freeze(self, *_):
        def wake():
            self.store.frozen -= 1

        self.store.frozen += 1
        self._later(wake)

    def store_reset(self, victim, others):
        for process in victim, *others:
            if (connection := process.connection) and connection.open:
                connection.open = False
                connection.registry.disconnect(connection)
                process.reset_at = connection.registry.now

    def store_cut(self, victim, others, side=None):
        side = side or [victim, *self.rng.sample(others, self.rng.randint(0, len(others)))]
        self.store.cut_off += side
        self._later(lambda: [self.store.cut_off.remove(each) for each in side])

    def halves(self, victim, others):
        """A tie, with the store on both sides or on one, and at times restarted between their appeals."""
        side = [victim, *self.rng.sample(others, max(0, (len(others) + 1) // 2 - 1))]
        self.cut_apart(side, [each for each in others if each not in side], [victim, *others])
        if self.rng.random() < 0.5:
            self.store.cut_off += side
            self.net.after(TIMEOUT + 4 * self.rng.random(), None, self._swap_sides, side, others)
            self.calm_at = max(self.calm_at, self.net.now + 4 * TIMEOUT)

    def _swap_sides(self, side, others):
        for each in side:
            self.store.cut_off.remove(each)
        self.store.stop()
        self.store.start()
        if rest := [each for each in others if each not in side and self.rng.random() < 0.7]:
            self.store_cut(None, None, rest)

    def blackout(self, victim, others):
        """All machines lose power, so no connection ends, and the job is started again."""
        self.checks.blamed.update([victim, *others])
        for process in victim, *others:
            self.net.freeze(process)
            self.net.after(3 * self.rng.random(), None, Entrant, self, process.rank)
        self.calm_at = max(self.calm_at, self.net.now + 2 * TIMEOUT)
