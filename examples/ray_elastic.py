"""An elastic job on Ray's actors: `python examples/ray_elastic.py`.

One actor dies on the way. The others go on, Ray restarts it, and it takes their weights. No address or token is passed.
"""

import os
import time
from typing import Any

import numpy as np
import ray

import aiocoll

SIZE, STEPS, CRASH_AT = 3, 300, 50
BATCH, FEATURES, RATE = 24, 16, 0.02
PACE = 0.02  # stands for a larger model, or the job would end before Ray had restarted the actor


def batch(step: int) -> np.ndarray:
    """A step's examples over all ranks, each with its target in the last column."""
    random = np.random.default_rng(step)
    inputs = random.normal(size=(BATCH, FEATURES))
    return np.column_stack([inputs, inputs @ np.arange(FEATURES) + random.normal(size=BATCH)])


def gradient(weights: np.ndarray, examples: np.ndarray) -> Any:
    """These examples' share of the batch's gradient."""
    inputs, targets = examples[:, :-1], examples[:, -1]
    return inputs.T @ (inputs @ weights - targets) / BATCH


class Trainer:
    def train(self) -> np.ndarray | None:
        state = {"weights": np.zeros(FEATURES)}
        try:
            with aiocoll.elastic(state, start_size=SIZE) as job:
                for step in job.steps(STEPS):
                    with step as group:
                        if step.number == CRASH_AT and group.members[group.rank].id == 1:
                            os._exit(1)
                        total = group.all_reduce(gradient(state["weights"], step.share(batch(step.number))))
                        time.sleep(PACE)
                    if step.committed:
                        state["weights"] -= RATE * total
        except aiocoll.JobFinishedError:  # Ray has restarted this actor too late to help
            return None
        return state["weights"]


def main() -> None:
    actor_class = ray.remote(num_cpus=0.5, max_restarts=-1, max_task_retries=-1)(Trainer)
    trainers: list[Any] = [actor_class.remote() for _ in range(SIZE)]
    results = [each for each in ray.get([trainer.train.remote() for trainer in trainers]) if each is not None]

    alone = np.zeros(FEATURES)
    for step in range(STEPS):
        alone -= RATE * gradient(alone, batch(step))
    difference = max(abs(each - alone).max() for each in results)
    print(f"{len(results)} actors finished, and their weights differ from one process's by {difference:.1e}")


if __name__ == "__main__":
    ray.init()
    main()
