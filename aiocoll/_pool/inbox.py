"""The receiver's side of notes.py, for all senders: which messages to fetch and claim, and who gets them. No I/O.

No receive is tied to a message before that is committed. So a sender that stalls only has others claimed beside it.
"""

import bisect
import collections
import enum
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from .notes import CLAIM, COMMIT, FETCH, OFFER, RESUME, UNCLAIM, WITHDRAW, Commits, Note, Tag

LARGE = 4 << 20
LARGE_AHEAD = 4  # messages of one tag that are fetched for receives from anyone, beside those that have stalled


class Sender(Protocol):
    """The way to the other end."""

    def post(self, note: Note) -> None: ...
    def take_channel(self) -> int: ...
    def fetch(self, number: int, channel: int) -> None: ...
    def cancel_fetch(self, number: int) -> None: ...
    def bytes_received(self) -> int: ...
    def ticks_to_answer(self) -> int: ...


class _Stage(enum.IntEnum):
    OFFERED, FETCHING, HELD, CLAIMED = range(4)


@dataclass(eq=False, slots=True)
class Incoming:
    sender: Sender
    number: int
    tag: Tag
    size: int
    content: Any  # as it came with the offer, or as it was fetched
    stage: _Stage
    was_claimed: bool = False  # so that the sender may have committed it
    ticks: int = 0  # since it last moved
    progress: int = 0
    has_stalled: bool = False
    turn: int = 0  # once it is committed


@dataclass(eq=False, slots=True)
class Receive:
    sender: Sender | None
    tag: Tag
    wake: Callable[[], None]  # once it has a message, or has failed
    message: Incoming | None = None
    error: Exception | None = None


@dataclass(eq=False)
class _Line:
    """All that has one tag."""

    # Only the first of each sender's is attended to, and the senders take turns.
    offered: dict[Sender, collections.OrderedDict[int, Incoming]] = field(default_factory=dict)
    committed: list[Incoming] = field(default_factory=list)  # which no waiting receive takes
    receives: dict[Sender | None, collections.OrderedDict[Receive, None]] = field(default_factory=dict)

    def firsts(self) -> list[Incoming]:
        return [next(iter(messages.values())) for messages in self.offered.values()]

    def is_wanted(self, message: Incoming) -> bool:
        return None in self.receives or message.sender in self.receives


@dataclass(eq=False)
class _Account:
    """All that concerns one sender."""

    offered: dict[int, Incoming] = field(default_factory=dict)
    in_doubt: dict[int, Incoming] = field(default_factory=dict)  # claimed over a connection that has ended
    receives: set[Receive] = field(default_factory=set)
    commits: int = 0


