"""Sorts ranks' records into jobs, puts each job on one clock, and lays them out for Perfetto. No I/O."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any, TypeAlias

from msgspec.structs import replace

from .._engine import CallKind
from .._model.collectives import COLLECTIVES
from .trace_file import MERGED_FORMAT, Call, Record

VERSION = 1

GroupTrace: TypeAlias = list[Record]  # by rank; ranks that left no file are absent
JobTrace: TypeAlias = list[GroupTrace]

# No rank can finish these before all have begun, so all finish at about the same moment.
_MEETINGS = {
    name for name, each in COLLECTIVES.items() if each.kind is CallKind.COLLECTIVE and not (each.rooted or each.prefix)
}


def sort_into_jobs(records: Sequence[Record]) -> list[JobTrace]:
    """Sort the records into jobs.

    Groups that share a process are one job, which thus keeps its newcomers. Oldest first, each on one clock.
    """
    groups: dict[str, dict[int, Record]] = {}
    for record in sorted(records, key=lambda record: record.written):  # of copies, the last is the fullest
        groups.setdefault(record.group_id, {})[record.rank] = record
    jobs: list[tuple[set[str], JobTrace]] = []
    for ranks in groups.values():
        group = [ranks[rank] for rank in sorted(ranks)]
        keys, job = {member.key for member in group[0].members}, [group]
        for related in [other for other in jobs if not other[0].isdisjoint(keys)]:
            jobs.remove(related)
            keys, job = keys | related[0], related[1] + job
        jobs.append((keys, job))
    return sorted((_align(job) for _, job in jobs), key=began)


def began(job: JobTrace) -> float:
    """When it began, by the wall clock."""
    first = job[0][0]
    return first.unix_time - first.written + first.opened


def _align(job: JobTrace) -> JobTrace:
    """Shift all times to one clock, which starts when the first group opened."""
    offsets: dict[str, float] = {}
    waiting = sorted(job, key=lambda group: -sum(len(record.calls) for record in group))
    while waiting:
        group = next((each for each in waiting if any(record.clock in offsets for record in each)), waiting[0])
        waiting.remove(group)
        known = next((record for record in group if record.clock in offsets), group[0])
        offsets.setdefault(known.clock, known.unix_time - known.written)
        for record in group:
            if record.clock not in offsets:
                offsets[record.clock] = offsets[known.clock] + _skew(known, record)
    base = min(offsets.values())  # taken off first, since sums near the Unix time would lose the microseconds
    zero = min(record.opened + (offsets[record.clock] - base) for group in job for record in group)
    shifted = [[_shift(record, offsets[record.clock] - base - zero) for record in group] for group in job]
    return sorted(shifted, key=lambda group: group[0].opened)


def _skew(known: Record, other: Record) -> float:
    """What to add to the times of `other`. Moments that both saw tell it; wall clocks may be anywhere."""
    ours, theirs = (
        {call.seq: call.ended for call in record.calls if call.name in _MEETINGS and call.ended and not call.failed}
        for record in (known, other)
    )
    gaps = [ours[seq] - theirs[seq] for seq in ours.keys() & theirs.keys()]
    return statistics.median(gaps) if gaps else known.opened - other.opened


def _shift(record: Record, by: float) -> Record:
    calls = [
        replace(call, started=call.started + by, ended=None if call.ended is None else call.ended + by)
        for call in record.calls
    ]
    return replace(record, opened=record.opened + by, written=record.written + by, calls=calls)


def end_of(call: Call, record: Record) -> float:
    return record.written if call.ended is None else call.ended


def sides_by_seq(group: GroupTrace) -> dict[int, list[tuple[Call, Record]]]:
    """Return the ranks' sides of each collective that has no key."""
    sides: dict[int, list[tuple[Call, Record]]] = {}
    for record in group:
        for call in record.calls:
            if call.seq:
                sides.setdefault(call.seq, []).append((call, record))
    return sides


def chrome_trace(jobs: dict[int, JobTrace], findings: list[str]) -> dict[str, Any]:
    """Chrome's trace-event format, with a process for each of a job's and tracks for each of its groups."""
    events: list[dict[str, Any]] = []
    pids: dict[str, int] = {}
    tids = itertools.count(1)
    for number, job in jobs.items():
        for record in itertools.chain.from_iterable(job):
            process = record.members[record.rank]
            if process.key not in pids:
                pids[process.key] = len(pids) + 1
                name = f"job {number}: " * (len(jobs) > 1) + f"rank {record.rank} ({process.host}, pid {process.pid})"
                events.append({"ph": "M", "name": "process_name", "pid": pids[process.key], "args": {"name": name}})
            for track in _tracks(record):
                place = {"pid": pids[process.key], "tid": next(tids)}
                name = f"{record.group}, as rank {record.rank}"
                events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
                events.extend({**_slice(call, record), **place} for call in track)
    about = {"format": MERGED_FORMAT, "version": VERSION, "findings": findings}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}


def _tracks(record: Record) -> list[list[Call]]:
    """Spread calls over tracks.

    Calls in flight together go on separate tracks, since viewers drop slices that overlap without nesting.
    """
    tracks: list[list[Call]] = [[]]
    for call in sorted(record.calls, key=lambda call: call.started):
        free = next((track for track in tracks if not track or end_of(track[-1], record) < call.started), None)
        if free is None:
            tracks.append(free := [])
        free.append(call)
    return tracks


def _slice(call: Call, record: Record) -> dict[str, Any]:
    outcome = "pending" if call.ended is None else "failed" if call.failed else "done"
    keyed = {} if call.key is None else {"key": call.key, "late": call.late}
    return {
        "ph": "X",
        "name": call.name,
        "cat": outcome,
        "ts": round(call.started * 1e6, 3),
        "dur": round(max(0.0, end_of(call, record) - call.started) * 1e6, 3),
        "args": {
            "seq": call.seq,
            "rank": record.rank,
            "call": call.text,
            "site": call.site,
            "outcome": outcome,
            **keyed,
        },
    }
