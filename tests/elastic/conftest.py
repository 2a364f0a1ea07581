import asyncio

import pytest

import aiocoll


class Jobs:
    """Elastic ranks in this loop."""

    def __init__(self, port):
        self.address, self._tasks = f"tcp://127.0.0.1:{port}", []

    def start(self, function, state=None, **options):
        async def run():
            held = {} if state is None else state
            async with aiocoll.elastic(held, init_method=self.address, **{"timeout": 60, **options}) as job:
                return await function(job)

        self._tasks.append(task := asyncio.create_task(run()))
        return task

    def found(self, function, size, states=None, **options):
        return [
            self.start(function, states and states[rank], rank=rank, world_size=size, **options) for rank in range(size)
        ]

    async def run(self, function, size, states=None, **options):
        return await asyncio.gather(*self.found(function, size, states, **options), return_exceptions=True)


@pytest.fixture
async def jobs():
    async with aiocoll.serve_store("127.0.0.1", 0) as store:
        yield (jobs := Jobs(store.port))
        for task in jobs._tasks:
            task.cancel()
        await asyncio.gather(*jobs._tasks, return_exceptions=True)
