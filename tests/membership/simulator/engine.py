"""One rank of one group, as the engine and the driver treat it. It follows failure_detector.h and driver.py."""

import collections

from aiocoll._engine import Contact, Presence
from aiocoll._engine.events import Broke, ContactChanged, Departed, Loss, Reported
from aiocoll._membership import events
from aiocoll._membership.electorate import Electorate
from aiocoll._membership.machine import Membership

from .network import QUIET


class View:
    """What all ranks of a group share, and what is checked of it."""

    def __init__(self, name, processes, members=0, on_probation=(), epoch=0, charter=None):
        self.name, self.processes, self.members = name, processes, members
        self.on_probation, self.epoch, self.charter = set(on_probation), epoch, charter
        self.seats, self.successor = {}, None
        self.deserters = set()  # those that gave up on it while it formed
        self.favoured = set()  # the processes that a store has let go on without a majority
        self.started = collections.defaultdict(dict)  # each rank's input, by call
        self.tallied = collections.Counter()
        self.votes = collections.defaultdict(dict)
        self.withdrawn = collections.defaultdict(set)  # the ranks that took a yes back
        self.answers = collections.defaultdict(dict)

    def electorates(self):
        """The voters once a step has been committed, and before."""
        voters = set([process for process in self.processes if process.voting] or self.processes)
        return voters, voters - self.on_probation or voters


