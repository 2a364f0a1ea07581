"""One host of network.py. It prints when each call started and ended, by the clock that the namespaces share."""

import asyncio
import json
import math
import os
import sys
import time

import numpy as np

import aiocoll

PAUSE = 0.4
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TOTAL = SIZE * (SIZE + 1) / 2
MEAN_ON_RANK_0 = {"broadcast": 1, "all_gather": TOTAL / SIZE, "all_to_all": TOTAL / SIZE}


async def time_calls(name, run, barrier, repeats, size):
    count = size // 4 if name in ("all_reduce", "broadcast", "reduce") else max(1, size // 4 // SIZE) * SIZE
    spans = []
    for _ in range(repeats):
        x = np.full(count // SIZE if name == "all_gather" else count, RANK + 1, np.float32)
        await barrier()
        await asyncio.sleep(PAUSE * (math.floor(time.monotonic() / PAUSE) + 2) - time.monotonic())
        started = time.monotonic()
        result = await run(x)
        spans.append((started, time.monotonic()))
        assert RANK or math.isclose(result.mean(), MEAN_ON_RANK_0.get(name, TOTAL), rel_tol=0.01), "a wrong result"
    await barrier()
    return spans


async def with_aiocoll(contender, name, repeats, sizes):
    options = {"compress": contender} if contender in ("bf16", "int8") else {}
    async with aiocoll.init(encrypt=False if contender == "plain" else None) as group:

        async def run(x):
            result = await getattr(group, name)(x, **options)
            if contender == "step":
                assert await group.agree(True) and await group.admit() is group
            return result

        return [await time_calls(name, run, group.barrier, repeats, size) for size in sizes]


async def with_gloo(contender, name, repeats, sizes):
    import torch
    import torch.distributed as dist

    async def run(x):
        tensor = torch.from_numpy(x).half() if contender == "gloo-fp16" else torch.from_numpy(x)
        dist.all_reduce(tensor)
        return tensor.float().numpy()

    async def barrier():
        dist.barrier()

    dist.init_process_group("gloo")
    spans = [await time_calls(name, run, barrier, repeats, size) for size in sizes]
    dist.destroy_process_group()
    return spans


if __name__ == "__main__":
    contender, name, repeats, *sizes = sys.argv[1:]
    measure = with_gloo if contender.startswith("gloo") else with_aiocoll
    print(json.dumps(asyncio.run(measure(contender, name, int(repeats), list(map(int, sizes))))))
