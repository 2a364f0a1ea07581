"""What the groups made from one `init` share: two threads, the listeners and the store. It ends with its last group."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import math
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import _engine
from .._base import at_exit, codec, log
from .._base.threads import ControlThread, LoopStoppedError
from .._base.values import printable
from .._diagnostics.diagnosis import raised
from .._engine.events import Broke, Closed
from .._model.spec import digest
from .._plans.pacing import ROOMY, Pacing, choose_pacing, tcp_settings
from .._rendezvous import meeting
from .._rendezvous.job_store import JobStore
from .._rendezvous.join_queue import JoinQueue
from .._rendezvous.launchers import JobAddress
from .._rendezvous.local_ranks import preferred_local_rank
from .._rendezvous.peer import Peer
from . import status
from .connector import Connector
from .endpoint import Endpoint
from .ledger import Ledger
from .local_group import CLOSE_TIMEOUT, Greeting, LocalGroup, View
from .options import Options
from .tracing import trace_directory, write_trace

T = TypeVar("T")

BEATS_PER_TIMEOUT = 10
MOST_BEATS_A_SECOND = 64  # to all peers together, unless peer_timeout needs more
SUPERSEDED = (
    "the job was out of touch with its store for so long that another of the same name has started there, and goes on "
    "in its place"
)

_open_runtimes: set["Runtime"] = set()  # only so that exit can close them


class Runtime:
    """One process's part in a job. Its methods run on the control loop, unless they say otherwise."""

    job_store: JobStore
    join_queue: JoinQueue

    def __init__(self, options: Options, job: JobAddress) -> None:
        self.options, self.credentials, self._reach = options, job.credentials, job.reach
        self._preferred_local_rank = None if job.has_given_rank else preferred_local_rank((job.host, job.port))
        self._engine = _engine.Engine()
        self.endpoint = Endpoint(job.credentials, self._engine, options.shared_memory, options.timeout)
        self.groups: set[LocalGroup] = set()
        self._groups_by_id: dict[int, LocalGroup] = {}  # the engine's id, until it has closed the group
        self.ledger = Ledger()
        self.endpoint.offer(status.SERVICE, functools.partial(status.answer, self.groups, self.ledger))
        self._traces = trace_directory()
        self._entering = True  # keeps the runtime open while it has no group yet
        self._pid = os.getpid()
        self._per_loop: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by the loop's id
        self._per_loop_lock = threading.Lock()
        self._warned = self._ending = False
        self._cleanups: set[asyncio.Task[None]] = set()
        self.thread = ControlThread()
        self.thread.loop.call_soon_threadsafe(self.thread.loop.add_reader, self._engine.fileno(), self._dispatch)
        _open_runtimes.add(self)

    async def meet(self, job: JobAddress, joiner: meeting.Joiner | None) -> meeting.Founding | None:
        """Wait at the job's store until this process founds the job, or has been admitted."""
        _, founding = await meeting.meet(job, self.options.timeout, self.listen, joiner)
        return founding

    def listen(self, job_store: JobStore, bind_host: str | None) -> Peer:
        """Take over a store that has been reached, open the listeners, and describe this process."""
        options = self.options
        self.job_store, self.join_queue = job_store, JoinQueue(job_store)
        job_store.when_superseded(self._end_superseded)
        own = self.endpoint.open(self._reach, bind_host, options.peer_timeout)
        return own.replace(
            voting=options.voting, on_probation=options.elastic, preferred_local_rank=self._preferred_local_rank
        )

    def _end_superseded(self) -> None:
        for group in self.groups:
            group.faults.abort(SUPERSEDED)
            group.control.notify()  # one that is already broken has no event to wake `recover`

    def abort_groups(self, reason: str) -> None:
        """Break all its groups, from any thread."""
        for group in self.groups.copy():
            group.faults.abort(reason)

    def entered(self) -> None:
        """Note that it has its first group, and from now on ends with its last."""
        self._entering = False

    def for_loop(self, loop: asyncio.AbstractEventLoop, make: Callable[[asyncio.AbstractEventLoop], T]) -> T:
        """Return the one waiter made for `loop`, from that loop's thread. It is closed with the loop or the runtime."""
        if os.getpid() != self._pid:
            raise RuntimeError("this group belongs to the parent process: a forked child cannot use it")
        with self._per_loop_lock:
            waiter: T | None = self._per_loop.get(id(loop))
            if waiter is None:
                if self._ending:
                    raise RuntimeError("the group is closed")
                for earlier in list(self._per_loop.values()):
                    if earlier.loop.is_closed():  # and calls that it left running keep the waiter
                        earlier.close()
                waiter = self._per_loop[id(loop)] = make(loop)
            return waiter

    def open_group(
        self, view: View, rank: int, connector: Connector, parent: LocalGroup | None, ranks: Sequence[int]
    ) -> LocalGroup:
        """Hand a new group to the engine. It begins with these `ranks` of `parent`, and the connector has the rest."""
        if self._ending:
            raise RuntimeError("the group is closed")
        self._warn_of_tcp(view.peers, rank)
        known = parent.latencies if parent else {}
        latencies = {new: known[old] for new, old in enumerate(ranks) if old in known} | connector.latencies
        size = len(view.peers)
        channels = [connector.channels.get(peer, ranks[peer] if peer < len(ranks) else -1) for peer in range(size)]
        far = {peer: tcp_settings(latency, len(latencies)) for peer, latency in latencies.items()}
        neighbours = [peer for peer in range(size) if peer != rank and peer not in latencies]
        links = [_engine.shm_links(rank, neighbours), _engine.tcp_links(far)]
        farthest = max(latencies.values(), default=0.0)
        pacing = _pacing(view.peers[rank], view.peers)
        greeting = codec.encode(Greeting(min([rank, *neighbours]), farthest, crowded=pacing != ROOMY))
        heartbeat = max(1.0, size / MOST_BEATS_A_SECOND, parent.heartbeat if parent else 0)
        heartbeat = min(heartbeat, view.peer_timeout / BEATS_PER_TIMEOUT)
        timing = view.peer_timeout, heartbeat, pacing, farthest
        source = parent.core if parent else None
        core = self._engine.open_group(digest(view.id), rank, source, list(channels), links, greeting, *timing)
        group = self._groups_by_id[core.id] = LocalGroup(
            view, rank, latencies, heartbeat, core, self.job_store.is_arbiter
        )
        self.groups.add(group)
        self.ledger.add_group(core)
        return group

    def _warn_of_tcp(self, peers: Sequence[Peer], rank: int) -> None:
        near = {other: peer for other, peer in enumerate(peers) if peer.neighbourhood == peers[rank].neighbourhood}
        for other, peer in near.items():
            if peer.no_shared_memory and len(near) > 1 and not self._warned:
                self._warned = True
                why = f"rank {other} cannot reserve shared memory ({printable(peer.no_shared_memory)})"
                log.warning("rank %d uses TCP within its host, which is slower: %s", rank, why)

    def _dispatch(self) -> None:
        for group_id, event in self._engine.take_events():
            group = self._groups_by_id[group_id]
            try:
                if isinstance(event, Broke | Closed):
                    write_trace(group, self._traces)
                group.on_event(event)
            except Exception as error:  # whoever waits for this event must hear, and other groups must not suffer
                source = f"rank {event.peer}" if hasattr(event, "peer") else "the group"
                group.faults.abort(f"it could not take in news of {source}: {error!r}")
            if isinstance(event, Closed):
                del self._groups_by_id[group_id]
                self.ledger.retire_group(group.core)
                cleanup = asyncio.create_task(self._forget(group))
                self._cleanups.add(cleanup)
                cleanup.add_done_callback(self._cleanups.discard)

    async def _forget(self, group: LocalGroup) -> None:
        try:
            await group.finish_close()
        except Exception:
            log.exception("the backend of group %r failed to close", group.view.name)
        self.groups.discard(group)
        await self._end_if_unused()

    async def _end_if_unused(self) -> None:
        if self.groups or self._entering or self._ending:
            return
        self._ending = True
        try:
            self.endpoint.close()
            asyncio.get_running_loop().remove_reader(self._engine.fileno())
            self._engine.stop()
            with self._per_loop_lock:
                for each in list(self._per_loop.values()):
                    each.close()
            if hasattr(self, "job_store"):
                await self.job_store.close()
        finally:
            _open_runtimes.discard(self)
            self.thread.stop()

    async def _close(
        self, group: LocalGroup | None, timeout: float, linger: float = 0.0, with_family: bool = True
    ) -> None:
        if group is None:
            self._entering = False
        groups = list(self.groups) if group is None else group.lineage.family() if with_family else [group]
        for each in groups:
            each.begin_close(timeout, linger)
        await _until_closed(groups)
        if self._cleanups:
            await asyncio.wait(self._cleanups)
        await self._end_if_unused()

    async def close_from_outside(self, group: LocalGroup | None, timeout: float) -> None:
        """Close a group and its family, or for None everything, from any loop. Cancelling ends only the wait."""
        with contextlib.suppress(LoopStoppedError):
            await asyncio.wait([asyncio.wrap_future(self.thread.submit(self._close(group, timeout)))])
        if self._ending:
            await self.thread.aclose()

    def close_blocking(self, group: LocalGroup, timeout: float, with_family: bool = True) -> None:
        """Close as `close_from_outside` does, from a thread that has no loop."""
        # It may be closed already, or the parent's of this forked process. Its end cancels the closing.
        with contextlib.suppress(LoopStoppedError, concurrent.futures.CancelledError):
            self.thread.submit(self._close(group, timeout, with_family=with_family)).result()
        if self._ending:
            self.thread.join()

    def begin_close(self, linger: float = 0.0) -> None:
        """Start to close everything, from any thread. Calls in flight fail. What was sent gets `linger` to arrive."""
        with contextlib.suppress(LoopStoppedError):
            self.thread.submit(self._close(None, 0, linger))

    def close_soon(self, group: LocalGroup) -> bool:
        """Start to close a group from a finalizer, in any thread. Returns whether there was anything to close."""
        if group.closing or os.getpid() != self._pid or self._ending:
            return False
        group.begin_close(CLOSE_TIMEOUT)
        return True


