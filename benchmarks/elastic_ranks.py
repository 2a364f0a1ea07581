"""What each rank of elastic.py does."""

import contextlib
import itertools
import os
import signal
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import torch

WARM_UP, AFTER_KILL = 20, 20
X, Y = torch.randn(8, 16), torch.randn(8, 1)


async def train(contender: str, steps: int, lighthouse: str | None = None) -> list[float]:
    """The median step of the whole job, and the longest once its last rank is killed."""
    size, times = int(os.environ["WORLD_SIZE"]), []
    victim = int(os.environ["RANK"]) == size - 1
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    commits = with_torchft(model, optimizer, lighthouse) if lighthouse else with_aiocoll(model, optimizer, contender)
    shrunk = 0
    async for ranks in commits:
        if ranks == size or len(times) > WARM_UP:  # torchft starts before all have come
            times.append(time.perf_counter())
            shrunk += ranks < size
        if victim and len(times) == WARM_UP + steps:
            os.kill(os.getpid(), signal.SIGKILL)
        if shrunk == AFTER_KILL:
            break
    await commits.aclose()
    gaps = [after - before for before, after in itertools.pairwise(times[WARM_UP:])]
    return [statistics.median(gaps[:-AFTER_KILL]), max(gaps[-AFTER_KILL - 1 :])]


async def with_aiocoll(model: torch.nn.Module, optimizer: torch.optim.Optimizer, contender: str) -> AsyncIterator[int]:
    import aiocoll.torch

    state, transport = {"model": model, "optimizer": optimizer}, "tcp" if "tcp" in contender else "auto"
    async with (
        aiocoll.elastic(state, transport=transport) as job,
        aiocoll.torch.average_gradients(job, model.parameters()) as gradients,
    ):
        async for step in job.steps():
            async with step as group:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(X), Y).backward()
                await gradients.wait()
            if step.committed:
                optimizer.step()
                yield group.size


@contextlib.contextmanager
def torchft_manager(model: torch.nn.Module, optimizer: torch.optim.Optimizer, lighthouse: str) -> Iterator[Any]:
    import torchft

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=int(os.environ["WORLD_SIZE"]) - 1,
        replica_id=f"replica{os.environ['RANK']}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        hostname="127.0.0.1",
    )
    try:
        yield manager
    finally:
        manager.shutdown(wait=False)


async def with_torchft(model: torch.nn.Module, optimizer: torch.optim.Optimizer, lighthouse: str) -> AsyncIterator[int]:
    import torchft

    with torchft_manager(model, optimizer, lighthouse) as manager:
        replica, wrapped = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, optimizer)
        while True:
            before = manager.current_step()
            wrapped.zero_grad()
            torch.nn.functional.mse_loss(replica(X), Y).backward()
            wrapped.step()
            if manager.current_step() > before:
                yield manager.num_participants()
