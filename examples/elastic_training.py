"""Training that loses a rank, goes on, and takes a replacement in.

aiocoll run -n 4 --max-restarts 1 examples/elastic_training.py
"""

import asyncio
import os
import signal

import digits
import numpy as np

import aiocoll

STEPS, CRASH_AT = 1000, 200


async def take_step(group: aiocoll.Group, model: list[digits.Layer], step: int) -> bool:
    """Every survivor applies the step, or none does: a rank can die when only some have the sum."""
    examples = np.array_split(digits.batch(step), group.size)[group.rank]
    works = [group.all_reduce(gradient) for gradient in digits.backward(model, examples)]
    gradients = await asyncio.gather(*works, return_exceptions=True)
    if not await group.agree(not any(isinstance(gradient, Exception) for gradient in gradients)):
        return False
    digits.apply(model, gradients)
    return True


async def train(group: aiocoll.Group, newcomer: bool) -> None:
    model, step, informed = digits.new_model(seed=0), 0, None
    full_size = int(os.environ["WORLD_SIZE"])
    while True:
        try:
            if group is not informed:  # newcomers are ranked last, so rank 0 has the state
                step, model = await group.broadcast_object([step, model])
                informed = group
                if group.rank == 0:
                    print(f"step {step}: members {[member.id for member in group.members]}")
            if step == CRASH_AT and not newcomer and group.members[group.rank].id == full_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if step == STEPS and group.size == full_size:
                weights = await group.all_gather(digits.flatten(model))
                break
            if step == STEPS:  # this job is so short that it could end before the replacement has started
                group = await group.recover(min_size=full_size, timeout=60)
            elif await take_step(group, model, step):
                step += 1
                group = await group.admit()
            else:
                raise await group.wait_broken()
        except aiocoll.GroupError as error:
            print(error)
            group = await group.recover()
    print(f"test accuracy {digits.accuracy(model):.1%}, same weights everywhere: {bool((weights == weights[0]).all())}")


async def main() -> None:
    newcomer = "AIOCOLL_JOIN" in os.environ
    async with aiocoll.join() if newcomer else aiocoll.init() as group:
        await train(group, newcomer)


aiocoll.run(main())
