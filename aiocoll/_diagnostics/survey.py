"""Puts the answers of a job's or a pool's members together, and finds who holds the others up. No I/O."""

import collections
import functools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._engine import Presence
from .._model.member import Member
from .._model.spec import EMPTY_SHARE_TAG
from .answers import Answer, GroupAnswer
from .diagnosis import CallInfo, Status
from .overview import BrokenGroup, Call, Change, MemberOverview, Overview

# Members answer at different moments, so only a wait this long says that one is held up.
LONG_WAIT = 1.0
_SLOW = 0.25  # of the time, by which a member waits less than its peers do in one group
_MOST_AWAITED = 256  # that a call lists
_QUIET = 2.5  # heartbeats missed, or seconds if that is longer
_GONE = {
    Presence.LEFT: "closed the group",
    Presence.DEAD: "dead",
    Presence.SILENT: "lost: silent for too long",
    Presence.REFUSED: "lost: refuses connections",
    Presence.UNLINKED: "left out: a link failed",
    Presence.EXCLUDED: "left out",
}
_CALLS_OF_STEPS = {  # by the end of their text
    "agree(op=commit)": "a step's vote",
    "admit(op=job.steps)": "a step's start",
    f"tag={EMPTY_SHARE_TAG})": "a step with an empty share",
}


@dataclass
class _Group:
    """One group, as its ranks describe it. Those that gave no answer are as their last heartbeat to `witness`."""

    first: GroupAnswer
    witness: str
    rows: dict[int, tuple[Member, str, Status]] = field(default_factory=dict)
    answers: dict[int, GroupAnswer] = field(default_factory=dict)
    shares: dict[int, float] = field(default_factory=dict)  # of the time for which each rank waits in it
    _late: dict[int, list[int]] = field(default_factory=dict)  # by a call's seq

    def calls(self, status: Status) -> Iterator[Call]:
        """Yield the calls that a rank waits in."""
        waits = self.answers[status.rank].waits if status.rank in self.answers else []
        if status.current and not (waits and status.current.summary.key is not None):
            yield self.describe(status.current, self._awaited_by(status))
        for wait in waits:
            missing = self._not_waiting if wait.missing is None else wait.missing
            yield Call(wait.call, self._name, wait.site, wait.seconds, self._ids(missing))

    def describe(self, call: CallInfo, awaited: list[int]) -> Call:
        title = next((words for end, words in _CALLS_OF_STEPS.items() if call.summary.text.endswith(end)), call.title)
        return Call(title, self._name, call.site if ":" in call.site else None, call.age, self._ids(awaited))

    def problem(self, status: Status) -> str:
        """Say what is known of a rank that has not answered."""
        if status.presence in _GONE:
            return _GONE[status.presence]
        if self._is_quiet(status):
            return f"no answer, and no heartbeat for {status.silence:.1f} s: frozen or cut off"
        return "no answer, though its heartbeats go on: it may hold the GIL"

    @property
    def _name(self) -> str | None:
        return None if self.first.is_world else self.first.name

    def _ids(self, ranks: list[int]) -> list[int]:
        return [self.rows[rank][0].id for rank in ranks[:_MOST_AWAITED] if rank in self.rows]

    def _awaited_by(self, status: Status) -> list[int]:
        """Return the ranks that have not made the call, or else the peer whose bytes are due."""
        seq = status.current.seq or 0 if status.current else 0
        if seq not in self._late:
            made = {
                rank: each.finished if self._is_quiet(each) else each.called for rank, (_, _, each) in self.rows.items()
            }
            self._late[seq] = sorted(rank for rank, count in made.items() if count < seq)
        return [rank for rank in self._late[seq][: _MOST_AWAITED + 1] if rank != status.rank] or status.waits_for

    @functools.cached_property
    def _not_waiting(self) -> list[int]:
        come = {rank for rank, answer in self.answers.items() if any(wait.missing is None for wait in answer.waits)}
        return sorted(rank for rank, row in self.rows.items() if rank not in come and row[2].presence not in _GONE)

    def _is_quiet(self, status: Status) -> bool:
        return status.silence > _QUIET * max(1.0, self.first.heartbeat)


