"""A nearest-neighbour service over an index that is sharded across ranks, and outlives the death of any one.

    aiocoll run -n 4 --max-restarts 1 examples/sharded_service.py --port 8080
    curl 'localhost:8080/search?q=1,2,3,4,5,6,7,8&deadline=0.5'
    curl localhost:8080/health        # lists the pids: kill one, and search again

Handlers never call a collective, since cancelling one breaks the group. They queue a query and await a plain future,
which a deadline or a client that hangs up can cancel harmlessly. One task on each rank makes all the calls.
"""

import argparse
import asyncio
import contextlib
import os
import time
from typing import NamedTuple

import numpy as np
from aiohttp import web
from numpy.typing import NDArray

import aiocoll

ROWS, WIDTH, NEAREST = 20_000, 8, 5
BATCH, BACKLOG = 64, 4096
ADMIT_EVERY = 0.5  # seconds; also keeps an idle service's workers from timing out

Array = NDArray[np.int64]


def load_rows(start: int, stop: int) -> Array:
    """Stands for reading part of a file that every rank can reach."""
    return np.random.default_rng(0).integers(0, 256, (ROWS, WIDTH))[start:stop].copy()


class Shard:
    """Cut for one group, so that its ranks together always hold every row and no answer is partial."""

    def __init__(self, rank: int, size: int) -> None:
        self.ids = np.arange(ROWS * rank // size, ROWS * (rank + 1) // size)
        self.rows = load_rows(self.ids[0], self.ids[-1] + 1)

    def search(self, vectors: Array) -> Array:
        """Each vector's best hits, as `squared distance * ROWS + id`: one number that sorts, and breaks ties."""
        distances = (vectors**2).sum(1)[:, None] - 2 * vectors @ self.rows.T + (self.rows**2).sum(1)
        return np.partition(distances * ROWS + self.ids, NEAREST - 1)[:, :NEAREST].copy()


class Query(NamedTuple):
    vector: list[int]
    hits: asyncio.Future[list[int]]


class Service:
    def __init__(self, group: aiocoll.Group, host: str, port: int) -> None:
        self.group, self.host, self.port = group, host, port
        self.queue: asyncio.Queue[Query] = asyncio.Queue(BACKLOG)
        self.batch: list[Query] = []  # kept until answered, so that the next group tries it again
        app = web.Application()
        app.add_routes([web.get("/search", self.search), web.get("/health", self.health)])
        self.runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)

    async def search(self, request: web.Request) -> web.Response:
        try:
            vector = [int(part) for part in request.query.get("q", "").split(",")]
            deadline = float(request.query.get("deadline", 5))
        except ValueError:
            vector, deadline = [], 0
        if len(vector) != WIDTH or not all(0 <= x < 256 for x in vector) or not 0 < deadline <= 60:
            return refuse(400, f"q must be {WIDTH} integers from 0 to 255, and deadline from 0 to 60 seconds")
        query = Query(vector, asyncio.get_running_loop().create_future())
        try:
            self.queue.put_nowait(query)
            hits = await asyncio.wait_for(query.hits, deadline)
        except asyncio.QueueFull:
            return refuse(503, "too many queries are waiting")
        except TimeoutError:
            return refuse(504, "the deadline passed")
        return web.json_response({"ids": [hit % ROWS for hit in hits], "distances": [hit // ROWS for hit in hits]})

    async def health(self, request: web.Request) -> web.Response:
        pids, searching = [member.pid for member in self.group.members], sum(not q.hits.done() for q in self.batch)
        return web.json_response({"pids": pids, "searching": searching, **self.group.stats()})

    async def run(self) -> None:
        await self.runner.setup()
        try:
            while True:
                try:
                    self.group = await self.serve(self.group)
                except aiocoll.GroupError as error:
                    print(f"recovering: {error}")
                    self.group = await self.group.recover()
        finally:
            await self.runner.cleanup()

    async def serve(self, group: aiocoll.Group) -> aiocoll.Group:
        """Answer batches until a newcomer makes a larger group, and return that."""
        shard = await asyncio.to_thread(Shard, group.rank, group.size)
        if group.rank == 0 and not self.runner.sites:  # at the start, or in place of a rank 0 that died
            await web.TCPSite(self.runner, self.host, self.port, backlog=BACKLOG).start()
            print(f"listening on port {self.runner.addresses[0][1]}")
        admit_at = time.monotonic() + ADMIT_EVERY
        while True:
            order = None
            if group.rank == 0:
                await self.fill_batch()
                order = [query.vector for query in self.batch], time.monotonic() > admit_at
            vectors, admit = await group.broadcast_object(order)
            if vectors:
                hits = await group.gather(await asyncio.to_thread(shard.search, np.array(vectors)))
                if group.rank == 0:
                    self.answer(np.sort(np.hstack(hits))[:, :NEAREST])
            if admit:
                admit_at = time.monotonic() + ADMIT_EVERY
                if (larger := await group.admit()) is not group:
                    return larger

    async def fill_batch(self) -> None:
        if not self.batch:
            with contextlib.suppress(TimeoutError):
                self.batch.append(await asyncio.wait_for(self.queue.get(), ADMIT_EVERY))
        while len(self.batch) < BATCH and not self.queue.empty():
            self.batch.append(self.queue.get_nowait())
        self.batch = [query for query in self.batch if not query.hits.done()]

    def answer(self, best: Array) -> None:
        for query, hits in zip(self.batch, best.tolist(), strict=True):
            if not query.hits.done():  # else its client has gone, or its deadline has passed
                query.hits.set_result(hits)
        self.batch = []


def refuse(status: int, why: str) -> web.Response:
    return web.json_response({"error": why}, status=status)


async def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a sharded index over HTTP.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    enter = aiocoll.join if os.environ.get("AIOCOLL_JOIN") else aiocoll.init
    async with enter(op_timeout=30, peer_timeout=10) as group:  # closing it closes its successors too
        await Service(group, args.host, args.port).run()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        aiocoll.run(main())
