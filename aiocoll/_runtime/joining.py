"""How newcomers get into a running job. They wait in the join queue until a member invites them.

That member keeps the connection while the group forms, and hangs up early if that fails. Whether the members keep the
group is heard from any of them, since the one that invited may die just then.
"""

import asyncio
import contextlib
import itertools
import socket
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple

import msgspec

from .._base import log
from .._base.threads import unless
from .._base.values import MAX_RANKS, finite, printable
from .._net.addresses import show
from .._net.messages import recv_message, send_message
from .._net.reach import ADVICE
from .._net.sockets import is_shortage, knock, ready
from .._rendezvous.job_store import ANSWER_TIMEOUT, JobStore
from .._rendezvous.peer import Peer, check_encryption, read_peers
from .._store.registrations import JobIdentity
from ..errors import AuthError, StoreError
from .endpoint import MAX_MESSAGE, request
from .forming import form, is_own_failure
from .local_group import LocalGroup, View
from .runtime import Runtime

_KEPT = "kept"


def forming_timeout(runtime: Runtime) -> float:
    """The time allowed for forming the next group, in which nobody yet watches a newcomer's heartbeat."""
    return min(runtime.options.timeout, max(runtime.options.peer_timeout, 5.0))


class _Reply(NamedTuple):
    local_name: str | None  # None if the newcomer is taken
    unreachable: str | None = None  # a member's address


class Invitation(NamedTuple):
    view: View
    rank: int  # the newcomer's
    members: int  # how many of the view's ranks are not newcomers
    charter: JobIdentity


class Invitations(contextlib.ExitStack):
    """A member's invitations to newcomers. Leaving sends those still connecting back to the join queue."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime
        self._accepted: list[tuple[Peer, socket.socket]] = []

    async def invite(self, waiting: Sequence[Peer], members: Sequence[Peer], first_id: int) -> list[Peer]:
        """Return the newcomers who answer and reach every member's host, as they will be in the group."""
        hosts = {peer.address: peer.port for peer in members}
        await asyncio.gather(*(self._invite(peer, hosts) for peer in waiting[: MAX_RANKS - len(members)]))
        return [peer.replace(id=first_id + i) for i, (peer, _) in enumerate(self._accepted)]

    async def send(self, view: View) -> None:
        members = len(view.peers) - len(self._accepted)
        for rank, (_, sock) in enumerate(self._accepted, members):
            with contextlib.suppress(OSError):  # forming then fails, and is tried again without it
                await send_message(sock, Invitation(view, rank, members, self._runtime.job_store.seat.charter))

    async def _invite(self, peer: Peer, hosts: dict[str, int]) -> None:
        address, problem = (peer.address, peer.port), None
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                sock = self.enter_context(await request(address, self._runtime.credentials, "invite"))
                await send_message(sock, hosts)
                name, unreachable = await recv_message(sock, 256, _Reply)
        except (OSError, AuthError) as error:
            problem = f"{'cannot be called from here' if is_shortage(error) else 'does not answer'} ({error!r})"
            problem += f". {ADVICE}" * (isinstance(error, OSError) and not is_shortage(error))
        else:
            if unreachable:
                problem = f"cannot reach the member at {unreachable}"
            elif name == peer.local_name:
                self._accepted.append((peer, sock))
        if problem:
            self._runtime.join_queue.postpone(peer.local_name, f"the newcomer at {peer.where} {problem}")


async def _first_unreachable(hosts: dict[str, int]) -> str | None:
    """Find a member's host that does not answer. A rank that was left out for a bad link may still have that link."""

    async def unreachable(host: str, port: int) -> str | None:
        with contextlib.suppress(ConnectionRefusedError):  # which forming shows at once
            if not await knock((host, port), ANSWER_TIMEOUT / 2):
                return show(host, port)
        return None

    return next(filter(None, await asyncio.gather(*itertools.starmap(unreachable, hosts.items()))), None)


def welcome(group: LocalGroup, members: int) -> None:
    """Tell the newcomers, who rank after the `members`, that the group is kept."""
    group.control.tell(_KEPT, None, range(members, group.size))


class Newcomer:
    """Answers invitations, one at a time, until a group with this process in it is kept."""

    group: LocalGroup

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # Done once a member's call has come, with its socket and an event that lets its handler close that.
        self._call: asyncio.Future[tuple[socket.socket, asyncio.Event]] | None = None
        runtime.endpoint.offer("invite", self._on_call)

    def has_made_progress(self) -> bool:
        return False

    def note_caught_up(self) -> None:
        """Tell the store that this process is ready to be admitted, unless that is under way already."""
        job_store = self._runtime.job_store
        if self._call and not self._call.done() and (card := job_store.application.card)["is_catching_up"]:
            job_store.apply(msgspec.structs.replace(job_store.application, card=card | {"is_catching_up": False}))

    async def be_admitted(self, job_store: JobStore, own: Peer) -> None:
        call = self._call = asyncio.get_running_loop().create_future()
        try:
            with contextlib.suppress(StoreError):
                check_encryption(read_peers(await job_store.client.members()), own)
            while True:
                sock, over = await call
                try:
                    return await self._answer(job_store, own, sock)
                except Exception as error:
                    if is_own_failure(error):  # it would fail at every admit()
                        raise
                    log.info("an attempt to join failed: %s", error)
                over.set()
                call = self._call = asyncio.get_running_loop().create_future()
                job_store.apply(job_store.application)
        finally:
            if not call.cancel() and not call.cancelled():
                call.result()[1].set()

    async def _on_call(self, sock: socket.socket) -> None:
        async with asyncio.timeout(ANSWER_TIMEOUT):
            hosts = await recv_message(sock, MAX_MESSAGE, dict[str, int])
        if unreachable := await _first_unreachable(hosts):
            log.warning(
                "this newcomer was invited, but cannot reach the member at %s. %s", printable(unreachable), ADVICE
            )
        if unreachable or self._call is None or self._call.done():
            return await send_message(sock, _Reply(None, unreachable))
        self._call.set_result((sock, over := asyncio.Event()))
        await over.wait()

    async def _answer(self, job_store: JobStore, own: Peer, sock: socket.socket) -> None:
        await send_message(sock, _Reply(own.local_name))
        async with asyncio.timeout(finite(3 * forming_timeout(self._runtime))):
            view, rank, members, charter = await recv_message(sock, MAX_MESSAGE, Invitation)
            check_encryption(view.peers[:members], view.peers[rank])
            # Should the members all die now, the store must know that the job lives on here.
            job_store.take_seat(charter, view.peers[rank], view.epoch - 1, tag="")
            job_store.keep_address()
            await job_store.confirm()
            self.group = await _take_part(self._runtime, view, rank, members, sock)
        job_store.take_seat(charter, view.peers[rank], view.epoch)


async def _take_part(runtime: Runtime, view: View, rank: int, members: int, caller: socket.socket) -> LocalGroup:
    async def watch(phase: Awaitable[Any], connected: bool) -> Any:
        if connected:  # from here on the group's own connections show who gives up
            return await phase
        return await unless(phase, hang_up, lambda: ConnectionResetError("the members gave up forming the group"))

    hang_up = asyncio.create_task(ready(caller, write=False))
    try:
        group = await form(runtime, view, rank, forming_timeout(runtime), watch)
    finally:
        hang_up.cancel()
        await asyncio.wait([hang_up])
    control = group.control
    try:
        await control.until(lambda: control.heard(_KEPT) or not control.unheard(_KEPT, range(members)))
        if not control.heard(_KEPT):
            raise ConnectionResetError("the members did not keep the group")
    except BaseException:
        group.begin_close(0)
        raise
    return group
