"""Which of many views share memory is found exactly, and without comparing each with each."""

import itertools
import random

import numpy as np
import pytest

from aiocoll._model import overlap
from aiocoll.testing import run_in_loop


def test_it_agrees_with_comparing_every_pair():
    rng, memory, answers = random.Random(0), np.zeros(240, "int16"), []

    def view():
        shape = rng.choice([(240,), (20, 12), (20, 12), (4, 5, 12), (10, 24)])
        cuts = [rng.choice([rng.randrange(n), slice(rng.randrange(n), None, rng.choice([1, 2, 3, -2]))]) for n in shape]
        return memory.reshape(shape)[*cuts, ...]

    for _ in range(4000):
        views = dict(enumerate(view() for _ in range(rng.randint(2, 5))))
        pair = overlap.overlapping_pair(views)
        assert pair is None or np.shares_memory(views[pair[0]], views[pair[1]])
        assert bool(pair) == any(itertools.starmap(np.shares_memory, itertools.combinations(views.values(), 2)))
        answers.append(bool(pair))
    assert 0.2 < np.mean(answers) < 0.8


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: list(x.reshape(-1, 600).T),
        lambda x: list(np.moveaxis(x.reshape(4, -1, 600), -1, 0)),
        lambda x: np.hsplit(x.reshape(-1, 1200)[::-1], 600),
        lambda x: [tile for band in np.vsplit(x.reshape(40, -1), 4) for tile in np.hsplit(band, 150)],
    ],
)
async def test_the_parts_of_one_array_are_not_compared_in_pairs(cut, monkeypatch):
    compared = []
    monkeypatch.setattr(overlap, "shares_memory", lambda *pair: compared.append(pair))

    async def rank(group):
        await group.all_reduce(cut(x := np.arange(24_000.0)))
        assert np.array_equal(x, 2 * np.arange(24_000))

    await run_in_loop(rank, 2)
    assert not compared
