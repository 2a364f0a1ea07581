"""Feeds a group's membership machine with the engine's news and the user's calls, and carries out what it decides."""

import asyncio
import contextlib
import struct
import threading
from collections.abc import Callable

import msgspec

from .. import _engine
from .._engine import Contact, EventKind, Presence
from .._membership import events
from .._membership.electorate import Electorate
from .._membership.events import Action, Event, Loss
from .._membership.machine import Membership
from .._membership.messages import Message
from .control import MEMBERSHIP, Control

_SIGHTING = struct.Struct("<iBi")  # as in wire.h, after a count of 4 bytes
_NO, _YES = 1, 2  # so that the least of them is the answer, and 0 is none yet
_MOST_TICKS = 60  # so that a refused link is judged even with no peer_timeout
_decode = msgspec.msgpack.Decoder(Message).decode


class Vote:
    """One call of `agree`. The engine reduces the first byte of `tally`, and then copies it to the second."""

    def __init__(self, number: int, ok: bool) -> None:
        self.number, self.tally = number, bytearray((_YES if ok else _NO, 0))
        self.answer: bool | None = None
        self._given_up: Callable[[], bool] = bool

    def withdraw_if(self, given_up: Callable[[], bool]) -> None:
        """Asked as the group breaks, which can bring the others to the vote before its own caller runs again."""
        self._given_up = given_up

    def tallied(self, final: bool) -> events.Tallied:
        return events.Tallied(self.number, self.tally[1] == _YES, final)


class Driver:
    """Safe from any thread, so that an agreement in a whole group needs no other than its caller's."""

    def __init__(
        self,
        core: _engine.Group,
        control: Control,
        heartbeat: float,
        peer_timeout: float,
        electorate: Electorate,
        has_arbiter: bool,
    ) -> None:
        self._core, self._control, self._heartbeat = core, control, heartbeat
        self._loop = asyncio.get_running_loop()
        quiet_ticks = min(_MOST_TICKS, _engine.QUIET_SHARE * peer_timeout / heartbeat)
        self.machine = Membership(control.rank, control.size, quiet_ticks, electorate, has_arbiter)
        self._lock = threading.RLock()
        self._votes: dict[int, Vote] = {}  # those without an answer, in order
        self._build: Callable[[Action], None] = lambda _: None

    def build_with(self, build: Callable[[Action], None]) -> None:
        """It gets the actions that concern the next group, on the control loop. None comes before a user asks."""
        self._build = build

    def feed(self, event: Event) -> None:
        with self._lock:
            for action in self.machine.handle(event):
                match action:
                    case events.Answer(number, answer):
                        self._votes.pop(number).answer = answer
                        if self._control.broken:  # or its caller waits for the engine, and not here
                            self._soon(self._control.notify)
                    case events.Send(ranks, message):
                        self._core.post_note(ranks, MEMBERSHIP + msgspec.msgpack.encode(message))
                    case events.Expel(losses):
                        self._core.expel([(rank, *loss) for rank, loss in losses.items()])
                    case _:
                        self._soon(self._perform, action)

    def feed_and_notify(self, event: Event) -> None:
        """On the control loop, whose tasks may wait for what the event changes."""
        self.feed(event)
        self._control.notify()

    def _soon(self, callback: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, with the last group
            self._loop.call_soon_threadsafe(callback, *args)

    def _perform(self, action: Action) -> None:
        if isinstance(action, events.SetTimer):
            self._loop.call_later(self._heartbeat, self._tick)
        elif not self._control.closed:
            self._build(action)
            self._control.notify()

    def _tick(self) -> None:
        if not self._control.closed:
            self.feed_and_notify(events.Tick())

    def on_event(self, event: _engine.Event) -> None:
        kind, peer = event.kind, event.peer
        if kind is EventKind.NOTE and event.detail[0].startswith(MEMBERSHIP):
            self.feed(events.Received(peer, _decode(event.detail[0][len(MEMBERSHIP) :])))
        elif kind is EventKind.GONE:
            self.feed(events.Departed(peer, Presence(event.detail)))
        elif kind is EventKind.CONTACT:
            self.feed(events.ContactChanged(peer, Contact(event.detail)))
        elif kind is EventKind.REPORT:
            sightings = list(_SIGHTING.iter_unpack(event.detail[0][4:]))
            gone = {rank: Loss(Presence(presence), other_end) for rank, presence, other_end in sightings if presence}
            self.feed(events.Reported(peer, {rank for rank, _, _ in sightings} - gone.keys(), gone))
        elif kind is EventKind.BROKEN:
            with self._lock:
                for vote in list(self._votes.values()):
                    self._read_tally(vote)
                    if vote._given_up():
                        self.feed(events.Withdrew(vote.number))
                self.feed(events.Broke())

    def vote(self, ok: bool, quorum: int | None) -> Vote | None:
        """Before the engine's call starts. None once this rank has called `recover`, and so votes no."""
        self._core.working()  # refuses a forked child, whose copy of the lock may be held for ever
        with self._lock:
            if self.machine.acceptor.request_count:
                return None
            number = self.machine.voter.called + 1
            vote = self._votes[number] = Vote(number, ok)
            self.feed(events.Voted(ok, quorum))
            return vote

    def finish(self, vote: Vote) -> bool:
        """The answer, once the engine's call has succeeded."""
        with self._lock:
            self._read_tally(vote, final=True)
        return vote.tally[1] == _YES

    def withdraw(self, vote: Vote) -> bool:
        """Once the engine's call has failed: vote no after all. False if it is too late."""
        with self._lock:
            if self.machine.verdicts.left_out:
                return True
            self._read_tally(vote)
            self.feed(events.Withdrew(vote.number))
            return not self.machine.voter.is_cast(vote.number)

    def _read_tally(self, vote: Vote, final: bool = False) -> None:
        """The engine runs its calls in order, so those before one that has a tally are over."""
        if vote.tally[1]:
            for each in [each for each in self._votes.values() if each.number <= vote.number]:
                self.feed(each.tallied(final or each is not vote))
