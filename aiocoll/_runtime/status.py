"""Answers `aiocoll status`."""

import asyncio
import os
import socket
import time
from collections.abc import Collection

from .._diagnostics.answers import Answer, GroupAnswer, Wait
from .._net.messages import recv_message, send_message
from .endpoint import MAX_MESSAGE
from .ledger import Ledger
from .local_group import PAIR, LocalGroup
from .tracing import recent_calls

SERVICE = "status"
_INQUIRY_TIMEOUT = 30.0  # for an inquirer that stops half way
_KEYS_SHOWN = 3  # of each rank


async def answer(groups: Collection[LocalGroup], ledger: Ledger, sock: socket.socket) -> None:
    """Describe this process in each of its groups, and its peers too in the groups that the inquirer lists."""
    async with asyncio.timeout(_INQUIRY_TIMEOUT):
        surveyed = await recv_message(sock, MAX_MESSAGE, set[str])
        shown = [each for each in groups if not (each.control.closed or each.successor or each.view.name == PAIR)]
        described = [_describe(each, each.view.id in surveyed) for each in shown]
        figures = ledger.stats(), ledger.rates(), ledger.turnover()
        await send_message(sock, Answer(described, *figures, ledger.waits(), ledger.last_message()))


def _describe(group: LocalGroup, peers_too: bool) -> GroupAnswer:
    view, now = group.view, time.monotonic()
    statuses = group.faults.statuses(range(group.size) if peers_too else [group.rank])
    rows = [(group.members[each.rank], view.peers[each.rank].local_name, each) for each in statuses]
    fault = str(group.faults.error(at_fault=True)) if group.membership.broken else None
    waits = [Wait(call, None, now - since, None) for call, since in group.waits[:1]]
    unmet = [call for call in recent_calls(group, ended_too=False) if call.late and call.waited is None]
    waits += [
        Wait(call.text, os.path.basename(call.site), now - call.started, list(call.late))
        for call in unmet[:_KEYS_SHOWN]
    ]
    facts = view.id, group.core.id, view.name, group.is_world, group.size, group.rank, group.heartbeat
    return GroupAnswer(*facts, fault, rows, waits, len(unmet))
