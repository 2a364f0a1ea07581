"""Sends and receives a pool's messages, on the loop that opened it."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

from .._base import log
from .._base.threads import LoopStoppedError
from .._diagnostics.answers import Turnover
from .._model import states
from .._model.member import Member
from .._net.sockets import knock
from .._rendezvous.peer import Peer
from .._runtime.runtime import Runtime
from ..errors import PeerLostError, StoreError
from .correspondent import TICK, Context, Correspondent, Self, describe
from .inbox import Inbox, Incoming, Receive
from .notes import Tag
from .outbox import Outgoing
from .pairs import FAREWELL_TIMEOUT, Dialler, Farewell, Formed
from .parcel import INLINE, Parcel
from .roster import News, Roster

REMEMBERED = 600.0  # for so long after a member has left, a commit that it had missed can still be made good
_STORE_TIMEOUT = 2.0
_KNOCK_EVERY = 1.0


def closed_error() -> Exception:
    return RuntimeError("the pool is closed")


class _Alarm:
    """Lets one task sleep until it is woken, or until a deadline."""

    def __init__(self, limit: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + limit
        self._future: asyncio.Future[bool] | None = None

    def wake(self, in_time: bool = True) -> None:
        if self._future and not self._future.done():
            self._future.set_result(in_time)

    def extend(self, seconds: float) -> None:
        self._deadline = self._loop.time() + seconds

    async def sleep(self) -> bool:
        """Return whether it was woken in time."""
        self._future = self._loop.create_future()
        timer = self._loop.call_at(self._deadline, self.wake, False) if self._deadline < math.inf else None
        try:
            return await self._future
        finally:
            if timer:
                timer.cancel()


class PostOffice:
    def __init__(self, runtime: Runtime, *, is_users: bool) -> None:
        self.runtime, self.roster, self.loop = runtime, Roster(), asyncio.get_running_loop()
        self.is_users, self._ledger = is_users, runtime.ledger
        self._ledger.count_messages()
        self._inbox, self._numbers = Inbox(), itertools.count(1)
        adopt, hear_farewell = (functools.partial(self._soon, each) for each in (self._adopt, self._hear_farewell))
        self._dialler = Dialler(runtime, adopt, hear_farewell)
        self._context = Context(runtime, self._inbox, self._dial, self.roster.cards.__contains__, self._keep_ticking)
        self._by_name: dict[str, Correspondent] = {}
        self._by_id: dict[int, Correspondent] = {}  # also under ids that have left
        self._inquiries: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()
        self._forgetting: dict[int, asyncio.TimerHandle] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._search: asyncio.Task[None] | None = None
        atexit.register(self._leave_at_exit)

    def hear_from_store(self, news: News) -> None:
        """On the control loop."""
        if news.own:
            self._dialler.answer_as(news.own)
            self._ledger.note_entry(news.own.member, len(news.came))
        self._soon(self._update, news)

    async def find(self, member: Member | int, *, in_roster: bool = False) -> Correspondent:
        """Return a member's correspondent, or raise `PeerLostError`.

        A newcomer's message may outrun the store's news. With `in_roster`, this gets that news even so.
        """
        id = member if isinstance(member, int) else member.id
        if id in self._inquiries or not (id in self.roster.cards or (id in self._by_id and not in_roster)):
            async with self._inquiries.setdefault(id, asyncio.Lock()):  # so that calls keep their order
                if id not in self.roster.cards:  # another member may have heard of it first
                    with contextlib.suppress(StoreError, TimeoutError):
                        await self.runtime.job_store.client.ask(["announce"], b"", _STORE_TIMEOUT)
        if self.roster.is_closed:
            raise closed_error()
        known = self._by_id.get(id)
        if card := self.roster.cards.get(id):
            return known or self._correspondent(card)
        if known and known.card.id == id and known.has_pair:
            return known
        who = f"member {id}" if isinstance(member, int) else describe(member)
        raise PeerLostError(f"{who} is not in the pool: it has left, died or fallen silent.", [id])

    async def send(self, parcel: Parcel, member: Member | int, tag: Tag, limit: float) -> None:
        alarm, peer = _Alarm(limit), await self.find(member)
        payload = parcel.copy() if isinstance(peer, Self) and parcel.size > INLINE else parcel.payload
        peer.send(message := Outgoing(next(self._numbers), tag, parcel.size, payload, alarm.wake))
        try:
            # The task commits with no pause before it returns, so a cancellation is either in time or too late.
            while not (message.is_claimed and peer.is_connected):
                if message.error:
                    raise message.error
                if not await alarm.sleep() and not (message.is_claimed and peer.is_connected):
                    why = "was still receiving it" if message.is_transmitted else "has not asked for it"
                    late = describe(peer.card.member)
                    raise TimeoutError(f"send(tag={tag!r}) timed out after {limit:g} s and is withdrawn: {late} {why}")
            parcel.check_unchanged()
            peer.outbox.commit(message)
        finally:
            peer.withdraw(message)

    async def receive(self, member: Member | int | None, tag: Tag, limit: float) -> tuple[Member, Any]:
        alarm, peer = _Alarm(limit), None
        if member is not None:
            known = self._by_id.get(member if isinstance(member, int) else member.id)
            if known and (message := self._inbox.take(known, tag)):  # from a member that may have left since
                return _open(message)
            peer = await self.find(member)
        if message := self._inbox.take(peer, tag):
            return _open(message)
        self._inbox.add(receive := Receive(peer, tag, alarm.wake))
        try:
            self._keep_ticking()
            if peer:
                peer.connect()  # by which its loss shows, even if the store is away
            if not await alarm.sleep() and not receive.message and (ticks := self._inbox.claim_ticks(receive)):
                alarm.extend(ticks * TICK)  # a message that is here has not come too late
                await alarm.sleep()
            if receive.message is None:
                sender = "" if peer is None else f" from {describe(peer.card.member)}"
                raise receive.error or TimeoutError(f"recv(tag={tag!r}) timed out: nothing came{sender} in {limit:g} s")
        except BaseException:
            self._inbox.give_up(receive)
            self._keep_ticking()
            raise
        return _open(receive.message)

    def close(self) -> concurrent.futures.Future[None]:
        """Fail the calls that wait, and return the future of its farewells."""
        self.roster.close()
        atexit.unregister(self._leave_at_exit)
        self._inbox.fail(None, closed_error)
        self._inbox.unclaim_unwanted()
        for peer in self._by_name.values():
            peer.close(closed_error)
        for waiting in filter(None, (self._ticker, self._search, *self._forgetting.values())):
            waiting.cancel()
        count = sum(isinstance(message.tag, str) or message.tag >= 0 for message in self._inbox.unreceived())
        if count and self.is_users:
            log.warning("the pool closes with %d messages that were taken for receives which had been given up", count)
        return self._leave()

    async def _look_for_dead(self) -> None:
        """A new store does not know who died with the last."""
        while cards := self.roster.unconfirmed():
            await asyncio.sleep(_KNOCK_EVERY)
            for card in filter(self.roster.is_unconfirmed, cards):
                try:
                    await knock((card.address, card.port), _KNOCK_EVERY)
                except ConnectionRefusedError:
                    self._update(News(None, [], [card.id], False))

    def _leave(self) -> concurrent.futures.Future[None]:
        others = (peer for peer in self._by_name.values() if not isinstance(peer, Self))
        owed = [(peer.card, commits) for peer in others if (commits := peer.outbox.commits)[1]]
        return self.runtime.thread.submit(self._dialler.leave(owed))

    def _leave_at_exit(self) -> None:
        with contextlib.suppress(LoopStoppedError, TimeoutError):  # the first in a forked child
            self._leave().result(2 * FAREWELL_TIMEOUT)

    def _soon(self, callback: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and left the pool open
            self.loop.call_soon_threadsafe(callback, *arguments)

    def _dial(self, card: Peer, generation: int) -> concurrent.futures.Future[None]:
        return self.runtime.thread.submit(self._dialler.dial(card, generation))

    def _hear_farewell(self, farewell: Farewell) -> None:
        if not self.roster.is_closed and (peer := self._by_name.get(farewell.sender)):
            peer.on_farewell(farewell.commits)

    def _adopt(self, formed: Formed) -> None:
        if not self.roster.is_closed:
            self._correspondent(formed.peer).adopt(formed)

    def _correspondent(self, card: Peer) -> Correspondent:
        if card.local_name not in self._by_name:
            kind = Self if card.local_name == self.roster.own.local_name else Correspondent
            self._by_name[card.local_name] = kind(self._context, card)
        peer = self._by_name[card.local_name]
        peer.update(card)
        if card.id not in self._by_id and card.id not in self.roster.cards:
            self._forget_later(card.id)
        self._by_id[card.id] = peer
        return peer

    def _update(self, news: News) -> None:
        if self.roster.is_closed:
            return
        is_entering = not self.roster.cards
        came, left = self.roster.update(news)
        if not is_entering:
            self._ledger.note_turnover([Turnover(card.member, "came") for card in came])
            self._ledger.note_turnover([Turnover(card.member, "left") for card in left])
        for card in left:
            if peer := self._by_id.get(card.id):
                peer.on_left()
                self._forget_later(card.id)
        for card in came:
            if card.local_name in self._by_name:
                self._correspondent(card)
        if news.own and self.roster.unconfirmed() and (self._search is None or self._search.done()):
            self._search = asyncio.create_task(self._look_for_dead())

    def _forget_later(self, id: int) -> None:
        if earlier := self._forgetting.get(id):
            earlier.cancel()
        self._forgetting[id] = self.loop.call_later(REMEMBERED, self._forget, id)

    def _forget(self, id: int) -> None:
        del self._forgetting[id]
        if id in self.roster.cards or (peer := self._by_id.get(id)) is None:
            return
        if peer.card.id == id and peer.has_pair:
            return self._forget_later(id)
        del self._by_id[id]
        if peer.card.id == id:
            del self._by_name[peer.card.local_name]
            peer.close(lambda: peer.lost("it left long ago"))

    def _keep_ticking(self) -> None:
        if self._ticker is None and self._inbox.is_waiting_for_senders and not self.roster.is_closed:
            self._ticker = self.loop.call_later(TICK, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        self._inbox.tick()
        self._keep_ticking()


def _open(message: Incoming) -> tuple[Member, Any]:
    assert isinstance(message.sender, Correspondent)
    content = message.content
    return message.sender.card.member, states.unpack_object(content) if type(content) is bytes else content.result()
