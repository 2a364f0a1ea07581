"""Puts what the engines found into words and exceptions. No I/O."""

import asyncio
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._base.values import name_ranks, printable
from .._engine import Cause, Presence
from .._model.member import Member
from .._model.spec import Summary
from ..errors import AbandonedError, AbortedError, GroupError, MismatchError, OpTimeoutError, PeerLostError

RAISED, MOVED = "it raised", "the job has moved to a new group"  # as reasons to break a group
_MOST_DESCRIBED = 8
_NOT_RECOVERING = "did not call recover() in time, or then held the GIL or was frozen"


def site_of(file: bytes, line: int) -> str:
    return f"{file.decode(errors='replace')}:{line}" if file else "an unknown place"


class CallInfo(NamedTuple):
    seq: int | None
    peer: int
    summary: Summary
    site: str
    age: float

    @classmethod
    def read(cls, raw: Sequence[Any]) -> "CallInfo | None":
        seq, peer, summary, file, line, age, key = raw
        if not summary:
            return None
        return cls(seq or None, peer, Summary.unpack(summary, key), os.path.basename(site_of(file, line)), age)

    @property
    def title(self) -> str:
        return f"{self.summary.name} seq={self.seq}" if self.seq else self.summary.text


class Status(NamedTuple):
    """What a rank last said of its calls.

    `called` and `finished` count collectives. `asked` is its side of the call under diagnosis.
    """

    rank: int
    presence: Presence
    silence: float
    called: int
    finished: int
    last: CallInfo | None
    current: CallInfo | None
    asked: CallInfo | None
    waits_for: list[int]
    other_end: int  # of the link for whose failure it was left out

    @classmethod
    def read(cls, raw: Sequence[Any]) -> "Status":
        rank, presence, silence, called, finished, last, current, asked, waits_for, other_end, _ = raw
        calls = CallInfo.read(last), CallInfo.read(current), CallInfo.read(asked)
        return cls(rank, presence, silence, called, finished, *calls, waits_for, other_end)

    @classmethod
    def read_all(cls, raws: Sequence[Sequence[Any]]) -> list["Status"]:
        """Expand a fault's statuses, in which one stands for the ranks that are like it. The first stays first."""
        statuses = []
        for raw in raws:
            statuses.append(status := cls.read(raw))
            for first, last in zip(raw[-1][::2], raw[-1][1::2], strict=False):
                statuses += (status._replace(rank=rank) for rank in range(first, last + 1))
        return statuses[:1] + sorted(statuses[1:], key=lambda status: status.rank)


class Fault(NamedTuple):
    cause: Cause
    origin: int
    seq: int | None
    call: CallInfo | None
    timeout: float
    reason: str
    statuses: list[Status]

    @classmethod
    def read(cls, raw: Sequence[Any]) -> "Fault":
        cause, origin, call, timeout, reason, statuses = raw
        text = reason.decode(errors="replace")
        return cls(cause, origin, call[0] or None, CallInfo.read(call), timeout, text, Status.read_all(statuses))

    @property
    def key(self) -> int | str | None:
        return self.call.summary.key if self.call else None


