"""Groups for a framework that has a store of its own and no event loop, as torch.distributed does."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from .._base.launch import Launch, launch_at
from .._base.threads import ControlThread, unless
from .._model.spec import digest
from .._net.addresses import clean_host
from .._net.credentials import find_credentials
from .._net.reach import find_reach
from .._rendezvous.foreign_store import ForeignRendezvous, ForeignStore
from .._rendezvous.launchers import JobAddress
from .._runtime import entering
from .._runtime.local_group import CLOSE_TIMEOUT
from .._runtime.new_groups import assemble
from .._runtime.options import read_options
from .._runtime.runtime import Runtime
from .._runtime.shrinking import shrink
from .._store.client import connect_client
from .._store.store import Store
from ..errors import PeerLostError
from .backends import DEFAULT_BACKEND
from .detached import DetachedCalls
from .dispatcher import Dispatcher

PEER_TIMEOUT = 30.0


class EmbeddedGroup(DetachedCalls):
    """A group for a thread with no loop. Making one and closing one block."""

    def __init__(self, dispatcher: Dispatcher, orders_streams: bool) -> None:
        super().__init__(dispatcher, orders_streams=orders_streams)
        self._runtime, self._local = dispatcher.runtime, dispatcher.local

    def new_group(self, ranks: list[int], timeout: float, orders_streams: bool) -> "EmbeddedGroup":
        """Make a subgroup, which shares this group's threads and store."""
        local = self._runtime.thread.block_on(assemble(self._runtime, self._local, ranks, timeout))
        return EmbeddedGroup(Dispatcher(self._runtime, local), orders_streams)

    def shrink(self, ranks: list[int], timeout: float, orders_streams: bool, aborts: bool) -> "EmbeddedGroup":
        """Make a group of `ranks` that outlives this one, which may be broken.

        With `aborts`, this one is then closed, and its calls in flight fail.
        """
        local = self._runtime.thread.block_on(shrink(self._runtime, self._local, ranks, timeout, aborts))
        if aborts:  # now, since torch may go on to abort it, which would fail an excluded rank's last call too
            self._runtime.close_blocking(self._local, 0, with_family=False)
        return EmbeddedGroup(Dispatcher(self._runtime, local), orders_streams)

    def stats(self) -> dict[str, float]:
        return self._core.counters()

    def abort(self, reason: str) -> None:
        """Break it and close it. Groups that were made from it carry on."""
        self._local.faults.abort(reason)
        self._runtime.close_blocking(self._local, 0, with_family=False)

    def _keeps_its_error(self) -> bool:
        return self._local.faults.found()

    def close(self) -> None:
        self._runtime.close_blocking(self._local, CLOSE_TIMEOUT)


def enter(
    store: ForeignStore,
    store_address: tuple[str, int] | None,
    rank: int,
    members: Sequence[int],
    timeout: float,
    orders_streams: bool,
) -> EmbeddedGroup:
    """Form the group of the framework's ranks `members`, in which this process has `rank`."""
    options = read_options(timeout, timeout, PEER_TIMEOUT, DEFAULT_BACKEND)
    job = JobAddress("", 0, rank, len(members), find_credentials(), find_reach())
    if store_address and (launch := launch_at(clean_host(store_address[0]), store_address[1])):
        name = f"{launch.job}/torch-{digest([launch.round, *members]):x}".lstrip("/")
        job = dataclasses.replace(job, host=launch.store_host, port=launch.store_port, name=name)
    else:
        board = ForeignRendezvous(lambda: store, clean_host(store_address[0]) if store_address else None)
        job = dataclasses.replace(job, foreign_store=board)
    runtime = Runtime(options, job)
    try:
        local, _ = runtime.thread.block_on(entering.enter(runtime, job))
    except BaseException:
        runtime.begin_close()
        raise
    finally:
        if job.foreign_store is not None:
            job.foreign_store.close()
    return EmbeddedGroup(Dispatcher(runtime, local), orders_streams)


def gather_at_launcher(launch: Launch, rank: int, size: int, value: Any, timeout: timedelta) -> list[Any]:
    """Return every rank's value, gathered through the store of `aiocoll run`."""

    async def gather() -> list[Any]:
        client = await connect_client(launch.store_host, launch.store_port, find_credentials(), launch.job)
        with contextlib.closing(client.connection):
            finished = asyncio.create_task(finished_rank(Store(client)))
            try:
                gathering = client.gather(f"aiocoll/torch/{launch.round}", rank, size, value, timeout)
                return await unless(gathering, finished, finished.result)
            finally:
                finished.cancel()

    async def finished_rank(store: Store) -> Exception:
        """Wait for a rank to finish, as when another dies after the last call and its replacement comes alone."""
        if (other := await store.get(launch.finished_key, timeout=None)) >= size:
            await asyncio.Future()
        return PeerLostError(f"rank {rank}: no process group can form, since rank {other} has finished", [other])

    thread = ControlThread()
    try:
        return thread.block_on(gather())
    finally:
        thread.stop()
        thread.join()
