"""The connection between two members, which is a group of two. It may end at any time, and another take its place."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import secrets
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from .._api.completion import Completion, guarded
from .._api.dispatcher import Dispatcher
from .._api.scope import CallScope
from .._api.work import FutureCalls, Work, has_ended
from .._base import log
from .._base.values import finite
from .._engine import MOST_COPIED, Presence, StartFlag
from .._model import collectives
from .._model.spec import Spec
from .._model.states import Packed
from .._net.acceptor import HANDSHAKE_TIMEOUT
from .._net.messages import recv_message, send_message
from .._net.sockets import probe_engine
from .._rendezvous.peer import Peer
from .._runtime.endpoint import MAX_MESSAGE, request
from .._runtime.forming import form
from .._runtime.joining import forming_timeout
from .._runtime.local_group import PAIR, LocalGroup, View
from .._runtime.runtime import Runtime
from ..errors import AbortedError, AuthError, GroupError
from .notes import Commits, Note

FAREWELL_TIMEOUT = _PROBE_TIMEOUT = 1.0
_PAIR_SERVICE, _FAREWELL_SERVICE = "pair", "farewell"
_DELIBERATE = "it has no more use for this connection"
_LONGEST_RUN = 256
_UNHEARD = Presence.SILENT, Presence.REFUSED, Presence.UNLINKED


class _Request(NamedTuple):
    callee: str  # its local name
    caller: Peer
    view: str
    generation: int


class Farewell(NamedTuple):
    """What a member that closes tells each of its receivers, since their pairs may break before all is read."""

    sender: str  # its local name
    commits: Commits


class Ending(NamedTuple):
    problem: str | None  # None if either end meant to end it
    is_silent: bool  # the peer


class Formed(NamedTuple):
    """A pair as the control loop hands it over."""

    local: LocalGroup
    generation: int
    ending: concurrent.futures.Future[Ending]

    @property
    def peer(self) -> Peer:
        return self.local.view.peers[1 - self.local.rank]

    @property
    def priority(self) -> tuple[int, str]:
        """Both ends may dial at once. Both then keep the pair that has the higher."""
        return self.generation, self.local.view.id

    def discard(self) -> None:
        self.local.faults.abort(_DELIBERATE)


class Dialler:
    """Forms pairs when either end asks, and carries farewells. It runs on the control loop, and calls back there."""

    def __init__(
        self, runtime: Runtime, on_formed: Callable[[Formed], None], on_farewell: Callable[[Farewell], None]
    ) -> None:
        self._runtime, self._on_formed, self._on_farewell = runtime, on_formed, on_farewell
        self._own: Peer | None = None  # while it is in the pool
        runtime.endpoint.offer(_PAIR_SERVICE, self._answer)
        runtime.endpoint.offer(_FAREWELL_SERVICE, self._hear_farewell)

    def answer_as(self, own: Peer) -> None:
        self._own = own

    async def dial(self, peer: Peer, generation: int) -> None:
        """Form a pair. `ConnectionRefusedError` means that the peer has died or left."""
        patience = forming_timeout(self._runtime)
        while own := self._own:
            asked = _Request(peer.local_name, own, secrets.token_hex(16), generation)
            try:
                async with asyncio.timeout(finite(patience)):
                    if not await self._ask(peer, _PAIR_SERVICE, asked):
                        raise ConnectionRefusedError
                return await self._form(asked, peer, 0)
            except TimeoutError:  # one that only holds the GIL is late, and not lost
                await probe_engine((peer.address, peer.port), _PROBE_TIMEOUT)

    async def leave(self, receivers: list[tuple[Peer, Commits]]) -> None:
        """Say farewell. Until then it answers, so that no receiver takes it for gone before it has its last message."""

        async def tell(peer: Peer, farewell: Farewell) -> None:
            with contextlib.suppress(OSError, AuthError):
                async with asyncio.timeout(FAREWELL_TIMEOUT):
                    await self._ask(peer, _FAREWELL_SERVICE, farewell)

        if own := self._own:
            await asyncio.gather(*(tell(peer, Farewell(own.local_name, commits)) for peer, commits in receivers))
        self._own = None

    async def _ask(self, peer: Peer, service: str, message: object) -> bool:
        credentials, is_near = self._runtime.credentials, self._own and self._own.may_share_memory(peer)
        while True:
            sock = None
            with contextlib.suppress(TimeoutError):  # of the handshake. The caller has the deadline.
                with contextlib.suppress(ConnectionRefusedError, PermissionError, BlockingIOError):
                    sock = await request(peer.local_name, credentials, service) if is_near else None
                with sock or await request((peer.address, peer.port), credentials, service) as sock:
                    await send_message(sock, message)
                    return bool(await recv_message(sock, 16, bool))

    async def _hear_farewell(self, sock: socket.socket) -> None:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            self._on_farewell(await recv_message(sock, MAX_MESSAGE, Farewell))
            await send_message(sock, True)

    async def _answer(self, sock: socket.socket) -> None:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            asked: _Request = await recv_message(sock, MAX_MESSAGE, _Request)
        own = self._own
        await send_message(sock, is_meant := own is not None and own.local_name == asked.callee)
        if own and is_meant:
            address = self._runtime.job_store.client.connection.seen_from_here(asked.caller.address)
            try:
                await self._form(asked._replace(caller=asked.caller.replace(address=address)), own, 1)
            except Exception as error:  # the caller reports it
                log.info("a member of the pool could not connect: %s", error)

    async def _form(self, asked: _Request, callee: Peer, rank: int) -> None:
        view = View(asked.view, PAIR, [asked.caller, callee])
        local = await form(self._runtime, view, rank, forming_timeout(self._runtime))
        formed = Formed(local, asked.generation, concurrent.futures.Future())
        local.control.spawn(_close_when_broken(formed))
        self._on_formed(formed)


async def _close_when_broken(formed: Formed) -> None:
    """On the control loop, so that the pairs of a member whose own loop is hung do not pile up."""
    local, other = formed.local, 1 - formed.local.rank
    await local.control.wait_broken()
    error, presence = local.faults.error(), local.faults.statuses([other])[0].presence
    is_deliberate = isinstance(error, AbortedError) and error.reason == _DELIBERATE
    formed.ending.set_result(Ending(None if is_deliberate else str(error), presence in _UNHEARD))
    local.begin_close(0)


class _PairCalls(FutureCalls):
    def _keep_track(self, work: Work[Any], call: Completion, scope: CallScope | None) -> None:
        super()._keep_track(work, call, None)  # they are the pool's, and not those of a step that happens to start one

    @guarded
    def transmit(self, packed: Packed, dst: int, tag: int, *, timeout: None) -> Work[Any]:
        """As `send_state`, but cancelling one of up to `MOST_COPIED` bytes lets go of its arrays and breaks nothing."""
        program = self._dispatcher.program(Spec(collectives.SEND_STATE, numel_in=packed.numel, peer=dst, tag=tag))
        work: Work[Any] = self._start(program, packed.pieces, None, StartFlag.DETACHES, timeout, None)
        return work


class Pair:
    """Carries notes and states, on the pool's loop. Once its group has broken it drops them, and calls `on_end`."""

    def __init__(
        self,
        runtime: Runtime,
        formed: Formed,
        on_note: Callable[[Note], None],
        on_lull: Callable[[], None],
        on_end: Callable[[Ending], None],
    ) -> None:
        """`on_lull` follows each run of notes."""
        self.formed, self._local, self._other = formed, formed.local, 1 - formed.local.rank
        self._on_note, self._on_lull, self._on_end = on_note, on_lull, on_end
        self._calls = _PairCalls(Dispatcher(runtime, formed.local))
        self._loop, self._is_attended = asyncio.get_running_loop(), True
        self._transfers: dict[tuple[bool, int], Work[Any]] = {}  # by whether this end sends, and the number
        self._free_channels: list[int] = []
        self._new_channels, self._run = itertools.count(1), 0
        self.backlog = 0  # notes that the peer has no room for

    @property
    def latency(self) -> float:
        return self._local.latency

    @property
    def is_open(self) -> bool:
        return self._local.core.working() and not self._local.membership.gone

    def bytes_received(self) -> int:
        counters = self._local.core.counters()
        return int(counters["bytes_received_tcp"] + counters["bytes_received_shm"])

    def listen(self) -> None:
        if work := self._start(self._calls.recv_object):
            work.add_done_callback(self._hear)
            self._run = (self._run + 1) % _LONGEST_RUN * has_ended(work)
            if not self._run:
                self._on_lull()
        else:
            self._await_ending()

    def post(self, note: Note) -> None:
        if self._local.membership.gone:  # the group would break, with the peer's last notes unread
            return
        if (work := self._start(self._calls.send_object, note)) and not work.done():
            self.backlog += 1
            work.add_done_callback(self._on_posted)

    def transmit(self, number: int, channel: int, payload: Any) -> None:
        self._follow((True, number), self._start(self._calls.transmit, payload, tag=channel), lambda _: None)

    def take_channel(self) -> int:
        """Return a tag of the group's that no fetch is using. They are used again, since a new one needs a new plan."""
        return self._free_channels.pop() if self._free_channels else next(self._new_channels)

    def fetch(self, number: int, channel: int, on_fetched: Callable[[Work[Any]], None]) -> None:
        if not self._local.membership.gone and (work := self._start(self._calls.recv_state, tag=channel)):
            self._follow((False, number), work, on_fetched)
            work.add_done_callback(lambda _: self._free_channels.append(channel))

    def let_go(self, number: int, size: int) -> None:
        """Stop reading a message's arrays. For a huge one that takes a new pair, over which the others start again."""
        if work := self._transfers.get((True, number)):
            work.cancel() if size <= MOST_COPIED else self.end()

    def cancel_fetch(self, number: int) -> None:
        if work := self._transfers.get((False, number)):
            work.cancel()

    def end(self) -> None:
        """Break the group. That lets go of the arrays at once."""
        self.formed.discard()

    def detach(self) -> None:
        """Make no more calls to its owner."""
        self._is_attended = False

    def _start(self, call: Callable[..., Work[Any]], *arguments: Any, tag: int = 0) -> Work[Any] | None:
        try:
            return call(*arguments, self._other, tag, timeout=None)
        except RuntimeError:
            if not self._local.closing:
                raise
            return None

    def _follow(self, key: tuple[bool, int], work: Work[Any] | None, on_done: Callable[[Work[Any]], None]) -> None:
        def finish(work: Work[Any]) -> None:
            del self._transfers[key]
            if not (work.cancelled() or isinstance(work.exception(), GroupError)) and self._is_attended:
                on_done(work)

        if work:
            self._transfers[key] = work
            work.add_done_callback(finish)

    def _on_posted(self, work: Work[Any]) -> None:
        self.backlog -= 1
        work.exception()

    def _hear(self, work: Work[Any]) -> None:
        try:
            note = work.result()
            if self._is_attended:
                self._on_note(note)
        except Exception as error:  # if it is no `GroupError`, the peer does not keep to the protocol
            self._local.faults.abort(f"it could not take in a note: {error!r}")
            error.__traceback__ = None  # a cycle through `work`, which would keep the callers' frames
            return self._await_ending()
        if self._is_attended:
            self.listen()

    def _await_ending(self) -> None:
        def end(ending: asyncio.Future[Ending]) -> None:
            if self._is_attended:
                self._on_end(ending.result())

        asyncio.wrap_future(self.formed.ending, loop=self._loop).add_done_callback(end)
