"""Every algorithm, and every choice that tuning makes, run in the simulator."""

import gc
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest
from plans.simulator import Deadlock, Rank, View, elements, simulate, view

from aiocoll._engine import Buffer
from aiocoll._plans import costs, tuning
from aiocoll._plans.algorithms import all_reduce
from aiocoll._plans.algorithms.all_gather import (
    bruck_all_gather,
    direct_all_gather,
    direct_all_gather_object,
    direct_barrier,
    dissemination_barrier,
    mutual_barrier,
)
from aiocoll._plans.algorithms.all_reduce import (
    compressed_all_reduce,
    direct_all_reduce,
    doubling_all_reduce,
    one_shot_all_reduce,
    pairwise_all_reduce,
    ring_all_reduce,
    split_all_reduce,
)
from aiocoll._plans.algorithms.all_to_all import bruck_all_to_all, direct_all_to_all
from aiocoll._plans.algorithms.gather import (
    binomial_gather,
    binomial_scatter,
    direct_gather,
    direct_gather_object,
    direct_scatter,
)
from aiocoll._plans.algorithms.hosts import hosts_of
from aiocoll._plans.algorithms.orders import as_doubling, as_tree
from aiocoll._plans.algorithms.reduce_scatter import direct_reduce_scatter, halving_reduce_scatter
from aiocoll._plans.algorithms.relays import direct_reduce, relayed_broadcast
from aiocoll._plans.algorithms.scan import chain_scan, direct_scan
from aiocoll._plans.algorithms.trees import binomial, chain, star, tree_broadcast, tree_broadcast_object, tree_reduce
from aiocoll._plans.plan import Layout, Receive, Reduce, Schedule, Send, Span, schedule

IN, OUT = Buffer.IN, Buffer.OUT
KIB, MIB = 2**10, 2**20


@dataclass
class Case:
    """The arguments of one call. A call on one array takes `n`; a call on blocks takes `counts`, which sum to it."""

    layout: Layout
    counts: tuple[int, ...]
    root: int = 0
    in_place: bool = False
    even: bool = False
    seed: int = 0
    latency: float = 0.0
    crowded: bool = False

    def __post_init__(self):
        self.hosts = hosts_of(self.layout, self.latency, self.crowded)
        self.p, self.h, self.n = len(self.layout), len(self.hosts), sum(self.counts)
        self.log_h = (self.h - 1).bit_length()
        self.starts = [0, *itertools.accumulate(self.counts)]

    def sends(self, rank):
        """For all_to_all: unless the blocks are even, each rank has counts of its own."""
        return self.counts[rank:] + self.counts[:rank]

    def block(self, rank):
        return slice(self.starts[rank], self.starts[rank + 1])


def layout_of(labels) -> Layout:
    lowest = {}
    return tuple(lowest.setdefault(label, rank) for rank, label in enumerate(labels))


