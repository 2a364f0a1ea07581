"""Groups for a framework that has a store of its own and no event loop, as torch.distributed does."""

import asyncio
import contextlib
import os
from datetime import timedelta
from typing import IO

from .._base import log
from .._base.threads import ControlThread, LoopStoppedError, unless
from .._net.addresses import LOOPBACK, clean_host, show
from .._net.credentials import find_credentials
from .._rendezvous.foreign_store import ForeignStore, Notices
from .._rendezvous.job_store import ANSWER_PATIENCE
from .._runtime.local_group import CLOSE_PATIENCE, LocalGroup
from .._runtime.new_groups import assemble, form_world
from .._runtime.options import read_options
from .._runtime.runtime import Runtime
from .._store.client import connect_client
from .._store.protocol import FINISHED, SIGNPOST
from .._store.store import Store
from ..errors import Error, PeerLostError
from .dispatcher import Dispatcher
from .handles import HandleCalls

PEER_TIMEOUT = 30.0


class EmbeddedGroup(HandleCalls):
    """Its own methods block."""

    def __init__(self, runtime: Runtime, local: LocalGroup, orders_streams: bool) -> None:
        super().__init__(Dispatcher(runtime, local), orders_streams=orders_streams)
        self._runtime, self._local = runtime, local
        self._token_file: IO[bytes] | None = None

    def new_group(self, ranks: list[int], timeout: float, orders_streams: bool) -> "EmbeddedGroup":
        """It shares this group's threads and store."""
        local = self._runtime.thread.block_on(assemble(self._runtime, self._local, ranks, timeout))
        return EmbeddedGroup(self._runtime, local, orders_streams)

    def tell_how_to_ask(self) -> None:
        """As a warning, which shows without any setup: once a job hangs, nothing else gives its port and its token."""
        address = self._runtime.job_store.address
        with contextlib.suppress(OSError, Error):  # the job needs neither
            variables, self._token_file = self._runtime.credentials.share_with_user()
            host = self._local.members[self.rank].host
            log.warning(
                "to see what this job waits for, run on %s: %s aiocoll status %s", host, variables, show(*address)
            )
            if port := launchers_port():
                self._runtime.thread.block_on(_put_up_signpost(port, address))

    def stats(self) -> dict[str, float]:
        return self._core.counters()

    def abort(self, reason: str) -> None:
        self._local.faults.abort(reason)

    def close(self) -> None:
        self._runtime.close_blocking(self._local, CLOSE_PATIENCE)
        if self._token_file is not None:
            self._token_file.close()


def launchers_port() -> int:
    """That of the store of `aiocoll run`, or 0 under any other launcher."""
    return int(os.environ.get("AIOCOLL_RUN_PORT") or 0)


async def _put_up_signpost(port: int, address: tuple[str, int]) -> None:
    client = await connect_client(LOOPBACK, port, find_credentials(), ANSWER_PATIENCE)
    with contextlib.closing(client.connection):
        await Store(client).set(SIGNPOST, address, timeout=ANSWER_PATIENCE)


def enter(
    store: ForeignStore, store_host: str | None, rank: int, size: int, timeout: float, orders_streams: bool
) -> EmbeddedGroup:
    """That store outlives groups and restarts, so rank 0 removes our keys from it before any rank returns."""
    options = read_options(timeout, timeout, PEER_TIMEOUT, "auto", None, None, True)
    notices = Notices(store, store_host and clean_host(store_host), rank, size, timeout)
    runtime, server = Runtime(options, notices.job.credentials), None
    try:
        if rank == 0:
            server = notices.host_store(runtime.thread)
            notices.post(server)
        local = runtime.thread.block_on(form_world(runtime, notices.job))
        if server is not None:
            runtime.job_store.take_over(server)
            server = None
            notices.remove()
        runtime.thread.block_on(local.control.exchange("notices removed", None, None))
    except BaseException:
        if server is not None:
            with contextlib.suppress(LoopStoppedError):
                runtime.thread.block_on(server.close())
        runtime.begin_close()
        raise
    group = EmbeddedGroup(runtime, local, orders_streams)
    if rank == 0 and size > 1:
        group.tell_how_to_ask()
    return group


def broadcast_port(store_port: int, rank: int, size: int, port: int | None, timeout: timedelta) -> int:
    """Rank 0's `port`, through the store that `aiocoll run` hosts."""

    async def swap() -> int:
        with contextlib.closing((client := await connect_client(LOOPBACK, store_port, find_credentials())).connection):
            finished = asyncio.create_task(finished_rank(Store(client)))
            try:
                ports = await unless(
                    client.gather("aiocoll/torch", rank, size, port, timeout), finished, finished.result
                )
            finally:
                finished.cancel()
            return int(ports[0])

    async def finished_rank(store: Store) -> Exception:
        """As when a rank dies after the job's last call, and its replacement comes alone."""
        if (other := await store.get(FINISHED, timeout=None)) >= size:
            await asyncio.Future()
        return PeerLostError(f"rank {rank}: no process group can form, since rank {other} has finished", [other])

    thread = ControlThread()
    try:
        return thread.block_on(swap())
    finally:
        thread.stop()
        thread.join()
