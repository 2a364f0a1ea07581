"""`aiocoll.torch.batches`. That every sample counts once under random faults is shown by training_chaos.py."""

import collections
import dataclasses
import os
import signal

import pytest
from elastic.forked import founder, run_with_replacement

import aiocoll

torch = pytest.importorskip("torch")
from torch.utils import data  # noqa: E402

from aiocoll.torch import batches  # noqa: E402


async def dealt(job, *args, **options):
    """Each step's epoch, whether it ends that, and all ranks' shares."""
    steps = []
    async for step, batch in batches(job, *args, **options):
        async with step as group:
            shares = await group.all_gather_object(batch.tolist())
        steps.append((step.epoch, step.ends_epoch, shares))
    return steps


async def test_a_batch_is_cut_into_shares_that_may_be_unequal_or_empty(jobs):
    epoch = [[[0, 1], [2], [3]], [[4], [], []]]
    expected = [(number, shares is epoch[1], shares) for number in (0, 1) for shares in epoch]
    assert await jobs.run(lambda job: dealt(job, range(5), 4, epochs=2), 3) == [expected] * 3


class Located(data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return index, os.getpid()


def load_in_workers():
    state, workers = {"seen": []}, set()
    with aiocoll.elastic(state, min_size=3) as job:
        for step, (indices, pids) in batches(job, Located(), 6, epochs=2, num_workers=2):
            with step as group:
                if step.number == 5 and founder() == 2:
                    os.killpg(0, signal.SIGKILL)
                seen = group.all_gather(indices, counts="auto")
            workers.update(pids.tolist())
            if step.committed:
                state["seen"] += seen.tolist()
    return state["seen"], len(workers - {os.getpid()})


async def test_the_same_workers_serve_all_epochs_and_all_groups():
    assert await run_with_replacement(load_in_workers) == [([*range(60)] * 2, 2)] * 3


@pytest.mark.parametrize(
    "order",
    [
        lambda: {"shuffle": True, "batch_size": 4, "generator": torch.Generator().manual_seed(3)},
        lambda: {"sampler": data.WeightedRandomSampler([1] * 9, 8, replacement=False), "batch_size": 4},
        lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(range(9)), 4, drop_last=False)},
    ],
)
async def test_a_samplers_order_is_the_whole_jobs_and_changes_with_the_epoch(jobs, order):
    steps, same = await jobs.run(lambda job: dealt(job, range(9), epochs=2, **order()), 2)
    epochs = [
        [each for at, _, shares in steps if at == epoch for share in shares for each in share] for epoch in (0, 1)
    ]
    assert steps == same and epochs[0] != epochs[1] and all(len(set(each)) == len(each) >= 8 for each in epochs)


Pair = collections.namedtuple("Pair", "text tokens")
Counted = dataclasses.make_dataclass("Counted", ["tokens", "rows"], frozen=True)


@pytest.mark.parametrize(
    ("collate", "empty"),
    [
        (None, "{'text': [], 'tokens': tensor([], size=(0, 3))}"),
        (list, "[]"),
        (lambda rows: Pair(len(rows), torch.ones(3, len(rows))), "Pair(text=0, tokens=tensor([], size=(3, 0)))"),
        (lambda rows: Counted(3.0 * len(rows), torch.tensor(len(rows))), "Counted(tokens=0.0, rows=tensor(0))"),
        (lambda rows: object(), "TypeError"),
    ],
)
async def test_an_empty_share_has_the_form_of_any_other(jobs, collate, empty):
    async def main(job):
        async for step, batch in batches(job, [{"text": "a", "tokens": torch.ones(3)}], 2, collate_fn=collate):
            async with step:
                text = repr(batch)
        return text

    assert repr((await jobs.run(main, 2))[1]).strip("\"'").startswith(empty)


async def test_loops_over_two_data_sets_each_go_on_where_they_ended_also_once_resumed(jobs, tmp_path):
    async def main(job, last):
        seen = []
        for epoch in range(2):
            for samples in range(3), range(10, 12):
                async for step, batch in batches(job, samples, epochs=epoch + 1):
                    async with step:
                        seen.append((step.epoch, batch.item()))
                    if step.number == last:
                        return seen
        return seen

    whole = [(epoch, each) for epoch in (0, 1) for each in (0, 1, 2, 10, 11)]
    assert await jobs.run(lambda job: main(job, 5), 1, checkpoint=tmp_path) == [whole[:6]]
    assert await jobs.run(lambda job: main(job, None), 1, checkpoint=tmp_path) == [whole[6:]]


async def test_a_job_resumes_with_more_epochs_but_not_with_other_batches(jobs, tmp_path):
    await jobs.run(lambda job: dealt(job, range(4), 2), 1, checkpoint=tmp_path)
    (error,) = await jobs.run(lambda job: dealt(job, range(4), 1, epochs=2), 1, checkpoint=tmp_path)
    assert isinstance(error, ValueError) and "batch_size=2" in str(error) and "batch_size=1" in str(error)
    more = await jobs.run(lambda job: dealt(job, range(4), 2, epochs=2), 1, checkpoint=tmp_path)
    assert more == [[(1, False, [[0, 1]]), (1, True, [[2, 3]])]]


class Stream(data.IterableDataset):
    def __iter__(self):
        yield 1


async def test_what_cannot_be_dealt_is_refused_by_name(jobs):
    async def main(job):
        for arguments, words in [
            ({"dataset": Stream()}, "Stream is an iterable data set"),
            ({"dataset": data.DataLoader([1])}, "not the DataLoader"),
            ({"dataset": [1], "sampler": data.DistributedSampler([1], 1, 0)}, "DistributedSampler"),
            ({"dataset": [1], "batch_size": 2, "drop_last": True}, "no batch"),
            ({"dataset": [1], "workers": 2}, "workers"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                batches(job, **arguments)
        await dealt(job, first := [1])
        with pytest.raises(RuntimeError, match="no batch left"):
            await dealt(job, first)
        with pytest.raises(ValueError, match="another data set"):
            await dealt(job, [2], epochs=2)
        with pytest.raises(TypeError, match="async for"):
            next(iter(batches(job, first)))

    assert await jobs.run(main, 1) == [None]
