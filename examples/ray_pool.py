"""A pool of Ray's actors and their driver: `python examples/ray_pool.py`.

The driver publishes weights, and the workers send rollouts. One worker dies and is restarted, and another is added.
"""

import asyncio
import contextlib
from typing import Any

import numpy as np
import ray

import aiocoll


class Worker:
    async def work(self) -> None:
        policy = {"weights": np.zeros(1000)}
        async with aiocoll.pool(role="worker") as pool:
            (learner,) = await pool.wait_for("learner")
            with contextlib.suppress(aiocoll.PeerLostError):  # the learner has finished
                async for update in pool.subscribe("policy", into=policy):
                    await update.apply_in_thread()
                    await pool.send({"version": update.version, "reward": policy["weights"].mean()}, learner)


async def learn(pool: aiocoll.Pool, publisher: aiocoll.Publisher, size: int) -> None:
    """Publish a version, and take a rollout of it from each of so many workers."""
    await publisher.publish({"weights": np.full(1000, publisher.version + 1.0)})
    rewards: dict[aiocoll.Member, float] = {}
    while len(rewards) < size:
        worker, rollout = await pool.recv()
        if rollout["version"] == publisher.version:
            rewards[worker] = float(rollout["reward"])
    print(f"version {publisher.version}: rewards {list(rewards.values())}")


async def main() -> None:
    actor_class = ray.remote(num_cpus=0.5, max_restarts=-1, max_task_retries=-1)(Worker)
    workers: list[Any] = []

    def add_worker() -> None:
        workers.append(actor_class.remote())
        workers[-1].work.remote()

    async with aiocoll.pool(role="learner") as pool:
        publisher = pool.publisher("policy")
        add_worker()
        add_worker()
        await learn(pool, publisher, 2)
        ray.kill(workers[0], no_restart=False)
        await learn(pool, publisher, 2)
        add_worker()
        await learn(pool, publisher, 3)


if __name__ == "__main__":
    ray.init()
    asyncio.run(main())
