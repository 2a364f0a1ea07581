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
from elastic.forked import Cluster, outcomes
from elastic.programs import Recipe, train, train_alone

import aiocoll

HANG = 120


async def run(seed):
    """Returns how often each thing happened."""
    recipe, rng, seen = Recipe.of(seed), random.Random(-seed), collections.Counter(runs=1)
    with tempfile.TemporaryDirectory() as folder:
        async with Cluster() as cluster, asyncio.timeout(HANG):
            members = cluster.found(rng.choice([2, 3, 3, 4]), train, recipe, folder)
            while await all_step_together(cluster, members):
                await asyncio.sleep(rng.random() * 0.03)
                if comes := len(members) < 5 and rng.random() < (0.9 if len(members) < 3 else 0.3):
                    newcomer = cluster.start(train, recipe, folder)
                    await asyncio.sleep(rng.random() * 0.1)
                if len(members) > 1 and rng.random() < 0.8:
                    number = rng.choice([signal.SIGKILL] * 2 * (len(members) > 2) + [signal.SIGTERM])
                    members.pop(rng.randrange(len(members))).signal(number)
                members += [newcomer] if comes else []
            # A newcomer that was too late waits for a job that has ended.
            ends = await outcomes([rank for rank in cluster.ranks if rank.said])
            for rank in cluster.ranks:
                if rank.ended and isinstance(error := await rank.outcome(), Exception):
                    assert not rank.said and isinstance(error, aiocoll.PeerLostError), error
    results = [end for end in ends if end is not None and not isinstance(end, str)]
    assert results and all(isinstance(end, np.ndarray) for end in results), ends
    assert all(end.tobytes() == results[0].tobytes() for end in results), "the ranks differ"
    assert np.isfinite(results[0]).all()
    if not recipe.depends_on_ranks:
        np.testing.assert_allclose(results[0], train_alone(recipe), rtol=1e-7, atol=1e-9)
        seen["compared with one process"] += 1
    seen["kills"], seen["leaves"] = sum(isinstance(end, str) for end in ends), sum(end is None for end in ends)
    seen["newcomers that stepped"] = sum(bool(rank.said) and rank.said[0][0] > 0 for rank in cluster.ranks)
    seen["failed steps"] = len({said[0] for rank in cluster.ranks for said in rank.said if not said[1]})
    return seen


async def all_step_together(cluster, members):
    """False once the job has ended."""
    pids = {rank.pid for rank in members}

    def has_ended():
        return any(rank.ended for rank in members)

    await cluster.until(lambda: has_ended() or all(rank.said and rank.said[-1][1:] == (True, pids) for rank in members))
    return not has_ended()


async def explore(seeds):
    seen = collections.Counter()
    for seed in seeds:
        try:
            seen += await run(seed)
        except Exception as error:
            error.add_note(f"seed {seed}: {Recipe.of(seed)}")
            raise
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--first", type=int, default=0, help="the first run's seed")
    args = parser.parse_args()
    for what, count in asyncio.run(explore(range(args.first, args.first + args.runs))).items():
        print(f"{count:6} {what}")
