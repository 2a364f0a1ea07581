"""Finds in a job's records, once they are on one clock, the one process that held the others up. No I/O."""

import os
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from .._base.values import name_ranks
from .delays import delays
from .diagnosis import MOVED
from .timeline import GroupTrace, JobTrace, end_of, sides_by_seq
from .trace_file import Call

_NOTICEABLE = 0.01  # seconds in all
_STANDS_OUT = 2.0  # times the delay that a typical other process caused
_WORLD = "world"


class _Verdict(NamedTuple):
    process: str
    why: str


class _Failure(NamedTuple):
    """A call that never finished, or a group that broke."""

    time: float
    waiters: set[str]
    absentees: list[_Verdict]


def findings(job: JobTrace) -> Iterator[str]:
    for group in job:
        yield from _describe_group(group)
    failed = [(group, failure) for group in job if (failure := _failure(group))]
    failures = sorted((failure for _, failure in failed), key=lambda failure: failure.time)
    last_recovery = max((group[0].opened for group in job if group[0].group == _WORLD), default=0.0)
    fatal = [failure for failure in failures if failure.time >= last_recovery]
    survived = [failure for group, failure in failed if any(record.blamed for record in group)]
    verdict = _first_cause(fatal, job) or _missed_keys(job) or _slowest(job) or _first_cause(survived, job)
    yield f"Straggler: {_name(verdict.process, job)} {verdict.why}." if verdict else "No straggler stands out."


def _describe_group(group: GroupTrace) -> Iterator[str]:
    size, keyed = len(group[0].members), max(sum(call.key is not None for call in each.calls) for each in group)
    yield f'  group "{group[0].group}": {size} ranks, {len(sides_by_seq(group)) + keyed} collectives on record'
    if fault := next((record.fault for record in group if record.fault and not record.fault.endswith(MOVED)), None):
        yield f"    Broken: {fault}"
    if silent := set(range(size)) - {record.rank for record in group}:
        yield f"    No trace from {name_ranks(silent)}: killed, frozen, still running, or writing to another directory."


def _name(process: str, job: JobTrace) -> str:
    """Name a process by its rank in the first group that had it, which is its rank in the job as it came."""
    places = ((rank, each) for group in job for rank, each in enumerate(group[0].members) if each.key == process)
    rank, member = next(places)
    return f"rank {rank} (host {member.host}, pid {member.pid})"


def _where(group: str) -> str:
    return f' in group "{group}"' * (group != _WORLD)


def _is_stuck(call: Call) -> bool:
    return call.ended is None or call.failed


def _failure(group: GroupTrace) -> _Failure | None:
    """Find who was missing from the first collective that did not finish. The diagnosis at the time knows best."""
    members, calls, where = group[0].members, sides_by_seq(group), _where(group[0].group)
    blamed = next(filter(None, (record.blamed for record in group)), [])
    if not (stuck := [seq for seq, sides in calls.items() if any(_is_stuck(call) for call, _ in sides)]):
        lost = [
            _Verdict(members[rank].key, f"was lost, or was waited for when a call failed{where}") for rank in blamed
        ]
        ends = (call.ended for record in group for call in record.calls if call.ended is not None)
        return _Failure(max(ends, default=group[0].opened), set(), lost) if lost else None
    seq = min(stuck)
    sides = [side for side in calls[seq] if _is_stuck(side[0])]
    title, gave_up = f"{sides[0][0].name} seq={seq}{where}", min(end_of(*side) for side in sides)
    reasons = {}
    for record in group:
        made = [call for call in record.calls if call.seq and call.started <= gave_up]
        last = max(made, key=lambda call: call.seq or 0, default=None)
        if last is None and not any((call.seq or 0) > seq for call in record.calls[:1]):  # else it was overwritten
            idle = all(call.started > gave_up for call in record.calls)
            past = "it had made no call in this group" if idle else "no earlier collective of its is on record"
            reasons[record.rank] = f"had not called {title}: {past}"
        elif last and (last.seq or 0) < seq:
            past = f"{last.name} seq={last.seq} at {os.path.basename(last.site)}"
            reasons[record.rank] = f"had not called {title}: its last was {past}"
    unheard = sorted(set(range(len(members))) - {record.rank for record in group})
    ranks = blamed or unheard or list(reasons)
    absentees = [_Verdict(members[rank].key, reasons.get(rank, f"never finished {title}")) for rank in ranks]
    waiters = {members[record.rank].key for call, record in sides if call.started <= gave_up}
    return _Failure(gave_up, waiters - {each.process for each in absentees}, absentees) if absentees else None


def _first_cause(failures: list[_Failure], job: JobTrace) -> _Verdict | None:
    """Follow the waits from the first failure, through all groups, to a process that waited for nobody."""
    if not failures:
        return None
    awaited: dict[str, list[_Verdict]] = {}
    for failure in failures:
        for process in failure.waiters:
            awaited.setdefault(process, []).extend(failure.absentees)
    for process, verdict in _unfinished_messages(job, failures[0].time):
        awaited.setdefault(process, []).append(verdict)
    suspects = {verdict.process: verdict for verdict in failures[0].absentees}
    for verdict in (queue := list(suspects.values())):
        if verdict.process not in awaited:
            return verdict
        queue += [each for each in awaited[verdict.process] if suspects.setdefault(each.process, each) is each]
        awaited[verdict.process] = []
    return queue[0]._replace(why=f"{queue[0].why}. It was waiting too, so this may be a deadlock")


def _unfinished_messages(job: JobTrace, moment: float) -> Iterator[tuple[str, _Verdict]]:
    """Yield each process that was then in a message which never ended, with its other end."""
    for record in (record for group in job for record in group):
        for call in record.calls:
            if call.peer is not None and _is_stuck(call) and call.started <= moment <= end_of(call, record) + 1:
                why = f"never matched another rank's {call.name} at {os.path.basename(call.site)}{_where(record.group)}"
                yield record.members[record.rank].key, _Verdict(record.members[call.peer].key, why)


def _missed_keys(job: JobTrace) -> _Verdict | None:
    """Find the process that has missed the most keyed calls."""
    missed: dict[str, dict[tuple[str, str | None], Call]] = {}
    for record in (record for group in job for record in group):
        for call in record.calls:
            for rank in set(call.late) - {record.rank} if call.waited is None else ():
                missed.setdefault(record.members[rank].key, {})[record.group_id, call.key] = call
    if not missed:
        return None
    process = max(missed, key=lambda process: len(missed[process]))
    first, more = min(missed[process].values(), key=lambda call: call.started), len(missed[process]) - 1
    others = f", nor come in time for {more} other key{'s' * (more > 1)}" * bool(more)
    return _Verdict(process, f"had not called {first.name} key={first.key}{others}")


def _slowest(job: JobTrace) -> _Verdict | None:
    """Find the process that has caused the most delay, if that is worth telling."""
    if not (found := delays(job)):
        return None
    process = max(found, key=lambda process: found[process].total)
    total, longest, call, group = found[process]
    others = {member.key for group in job for member in group[0].members} - {process}
    typical = statistics.median_low([found[each].total if each in found else 0.0 for each in others] or [0.0])
    if total < max(_NOTICEABLE, _STANDS_OUT * typical):
        return None
    which = f"seq={call.seq}" if call.key is None else f"key={call.key}"
    where = f"{call.name} {which} at {os.path.basename(call.site)}{_where(group)}"
    return _Verdict(
        process, f"kept others waiting for {total * 1e3:.0f} ms, the longest {longest * 1e3:.0f} ms in {where}"
    )