class Reporter(NamedTuple):
    """The rank that reports a fault, and the group that it is in."""

    rank: int
    group: str
    members: Sequence[Member]

    def error(self, fault: Fault, at_fault: bool) -> GroupError:
        """Make the exception for a fault.

        `at_fault` is for the very call that timed out; all others are told that its rank gave up.
        """
        text = self.explain(fault)
        if fault.cause in (Cause.LOST, Cause.LINK):
            return PeerLostError(text, blamed(fault))
        if fault.cause is Cause.MISMATCH:
            return MismatchError(text, seq=fault.seq, calls={rank: call.summary.text for rank, call in _calls(fault)})
        if fault.cause is Cause.TIMEOUT and fault.origin == self.rank and at_fault and fault.call:
            summary = fault.call.summary
            return OpTimeoutError(
                text,
                rank=self.rank,
                seq=fault.seq,
                op=summary.name,
                numel_in=summary.numel_in,
                numel_out=summary.numel_out,
                timeout=fault.timeout,
                elapsed=fault.call.age,
                missing=[status.rank for status in _missing(fault)],
            )
        return AbortedError(fault.origin, text)

    def explain(self, fault: Fault) -> str:
        if fault.cause is Cause.ABORT:
            return printable(fault.reason)
        if fault.cause is Cause.LOST:
            return printable(self.loss(fault.statuses[0]))
        if fault.cause is Cause.LINK:
            return printable(
                f'rank {self.rank}: in group "{self.group}", {self._link(fault.origin, fault.statuses[0].rank)} broke '
                f"({fault.reason}). Both ranks are alive, and recover() gives a group with both."
            )
        return printable(self._mismatch(fault) if fault.cause is Cause.MISMATCH else self._timeout_line(fault))

    def loss(self, status: Status) -> str:
        unlinked = status.presence is Presence.UNLINKED and f"{self._link(status.rank, status.other_end)} failed"
        if status.rank == self.rank:
            why = unlinked or {
                Presence.SILENT: "it was silent for longer than peer_timeout",
                Presence.EXCLUDED: f"it {_NOT_RECOVERING}",
            }.get(status.presence, "the others could not connect to it")
            return (
                f'rank {self.rank} was left out of group "{self.group}" because {why}. The others go on without it: '
                "close the group, and use aiocoll.join() to come back."
            )
        if unlinked:
            return f'rank {self.rank}: group "{self.group}" left out rank {status.rank} because {unlinked}.'
        who = self.name(status.rank)
        return f'rank {self.rank}: group "{self.group}" lost {who}, which {_fate(status)}{_last(status)}.'

    def abandoned(self, call: Summary, quitter: int, is_retired: bool) -> AbandonedError:
        assert call.key is not None
        why = "gave up its call with that key"
        if is_retired:
            why = (
                "gave up an earlier call with that key, which the others may have finished. To try again, use a new key"
            )
        text = f'rank {self.rank}: {call.text} is abandoned in group "{self.group}", since {self.name(quitter)} {why}.'
        return AbandonedError(printable(text), call.key, quitter)

    def withdrawn(self, event: str, missing: Sequence[Status]) -> str:
        """Describe a keyed call that this rank has given up."""
        why = self.absences(missing) or "Every rank had called it, so the others may still get their results."
        return printable(f'rank {self.rank}: {event} in group "{self.group}", which goes on. {why}')

    def _link(self, *ends: int) -> str:
        return f"the link between {' and '.join(map(self.name, sorted(ends)))}"

    def absences(self, statuses: Sequence[Status]) -> str:
        """Describe the ranks that have not called something, from their last heartbeats."""
        return printable(self._describe(statuses, lambda status: f"has not called it{_last(status, fresh=False)}"))

    def _describe(self, missing: Sequence[Status], state: Callable[[Status], str]) -> str:
        sentences = [f"R{self.name(status.rank)[1:]} {state(status)}." for status in missing[:_MOST_DESCRIBED]]
        if missing[_MOST_DESCRIBED:]:
            sentences.append(f"Also missing: {name_ranks(status.rank for status in missing[_MOST_DESCRIBED:])}.")
        return " ".join(sentences)

    def name(self, rank: int) -> str:
        id, host, pid, _ = self.members[rank]
        return f"rank {rank} ({f'member {id}, ' * (id != rank)}host {host}, pid {pid})"

    def _timeout_line(self, fault: Fault) -> str:
        call = fault.call
        assert call is not None
        summary = call.summary
        if fault.cause is Cause.TIMEOUT:
            what = f"timed out after {call.age * 1e3:.0f} ms (timeout {fault.timeout * 1e3:.0f} ms; "
        else:
            what = f"was cancelled after {call.age * 1e3:.0f} ms ("
        details = [
            f"numel_in={summary.numel_in}",
            f"numel_out={summary.numel_out}",
            summary.dtype,
            f'group "{self.group}"',
        ]
        return f"rank {fault.origin}: {call.title} {what}{', '.join(filter(None, details))}). {self._blame(fault)}"

    def _blame(self, fault: Fault) -> str:
        if missing := _missing(fault):
            return self._describe(missing, lambda status: _fate(status, fault.seq) + _last(status))
        if len({call.summary.name for _, call in _calls(fault)}) > 1:
            return self._mismatch(fault)
        behind = min(fault.statuses, key=lambda status: status.finished)
        if fault.seq and behind.current and behind.current.seq != fault.seq:
            return f"Every rank has called it, but {self.name(behind.rank)} is still in {behind.current.title}."
        return "Every rank has called it, and it was still running: it may need more time."

    def _mismatch(self, fault: Fault) -> str:
        sides: dict[tuple[str, str], list[int]] = {}
        for rank, call in _calls(fault):
            sides.setdefault((call.summary.text, call.site), []).append(rank)
        shown = sorted(sides.items(), key=lambda side: len(side[1]))[:_MOST_DESCRIBED]
        calls = "; ".join(f"{name_ranks(ranks)} called {text} at {site}" for (text, site), ranks in shown)
        which = f"calls differ at seq={fault.seq}" if fault.seq else "a send and its receive differ"
        which = which if fault.key is None else f"calls differ at key={fault.key!r}"
        hint = " Each rank's recv_counts[i] must be what rank i sends it." * ("recv_counts" in calls)
        return f'rank {self.rank}: {which} in group "{self.group}": {calls}.{hint}'


