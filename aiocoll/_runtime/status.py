"""Both ends of `aiocoll status`: what a rank says of its groups, and putting the answers together."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import time
from collections.abc import Awaitable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._diagnostics.diagnosis import Status
from .._model.member import Member
from .._net.addresses import show
from .._net.credentials import Credentials
from .._net.messages import recv_message, send_message, typed
from .._rendezvous.peer import Peer, read_numbered_peers, read_peers
from .._store.client import Connection
from ..errors import AuthError, StoreError
from .endpoint import MAX_MESSAGE, request
from .local_group import PAIR, LocalGroup
from .tracing import recent_calls

_INQUIRY_TIMEOUT = 30.0  # for an inquirer that stops half way
_KEYS_SHOWN = 3  # of each rank
_AT_ONCE = 256  # connections, well within the usual limit on descriptors


class Wait(NamedTuple):
    """A rank's wait in `recover` or `agree`, of which the engine of a broken group knows nothing."""

    call: str
    age: float


class KeyWait(NamedTuple):
    """A keyed call that waits for other ranks to make theirs."""

    call: str
    site: str
    age: float
    missing: list[int]


class _Answer(NamedTuple):
    """What one rank says of one group."""

    id: str
    name: str
    size: int
    rank: int
    heartbeat: float
    fault: str | None
    wait: Wait | None
    rows: list[tuple[Member, str, Status]]  # each with its peer's local name
    key_waits: list[KeyWait]  # the oldest
    keys_waiting: int


async def answer(groups: Collection[LocalGroup], sock: socket.socket) -> None:
    """Describe this rank in each of its groups, and its peers too in the groups that the inquirer lists."""
    async with asyncio.timeout(_INQUIRY_TIMEOUT):
        surveyed = await recv_message(sock, MAX_MESSAGE, set[str])
        shown = [each for each in groups if not each.control.closed and each.view.name != PAIR]
        await send_message(sock, [_describe(each, each.view.id in surveyed) for each in shown])


def _describe(group: LocalGroup, peers_too: bool) -> _Answer:
    statuses = group.faults.statuses(range(group.size) if peers_too else [group.rank])
    rows = [(group.members[each.rank], group.view.peers[each.rank].local_name, each) for each in statuses]
    fault = str(group.faults.error(at_fault=True)) if group.membership.broken else None
    wait = next((Wait(call, time.monotonic() - since) for call, since in group.waits), None)
    unmet = [call for call in recent_calls(group) if call.late and call.waited is None and call.ended is None]
    oldest = [
        KeyWait(call.text, os.path.basename(call.site), time.monotonic() - call.started, list(call.late))
        for call in unmet[:_KEYS_SHOWN]
    ]
    facts = group.view.id, group.view.name, group.size, group.rank, group.heartbeat
    return _Answer(*facts, fault, wait, rows, oldest, len(unmet))


@dataclass
class GroupReport:
    """One group, as its ranks describe it.

    `answered` are the ranks that spoke for themselves. Other rows are from their last heartbeat to `witness`.
    """

    name: str
    size: int
    heartbeat: float
    witness: int  # an index into the peers
    fault: str | None = None
    rows: dict[int, tuple[Member, Status]] = field(default_factory=dict)
    waits: dict[int, Wait] = field(default_factory=dict)
    key_waits: dict[int, tuple[list[KeyWait], int]] = field(default_factory=dict)  # the oldest, and how many in all
    answered: set[int] = field(default_factory=set)


@dataclass
class JobReport:
    name: str
    groups: list[GroupReport]
    strays: list[Peer]  # members that are in no group, or did not answer
    waiting: list[Peer]  # to be admitted, or to found the job
    machines: int  # whose `aiocoll run` waits


@dataclass
class PoolReport:
    name: str
    groups: list[GroupReport]
    members: list[Peer]
    silent: list[Peer]


async def inquire(host: str, port: int, credentials: Credentials, timeout: float) -> list[JobReport | PoolReport]:
    """Ask the members of each job and each pool at this store how they fare."""
    try:
        async with asyncio.timeout(timeout):
            with contextlib.closing(connection := await Connection.open(host, port, credentials)):
                jobs = typed(
                    await connection.request(["jobs"], b"", math.inf), list[tuple[str, list[Any], list[Any], int]]
                )
                pools = typed(await connection.request(["pools"], b"", math.inf), dict[str, dict[int, Any]])
    except OSError as error:
        why = str(error) or f"nothing came in {timeout:g} s; the process that hosts it may be frozen or hold the GIL"
        raise StoreError(f"no store answers at {show(host, port)}: {why}") from None

    async def report(name: str, members: list[Any], applicants: list[Any], machines: int) -> JobReport:
        peers = [peer.replace(address=connection.seen_from_here(peer.address)) for peer in read_peers(members)]
        groups, strays, _ = await _survey(peers, credentials, timeout, turns)
        return JobReport(name, groups, strays, read_peers(applicants), machines)

    async def report_pool(name: str, cards: dict[int, Any]) -> PoolReport:
        peers = read_numbered_peers(dict(sorted(cards.items())), connection.seen_from_here)
        groups, _, silent = await _survey(peers, credentials, timeout, turns)
        return PoolReport(name, groups, peers, silent)

    turns = asyncio.Semaphore(_AT_ONCE)
    reports: list[Awaitable[JobReport | PoolReport]] = [*itertools.starmap(report, jobs)]
    return await asyncio.gather(*reports, *itertools.starmap(report_pool, pools.items()))


async def _survey(
    peers: list[Peer], credentials: Credentials, timeout: float, turns: asyncio.Semaphore
) -> tuple[list[GroupReport], list[Peer], list[Peer]]:
    """Find the groups of one job's members, those that no group tells of, and those that did not answer."""
    reports: dict[str, GroupReport] = {}
    seen: set[str] = set()  # not by host and pid, which containers share
    silent = dict(enumerate(peers))

    async def ask(index: int, surveyed: list[str]) -> None:
        peer = peers[index]
        with contextlib.suppress(OSError, AuthError):
            async with turns, asyncio.timeout(timeout):
                with await request((peer.address, peer.port), credentials, "status") as sock:
                    await send_message(sock, surveyed)
                    groups: list[_Answer] = await recv_message(sock, MAX_MESSAGE, list[_Answer])
            silent.pop(index, None)
            for id, name, size, own, heartbeat, fault, wait, rows, key_waits, keys_waiting in groups:
                report = reports.setdefault(id, GroupReport(name, size, heartbeat, index))
                report.fault = report.fault or fault
                for member, local_name, status in rows:
                    seen.add(local_name)
                    if status.rank == own or status.rank not in report.answered:
                        report.rows[status.rank] = member, status
                if wait:
                    report.waits[own] = wait
                report.key_waits[own] = key_waits, keys_waiting
                report.answered.add(own)

    await asyncio.gather(*(ask(index, []) for index in range(len(peers))))
    # One witness for each group with gaps: if every rank described every other, the traffic would be quadratic.
    gaps: dict[int, list[str]] = {}
    for id, report in reports.items():
        if len(report.rows) < report.size:
            gaps.setdefault(report.witness, []).append(id)
    await asyncio.gather(*(ask(index, ids) for index, ids in gaps.items()))
    strays = [peer for peer in peers if peer.local_name not in seen]
    return sorted(reports.values(), key=lambda report: report.name), strays, list(silent.values())
