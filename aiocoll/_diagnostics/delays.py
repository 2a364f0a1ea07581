"""Charges a job's processes for the time that others waited for them. No I/O."""

import bisect
import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from .timeline import GroupTrace, JobTrace, end_of, sides_by_seq
from .trace_file import CALLS_KEPT, Call

Span: TypeAlias = tuple[float, float]


class Delay(NamedTuple):
    """What one process has cost the others, and the call for which it was latest."""

    total: float
    longest: float
    call: Call
    group: str


class _Lateness(NamedTuple):
    """A time for which others were in a call that a process had yet to make."""

    process: str
    span: Span
    call: Call
    group: str


class _Receive(NamedTuple):
    span: Span
    sender: str


def delays(job: JobTrace) -> dict[str, Delay]:
    """Return each late process's delay, by its key. Time that it spent waiting in any group is not its fault."""
    excuses, charges = _Excuses(job), collections.defaultdict(list)
    for group in job:
        for lateness in *_late_for_calls(group), *_late_for_keys(group):
            for charge in excuses.charge(lateness, frozenset()):
                charges[charge.process].append(charge)
    return {process: _sum_up(each) for process, each in charges.items()}


class _Excuses:
    """The times for which each process was itself waiting."""

    def __init__(self, job: JobTrace) -> None:
        waits = collections.defaultdict(list)
        self._receives: dict[str, list[_Receive]] = collections.defaultdict(list)
        for group in job:
            for process, span in _waits(group):
                waits[process].append(span)
            for process, receive in _receives(group):
                bisect.insort(self._receives[process], receive, key=_end)
        self._waits = {process: _union(spans) for process, spans in waits.items()}

    def charge(self, late: _Lateness, passed: frozenset[str]) -> Iterator[_Lateness]:
        """Yield the parts of a lateness that are somebody's fault. A wait for a message is passed on to its sender."""
        receives, passed = self._receives[late.process], passed | {late.process}
        # A receive excuses only the lateness that it ends, since a side task may always have one pending.
        first, last = (bisect.bisect(receives, moment, key=_end) for moment in late.span)
        ended = [each for each in receives[first:last] if each.sender not in passed]
        received = _union(each.span for each in ended)
        for rest in _without(late.span, self._waits.get(late.process, [])):
            yield from (late._replace(span=part) for part in _without(rest, received))
        for (start, end), sender in ended:
            yield from self.charge(late._replace(process=sender, span=(max(start, late.span[0]), end)), passed)


def _end(receive: _Receive) -> float:
    return receive.span[1]


def _receives(group: GroupTrace) -> Iterator[tuple[str, _Receive]]:
    for record in group:
        for call in record.calls:
            if call.name.startswith(("recv", "probe")) and call.peer is not None and call.ended and not call.failed:
                sender = record.members[call.peer].key
                yield record.members[record.rank].key, _Receive((call.started, call.ended), sender)


def _late_for_calls(group: GroupTrace) -> Iterator[_Lateness]:
    for sides in sides_by_seq(group).values():
        occupied: list[Span] = []
        for call, record in sorted(sides, key=lambda side: side[0].started):
            for start, end in occupied:
                yield _Lateness(record.members[record.rank].key, (start, min(end, call.started)), call, record.group)
            occupied = _union([*occupied, (call.started, end_of(call, record))])


def _late_for_keys(group: GroupTrace) -> Iterator[_Lateness]:
    for record in group:
        for call in record.calls:
            for rank in set(call.late) - {record.rank} if call.waited else ():
                span = call.started, call.started + (call.waited or 0)
                yield _Lateness(record.members[rank].key, span, call, record.group)


def _waits(group: GroupTrace) -> Iterator[tuple[str, Span]]:
    """Yield the times for which processes waited in a collective for others to come, or may have."""
    for sides in sides_by_seq(group).values():
        # A rank that has left no record of it may have come at any time.
        all_came = max(call.started for call, _ in sides) if len(sides) == len(group[0].members) else math.inf
        for call, record in sides:
            yield record.members[record.rank].key, (call.started, min(all_came, end_of(call, record)))
    for record in group:
        process = record.members[record.rank].key
        for call in record.calls:
            if call.key is not None:
                yield (
                    process,
                    (call.started, end_of(call, record) if call.waited is None else call.started + call.waited),
                )
        if len(ends := [call.ended for call in record.calls if call.ended is not None]) >= CALLS_KEPT:
            yield process, (record.opened, min(ends))  # its earlier calls are forgotten


def _sum_up(charges: list[_Lateness]) -> Delay:
    worst = max(charges, key=lambda each: each.span[1] - each.span[0])
    total = sum(end - start for start, end in _union(each.span for each in charges))
    return Delay(total, worst.span[1] - worst.span[0], worst.call, worst.group)


def _union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _without(span: Span, holes: list[Span]) -> Iterator[Span]:
    """Yield the parts of a span that lie in none of `holes`, which are disjoint and in order."""
    start, end = span
    at = bisect.bisect(holes, start, key=lambda hole: hole[1])
    while start < end:
        gap_end, resume = holes[at] if at < len(holes) else (end, end)
        if gap_end > start:
            yield start, min(gap_end, end)
        start, at = resume, at + 1
