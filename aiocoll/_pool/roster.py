"""A member's copy of its pool's list of members."""

import asyncio
import collections
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self

from .._model.member import Member
from .._rendezvous.peer import Peer


class Change(NamedTuple):
    """The members that have come to a pool, and those that have then left it."""

    came: list[Member]
    left: list[Member]


class News(NamedTuple):
    """What the store has said."""

    own: Peer | None  # if it has just taken this member in, and so lists all that it has
    came: list[Peer]
    left: list[int]
    is_settled: bool


class Changes:
    """Yields each change since it was made, until the pool closes. Cancelling a wait loses none."""

    def __init__(self, roster: "Roster") -> None:
        self._roster = roster
        self.unseen: collections.deque[Change] = collections.deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        await self._roster.until(lambda: self.unseen)
        if not self.unseen:
            raise StopAsyncIteration
        return self.unseen.popleft()


class Roster:
    """Used on the pool's loop."""

    own: Peer

    def __init__(self) -> None:
        self.cards: dict[int, Peer] = {}
        self.is_closed = False
        self._unconfirmed: set[int] = set()  # those that the present store has yet to list
        self._followers: weakref.WeakSet[Changes] = weakref.WeakSet()
        self._changed = asyncio.Event()

    def members(self, role: str | None) -> list[Member]:
        """List the members, oldest first. A role matches in any letter case."""
        cards = (self.cards[id] for id in sorted(self.cards))
        return [card.member for card in cards if role is None or (card.role or "").casefold() == role.casefold()]

    def unconfirmed(self) -> list[Peer]:
        """List the members that have not come back to a new store, though they still may."""
        return [self.cards[id] for id in sorted(self._unconfirmed)]

    def is_unconfirmed(self, card: Peer) -> bool:
        return card.id in self._unconfirmed

    def follow(self) -> Changes:
        self._followers.add(changes := Changes(self))
        return changes

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true, or the pool has closed."""
        while not (condition() or self.is_closed):
            await self._changed.wait()

    def update(self, news: News) -> tuple[list[Peer], list[Peer]]:
        """Return the cards of those that have come, and of those that have left."""
        if news.own:
            self.own, self._unconfirmed = news.own, set(self.cards)
        came = [card for card in news.came if card.id not in self.cards]
        self.cards |= {card.id: card for card in came}
        self._unconfirmed.difference_update(card.id for card in news.came)
        gone = {*news.left, *(self._unconfirmed if news.is_settled else ())}
        self._unconfirmed -= gone
        left = [self.cards.pop(id) for id in sorted(gone) if id in self.cards]
        for follower in self._followers if came or left else ():
            follower.unseen.append(Change([card.member for card in came], [card.member for card in left]))
        self._notify()
        return came, left

    def close(self) -> None:
        self.is_closed = True
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
