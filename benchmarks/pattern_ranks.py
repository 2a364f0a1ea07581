"""What each rank of patterns.py does. A pattern has a turn for each library, written as that one's users would."""

import time
from typing import Any

import numpy as np
from contenders import enter
from turns import requests

WIDTH = 64


class Pattern:
    lateness = 0.0  # for which the ranks compute, one in each turn
    turns = 200

    def __init__(self, group: Any, rank: int, size: int) -> None:
        self.group, self.rank, self.size = group, rank, size
        self.before, self.after = (rank - 1) % size, (rank + 1) % size
        self.x = self.make()

    def make(self) -> Any:
        return None

    def ours(self, turn: int) -> Any:
        """Return what to await."""
        raise NotImplementedError

    def theirs(self, turn: int) -> Any:
        raise NotImplementedError

    def is_right(self, result: Any) -> bool:
        """Judge the first turn."""
        raise NotImplementedError


class Reduction(Pattern):
    """A layer's activations. A maximum can be repeated without overflowing."""

    def make(self) -> Any:
        if not hasattr(self.group, "all_reduce"):
            from mpi4py import MPI

            self.in_place, self.maximum = MPI.IN_PLACE, MPI.MAX
        return np.full(WIDTH * WIDTH, self.rank, np.float32)

    def ours(self, turn: int) -> Any:
        return self.group.all_reduce(self.x, "max")

    def theirs(self, turn: int) -> Any:
        self.group.Allreduce(self.in_place, self.x, self.maximum)

    def is_right(self, result: Any) -> bool:
        return bool(self.x[0] == self.size - 1)


def late(seconds: float) -> type[Pattern]:
    return type("Late", (Reduction,), {"lateness": seconds, "turns": min(200, round(0.12 / seconds))})


class NewLengths(Reduction):
    def ours(self, turn: int) -> Any:
        return self.group.all_reduce(self.x[: turn + 1], "max")

    def theirs(self, turn: int) -> Any:
        self.group.Allreduce(self.in_place, self.x[: turn + 1], self.maximum)


class Strided(Reduction):
    def ours(self, turn: int) -> Any:
        return self.group.all_reduce(self.x[::WIDTH], "max")

    def theirs(self, turn: int) -> Any:
        column = self.x[::WIDTH].copy()
        self.group.Allreduce(self.in_place, column, self.maximum)
        self.x[::WIDTH] = column


class Experts(Pattern):
    """Each rank routes rows to each other, which has to be told how many."""

    def make(self) -> Any:
        self.routes = list(np.random.default_rng(self.rank).integers(1, WIDTH, (1009, self.size)))
        return np.full((WIDTH * self.size, WIDTH), self.rank, np.float32)

    async def ours(self, turn: int) -> Any:
        sent = self.routes[turn % len(self.routes)]
        return await self.group.all_to_all(
            self.x[: sent.sum()], send_counts=sent, recv_counts=await self.group.all_to_all(sent)
        )

    def theirs(self, turn: int) -> Any:
        sent = self.routes[turn % len(self.routes)]
        self.group.Alltoall(sent, coming := np.empty_like(sent))
        rows = np.empty((coming.sum(), WIDTH), np.float32)
        self.group.Alltoallv((self.x[: sent.sum()], sent * WIDTH), (rows, coming * WIDTH))
        return rows

    def is_right(self, result: Any) -> bool:
        return bool(np.array_equal(np.unique(result), range(self.size)))


class Objects(Pattern):
    def ours(self, turn: int) -> Any:
        return self.group.all_gather_object({"turn": turn, "score": self.rank / 2})

    def theirs(self, turn: int) -> Any:
        return self.group.allgather({"turn": turn, "score": self.rank / 2})

    def is_right(self, result: Any) -> bool:
        return bool(result == [{"turn": 0, "score": rank / 2} for rank in range(self.size)])


class PingPong(Pattern):
    """The even ranks send to the odd, and then the odd to the even."""

    def make(self) -> Any:
        self.partner = min(self.rank ^ 1, self.size - 1)
        return np.array([float(self.rank)])

    def ours(self, turn: int) -> Any:
        return (self.group.recv if (self.rank + turn) % 2 else self.group.send)(self.x, self.partner)

    def theirs(self, turn: int) -> Any:
        (self.group.Recv if (self.rank + turn) % 2 else self.group.Send)(self.x, self.partner)

    def is_right(self, result: Any) -> bool:
        return bool(self.x[0] == self.rank & ~1)


class Halo(Pattern):
    """Each rank posts its receives, and then sends its edge to both neighbours."""

    def make(self) -> Any:
        self.left, self.right = np.empty((2, 512))
        return np.full(512, float(self.rank))

    def _post(self, receive: Any, send: Any) -> list[Any]:
        receives = [receive(self.left, self.before, 0), receive(self.right, self.after, 1)]
        return [*receives, send(self.x, self.after, 0), send(self.x, self.before, 1)]

    async def ours(self, turn: int) -> Any:
        for work in self._post(self.group.recv, self.group.send):
            await work

    def theirs(self, turn: int) -> Any:
        posted = self._post(self.group.Irecv, self.group.Isend)
        posted[0].Waitall(posted)

    def is_right(self, result: Any) -> bool:
        return bool((self.left == self.before).all() and (self.right == self.after).all())


PATTERNS: dict[str, type[Pattern]] = {
    "late-0": Reduction,
    "late-100us": late(100e-6),
    "late-500us": late(500e-6),
    "late-3ms": late(3e-3),
    "new-lengths": NewLengths,
    "strided": Strided,
    "experts": Experts,
    "objects": Objects,
    "ping-pong": PingPong,
    "halo": Halo,
}


async def take_turns(name: str, path: str) -> None:
    """Each request names a pattern. The answer is a batch's seconds for a turn."""
    async with enter(name) as we:
        if we.size % 2:
            raise ValueError("the ranks play ping-pong in pairs, so their number must be even")
        pattern: Any = None
        for (chosen,), answer in requests(path):
            if type(pattern) is not PATTERNS[chosen]:
                pattern = PATTERNS[chosen](we.group, we.rank, we.size)
                if not pattern.is_right(await pattern.ours(0) if we.awaited else pattern.theirs(0)):
                    raise RuntimeError(f"{name} gave a wrong result in {chosen}")
                await _batch(pattern, 1, we.awaited)
                first = 1
            first += pattern.turns
            await we.mean()
            answer(await _batch(pattern, first, we.awaited))


async def _batch(pattern: Pattern, first: int, awaited: bool) -> float:
    lateness, started = pattern.lateness, time.perf_counter()
    for turn in range(first, first + pattern.turns):
        if lateness and turn % pattern.size == pattern.rank:
            ready = time.perf_counter() + lateness
            while time.perf_counter() < ready:
                pass
        await pattern.ours(turn) if awaited else pattern.theirs(turn)
    return (time.perf_counter() - started) / pattern.turns - lateness
