"""The training that the recipes for clusters run, and what its logs say. It counts in integers, so it is exact."""

import asyncio
import re
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
# It steps until the file `stop` is there. A process that starts later finds in it how many steps that made.
TRAINING = """
import asyncio, pathlib, signal, sys, numpy as np, aiocoll

async def main(stop=pathlib.Path("stop")):
    state, size = {"weights": np.zeros(64, int)}, None
    async with aiocoll.elastic(state, checkpoint=sys.argv[2], peer_timeout=5) as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        print("entered")
        async for step in job.steps(int(stop.exists() and stop.read_text() or 10**9)):
            async with step as group:
                batch = np.random.default_rng(step.number).integers(1000, size=(12, 64))
                gradient = await group.all_reduce((step.share(batch) ^ state["weights"]).sum(0))
                stops = await group.all_reduce(np.array(stop.exists()), "max")
                await asyncio.sleep(0.05)
            if step.committed:
                state["weights"] = (state["weights"] + gradient) % 1009
                if size != group.size:
                    print("size", size := group.size)
                if stops:
                    break
    print("left" if job.left else f"ended at {job.step} {state['weights'].tobytes().hex()}")

aiocoll.run(main())
"""


def weights_of_one_process(steps):
    weights = np.zeros(64, int)
    for step in range(steps):
        weights = (weights + (np.random.default_rng(step).integers(1000, size=(12, 64)) ^ weights).sum(0)) % 1009
    return weights.tobytes().hex()


def read(log):
    return log.read_text() if log.exists() else ""


def all_step_with(size, logs):
    """Whether that is the latest size that both ranks of each of these machines have printed."""
    return all(re.findall(r"\bsize (\d+)$", read(log), re.MULTILINE)[-2:] == [str(size)] * 2 for log in logs)


def endings(logs):
    found = re.findall(r"ended at (\d+) (\w+)", "".join(map(read, logs)))
    return [(int(step), weights) for step, weights in found]


async def eventually(condition):
    """Wait for a scheduler, which takes its time and announces nothing."""
    async with asyncio.timeout(150):
        while not (result := condition()):
            await asyncio.sleep(0.5)
    return result
