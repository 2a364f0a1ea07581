"""A pool, as one of its members sees it."""

import asyncio
import dataclasses
import math
import numbers
import os
from collections.abc import AsyncIterator, Coroutine, Iterable
from types import TracebackType
from typing import Any, Self

from .._api.backends import choose_backend
from .._api.group import Group
from .._api.object_calls import read_tag
from .._api.starter import Timeout
from .._base.opening import Opening
from .._base.values import DEFAULT, MAX_NAME, MAX_RANKS, Duration, finite, integer, seconds
from .._diagnostics.diagnosis import raised
from .._model.member import Member
from .._net.credentials import find_credentials
from .._net.reach import Ports, find_reach
from .._rendezvous.job_store import JobStore
from .._rendezvous.launchers import JobAddress, find_pool, ray_caller, resolve
from .._rendezvous.meeting import take_pool_seat
from .._rendezvous.peer import Peer, read_numbered_peers
from .._runtime.local_group import CLOSE_TIMEOUT
from .._runtime.options import Options, Transport, read_options
from .._runtime.runtime import Runtime
from .._store.registrations import TOPIC_MARK, PoolChange, PoolSeat, Seated
from .._weights.directory import Directory
from .._weights.publisher import Publisher, is_interruption
from .._weights.subscription import Subscription
from ..backend import Backend
from ..errors import InitTimeoutError
from .groups import GroupMaker
from .parcel import Parcel
from .post_office import PostOffice, closed_error
from .roster import Change, News

_OP_TIMEOUT = 600.0
_LONGEST_TAG = 256


