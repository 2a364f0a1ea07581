"""The clock, and control channels as the engine keeps them: in order and lossless, but slow, cut or ended at will."""

import collections
import heapq
import itertools

from aiocoll._engine import Contact

QUIET, TIMEOUT = 6, 10


class Wire:
    """One direction of a channel."""

    def __init__(self):
        self.frames, self.stalled, self.free_at = collections.deque(), 0, 0.0
        self.cuts = self.redials = self.epoch = 0
        self.contact, self.watched_since = Contact.HEARD, 0.0


class Network:
    """Processes have `alive`, `frozen`, `phase`, `held` and `on_contact(peer, contact)`."""

    def __init__(self, rng, log=None):
        self.rng, self.log, self.now, self.processes = rng, log, 0.0, []
        self.latency = rng.choice([0.002, 0.05, 0.3])
        self._events, self._order = [], itertools.count()
        self._wires, self._frozen_at = collections.defaultdict(Wire), {}

    def note(self, *words):
        if self.log is not None:
            self.log.append(f"{self.now:8.3f} {' '.join(map(str, words))}")

    def at(self, time, process, callback, *args):
        """It is put off while `process` is frozen, and dropped once that is dead."""
        heapq.heappush(self._events, (time, next(self._order), process, callback, args))

    def after(self, delay, process, callback, *args):
        self.at(self.now + delay, process, callback, *args)

    def step(self):
        self.now, _, process, callback, args = heapq.heappop(self._events)
        if process is None or (process.alive and not process.frozen):
            callback(*args)
        elif process.alive:
            process.held.append((callback, args))

    def delay(self):
        return self.latency * self.rng.random() ** 2

    def contact(self, source, target):
        return self._wires[source, target].contact

    def is_cut(self, one, other):
        return self._wires[one, other].cuts or self._wires[other, one].cuts

    def send(self, source, target, callback, *args):
        wire = self._wires[source, target]
        wire.frames.append((callback, args))
        wire.free_at = max(wire.free_at, self.now + self.delay())
        self.at(wire.free_at, target, self._arrive, source, target, wire)

    def _arrive(self, source, target, wire):
        if wire.cuts or wire.redials:
            wire.stalled += 1
        elif wire.frames:
            callback, args = wire.frames.popleft()
            if wire.contact in (Contact.QUIET, Contact.SILENT):
                self._change(source, target, wire.epoch, Contact.HEARD)
                self._watch(source, target)
            callback(*args)

    def _release(self, source, target):
        wire = self._wires[source, target]
        wire.free_at = max(wire.free_at, self.now + self.delay())
        for _ in range(wire.stalled):
            self.at(wire.free_at, target, self._arrive, source, target, wire)
        wire.stalled = 0

    def _audible(self, source, target):
        return source.alive and not source.frozen and not self._wires[source, target].cuts

    def _watch(self, source, target, silence=0.0):
        """From now on the target either hears heartbeats, or counts their absence."""
        wire = self._wires[source, target]
        wire.epoch, wire.watched_since = wire.epoch + 1, self.now - silence
        if self._audible(source, target):
            self.after(self.rng.random(), target, self._change, source, target, wire.epoch, Contact.HEARD)
        elif wire.contact < Contact.SILENT:
            for wait, contact in (QUIET, Contact.QUIET), (TIMEOUT, Contact.SILENT):
                due = max(self.now, wire.watched_since + wait - self.rng.random())  # a heartbeat came a while before
                self.at(due + (target.phase - due) % 1, target, self._change, source, target, wire.epoch, contact)

    def _change(self, source, target, epoch, contact):
        wire = self._wires[source, target]
        if epoch == wire.epoch and contact != wire.contact < Contact.REFUSED:
            wire.contact = contact
            target.on_contact(source, contact)

    def _others(self, process):
        return [other for other in self.processes if other is not process and other.alive]

    def add(self, process):
        for other in self.processes:
            if other.frozen:
                self._watch(other, process)
        self.processes.append(process)

    def cut(self, source, target):
        audible = self._audible(source, target)
        self._wires[source, target].cuts += 1
        if audible:
            self._watch(source, target)

    def mend(self, source, target):
        self._wires[source, target].cuts -= 1
        self._release(source, target)
        if self._audible(source, target):
            self._watch(source, target)

    def reset(self, one, other):
        """Nothing is lost. Each end hears of it once the channel has been dialled again."""

        def resumed(source, target):
            self._wires[source, target].redials -= 1
            self._release(source, target)

        for source, target in (one, other), (other, one):
            self._wires[source, target].redials += 1
            self.send(source, target, target.on_reset, source)
            self.after(3 * self.delay(), None, resumed, source, target)

    def freeze(self, process):
        audible = [other for other in self._others(process) if self._audible(process, other)]
        if not process.frozen:
            self._frozen_at[process] = self.now
        process.frozen += 1
        for other in audible:
            self._watch(process, other)

    def wake(self, process):
        process.frozen -= 1
        if process.frozen or not process.alive:
            return
        for other in self._others(process):
            # Its peers' silence meanwhile proves nothing.
            self._watch(other, process, max(0.0, self._frozen_at[process] - self._wires[other, process].watched_since))
            if self._audible(process, other):
                self._watch(process, other)
        held, process.held = process.held, []
        for callback, args in held:
            self.after(0, process, callback, *args)

    def end(self, process, killed):
        """A kill loses some of what was yet to be sent. Each peer then finds either a certain death or a refusal.

        The engine hands a report to the kernel at once, so a connection that loses one does not end in good order.
        """
        for other in self._others(process):
            wire, audible = self._wires[process, other], self._audible(process, other)
            lost = [wire.frames.pop() for _ in range(self.rng.randint(0, len(wire.frames)) * killed)]
            is_orderly = self.rng.random() < 0.7 and not any("on_report" in args for _, args in lost)
            contact = Contact.DEAD if is_orderly else Contact.REFUSED
            self.send(process, other, self._ended, process, other, contact)
            process.alive = False
            if audible:
                self._watch(process, other)
            process.alive = True
        process.alive = False

    def _ended(self, source, target, contact):
        self._wires[source, target].contact = contact
        target.on_contact(source, contact)
