"""A publisher's ranks. Rank 0 gives orders, and all follow them in one order, so they always serve the same version."""

import asyncio
import collections
import concurrent.futures
import secrets
import sys
from collections.abc import Callable
from typing import Any

from .._api.group import Group
from .._base.values import name_ranks
from .chain import Seat
from .concurrency import tasks
from .links import ignore_outcome
from .topic import Pool

_ID_BYTES = 8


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
    """Each rank sends rank 0 a note for each version. With the last of those, `decide` is called there."""

    def __init__(self, seat: Seat, decide: Callable[[list[Any]], None], obey: Callable[[Any], None]) -> None:
        self._seat, self._decide, self._obey = seat, decide, obey
        self._notes: list[collections.deque[Any]] = [collections.deque() for _ in range(seat.size)]
        self._group: Group | None = None

    async def form(self, pool: Pool) -> None:
        if self._seat.size > 1:
            self._group = await pool.group([(await pool.wait_for(role))[-1] for role in self._seat.roles_of_crew()])

    async def listen(self) -> None:
        """Hear the other ranks until one is lost, which raises."""

        async def hear(group: Group, rank: int) -> None:
            while True:
                message = await group.recv_object(rank, timeout=None)
                self._obey(message) if rank == 0 else self._collect(rank, message)

        if self._group:
            async with tasks() as listeners:
                for rank in [0] if self._seat.rank else range(1, self._seat.size):
                    listeners.start(hear(self._group, rank))

    def describe_late(self) -> str:
        late = [rank for rank, notes in enumerate(self._notes) if not notes]
        return (
            f"{'some rank, which rank 0 can name,' if self._seat.rank else name_ranks(late)} had not called publish()"
        )

    def note(self, note: Any) -> None:
        self._send(note, 0) if self._seat.rank else self._collect(0, note)

    def order(self, order: Any) -> None:
        for rank in range(1, self._seat.size):
            self._send(order, rank)
        self._obey(order)

    def _send(self, message: Any, rank: int) -> None:
        assert self._group is not None
        self._group.send_object(message, rank, timeout=None).add_done_callback(ignore_outcome)

    def _collect(self, rank: int, note: Any) -> None:
        self._notes[rank].append(note)
        if all(self._notes):
            self._decide([notes.popleft() for notes in self._notes])
