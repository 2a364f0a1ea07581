"""A publisher's ranks. Rank 0 gives orders, and all follow them in one order, so they always serve the same version."""

import asyncio
import collections
import concurrent.futures
import contextlib
import secrets
import sys
from collections.abc import Callable
from typing import Any

from .._api.group import Group
from .._base.threads import ignore_outcome
from .._base.values import name_ranks
from .chain import Seat
from .concurrency import tasks
from .topic import Pool

_ID_BYTES = 8
_GOODBYE_TIMEOUT = 2.0


def find_seat(group: Any) -> concurrent.futures.Future[Seat]:
    """Start to find this rank's seat. It is the one call that is made on the user's group."""
    seat: concurrent.futures.Future[Seat] = concurrent.futures.Future()
    seat.set_running_or_notify_cancel()
    crew = secrets.token_hex(_ID_BYTES)
    if isinstance(group, Group):

        def settle(work: asyncio.Future[str]) -> None:
            if error := RuntimeError("the group was closed") if work.cancelled() else work.exception():
                return seat.set_exception(error)
            seat.set_result(Seat(work.result(), rank, size))

        rank, size = group.rank, group.size
        group.broadcast_object(crew).add_done_callback(settle)
    else:
        seat.set_result(Seat(crew, 0, 1) if group is None else _seat_in_torch(group, crew))
    return seat


def _seat_in_torch(group: Any, crew: str) -> Seat:
    dist: Any = sys.modules.get("torch.distributed")
    if dist and isinstance(group, dist.device_mesh.DeviceMesh):
        groups, ranks = group.get_all_groups(), group.mesh.flatten().tolist()
    elif dist and isinstance(group, dist.ProcessGroup):
        groups, ranks = [group], dist.get_process_group_ranks(group)
    else:
        raise TypeError(f"group must be a Group, or torch's ProcessGroup or DeviceMesh, not {type(group).__name__}")
    shared = sys.modules["torch"].tensor(list(bytes.fromhex(crew)), device="cpu")
    for each in groups:
        shared = shared.to(dist.distributed_c10d._get_object_coll_device(each))
        dist.broadcast(shared, group=each, group_src=0)
    return Seat(bytes(shared.tolist()).hex(), ranks.index(dist.get_rank()), len(ranks))


class Crew:
    """Each rank sends rank 0 a note for each version. With the last of those, `decide` is called there.

    A rank that has left has None for a note.
    """

    def __init__(self, decide: Callable[[list[Any]], None], obey: Callable[[Any], None]) -> None:
        self._decide, self._obey = decide, obey
        self._seat: Seat | None = None  # once it is in the pool
        self._group: Group | None = None
        self._early: list[Any] | None = []  # this rank's notes, until the ranks have met
        self._notes: list[collections.deque[Any]] = []
        self._left: set[int] = set()
        self._dismissed = asyncio.Event()

    async def run(self, pool: Pool, seat: Seat, lead: Callable[[], None]) -> None:
        """Meet the other ranks, and hear them until one is lost, which raises. Rank 0 first calls `lead`."""
        self._seat, self._notes = seat, [collections.deque() for _ in range(seat.size)]
        if seat.size > 1:
            self._group = await pool.group([(await pool.wait_for(role))[-1] for role in seat.roles_of_crew()])
        try:
            async with tasks() as scope:
                for rank in [0] if seat.rank else range(1, seat.size):
                    scope.start(self._hear(rank))
                if seat.rank == 0:
                    lead()
                early, self._early = self._early or [], None
                for note in early:
                    self.note(note)
                await asyncio.Future()
        finally:
            if self._group:
                await self._group.close(timeout=_GOODBYE_TIMEOUT)  # so that the last orders arrive

    def describe_late(self) -> str:
        if self._seat is None:
            return "it had not reached the pool's store"
        late = [rank for rank, notes in enumerate(self._notes) if not notes]
        if self._early is not None:
            return "some rank had not called pool.publisher(), or was not in this pool"
        return (
            f"{'some rank, which rank 0 can name,' if self._seat.rank else name_ranks(late)} had not called publish()"
        )

    def note(self, note: Any) -> None:
        if self._early is not None:
            self._early.append(note)
        elif self._seat and self._seat.rank:
            self._send(note, 0)
        else:
            self._collect(0, note)

    def order(self, order: Any) -> None:
        for rank in range(1, len(self._notes)):
            if rank not in self._left:
                self._send(order, rank)
        self._obey(order)

    async def leave(self) -> None:
        """Have rank 0 go on without this one, which lets the others still wait for the subscribers."""
        if self._early is None and self._seat and self._seat.rank:
            self._send(None, 0)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._dismissed.wait(), _GOODBYE_TIMEOUT)

    async def _hear(self, rank: int) -> None:
        assert self._group is not None
        while (message := await self._group.recv_object(rank, timeout=None)) is not None:
            self._obey(message) if rank == 0 else self._collect(rank, message)
        if rank == 0:
            return self._dismissed.set()
        self._left.add(rank)
        self._send(None, rank)
        self._decide_if_complete()

    def _send(self, message: Any, rank: int) -> None:
        assert self._group is not None
        with contextlib.suppress(RuntimeError):  # it is closing
            self._group.send_object(message, rank, timeout=None).add_done_callback(ignore_outcome)

    def _collect(self, rank: int, note: Any) -> None:
        self._notes[rank].append(note)
        self._decide_if_complete()

    def _decide_if_complete(self) -> None:
        while all(notes or rank in self._left for rank, notes in enumerate(self._notes)):
            self._decide([notes.popleft() if notes else None for notes in self._notes])
