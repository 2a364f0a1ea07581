"""This process's side of one group: it holds the parts together, from the group's forming to its closing."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .. import _engine
from .._backends.executor import Executor
from .._base.threads import in_daemon_thread
from .._diagnostics.diagnosis import MOVED, Reporter
from .._diagnostics.faults import Faults
from .._engine.events import Greeted, GroupEvent, Opened
from .._membership.electorate import Electorate
from .._membership.machine import Membership
from .._net.messages import unpack
from .._rendezvous.peer import Peer
from .control import Control
from .driver import Driver
from .lineage import Lineage

WORLD = "world"  # names the first group and its successors
PAIR = "pair"  # names the groups that connect two members of a pool, or a job's member and a newcomer
CLOSE_TIMEOUT = 10.0
_MOST_QUIET_TICKS = 60  # so that a refused link is judged even with no peer_timeout


class View(NamedTuple):
    """Who is in a group. It never changes: new members make a new group, whose new id keeps stale messages out."""

    id: str
    name: str
    peers: list[Peer]  # by rank
    next_id: int = 0  # for the job's next newcomer
    epoch: int = 0  # how many groups it has replaced

    @property
    def peer_timeout(self) -> float:
        """The shortest of the peers', so that all ranks find a silence at about the same time."""
        return min(peer.peer_timeout for peer in self.peers)


class Greeting(NamedTuple):
    """What each rank tells the others as it opens the group."""

    first_neighbour: int
    latency: float  # to its farthest peer
    crowded: bool  # it cannot count on a core of its own


