"""Finds in a group's records, once they are on one clock, who held the others up. No I/O."""

import math
import os
import statistics
from collections.abc import Iterator

from .._base.values import name_ranks
from .timeline import GroupTrace, end_of
from .trace_file import Call, Record

_NOTICEABLE = 0.01  # seconds in all
_STANDS_OUT = 2.0  # times the delay that a typical other rank caused
_MOST_DESCRIBED = 8


def findings(group: GroupTrace) -> Iterator[str]:
    members, records = group[0].members, {record.rank: record for record in group}
    calls: dict[int, list[tuple[Call, Record]]] = {}
    for record in group:
        for call in record.calls:
            if call.seq:
                calls.setdefault(call.seq, []).append((call, record))
    keyed = max(sum(call.key is not None for call in record.calls) for record in group)
    yield f'group "{group[0].group}": {len(members)} ranks, {len(calls) + keyed} collectives on record'
    broken = next((record for record in group if record.fault), None)
    if broken:
        yield f"  Broken: {broken.fault}"
    if silent := set(range(len(members))) - records.keys():
        yield f"  No trace from {name_ranks(silent)}: killed, frozen, still running, or writing to another directory."
    verdicts = _absentees(group, calls, broken.blamed if broken else []) or _slowest(group, calls)
    verdicts |= {rank: why for rank, why in _late_for_keys(group).items() if rank not in verdicts}
    for rank, why in list(verdicts.items())[:_MOST_DESCRIBED]:
        member = (records.get(rank) or broken or group[0]).members[rank]
        yield f"  Straggler: rank {rank} (host {member.host}, pid {member.pid}) {why}."
    if rest := list(verdicts)[_MOST_DESCRIBED:]:
        yield f"  Also: {name_ranks(rest)}."
    if not verdicts:
        yield "  No straggler stands out."


def _absentees(group: GroupTrace, calls: dict[int, list[tuple[Call, Record]]], blamed: list[int]) -> dict[int, str]:
    """Who was missing from the first collective that did not finish. The diagnosis at the time, if any, knows best."""
    stuck = [seq for seq, sides in calls.items() if any(call.failed or call.ended is None for call, _ in sides)]
    if not stuck:
        return dict.fromkeys(blamed, "was lost, or was waited for when the group broke")
    seq = min(stuck)
    sides = calls[seq]
    title, gave_up = f"{sides[0][0].name} seq={seq}", min(end_of(*side) for side in sides if not _done(side[0]))
    verdicts = {}
    for record in group:
        made = [call for call in record.calls if call.seq and call.started <= gave_up]
        last = max(made, key=lambda call: call.seq or 0, default=None)
        if last is None and not any((call.seq or 0) > seq for call in record.calls[:1]):  # else it was overwritten
            idle = all(call.started > gave_up for call in record.calls)
            past = "it had made no call in this group" if idle else "no earlier collective of its is on record"
            verdicts[record.rank] = f"had not called {title}: {past}"
        elif last and (last.seq or 0) < seq:
            where = f"{last.name} seq={last.seq} at {os.path.basename(last.site)}"
            verdicts[record.rank] = f"had not called {title}: its last was {where}"
    return {rank: verdicts.get(rank, f"never finished {title}") for rank in blamed} or verdicts


def _late_for_keys(group: GroupTrace) -> dict[int, str]:
    """Find the ranks that never made some keyed calls, or else the one for which the others waited most."""
    missed: dict[int, list[Call]] = {}
    waits: dict[int, list[Call]] = {}
    for record in group:
        for call in record.calls:
            for rank in set(call.late) - {record.rank}:
                (missed if call.waited is None else waits).setdefault(rank, []).append(call)
    if missed or not waits:
        return {rank: _describe_missed(calls) for rank, calls in sorted(missed.items())}
    delays = {rank: sum(call.waited or 0 for call in waits.get(rank, ())) for rank in range(len(group[0].members))}
    if (slowest := _standing_out(delays)) is None:
        return {}
    worst = max(waits[slowest], key=lambda call: call.waited or 0)
    return {slowest: _describe_delay(delays[slowest], worst.waited or 0, worst)}


def _describe_missed(calls: list[Call]) -> str:
    keys, first = {call.key for call in calls}, min(calls, key=lambda call: call.started)
    others = f", nor come in time for {len(keys) - 1} other key{'s' * (len(keys) > 2)}" * (len(keys) > 1)
    return f"had not called {first.name} key={first.key}{others}"


def _describe_delay(total: float, longest: float, call: Call) -> str:
    which = f"seq={call.seq}" if call.key is None else f"key={call.key}"
    where = f"{call.name} {which} at {os.path.basename(call.site)}"
    return f"kept others waiting for {total * 1e3:.0f} ms, the longest {longest * 1e3:.0f} ms in {where}"


def _standing_out(delays: dict[int, float]) -> int | None:
    """Return the rank that caused the most delay, if that is worth telling."""
    rank = max(delays, key=delays.__getitem__)
    others = [delay for other, delay in delays.items() if other != rank]
    return None if delays[rank] < _NOTICEABLE or delays[rank] < _STANDS_OUT * statistics.median_low(others) else rank


def _done(call: Call) -> bool:
    return call.ended is not None and not call.failed


def _slowest(group: GroupTrace, calls: dict[int, list[tuple[Call, Record]]]) -> dict[int, str]:
    """Find the ranks that kept the others waiting.

    A rank is charged for the time that others spent in a call before it came.
    """
    delays = dict.fromkeys((record.rank for record in group), 0.0)
    worst: dict[int, tuple[float, Call]] = {}
    for sides in calls.values():
        sides = sorted(sides, key=lambda side: side[0].started)
        delay, previous, occupied_until = 0.0, sides[0][0].started, -math.inf
        for call, record in sides:
            delay += max(0.0, min(call.started, occupied_until) - previous)
            previous, occupied_until = call.started, max(occupied_until, end_of(call, record))
            delays[record.rank] += delay
            if record.rank not in worst or delay > worst[record.rank][0]:
                worst[record.rank] = delay, call
    rank = _standing_out(delays)
    return {} if rank is None else {rank: _describe_delay(delays[rank], *worst[rank])}
