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


def delays(job: JobTrace) -> dict[str, Delay]:
    """Return each late process's delay, by its key. Time that it spent waiting in any group is not its fault."""
    late: dict[str, list[_Lateness]] = collections.defaultdict(list)
    waits: dict[str, list[Span]] = collections.defaultdict(list)
    receives: dict[str, list[Span]] = collections.defaultdict(list)
    for group in job:
        for each in *_late_for_calls(group), *_late_for_keys(group):
            late[each.process].append(each)
        for process, span in _waits(group):
            waits[process].append(span)
        for record in group:
            spans = ((call.started, call.ended) for call in record.calls if _is_receive(call) and call.ended)
            receives[record.members[record.rank].key] += spans
    return {process: _charge(late[process], waits[process], receives[process]) for process in late}


def _is_receive(call: Call) -> bool:
    return call.name.startswith(("recv", "probe")) and not call.failed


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


def _charge(late: list[_Lateness], waits: list[Span], receives: list[Span]) -> Delay:
    waits, receives = _union(waits), sorted(receives, key=lambda span: span[1])
    charged: list[Span] = []
    costs = []
    for each in late:
        # A receive excuses only the lateness that it ends, since a side task may always have one pending.
        first, last = (bisect.bisect(receives, moment, key=lambda span: span[1]) for moment in each.span)
        received = _union(receives[first:last])
        parts = [part for rest in _without(each.span, waits) for part in _without(rest, received)]
        charged += parts
        costs.append(_length(parts))
    worst = late[costs.index(max(costs))]
    return Delay(_length(_union(charged)), max(costs), worst.call, worst.group)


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


def _length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
