"""The rules by which keyed calls pair up and take their turns, under seeded schedules with no I/O."""

import collections
import itertools
import random

import pytest

from aiocoll._engine import Meetings


class World:
    """Ranks whose notes are delivered in order for each pair, and otherwise at any time."""

    def __init__(self, size, abandoned_kept=1 << 16):
        self.ranks = [Meetings(rank, size, abandoned_kept) for rank in range(size)]
        self.wires = {(a, b): collections.deque() for a in range(size) for b in range(size) if a != b}
        self.calls, self.pending, self.made = {}, {}, collections.Counter()
        self.orders, self.abandoned = [[] for _ in self.ranks], [{} for _ in self.ranks]
        self.withdrawn = collections.defaultdict(set)

    def come(self, rank, key):
        call = len(self.calls) + 1
        self.calls[call] = key, self.made[rank, key]
        self.made[rank, key] += 1
        self.pending[call] = rank
        self.ranks[rank].come(call, key)
        self.collect(rank)

    def withdraw(self, call):
        rank = self.pending[call]
        if self.ranks[rank].withdraw(call):
            self.withdrawn[self.calls[call]].add(rank)
        self.collect(rank)

    def deliver(self, sender, receiver):
        self.ranks[receiver].hear(sender, self.wires[sender, receiver].popleft())
        self.collect(receiver)

    def collect(self, rank):
        notes, outcomes = self.ranks[rank].take()
        for other in set(range(len(self.ranks))) - {rank}:
            self.wires[rank, other] += notes
        for call, is_due, who in outcomes:
            del self.pending[call]
            if is_due:
                self.orders[rank].append(self.calls[call])
            else:
                self.abandoned[rank][self.calls[call]] = who

    def busy_wires(self):
        return [pair for pair, wire in self.wires.items() if wire]

    def settle(self):
        while busy := self.busy_wires():
            self.deliver(*busy[0])


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_call_runs_in_one_order_on_all_ranks_or_is_abandoned_on_all(size):
    due = abandoned = 0
    for seed in range(300):
        rng, world = random.Random(seed), World(size)
        keys = rng.choices("abcde"[: rng.randint(1, 5)], k=12)
        programs = [rng.sample(keys, len(keys)) for _ in range(size)]
        while any(programs) or world.busy_wires():
            rank, step = rng.randrange(size), rng.random()
            if step < 0.3 and programs[rank]:
                world.come(rank, programs[rank].pop())
            elif step < 0.3 + 0.2 / size**3 and world.pending:
                world.withdraw(rng.choice(list(world.pending)))
            elif busy := world.busy_wires():
                world.deliver(*rng.choice(busy))
        assert not world.pending and not any(each.keys_kept for each in world.ranks), seed
        for order, given_up in zip(world.orders, world.abandoned, strict=True):
            assert order == world.orders[0] and given_up.keys() == world.withdrawn.keys(), seed
            assert len(order) + len(given_up) == len(keys), seed
            for (key, _), quitter in given_up.items():
                assert any(quitter in ranks for (other, _), ranks in world.withdrawn.items() if other == key), seed
        due, abandoned = due + len(world.orders[0]), abandoned + len(world.withdrawn)
    assert due > 500 and (abandoned > 200 or size == 1)


def test_a_retired_key_runs_on_no_rank_beyond_the_calls_that_its_retirer_had_made():
    for seed in range(300):
        rng, world, limit = random.Random(seed), World(3), None
        programs, at = [rng.sample("aaaabb", 6) for _ in range(3)], rng.randrange(40)
        for step in itertools.count():
            if step == at:
                world.ranks[0].retire("a"), world.collect(0)
                limit = world.made[0, "a"]
            elif rng.random() < 0.3 and programs[rank := rng.randrange(3)]:
                world.come(rank, programs[rank].pop())
            elif busy := world.busy_wires():
                world.deliver(*rng.choice(busy))
            elif step > at and not any(programs):
                break
        assert not world.pending and world.orders[0] == world.orders[1] == world.orders[2], seed
        assert sorted(world.orders[0]) == [*(("a", number) for number in range(limit)), ("b", 0), ("b", 1)], seed


def test_a_call_that_waits_for_a_caller_holds_up_no_other():
    world = World(3)
    for rank in (0, 1):
        world.come(rank, "stuck")
    for rank in range(3):
        world.come(rank, "free")
    world.settle()
    assert world.orders == [[("free", 0)]] * 3


def give_up(world, key):
    world.come(0, key)
    world.withdraw(len(world.calls))
    world.settle()


def test_only_the_latest_abandoned_keys_are_kept():
    world = World(2, abandoned_kept=10)
    for key in range(100):
        give_up(world, str(key))
    assert [each.keys_kept for each in world.ranks] == [10, 10]
    world.come(1, "90")
    assert world.abandoned[1] == {("90", 0): 0}


def test_a_rank_may_be_any_number_of_calls_behind_on_one_key():
    world = World(2, abandoned_kept=2)
    for _ in range(50):
        give_up(world, "metrics")
    world.come(0, "metrics")
    for _ in range(51):
        world.come(1, "metrics")
    world.settle()
    assert world.orders == [[("metrics", 50)]] * 2 and len(world.abandoned[1]) == 50


def test_ranks_that_have_forgotten_different_keys_never_run_different_calls_together():
    world = World(2, abandoned_kept=1)
    world.come(0, "a"), world.withdraw(1), world.come(1, "b"), world.withdraw(2)
    world.settle()  # rank 0 now remembers only "b", and rank 1 only "a"
    world.come(0, "a"), world.settle()
    world.come(1, "a"), world.come(1, "a"), world.come(0, "a")
    with pytest.raises(RuntimeError, match="which calls pair up"):
        world.settle()
    assert world.orders == [[], []]
