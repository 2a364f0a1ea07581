"""Real processes train with AdamW, a scheduler and a data position, while they are killed or told to leave."""

import asyncio
import contextlib
import json
import random
import signal

import numpy as np
import pytest
from processes import finish, scripts

pytest.importorskip("torch")
from elastic.trainee import train_alone

pytestmark = pytest.mark.timeout(400)


class Cluster(contextlib.AsyncExitStack):
    """Starts a process again with the variables that it had, as a scheduler does."""

    def __init__(self, size, port, directory):
        super().__init__()
        self.size, self.port, self.directory, self.seeds = size, port, directory, iter(range(100))
        self.processes = {}

    async def start(self, rank):
        source = f"from elastic.trainee import train; asyncio.run(train({str(self.directory)!r}))"
        starting = scripts(source, self.size, self.port, ranks=[rank], SEED=str(next(self.seeds)), OMP_NUM_THREADS="1")
        (self.processes[rank],) = await self.enter_async_context(starting)

    def steps_of(self, pid):
        log = self.directory / str(pid)
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    async def until_all_step(self):
        """Returns the pids in the order of their ranks."""
        pids = {process.pid for process in self.processes.values()}
        while not all((steps := self.steps_of(pid)) and steps[-1][1] and set(steps[-1][2]) == pids for pid in pids):
            for process in self.processes.values():
                assert process.returncode is None, await finish(process, process.returncode)
            await asyncio.sleep(0.02)
        return steps[-1][2]

    async def assert_ends_as_one_process_would(self):
        await self.until_all_step()
        (self.directory / "stop").touch()
        ends = [json.loads((await finish(process)).splitlines()[-1]) for process in self.processes.values()]
        assert ends == [ends[0]] * self.size
        np.testing.assert_allclose(ends[0][1], train_alone(ends[0][0]), rtol=0, atol=1e-10)
        assert not np.allclose(ends[0][1], train_alone(ends[0][0] - 1), rtol=0, atol=1e-10)


async def test_a_job_whose_ranks_are_killed_at_random_ends_with_one_processs_weights(port, tmp_path):
    rng = random.Random(0)
    async with Cluster(3, port, tmp_path) as cluster:
        for rank in range(3):
            await cluster.start(rank)
        for victim in 0, rng.randrange(3), rng.randrange(3), 0:
            pid = (await cluster.until_all_step())[victim]
            rank = next(rank for rank, process in cluster.processes.items() if process.pid == pid)
            await asyncio.sleep(rng.random() * 0.02)  # to any point of a step
            cluster.processes.pop(rank).kill()
            await cluster.until_all_step()
            await cluster.start(rank)
        await cluster.assert_ends_as_one_process_would()


async def test_a_job_whose_every_rank_leaves_in_turn_repeats_no_step(port, tmp_path):
    """Of two, so that the one that stays is no majority."""
    async with Cluster(2, port, tmp_path) as cluster:
        for rank in range(2):
            await cluster.start(rank)
        for rank in range(2):
            await cluster.until_all_step()
            (leaver := cluster.processes.pop(rank)).send_signal(signal.SIGTERM)
            await finish(leaver)
            await cluster.until_all_step()
            await cluster.start(rank)
        await cluster.assert_ends_as_one_process_would()
        logs = [cluster.steps_of(log.name) for log in tmp_path.iterdir() if log.name != "stop"]
    assert len(logs) == 4
    for steps in logs:
        assert [step[:2] for step in steps] == [[steps[0][0] + index, True] for index in range(len(steps))]
