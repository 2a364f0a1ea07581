"""Groups for a framework that has a store of its own and no event loop, as torch.distributed does."""

import contextlib
from datetime import timedelta

from .._base.threads import ControlThread, LoopStoppedError
from .._net.addresses import LOOPBACK, clean_host
from .._net.credentials import find_credentials
from .._rendezvous.foreign_store import ForeignStore, Notices
from .._runtime.local_group import CLOSE_PATIENCE, LocalGroup
from .._runtime.new_groups import assemble, form_world
from .._runtime.options import read_options
from .._runtime.runtime import Runtime
from .._store.client import connect_client
from .dispatcher import Dispatcher
from .handles import HandleCalls

PEER_TIMEOUT = 30.0


class EmbeddedGroup(HandleCalls):
    """Its own methods block."""

    def __init__(self, runtime: Runtime, local: LocalGroup, orders_streams: bool) -> None:
        super().__init__(Dispatcher(runtime, local), orders_streams=orders_streams)
        self._runtime, self._local = runtime, local

    def new_group(self, ranks: list[int], orders_streams: bool) -> "EmbeddedGroup":
        """It shares this group's threads and store."""
        local = self._runtime.thread.block_on(assemble(self._runtime, self._local, ranks))
        return EmbeddedGroup(self._runtime, local, orders_streams)

    def abort(self, reason: str) -> None:
        self._local.faults.abort(reason)

    def close(self) -> None:
        self._runtime.close_blocking(self._local, CLOSE_PATIENCE)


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
            notices.post()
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
    return EmbeddedGroup(runtime, local, orders_streams)


def broadcast_port(store_port: int, rank: int, size: int, port: int | None, timeout: timedelta) -> int:
    """Rank 0's `port`, through the store that `aiocoll run` hosts."""

    async def swap() -> int:
        with contextlib.closing((client := await connect_client(LOOPBACK, store_port, find_credentials())).connection):
            return int((await client.gather("aiocoll/torch", rank, size, port, timeout))[0])

    thread = ControlThread()
    try:
        return thread.block_on(swap())
    finally:
        thread.stop()
        thread.join()