class Survey:
    """Takes answers, each under its member's local name, and gives an `Overview`."""

    def __init__(self, members: dict[str, Member], is_pool: bool) -> None:
        self._members, self._is_pool = members, is_pool
        self._answers: dict[str, Answer] = {}
        self._answered_at: dict[str, float] = {}
        self._groups: dict[str, _Group] = {}

    def add(self, name: str, answer: Answer) -> None:
        self._answers[name], self._answered_at[name] = answer, time.time()
        for told in answer.groups:
            group = self._groups.setdefault(told.id, _Group(told, name))
            group.answers[told.rank] = told
            if answer.rates:
                group.shares[told.rank] = answer.rates.group_shares.get(told.number, 0.0)
            for row in told.rows:
                if (rank := row[2].rank) == told.rank or rank not in group.answers:
                    group.rows[rank] = row

    def witnesses(self) -> dict[str, list[str]]:
        """Return the members to ask again, each with the groups whose silent ranks it is to describe."""
        witnesses: dict[str, list[str]] = {}
        for id, group in self._groups.items():
            if len(group.rows) < group.first.size:
                witnesses.setdefault(group.witness, []).append(id)
        return witnesses

    def overview(self, **facts: Any) -> Overview:
        members = self._describe_members()
        answers = self._answers.values()
        rates = [answer.rates for answer in answers if answer.rates]
        step_rates = [each.steps_per_second for each in rates if each.steps_per_second is not None]
        pauses = [each.seconds_since_step for each in rates if each.seconds_since_step is not None]
        step, retries = (
            max((int(answer.stats[name]) for answer in answers if name in answer.stats), default=None)
            for name in ("step", "retries")
        )
        waiting_for, deadlocked = _hold_ups(members)
        faults = (
            (group.first.name, next(filter(None, (each.fault for each in group.answers.values())), None))
            for group in self._groups.values()
        )
        return Overview(
            kind="pool" if self._is_pool else "job",
            step=step,
            retries=retries,
            steps_per_second=statistics.median(step_rates) if step_rates else None,
            seconds_since_step=min(pauses, default=None),
            bytes_per_second=sum(each.bytes_per_second for each in rates) if rates else None,
            members=members,
            slowest=self._slowest(members),
            waiting_for=waiting_for,
            deadlocked=deadlocked,
            broken=[BrokenGroup(name, fault) for name, fault in faults if fault],
            changes=self._changes(),
            **facts,
        )

    def _describe_members(self) -> list[MemberOverview]:
        members, places = self._members.copy(), collections.defaultdict(list)
        for group in sorted(self._groups.values(), key=lambda group: not group.first.is_world):
            for member, name, status in group.rows.values():
                places[name].append((group, status))
                if group.first.is_world:  # whose dead the store has already dropped
                    members[name] = member
        described = (_describe(member, places[name], self._answers.get(name)) for name, member in members.items())
        return sorted(described, key=lambda each: (each.rank is None, each.rank or 0, each.id))

    def _slowest(self, members: list[MemberOverview]) -> list[int]:
        """Return those who wait far less in all their calls than their peers do in the collectives of one group."""
        totals = {
            each.id: each.waiting_share
            for each in members
            if each.waiting_share is not None and each.stats.get("steps", 2) > 1  # a newcomer has had no time to wait
        }
        slow = set()
        for group in self._groups.values():
            shares = sorted(group.shares.values())
            most = shares[len(shares) * 3 // 4] - _SLOW if shares else 0.0  # so that one quick rank accuses nobody
            slow |= {member.id for member, _, _ in group.rows.values() if totals.get(member.id, 1.0) < most}
        return sorted(slow)

    def _changes(self) -> list[Change]:
        """Merge what the members remember, of which the oldest know the most."""
        changes: dict[tuple[int, bool], Change] = {}
        for name in filter(self._answers.__contains__, self._members):
            answer, when = self._answers[name], self._answered_at[name]
            for member, event, reason, step, age in answer.turnover:
                changes.setdefault((member.id, event == "came"), Change(when - age, step, event, reason, *member))
        return sorted(changes.values(), key=lambda change: change.time)


def _describe(member: Member, places: list[tuple[_Group, Status]], answer: Answer | None) -> MemberOverview:
    """Describe a member from its status in each of its groups, the job's own first."""
    calls = [call for group, status in places if status.presence not in _GONE for call in group.calls(status)]
    calls += [Call(each.call, None, None, each.seconds, each.missing or []) for each in answer.waits] if answer else []
    latest = [group.describe(status.last, []) for group, status in places if status.last]
    latest += [Call(answer.last.call, None, None, answer.last.seconds, [])] if answer and answer.last else []
    rates = answer.rates if answer else None
    return MemberOverview(
        *member,
        rank=next((status.rank for group, status in places if group.first.is_world), None),
        problem=None if answer else next((group.problem(status) for group, status in places), "no answer"),
        calls=sorted(calls, key=lambda call: -call.seconds),
        last_call=min(latest, key=lambda call: call.seconds, default=None),
        keys_waiting=sum(group.keys_waiting for group in answer.groups) if answer else 0,
        bytes_per_second=rates.bytes_per_second if rates else None,
        waiting_share=rates.waiting_share if rates else None,
        stats=answer.stats if answer else {},
    )


def _hold_ups(members: list[MemberOverview]) -> tuple[list[int], list[int]]:
    """Return the members at the end of the chains of long waits, and those whose waits go round in circles."""
    waits = {
        each.id: {id for call in each.calls if call.seconds >= LONG_WAIT for id in call.waits_for}
        for each in members
        if each.last_call is None or each.last_call.seconds >= LONG_WAIT  # or else only a side task waits
    }
    ends = sorted(id for id in set().union(*waits.values()) if not waits.get(id))
    circling, earlier = set(waits), None
    while circling != earlier:  # drop those that wait for none of the rest, or that none of the rest waits for
        awaited = set().union(*(waits[id] for id in circling))
        circling, earlier = {id for id in circling & awaited if not waits[id].isdisjoint(circling)}, circling
    return ends, sorted(circling)
