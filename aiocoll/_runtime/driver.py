"""Feeds a group's membership machine with the engine's events and the user's calls, and carries out its actions."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

import msgspec

from .. import _engine
from .._engine.events import Broke, ContactChanged, Departed, GroupEvent, NoteReceived, Reported
from .._membership import events
from .._membership.events import Action, Event
from .._membership.machine import Membership
from .._membership.messages import Message
from .control import MEMBERSHIP, Control

_NO, _YES = 1, 2  # so that the least of them is the answer, and 0 is none yet
_decode = msgspec.msgpack.Decoder(Message).decode


class Vote:
    """One call of `agree`. The engine reduces the first byte of `tally`, and then copies it to the second."""

    def __init__(self, number: int, ok: bool) -> None:
        self.number, self.tally = number, bytearray((_YES if ok else _NO, 0))
        self.answer: bool | None = None
        self._given_up: Callable[[], bool] = bool

    def withdraw_if(self, given_up: Callable[[], bool]) -> None:
        """Withdraw the vote if `given_up()` as the group breaks, which can be before its own caller runs again."""
        self._given_up = given_up

    def tallied(self, final: bool) -> events.Tallied:
        return events.Tallied(self.number, self.tally[1] == _YES, final)


class Driver:
    """Runs the machine under a lock, so that an agreement in a whole group needs no thread but its caller's."""

    def __init__(self, machine: Membership, core: _engine.Group, control: Control, heartbeat: float) -> None:
        self._machine, self._core, self._control, self._heartbeat = machine, core, control, heartbeat
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()
        self._votes: dict[int, Vote] = {}  # those without an answer, in order
        self._on_change: Callable[[Action], None] = lambda _: None

    def send_changes_to(self, on_change: Callable[[Action], None]) -> None:
        """Give it the actions of `recover` and `admit`, on the control loop. None comes before a user asks."""
        self._on_change = on_change

    def feed(self, event: Event) -> None:
        """Give the machine an event, from any thread."""
        with self._lock:
            for action in self._machine.handle(event):
                match action:
                    case events.Answer(number, answer):
                        self._votes.pop(number).answer = answer
                        if self._machine.broken:  # before that nobody waits, or the `Broke` to come wakes them
                            self._soon(self._control.notify)
                    case events.Send(ranks, message):
                        self._core.post_note(ranks, MEMBERSHIP + msgspec.msgpack.encode(message))
                    case events.Expel(losses):
                        self._core.expel([(rank, *loss) for rank, loss in losses.items()])
                        self._soon(self._control.notify)
                    case events.SetTimer():
                        self._soon(self._loop.call_later, self._heartbeat, self._tick)
                    case _:
                        self._soon(self._change, action)

    def on_event(self, event: GroupEvent) -> None:
        match event:
            case NoteReceived(peer, note) if note.startswith(MEMBERSHIP):
                self.feed(events.Received(peer, _decode(note.removeprefix(MEMBERSHIP))))
            case ContactChanged() | Reported() | Departed():
                self.feed(event)
            case Broke():
                with self._lock:
                    for vote in list(self._votes.values()):
                        self._read_tally(vote)
                        if vote._given_up():
                            self.feed(events.Withdrew(vote.number))
                    self.feed(event)

    def vote(self, ok: bool, quorum: int | None) -> Vote | None:
        """Begin an agreement, before the engine's call starts. Gives None if this rank has retired, and so votes no."""
        self._core.working()  # refuses a forked child, whose copy of the lock may be held for ever
        with self._lock:
            if self._machine.retired:
                return None
            number = self._machine.agreements + 1
            vote = self._votes[number] = Vote(number, ok)
            self.feed(events.Voted(ok, quorum))
            return vote

    def finish(self, vote: Vote) -> bool:
        """Return the answer, once the engine's call has succeeded."""
        with self._lock:
            self._read_tally(vote, final=True)
        return vote.tally[1] == _YES

    def withdraw(self, vote: Vote) -> bool:
        """Vote no after all, once the engine's call has failed. Returns False if it is too late."""
        with self._lock:
            if self._machine.left_out:
                return True
            self._read_tally(vote)
            self.feed(events.Withdrew(vote.number))
            return not self._machine.has_cast(vote.number)

    def _read_tally(self, vote: Vote, final: bool = False) -> None:
        """Feed the vote's tally, if it has one. The engine runs its calls in order, so those before it are over."""
        if vote.tally[1]:
            for each in [each for each in self._votes.values() if each.number <= vote.number]:
                self.feed(each.tallied(final or each is not vote))

    def _soon(self, callback: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, with the last group
            self._loop.call_soon_threadsafe(callback, *args)

    def _change(self, action: Action) -> None:
        if not self._control.closed:
            self._control.notify()  # the waiters run once this has returned, or raised
            self._on_change(action)

    def _tick(self) -> None:
        if not self._control.closed:
            self.feed(events.Tick())
