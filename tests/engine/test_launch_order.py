"""The launch order, under a simulated network that delays and reorders, and calls that are given up."""

import graphlib
import itertools
import random

import pytest

from aiocoll._engine import LaunchOrder

RANKS, CALLS = 5, 30


def simulate(rng):
    """What each rank launched, in order, and the calls that it should have launched."""
    orders, launched = [LaunchOrder() for _ in range(RANKS)], [[] for _ in range(RANKS)]
    members = {call: rng.sample(range(RANKS), rng.randint(1, RANKS)) for call in range(CALLS)}
    streams, proposals = rng.sample(range(2**62), CALLS), {call: [] for call in members}
    expected = [{call for call in members if rank in members[call]} for rank in range(RANKS)]
    steps = [("propose", call, rank) for call in members for rank in members[call]]
    while steps:
        step, call, rank = steps.pop(rng.randrange(len(steps)))
        local = (call * 7 + rank * 11) % CALLS  # ranks number their calls differently
        if step == "propose":
            proposals[call].append(orders[rank].propose(local, streams[call]))
            if len(proposals[call]) == len(members[call]):
                steps += [("decide" if rng.random() < 0.9 else "withdraw", call, each) for each in members[call]]
            continue
        if step == "withdraw":
            expected[rank].remove(call)
        due = orders[rank].decide(local, max(proposals[call])) if step == "decide" else orders[rank].withdraw(local)
        launched[rank] += [next(c for c in members if (c * 7 + rank * 11) % CALLS == each) for each in due]
    return launched, expected


@pytest.mark.parametrize("seed", range(0, 400, 100))
def test_every_call_is_launched_and_one_order_fits_all_ranks(seed):
    for each in range(seed, seed + 100):
        launched, expected = simulate(random.Random(each))
        assert [sorted(calls) for calls in launched] == [sorted(calls) for calls in expected], each
        sorter = graphlib.TopologicalSorter()
        for before, after in itertools.chain.from_iterable(map(itertools.pairwise, launched)):
            sorter.add(after, before)
        sorter.prepare()  # a cycle is a deadlock
