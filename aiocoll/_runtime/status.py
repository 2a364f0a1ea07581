"""Both ends of `aiocoll status`: what a rank says of its groups, and putting the answers together."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._diagnostics.diagnosis import Member, Status
from .._engine import HAS_TLS
from .._net.addresses import is_loopback, show
from .._net.credentials import Credentials
from .._net.messages import recv_message, send_message, typed
from .._rendezvous.peer import Peer, check_encryption, read_roster
from .._store.client import Connection, StoreClient
from .._store.protocol import SIGNPOST
from .._store.store import Store
from ..errors import AuthError, StoreError
from .endpoint import MAX_MESSAGE, request
from .local_group import LocalGroup

_PATIENCE = 30.0  # with an inquirer that stops half way
_AT_ONCE = 256  # connections, well within the usual limit on descriptors


class Vote(NamedTuple):
    """A rank's wait in `recover` or `agree`, of which the engine of a broken group knows nothing."""

    call: str
    age: float


class _Answer(NamedTuple):
    """What one rank says of one group."""

    id: str
    name: str
    size: int
    rank: int
    heartbeat: float
    fault: str | None
    vote: Vote | None
    rows: list[tuple[Member, str, Status]]  # each with its peer's local name


async def answer(groups: Collection[LocalGroup], sock: socket.socket) -> None:
    """Describe this rank in each of its groups, and its peers too in the groups that the inquirer lists."""
    async with asyncio.timeout(_PATIENCE):
        surveyed = await recv_message(sock, MAX_MESSAGE, set[str])
        await send_message(
            sock, [_describe(each, each.view.id in surveyed) for each in groups if not each.control.closed]
        )


def _describe(group: LocalGroup, peers_too: bool) -> _Answer:
    statuses = group.faults.statuses(range(group.size) if peers_too else [group.rank])
    rows = [(group.members[each.rank], group.view.peers[each.rank].local_name, each) for each in statuses]
    fault = str(group.faults.error(at_fault=True)) if group.control.broken else None
    vote = next((Vote(call, time.monotonic() - since) for call, since in group.waits), None)
    return _Answer(group.view.id, group.view.name, group.size, group.rank, group.heartbeat, fault, vote, rows)


@dataclass
class GroupReport:
    """`answered` are the ranks that spoke for themselves. Other rows are from their last heartbeat to `witness`."""

    name: str
    size: int
    heartbeat: float
    witness: int  # an index into the peers
    fault: str | None = None
    rows: dict[int, tuple[Member, Status]] = field(default_factory=dict)
    votes: dict[int, Vote] = field(default_factory=dict)
    answered: set[int] = field(default_factory=set)


async def _read_store(host: str, port: int, credentials: Credentials) -> tuple[list[Peer], Any]:
    """Its roster, and its signpost if it has one."""
    with contextlib.closing(connection := await Connection.open(host, port, credentials)):
        peers, signpost = await read_roster(client := StoreClient(connection)), None
        with contextlib.suppress(TimeoutError):
            signpost = await Store(client).get(SIGNPOST, timeout=0)
    if not is_loopback(there := connection.remote_host):  # so their loopback is not ours
        peers = [peer.replace(address=there) if is_loopback(peer.address) else peer for peer in peers]
    return peers, signpost


async def _peers_at(host: str, port: int, credentials: Credentials, timeout: float) -> list[Peer]:
    try:
        async with asyncio.timeout(timeout):
            peers, signpost = await _read_store(host, port, credentials)
            if signpost:
                host, port = typed(signpost, tuple[str, int])
                with contextlib.suppress(ConnectionError):  # that job has ended
                    peers += (await _read_store(host, port, credentials))[0]
    except OSError as error:
        why = str(error) or f"nothing came in {timeout:g} s; the process that hosts it may be frozen or hold the GIL"
        raise StoreError(f"no store answers at {show(host, port)}: {why}") from None
    return peers


async def inquire(
    host: str, port: int, credentials: Credentials, timeout: float
) -> tuple[list[GroupReport], list[Peer]]:
    """The groups of the job at this store, and the peers that are in none or did not answer."""
    peers = await _peers_at(host, port, credentials, timeout)
    if credentials.encrypt:
        check_encryption(peers, True)
    reports: dict[str, GroupReport] = {}
    seen: set[str] = set()  # not by host and pid, which containers share
    encrypting = replace(credentials, encrypt=HAS_TLS)  # a launcher's store need not be
    turns = asyncio.Semaphore(_AT_ONCE)

    async def ask(index: int, surveyed: list[str]) -> None:
        peer = peers[index]
        with contextlib.suppress(OSError, AuthError):
            async with turns, asyncio.timeout(timeout):
                with await request(
                    (peer.address, peer.port), encrypting if peer.encrypts else credentials, "status"
                ) as sock:
                    await send_message(sock, surveyed)
                    groups: list[_Answer] = await recv_message(sock, MAX_MESSAGE, list[_Answer])
            for id, name, size, own, heartbeat, fault, vote, rows in groups:
                report = reports.setdefault(id, GroupReport(name, size, heartbeat, index))
                report.fault = report.fault or fault
                for member, local_name, status in rows:
                    seen.add(local_name)
                    if status.rank == own or status.rank not in report.answered:
                        report.rows[status.rank] = member, status
                if vote:
                    report.votes[own] = vote
                report.answered.add(own)

    await asyncio.gather(*(ask(index, []) for index in range(len(peers))))
    # One witness for each group with gaps: if every rank described every other, the traffic would be quadratic.
    gaps: dict[int, list[str]] = {}
    for id, report in reports.items():
        if len(report.rows) < report.size:
            gaps.setdefault(report.witness, []).append(id)
    await asyncio.gather(*(ask(index, ids) for index, ids in gaps.items()))
    strays = [peer for peer in peers if peer.local_name not in seen]
    return sorted(reports.values(), key=lambda report: report.name), strays
