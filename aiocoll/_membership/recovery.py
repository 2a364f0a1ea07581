"""Gathers the survivors of a broken group, and sees that they have a store."""

import asyncio
import contextlib
import logging

from .._base.values import finite, name_ranks
from .._engine.codes import Presence
from .._net.addresses import show
from .._rendezvous.meeting import report_intervals
from .._runtime.ballots import RECOVER, absentees, convene, poll
from .._runtime.communicator import Mesh
from .._runtime.forming import WORLD
from ..errors import GroupError, InitTimeoutError, PeerLostError, StoreError
from . import newcomers
from .replacement import NotFormedError, replace

log = logging.getLogger("aiocoll")

ATTEMPTS = 5  # at forming a group while no member dies
_LOBBY_CHECK = 0.05


async def recover(mesh: Mesh, min_size: int | None, timeout: float) -> Mesh:
    if mesh.successor:
        return mesh.successor
    if mesh.closing:
        raise RuntimeError("the group is closed, or has been replaced")
    mesh.abort("it called recover()")  # so that ranks which wait in a collective come too
    mesh.recovery = mesh.recovery or Recovery(mesh)
    return await mesh.recovery.wait(min_size, timeout)


class Recovery:
    """Runs in the background, so that a caller who gives up waiting cannot leave the others half way."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._least = mesh, mesh.majority
        self._wishes: dict[int, int] = {}  # each survivor's min_size, once all have come
        self._fell_short = asyncio.Event()
        self._task: asyncio.Task[Mesh] | None = None

    async def wait(self, min_size: int | None, timeout: float) -> Mesh:
        mesh, self._least = self._mesh, min_size or self._mesh.majority
        if self._task is None or self._task.done():
            self._task, self._wishes = mesh.spawn(self._run()), {}
        task, reporter = self._task, mesh.spawn(self._report())
        try:
            await asyncio.wait([task], timeout=finite(timeout))
        finally:
            reporter.cancel()
        late = absentees(mesh)
        if not task.done() and (not late or mesh.size - len(mesh.gone) - len(late) >= self._least):
            for rank in late:
                mesh.core.exclude(rank)
            await self._last_attempt(task)
        if task.done():
            return task.result()
        raise InitTimeoutError(
            f'rank {mesh.rank}: group "{mesh.name}" did not recover in {timeout:g} s. {self._obstacle()}',
            absentees(mesh),
        )

    async def _last_attempt(self, task: asyncio.Task[Mesh]) -> None:
        self._fell_short.clear()
        short, patience = self._mesh.spawn(self._fell_short.wait()), newcomers.forming_patience(self._mesh.node)
        try:
            await asyncio.wait([task, short], timeout=finite(patience), return_when=asyncio.FIRST_COMPLETED)
        finally:
            short.cancel()

    async def _report(self) -> None:
        for interval in report_intervals():
            await asyncio.sleep(interval)
            log.warning("rank %d waits to recover group %r. %s", self._mesh.rank, self._mesh.name, self._obstacle())

    def _obstacle(self) -> str:
        mesh = self._mesh
        if late := absentees(mesh):
            others = any(not other.broken and not other.closing for other in mesh.node.meshes)
            return mesh.absences(late) + " If a rank waits in another group, abort() that group first." * others
        if (least := max(self._wishes.values(), default=0)) <= len(self._wishes):
            return "Every living rank has called it, and they were still connecting."
        askers = name_ranks(rank for rank, wish in self._wishes.items() if wish == least)
        return f"There are {len(self._wishes)} ranks, {askers} asked for {least}, and too few newcomers came."

    async def _run(self) -> Mesh:
        mesh, failures, cause = self._mesh, 0, None
        async with mesh.turn:
            if mesh.successor:  # from an admit() that had got too far to stop
                return mesh.successor
            calls = None
            while calls != {RECOVER}:  # those in agree() or admit() are told no, and may come next time
                await convene(mesh, RECOVER)
                calls = set((await poll(mesh, RECOVER)).values())
            while failures < ATTEMPTS:
                # Asked afresh each time, since a caller may have come back with another min_size.
                self._wishes = await poll(mesh, self._least)
                survivors, least = list(self._wishes), max(self._wishes.values())
                self._check_quorum(survivors, least)
                await self._keep_store(survivors)
                try:
                    if new := await replace(mesh, survivors, least):
                        return new
                except NotFormedError as error:
                    cause = error.failure or cause
                    failures += not any(rank in mesh.gone for rank in survivors)
                else:
                    self._fell_short.set()
                    await asyncio.sleep(_LOBBY_CHECK)
        raise cause or GroupError(f"rank {mesh.rank}: the survivors could not connect to each other; see their logs")

    def _check_quorum(self, survivors: list[int], least: int) -> None:
        mesh = self._mesh
        if mesh.rank not in survivors:
            raise PeerLostError(f'rank {mesh.rank} was left out of group "{mesh.name}"', [mesh.rank])
        if len(survivors) < min(least, mesh.majority):
            lost = sorted(set(range(mesh.size)) - set(survivors))
            raise PeerLostError(
                f'rank {mesh.rank}: group "{mesh.name}" lost {name_ranks(lost)}, and {len(survivors)} of {mesh.size} '
                f"ranks are too few to go on, since the others may be running elsewhere. If they cannot be, call "
                f"recover(min_size={len(survivors)}).",
                lost,
            )

    async def _keep_store(self, survivors: list[int]) -> None:
        """All go over to the first survivor's store, which it hosts itself if the last one is dead."""
        mesh, node, leader = self._mesh, self._mesh.node, survivors[0]
        topic, venue = mesh.next_label("store"), node.venue
        if leader == mesh.rank:
            async with venue.choosing:
                if self._lost_store_host(survivors) or not await newcomers.reconnect(node):
                    await self._host_store()
            host = mesh.cards[leader]["address"] if venue.hosting else venue.address[0]
            mesh.tell(topic, [venue.store_id, host, venue.address[1]], survivors)
        for store_id, host, port in (await mesh.collect(topic, [leader])).values():
            async with venue.choosing:
                if (store_id != venue.store_id or venue.store._closed) and await self._may_leave_store():
                    with contextlib.suppress(StoreError, TimeoutError):  # the group can live without it
                        async with asyncio.timeout(newcomers.CALL_PATIENCE):
                            await venue.move(host, port)
                if mesh.name == WORLD and store_id == venue.store_id:
                    venue.adopt_for_job(node.endpoint.bind_host)

    async def _may_leave_store(self) -> bool:
        """A part of the job must not draw a rank away from a store that the whole job uses."""
        venue = self._mesh.node.venue
        if self._mesh.name != WORLD and venue.store_id == venue.jobs_store_id:
            with contextlib.suppress(StoreError, TimeoutError):
                await venue.store._connection.request(["hello"], b"", newcomers.CALL_PATIENCE)
                return False
        return True

    def _lost_store_host(self, survivors: list[int]) -> bool:
        """A rank that only drops out of a part of the job goes on hosting."""
        mesh = self._mesh
        host = mesh.stores_hosted.get(mesh.node.venue.store_id)
        if host is None or host in survivors:
            return False
        return mesh.name == WORLD or mesh.gone.get(host) in (Presence.DEAD, Presence.SILENT)

    async def _host_store(self) -> None:
        rank, node = self._mesh.rank, self._mesh.node
        try:
            await node.venue.host_next(node.endpoint.bind_host)
        except StoreError as error:
            log.warning("rank %d goes on without a store: %s", rank, error)
        else:
            log.info("the store is gone, and rank %d now hosts one at %s", rank, show(*node.venue.address))
