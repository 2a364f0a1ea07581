"""Runs seeded training programs as elastic jobs whose ranks are killed, leave and come at random moments.

    python tests/training_chaos.py --runs 300

Each must end with equal ranks, and with one process's result unless the program depends on the number of ranks. The
seed fixes the program and the faults, not the scheduling.
"""

import argparse
import asyncio
import collections
import random
import signal
import tempfile

import numpy as np
from elastic import plain_programs, programs
from elastic.forked import Cluster, outcomes

import aiocoll

HANG = 120
FORMS = "async", "ddp", "hsdp", "tensor parallel", "optax"


def recipe_of(form, seed):
    return programs.Recipe.of(seed) if form == "async" else plain_programs.PlainRecipe.of(form, seed)


async def run(form, seed):
    """Returns how often each thing happened."""
    recipe, rng, seen = recipe_of(form, seed), random.Random(-seed), collections.Counter(runs=1)
    module, shards, orphans = programs if form == "async" else plain_programs, getattr(recipe, "shards", None), []
    with tempfile.TemporaryDirectory() as folder:
        async with Cluster() as cluster, asyncio.timeout(HANG):
            program = module.train, recipe, folder

            def start():
                return cluster.start_replica(shards, *program) if shards else [cluster.start(*program)]

            size, most = (2, 3) if shards else (rng.choice([2, 3, 3, 4]), 5)
            replicas = [start(), start()] if shards else [[rank] for rank in cluster.found(size, *program)]
            while await all_step_together(cluster, replicas):
                await asyncio.sleep(rng.random() * 0.03)
                if comes := len(replicas) < most and rng.random() < (0.9 if len(replicas) < most // 2 + 1 else 0.3):
                    newcomer = start()
                    await asyncio.sleep(rng.random() * 0.1)
                if len(replicas) > 1 and rng.random() < 0.8:
                    number = rng.choice([signal.SIGKILL] * 2 * (len(replicas) > 2 or bool(shards)) + [signal.SIGTERM])
                    victims = replicas.pop(rng.randrange(len(replicas)))
                    rng.choice(victims).signal(number)
                    orphans += victims if shards and number == signal.SIGKILL else []
                replicas += [newcomer] if comes else []
            # A newcomer that was too late waits for a job that has ended.
            ends = await outcomes([rank for rank in cluster.ranks if rank.said and rank not in orphans])
            for rank in cluster.ranks:
                if rank.ended and isinstance(error := await rank.outcome(), Exception) and rank not in orphans:
                    assert not rank.said and isinstance(error, aiocoll.PeerLostError), error
            await cluster.kill_all()
            (alone,) = await outcomes([cluster.start(module.train_alone, recipe)])
    results = [end for end in ends if end is not None and not isinstance(end, str)]
    assert results and all(isinstance(end, np.ndarray) for end in results), ends
    assert all(end.tobytes() == results[0].tobytes() for end in results), "the ranks differ"
    assert np.isfinite(results[0]).all()
    if not recipe.depends_on_ranks:
        np.testing.assert_allclose(results[0], alone, rtol=1e-7, atol=1e-9)
        seen["compared with one process"] += 1
    seen["kills"] = sum(isinstance(end, str) for end in ends) + len(orphans) // (shards or 1)
    seen["leaves"] = sum(end is None for end in ends) // (shards or 1)
    seen["newcomers that stepped"] = sum(bool(rank.said) and rank.said[0][0] > 0 for rank in cluster.ranks)
    seen["failed steps"] = len({said[0] for rank in cluster.ranks for said in rank.said if not said[1]})
    return seen


async def all_step_together(cluster, replicas):
    """False once the job has ended."""
    columns = [(column, {rank.pid for rank in column}) for column in zip(*replicas, strict=True)]

    def has_ended():
        return any(rank.ended for replica in replicas for rank in replica)

    def have_stepped():
        return all(rank.said and rank.said[-1][1:] == (True, pids) for column, pids in columns for rank in column)

    await cluster.until(lambda: has_ended() or have_stepped())
    return not has_ended()


async def explore(form, seeds):
    seen = collections.Counter()
    for seed in seeds:
        try:
            seen += await run(form, seed)
        except Exception as error:
            error.add_note(f"seed {seed}: {recipe_of(form, seed)}")
            raise
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=30, help="of each form")
    parser.add_argument("--first", type=int, default=0, help="the first run's seed")
    parser.add_argument("--form", choices=FORMS, action="append", help="by default all")
    args = parser.parse_args()
    for form in args.form or FORMS:
        seen = asyncio.run(explore(form, range(args.first, args.first + args.runs)))
        print(f"{form}: " + ", ".join(f"{count} {what}" for what, count in seen.items()), flush=True)
