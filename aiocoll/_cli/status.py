"""`aiocoll status`: shows what each rank of a live job is doing."""

import argparse
import asyncio
import math
from collections.abc import Iterator
from typing import Any

from .._base.values import job_name, name_ranks, printable
from .._diagnostics.diagnosis import Status
from .._engine import Presence
from .._net.addresses import show
from .._net.credentials import find_credentials
from .._runtime.status import GroupReport, JobReport, PoolReport, inquire
from .._store.registrations import TOPIC_MARK
from .arguments import address

_QUIET = 2.5  # heartbeats missed, or seconds if that is longer
_GONE = {
    Presence.LEFT: "closed the group",
    Presence.DEAD: "dead",
    Presence.SILENT: "lost: silent for too long",
    Presence.REFUSED: "lost: refuses connections",
    Presence.UNLINKED: "left out: a link failed",
    Presence.EXCLUDED: "left out",
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show what a live job's ranks are doing",
        description="Show the call that each rank of each job is in, and who is waited for, and each pool's "
        "members. It needs the job's token. "
        "The exit status is 1 if the store could not be asked, and otherwise 0.",
    )
    parser.add_argument("address", type=address, metavar="HOST:PORT", help="the job's store")
    parser.add_argument("--timeout", type=seconds, default=2.0, help="wait for each answer (default: %(default)s s)")
    parser.add_argument("--job", metavar="NAME", help="show only this job, of those that share the store")
    parser.set_defaults(handler=_run)


def _run(args: argparse.Namespace) -> int:
    host, port = args.address
    return asyncio.run(_status(host, port, job_name(args.job, "--job"), args.timeout))


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text}")
    return float(text)


async def _status(host: str, port: int, name: str | None, timeout: float) -> int:
    jobs = await inquire(host, port, find_credentials(), timeout)
    jobs = [job for job in jobs if name is None or f"{job.name.partition(TOPIC_MARK)[0]}/".startswith(f"{name}/")]
    lines = [line for job in jobs for line in _describe_job(job, len(jobs))]
    job = "job" if name is None else f"job named {name!r}"
    for line in lines or [f"No {job} has formed at {show(host, port)}: its ranks have not called init, or have left."]:
        print(printable(line))
    return 0


def _describe_pool(pool: PoolReport) -> Iterator[str]:
    name, _, weights = pool.name.partition(TOPIC_MARK)
    title = f'weights "{weights}" of ' * bool(weights) + "pool" + f' "{name}"' * bool(name)
    yield f"{title}: {len(pool.members)} member{'s' * (len(pool.members) != 1)}"
    rows = [
        [each.id, each.role or "-", each.host, each.pid, "no answer" * (each in pool.silent)] for each in pool.members
    ]
    yield from _table(["MEMBER", "ROLE", "HOST", "PID", "NOTE"], rows)
    for report in pool.groups:
        yield from describe(report)


def _table(head: list[str], rows: list[list[Any]]) -> Iterator[str]:
    table = [head, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  " + "  ".join(map(str.ljust, cells, widths)).rstrip()


def _describe_job(job: JobReport | PoolReport, jobs: int) -> Iterator[str]:
    if isinstance(job, PoolReport):
        return (yield from _describe_pool(job))
    if job.name or jobs > 1:
        yield f'job "{job.name}"' if job.name else "the job with no name"
    for report in job.groups:
        yield from describe(report)
    for peer in job.strays:
        yield f"The process on host {peer.host} with pid {peer.pid} does not answer, or has no group yet."
    for peer in job.waiting:
        state = "to be admitted" if job.groups or job.strays else "for the job to form"
        yield f"The process on host {peer.host} with pid {peer.pid} waits {state}."
    if job.machines:
        yield f"On {job.machines} machine{'s' * (job.machines != 1)}, aiocoll run waits to start its ranks."


def describe(report: GroupReport) -> Iterator[str]:
    yield f'group "{report.name}": {report.size} rank{"s" * (report.size != 1)}'
    rows = []
    waits = {rank: _waits_for(report, status) for rank, (_, status) in report.rows.items()}
    for rank, (member, status) in sorted(report.rows.items()):
        doing = ["none yet", "-", "-"]
        if not status.current and (wait := report.waits.get(rank)):
            doing = [wait.call, "-", f"{wait.age:.1f} s"]
        elif call := status.current or status.last:
            age = f"{call.age:.1f} s" if status.current else "-"
            doing = [call.title if status.current else f"none; last was {call.title}", call.site, age]
        waited = name_ranks(waits[rank]) if waits[rank] else "-"
        place = rank if member.id == rank else f"{rank} (member {member.id})"
        rows.append([place, member.host, member.pid, *doing, waited, _note(report, status)])
    yield from _table(["RANK", "HOST", "PID", "CALL", "AT", "FOR", "WAITS FOR", "NOTE"], rows)
    awaited = set().union(*waits.values())
    for rank, (oldest, count) in sorted(report.key_waits.items()):
        for each in oldest:
            where = f"{each.call} at {each.site}"
            yield f"  Rank {rank} has waited {each.age:.1f} s for {name_ranks(each.missing)} in {where}."
        if count > len(oldest):
            yield f"  Rank {rank} waits in {count} keyed calls in all."
    if report.fault:
        yield f"  Broken: {report.fault}"
    if awaited:  # those at the end of a chain of waits, unless it is a circle
        ends = {rank for rank in awaited if not waits.get(rank)}
        yield f"  Waiting for {name_ranks(ends)}." if ends else f"  Waiting for each other: {name_ranks(awaited)}."


def _waits_for(report: GroupReport, status: Status) -> list[int]:
    """Return whom a rank waits for: those that have not made the call, or else the peer whose bytes are due."""
    if status.current is None:
        absent = [
            rank for rank, (_, peer) in report.rows.items() if rank not in report.waits and peer.presence not in _GONE
        ]
        return absent if status.rank in report.waits else []
    seq = status.current.seq or 0
    peers = [peer for _, peer in report.rows.values() if peer.rank != status.rank]
    late = [peer.rank for peer in peers if (peer.finished if _is_quiet(report, peer) else peer.called) < seq]
    return late or status.waits_for


def _is_quiet(report: GroupReport, status: Status) -> bool:
    return status.silence > _QUIET * max(1.0, report.heartbeat)


def _note(report: GroupReport, status: Status) -> str:
    if status.presence in _GONE:
        return _GONE[status.presence]
    if status.rank in report.answered:
        return ""
    if _is_quiet(report, status):
        return f"no answer, and no heartbeat for {status.silence:.1f} s: frozen or cut off"
    return f"no answer; as of its heartbeat {status.silence:.1f} s ago"
