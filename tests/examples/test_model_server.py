"""examples/model_server.py under a real uvicorn, with a real client."""

import asyncio
import contextlib
import itertools
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import aiohttp
import pytest
from control_support import reserve_port

pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPTS = [
    f"{start} {rest}" for start in ("The ship", "A dog", "Why", "In May") for rest in ("came", "is not", "and I")
]
TOKENS = 3


def answers_of(name):
    """What the whole model says in one process."""
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.GPT2LMHeadModel.from_pretrained(name),
    )
    answers = {}
    for prompt in PROMPTS:
        ids = tokenizer(prompt, add_special_tokens=False).input_ids
        for _ in range(TOKENS):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        answers[prompt] = ids[-TOKENS:]
    assert len(set(map(tuple, answers.values()))) > len(PROMPTS) // 2  # or a mix-up of requests would not show
    return answers


@contextlib.asynccontextmanager
async def running(*arguments, **env):
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, env={**os.environ, **env})
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


class Client:
    def __init__(self, session, answers):
        self.session, self.answers, self.times = session, answers, []

    async def get(self, path, **params):
        async with self.session.get(path, params=params) as response:
            return response.status, await response.json()

    async def health(self, condition=lambda health: True):
        async with asyncio.timeout(200):
            while True:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    status, health = await self.get("/health")
                    if status == 200 and condition(health):
                        return health
                await asyncio.sleep(0.05)

    async def ask(self, number):
        prompt, started = PROMPTS[number % len(PROMPTS)], time.monotonic()
        status, answer = await self.get("/generate", prompt=prompt, tokens=TOKENS, deadline=200)
        assert (status, answer["tokens"]) == (200, self.answers[prompt])
        self.times.append(time.monotonic() - started)

    async def give_up(self, number):
        """Ask for ten times as much, and stop on the way: by a deadline, or by hanging up.

        If the answer comes first, ask again with half the patience, so that no server is too fast for this.
        """
        patience, request = 5 * statistics.median(self.times[-30:] or [0.01]), {"prompt": "A", "tokens": 10 * TOKENS}
        deadline_ends_it = bool(number % 20)
        while True:
            try:
                async with asyncio.timeout(None if deadline_ends_it else patience):
                    status, _ = await self.get("/generate", **request, deadline=patience if deadline_ends_it else 600)
            except TimeoutError:
                return
            if deadline_ends_it and status == 504:
                return
            assert status == 200
            patience /= 2

    async def load(self, numbers, at_once=32, give_up_every=None):
        async def keep_asking(numbers):
            for number in numbers:
                is_impatient = give_up_every and number % give_up_every == 0
                await (self.give_up(number) if is_impatient else self.ask(number))

        await asyncio.gather(*map(keep_asking, itertools.repeat(iter(numbers), at_once)))


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("model", ["tiny", pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow)])
async def test_requests_that_are_given_up_break_nothing_and_a_killed_follower_is_replaced(model, tiny_model, port):
    model = tiny_model if model == "tiny" else model
    command = "-m", "aiocoll", "run", "-n", "2", "--max-restarts", "1", EXAMPLES / "model_server.py"
    async with (
        running(*command, MODEL=model, PORT=str(port)),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):
        client = Client(session, answers_of(model))
        before = await client.health()
        await client.load(range(2000), give_up_every=10)
        after = await client.health(lambda health: not health["calls_pending"])
        assert after["calls_failed"] and (after["pids"], after["groups_formed"]) == (before["pids"], 1)

        async def kill_the_follower():
            await client.health(lambda health: health["calls_started"] > after["calls_started"] + 100)
            os.kill(before["pids"][1], signal.SIGKILL)
            return await client.health(lambda health: before["pids"][1] not in health["pids"])

        replaced = asyncio.create_task(kill_the_follower())
        await client.load(itertools.takewhile(lambda _: not replaced.done(), itertools.count()))
        assert (await replaced)["groups_formed"] == 2
        for bad in ({"prompt": ""}, {"prompt": "a", "tokens": 5000}, {"prompt": "a", "deadline": "nan"}):
            assert (await client.get("/generate", **bad))[0] == 422


async def test_each_of_uvicorns_workers_has_a_group_with_the_same_follower(tiny_model, port):
    with reserve_port() as store:
        env = {"MODEL": tiny_model, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.getsockname()[1])}
        uvicorn = "-m", "uvicorn", "--app-dir", EXAMPLES, "model_server:app", "--port", str(port), "--workers", "2"
        async with (
            running(EXAMPLES / "model_server.py", **env) as follower,
            running(*uvicorn, "--no-access-log", "--timeout-worker-healthcheck", "200", **env),
            aiohttp.ClientSession(
                f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(force_close=True)
            ) as session,
        ):
            client, groups = Client(session, answers_of(tiny_model)), set()
            await client.health()
            while len(groups) < 2:
                groups |= {tuple(each["pids"]) for each in await asyncio.gather(*(client.health() for _ in range(8)))}
            assert {pids[1] for pids in groups} == {follower.pid}
            await client.load(range(100))
