import asyncio
import re
import signal
from pathlib import Path

import aiohttp
from processes import finish, line, scripts

EXAMPLE = Path(__file__).parents[2] / "examples/async_rl.py"


def start(port, ranks, *arguments):
    return scripts("", 4, port, ranks=ranks, wrap=lambda _, python, *__: [python, "-u", EXAMPLE, *arguments])


async def learns(worker, updates=30):
    """Waits until the worker answers with weights that are so many updates newer, and returns what it then does."""
    if not hasattr(worker, "url"):
        worker.url = f"http://127.0.0.1:{(await line(worker)).split()[-1]}/act"
    async with aiohttp.ClientSession() as session:
        versions = []
        while not versions or versions[-1] < versions[0] + updates:
            async with session.get(worker.url, params={"observation": "0, 0, 0.1, 0.5"}) as response:
                versions.append((answer := await response.json())["version"])
            await asyncio.sleep(0.02)
    return answer["push"]


async def test_the_trainer_learns_while_workers_freeze_die_leave_and_come(port):
    endless = "--updates", "1000000000", "--peer-timeout", "1000"  # so that a rank which waited for another would hang
    async with start(port, range(4), *endless) as (trainer, frozen, second, third):
        assert await learns(frozen, 100) == "right"
        frozen.send_signal(signal.SIGSTOP)
        await asyncio.gather(learns(second), learns(third))
        frozen.kill()
        second.kill()
        await learns(third)
        third.terminate()
        async with start(port, [2], *endless) as (newcomer,):
            assert await learns(newcomer) == "right" and trainer.returncode is None


async def test_it_ends_on_every_rank_with_the_pole_up(port):
    async with start(port, range(4), "--updates", "300") as processes:
        outputs = [await finish(process) for process in processes]
    assert max(map(int, re.findall(r"stays up for (\d+)", outputs[0]))) > 150 and "Traceback" not in "".join(outputs)
