"""One other process of a pool: it connects to that when there is need, and decides when it is lost."""

import asyncio
import concurrent.futures
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.values import printable
from .._model.member import Member
from .._net.reach import ADVICE
from .._net.sockets import is_shortage
from .._rendezvous.peer import Peer
from .._runtime.runtime import Runtime
from ..errors import AuthError, PeerLostError
from .inbox import Inbox
from .notes import CLAIM, COMMIT, FETCH, Commits, Note
from .outbox import Outbox, Outgoing
from .pairs import Ending, Formed, Pair

TICK = 0.01
MAX_SENDS = 16_384
IDLE_TIME = 60.0  # after which a pair is given up, so that it costs no heartbeats and no descriptors
_MOST_FAILURES = 3  # of pairs, with no message delivered in between
_SPARE_BACKLOG = 4096
_ASK_AGAIN = 1.0  # whether a message was committed


class Context(NamedTuple):
    """What a pool's correspondents share."""

    runtime: Runtime
    inbox: Inbox
    dial: Callable[[Peer, int], concurrent.futures.Future[None]]
    is_member: Callable[[int], bool]
    on_activity: Callable[[], None]  # of the inbox


def describe(member: Member) -> str:
    role = f"role {member.role}, " if member.role else ""
    return printable(f"member {member.id} ({role}host {member.host}, pid {member.pid})")