async def _until_closed(groups: Sequence[LocalGroup]) -> None:
    for group in groups:
        await group.control.until(lambda: group.control.closed)  # noqa: B023


def _pacing(own: Peer, peers: Sequence[Peer]) -> Pacing:
    here = [peer for peer in peers if peer.machine == own.machine]
    cores = functools.reduce(operator.or_, (int(peer.cores, 16) for peer in here)).bit_count()
    in_process = sum(peer.process == own.process for peer in here)
    share = own.quota.cores / sum(peer.quota == own.quota for peer in here) if own.quota else math.inf
    return choose_pacing(len(here), cores, in_process, share)


def own_runtimes() -> list[Runtime]:
    return [runtime for runtime in _open_runtimes.copy() if runtime._pid == os.getpid()]


@atexit.register
def _abort_if_raising() -> None:
    """Tell the peers of an exception that ends this process."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if error is None:
        return
    for runtime in own_runtimes():
        runtime.abort_groups(raised(error))


def _close_at_exit() -> None:
    """Say goodbye, and stop the engine before the arrays are freed."""
    runtimes = own_runtimes()
    for runtime in runtimes:
        runtime.begin_close(linger=CLOSE_TIMEOUT)
    for runtime in runtimes:
        # The peers get longer than a stuck backend does. Ctrl-C ends this wait, but the engine must still stop.
        with contextlib.suppress(LoopStoppedError, concurrent.futures.CancelledError, TimeoutError, KeyboardInterrupt):
            runtime.thread.submit(_until_closed(list(runtime.groups.copy()))).result(CLOSE_TIMEOUT)
        runtime.thread.join(at_exit.JOIN_TIMEOUT)
        for group in runtime.groups.copy():  # those that did not close in time
            write_trace(group, runtime._traces)
        runtime._engine.stop()


at_exit.after_handlers(_close_at_exit)
