"""Training that loses a rank, goes on, and takes a replacement in.

    aiocoll run -n 4 --max-restarts 1 examples/elastic_training.py

One rank kills itself on the way. Send another SIGTERM, and it leaves without costing the rest a step. With
--checkpoint, a job that is stopped as a whole goes on from where it was.
"""

import argparse
import asyncio
import os
import signal

import digits

import aiocoll

STEPS, CRASH_AT = 1000, 200
PACE = 0.01  # stands for a larger model, or the job would end before a replacement had started


async def main(min_size: int | None, checkpoint: str | None) -> None:
    model = digits.new_model(seed=os.getpid())  # every rank starts from rank 0's
    async with aiocoll.elastic({"model": model}, min_size=min_size, checkpoint=checkpoint) as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        async for step in job.steps(STEPS):
            async with step as group:
                if step.number == CRASH_AT and group.members[group.rank].id == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                examples = step.share(digits.batch(step.number))
                gradients = await asyncio.gather(*map(group.all_reduce, digits.backward(model, examples)))
                await asyncio.sleep(PACE)
            if step.committed:  # on every survivor, or on none
                digits.apply(model, gradients)
    print(f"step {job.step}: test accuracy {digits.accuracy(model):.1%}, checksum {digits.flatten(model).sum():.12f}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--min-size", type=int, help="with fewer ranks, wait for newcomers")
parser.add_argument("--checkpoint", help="a folder to save in, and to resume from")
aiocoll.run(main(**vars(parser.parse_args())))
