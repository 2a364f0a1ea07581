"""Puts what `aiocoll status` has found into lines for people."""

import collections
import math
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence

from ..._base.values import name_ranks, printable
from ..._diagnostics.overview import Call, Change, MemberOverview, Overview, Report
from ..._diagnostics.survey import LONG_WAIT

_CALLS_SHOWN = 4  # of each member
_MOST_LISTED = 8  # of changes, broken groups and waiting processes
_FEWEST_ROWS = 4
_ALWAYS_SHOWN = "WAITS FOR", "CALL"  # so that the columns stay where they are
_FIRST_DROPPED, _ROOM_FOR_CALL = ("MEMBER", "SENDS", "HOST"), 38
_EVENTS = {"came": "came", "left": "left", "died": "died", "lost": "was lost"}


def describe(report: Report, width: int = sys.maxsize, height: float = math.inf) -> list[str]:
    """Describe each job and pool. To fit a screen, rows are cut short, and the members that matter least left out."""
    overviews = *report.jobs, *report.pools
    lines: list[str] = []
    for each in overviews:
        lines += [""] * bool(lines) + _Page(each).lines(width, height / len(overviews) - (len(overviews) > 1))
    return lines


def wrap(texts: Iterable[str], width: int, indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(width, indent, indent + "    ", break_on_hyphens=False)
    return [line for text in texts for line in wrapper.wrap(printable(text))]


def clock(moment: float) -> str:
    today = time.localtime(moment)[:3] == time.localtime()[:3]
    return time.strftime("%T" if today else "%F %T", time.localtime(moment))


class _Page:
    def __init__(self, overview: Overview) -> None:
        self._overview, self._members = overview, {member.id: member for member in overview.members}
        self._roles = collections.Counter(member.role for member in overview.members)

    def lines(self, width: int, height: float) -> list[str]:
        title = wrap([self._title()], width)
        findings = wrap([*self._problems(), *self._verdicts(), *self._waiting()], width, "  ")
        room = height - len(title) - len(findings) - 1 - min(len(self._members), _FEWEST_ROWS)
        changes = self._overview.changes[-int(min(max(room, 1), _MOST_LISTED)) :]
        findings += wrap(map(_describe_change, changes), width, "  ")
        rows = (f"  {row}" for row in self._table(width - 2, height - len(title) - len(findings) - 1))
        return [*title, *(row if len(row) <= width else row[: width - 3] + "..." for row in rows), *findings]

    def _title(self) -> str:
        each = self._overview
        title = f'weights "{each.weights}" of ' * bool(each.weights) + each.kind + f' "{each.name}"' * bool(each.name)
        figures = [_count(len(each.members), "rank" if each.kind == "job" else "member")]
        if each.step is not None:
            figures.append(f"step {each.step:,}")
        if rate := each.steps_per_second:
            figures.append(f"{_figure(1 / rate)} s a step" if rate < 1 else f"{_figure(rate)} steps/s")
        elif each.seconds_since_step is not None:
            figures.append(f"no step for {each.seconds_since_step:,.0f} s")
        if each.bytes_per_second is not None:
            figures.append(_bytes(each.bytes_per_second))
        if each.retries:
            figures.append(f"{_count(each.retries, 'step')} retried")
        return f"{title} at {each.store}: {', '.join(figures)}"

    def _table(self, width: int, height: float) -> Iterator[str]:
        rows = {id: self._rows(member) for id, member in self._members.items()}
        if sum(map(len, rows.values())) > (room := max(_FEWEST_ROWS, height)):
            chosen = set(sorted(rows, key=self._interest, reverse=True)[: int(room) - 1])
            rows = {id: each[:1] for id, each in rows.items() if id in chosen}
        if table := [row for each in rows.values() for row in each]:
            heads = [head for head in table[0] if head in _ALWAYS_SHOWN or any(row.get(head) for row in table)]
            cells = [
                {head: head for head in heads},
                *({head: printable(row.get(head, "")) for head in heads} for row in table),
            ]
            widths = {head: max(len(row[head]) for row in cells) for head in heads}
            for head in _FIRST_DROPPED:
                if sum(each + 2 for name, each in widths.items() if name != "CALL") + _ROOM_FOR_CALL > width:
                    widths.pop(head, None)
            yield from ("  ".join(row[head].ljust(each) for head, each in widths.items()).rstrip() for row in cells)
        if hidden := len(self._members) - len(rows):
            yield f"and {hidden} more"

    def _interest(self, id: int) -> tuple[bool, bool, float]:
        each, member = self._overview, self._members[id]
        return bool(member.problem), id in (*each.waiting_for, *each.slowest), -(member.waiting_share or 0)

    def _rows(self, member: MemberOverview) -> list[dict[str, str]]:
        place = "-" if member.rank is None else f"{member.rank}" + f" (member {member.id})" * (member.rank != member.id)
        is_job = self._overview.kind == "job"
        has_waited = member.waiting_share is not None and (is_job or member.stats.get("wait_seconds"))
        shown = min(sum(call.seconds >= LONG_WAIT for call in member.calls) + 1, _CALLS_SHOWN)
        calls = [
            {"WAITS FOR": self._name(call.waits_for), "CALL": f"{call.seconds:.1f} s in {_describe_call(call)}"}
            for call in member.calls[:shown]
        ]
        if member.keys_waiting > len(calls):
            calls.append({"CALL": f"{member.keys_waiting:,} keyed calls wait in all"})
        idle = {"WAITS FOR": "", "CALL": f"after {_describe_call(member.last_call)}" if member.last_call else "-"}
        first = {
            **({"RANK": place} if is_job else {"MEMBER": str(member.id)}),
            "ROLE": member.role or "",
            "HOST": member.host,
            "PID": str(member.pid),
            "SENDS": "" if member.bytes_per_second is None else _bytes(member.bytes_per_second),
            "WAITING": f"{member.waiting_share:.0%}" if has_waited else "",
        }
        return [first | (calls[0] if calls else idle), *calls[1:]]

    def _name(self, ids: Sequence[int]) -> str:
        members = [self._members.get(id) for id in ids]
        ranks = [member.rank for member in members if member and member.rank is not None]
        if ranks and len(ranks) == len(ids):
            return name_ranks(ranks)
        names = [self._label(member) if member else f"member {id}" for id, member in zip(ids, members, strict=True)]
        return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)

    def _label(self, member: MemberOverview) -> str:
        """Name a pool's member, whose id is too long for a table."""
        role = member.role or "member"
        return role if self._roles[member.role] == 1 else f"{role} (pid {member.pid})"

    def _identify(self, ids: Sequence[int]) -> str:
        member = self._members.get(ids[0]) if len(ids) == 1 else None
        if member is None:
            return self._name(ids)
        name = member.role or "member" if member.rank is None else f"rank {member.rank}"
        return f"{name} (host {member.host}, pid {member.pid})"

    def _problems(self) -> Iterator[str]:
        troubled = [member for member in self._overview.members if member.problem]
        for member in troubled[:_MOST_LISTED]:
            yield f"{(name := self._identify([member.id]))[0].upper()}{name[1:]}: {member.problem}."
        if rest := troubled[_MOST_LISTED:]:
            yield f"No answer either from {self._name([member.id for member in rest])}."

    def _verdicts(self) -> Iterator[str]:
        each = self._overview
        for group in each.broken[:_MOST_LISTED]:
            yield f'Group "{group.group}" is broken: {group.error}'
        if each.waiting_for:
            yield f"Waiting for {self._identify(each.waiting_for)}."
        if each.deadlocked:
            yield f"Waiting for each other: {self._name(each.deadlocked)}."
        if each.slowest and each.slowest != each.waiting_for:
            shares = [member.waiting_share or 0 for member in each.members]
            yield f"Slowest: {self._identify(each.slowest)}. Others wait up to {max(shares):.0%} of the time."

    def _waiting(self) -> Iterator[str]:
        each = self._overview
        state = "to be admitted" if each.members else "for the job to form"
        for one in each.applicants[:_MOST_LISTED]:
            yield f"The process on host {one.host} with pid {one.pid} waits {state}."
        if each.applicants[_MOST_LISTED:]:
            yield f"So do {len(each.applicants) - _MOST_LISTED} more."
        if each.idle_launchers:
            yield f"On {_count(each.idle_launchers, 'machine')}, aiocoll run waits to start its ranks."


def _describe_call(call: Call) -> str:
    return call.call + f' of "{call.group}"' * bool(call.group) + f" at {call.site}" * bool(call.site)


def _describe_change(change: Change) -> str:
    step = "" if change.step is None else f", step {change.step:,}"
    who = f"{change.role or 'member'} {change.id} (host {change.host}, pid {change.pid})"
    return f"{clock(change.time)}{step}: {who} {_EVENTS[change.event]}" + f": {change.reason}" * bool(change.reason)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _bytes(rate: float) -> str:
    power = min(4, int(math.log(max(rate, 1), 1000)))
    return f"{_figure(rate / 1000**power) if power else round(rate)} {('', 'k', 'M', 'G', 'T')[power]}B/s"
