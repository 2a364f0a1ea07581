"""Makes the earlier of two publishers of one name stop.

Their ids do not show which that is, since one that was frozen comes back with a new id. So they swap their epochs.
"""

import asyncio
import contextlib

from .._base.values import printable
from .._model.member import Member
from . import chain
from .concurrency import Signal, tasks
from .links import LINK_ERRORS, RETRY_AFTER
from .topic import Pool

_TAG = "rival"


async def hold_name(pool: Pool, name: str, epoch: int, signal: Signal) -> None:
    """Run on a publisher's rank 0, and raise `RuntimeError` once there is a later one."""

    known: set[Member] = set()

    async def tell(rival: Member) -> None:
        while rival in pool.members():
            with contextlib.suppress(*LINK_ERRORS):
                return await pool.send(epoch, rival, _TAG, timeout=None)
            await asyncio.sleep(RETRY_AFTER)

    def greet_newcomers() -> None:
        nonlocal known
        rivals = {each for each in chain.leaders(pool.members()) if each.role != pool.me.role}
        for rival in rivals - known:
            scope.start(tell(rival))
        known = rivals

    async with tasks() as scope:
        scope.start(signal.repeat(greet_newcomers))
        while True:
            rival, its_epoch = await pool.recv(None, _TAG, timeout=None)
            if its_epoch > epoch:
                raise RuntimeError(
                    printable(f"a later publisher of {name!r}, pid {rival.pid} on {rival.host}, has taken over. ")
                    + "If several ranks hold the state, publish from one of them, or pass their group=."
                )
