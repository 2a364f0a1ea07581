"""A process of weights_chaos.py. The bits follow from the stamp, so a subscriber checks all that it holds."""

import asyncio
import json
import sys

import numpy as np

import aiocoll

SHAPES = {"embedding": (1001, 256), "projection": (250, 509), "bias": (2,)}
DENSE_EVERY, PERIOD = 25, 97


def cut(shape, axis, part, parts):
    """The offset and the shape of one part. They are uneven, and may be empty."""
    axis %= len(shape)
    start, end = (shape[axis] * each // parts for each in (part, part + 1))
    return [start * (each == axis) for each in range(len(shape))], [*shape[:axis], end - start, *shape[axis + 1 :]]


def state_at(stamp, axis, part, parts):
    """One element in `PERIOD` changes with each version, and now and then all do."""
    trainer, version = stamp
    state = {"stamp": stamp}
    for name, shape in SHAPES.items():
        offset, own = cut(shape, axis, part, parts)
        index = np.ravel_multi_index([each + start for each, start in zip(np.indices(own), offset, strict=True)], shape)
        noise = (index + 1) * (2654435761 * (2 * (trainer * 1000 + version // DENSE_EVERY) + 1) % 2**32) >> 13
        state[name] = aiocoll.Shard((noise + (version + index) // PERIOD).astype(np.uint16), offset, shape)
    return state


def tell(*words):
    print(json.dumps(words), flush=True)


async def train(pool, trainer, rank, size):
    members = [(await pool.wait_for(f"trainer {trainer} {each}"))[0] for each in range(size)]
    publisher = pool.publisher("policy", group=await pool.group(members) if size > 1 else None)
    while True:
        version = await publisher.publish(state_at([trainer, publisher.version + 1], 0, rank, size))
        tell("published", trainer, version)
        await asyncio.sleep(0.03)


async def serve(pool, part, parts):
    def check():
        expected = state_at(into["stamp"], -1, part, parts)
        assert all((into[name].array == expected[name].array).all() for name in SHAPES), f"a mixture: {into['stamp']}"

    into = state_at([0, 0], -1, part, parts)
    async for update in pool.subscribe("policy", into):
        before = into["stamp"]
        check()
        update.apply()
        check()
        assert into["stamp"] > before and into["stamp"][1] == update.version and not update.mended
        tell("applied", *into["stamp"])


async def main(peer_timeout, kind, *numbers):
    role = f"trainer {numbers[0]} {numbers[1]}" if kind == "trainer" else kind
    async with aiocoll.pool(role=role, peer_timeout=peer_timeout) as pool:
        await (train if kind == "trainer" else serve)(pool, *numbers)


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])))
