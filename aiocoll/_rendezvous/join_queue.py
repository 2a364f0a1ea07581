"""The newcomers that wait at the store to be admitted."""

import asyncio
import contextlib

from .._base import log
from .._base.values import printable
from .._net.addresses import is_loopback, show
from .._store.registrations import in_whole_replicas
from ..errors import StoreError
from .job_store import ANSWER_TIMEOUT, JobStore
from .peer import Peer, read_peers

RETRY_AFTER = 10.0  # so that whatever does not answer cannot slow every admit()


class JoinQueue:
    def __init__(self, job_store: JobStore) -> None:
        self._job_store = job_store
        self._postponed: set[str] = set()
        self._has_warned = self._is_urgent = False

    def hurry(self) -> None:
        """Take newcomers as `ready` though they are still catching up, since this rank is about to leave."""
        self._is_urgent = True

    def ready(self, waiting: list[Peer]) -> list[Peer]:
        """Return those that can be admitted without holding the job up."""
        ready = [peer for peer in waiting if self._is_urgent or not peer.is_catching_up]
        return in_whole_replicas(ready, lambda peer: peer.place)

    async def waiting(self, own_address: str) -> list[Peer]:
        """Return the newcomers that wait with their whole replicas, or none if the store does not answer."""
        job_store = self._job_store
        is_worth_asking = job_store.in_touch or not job_store.keeps_address
        job_store.keep_address()
        if is_worth_asking:
            with contextlib.suppress(StoreError, TimeoutError):
                async with asyncio.timeout(ANSWER_TIMEOUT):
                    peers = read_peers(await job_store.client.queue())
                self._has_warned = False
                # A newcomer on the store's machine does not know by which address the others reach that.
                there = job_store.client.connection.remote_host
                there = (job_store.client.connection.hello.reached_at or own_address) if is_loopback(there) else there
                peers = [peer.replace(address=peer.address or there) for peer in peers]
                peers = [peer for peer in peers if peer.local_name not in self._postponed]
                return in_whole_replicas(peers, lambda peer: peer.place)
        if not self._has_warned and job_store.has_been_away:
            self._has_warned = True
            log.warning("no newcomer can be admitted until the store at %s answers again", show(*job_store.address))
        return []

    def postpone(self, local_name: str, problem: str) -> None:
        log.warning("%s; trying again in %g s", printable(problem), RETRY_AFTER)
        self._postponed.add(local_name)
        asyncio.get_running_loop().call_later(RETRY_AFTER, self._postponed.discard, local_name)
