"""The sender's side of notes.py, for one receiver. No I/O."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .notes import CLAIM, COMMIT, FETCH, OFFER, RESUME, UNCLAIM, WITHDRAW, Commits, Note, Tag


@dataclass(eq=False, slots=True)
class Outgoing:
    number: int  # never the same twice in one pool, and never 0
    tag: Tag
    size: int
    payload: Any  # bytes, to go with the offer, or else what is to be transmitted
    wake: Callable[[], None]  # once it is claimed, or has failed
    is_transmitted: bool = False
    is_claimed: bool = False
    error: Exception | None = None


class Receiver(Protocol):
    """The way to the other end. While that is not connected it drops what it is given."""

    def post(self, note: Note) -> None: ...
    def transmit(self, number: int, channel: int, payload: Any) -> None: ...


class Outbox:
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._pending: dict[int, Outgoing] = {}
        self._uncounted: collections.deque[int] = collections.deque()
        self._commits = 0
        self._claimed: list[Outgoing] = []

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, message: Outgoing) -> bool:
        return message.number in self._pending

    @property
    def commits(self) -> Commits:
        return self._commits, list(self._uncounted)

    def add(self, message: Outgoing) -> None:
        self._pending[message.number] = message
        self._offer(message)

    def commit(self, message: Outgoing) -> None:
        """Hand over a message that is claimed."""
        del self._pending[message.number]
        self._commits += 1
        self._uncounted.append(message.number)
        self._receiver.post((COMMIT, message.number))

    def withdraw(self, message: Outgoing) -> None:
        """Take a message back, unless it has been committed or has failed."""
        if self._pending.pop(message.number, None):
            self._receiver.post((WITHDRAW, message.number, message.is_transmitted))

    def fail(self, error: Callable[[], Exception]) -> None:
        for message in list(self._pending.values()):
            self.withdraw(message)
            message.is_claimed, message.error = False, error()
            message.wake()

    def hear(self, note: Note) -> None:
        kind, number, *rest = note
        while kind == CLAIM and len(self._uncounted) > self._commits - rest[0]:
            self._uncounted.popleft()
        if (message := self._pending.get(number)) is None:
            return
        if kind == FETCH:
            message.is_transmitted = True
            self._receiver.transmit(number, rest[0], message.payload)
        elif kind == CLAIM:
            message.is_claimed = True
            self._claimed.append(message)
        elif kind == UNCLAIM:
            message.is_claimed = False

    def wake_claimed(self) -> None:
        """Call it once the notes that have come are heard: a busy sender finds claims that were long since dropped."""
        while self._claimed:
            self._claimed.pop().wake()

    def on_disconnect(self) -> None:
        self._claimed.clear()
        for message in self._pending.values():
            message.is_claimed = message.is_transmitted = False

    def on_connect(self) -> None:
        self._receiver.post((RESUME, *self.commits))
        for message in self._pending.values():
            self._offer(message)

    def _offer(self, message: Outgoing) -> None:
        inline = message.payload if type(message.payload) is bytes else None
        self._receiver.post((OFFER, message.number, message.tag, message.size, inline))
