"""Keeps the messages whose sends have succeeded, when ranks come or leave and a sound group is replaced."""

import asyncio
import time
from collections.abc import Sequence

from .._api.internal import InternalGroup
from .._base import log
from .._base.values import name_ranks

_POLL_INTERVAL = 0.001
_RECEIVE_TIMEOUT = 1.0  # for the next of a leaver's messages to be received


async def collect_mail(group: InternalGroup, leavers: Sequence[int] = ()) -> None:
    """Stop sends, and read all that has been sent to this rank, for the next group to keep. Every rank calls it.

    The leavers have no rank there, so the program's tasks get a moment to receive their messages here.
    """
    counts = await group.all_gather_object(group.local.seal(True))
    expected = {rank: sent[group.rank] for rank, sent in enumerate(counts) if group.rank in sent}
    while not group.local.core.drain(expected):
        await asyncio.sleep(_POLL_INTERVAL)
    if group.rank not in leavers:
        await _await_receives(group, leavers)
    await group.barrier()


async def _await_receives(group: InternalGroup, leavers: Sequence[int]) -> None:
    fewest, deadline = None, 0.0
    while waiting := sum(group.local.core.unreceived(rank) for rank in leavers):
        if waiting != fewest:
            fewest, deadline = waiting, time.monotonic() + _RECEIVE_TIMEOUT
        elif time.monotonic() > deadline:
            return log.warning("%d messages are lost: %s left before they were received", waiting, name_ranks(leavers))
        await asyncio.sleep(_POLL_INTERVAL)