class Correspondent:
    """It outlasts the process's pairs and ids. All its methods run on the pool's loop."""

    def __init__(self, context: Context, card: Peer) -> None:
        self._context, self._inbox, self.card = context, context.inbox, card
        self._loop = asyncio.get_running_loop()
        self.outbox = Outbox(self)
        self._pair: Pair | None = None
        self._dialling: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None  # to end an idle pair, or to dial again
        self._generation = self._failures = 0
        self._adopted, self._was_used = (0, ""), False

    @property
    def is_connected(self) -> bool:
        return self._pair is not None and self._pair.is_open

    @property
    def has_pair(self) -> bool:
        """Whether notes may yet come, as they do from a pair that has just broken."""
        return self._pair is not None

    def update(self, card: Peer) -> None:
        self.card = max(self.card, card, key=lambda each: each.id)

    def lost(self, why: str) -> PeerLostError:
        return PeerLostError(f"the pool lost {describe(self.card.member)}: {why}.", [self.card.id])

    def send(self, message: Outgoing) -> None:
        if len(self.outbox) >= MAX_SENDS:
            raise ValueError(f"{MAX_SENDS} sends to {describe(self.card.member)} already wait to be received")
        self.outbox.add(message)
        self.connect()

    def withdraw(self, message: Outgoing) -> None:
        if self._pair and message in self.outbox:
            self._pair.let_go(message.number, message.size)
        self.outbox.withdraw(message)

    def connect(self) -> None:
        if self._pair is None and self._dialling is None:
            self._generation += 1
            self._dialling = asyncio.wrap_future(self._context.dial(self.card, self._generation))
            self._dialling.add_done_callback(self._on_dialled)

    def adopt(self, formed: Formed) -> None:
        self.update(formed.peer)
        self._generation = max(self._generation, formed.generation)
        if formed.priority < self._adopted:  # its notes may be older than some that have been heard
            formed.discard()
            return self.connect()
        self._adopted = formed.priority
        self._disconnect()
        self._pair = Pair(self._context.runtime, formed, self._hear, self.outbox.wake_claimed, self._on_end)
        self._pair.listen()
        self.outbox.on_connect()
        self._set_timer(IDLE_TIME, self._end_if_idle)

    def on_left(self) -> None:
        """Hear from the store that it has left. A pair knows better, and may still hold its last message."""
        if self._pair is None:
            self._fail(functools.partial(self.lost, "it has left, died or fallen silent"))

    def on_farewell(self, commits: Commits) -> None:
        self._disconnect()
        self._inbox.settle_doubts(self, commits)
        self._fail(functools.partial(self.lost, "it has left"))

    def close(self, error: Callable[[], Exception]) -> None:
        self._disconnect()
        self._fail(error)
        self._inbox.close_account(self)
        if self._dialling:
            self._dialling.cancel()

    # The inbox and the outbox call these.

    def post(self, note: Note) -> None:
        if pair := self._pair:
            self._was_used = True
            pair.post(note)
            if pair.backlog > _SPARE_BACKLOG + 2 * len(self.outbox):  # a hung peer, and sends that keep timing out
                pair.end()

    def transmit(self, number: int, channel: int, payload: Any) -> None:
        if self._pair:
            self._pair.transmit(number, channel, payload)

    def take_channel(self) -> int:
        return self._pair.take_channel() if self._pair else 0

    def fetch(self, number: int, channel: int) -> None:
        def on_fetched(work: asyncio.Future[Any]) -> None:
            self._inbox.on_fetched(self, number, work)
            self._context.on_activity()

        if self._pair:
            self._pair.fetch(number, channel, on_fetched)

    def cancel_fetch(self, number: int) -> None:
        if self._pair:
            self._pair.cancel_fetch(number)

    def bytes_received(self) -> int:
        return self._pair.bytes_received() if self._pair else 0

    def ticks_to_answer(self) -> int:
        return 2 + math.floor(4 * (self._pair.latency if self._pair else 0) / TICK)

    def _hear(self, note: Note) -> None:
        if note[0] in (CLAIM, COMMIT):
            self._failures = 0
        if note[0] >= FETCH:
            return self.outbox.hear(note)
        self._inbox.hear(self, note)
        self._context.on_activity()

    def _disconnect(self) -> None:
        if self._timer:
            self._timer.cancel()
        if pair := self._pair:
            self._pair = None
            pair.detach()
            pair.end()
            self.outbox.on_disconnect()
            self._inbox.on_disconnect(self)
            self._context.on_activity()

    def _on_end(self, ending: Ending) -> None:
        self._disconnect()
        self._failures += ending.problem is not None
        if ending.is_silent:
            self._fail(functools.partial(self.lost, "it was silent for peer_timeout, so it is frozen or cut off"))
        elif not self._context.is_member(self.card.id):
            self.on_left()
        elif self._failures >= _MOST_FAILURES:
            self._fail(functools.partial(self.lost, f"the connection to it keeps breaking ({ending.problem})"))
        self._connect_if_needed()

    def _connect_if_needed(self) -> None:
        if self.outbox or self._inbox.awaits(self) or self._inbox.has_doubts_about(self):
            self.connect()

    def _on_dialled(self, dialling: asyncio.Future[None]) -> None:
        self._dialling = None
        if dialling.cancelled():
            return
        if (error := dialling.exception()) is None or self._pair:
            return self._connect_if_needed()  # its pair may have come and gone already
        self._fail(functools.partial(self._explain, error))
        if isinstance(error, ConnectionRefusedError):
            self._inbox.close_account(self)
        elif self._inbox.has_doubts_about(self):
            self._set_timer(_ASK_AGAIN, self._connect_if_needed)

    def _explain(self, error: BaseException) -> Exception:
        if isinstance(error, AuthError):
            return AuthError(*error.args)
        if isinstance(error, OSError) and is_shortage(error):
            return OSError(*error.args)
        if isinstance(error, ConnectionError):
            return self.lost(f"it has died or left, or else {self.card.where} is closed to this process")
        if isinstance(error, TimeoutError):
            return self.lost(f"it does not answer at {self.card.where}, so it is frozen or cut off. {ADVICE[:-1]}")
        return self.lost(f"connecting to it failed ({error})")

    def _fail(self, error: Callable[[], Exception]) -> None:
        self._failures = 0
        self.outbox.fail(error)
        self._inbox.fail(self, error)

    def _set_timer(self, delay: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, callback)

    def _end_if_idle(self) -> None:
        if self._was_used or self.outbox or self._inbox.awaits(self) or self._inbox.has_offers_from(self):
            self._was_used, self._failures = False, self._failures if self.outbox else 0
            self._set_timer(IDLE_TIME, self._end_if_idle)
        else:
            self._disconnect()


class Self(Correspondent):
    """This very process, to which notes need no pair."""

    _is_closed = False

    @property
    def is_connected(self) -> bool:
        return True

    def connect(self) -> None:
        pass

    def on_left(self) -> None:
        pass

    def close(self, error: Callable[[], Exception]) -> None:
        self._is_closed = True
        super().close(error)

    def post(self, note: Note) -> None:
        self._loop.call_soon(self._hear_unless_closed, note)

    def _hear_unless_closed(self, note: Note) -> None:
        if not self._is_closed:
            self._hear(note)
            self.outbox.wake_claimed()
