"""aiocoll run -n 2 examples/all_reduce.py"""

import asyncio

import numpy as np

import aiocoll


async def main() -> None:
    async with aiocoll.init() as group:
        x = np.arange(4.0) + group.rank
        print(await asyncio.wait_for(group.all_reduce(x), 10))


asyncio.run(main())