class Pool:
    """Processes that come and go, and talk in pairs. One that is slow or lost affects only the calls that name it.

    Get one from `pool`, use it on the loop that opened it, and close it, best by `async with`. Wherever a method takes
    a `Member`, its `id` will do.
    """

    def __init__(self, office: PostOffice, directory: Directory, idle_timeout: float) -> None:
        self._office, self._roster, self._runtime, self._directory = office, office.roster, office.runtime, directory
        self._idle_timeout, self._groups, self._pid = idle_timeout, GroupMaker(office), os.getpid()
        self._closing: asyncio.Task[None] | None = None

    def __repr__(self) -> str:
        return f"<aiocoll.Pool of {len(self._roster.cards)}: {self.me}>"

    @property
    def me(self) -> Member:
        """This member. If the pool has gone on without it, as when it was frozen, it comes back with a new id."""
        return self._roster.own.member

    def members(self, role: str | None = None) -> list[Member]:
        """Return the members with this role, or all of them, oldest first. This one counts too."""
        return self._roster.members(_read_role(role))

    async def wait_for(self, role: str | None, count: int = 1, *, timeout: Timeout = DEFAULT) -> list[Member]:
        """Return `members(role)`, once there are at least `count`. Cancelling is harmless.

        Raises:
            InitTimeoutError: Too few came within `timeout`, which is by default that of `pool`.
        """
        self._check_usable()
        count = integer(count, "count", 0, MAX_RANKS)
        limit = self._meeting_limit(timeout)
        try:
            async with asyncio.timeout(finite(limit)):
                await self._roster.until(lambda: len(self.members(role)) >= count)
        except TimeoutError:
            wanted = "members" if role is None else f"members with the role {role!r}"
            roles = sorted({str(member.role) for member in self.members()})[:16]
            raise InitTimeoutError(
                f"after {limit:g} s the pool has {len(self.members(role))} of {count} {wanted}. Its roles are: "
                f"{', '.join(map(repr, roles))}. Give all its members the same address and job="
            ) from None
        self._check_usable()
        return self.members(role)

    def changes(self) -> AsyncIterator[Change]:
        """Yield a `Change` whenever members come or leave, from this call until the pool closes.

        Call it and `members` with no `await` between them, and none is missed or seen twice.
        """
        self._check_usable()
        return self._roster.follow()

    def send(
        self, state: Any, member: Member | int, tag: int | str = 0, *, timeout: Timeout = DEFAULT
    ) -> Coroutine[Any, Any, None]:
        """Send a state to `member`, and return once a receive has it.

        The state is read at the call. Past 16 KiB its arrays are not copied, so leave them alone until the send ends.

        Messages arrive in order for each member and tag. If this returns, the message is delivered, once. If it raises
        or is cancelled, it never is.

        Raises:
            PeerLostError: That member has left, died or fallen silent.
            RuntimeError: Its arrays were seen to change meanwhile.
            TimeoutError: No receive took it within `timeout`, which is by default the `op_timeout` of `pool`.
        """
        self._check_usable()
        return self._send(Parcel(state), _read_member(member), _read_tag(tag), self._limit(timeout))

    async def _send(self, parcel: Parcel, member: Member | int, tag: int | str, limit: float) -> None:
        with self._runtime.ledger.waiting_in("send", tag, member):
            await self._office.send(parcel, member, tag, limit)
        self._runtime.ledger.count_messages(sent=1)

    async def recv(
        self, member: Member | int | None = None, tag: int | str = 0, *, timeout: Timeout = DEFAULT
    ) -> tuple[Member, Any]:
        """Return the sender and the state of the next message with this tag, from `member` or from anyone.

        Senders take turns, and one that stalls is passed over. Giving it up loses nothing.

        Raises:
            PeerLostError: That member has left, died or fallen silent, and all its messages have been received.
            TimeoutError: None came within `timeout`, which is by default the `op_timeout` of `pool`.
        """
        self._check_usable()
        limit = self._idle_timeout if member is None and timeout is DEFAULT else self._limit(timeout)
        member, tag = None if member is None else _read_member(member), _read_tag(tag)
        with self._runtime.ledger.waiting_in("recv", tag, member):
            message = await self._office.receive(member, tag, limit)
        self._runtime.ledger.count_messages(received=1)
        return message

    def group(self, members: Iterable[Member | int], *, timeout: Timeout = DEFAULT) -> Opening[Group]:
        """Make a `Group` of `members`, ranked in that order. Each of them calls it, with the same list.

        Await the result, or use it with `async with`. The group fails as any does, and harms nothing else in the pool.
        It closes with the pool at the latest. Several calls with one list pair up in order, as collectives do.

        Raises:
            PeerLostError: One of them has left.
            AbortedError: One of them gave up while this one was waiting. A call that comes later waits for its next.
            InitTimeoutError: Some did not call it within `timeout`, which is by default that of `pool`.
        """
        self._check_usable()
        if isinstance(members, Member | str) or not isinstance(members, Iterable):
            raise TypeError(f"members must be a list of members, not {type(members).__name__}")
        chosen = list(map(_read_member, members))
        if isinstance(members, set | frozenset):
            chosen.sort(key=lambda member: member if isinstance(member, int) else member.id)
        limit = self._meeting_limit(timeout)
        return Opening(lambda: self._groups.make(chosen, limit))

    def publisher(self, name: str, *, group: Any = None) -> Publisher:
        """Return this member's `Publisher` of the weights with this name, in any letter case.

        The latest publisher of a name replaces any earlier one, so a trainer that is restarted is followed.

        Args:
            group: The ranks that hold parts of the state, each of which makes this call and every `publish`. It is a
                `Group`, or torch's `ProcessGroup` or `DeviceMesh`. This call makes one small broadcast on it.
        """
        self._check_usable()
        return self._directory.publisher(name, group)

    def subscribe(self, name: str, into: Any = None, *, strict: bool = True) -> Subscription:
        """Follow the weights with this name, and give an `Update` for each version with `async for`.

        Args:
            into: What `Update.apply` writes to: a module, or dicts and lists of arrays, tensors, DTensors, shards and
                plain values. If it is left out, `apply` returns a new state each time.
            strict: Whether `into` and the published state must have the same paths. If not, one of them may have more.

        Raises:
            ValueError: From the loop, with the path, if the published state does not fit `into`.
        """
        self._check_usable()
        return self._directory.subscribe(name, into, strict)

    async def close(self, *, timeout: Duration = CLOSE_TIMEOUT) -> None:
        """Leave the pool. Its calls that still wait raise `RuntimeError`, and its subscriptions end.

        Its publishers and then its groups close with `timeout`. If it is cancelled, closing goes on in the background.
        """
        limit = seconds(timeout, "timeout")
        await self._close(limit, limit)

    async def _close(self, drain_timeout: float, timeout: float) -> None:
        async def close() -> None:
            try:
                await self._directory.close(drain_timeout)
            finally:
                await _close(self._office, timeout)

        if os.getpid() == self._pid:
            self._closing = self._closing or asyncio.create_task(close())
            await asyncio.shield(self._closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code) or os.getpid() != self._pid:
            return await self.close()
        self._runtime.abort_groups(raised(error))
        await self._close(0 if is_interruption(error) else CLOSE_TIMEOUT, CLOSE_TIMEOUT)

    def _limit(self, timeout: Timeout) -> float:
        return self._runtime.options.op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")

    def _meeting_limit(self, timeout: Timeout) -> float:
        return self._runtime.options.timeout if timeout is DEFAULT else seconds(timeout, "timeout")

    def _check_usable(self) -> None:
        if self._closing or self._roster.is_closed:
            raise closed_error()
        if asyncio.get_running_loop() is not self._office.loop or os.getpid() != self._pid:
            raise RuntimeError(
                "a pool belongs to the loop and the process that opened it: open it where it is used, as in an ASGI "
                "lifespan, or from another thread use asyncio.run_coroutine_threadsafe"
            )