class Inbox:
    """Its owner calls `tick` at short intervals, for as long as it `is_waiting_for_senders`."""

    def __init__(self) -> None:
        self._lines: dict[Tag, _Line] = collections.defaultdict(_Line)
        self._accounts: dict[Sender, _Account] = collections.defaultdict(_Account)
        self._ticking: set[Tag] = set()
        self._turns = itertools.count()

    @property
    def is_waiting_for_senders(self) -> bool:
        return bool(self._ticking)

    def has_doubts_about(self, sender: Sender) -> bool:
        """Whether only a new connection can tell if some message of this sender's was committed."""
        return bool(self._accounts[sender].in_doubt)

    def awaits(self, sender: Sender) -> bool:
        return bool(self._accounts[sender].receives)

    def has_offers_from(self, sender: Sender) -> bool:
        return bool(self._accounts[sender].offered)

    def unreceived(self) -> Iterator[Incoming]:
        return itertools.chain.from_iterable(line.committed for line in self._lines.values())

    def take(self, sender: Sender | None, tag: Tag) -> Incoming | None:
        """Take a message that is already committed."""
        for index, message in enumerate(self._lines[tag].committed if tag in self._lines else ()):
            if sender in (None, message.sender):
                del self._lines[tag].committed[index]
                self._review(tag)
                return message
        return None

    def add(self, receive: Receive) -> None:
        """Have a receive wait, for which there was nothing to `take`."""
        self._lines[receive.tag].receives.setdefault(receive.sender, collections.OrderedDict())[receive] = None
        if receive.sender:
            self._accounts[receive.sender].receives.add(receive)
        self._review(receive.tag)

    def claim_ticks(self, receive: Receive) -> int:
        """Return how long it may take to get a message that has been claimed for it, or 0 if none has."""
        firsts = self._lines[receive.tag].firsts() if receive.tag in self._lines else []
        claimed = [each for each in firsts if each.stage is _Stage.CLAIMED and not each.has_stalled]
        return max(
            (each.sender.ticks_to_answer() for each in claimed if receive.sender in (None, each.sender)), default=0
        )

    def give_up(self, receive: Receive) -> None:
        """End a receive whose message, if it has got one, goes to the next."""
        if receive.message:
            self._deliver(receive.message)
        elif not receive.error:
            self._remove(receive)
        self._review(receive.tag)

    def fail(self, sender: Sender | None, error: Callable[[], Exception]) -> None:
        """Fail the receives that name this sender, or for None all."""
        everyone = (each for line in self._lines.values() for alike in line.receives.values() for each in alike)
        failed = list(self._accounts[sender].receives if sender else everyone)
        for receive in failed:
            self._remove(receive)
            receive.error = error()
            receive.wake()
        for tag in {receive.tag for receive in failed}:
            self._review(tag)

    def hear(self, sender: Sender, note: Note) -> None:
        kind, number, *rest = note
        account = self._accounts[sender]
        if kind == RESUME:
            return self.settle_doubts(sender, (number, rest[0]))
        if kind == OFFER:
            tag, size, inline = rest
            message = Incoming(sender, number, tag, size, inline, _Stage.OFFERED if inline is None else _Stage.HELD)
            account.offered[number] = message
            self._lines[tag].offered.setdefault(sender, collections.OrderedDict())[number] = message
        else:
            message = self._forget(account.offered[number])
        if kind == COMMIT:
            account.commits += 1
            self._commit(message)
        elif kind == WITHDRAW and message.stage is _Stage.FETCHING and not rest[0]:
            sender.cancel_fetch(number)
        self._review(message.tag)

    def on_fetched(self, sender: Sender, number: int, content: Any) -> None:
        if message := self._accounts[sender].offered.get(number):
            message.content, message.stage, message.has_stalled = content, _Stage.HELD, False
            self._review(message.tag)

    def on_disconnect(self, sender: Sender) -> None:
        account = self._accounts[sender]
        messages = list(map(self._forget, list(account.offered.values())))
        account.in_doubt |= {message.number: message for message in messages if message.was_claimed}
        for tag in {message.tag for message in messages}:
            self._review(tag)

    def settle_doubts(self, sender: Sender, commits: Commits) -> None:
        account = self._accounts[sender]
        in_doubt, account.in_doubt, account.commits = account.in_doubt, {}, commits[0]
        for number in commits[1]:
            if message := in_doubt.get(number):
                self._commit(message)
                self._review(message.tag)

    def close_account(self, sender: Sender) -> None:
        """Forget a sender that is gone for good. What it has committed stays."""
        self._accounts.pop(sender, None)

    def unclaim_unwanted(self) -> None:
        for tag in list(self._ticking):
            line = self._lines[tag]
            for message in line.firsts():
                if message.stage is _Stage.CLAIMED and not line.is_wanted(message):
                    message.stage = _Stage.HELD
                    message.sender.post((UNCLAIM, message.number))

    def tick(self) -> None:
        self.unclaim_unwanted()
        for tag in list(self._ticking):
            for message in self._lines[tag].firsts():
                if message.stage is _Stage.FETCHING and message.progress != (now := message.sender.bytes_received()):
                    message.progress, message.ticks, message.has_stalled = now, 0, False
                elif message.stage in (_Stage.FETCHING, _Stage.CLAIMED):
                    message.ticks += 1
                    message.has_stalled |= message.ticks >= message.sender.ticks_to_answer()
            self._review(tag)

    def _forget(self, message: Incoming) -> Incoming:
        del self._accounts[message.sender].offered[message.number]
        offered = self._lines[message.tag].offered
        del offered[message.sender][message.number]
        if not offered[message.sender]:
            del offered[message.sender]
        return message

    def _remove(self, receive: Receive) -> None:
        receives = self._lines[receive.tag].receives
        del receives[receive.sender][receive]
        if not receives[receive.sender]:
            del receives[receive.sender]
        if receive.sender:
            self._accounts[receive.sender].receives.remove(receive)

    def _commit(self, message: Incoming) -> None:
        offered = self._lines[message.tag].offered
        if message.sender in offered:
            offered[message.sender] = offered.pop(message.sender)
        message.turn = next(self._turns)
        self._deliver(message)

    def _deliver(self, message: Incoming) -> None:
        line = self._lines[message.tag]
        if not (receives := line.receives.get(message.sender) or line.receives.get(None)):
            return bisect.insort(line.committed, message, key=lambda each: each.turn)
        self._remove(receive := next(iter(receives)))
        receive.message = message
        receive.wake()

    def _review(self, tag: Tag) -> None:
        """Fetch and claim what the receives of this tag need."""
        line = self._lines[tag]
        firsts = line.firsts()
        if firsts and line.receives:
            self._pursue(line, firsts)
        if any(_needs_ticks(line, message) for message in firsts):
            self._ticking.add(tag)
        else:
            self._ticking.discard(tag)
        if not (firsts or line.receives or line.committed):
            del self._lines[tag]

    def _pursue(self, line: _Line, firsts: list[Incoming]) -> None:
        lively = [each for each in firsts if not each.has_stalled and each.sender not in line.receives]
        unserved = len(line.receives.get(None, ())) - sum(each.stage is _Stage.CLAIMED for each in lively)
        room = LARGE_AHEAD - sum(each.stage is not _Stage.OFFERED and each.size > LARGE for each in lively)
        for message in firsts:
            is_named = message.sender in line.receives
            if not is_named and unserved <= 0:
                continue
            if message.stage is _Stage.HELD:
                message.stage, message.was_claimed, message.ticks = _Stage.CLAIMED, True, 0
                message.sender.post((CLAIM, message.number, self._accounts[message.sender].commits))
                unserved -= not (is_named or message.has_stalled)
            elif message.stage is _Stage.OFFERED and (is_named or message.size <= LARGE or room > 0):
                message.stage, channel = _Stage.FETCHING, message.sender.take_channel()
                message.sender.post((FETCH, message.number, channel))
                message.sender.fetch(message.number, channel)
                room -= not is_named and message.size > LARGE


def _needs_ticks(line: _Line, message: Incoming) -> bool:
    if message.stage is _Stage.CLAIMED and not line.is_wanted(message):
        return True
    return message.stage in (_Stage.FETCHING, _Stage.CLAIMED) and not message.has_stalled
