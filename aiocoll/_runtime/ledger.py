"""Counts what a process has done in a job or a pool, over all its groups and its whole life."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import _engine
from .._diagnostics.answers import Rates, Turnover, Wait
from .._model.member import Member

_SAMPLE_EVERY, _SAMPLES_KEPT = 2.5, 240
_WINDOW_SECONDS, _WINDOW_STEPS = 5.0, 3  # a rate covers at least both, once the job is that old
_SHORTEST_WINDOW = 1.0
_LONG_PAUSE = 2.0  # between steps, if it is also a window's worth of them
_TURNOVER_KEPT = 32
_WAITS_SHOWN = 3
_COUNTERS = (
    *("calls_started", "calls_completed", "calls_failed", "calls_pending"),
    *("call_seconds", "wait_seconds", "receive_seconds"),
    *("bytes_sent_tcp", "bytes_sent_shm", "bytes_received_tcp", "bytes_received_shm", "bytes_offloaded"),
)


class _Sample(NamedTuple):
    time: float
    stats: dict[str, float]
    groups: dict[int, tuple[float, float]]  # each open one's calls that have ended, and its `wait_seconds`
    committed_at: float


class Ledger:
    """Groups and members are noted on one loop each, and steps on another. Any thread may read, with no lock."""

    def __init__(self) -> None:
        self.own: Member | None = None  # once it has entered
        self._open: set[_engine.Group] = set()
        self._closed: tuple[dict[str, float], int] = dict.fromkeys(_COUNTERS, 0), 0  # sums, and the last one's id
        self._counts: dict[str, float] = {"members": 0, "members_came": 0, "members_left": 0}
        self._turnover: collections.deque[tuple[float, Turnover]] = collections.deque(maxlen=_TURNOVER_KEPT)
        self._waits: dict[object, tuple[str, object, int | None, float]] = {}
        self._last_message: tuple[str, object, int | None, float] | None = None
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=_SAMPLES_KEPT)
        self._committed_at, self._step_seconds = time.monotonic(), 0.0

    def add_group(self, group: _engine.Group) -> None:
        self._open.add(group)

    def retire_group(self, group: _engine.Group) -> None:
        self._closed = _add(self._closed[0], [group.counters()]), group.id
        self._open.discard(group)

    def note_entry(self, own: Member, members: int) -> None:
        """Note that this process has entered, or come back to a pool. On the control loop."""
        if self.own is None:
            self._counts["members"] = members
            self._keep_sampling()
        self.own = own

    def note_turnover(self, changes: Sequence[Turnover]) -> None:
        step = self._counts.get("step")
        for change in changes:
            self._counts["members_came" if change.event == "came" else "members_left"] += 1
            self._counts["members"] += 1 if change.event == "came" else -1
            self._turnover.append((time.monotonic(), change._replace(step=None if step is None else int(step))))

    def note_step(self, number: int) -> None:
        """Note the step that an elastic job is at."""
        if "step" not in self._counts:
            self._counts |= {"step": number, "steps": 0, "retries": 0}
            self._committed_at = time.monotonic()
        self._counts["step"] = number

    def note_attempt(self, committed: bool) -> None:
        if committed:
            now = time.monotonic()
            self._step_seconds, self._committed_at = now - self._committed_at, now
        self._counts["steps" if committed else "retries"] += 1

    def count_messages(self, *, sent: int = 0, received: int = 0) -> None:
        for name, count in ("messages_sent", sent), ("messages_received", received):
            self._counts[name] = self._counts.get(name, 0) + count

    @contextlib.contextmanager
    def waiting_in(self, call: str, tag: object, member: Member | int | None) -> Iterator[None]:
        """Record a pool's call that waits for a member, or for anyone."""
        self._waits[key := object()] = call, tag, member.id if isinstance(member, Member) else member, time.monotonic()
        try:
            yield
        finally:
            self._last_message = *self._waits.pop(key)[:3], time.monotonic()

    def stats(self) -> dict[str, float]:
        while True:
            sums, last = closed = self._closed
            counters = [group.counters() for group in self._open.copy() if group.id != last]
            if closed is self._closed:  # or a group that has closed meanwhile would be in neither
                return _add(sums, counters) | self._counts

    def turnover(self) -> list[Turnover]:
        now = time.monotonic()
        return [change._replace(age=now - when) for when, change in self._turnover.copy()]

    def waits(self) -> list[Wait]:
        return list(itertools.starmap(_describe, itertools.islice(self._waits.copy().values(), _WAITS_SHOWN)))

    def last_message(self) -> Wait | None:
        return _describe(*last) if (last := self._last_message) else None

    def rates(self) -> Rates | None:
        """Return the recent rates, on the control loop. None if it has only just begun."""
        if not self._samples or (new := self._sample()).time - self._samples[0].time < _SHORTEST_WINDOW:
            return None
        old = self._window_start(new.time, self._step_seconds)
        seconds, gains = new.time - old.time, {name: new.stats[name] - old.stats.get(name, 0) for name in new.stats}
        shares, waited = {}, gains["wait_seconds"] + gains["receive_seconds"]
        for group, (ended, total) in new.groups.items():
            ended_before, before = old.groups.get(group, (0, 0.0))
            if ended > ended_before or not gains["calls_completed"]:
                shares[group] = (total - before) / seconds
            else:  # a side task's, since other groups go on
                waited -= total - before
        step_rate = since_step = None
        if "steps" in gains:
            since_step = new.time - new.committed_at
            has_stalled = not gains["steps"] or since_step > max(_LONG_PAUSE, _WINDOW_STEPS * self._step_seconds)
            # From commit to commit, or a window of a few long steps would give another rate each time.
            step_rate = 0.0 if has_stalled else gains["steps"] / (new.committed_at - old.committed_at)
        sent = gains["bytes_sent_tcp"] + gains["bytes_sent_shm"] + gains["bytes_offloaded"]
        return Rates(step_rate, since_step, sent / seconds, min(1.0, max(0.0, waited / seconds)), shares)

    def _keep_sampling(self) -> None:
        """Take samples for `rates`, so that a single question gets an answer."""
        self._samples.append(new := self._sample())
        under_way = new.time - new.committed_at if "steps" in new.stats else 0.0
        oldest = self._window_start(new.time, max(self._step_seconds, under_way))
        while self._samples[0] is not oldest:
            self._samples.popleft()
        asyncio.get_running_loop().call_later(_SAMPLE_EVERY, self._keep_sampling)

    def _window_start(self, now: float, step_seconds: float) -> _Sample:
        latest = now - max(_WINDOW_SECONDS, _WINDOW_STEPS * step_seconds)
        return next((each for each in reversed(self._samples) if each.time <= latest), self._samples[0])

    def _sample(self) -> _Sample:
        """On the control loop, where no group can close meanwhile."""
        counters = {group.id: group.counters() for group in self._open}
        groups = {id: (each["calls_completed"], each["wait_seconds"]) for id, each in counters.items()}
        stats = _add(self._closed[0], counters.values()) | self._counts
        return _Sample(time.monotonic(), stats, groups, self._committed_at)


def _describe(call: str, tag: object, member: int | None, since: float) -> Wait:
    return Wait(f"{call}(tag={tag!r})", None, time.monotonic() - since, [] if member is None else [member])


def _add(sums: dict[str, float], counters: Iterable[dict[str, float]]) -> dict[str, float]:
    sums = sums.copy()
    for each in counters:
        for name, count in each.items():
            sums[name] = sums.get(name, 0) + count
    return sums
