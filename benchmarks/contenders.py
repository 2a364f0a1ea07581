"""One face on every library, and one way of timing them. Each library is imported only by its own ranks."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Call = Callable[[], Any]
BATCHES = 5


@dataclass
class Contender:
    group: Any  # the library's own
    rank: int
    size: int
    calls: Callable[[Any, Any], dict[str, Callable[..., Any]]]  # each collective, bound to an input and an output
    awaited: bool
    threaded: bool = False
    empty: Callable[..., Any] = np.empty

    def bind(self, collective: str, x: Any, out: Any = None) -> Call:
        call = self.calls(x, out)[collective]
        if collective == "broadcast":
            # The root moves on each time, so that it cannot run ahead of delivery by filling a queue.
            send, root, size = call, -1, self.size

            def call() -> Any:
                nonlocal root
                root = (root + 1) % size
                return send(root)

        return (lambda: asyncio.to_thread(call)) if self.threaded else call

    async def repeat(self, call: Call, times: int = 1) -> float:
        """Seconds a call on this rank, each finished before the next starts."""
        start = time.perf_counter()
        if self.awaited:
            for _ in range(times):
                await call()
        else:
            for _ in range(times):
                call()
        return (time.perf_counter() - start) / times

    async def mean(self, value: float = 0.0) -> float:
        """The same figure on every rank, so also a barrier."""
        x = np.array([value], np.float64)
        await self.repeat(self.bind("all_reduce", x))
        return float(x[0]) / self.size

    async def fitting(self, call: Call, seconds: float) -> int:
        """How many calls take about this long. Also warms them up."""
        await self.mean()
        times = 1
        while (each := await self.mean(await self.repeat(call, times))) * times < seconds / 10:
            times *= 4
        return max(1, int(seconds / each))

    async def batches(self, call: Call, seconds: float) -> list[float]:
        """Seconds a call in each batch. Calls that outlast a batch get fewer batches."""
        times, found = await self.fitting(call, seconds), []
        for _ in range(BATCHES if times > 1 else 3):
            await self.mean()
            found.append(await self.repeat(call, times))
        return found


@contextlib.asynccontextmanager
async def enter(name: str) -> AsyncIterator[Contender]:
    library, threaded = name.partition("-")[0], name.endswith("-await")
    if library == "aiocoll":
        import aiocoll

        options = {"encrypt": True, "token": "benchmark"} if "tls" in name else {}
        async with aiocoll.init(transport="tcp" if "tcp" in name else "auto", **options) as group:
            empty = group.empty if "shared" in name else np.empty
            yield Contender(
                group, group.rank, group.size, lambda x, out: _aiocoll(group, x, out), awaited=True, empty=empty
            )
    elif library == "gloo":
        import torch.distributed as dist

        dist.init_process_group("gloo")
        yield Contender(dist, dist.get_rank(), dist.get_world_size(), _gloo, threaded, threaded)
        dist.destroy_process_group()
    else:
        from mpi4py import MPI

        if ("MPICH" in MPI.get_vendor()[0]) != (library == "mpich"):
            raise RuntimeError(f"{name} would measure {MPI.get_vendor()[0]}, which this mpi4py uses")
        yield Contender(MPI.COMM_WORLD, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, _mpi, threaded, threaded)


def _aiocoll(group: Any, x: Any, out: Any) -> dict[str, Callable[..., Any]]:
    return {
        "all_reduce": lambda: group.all_reduce(x),
        "broadcast": lambda root: group.broadcast(x, root),
        "all_gather": lambda: group.all_gather(x, out=out),
        "reduce_scatter": lambda: group.reduce_scatter(x, out=out),
        "all_to_all": lambda: group.all_to_all(x, out=out),
    }


def _gloo(x: Any, out: Any) -> dict[str, Callable[..., Any]]:
    import torch
    import torch.distributed as dist

    x, out = torch.from_numpy(x), None if out is None else torch.from_numpy(out)
    # Newer releases rename these two, and warn on each use of the old names.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return {
        "all_reduce": lambda: dist.all_reduce(x),
        "broadcast": lambda root: dist.broadcast(x, root),
        "all_gather": lambda: all_gather(out, x),
        "reduce_scatter": lambda: reduce_scatter(out, x),
        "all_to_all": lambda: dist.all_to_all_single(out, x),
    }


def _mpi(x: Any, out: Any) -> dict[str, Callable[..., Any]]:
    from mpi4py import MPI

    world, in_place = MPI.COMM_WORLD, MPI.IN_PLACE
    return {
        "all_reduce": lambda: world.Allreduce(in_place, x),
        "broadcast": lambda root: world.Bcast(x, root),
        "all_gather": lambda: world.Allgather(x, out),
        "reduce_scatter": lambda: world.Reduce_scatter_block(x, out),
        "all_to_all": lambda: world.Alltoall(x, out),
    }