def pool(
    init_method: str = "env://",
    *,
    role: str | None = None,
    timeout: Duration = 300.0,
    op_timeout: Timeout = DEFAULT,
    peer_timeout: Duration = 30.0,
    job: str | None = None,
    token: str | None = None,
    encrypt: bool | None = None,
    ports: Ports | None = None,
    advertise: str | None = None,
    transport: Transport | str = "auto",
    backend: str | Backend | type[Backend] | None = None,
    device: int | None = None,
    voting: bool = True,
    quorum: int | None = None,
) -> Opening[Pool]:
    """Enter a pool, and give its `Pool`. It waits for no other member, and needs no rank.

    It is used as `init` is, and the other arguments mean the same. The last four are for the pool's groups. If no store
    runs at the address, and that is on this machine, this process hosts one.

    Args:
        role: What others may find this member by, in any letter case.
        op_timeout: The default `timeout` of each call. Left out it is 600, and a receive from anyone has none.
    """
    role, call_timeout = _read_role(role), _OP_TIMEOUT if op_timeout is DEFAULT else op_timeout
    options = read_options(
        timeout, call_timeout, peer_timeout, choose_backend(backend), transport, device, voting, quorum
    )
    credentials = find_credentials(token, encrypt, only_given=bool(ray_caller(init_method)))
    address = find_pool(init_method, credentials, find_reach(ports, advertise), job)
    return Opening(lambda: _enter(options, address, role, math.inf if op_timeout is DEFAULT else options.op_timeout))


async def _enter(options: Options, address: JobAddress, role: str | None, idle_timeout: float) -> Pool:
    address = await resolve(address, options.timeout)
    runtime = Runtime(options, address)
    office = PostOffice(runtime, is_users=TOPIC_MARK not in (address.name or ""))

    def listen(job_store: JobStore, bind_host: str | None) -> Peer:
        return runtime.listen(job_store, bind_host).replace(role=role)

    def hear(own: Peer, notice: Seated | PoolChange) -> None:
        change = notice.members if isinstance(notice, Seated) else notice
        came = read_numbered_peers(change.came, runtime.job_store.client.connection.seen_from_here)
        seated = own.replace(id=notice.number) if isinstance(notice, Seated) else None
        office.hear_from_store(News(seated, came, change.left, change.is_settled))

    try:
        await runtime.thread.call(take_pool_seat(address, options.timeout, listen, hear))
    except BaseException:
        await asyncio.shield(_close(office, 0))
        raise
    return Pool(office, _directory(options, address, runtime.job_store), idle_timeout)


def _directory(options: Options, address: JobAddress, job_store: JobStore) -> Directory:
    """Each name's publisher and subscribers meet in a pool of their own, at the same store."""
    (host, port), own = job_store.address, job_store.registration
    assert isinstance(own, PoolSeat)
    on_host = options._replace(backend=choose_backend(None), device=None)

    async def enter(name: str, role: str) -> Pool:
        there = dataclasses.replace(
            address,
            host=host,
            port=port,
            name=f"{own.name}{TOPIC_MARK}{name}",
            tag="",
            foreign_store=None,
            may_host=False,
        )
        return await _enter(on_host, there, role, math.inf)

    return Directory(enter, options.timeout, options.op_timeout)


async def _close(office: PostOffice, timeout: float) -> None:
    try:
        await asyncio.wrap_future(office.close())
    finally:
        await office.runtime.close_from_outside(None, timeout)


def _read_role(role: str | None) -> str | None:
    if role is None:
        return None
    if not isinstance(role, str):
        raise TypeError(f"role must be a string, not {type(role).__name__}")
    if not (text := str.strip(role)) or len(text) > MAX_NAME or not text.isprintable():
        raise ValueError(f"role must be from 1 to {MAX_NAME} printable characters, got {text[: MAX_NAME + 1]!r}")
    return text


def _read_tag(tag: int | str) -> int | str:
    if not isinstance(tag, str):
        return read_tag(tag)
    if len(tag.encode()) > _LONGEST_TAG:
        raise ValueError(f"tag takes at most {_LONGEST_TAG} bytes, got {len(tag.encode())}")
    return tag.encode().decode()  # a plain one, whatever its class


def _read_member(member: object) -> Member | int:
    if isinstance(member, Member):
        return member
    if isinstance(member, numbers.Integral) and not isinstance(member, bool):
        return int(member)
    advice = ": wait_for() and members() give a list of them" * isinstance(member, list | str)
    raise TypeError(f"member must be a Member or its id, not {type(member).__name__}{advice}")
