"""Every way in which a small group can fall apart, and what each side then has of the votes."""

import itertools

import pytest

from aiocoll._membership.electorate import Electorate, Probation, Share


def subsets(ranks):
    return [set(each) for count in range(len(ranks) + 1) for each in itertools.combinations(ranks, count)]


@pytest.mark.parametrize("size", range(1, 6))
def test_two_sides_never_both_go_on_unless_both_must_ask_the_store(size):
    everyone, ties = set(range(size)), 0
    stages = [pair for pair in itertools.product(Probation, repeat=2) if abs(pair[0] - pair[1]) < 2]
    for kinds in itertools.combinations_with_replacement("vnp", size):
        electorate = Electorate(size, *([rank for rank in everyone if kinds[rank] == kind] for kind in "np"))
        for places in itertools.product("ab-", repeat=size):
            first, second, dead = ({rank for rank in everyone if places[rank] == place} for place in "ab-")
            for seen, stage in itertools.product(itertools.product(subsets(dead), repeat=2), stages):
                shares = sorted(map(electorate.share, (everyone - first, everyone - second), seen, stage))
                assert shares[0] is Share.MINORITY or shares == [Share.HALF] * 2, (kinds, places, seen, stage)
                ties += shares[0] is Share.HALF
    assert ties or size == 1


def test_the_dead_and_those_on_probation_count_for_nothing():
    assert Electorate(4).share({1, 2, 3}, {1, 2, 3}, Probation.OVER) is Share.MAJORITY
    assert Electorate(4).share({2, 3}, set(), Probation.OVER) is Share.HALF
    grown = Electorate(3, on_probation=[1, 2])
    assert grown.share({1, 2}, set(), Probation.RUNNING) is Share.MAJORITY
    assert grown.share({0}, set(), Probation.RUNNING) is grown.share({1, 2}, set(), Probation.OVER) is Share.MINORITY
    assert grown.share({0}, {0}, Probation.RUNNING) is Share.MAJORITY
