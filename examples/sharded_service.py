"""A nearest-neighbour service over an index that is sharded across ranks, and outlives the death of any one.

    aiocoll run -n 4 --max-restarts 1 examples/sharded_service.py --port 8080
    curl 'localhost:8080/search?q=1,2,3,4,5,6,7,8&deadline=0.5'
    curl localhost:8080/health        # lists the pids: kill one, and search again

Each query makes its own collectives, under its own key. So a deadline, or a client that hangs up, just cancels them.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import os

import numpy as np
from aiohttp import web

import aiocoll

ROWS, WIDTH, NEAREST = 20_000, 8, 5
LONGEST_DEADLINE, ADMIT_EVERY = 60, 0.5  # seconds


@functools.lru_cache(1)
def load_shard(rank: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Stands for reading part of a file. It is cut for each group, so that no answer is partial."""
    ids = np.arange(ROWS * rank // size, ROWS * (rank + 1) // size)
    return ids, np.random.default_rng(0).integers(0, 256, (ROWS, WIDTH))[ids]


def gather_hits(group: aiocoll.Group, key: int, vector: list[int]) -> aiocoll.Work:
    """Give rank 0 each shard's best, as `squared distance * ROWS + id`: one number that sorts, and breaks ties."""
    ids, rows = load_shard(group.rank, group.size)
    hits = np.partition(((rows - vector) ** 2).sum(1) * ROWS + ids, NEAREST - 1)[:NEAREST]
    return group.gather(hits, key=key, timeout=LONGEST_DEADLINE)


class Service:
    def __init__(self, group: aiocoll.Group) -> None:
        self.group, self.keys = group, itertools.count()

    async def search(self, request: web.Request) -> web.Response:
        try:
            vector = [int(part) for part in request.query.get("q", "").split(",")]
            deadline = float(request.query.get("deadline", 5))
        except ValueError:
            vector, deadline = [], 0
        if len(vector) != WIDTH or not all(0 <= x < 256 for x in vector) or not 0 < deadline <= LONGEST_DEADLINE:
            error = f"q must be {WIDTH} integers from 0 to 255, and deadline from 0 to {LONGEST_DEADLINE} seconds"
            return web.json_response({"error": error}, status=400)
        try:
            hits = await asyncio.wait_for(self.nearest(vector), deadline)
        except TimeoutError:
            return web.json_response({"error": "the deadline passed"}, status=504)
        return web.json_response({"ids": (hits % ROWS).tolist(), "distances": (hits // ROWS).tolist()})

    async def nearest(self, vector: list[int]) -> np.ndarray:
        group, key = self.group, next(self.keys)
        while True:
            try:
                await group.broadcast_object((key, vector), key="queries")
                return np.sort(await gather_hits(group, key, vector), axis=None)[:NEAREST]
            except (aiocoll.GroupError, aiocoll.AbandonedError):  # the second if a follower has moved to a new group
                group = await group.recover()

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response({"pids": [member.pid for member in self.group.members], **self.group.stats()})

    async def follow(self, group: aiocoll.Group) -> None:
        with contextlib.suppress(aiocoll.GroupError):
            while group.rank:
                with contextlib.suppress(aiocoll.AbandonedError):
                    key, vector = await group.broadcast_object(None, key="queries", timeout=None)
                    gather_hits(group, key, vector).add_done_callback(aiocoll.Work.exception)  # rank 0 acts on those

    async def run(self, runner: web.AppRunner, host: str, port: int) -> None:
        while True:
            group = self.group
            if group.rank == 0 and not runner.sites:  # at the start, or in place of a rank 0 that died
                await web.TCPSite(runner, host, port, backlog=4096).start()
                print(f"listening on port {runner.addresses[0][1]}")
            following = asyncio.create_task(self.follow(group))
            try:
                while (larger := await group.admit()) is group:
                    await asyncio.sleep(ADMIT_EVERY)
                self.group = larger
            except aiocoll.GroupError as error:
                print(f"recovering: {error}")
                self.group = await group.recover()
            following.cancel()


async def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a sharded index over HTTP.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    enter = aiocoll.join if os.environ.get("AIOCOLL_JOIN") else aiocoll.init
    async with enter(op_timeout=30, peer_timeout=10) as group:  # closing it closes its successors too
        service, app = Service(group), web.Application()
        app.add_routes([web.get("/search", service.search), web.get("/health", service.health)])
        await (runner := web.AppRunner(app, handler_cancellation=True, access_log=None)).setup()
        await service.run(runner, args.host, args.port)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        aiocoll.run(main())
