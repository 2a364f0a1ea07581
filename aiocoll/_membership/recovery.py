"""Gathers the survivors of a broken group, and sees that they have a store."""

import asyncio
import contextlib
from typing import NamedTuple

from .._base import log
from .._base.values import finite, name_ranks
from .._engine import Presence
from .._net.addresses import show
from .._rendezvous.job_store import ANSWER_PATIENCE
from .._rendezvous.meeting import report_intervals
from .._runtime.ballots import RECOVER
from .._runtime.local_group import LocalGroup
from .._runtime.runtime import Runtime
from ..errors import GroupError, InitTimeoutError, PeerLostError, StoreError
from .joining import forming_patience
from .replacement import NotFormedError, replace

ATTEMPTS = 5  # at forming a group while no member dies
_QUEUE_CHECK = 0.05


class _StoreAddress(NamedTuple):
    id: str
    host: str
    port: int


class Recovery:
    """Runs in the background, so that a caller who gives up waiting cannot leave the others half way."""

    def __init__(self, runtime: Runtime, group: LocalGroup) -> None:
        self._runtime, self._group, self._least = runtime, group, group.majority
        self.begun = False
        self._wishes: dict[int, int] = {}  # each survivor's min_size, once all have come
        self._fell_short = asyncio.Event()
        self._task: asyncio.Task[LocalGroup] | None = None

    async def recover(self, min_size: int | None, timeout: float) -> LocalGroup:
        group = self._group
        if group.successor:
            return group.successor
        if group.closing:
            raise RuntimeError("the group is closed, or has been replaced")
        group.faults.abort("it called recover()")  # so that ranks which wait in a collective come too
        self.begun, self._least = True, min_size or group.majority
        if self._task is None or self._task.done():
            self._task, self._wishes = group.control.spawn(self._run()), {}
            self._task.add_done_callback(self._forget)
        task, reporter = self._task, group.control.spawn(self._report())
        try:
            await asyncio.wait([task], timeout=finite(timeout))
        finally:
            reporter.cancel()
        late = group.ballots.absentees()
        if not task.done() and (not late or group.size - len(group.control.gone) - len(late) >= self._least):
            for rank in late:
                group.core.exclude(rank)
            await self._last_attempt(task)
        if task.done():
            return task.result()
        raise InitTimeoutError(
            f'rank {group.rank}: group "{group.view.name}" did not recover in {timeout:g} s. {self._obstacle()}',
            group.ballots.absentees(),
        )

    def _forget(self, task: asyncio.Task[LocalGroup]) -> None:
        if self._task is task:  # or the first group would keep the second alive
            self._task = None

    async def _last_attempt(self, task: asyncio.Task[LocalGroup]) -> None:
        self._fell_short.clear()
        short, patience = self._group.control.spawn(self._fell_short.wait()), forming_patience(self._runtime)
        try:
            await asyncio.wait([task, short], timeout=finite(patience), return_when=asyncio.FIRST_COMPLETED)
        finally:
            short.cancel()

    async def _report(self) -> None:
        group = self._group
        for interval in report_intervals():
            await asyncio.sleep(interval)
            log.warning("rank %d waits to recover group %r. %s", group.rank, group.view.name, self._obstacle())

    def _obstacle(self) -> str:
        group = self._group
        if late := group.ballots.absentees():
            others = any(not other.control.broken and not other.closing for other in self._runtime.groups)
            return group.faults.absences(late) + " If a rank waits in another group, abort() that group first." * others
        if (least := max(self._wishes.values(), default=0)) <= len(self._wishes):
            return "Every living rank has called it, and they were still connecting."
        askers = name_ranks(rank for rank, wish in self._wishes.items() if wish == least)
        return f"There are {len(self._wishes)} ranks, {askers} asked for {least}, and too few newcomers came."

    async def _run(self) -> LocalGroup:
        group, failures, cause = self._group, 0, None
        async with group.ballots.turn:
            if group.successor:  # from an admit() that had got too far to stop
                return group.successor
            calls = None
            while calls != {RECOVER}:  # those in agree() or admit() are told no, and may come next time
                await group.ballots.convene(RECOVER)
                calls = set((await group.ballots.poll(RECOVER)).values())
            while failures < ATTEMPTS:
                # Asked afresh each time, since a caller may have come back with another min_size.
                self._wishes = await group.ballots.poll(self._least)
                survivors, least = list(self._wishes), max(self._wishes.values())
                self._check_quorum(survivors, least)
                await self._keep_store(survivors)
                try:
                    if new := await replace(self._runtime, group, survivors, least):
                        return new
                except NotFormedError as error:
                    cause = error.failure or cause
                    failures += not any(rank in group.control.gone for rank in survivors)
                else:
                    self._fell_short.set()
                    await asyncio.sleep(_QUEUE_CHECK)
        raise cause or GroupError(f"rank {group.rank}: the survivors could not connect to each other; see their logs")

    def _check_quorum(self, survivors: list[int], least: int) -> None:
        group = self._group
        if group.rank not in survivors:
            raise PeerLostError(f'rank {group.rank} was left out of group "{group.view.name}"', [group.rank])
        if len(survivors) < min(least, group.majority):
            lost = sorted(set(range(group.size)) - set(survivors))
            raise PeerLostError(
                f'rank {group.rank}: group "{group.view.name}" lost {name_ranks(lost)}, and {len(survivors)} of '
                f"{group.size} ranks are too few to go on, since the others may be running elsewhere. If they cannot "
                f"be, call recover(min_size={len(survivors)}).",
                lost,
            )

    async def _keep_store(self, survivors: list[int]) -> None:
        """All go over to the first survivor's store, which it hosts itself if the last one is dead."""
        group, runtime, leader = self._group, self._runtime, survivors[0]
        topic, job_store = group.control.next_label("store"), runtime.job_store
        if leader == group.rank:
            async with job_store.choosing:
                if self._lost_store_host(survivors) or not await job_store.reconnect():
                    await self._host_store()
            host = group.view.peers[leader].address if job_store.hosting else job_store.address[0]
            group.control.tell(topic, _StoreAddress(job_store.store_id, host, job_store.address[1]), survivors)
        for store_id, host, port in (await group.control.collect(topic, _StoreAddress, [leader])).values():
            async with job_store.choosing:
                if (store_id != job_store.store_id or job_store.client.closed) and await self._may_leave_store():
                    with contextlib.suppress(StoreError, TimeoutError):  # the group can live without it
                        async with asyncio.timeout(ANSWER_PATIENCE):
                            await job_store.move(host, port)
                if group.is_world and store_id == job_store.store_id:
                    job_store.adopt_for_job(runtime.endpoint.bind_host)

    async def _may_leave_store(self) -> bool:
        """A part of the job must not draw a rank away from a store that the whole job uses."""
        job_store = self._runtime.job_store
        return self._group.is_world or job_store.store_id != job_store.jobs_store_id or not await job_store.answers()

    def _lost_store_host(self, survivors: list[int]) -> bool:
        """A rank that only drops out of a part of the job goes on hosting."""
        group = self._group
        hosts = {each.hosted_store: rank for rank, each in enumerate(group.greetings)}
        host = hosts.get(self._runtime.job_store.store_id)
        if host is None or host in survivors:
            return False
        return group.is_world or group.control.gone.get(host) in (Presence.DEAD, Presence.SILENT)

    async def _host_store(self) -> None:
        rank, runtime = self._group.rank, self._runtime
        try:
            await runtime.job_store.host_next(runtime.endpoint.bind_host)
        except StoreError as error:
            log.warning("rank %d goes on without a store: %s", rank, error)
        else:
            log.info("the store is gone, and rank %d now hosts one at %s", rank, show(*runtime.job_store.address))
