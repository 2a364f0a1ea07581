"""Kills one rank or all, at random moments, of a job that does little but save and resume.

    python tests/checkpoint_chaos.py --kills 200

After each kill every checkpoint must be whole, and the latest no older than any step that the job had saved.
"""

import argparse
import asyncio
import collections
import random
import tempfile
from pathlib import Path

from elastic.forked import Cluster
from elastic.saver import is_whole, save_every_step

import aiocoll

SIZE, HANG = 3, 120


class Trial:
    def __init__(self, folder, seed):
        self.folder, self.rng, self.seen = folder, random.Random(seed), collections.Counter()
        self.saved = 0  # the highest step that is known to have been in the folder

    async def run_job(self, most_kills):
        """From the last checkpoint, until all its ranks are killed."""
        async with Cluster() as cluster, asyncio.timeout(HANG):
            ranks, resumes_at = cluster.found(SIZE, save_every_step, self.folder), self.saved
            await cluster.until(lambda: all(rank.said for rank in ranks))  # they have met, and now resume
            await asyncio.sleep(self.rng.random() * self.rng.choice([0.03, 0.2]))
            for _ in range(min(self.rng.choice([0, 1, 2]), most_kills - 1)):
                self.note_moment("one rank", ranks)
                (victim := ranks.pop(self.rng.randrange(SIZE))).signal()
                await victim.outcome()
                self.check(cluster)
                ranks.append(newcomer := cluster.start(save_every_step, self.folder))
                await cluster.until(lambda last=newcomer: len(last.said) > 2 or any(rank.ended for rank in ranks))
                await asyncio.sleep(self.rng.random() * 0.05)
            for rank in ranks:
                assert not rank.ended, await rank.outcome()
            self.note_moment("all ranks", ranks)
            await cluster.kill_all()
            self.check(cluster)
            assert all(rank.said[1] >= resumes_at for rank in cluster.ranks if rank.said[1:]), "it resumed too early"

    def note_moment(self, victims, ranks):
        saving = any(self.folder.glob("*.partial"))
        moment = "resuming" if not any(rank.said[1:] for rank in ranks) else "saving" if saving else "between saves"
        self.seen[f"kills of {victims}, {moment}"] += 1

    def check(self, cluster):
        self.saved = max([self.saved, *(rank.said[-1] for rank in cluster.ranks if rank.said[1:])])
        if self.saved:
            step, state = aiocoll.load_checkpoint(self.folder)
            assert step >= self.saved and is_whole(step, state), f"step {step} is older than {self.saved}, or torn"
            self.saved = step
        if all(rank.ended for rank in cluster.ranks):
            assert all(is_whole(*aiocoll.load_checkpoint(file)) for file in self.folder.glob("*.ckpt"))
            assert len(list(self.folder.glob("*.ckpt"))) <= 3, "old checkpoints pile up"


async def explore(kills, seed):
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder), seed)
        while (left := kills - trial.seen.total()) > 0:
            await trial.run_job(left)
    return trial


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    trial = asyncio.run(explore(args.kills, args.seed))
    for what, count in sorted(trial.seen.items()):
        print(f"{count:6} {what}")
    print(f"The last checkpoint is of step {trial.saved}.")