class LocalGroup:
    """This rank's side of one group. Its coroutines run on the control loop, and the rest is safe from any thread."""

    def __init__(
        self,
        view: View,
        rank: int,
        latencies: dict[int, float],
        heartbeat: float,
        core: _engine.Group,
        has_arbiter: bool,
    ) -> None:
        self.view, self.rank, self.size = view, rank, len(view.peers)
        self.heartbeat = heartbeat
        self.latencies = latencies  # to each rank that shares no memory with this one
        self.opened = time.monotonic()  # about the same moment on every rank
        self.members = tuple(peer.member for peer in view.peers)
        self.greetings: list[Greeting] = []
        self.closing = self._formed = self._sealed = False
        self.leaving = False  # an elastic job, whose other tasks then get a `GroupError`
        self.waits: list[tuple[str, float]] = []  # in `agree` or `recover`, since when
        self._loop = asyncio.get_running_loop()
        self._executor: Executor | None = None
        self._aborting: asyncio.Task[None] | None = None
        self.lineage = Lineage(self)
        self.core = core
        self.faults = Faults(self.core, Reporter(rank, view.name, self.members))
        # The store knows nothing of the job's other groups, and so cannot rule on them.
        self.membership = _new_membership(view, rank, heartbeat, has_arbiter and self.is_world)
        self.control = Control(core, self.faults, self.membership, rank, self.size)
        self.driver = Driver(self.membership, core, self.control, heartbeat)

    @property
    def is_world(self) -> bool:
        return self.view.name == WORLD

    @property
    def latency(self) -> float:
        """The time of one trip between hosts: the same on every rank, and not swayed by a few that measured badly."""
        return statistics.median_low(greeting.latency for greeting in self.greetings)

    @property
    def crowded(self) -> bool:
        """Whether some ranks must take turns to run. It is the same on every rank."""
        return any(greeting.crowded for greeting in self.greetings)

    @property
    def successor(self) -> "LocalGroup | None":
        """The open group that has replaced this one, directly or not."""
        latest = self.lineage.latest
        return None if latest is self or latest.control.closed else latest

    @property
    def recovered(self) -> bool:
        """Whether it is closed only because it broke and was replaced.

        Its calls then fail with its error: tasks that have yet to hear of the fault must learn to `recover()`.
        """
        return self.successor is not None and self.faults.found()

    @property
    def is_spent(self) -> bool:
        """Whether it was closed for a reason that the tasks which still use it must hear of as of a fault."""
        return bool(self.successor or self.lineage.latest.leaving or self.faults.found())

    def check_open(self) -> None:
        if self.closing and not self.recovered:
            raise RuntimeError("the group is closed")

    async def until_greeted(self) -> None:
        await self._unless_awaited_is_gone(lambda: self.greetings)

    async def until_formed(self) -> None:
        await self._unless_awaited_is_gone(lambda: self._formed)

    async def _unless_awaited_is_gone(self, reached: Callable[[], object]) -> None:
        gone = self.membership.gone

        def lost() -> list[int]:
            if self.membership.left_out:
                return [self.rank]
            return [rank for rank in self.core.awaited() if rank in gone] if gone else []

        await self.control.until(lambda: reached() or lost())
        if not reached():
            raise self.faults.loss(lost()[0])

    @contextlib.contextmanager
    def waiting_in(self, call: str) -> Iterator[None]:
        """Record a wait for `aiocoll status`, since the engine of a broken group knows nothing of it."""
        self.waits.append(wait := (call, time.monotonic()))
        try:
            yield
        finally:
            self.waits.remove(wait)

    def attach(self, executor: Executor) -> None:
        """Have an executor aborted when the group breaks, and closed with it."""
        self.check_open()
        self._executor = executor
        self._loop.call_soon_threadsafe(self._abort_executor_if_broken)

    def on_event(self, event: GroupEvent) -> None:
        match event:
            case Greeted(greetings):
                self.greetings = [unpack(greeting, Greeting) for greeting in greetings]
            case Opened():
                self._formed = True
        self.control.notify()  # the waiters run once this has returned, or raised
        self.control.on_event(event)
        self.driver.on_event(event)
        self._abort_executor_if_broken()

    def _abort_executor_if_broken(self) -> None:
        if self.membership.broken and self._executor and not self._aborting:
            self._aborting = self.control.spawn(in_daemon_thread(self._executor.abort))
            self._aborting.add_done_callback(lambda _: self.core.release_all())

    def seal(self, sealed: bool) -> dict[int, int]:
        """Stop moving sends, so that a successor can take over the messages that have come; or go on."""
        self._sealed = sealed
        return self.core.seal(sealed)

    def hand_over_to(self, successor: "LocalGroup") -> None:
        if self._sealed:  # its pending calls cannot end any more, and what they wait for comes in the next group
            self.faults.abort(MOVED)
            ranks = {member: rank for rank, member in enumerate(successor.members)}
            successor.core.inherit(self.core, [ranks.get(member, -1) for member in self.members])
        self.lineage.add_successor(successor.lineage)
        if self.closing:  # the user closed this one meanwhile, and with it all that are made from it
            successor.begin_close(0)
        self.begin_close(CLOSE_TIMEOUT)

    def note_leaving(self) -> None:
        self.leaving = True

    def begin_close(self, timeout: float, linger: float = 0.0) -> None:
        """Give its calls `timeout` to end, and the peers as long, or `linger` if that is longer, to read them."""
        self.closing = True
        self.core.close(timeout, max(timeout, linger))

    async def finish_close(self) -> None:
        """Close its backend and leave its lineage, once the engine has closed it."""
        if self._aborting:
            await self._aborting
        if self._executor:
            with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
                await in_daemon_thread(self._executor.close)
        self.lineage.leave()


def _new_membership(view: View, rank: int, heartbeat: float, has_arbiter: bool) -> Membership:
    size = len(view.peers)
    nonvoters = [rank for rank, peer in enumerate(view.peers) if not peer.voting]
    on_probation = [rank for rank, peer in enumerate(view.peers) if peer.on_probation]
    quiet_ticks = min(_MOST_QUIET_TICKS, _engine.QUIET_SHARE * view.peer_timeout / heartbeat)
    return Membership(rank, size, quiet_ticks, Electorate(size, nonvoters, on_probation), has_arbiter)
