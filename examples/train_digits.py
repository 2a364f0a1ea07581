"""Data-parallel training: aiocoll run -n 4 examples/train_digits.py"""

import argparse
import asyncio

import digits
import numpy as np
from tqdm import trange

import aiocoll


async def main(steps: int, save: str | None) -> None:
    async with aiocoll.init() as group:
        model = digits.new_model(seed=group.rank)
        await asyncio.gather(*(group.broadcast(layer) for layer in model))

        for step in trange(steps, disable=group.rank != 0, ncols=70):
            examples = np.array_split(digits.batch(step), group.size)[group.rank]
            # Each call starts at once, so a layer's gradient travels while the next one is computed.
            works = [group.all_reduce(gradient, timeout=60) for gradient in digits.backward(model, examples)]
            digits.apply(model, await asyncio.gather(*works))

        weights = await group.gather(digits.flatten(model))
        if group.rank == 0:
            print(f"test accuracy: {digits.accuracy(model):.1%}")
            print(f"weights bit-identical on all {group.size} ranks: {len({row.tobytes() for row in weights}) == 1}")
            if save:
                np.save(save, weights[0])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save", metavar="FILE.npy", help="where to write the weights")
aiocoll.run(main(**vars(parser.parse_args())))
