"""One rank of a publisher, on its own loop: it agrees on versions with the others, and serves its pieces of them."""

import asyncio
import collections
import concurrent.futures
import contextlib
import time
from typing import Any, NamedTuple

from .._base.values import finite, printable
from .._model.member import Member
from ..errors import InitTimeoutError
from . import chain, links
from .chain import Seat
from .concurrency import Signal, Tasks, tasks
from .crew import Crew
from .feeds import Feed
from .links import LINK_ERRORS, TICK, Link
from .manifest import Manifest, Path, Request, decode_request
from .messages import NO_VERSION, Beat, End, Header, Hello, Version, Want
from .plan import Plan
from .progress import APPLIED, RECEIVED, Progress, Standing
from .snapshots import Snapshot
from .topic import Enter, membership

_COMMIT, _REFUSE, _SERVE, _STANDING = range(4)  # rank 0's orders
_RIVAL = "rival"
# Servers that start beside their trainer get so long after its first version to subscribe, before nobody counts as all.
_SETTLING = 1.0


class Draft(NamedTuple):
    """One rank's call of `publish`. It has a snapshot, or else the error that it raised."""

    outcome: concurrent.futures.Future[int]
    snapshot: Snapshot | None = None
    parts: bytes = b""
    values: dict[Path, bytes] = {}  # noqa: RUF012
    error: str | None = None


class _Follower(NamedTuple):
    link: Link
    request: Request
    cohort: str
    tasks: Tasks  # whose failure ends its link alone


class _Published(NamedTuple):
    version: Version
    manifest: Manifest
    values: dict[Path, bytes]
    snapshot: Snapshot


