"""Measures what an elastic job's checks and undo add to a step of distilgpt2 with AdamW, in time and in memory.

The same steps run on a plain group and in a job. Whole steps vary by more than the job adds, so its part is also timed
by itself: all the processor time of the loop's thread outside the program's own lines, comparisons included.
"""

import argparse
import os
import resource
import statistics
import time
from unittest import mock

from launching import launch

TIME_TARGET, MEMORY_TARGET = 0.02, 0.1  # of a step; of the parameters' size
WARM_UP = 2


async def train(contender: str, name: str, steps: int, zeroing: str) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM

    import aiocoll.torch

    model = AutoModelForCausalLM.from_pretrained(name).train()
    optimizer, ends, own = torch.optim.AdamW(model.parameters(), 1e-5), [], [0.0]

    async def learn(gradients: aiocoll.torch.GradientAverager) -> None:
        started = time.thread_time()
        if zeroing == "before":
            optimizer.zero_grad()
        tokens = torch.randint(model.config.vocab_size, (1, 128))
        model(tokens, labels=tokens).loss.backward()
        await gradients.wait()
        own[0] += time.thread_time() - started

    def apply() -> None:
        started = time.thread_time()
        optimizer.step()
        if zeroing == "after":
            optimizer.zero_grad(set_to_none=False)
        own[0] += time.thread_time() - started
        ends.append((time.perf_counter(), time.thread_time() - own[0]))

    if contender == "aiocoll-job":
        state = {"model": model, "optimizer": optimizer}
        async with aiocoll.elastic(state) as job, aiocoll.torch.average_gradients(job, model) as gradients:
            async for step in job.steps(WARM_UP + steps):
                async with step:
                    await learn(gradients)
                if step.committed:
                    apply()
            last_comparison = time.thread_time() - own[0] - ends[-1][1]
    else:
        async with aiocoll.init() as group, aiocoll.torch.average_gradients(group, model) as gradients:
            for _ in range(WARM_UP + steps):
                await learn(gradients)
                apply()
            last_comparison = 0.0
    (began, before), (ended, after) = ends[WARM_UP - 1], ends[-1]
    return {
        "step": (ended - began) / steps,
        "added": (after - before) / steps,
        "comparison": last_comparison,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "parameters": sum(each.nbytes for each in model.parameters()),
    }


def measure(args: argparse.Namespace, steps: int, zeroing: str) -> list[dict[str, float]]:
    """The ranks' means, on a plain group and in a job."""
    runs = [launch(train, each, args.ranks, args.model, steps, zeroing) for each in ("aiocoll", "aiocoll-job")]
    return [{name: statistics.fmean(rank[name] for rank in ranks) for name in ranks[0]} for ranks in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-n", dest="ranks", type=int, default=2)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40, help="enough for a few comparisons")
    parser.add_argument("--check", action="store_true", help="fail if the job misses a target")
    args = parser.parse_args()
    missed = False
    for zeroing in "before", "after":
        # With malloc's own threshold, the peak depends on how the heap happens to fragment. This one slows the steps.
        with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="1048576"):
            plain, job = measure(args, 3, zeroing)
        memory_share = (job["peak"] - plain["peak"]) / job["parameters"]
        plain, job = measure(args, args.steps, zeroing)
        time_share = job["added"] / plain["step"]
        print(f"Gradients zeroed {zeroing} the step: it takes {plain['step']:.3f} s, and {job['step']:.3f} s in a job.")
        print(f"  The job's own part is {job['added'] * 1e3:.1f} ms, or {time_share:.2%}.", end=" ")
        print(f"One comparison takes {job['comparison'] * 1e3:.0f} ms.")
        print(f"  Its peak of memory is higher by {memory_share:.1%} of the parameters' size.")
        missed |= time_share > TIME_TARGET or memory_share > MEMORY_TARGET
    if args.check and missed:
        raise SystemExit("the job misses a target")


if __name__ == "__main__":
    main()
