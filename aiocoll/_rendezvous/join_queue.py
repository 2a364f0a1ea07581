"""The newcomers that wait, in the store's roster, to be admitted."""

import asyncio
import contextlib

from .._base import log
from .._base.values import printable
from .._net.addresses import show
from ..errors import StoreError
from .job_store import ANSWER_PATIENCE, JobStore
from .peer import Peer, read_roster

RETRY_AFTER = 10.0  # so that whatever does not answer cannot slow every admit()
_STORE = "store"


class JoinQueue:
    def __init__(self, job_store: JobStore) -> None:
        self._job_store = job_store
        self._postponed: set[str] = set()

    async def waiting(self) -> list[Peer]:
        """None of them if the store does not answer."""
        if _STORE in self._postponed:
            return []
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(ANSWER_PATIENCE):
                await self._job_store.reconnect()
                peers = await read_roster(self._job_store.client, waiting_only=True)
            return [peer for peer in peers if peer.local_name not in self._postponed]
        where = show(*self._job_store.address)
        self.postpone(_STORE, f"no newcomer can be admitted while the store at {where} does not answer")
        return []

    def postpone(self, local_name: str, problem: str) -> None:
        log.warning("%s; trying again in %g s", printable(problem), RETRY_AFTER)
        self._postponed.add(local_name)
        asyncio.get_running_loop().call_later(RETRY_AFTER, self._postponed.discard, local_name)
