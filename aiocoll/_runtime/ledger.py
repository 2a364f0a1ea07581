"""Counts what a process has done in a job or a pool, over all its groups and its whole life."""

import asyncio
import collections
import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _engine
from .._diagnostics.answers import Rates, Turnover, Wait
from .._model.member import Member

_SAMPLE_EVERY, _SAMPLES_KEPT = 2.5, 1440
_WINDOW_SECONDS, _WINDOW_STEPS = 5.0, 3  # a rate covers at least both, once the job is that old
_SHORTEST_WINDOW = 1.0
_TURNOVER_KEPT = 32
_WAITS_SHOWN = 3
_COUNTERS = (
    *("calls_started", "calls_completed", "calls_failed", "calls_pending", "call_seconds", "wait_seconds"),
    *("bytes_sent_tcp", "bytes_sent_shm", "bytes_received_tcp", "bytes_received_shm", "bytes_offloaded"),
)


class _Sample(NamedTuple):
    time: float
    bytes: float
    waited: float
    steps: float
    committed_at: float  # the last of those


class Ledger:
    """Groups and members are noted on one loop each, and steps on another. Any thread may read, with no lock."""

    def __init__(self) -> None:
        self.own: Member | None = None  # once it has entered
        self._open: set[_engine.Group] = set()
        self._closed: tuple[dict[str, float], int] = dict.fromkeys(_COUNTERS, 0), 0  # sums, and the last one's id
        self._counts: dict[str, float] = {"members": 0, "members_came": 0, "members_left": 0}
        self._turnover: collections.deque[tuple[float, Turnover]] = collections.deque(maxlen=_TURNOVER_KEPT)
        self._waits: dict[object, tuple[str, object, int | None, float]] = {}
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=_SAMPLES_KEPT)
        self._committed_at, self._step_seconds = 0.0, 0.0

    def add_group(self, group: _engine.Group) -> None:
        self._open.add(group)

    def retire_group(self, group: _engine.Group) -> None:
        self._closed = _add(self._closed[0], [group]), group.id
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
        self._counts["step"] = number

    def note_attempt(self, committed: bool) -> None:
        if committed:
            now = time.monotonic()
            self._step_seconds, self._committed_at = now - (self._committed_at or now), now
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
            del self._waits[key]

    def stats(self) -> dict[str, float]:
        while True:
            sums, last = closed = self._closed
            groups = [group for group in self._open.copy() if group.id != last]
            if closed is self._closed:  # or a group that has closed meanwhile would be in neither
                return _add(sums, groups) | self._counts

    def turnover(self) -> list[Turnover]:
        now = time.monotonic()
        return [change._replace(age=now - when) for when, change in self._turnover.copy()]

    def waits(self) -> list[Wait]:
        now, oldest = time.monotonic(), itertools.islice(self._waits.copy().values(), _WAITS_SHOWN)
        return [
            Wait(f"{call}(tag={tag!r})", None, now - since, [] if member is None else [member])
            for call, tag, member, since in oldest
        ]

    def _keep_sampling(self) -> None:
        """Take samples for `rates`, so that a single question gets an answer."""
        self._samples.append(self._sample())
        asyncio.get_running_loop().call_later(_SAMPLE_EVERY, self._keep_sampling)

    def rates(self) -> Rates | None:
        """Return the recent rates, on the control loop. None if it has only just begun."""
        new, window = self._sample(), max(_WINDOW_SECONDS, _WINDOW_STEPS * self._step_seconds)
        if not self._samples or new.time - self._samples[0].time < _SHORTEST_WINDOW:
            return None
        old = next((each for each in reversed(self._samples) if new.time - each.time >= window), self._samples[0])
        seconds, steps = new.time - old.time, new.steps - old.steps
        # From commit to commit, or a window of a few long steps would give another rate each time.
        step_rate = steps / (new.committed_at - (old.committed_at or old.time)) if steps else 0.0
        return Rates(
            step_rate if "step" in self._counts else None,
            (new.bytes - old.bytes) / seconds,
            min(1.0, (new.waited - old.waited) / seconds),
        )

    def _sample(self) -> _Sample:
        committed_at, stats = self._committed_at, self.stats()
        sent = stats["bytes_sent_tcp"] + stats["bytes_sent_shm"] + stats["bytes_offloaded"]
        return _Sample(time.monotonic(), sent, stats["wait_seconds"], stats.get("steps", 0), committed_at)


def _add(sums: dict[str, float], groups: Sequence[_engine.Group]) -> dict[str, float]:
    sums = sums.copy()
    for group in groups:
        for name, count in group.counters().items():
            sums[name] = sums.get(name, 0) + count
    return sums
