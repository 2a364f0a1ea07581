"""Ray's async actors as ranks: `python examples/ray_actors.py`.

Ray places the actors and carries the calls to them. Their arrays go from one to another through aiocoll.
"""

import asyncio
import secrets
from typing import Any

import numpy as np
import ray

import aiocoll

SIZE = 2


class Worker:
    async def host_store(self, token: str) -> str:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self.store = await aiocoll.serve_store(host, 0, token)
        return f"tcp://[{host}]:{self.store.port}" if ":" in host else f"tcp://{host}:{self.store.port}"

    async def connect(self, address: str, rank: int, token: str) -> None:
        self.group = await aiocoll.init(address, rank=rank, world_size=SIZE, token=token)

    async def step(self) -> float:
        total = await self.group.all_reduce(np.full(100_000, self.group.rank + 1.0))
        return float(total.mean())

    async def close(self) -> None:
        await self.group.close()


async def main() -> None:
    token = secrets.token_hex(16)
    workers: list[Any] = [ray.remote(Worker).remote() for _ in range(SIZE)]
    address = await workers[0].host_store.remote(token)
    await asyncio.gather(*(worker.connect.remote(address, rank, token) for rank, worker in enumerate(workers)))
    print("sums:", await asyncio.gather(*(worker.step.remote() for worker in workers)))
    await asyncio.gather(*(worker.close.remote() for worker in workers))


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    asyncio.run(main())
    ray.shutdown()
