"""One rank of a publisher, on its own loop: it agrees on versions with the others, and serves its pieces of them."""

import asyncio
import collections
import concurrent.futures
from typing import Any, NamedTuple

from .._base import log
from .._base.values import name_ranks, printable
from ..errors import PeerLostError
from . import chain, links, rivals
from .audience import Audience, Standing
from .chain import Seat
from .concurrency import Signal, Tasks, tasks
from .crew import Crew
from .feeds import Feed
from .links import Link
from .manifest import Manifest, Path, Request, decode_request
from .messages import NO_VERSION, Beat, End, Header, Hello, Version, Want
from .plan import Plan
from .snapshots import Snapshot
from .topic import Enter, membership

_COMMIT, _REFUSE, _SERVE, _STANDING = range(4)  # rank 0's orders


class Draft(NamedTuple):
    """One rank's call of `publish`. It has a snapshot, or else the error that it raised."""

    outcome: concurrent.futures.Future[int]
    snapshot: Snapshot | None
    parts: bytes
    values: dict[Path, bytes]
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
        self.audience, self.number = Audience(name, self._signal), 0
        self._crew = Crew(self._decide, self._obey)
        self._drafts: collections.deque[Draft] = collections.deque()  # that are yet to be decided
        self._latest: _Published | None = None
        self._followers: dict[str, _Follower] = {}  # by the link's id
        self._feeds: dict[str, Feed] = {}  # by the cohort
        self._bytes_of_ended_links = 0

    @property
    def bytes_sent(self) -> int:
        """Count from any thread."""
        return self._bytes_of_ended_links + sum(each.link.bytes_sent for each in self._followers.copy().values())

    @property
    def is_delivered(self) -> bool:
        return not self._drafts and (not self.number or self.audience.has_received(self.number))

    async def run(self, enter: Enter, finding: concurrent.futures.Future[Seat]) -> None:
        try:
            self._seat = seat = await asyncio.wrap_future(finding)
            async with membership(enter, seat.role, self._signal) as (self._pool, self._tasks):
                self._epoch = self._pool.me.id
                self._tasks.start(links.accept(self._pool, self._attend))
                self._tasks.start(self._signal.repeat(self._forget_cohorts))
                if seat.rank == 0:
                    self._tasks.start(rivals.hold_name(self._pool, self._name, self._epoch, self._signal))
                await self._crew.run(self._pool, seat, self._lead)
        finally:
            self._latest, self._feeds, self._drafts = None, {}, collections.deque()

    def submit(self, draft: Draft) -> None:
        self._drafts.append(draft)
        self._crew.note((draft.parts, draft.values, draft.error))

    async def await_outcome(self, outcome: concurrent.futures.Future[int], timeout: float) -> int:
        if await self._signal.within(timeout, outcome.done):
            return outcome.result()
        late = self._crew.describe_late()
        raise TimeoutError(f"publish() timed out after {timeout:g} s: {late}. The version goes out once that changes.")

    async def drain(self, patience: float) -> None:
        """Wait until every subscriber has received the latest version, or nothing has moved for so long."""
        is_done = await self.audience.wait_while_moving(lambda: self.is_delivered, lambda: self.bytes_sent, patience)
        if not patience:
            return
        if not is_done:
            late = self._crew.describe_late() if self._drafts else self.audience.describe_late(self.number)
            return log.warning(
                "the publisher of %r closes before its last version has reached all: %s", self._name, late
            )
        if self.number and self._seat.rank == 0 and not self.audience.has_had_any:
            log.warning("the publisher of %r closes, and nobody has subscribed: see wait_for_subscribers()", self._name)
        await self._crew.leave()

    def _lead(self) -> None:
        def share(standing: Standing) -> None:
            self._crew.order((_STANDING, *standing))

        self._tasks.start(self.audience.watch(self._pool, self._epoch, share))

    def _decide(self, notes: list[tuple[bytes, dict[Path, bytes], str | None] | None]) -> None:
        if left := [rank for rank, note in enumerate(notes) if note is None]:
            return self._crew.order((_REFUSE, f"{name_ranks(left)} closed the publisher", left))
        parts, values, errors = zip(*filter(None, notes), strict=True)
        for rank, error in enumerate(errors):
            if error is not None:
                return self._crew.order((_REFUSE, f"rank {rank} could not publish: {error}", []))
        is_new = self._latest is None or self._latest.manifest.encoded != list(parts)
        try:
            if is_new:
                Manifest(parts).check_complete()
        except ValueError as error:
            return self._crew.order((_REFUSE, str(error), []))
        merged = {path: value for each in reversed(values) for path, value in each.items()}
        self._crew.order((_COMMIT, (self._epoch, self.number + 1), list(parts) if is_new else None, merged))

    def _obey(self, order: tuple[Any, ...]) -> None:
        kind, *details = order
        if kind == _COMMIT:
            self._commit(self._drafts.popleft(), *details)
        elif kind == _REFUSE:
            reason, lost = printable(details[0]), details[1]
            self._drafts.popleft().outcome.set_exception(PeerLostError(reason, lost) if lost else ValueError(reason))
        elif kind == _STANDING:
            self.audience.hear(Standing(*details))
        elif follower := self._followers.get(details[0]):
            self._serve(follower, Want(*details[1]), details[2])
        self._signal.notify()

    def _commit(self, draft: Draft, version: Version, parts: list[bytes] | None, values: dict[Path, bytes]) -> None:
        if self._latest is None:
            self.audience.note_first_version()
        if parts is None and self._latest:
            manifest = self._latest.manifest
        else:
            manifest, self._feeds = Manifest(parts or ()), {}
        assert draft.snapshot is not None
        self._latest, self.number = _Published(version, manifest, values, draft.snapshot), version[1]
        draft.outcome.set_result(self.number)

    async def _attend(self, link: Link) -> None:
        async def order_when_newer(want: Want) -> None:
            await self._signal.until(lambda: self._latest and self._latest.version > want.after)
            self._crew.order((_SERVE, hello.link_id, tuple(want), link.is_fast))

        hello: Hello = await link.receive(Hello)
        request = decode_request(hello.request)
        async with tasks() as scope:
            self._followers[hello.link_id] = _Follower(link, request, request.cohort, scope)
            try:
                link.post(Beat(NO_VERSION, False))
                while True:
                    scope.start(order_when_newer(await link.receive(Want)))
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
                return follower.link.post(End() if rank else Header(version, manifest.encoded, values))
            feed = self._feeds[follower.cohort] = Feed(version, plan, values, snapshot)
            self._tasks.start(feed.compute(rank, base, is_fast and follower.link.is_fast))
        follower.tasks.start(feed.send(follower.link, want, feed.plan.pieces_of(rank), with_header=rank == 0))

    def _forget_cohorts(self) -> None:
        roles = {member.role for member in self._pool.members()} if self._feeds else ()
        self._feeds = {cohort: each for cohort, each in self._feeds.items() if chain.subscriber_role(cohort) in roles}
