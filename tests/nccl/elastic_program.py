"""An elastic job of four ranks, each on the GPU of its `local_rank`. Those that are named die at the step given.

    elastic_program.py FOLDER [STEP:LOCAL_RANK ...]

Each rank leaves a file with its devices and its result.
"""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np

import aiocoll

STEPS = 12
ROWS = np.arange(60.0).reshape(12, 5) / 64


def gradient(w, rows):
    """Its sums are exact, and so the same however the rows are shared."""
    return sum((w * 0.5 - row for row in rows), w * 0) * (1 / 16)


def alone():
    w = np.zeros(5)
    for _ in range(STEPS):
        w = w - gradient(w, ROWS)
    return w.tolist()


async def main(folder, deaths):
    import cupy
    from nccl.rig import is_stand_in, take_gpu

    async with aiocoll.elastic({"w": np.zeros(5)}, min_size=4, checkpoint=folder / "saves", timeout=120) as job:
        local_rank, state = job.group.local_rank, job.state
        device, state["w"] = take_gpu(cupy, local_rank, 4), cupy.asarray(state["w"])
        async for step in job.steps(STEPS):
            async with step as group:
                assert sorted(await group.all_gather_object(group.local_rank)) == [0, 1, 2, 3]
                assert group.local_rank == local_rank
                if (death := f"{step.number}:{local_rank}") in deaths and not (folder / death).exists():
                    (folder / death).touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                own = gradient(state["w"], map(cupy.asarray, step.share(ROWS)))
                parts = await group.all_gather(own.reshape((1, 5)))
                assert (parts[group.rank].get() == own.get()).all()
                state["w"] = state["w"] - await group.all_reduce(own)
    contexts = sorted(cupy._rules.contexts) if is_stand_in(cupy) else [device]
    (folder / f"{local_rank}.json").write_text(json.dumps([device, contexts, state["w"].get().tolist()]))


if __name__ == "__main__":
    aiocoll.run(main(Path(sys.argv[1]), sys.argv[2:]))