class Origin:
    def __init__(self, name: str) -> None:
        self._name, self._signal = name, Signal()
        self._drafts: asyncio.Queue[Draft] = asyncio.Queue()
        self._undecided: collections.deque[Draft] = collections.deque()
        self._latest: _Published | None = None
        self._manifest: Manifest | None = None  # the last that was committed
        self._followers: dict[str, _Follower] = {}  # by the link's id
        self._feeds: dict[str, Feed] = {}  # by the cohort
        self._crew: Crew | None = None
        self._progress: Progress | None = None  # on rank 0
        self._settled = asyncio.Event()
        self._bytes_of_ended_links = 0
        self.standing = Standing()

    @property
    def number(self) -> int:
        return self._latest.version[1] if self._latest else 0

    @property
    def bytes_sent(self) -> int:
        """From any thread."""
        return self._bytes_of_ended_links + sum(each.link.bytes_sent for each in self._followers.copy().values())

    async def run(self, enter: Enter, finding: concurrent.futures.Future[Seat]) -> None:
        self._seat = seat = await asyncio.wrap_future(finding)
        try:
            async with membership(enter, seat.role, self._signal) as (self._pool, self._tasks):
                self._epoch = self._pool.me.id
                self._crew = crew = Crew(seat, self._decide, self._obey)
                await crew.form(self._pool)
                duties = [crew.listen(), links.accept(self._pool, self._attend)]
                duties.append(self._signal.repeat(self._forget_cohorts))
                if seat.rank == 0:
                    self._progress = progress = Progress(self._epoch)
                    duties += [self._hear_reports(progress, tag) for tag in (RECEIVED, APPLIED)]
                    duties += [self._signal.repeat(self._share_standing), self._tell_rivals(), self._yield_to_rival()]
                for duty in duties:
                    self._tasks.start(duty)
                while True:
                    self._undecided.append(await self._drafts.get())
                    crew.note(self._undecided[-1][2:])
        finally:
            self._latest, self._feeds = None, {}

    def submit(self, draft: Draft) -> None:
        self._drafts.put_nowait(draft)

    async def await_outcome(self, outcome: concurrent.futures.Future[int], timeout: float) -> int:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(finite(timeout)):
                await self._signal.until(outcome.done)
        if outcome.done():
            return outcome.result()
        late = self._crew.describe_late() if self._crew else "it had not reached the pool's store"
        raise TimeoutError(f"publish() timed out after {timeout:g} s: {late}. The version goes out once that changes.")

    async def wait(self, number: int, timeout: float) -> None:
        def has_all() -> bool:
            return self.number >= number and (not self.standing.subscribers or self.standing.applied >= number)

        try:
            async with asyncio.timeout(finite(timeout)):
                await self._settled.wait()
                await self._signal.until(has_all)
        except TimeoutError:
            if not has_all():
                late = "rank 0 can say which"
                if self._progress:
                    late = self._progress.describe_late(chain.subscribers(self._pool.members()), number)
                what = f"not every subscriber to {self._name!r} has applied version {number}"
                raise TimeoutError(f"after {timeout:g} s {what}: {late}") from None

    async def wait_for_subscribers(self, count: int, timeout: float) -> None:
        try:
            async with asyncio.timeout(finite(timeout)):
                await self._signal.until(lambda: self.standing.subscribers >= count)
        except TimeoutError:
            raise InitTimeoutError(
                f"after {timeout:g} s {self._name!r} has {self.standing.subscribers} of {count} subscribers. They must "
                "be in the same pool, and give the same name."
            ) from None
        self._settled.set()

    async def drain(self, patience: float) -> None:
        """Wait until every subscriber has received the latest version, or nothing has moved for so long."""

        def has_all() -> bool:
            is_received = not self.standing.subscribers or self.standing.received >= self.number
            return (
                self._drafts.empty() and not self._undecided and (not self.number or (self._is_settled and is_received))
            )

        seen, deadline = None, time.monotonic() + patience
        while not has_all() and time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(TICK, patience)):
                    await self._signal.until(has_all)
            if seen != (seen := (self.bytes_sent, self.standing)):
                deadline = time.monotonic() + patience

    @property
    def _is_settled(self) -> bool:
        return self._settled.is_set()

    def _decide(self, notes: list[tuple[bytes, dict[Path, bytes], str | None]]) -> None:
        parts, values, errors = zip(*notes, strict=True)
        for rank, error in enumerate(errors):
            if error is not None:
                return self._order((_REFUSE, f"rank {rank} could not publish: {error}"))
        is_new = self._manifest is None or self._manifest.encoded != list(parts)
        try:
            if is_new:
                Manifest(parts).check_complete()
        except ValueError as error:
            return self._order((_REFUSE, str(error)))
        merged = {path: value for each in reversed(values) for path, value in each.items()}
        self._order((_COMMIT, (self._epoch, self.number + 1), list(parts) if is_new else None, merged))

    def _order(self, order: tuple[Any, ...]) -> None:
        assert self._crew is not None
        self._crew.order(order)

    def _obey(self, order: tuple[Any, ...]) -> None:
        kind, *details = order
        if kind == _COMMIT:
            self._commit(self._undecided.popleft(), *details)
        elif kind == _REFUSE:
            self._undecided.popleft().outcome.set_exception(ValueError(printable(details[0])))
        elif kind == _STANDING:
            self.standing = Standing(*details)
        elif follower := self._followers.get(details[0]):
            self._serve(follower, Want(*details[1]), details[2])
        self._signal.notify()

    def _commit(self, draft: Draft, version: Version, parts: list[bytes] | None, values: dict[Path, bytes]) -> None:
        if parts is not None:
            self._manifest, self._feeds = Manifest(parts), {}
        assert self._manifest is not None and draft.snapshot is not None
        if self._latest is None:
            asyncio.get_running_loop().call_later(_SETTLING, self._settle)
        self._latest = _Published(version, self._manifest, values, draft.snapshot)
        draft.outcome.set_result(version[1])

    def _settle(self) -> None:
        self._settled.set()
        self._signal.notify()

    async def _attend(self, link: Link) -> None:
        async def order_when_newer(want: Want) -> None:
            await self._signal.until(lambda: self._latest and self._latest.version > want.after)
            self._order((_SERVE, hello.link_id, tuple(want), link.is_fast))

        hello: Hello = await link.receive(Hello)
        request = decode_request(hello.request)
        async with tasks() as group:
            self._followers[hello.link_id] = _Follower(link, request, request.cohort, group)
            try:
                link.post(Beat(NO_VERSION, False))
                while True:
                    group.start(order_when_newer(await link.receive(Want)))
            finally:
                del self._followers[hello.link_id]
                self._bytes_of_ended_links += link.bytes_sent

    def _serve(self, follower: _Follower, want: Want, is_fast: bool) -> None:
        assert self._latest is not None
        (version, manifest, values, snapshot), rank = self._latest, self._seat.rank
        base = feed = self._feeds.get(follower.cohort)
        if feed is None or feed.version != version:
            try:
                plan = base.plan if base else Plan(manifest, follower.request)
            except ValueError:  # which the follower finds too, and raises
                with contextlib.suppress(*LINK_ERRORS):
                    follower.link.post(End() if rank else Header(version, manifest.encoded, values))
                return
            feed = self._feeds[follower.cohort] = Feed(version, plan, values, snapshot)
            self._tasks.start(feed.compute(rank, base, is_fast and follower.link.is_fast))
        follower.tasks.start(feed.send(follower.link, want, feed.plan.pieces_of(rank), with_header=rank == 0))

    def _forget_cohorts(self) -> None:
        if self._feeds:
            roles = {member.role for member in self._pool.members()}
            self._feeds = {
                cohort: each for cohort, each in self._feeds.items() if chain.subscriber_role(cohort) in roles
            }

    async def _hear_reports(self, progress: Progress, tag: str) -> None:
        while True:
            member, version = await self._pool.recv(None, tag, timeout=None)
            progress.hear(member, tag, version)
            self._signal.notify()

    def _share_standing(self) -> None:
        assert self._progress is not None
        subscribers = chain.subscribers(self._pool.members())
        if len(subscribers) < self.standing.subscribers:
            self._progress.forget_all_but(subscribers)
        if (standing := self._progress.standing(subscribers)) != self.standing:
            self._order((_STANDING, *standing))

    async def _tell_rivals(self) -> None:
        """An id does not show which of two publishers is the later: one that was frozen comes back with a new one."""

        async def tell(rival: Member) -> None:
            while rival in self._pool.members():
                with contextlib.suppress(*LINK_ERRORS):
                    return await self._pool.send(self._epoch, rival, _RIVAL, timeout=None)
                await asyncio.sleep(2 * TICK)

        def review() -> None:
            rivals = {each for each in chain.leaders(self._pool.members()) if each.role != self._seat.role}
            for rival in rivals - told:
                self._tasks.start(tell(rival))
            told.clear()
            told.update(rivals)

        told: set[Member] = set()
        await self._signal.repeat(review)

    async def _yield_to_rival(self) -> None:
        while True:
            rival, epoch = await self._pool.recv(None, _RIVAL, timeout=None)
            if epoch > self._epoch:
                raise RuntimeError(
                    printable(f"a later publisher of {self._name!r}, pid {rival.pid} on {rival.host}, has taken over. ")
                    + "If several ranks hold the state, publish from one of them, or pass their group=."
                )