def raised(error: BaseException) -> str:
    """Why a rank that ends by `error` breaks its groups."""
    if isinstance(error, asyncio.CancelledError):
        return "its task was cancelled, as Ctrl-C does"
    return " ".join([RAISED, *map(str.strip, traceback.format_exception_only(error))])


def blamed(fault: Fault) -> list[int]:
    """The ranks that were lost, or that a call which gave up was waiting for."""
    if fault.cause is Cause.LOST:
        return [status.rank for status in fault.statuses]
    return [status.rank for status in _missing(fault)] if fault.cause in (Cause.TIMEOUT, Cause.CANCEL) else []


def _calls(fault: Fault) -> list[tuple[int, CallInfo]]:
    return sorted(
        (status.rank, status.asked) for status in fault.statuses if status.asked and status.asked.seq == fault.seq
    )


def _missing(fault: Fault) -> list[Status]:
    """The ranks that have not made the call, and those that stopped answering before they finished it."""

    def is_missing(status: Status) -> bool:
        if fault.seq is None:
            return fault.key is None or status.presence is not Presence.PRESENT
        return (status.called if status.presence is Presence.PRESENT else status.finished) < fault.seq

    return [status for status in fault.statuses if status.rank != fault.origin and is_missing(status)]


def _fate(status: Status, seq: int | None = None) -> str:
    return {
        Presence.PRESENT: "has not called it" if seq else "has not finished its side",
        Presence.UNANSWERED: f"does not answer, so it is frozen or cut off (last heard {status.silence:.1f} s ago)",
        Presence.LEFT: "closed the group while this call still needed it",
        Presence.SILENT: f"was silent for {status.silence:.1f} s, so it is frozen or cut off",
        Presence.REFUSED: "is dead, or behind a firewall that refuses connections",
        Presence.UNLINKED: f"was left out because its link to rank {status.other_end} failed",
        Presence.EXCLUDED: _NOT_RECOVERING,
    }.get(status.presence, "is dead: its connection ended without a goodbye")


def _last(status: Status, fresh: bool = True) -> str:
    sure = fresh and status.presence in (Presence.PRESENT, Presence.LEFT)
    if status.last is None:
        return ": it has made no call in this group" if sure else ""
    last = status.last
    which = f"seq={last.seq}" if last.seq else last.summary.text
    name = f" ({last.summary.name})" if last.seq else ""
    return f": its last {'' if sure else 'known '}call was {which} at {last.site}{name}"
