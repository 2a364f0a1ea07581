"""Makes a group of some of a pool's members.

The oldest of them names the attempt, in a message to each. Whoever then gives up tells the others, who would otherwise
wait for its connections.
"""

import asyncio
import collections
import contextlib
import math
import secrets
import weakref
from collections.abc import Coroutine, Sequence
from typing import Any

from .._api.group import Group, public_group
from .._api.internal import open_group
from .._base.values import finite, printable
from .._diagnostics.diagnosis import raised
from .._model.member import Member
from .._model.spec import digest
from .._rendezvous.local_ranks import with_local_ranks
from .._rendezvous.peer import Peer, check_compatible
from .._runtime.forming import form
from .._runtime.local_group import View
from ..errors import AbortedError, InitTimeoutError, MismatchError, PeerLostError
from .correspondent import describe
from .parcel import Parcel
from .post_office import PostOffice, closed_error


def _own_tag(topic: object) -> int:
    return -1 - (digest(topic) >> 2)


class GroupMaker:
    def __init__(self, office: PostOffice) -> None:
        self._office = office
        self._turns: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()  # by the tag
        self._tellings: set[asyncio.Task[None]] = set()

    async def make(self, members: Sequence[Member | int], timeout: float) -> Group:
        office = self._office
        cards = [(await office.find(member, in_roster=True)).card for member in members]
        ids = [card.id for card in cards]
        if len(set(ids)) < len(ids):
            raise ValueError("members names a member twice")
        if office.roster.own.id not in ids:
            raise ValueError(f"{describe(office.roster.own.member)} is not among the members: only they call group()")
        check_compatible(cards)
        attempt = _Attempt(office, cards)
        try:
            async with asyncio.timeout(finite(timeout)) as limit, self._turns.setdefault(attempt.tag, asyncio.Lock()):
                return await attempt.run()
        except BaseException as error:
            failure = attempt.timed_out(timeout) if limit.expired() else error
            if attempt.view_id and not attempt.was_called_off:
                for card in attempt.others:
                    self._tell(raised(failure), card, _own_tag(attempt.view_id))
            if failure is error:
                raise
            raise failure from None

    def _tell(self, reason: str, card: Peer, tag: int) -> None:
        async def tell() -> None:
            with contextlib.suppress(Exception):  # it has no need to know
                await self._office.send(Parcel(reason), card.id, tag, self._office.runtime.options.timeout)

        self._tellings.add(task := asyncio.create_task(tell()))
        task.add_done_callback(self._tellings.discard)


class _Attempt:
    def __init__(self, office: PostOffice, cards: list[Peer]) -> None:
        self._office, self._cards, self._ids = office, cards, [card.id for card in cards]
        self._rank = self._ids.index(office.roster.own.id)
        self._leader = min(cards, key=lambda card: card.id)
        self.others = cards[: self._rank] + cards[self._rank + 1 :]
        # In a user's call another order is a mistake. Two subscribers may each make a link to the other at once.
        self.tag = _own_tag(sorted(self._ids) if office.is_users else self._ids)
        self.view_id, self.was_called_off = "", False
        self._is_named, self._missing = asyncio.Event(), {self._leader.id}
        self._group: Group | None = None

    async def run(self) -> Group:
        steps = self._form(), self._hear_of_failure(), self._hear_of_loss()
        try:
            await _first_of(steps)
        except BaseException:
            if self._group:
                self._office.runtime.close_soon(self._group._internal.local)
            raise
        assert self._group is not None
        return self._group

    def timed_out(self, timeout: float) -> InitTimeoutError:
        late = [card for card in self.others if card.id in self._missing]
        who = " and ".join(describe(card.member) for card in late[:8]) or "some of the members"
        message = f"{who} did not call group() with the same members, or did not connect, within {timeout:g} s"
        return InitTimeoutError(message, [card.id for card in late])

    async def _form(self) -> None:
        runtime = self._office.runtime
        await (self._name() if self._leader.id == self._ids[self._rank] else self._learn_name())
        roles = collections.Counter(card.role or "member" for card in self._cards)
        name = " + ".join(f"{count} x {role}" if count > 1 else role for role, count in roles.items())
        view = View(self.view_id, f"pool: {name}"[:200], with_local_ranks(self._cards))
        local = await runtime.thread.call(form(runtime, view, self._rank, math.inf))
        self._group = public_group(await open_group(runtime, local))

    async def _name(self) -> None:
        async def invite(card: Peer) -> None:
            await self._office.send(Parcel((self.view_id, self._ids)), card.member, self.tag, math.inf)
            self._missing.remove(card.id)

        self.view_id, self._missing = secrets.token_hex(16), {card.id for card in self.others}
        self._is_named.set()
        try:
            async with asyncio.TaskGroup() as tasks:
                for card in self.others:
                    tasks.create_task(invite(card))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _learn_name(self) -> None:
        while True:
            _, (view_id, order) = await self._office.receive(self._leader.member, self.tag, math.inf)
            try:  # the invitation may have been taken for an earlier call, and since been called off
                await self._office.receive(self._leader.member, _own_tag(view_id), 0)
            except TimeoutError:
                break
        self.view_id = view_id
        self._missing.clear()
        self._is_named.set()
        if order != self._ids:
            calls = {self._ids.index(self._leader.id): f"group({order})", self._rank: f"group({self._ids})"}
            message = f"{describe(self._leader.member)} gave the members in another order: {order}, not {self._ids}"
            raise MismatchError(message, seq=None, calls=calls)

    async def _hear_of_failure(self) -> None:
        await self._is_named.wait()
        member, reason = await self._office.receive(None, _own_tag(self.view_id), math.inf)
        self.was_called_off = True
        raise AbortedError(self._ids.index(member.id), printable(f"{describe(member)}, in group(): {reason}"))

    async def _hear_of_loss(self) -> None:
        roster = self._office.roster
        await roster.until(lambda: not all(id in roster.cards for id in self._ids))
        self.was_called_off = True
        if roster.is_closed:
            raise closed_error()
        lost = [card for card in self._cards if card.id not in roster.cards]
        raise PeerLostError(
            f"{describe(lost[0].member)} left the pool before the group formed.", [card.id for card in lost]
        )


async def _first_of(steps: Sequence[Coroutine[Any, Any, None]]) -> None:
    """Run them until one ends, and end as the first of those that have."""
    tasks = list(map(asyncio.create_task, steps))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
