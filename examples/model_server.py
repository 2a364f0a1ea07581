"""Serves the model of tensor_parallel.py from FastAPI. Requests share one group, and a follower that dies is replaced.

    pip install ".[serve]"
    aiocoll run -n 2 --max-restarts inf examples/model_server.py
    curl 'localhost:8000/generate?prompt=The+ship+came+in+at&tokens=20&deadline=10'
    curl localhost:8000/health        # lists the pids: kill a follower, and ask again

Or start the processes yourself, each with the same MASTER_ADDR and MASTER_PORT:

    python examples/model_server.py
    uvicorn --app-dir examples model_server:app --workers 2

The variables MODEL, FOLLOWERS and PORT change the defaults.
"""

import asyncio
import contextlib
import functools
import itertools
import os
from collections.abc import AsyncIterator, Coroutine
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request
from tensor_parallel import Shard
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel

import aiocoll

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")
FOLLOWERS = int(os.environ.get("FOLLOWERS") or int(os.environ.get("WORLD_SIZE", 2)) - 1)
ORDERS = "orders"  # the key under which the front starts requests


@functools.lru_cache(1)
def load_shard(rank: int, size: int) -> Shard:
    return Shard(GPT2LMHeadModel.from_pretrained(MODEL), rank, size)


def generate_in(group: aiocoll.Group, key: int, prompt: list[int], count: int) -> Coroutine[Any, Any, list[int]]:
    return load_shard(group.rank, group.size).generate(prompt, count, functools.partial(group.all_reduce, key=key))


class Front:
    """Keeps a group with the followers, and runs each request in that."""

    def __init__(self, pool: aiocoll.Pool) -> None:
        self.pool, self.keys, self.groups_formed = pool, itertools.count(), 0
        self.tokenizer, self.longest = (
            AutoTokenizer.from_pretrained(MODEL),
            AutoConfig.from_pretrained(MODEL).n_positions,
        )
        self.group: aiocoll.Group | None = None
        self.has_group = asyncio.Event()

    async def keep_group(self) -> None:
        while True:
            with contextlib.suppress(aiocoll.GroupError, TimeoutError):
                followers = (await self.pool.wait_for("follower", FOLLOWERS))[:FOLLOWERS]
                members = [self.pool.me, *followers]
                await asyncio.gather(*(self.pool.send(members, follower) for follower in followers))
                async with self.pool.group(members) as self.group:
                    self.groups_formed += 1
                    self.has_group.set()
                    print(f"the group broke: {await self.group.wait_broken()}")
                    self.has_group.clear()
            await asyncio.sleep(0.1)

    async def generate(self, prompt: list[int], count: int) -> list[int]:
        while await self.has_group.wait():
            group, key = self.group, next(self.keys)
            try:
                # Not awaited, so that a request is always given up in a call of its own, which the followers hear of.
                group.broadcast_object((key, prompt, count), key=ORDERS).add_done_callback(aiocoll.Work.exception)
                return await generate_in(group, key, prompt, count)
            except aiocoll.GroupError:
                if group is self.group:
                    self.has_group.clear()


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Front]]:
    load_shard(0, 1 + FOLLOWERS)
    async with aiocoll.pool(role="front") as pool:
        keeping = asyncio.create_task((front := Front(pool)).keep_group())
        yield {"front": front}
        keeping.cancel()


app = FastAPI(lifespan=lifespan)


@app.get("/generate")
async def generate(
    request: Request,
    prompt: str,
    tokens: Annotated[int, Query(ge=1)] = 20,
    deadline: Annotated[float, Query(gt=0, le=600)] = 30,
) -> dict[str, Any]:
    async def until_client_leaves() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        limit.reschedule(0)  # FastAPI would let the handler run on

    front = request.state.front
    ids = front.tokenizer(prompt, add_special_tokens=False).input_ids
    if not ids or len(ids) + tokens > front.longest:
        raise HTTPException(422, f"the prompt must not be empty, and with the new tokens at most {front.longest} long")
    try:
        async with asyncio.timeout(deadline) as limit:
            watching = asyncio.create_task(until_client_leaves())
            new = await front.generate(ids, tokens)
    except TimeoutError:
        raise HTTPException(504, "the deadline passed") from None
    finally:
        watching.cancel()
    return {"text": front.tokenizer.decode(new), "tokens": new}


@app.get("/health")
async def health(request: Request) -> dict[str, Any]:
    front = request.state.front
    if not front.has_group.is_set():
        raise HTTPException(503, "waiting for followers")
    pids = [member.pid for member in front.group.members]
    return {"pids": pids, "groups_formed": front.groups_formed, **front.group.stats()}


async def follow(pool: aiocoll.Pool, members: list[aiocoll.Member]) -> None:
    """Do one front's requests, until its group breaks."""

    async def take_part(key: int, prompt: list[int], count: int) -> None:
        with contextlib.suppress(aiocoll.AbandonedError, TimeoutError):
            await generate_in(group, key, prompt, count)

    try:
        async with pool.group(members) as group, asyncio.TaskGroup() as tasks:
            while True:
                with contextlib.suppress(aiocoll.AbandonedError):
                    tasks.create_task(take_part(*await group.broadcast_object(None, key=ORDERS, timeout=None)))
    except* (aiocoll.GroupError, TimeoutError):
        pass  # the front makes the next


async def follower() -> None:
    async with aiocoll.pool(role="follower") as pool, asyncio.TaskGroup() as tasks:
        while True:
            _, members = await pool.recv()
            tasks.create_task(follow(pool, members))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        if os.environ.get("RANK") == "0":
            uvicorn.run(app, port=int(os.environ.get("PORT", 8000)), access_log=False)
        else:
            aiocoll.run(follower())
