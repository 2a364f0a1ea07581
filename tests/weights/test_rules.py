"""The parts with no I/O: the codec, plans, histories and chains."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocoll import Member, _engine
from aiocoll._weights import chain, deltas, history
from aiocoll._weights.boxes import Box
from aiocoll._weights.manifest import Manifest, Part, Request, encode
from aiocoll._weights.plan import Plan

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@seeded
@given(
    st.sampled_from([1, 2, 4, 8, 16]), st.integers(1, 3000), st.sampled_from([0, 0.001, 0.1, 1]), st.integers(0, 2**32)
)
def test_changes_give_back_the_very_bits(itemsize, count, share, seed):
    rng, size = np.random.default_rng(seed), itemsize * count
    before = rng.integers(256, size=size + 1, dtype=np.uint8)[1:]  # which is not aligned
    after = np.where(rng.random(size) < share, rng.integers(256, size=size, dtype=np.uint8), before)
    changes, unpacked = deltas.diff(before, after, itemsize, 1, np.inf), np.empty_like(after)
    assert bool(changes) == (before != after).any()
    deltas.patch(before, changes)
    deltas.unpack(unpacked, deltas.pack(after, itemsize))
    assert (before == after).all() and (unpacked == after).all()


@pytest.mark.parametrize("gap", [0, 63, 64, 254, 255, 256, 509, 510, 511])
def test_a_gap_is_a_sum_of_bytes_and_a_difference_is_folded(gap):
    before, after = np.zeros((2, 1100), np.uint16)
    after[[gap, 2 * gap + 1]] = 1, 65535
    gaps, planes = np.empty(20, np.uint8), np.empty((2, 2), np.uint8)
    used, count = _engine.find_changes(before.view(np.uint8), after.view(np.uint8), gaps, planes)
    assert gaps[:used].tolist() == ([255] * (gap // 255) + [gap % 255]) * 2
    assert count == 2 and planes.tolist() == [[2, 1], [0, 0]]


def test_too_many_changes_are_given_up():
    before, after = np.zeros(1 << 20, np.uint8), np.random.default_rng(0).integers(256, size=1 << 20, dtype=np.uint8)
    assert deltas.diff(before, after, 2, 0.5, np.inf) is None and deltas.diff(before, after, 2, 1, 1 << 19) is None
    assert deltas.size_of(deltas.diff(before, before + 1, 2, 1, 1 << 19)) < 1000


@seeded
@given(st.binary(max_size=40), st.integers(0, 40), st.sampled_from([1, 2, 3, 8]))
def test_malformed_changes_stay_inside_their_array(gaps, count, width):
    memory = np.zeros(24 * 100, np.uint8)
    try:
        _engine.apply_changes(memory[:240], np.frombuffer(gaps, np.uint8), np.ones((width, count), np.uint8))
    except ValueError:
        pass
    else:
        assert count == sum(byte != 255 for byte in gaps)
    assert not memory[240:].any()


def test_a_frame_larger_than_its_piece_is_refused():
    with pytest.raises(ValueError, match="larger than its piece"):
        deltas.unpack(np.empty(8, np.uint8), deltas.pack(np.zeros(1 << 20, np.uint8), 1))


@st.composite
def boxes(draw, shape):
    bounds = [sorted(draw(st.tuples(st.integers(0, length), st.integers(0, length)))) for length in shape]
    return Box(tuple(start for start, _ in bounds), tuple(end - start for start, end in bounds))


@seeded
@given(st.data(), st.lists(st.integers(1, 60), max_size=3).map(tuple))
def test_a_plan_takes_each_wanted_element_once_from_a_rank_that_holds_it(data, shape):
    def part(box):
        return Part(("w",), "int64", 8, shape, box)

    whole = Box.whole(shape)
    held = data.draw(st.lists(boxes(shape) | st.just(whole), min_size=1, max_size=5))
    wanted, counts, covered = data.draw(boxes(shape)), np.zeros(shape, int), np.zeros(shape, bool)
    for box in held:
        covered[box.within(whole)] = True
    manifest, request = Manifest([encode([part(box)]) for box in held]), Request.of([part(wanted)], True)
    if not covered[wanted.within(whole)].all():
        with pytest.raises(ValueError, match="is incomplete"):
            Plan(manifest, request)
        return
    plan = Plan(manifest, request)
    for piece in plan.pieces:
        assert piece.size == 8 * sum(segment.box.size for segment in piece.segments) <= 64 << 10
        for segment in piece.segments:
            assert not shape or segment.box.overlap(held[piece.rank]) == segment.box
            counts[segment.box.within(whole)] += 1
    assert (counts[wanted.within(whole)] == 1).all() and counts.sum() == wanted.size
    spans = sorted((piece.start, piece.end) for piece in plan.pieces)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*spans, (plan.size, 0)]))


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 300)), min_size=1, max_size=300))
def test_a_history_is_bounded_and_leads_to_the_latest(steps):
    kept, number = (), 1
    for skipped, size in steps:
        kept = history.extend(kept, [history.Patch(number, number := number + skipped, (bytes(size),))], 1000)
        assert history.weigh(kept) <= max(250, size) and kept[-1].number == number
    for held in range(number + 1):
        if (patches := history.route(kept, held, number)) is not None:
            assert [held, *(patch.number for patch in patches)] == [*(patch.base for patch in patches), number]
    assert history.route(kept, kept[0].base, number) == kept and history.route(kept, 0, number) is None


@pytest.mark.parametrize("seed", range(100))
def test_whoever_is_frozen_the_rest_form_one_chain_that_enters_each_host_once(seed):
    rng = random.Random(seed)
    members = [Member(id, rng.choice("abcd"), id, chain.subscriber_role(rng.choice("xy"))) for id in range(20)]
    members.append(leader := Member(20, "t", 20, chain.Seat("crew", 0, 2).role))
    members.append(Member(21, "t", 21, chain.Seat("crew", 1, 2).role))
    frozen = set(rng.sample(members[:20], rng.randrange(15)))
    running, parents = [each for each in members[:20] if each not in frozen], {}
    for member in running:
        current, linked = None, []
        for _ in members:  # each round, what it has linked to either serves or proves overdue
            ready, overdue = set(linked) - frozen, set(linked) & frozen
            current, linked = chain.choose(
                chain.sources(member, members), current, ready.__contains__, overdue.__contains__
            )
        parents[member] = current
    for role in {member.role for member in running}:
        followers = {parents[member]: member for member in running if member.role == role}
        order = [followers.pop(leader)]
        while order[-1] in followers:
            order.append(followers.pop(order[-1]))
        assert sorted(order) == [member for member in running if member.role == role]
        assert len(list(itertools.groupby(each.host for each in order))) == len({each.host for each in order})


def test_a_newcomer_is_never_first_and_its_follower_keeps_its_source_meanwhile():
    first, second, newcomer = (Member(id, host, id, "subscriber x") for id, host in enumerate("aba"))
    members = [first, second, newcomer, Member(3, "t", 3, chain.Seat("crew", 0, 1).role)]
    assert chain.sources(newcomer, members)[0] == first
    choice = chain.choose(chain.sources(second, members), first, first.__eq__, lambda _: False)
    assert choice == (first, [newcomer, first])