def random_case(seed, smallest=2, one_host=False, even=False, longest=(0, 1, 3, 9)) -> Case:
    rng = random.Random(seed)
    size = rng.choice([rng.randint(smallest, 8), rng.randint(smallest, 18)])
    hosts = rng.randint(1, size)
    layouts = [
        [0] * size,
        range(size),
        [rank % hosts for rank in range(size)],
        [rank // rng.choice([2, 3, 4]) for rank in range(size)],
        [rank // hosts for rank in range(size)],
        [rng.randrange(hosts) for _ in range(size)],
    ]
    even, most = even or rng.random() < 0.3, rng.choice(longest)
    counts = (most,) * size if even else tuple(rng.randint(0, most) for _ in range(size))
    layout = layout_of(layouts[0] if one_host else rng.choice(layouts))
    return Case(layout, counts, rng.randrange(size), rng.random() < 0.5, even, seed, crowded=rng.random() < 0.5)


def run(case: Case, call: str, schedules: list[Schedule]) -> list[Rank]:
    """Give each rank the buffers that the call promises, simulate it, and check the results."""
    everyone, root, n = range(case.p), case.root, case.n
    rooted = call in ("reduce", "gather", "gather_object")
    from_root = call in ("broadcast", "scatter", "broadcast_object")
    own_block = call in ("all_gather", "gather") or call.endswith("_object")
    inputs = [
        elements(rank, case.counts[rank] if own_block else n) if rank == root or not from_root else None
        for rank in everyone
    ]

    buffers = []
    for rank, data in enumerate(inputs):
        given = {} if data is None else {IN: view(list(data))}
        start, count = case.starts[rank], case.counts[rank]
        if call in ("all_reduce", "all_to_all", "scan") or (call == "broadcast" and rank != root):
            given[OUT] = given[IN] if case.in_place and call in ("all_reduce", "scan") else view([None] * n)
        elif call == "reduce" and rank == root:
            given[OUT] = given[IN]
        elif call in ("reduce_scatter", "scatter"):
            given[OUT] = View(given[IN].memory, start, count) if case.in_place and given else view([None] * count)
        elif call == "all_gather" or (call == "gather" and rank == root):
            given[OUT] = view([None] * n)
            if case.in_place:
                given[OUT].memory[case.block(rank)] = data
                given[IN] = View(given[OUT].memory, start, count)
        buffers.append({} if call == "barrier" else given)

    ranks = simulate(case.layout, schedules, buffers, case.seed)

    all_ranks = (1 << case.p) - 1
    gathered = list(itertools.chain(*inputs)) if call in ("all_gather", "gather") else None
    for me in [root] if rooted else everyone:
        rank = ranks[me]
        needed = 1 << root if from_root else (2 << me) - 1 if call == "scan" else all_ranks
        assert (rank.heard[-1] if rank.heard else 1 << me) & needed == needed, "a rank's header went unchecked"
        result = rank.buffers[OUT].read() if OUT in rank.buffers else None
        if "reduce" in call:
            indices = range(n)[case.block(me)] if call == "reduce_scatter" else range(n)
            assert [(x.at, x.ranks, x.final) for x in result] == [(at, all_ranks, case.p > 1) for at in indices]
            assert call != "all_reduce" or result == ranks[0].buffers[OUT].read(), "ranks reduced in different orders"
        elif call == "scan":
            assert [(x.at, x.ranks, x.final) for x in result] == [(at, needed, True) for at in range(n)]
        elif call == "broadcast":
            assert me == root or result == inputs[root]
        elif call == "scatter":
            assert result == inputs[root][case.block(me)]
        elif call == "all_to_all":  # peer's block for me follows its counts[peer:peer + me], taken cyclically
            starts = [(case.starts[(peer + me) % case.p] - case.starts[peer]) for peer in everyone]
            starts = [start + n * (peer + me >= case.p) for peer, start in enumerate(starts)]
            blocks = zip(inputs, starts, case.sends(me), strict=True)
            assert result == [x for data, start, count in blocks for x in data[start : start + count]]
        elif call.endswith("_object"):
            assert rank.blobs == {peer: data for peer, data in enumerate(inputs) if data is not None and peer != me}
        else:
            assert result == gathered
    return ranks


class Algorithm(NamedTuple):
    call: str
    plan: Callable  # (rank, case) -> Plan
    sent: Callable  # case -> the most elements that any rank may send
    crossing: Callable  # case -> the most elements that may pass between hosts, in all
    one_host: bool = False
    several_hosts: bool = False
    packs: bool = False
    even: bool = False
    quadratic: bool = False


def away(c):
    """The blocks of the ranks that are not on the root's host."""
    return sum(count for rank, count in enumerate(c.counts) if c.layout[rank] != c.layout[c.root])


def once_per_host(c):
    """The least there can be: each element enters, or leaves, every host but one."""
    return c.n * (c.h - 1)


def proxied(c):
    """A rank's block to each host, and the blocks for which it is the proxy."""
    return max(c.counts) * (c.h + (-(-c.p // c.hosts.smallest) if c.hosts.largest > 1 else 0))


ALGORITHMS = {
    "direct_all_reduce": Algorithm(
        "all_reduce",
        lambda r, c: direct_all_reduce(r, c.hosts, c.n),
        lambda c: c.n,
        lambda c: 0,
        one_host=True,
        quadratic=True,
    ),
    "star_all_reduce": Algorithm(
        "all_reduce", lambda r, c: split_all_reduce(r, c.hosts, c.n, 1), lambda c: c.n, lambda c: 0, one_host=True
    ),
    "mutual_barrier": Algorithm(
        "barrier", lambda r, c: mutual_barrier(r, c.hosts), lambda c: 0, lambda c: 0, one_host=True, quadratic=True
    ),
    "direct_scan": Algorithm(
        "scan",
        lambda r, c: direct_scan(r, c.hosts, c.n, False),
        lambda c: c.n * c.p,
        lambda c: c.n * c.p**2,
        packs=True,
        quadratic=True,
    ),
    "chain_scan": Algorithm(
        "scan",
        lambda r, c: chain_scan(r, c.p, c.n, False, c.seed % 2 == 1),
        lambda c: c.n,
        lambda c: c.n * c.p,
        quadratic=True,
    ),
    "split_all_reduce": Algorithm(
        "all_reduce",
        lambda r, c: split_all_reduce(r, c.hosts, c.n, c.p - c.seed % (c.p - 1)),
        lambda c: c.n,
        lambda c: 0,
        one_host=True,
        quadratic=True,
    ),
    "doubling_all_reduce": Algorithm(
        "all_reduce",
        lambda r, c: doubling_all_reduce(r, c.hosts, c.n),
        lambda c: c.n * (c.log_h + (c.hosts.largest > 1)),
        lambda c: c.n * c.h * c.log_h,
    ),
    "ring_all_reduce": Algorithm(
        "all_reduce",
        lambda r, c: ring_all_reduce(r, c.hosts, c.n),
        lambda c: 2 * (c.h - 1) * -(-c.n // (c.h * c.hosts.smallest)) + c.n * (c.hosts.largest > 1),
        lambda c: 2 * once_per_host(c),
        quadratic=True,
    ),
    "pairwise_all_reduce": Algorithm(
        "all_reduce",
        lambda r, c: pairwise_all_reduce(r, c.hosts, c.n),
        lambda c: 2 * (c.h - 1) * -(-c.n // (c.h * c.hosts.smallest)) + c.n * (c.hosts.largest > 1),
        lambda c: 2 * once_per_host(c),
        several_hosts=True,
        quadratic=True,
    ),
    "one_shot_all_reduce": Algorithm(
        "all_reduce",
        lambda r, c: one_shot_all_reduce(r, c.hosts, c.n, as_doubling(c.h) if c.seed % 2 == 0 else ()),
        lambda c: c.n * c.h,
        lambda c: c.h * once_per_host(c),
        several_hosts=True,
        quadratic=True,
    ),
    **{
        f"compressed_all_reduce{'_in_one_shot' * one_shot}": Algorithm(
            "all_reduce",
            lambda r, c, one_shot=one_shot: compressed_all_reduce(r, c.hosts, c.n, c.hosts.smallest, one_shot),
            lambda c: c.n * (c.h + 1),
            lambda c, one_shot=one_shot: (c.h if one_shot else 2) * once_per_host(c),
            several_hosts=True,
            quadratic=True,
        )
        for one_shot in (False, True)
    },
    "star_broadcast": Algorithm(
        "broadcast", lambda r, c: tree_broadcast(r, c.hosts, c.n, c.root, star), lambda c: c.n * c.h, once_per_host
    ),
    "relayed_broadcast": Algorithm(
        "broadcast",
        lambda r, c: relayed_broadcast(r, c.hosts, c.n, c.root),
        lambda c: c.n + c.h + c.n * (c.hosts.largest > 1),
        once_per_host,
        several_hosts=True,
        quadratic=True,
    ),
    **{
        f"{'relayed' if relayed else 'direct'}_reduce": Algorithm(
            "reduce",
            lambda r, c, relayed=relayed: direct_reduce(r, c.hosts, c.n, c.root, as_tree(chain, c.h), relayed),
            lambda c: c.n,
            lambda c, relayed=relayed: once_per_host(c) + c.n * relayed,
            several_hosts=True,
            quadratic=relayed,
        )
        for relayed in (False, True)
    },
    "direct_barrier": Algorithm(
        "barrier", lambda r, c: direct_barrier(r, c.hosts), lambda c: 0, lambda c: 0, quadratic=True
    ),
    "binomial_broadcast": Algorithm(
        "broadcast",
        lambda r, c: tree_broadcast(r, c.hosts, c.n, c.root, binomial),
        lambda c: c.n * (c.log_h + (c.hosts.largest > 1)),
        once_per_host,
    ),
    "chain_broadcast": Algorithm(
        "broadcast",
        lambda r, c: tree_broadcast(r, c.hosts, c.n, c.root, chain),
        lambda c: c.n * (1 + (c.hosts.largest > 1)),
        once_per_host,
    ),
    **{
        f"{tree.__name__}_reduce{'_in_lanes' * lanes}": Algorithm(
            "reduce",
            lambda r, c, tree=tree, lanes=lanes: tree_reduce(
                r, c.hosts, c.n, c.root, tree, c.hosts.smallest if lanes else 1
            ),
            lambda c: c.n,
            once_per_host,
        )
        for tree in (binomial, chain)
        for lanes in (False, True)
    },
    "direct_reduce_scatter": Algorithm(
        "reduce_scatter",
        lambda r, c: direct_reduce_scatter(r, c.hosts, c.counts),
        lambda c: c.n - min(c.counts),
        once_per_host,
        quadratic=True,
    ),
    "halving_reduce_scatter": Algorithm(
        "reduce_scatter",
        lambda r, c: halving_reduce_scatter(r, c.hosts, c.counts),
        lambda c: c.n,
        once_per_host,
        packs=True,
        quadratic=True,
    ),
    "direct_all_gather": Algorithm(
        "all_gather", lambda r, c: direct_all_gather(r, c.hosts, c.counts), proxied, once_per_host, quadratic=True
    ),
    "bruck_all_gather": Algorithm(
        "all_gather",
        lambda r, c: bruck_all_gather(r, c.hosts, c.counts),
        lambda c: max(c.counts) * c.hosts.largest * (c.h - 1) + c.n * (c.hosts.largest > 1),
        once_per_host,
        packs=True,
        quadratic=True,
    ),
    "direct_gather": Algorithm(
        "gather", lambda r, c: direct_gather(r, c.hosts, c.counts, c.root), lambda c: max(c.counts), away
    ),
    "binomial_gather": Algorithm(
        "gather",
        lambda r, c: binomial_gather(r, c.hosts, c.counts, c.root),
        lambda c: c.n,
        lambda c: away(c) * c.log_h,
        packs=True,
    ),
    "direct_scatter": Algorithm(
        "scatter", lambda r, c: direct_scatter(r, c.hosts, c.counts, c.root), lambda c: c.n - c.counts[c.root], away
    ),
    "binomial_scatter": Algorithm(
        "scatter",
        lambda r, c: binomial_scatter(r, c.hosts, c.counts, c.root),
        lambda c: c.n,
        lambda c: away(c) * c.log_h,
        packs=True,
    ),
    "direct_all_to_all": Algorithm(
        "all_to_all",
        lambda r, c: direct_all_to_all(r, c.sends(r), c.sends(r)),
        lambda c: c.n - min(c.counts),
        lambda c: sum(n for r in range(c.p) for peer, n in enumerate(c.sends(r)) if c.layout[r] != c.layout[peer]),
        quadratic=True,
    ),
    "bruck_all_to_all": Algorithm(
        "all_to_all",
        lambda r, c: bruck_all_to_all(r, c.p, c.counts[0]),
        lambda c: c.n * (c.p - 1).bit_length() // 2,
        lambda c: c.p * c.n * (c.p - 1).bit_length() // 2,
        packs=True,
        even=True,
        quadratic=True,
    ),
    "dissemination_barrier": Algorithm(
        "barrier", lambda r, c: dissemination_barrier(r, c.hosts), lambda c: 0, lambda c: 0
    ),
    "binomial_broadcast_object": Algorithm(
        "broadcast_object",
        lambda r, c: tree_broadcast_object(r, c.hosts, c.root, binomial),
        lambda c: c.counts[c.root] * (c.log_h + 1),
        lambda c: c.counts[c.root] * (c.h - 1),
    ),
    "direct_all_gather_object": Algorithm(
        "all_gather_object", lambda r, c: direct_all_gather_object(r, c.hosts), proxied, once_per_host, quadratic=True
    ),
    "direct_gather_object": Algorithm(
        "gather_object", lambda r, c: direct_gather_object(r, c.hosts, c.root), lambda c: max(c.counts), away
    ),
}


def check(algorithm: Algorithm, case: Case, segment: int, lag: int) -> None:
    segment = max(1, case.n) if algorithm.packs else segment
    schedules = [schedule(algorithm.plan(rank, case), segment, lag) for rank in range(case.p)]
    ranks = run(case, algorithm.call, schedules)
    assert max(rank.published + rank.transmitted for rank in ranks) <= algorithm.sent(case)
    assert sum(rank.transmitted for rank in ranks) <= algorithm.crossing(case)


@pytest.fixture(autouse=True)
def small_int8_blocks(monkeypatch):
    monkeypatch.setattr(all_reduce, "INT8_BLOCK", 2)
    monkeypatch.setattr(tuning, "INT8_BLOCK", 2)


@pytest.mark.parametrize("lag", [0, 1, 2, 50])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_is_right_and_within_its_bounds(name, lag):
    algorithm = ALGORITHMS[name]
    for seed in range(1000 * lag, 1000 * lag + 30):
        case = random_case(seed, one_host=algorithm.one_host, even=algorithm.even)
        if algorithm.several_hosts and case.h == 1:
            continue
        try:
            check(algorithm, case, segment=(1, 2, 3, 1000)[seed % 4], lag=lag)
        except AssertionError as error:
            error.add_note(repr(case))
            raise


@pytest.fixture
def without_gc():
    """The collector would walk millions of steps again and again, and free none."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * each.quadratic) for name, each in ALGORITHMS.items()]
)
def test_algorithm_runs_at_1024_ranks(name, without_gc):
    algorithm = ALGORITHMS[name]
    # 205 hosts of 4 or 5 ranks, none adjacent, so that neither the hosts nor the lanes come out even.
    layout = layout_of(0 if algorithm.one_host else rank % 205 for rank in range(1024))
    sparse = algorithm.call in ("all_reduce", "reduce", "broadcast", "scan") and not name.startswith(
        ("ring", "pairwise")
    )
    counts = tuple(int(rank < 9 or not sparse) for rank in range(1024))
    check(algorithm, Case(layout, counts, root=700, in_place=True), segment=2, lag=1)


CHOICES = {
    "all_reduce": (lambda r, c: tuning.all_reduce(r, c.hosts, c.n, 4), "copy direct star split doubling ring"),
    "reduce": (lambda r, c: tuning.reduce(r, c.hosts, c.n, 4, c.root), "copy direct split binomial chain"),
    "reduce_scatter": (lambda r, c: tuning.reduce_scatter(r, c.hosts, c.counts, 4), "copy direct halving"),
    "broadcast": (lambda r, c: tuning.broadcast(r, c.hosts, c.n, c.root), "direct binomial chain"),
    "all_gather": (lambda r, c: tuning.all_gather(r, c.hosts, c.counts), "direct bruck"),
    "gather": (lambda r, c: tuning.gather(r, c.hosts, c.counts, c.root), "direct binomial"),
    "scatter": (lambda r, c: tuning.scatter(r, c.hosts, c.counts, c.root), "direct binomial"),
    "all_to_all": (
        lambda r, c: tuning.all_to_all(r, c.hosts, c.sends(r), c.sends(r), c.even),
        "direct bruck",
    ),
    "barrier": (lambda r, c: tuning.barrier(r, c.hosts), "mutual direct dissemination"),
    "broadcast_object": (lambda r, c: tuning.broadcast_object(r, c.hosts, c.root), "direct binomial"),
    "all_gather_object": (lambda r, c: tuning.all_gather_object(r, c.hosts), "direct"),
    "gather_object": (lambda r, c: tuning.gather_object(r, c.hosts, c.root), "direct"),
}


@pytest.fixture
def small_thresholds(monkeypatch):
    """So that short arrays cross every one."""
    for name, value in list(vars(tuning).items()):
        if name.isupper() and isinstance(value, int) and value >= 512:
            monkeypatch.setattr(tuning, name, max(1, value // 2048))
    for name in "FASTEST_RATE", "BYTES_PER_TRIP", "MOST_IN_FLIGHT":
        monkeypatch.setattr(costs, name, getattr(costs, name) // 2048)


@pytest.mark.parametrize("call", CHOICES)
def test_every_choice_is_right_and_the_same_on_all_ranks(call, small_thresholds):
    choose, expected = CHOICES[call]
    seen = set()
    for seed in range(120):
        case = random_case(seed, smallest=1, longest=(0, 1, 1, 4, 20 if "reduce" in call else 150))
        names, schedules, *_ = zip(*(choose(rank, case) for rank in range(case.p)), strict=True)
        assert len(set(names)) == 1
        run(case, call, schedules)
        seen.add(names[0])
    assert seen == set(expected.split())


@pytest.mark.parametrize(
    ("size", "crowded", "owners"),
    [
        (2, False, [2, 2, 2, 2, 2]),
        (8, False, [8, 2, 5, 8, 8]),
        (16, False, [16, 4, 8, 16, 16]),
        (32, False, [1, 5, 11, 22, 32]),
        (8, True, [1, 1, 1, 4, 8]),
    ],
)
def test_more_ranks_of_a_host_share_a_sum_as_it_grows(size, crowded, owners):
    hosts = hosts_of((0,) * size, crowded=crowded)

    def reduces(rank, nbytes):
        tasks = tuning.all_reduce(rank, hosts, nbytes // 4, 4).schedule.incoming
        return any(isinstance(task.step, Reduce) for task in tasks)

    sizes = 8, 4 * KIB, 16 * KIB, 64 * KIB, MIB
    assert [sum(reduces(rank, nbytes) for rank in range(size)) for nbytes in sizes] == owners


def test_crowding_never_changes_the_order_of_a_sum(small_thresholds):
    for seed in range(40):
        roomy = replace(random_case(seed, one_host=True, longest=(1, 4)), crowded=False)
        orders = []
        for case in roomy, replace(roomy, crowded=True):
            schedules = [tuning.all_reduce(rank, case.hosts, case.n, 1).schedule for rank in range(case.p)]
            orders.append([x.order for x in run(case, "all_reduce", schedules)[0].buffers[OUT].read()])
        assert orders[0] == orders[1]


NARROW_CHOICES = {
    "all_reduce": (lambda r, c, narrow: tuning.all_reduce(r, c.hosts, c.n, 2, narrow), "doubling pairwise"),
    "reduce": (lambda r, c, narrow: tuning.reduce(r, c.hosts, c.n, 2, c.root, narrow), "binomial chain"),
    "reduce_scatter": (
        lambda r, c, narrow: tuning.reduce_scatter(r, c.hosts, c.counts, 2, narrow),
        "direct",
    ),
}


FAR_CHOICES = {
    "all_reduce": {"one-shot", "pairwise"},
    "reduce": {"direct", "relayed"},
    "broadcast": {"direct", "relayed"},
}


@pytest.mark.parametrize(
    ("call", "codec"), [*((call, None) for call in CHOICES), *((c, "float32") for c in NARROW_CHOICES)]
)
def test_the_latency_changes_the_route_and_never_the_order_of_a_sum(call, codec, small_thresholds):
    choose = (lambda r, c: NARROW_CHOICES[call][0](r, c, codec)) if codec else CHOICES[call][0]
    replacements = set()
    for seed in range(60):
        near = random_case(seed, longest=(0, 1, 1, 4, 20 if "reduce" in call else 150))
        results, names = [], []
        for latency in 0, (2e-4, 3e-3, 0.1)[seed % 3]:
            case = replace(near, latency=latency)
            choices = [choose(rank, case) for rank in range(case.p)]
            (name,) = {choice.name for choice in choices}
            ranks = run(case, call, [choice.schedule for choice in choices])
            assert not (codec and any(rank.narrowed for rank in ranks)), case
            results.append([[x.order for x in rank.buffers[OUT].read()] for rank in ranks if OUT in rank.buffers])
            names.append(name)
        assert results[0] == results[1], (case, names)
        replacements |= {names[1]} - {names[0]}
    already_usual = (NARROW_CHOICES[call][1].split() if codec else []) + ["direct"] * call.endswith("gather_object")
    assert replacements | set(already_usual) == FAR_CHOICES.get(call, {"direct"}) | set(already_usual)


@pytest.mark.parametrize("hosts", [4, 8, 16, 100])
def test_on_a_long_link_a_small_call_takes_one_trip_and_a_large_one_two(hosts):
    def trips(*choices):
        return sum(
            len({task.round for task in choice.schedule.outgoing + choice.schedule.incoming}) for choice in choices
        )

    for call, (choose, _) in CHOICES.items():
        small, large = (Case(tuple(range(hosts)), (block,) * hosts, even=True, latency=0.02) for block in (1, MIB))
        assert (trips(choose(1, small)), trips(choose(1, large))) in [(1, 1), (1, 2)], call
    tally, _, barrier = tuning.agree(1, small.hosts)
    assert trips(tally, barrier, *tuning.admit(1, small.hosts)) == 3


def test_compression_rounds_a_value_at_most_twice_however_many_hosts_there_are(small_thresholds):
    seen = set()
    for seed in range(60):
        near = random_case(seed, longest=(0, 1, 4, 40))
        if near.h == 1:
            assert tuning.compressed(0, near.hosts, near.n, 4, "int8") is None
            continue
        results = []
        for case in near, replace(near, latency=0.1):
            choices = [tuning.compressed(rank, case.hosts, case.n, 4, "int8") for rank in range(case.p)]
            results.append(run(case, "all_reduce", [choice.schedule for choice in choices])[0].buffers[OUT].read())
        assert results[0] == results[1]
        seen |= {(choices[0].name, element.roundings) for element in results[0]}
    assert seen == {("one-shot", 1), ("pairwise", 2)}


@pytest.mark.parametrize("call", NARROW_CHOICES)
def test_narrow_floats_keep_every_partial_result_wide(call, small_thresholds):
    choose, expected = NARROW_CHOICES[call]
    widened, plain_plans_narrow = set(), False
    for seed in range(150):
        case = random_case(seed, longest=(0, 1, 1, 4, 40))
        plain, choices = ([choose(rank, case, narrow) for rank in range(case.p)] for narrow in ("", "float32"))
        assert len({(choice.name, choice.codec) for choice in choices}) == 1
        assert not any(rank.narrowed for rank in run(case, call, [choice.schedule for choice in choices])), case
        plain_plans_narrow = plain_plans_narrow or any(r.narrowed for r in run(case, call, [c.schedule for c in plain]))
        widened |= {choice.name for choice in choices if choice.codec}
    assert widened == set(expected.split()) and plain_plans_narrow


@pytest.mark.parametrize("call", NARROW_CHOICES)
def test_wide_segments_fit_the_links_and_their_windows_stay_small(call):
    for layout, block in itertools.product(layouts_of_eight(), (100, 60 * KIB, 2**33)):
        for rank in range(8):
            _, chosen, widened, _ = NARROW_CHOICES[call][0](rank, Case(layout, (block,) * 8, root=3), "float32")
            segment = chosen.segment * (4 if widened else 2)
            assert segment <= 256 * KIB and chosen.windows * chosen.depth * segment <= 4 * MIB


def layouts_of_eight():
    for sizes in itertools.chain(*(itertools.combinations_with_replacement(range(1, 9), n) for n in range(1, 9))):
        if sum(sizes) == 8:
            yield layout_of(host for host, size in enumerate(sizes) for _ in range(size))


@pytest.mark.parametrize("call", CHOICES)
def test_segments_fit_the_links_and_extra_memory_stays_small(call):
    itemsize = 4 if "reduce" in call else 1
    for layout, block in itertools.product(layouts_of_eight(), (0, 100, 4 * KIB, 60 * KIB, MIB, 2**33)):
        case = Case(layout, (block,) * 8, root=3, even=True)
        for rank in range(8):
            chosen = CHOICES[call][0](rank, case).schedule
            assert chosen.segment * itemsize <= (MIB if case.h == 8 else 256 * KIB)
            assert (chosen.scratch + chosen.windows * chosen.depth * chosen.segment) * itemsize <= 2 * MIB


def test_packed_arrays_fit_in_the_smallest_segment():
    assert tuning.PACKED_ARRAY <= tuning.SMALLEST_SEGMENT <= min(tuning.SHARED_SEGMENT, tuning.TCP_SEGMENT)


@pytest.mark.parametrize("call", ["all_reduce", "reduce", "reduce_scatter"])
@pytest.mark.parametrize("block", [1, MIB])
def test_one_host_reduces_in_one_step_so_that_half_floats_round_once(call, block):
    case = Case((0,) * 5, (block,) * 5)
    for rank in range(5):
        steps = [task.step for task in CHOICES[call][0](rank, case).schedule.incoming]
        assert all(len(step.inputs) == 5 and step.final for step in steps if isinstance(step, Reduce))


def simulate_pair(plan, layout=(0, 1), segment=2, seed=0):
    buffers = [{IN: view(elements(rank, 4)), OUT: view([None] * 4)} for rank in range(2)]
    return simulate(layout, [schedule(plan(rank), segment, 1) for rank in range(2)], buffers, seed)


def test_simulator_finds_a_deadlock():
    with pytest.raises(Deadlock):
        simulate_pair(lambda rank: [[Receive(1 - rank, Span(OUT, 0, 4))], [Send((1 - rank,), Span(IN, 0, 4))]])


def test_simulator_buffers_one_segment_in_shared_memory_and_none_on_tcp():
    def send_first(times):
        return lambda rank: [[Send((1 - rank,), Span(IN, 0, 1))] * times, [Receive(1 - rank, Span(OUT, 0, 1))] * times]

    with pytest.raises(Deadlock):
        simulate_pair(send_first(1), layout=(0, 1))
    with pytest.raises(AssertionError, match="expected"):  # the send got through, and so the wrong round is noticed
        simulate_pair(send_first(1), layout=(0, 0))
    with pytest.raises(Deadlock):
        simulate_pair(send_first(2), layout=(0, 0))


def test_simulator_checks_message_lengths():
    with pytest.raises(AssertionError, match="expected"):
        simulate_pair(lambda rank: [[Receive(0, Span(OUT, 0, 3)) if rank else Send((1,), Span(IN, 0, 4))]])


def test_simulator_finds_a_send_that_races_with_its_own_round():
    def forward_too_soon(rank):
        if rank:
            return [[Receive(0, Span(OUT, 0, 4)), Send((0,), Span(OUT, 0, 4))]]
        return [[Send((1,), Span(IN, 0, 4)), Receive(1, Span(OUT, 0, 4))]]

    with pytest.raises(AssertionError, match="before it was written"):
        for seed in range(20):
            simulate_pair(forward_too_soon, seed=seed)


def test_simulator_refuses_to_cut_spans_that_partly_overlap():
    with pytest.raises(AssertionError, match="partly overlap"):
        simulate_pair(lambda rank: [[Send((1 - rank,), Span(OUT, 0, 3)), Receive(1 - rank, Span(OUT, 1, 3))]])