class Seat:
    def __init__(self, process, view):
        self.process, self.view, self.net = process, view, process.net
        self.rank, self.size = view.processes.index(process), len(view.processes)
        nonvoters = [rank for rank, each in enumerate(view.processes) if not each.voting]
        electorate = Electorate(self.size, nonvoters, list(map(view.processes.index, view.on_probation)))
        self.machine = Membership(self.rank, self.size, QUIET, electorate, process.has_arbiter)
        self.gone, self.contacts, self.doubted, self.parted = {}, {}, set(), set()
        self.talking, self.greeted = set(range(self.size)) - {self.rank}, {self.rank}
        self.broken = self.told = self.closed = self.reported = self.report_due = False
        self.called, self.running, self.tallies, self.agreements = 0, {}, {}, 0
        self.finished = set()  # the agreements that its engine has seen to their end
        view.seats[self.rank] = self
        process.seats.append(self)
        self.tell_all("on_greeting")
        for peer in list(self.talking):
            self.on_contact(peer, self.net.contact(view.processes[peer], process))
        self.python(process.on_forming, self)

    def __repr__(self):
        return f"{self.process} as rank {self.rank} of {self.view.name}"

    def post(self, peer, handler, *args):
        if peer in self.talking:
            self.net.send(self.process, self.view.processes[peer], self._deliver, peer, handler, args)

    def tell_all(self, handler, *args):
        for peer in sorted(self.talking):
            self.post(peer, handler, *args)

    def _deliver(self, peer, handler, args):
        seat = self.view.seats.get(peer)
        if seat and self.rank in seat.talking:
            getattr(seat, handler)(self.rank, *args)

    def python(self, callback, *args):
        self.process.python(lambda: self.closed or callback(*args))

    def queue(self, event):
        self.python(self.feed, event)

    def feed(self, event):
        self.net.note(self, "takes", event)
        for action in self.machine.handle(event):
            self.net.note(self, "    does", action)
            if isinstance(action, events.Send):
                for peer in action.ranks:
                    self.post(peer, "on_note", action.message)
            elif isinstance(action, events.Expel):
                self._expel(action.losses)
            elif isinstance(action, events.SetTimer):
                self.net.after(1, self.process, self.queue, events.Tick())
            self.process.on_action(self, action)
        self.process.on_news(self)

    def on_note(self, peer, message):
        self.queue(events.Received(peer, message))

    def on_kept(self, _):
        self.python(self.process.on_kept, self)

    def on_greeting(self, peer):
        if peer not in self.greeted:
            if self.reported:
                self.post(peer, "on_report", *self.reported)
            if self.told:
                self.post(peer, "on_fault")
            self.greeted.add(peer)
            self.post(peer, "on_greeting")
            if len(self.greeted) == self.size:
                self.python(self.process.on_forming, self)

    # Faults.

    def abort(self, tell=True):
        if not self.broken:
            self.broken = True
            self.python(self._on_broken)
            if tell:
                self._tell_peers()

    def _on_broken(self):
        for number in sorted(self.tallies):
            self.feed(events.Tallied(number, self.tallies[number], number + 1 in self.tallies))
        self.feed(Broke())
        self.process.on_broken(self)

    def _tell_peers(self):
        if self.broken and not self.told:
            self.told = True
            self.tell_all("on_fault")

    def on_fault(self, _):
        self.abort(tell=False)

    def on_reset(self, peer):
        if peer in self.talking and peer not in self.gone:
            self.abort()

    def on_contact(self, peer, contact):
        if contact is Contact.DEAD:
            self.talking.discard(peer)
        if peer in self.gone or peer in self.parted or contact == (before := self.contacts.get(peer, Contact.HEARD)):
            return
        if contact is Contact.DEAD:
            self.abort(tell=False)
            self._depart(peer, Presence.DEAD)
            self.net.after(self.net.rng.random(), self.process, self._report_soon)
            return
        self.contacts[peer] = contact
        if max(before, contact) >= Contact.SILENT:
            self._report_soon()
        self.queue(ContactChanged(peer, contact))

    def _depart(self, peer, presence):
        self.gone[peer] = Loss(presence)
        if peer in self.doubted:
            self._report_soon()
        self.queue(Departed(peer, presence))
        self.python(self.process.on_forming, self)

    def _report_soon(self):
        if not self.report_due:
            self.report_due = True
            self.net.after(0, self.process, lambda: self.report_due and self._report())

    def _report(self):
        unheard = {peer for peer, contact in self.contacts.items() if contact >= Contact.SILENT} - self.gone.keys()
        self.report_due, self.reported = False, (unheard, dict(self.gone))
        self.tell_all("on_report", *self.reported)

    def on_report(self, peer, unheard, gone):
        if (unheard - self.doubted) & self.gone.keys():
            self._report_soon()
        self.doubted |= unheard
        if peer in gone or self.rank in gone:
            self.parted.add(peer)
            self.talking.discard(peer)
        self.queue(Reported(peer, set(unheard), gone))

    def _expel(self, losses):
        if losses := {rank: loss for rank, loss in losses.items() if rank not in self.gone}:
            self.gone |= losses
            self._report()
            self.talking -= self.talking if self.rank in losses else losses.keys()
            self.abort()
            self._tell_peers()
            self.python(self.process.on_forming, self)

    def close(self):
        if not self.closed:
            self._tell_peers()
            self.tell_all("on_goodbye", self.called - len(self.running))
            self.closed, self.talking = True, set()
            self.process.seats.remove(self)

    def on_goodbye(self, peer, finished):
        self.talking.discard(peer)
        self.finished_by_leavers = min(finished, self.finished_by_leavers)
        self._depart(peer, Presence.LEFT)
        self._check_leavers()

    finished_by_leavers = float("inf")

    def _check_leavers(self):
        if any(seq > self.finished_by_leavers for seq in self.running):
            self.abort()

    # The engine's calls. Each stage ends on a rank some time after all have entered it, by way of any one peer.

    def start(self, ok, number, on_success):
        """`number` is that of an agreement, or None for an admission."""
        self.called += 1
        self.running[self.called] = ok, number, on_success
        self._check_leavers()
        if len(self.running) == 1:
            self._enter(self.called)

    def _enter(self, seq):
        if not self.broken:
            started = self.view.started[seq]
            started[self.rank] = self.running[seq][0]
            if len(started) == self.size:
                self._end_stage("_on_tally", seq, all(started.values()))

    def _end_stage(self, handler, *args):
        for seat in self.view.seats.values():
            self.net.send(self.net.rng.choice(self.view.processes), seat.process, getattr(seat, handler), *args)

    def _on_tally(self, seq, answer):
        if self.broken or self.closed:
            return
        if (number := self.running[seq][1]) is None:
            return self._on_end(seq, answer)
        self.tallies[number] = answer
        self.view.tallied[seq] += 1
        if self.view.tallied[seq] == self.size:
            self._end_stage("_on_end", seq, answer)

    def _on_end(self, seq, answer):
        if not self.broken and not self.closed:
            self.finished.add(self.running[seq][1])
            # The user's loop and the control loop hear of things in either order.
            self.net.after(self.net.delay(), self.process, self.python, self.running.pop(seq)[2], answer)
            if self.running:
                self._enter(seq + 1)
