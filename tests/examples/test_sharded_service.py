import asyncio
import json
import os
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from control_support import is_stopped

pytest.importorskip("aiohttp")

SCRIPT = Path(__file__).parents[2] / "examples" / "sharded_service.py"
INDEX = np.random.default_rng(0).integers(0, 256, (20_000, 8))
VECTORS = np.random.default_rng(1).integers(0, 256, (50, 8))
DISTANCES = [((INDEX - vector) ** 2).sum(1) for vector in VECTORS]
NEAREST = [np.argsort(distances, kind="stable")[:5] for distances in DISTANCES]


def search(number, deadline=60):
    return f"/search?q={','.join(map(str, VECTORS[number % 50]))}&deadline={deadline}"


def right(number):
    ids = NEAREST[number % 50]
    return 200, {"ids": ids.tolist(), "distances": DISTANCES[number % 50][ids].tolist()}


def ask(connection, path):
    connection[1].write(f"GET {path} HTTP/1.0\r\n\r\n".encode())


async def reply(connection):
    try:
        head, _, body = (await connection[0].read()).partition(b"\r\n\r\n")
    finally:
        connection[1].close()
    return int(head.split()[1]), json.loads(body)


class Client:
    def __init__(self, launcher, port):
        self.launcher, self.port = launcher, port

    async def listening(self):
        async for line in self.launcher.stdout:
            if b"listening on" in line:
                return
        pytest.fail("the service ended")

    def connect(self):
        return asyncio.open_connection("127.0.0.1", self.port)

    async def get(self, path):
        ask(connection := await self.connect(), path)
        return await reply(connection)

    async def health(self, condition=lambda health: True):
        async with asyncio.timeout(60):
            while not condition(health := (await self.get("/health"))[1]):
                await asyncio.sleep(0.01)
        return health


@pytest.fixture
async def service(port):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], min(4096, limits[1])), limits[1]))
    command = ["-m", "aiocoll", "run", "-n", "4", "--max-restarts", "1", SCRIPT, "--port", str(port)]
    launcher = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=asyncio.subprocess.PIPE)
    try:
        await (client := Client(launcher, port)).listening()
        yield client
    finally:
        if launcher.returncode is None:
            launcher.kill()
        await launcher.communicate()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_2000_concurrent_requests_are_answered_though_a_worker_is_killed_halfway(service):
    victim = (await service.health())["pids"][2]
    connections = await asyncio.gather(*(service.connect() for _ in range(2000)))
    replies = [asyncio.create_task(reply(connection)) for connection in connections]
    for number, connection in enumerate(connections):
        if number == 1000:
            await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
            os.kill(victim, signal.SIGKILL)
        ask(connection, search(number))
    assert await asyncio.gather(*replies) == [right(number) for number in range(2000)]

    await service.health(lambda health: len(health["pids"]) == 4 and victim not in health["pids"])
    assert [await service.get(search(number)) for number in range(50)] == [right(number) for number in range(50)]


async def test_clients_that_give_up_break_nothing_and_rank_0_can_be_replaced(service):
    pids = (await service.health())["pids"]
    os.kill(pids[3], signal.SIGSTOP)  # holds the next search in its collective
    await is_stopped(pids[3])
    ask(impatient := await service.connect(), search(0))
    await service.health(lambda health: health["calls_pending"] >= 2)
    impatient[1].transport.abort()
    await service.health(lambda health: health["calls_failed"])
    assert await service.get(search(1, deadline=0.05)) == (504, {"error": "the deadline passed"})
    os.kill(pids[3], signal.SIGCONT)
    assert await service.get(search(2)) == right(2)
    after = await service.health()
    assert after["pids"] == pids and after["calls_failed"] >= 2  # which a new group would have set back to 0

    for path in ("/search", "/search?q=1,2", "/search?q=x", search(0, "nan"), search(0, -1)):
        assert (await service.get(path))[0] == 400

    os.kill(pids[0], signal.SIGKILL)
    await service.listening()
    assert await service.get(search(3)) == right(3)
