"""A call that differs from an earlier one only in its lengths, counts, strides or tag needs no Python of ours."""

import asyncio
import random

import numpy as np
import pytest
from api.test_repeated_calls import ours_during
from conformance import Checks, identity

import aiocoll
from aiocoll._plans import stages
from aiocoll.testing import ranks, run_in_loop


@pytest.fixture(params=["numpy", "torch"])
def put(request):
    return np.asarray if request.param == "numpy" else pytest.importorskip("torch").from_numpy


def calls_of(length, put):
    def new(*shape):
        return put(np.ones(shape))

    return [
        lambda group: group.all_reduce(new(2, length)),
        lambda group: group.all_reduce(new(length, 3)[:, 1], out=new(length)),
        lambda group: group.broadcast(new(length, 2).T),
        lambda group: group.reduce(new(length)),
        lambda group: group.scan(new(length)),
        lambda group: group.all_gather(new(length)),
        lambda group: group.gather(new(length, 2), counts=np.array([length])),
        lambda group: group.scatter(new(1, length), out=new(length)),
        lambda group: group.reduce_scatter(new(length)),
        lambda group: group.all_to_all(new(length), send_counts=put(np.array([length])), recv_counts=(length,)),
        lambda group: group.send(new(length), 0, length),
        lambda group: group.recv(new(length), 0, tag=length),
        lambda group: group.send_object([length] * length, 0, tag=length),
        lambda group: group.all_gather_object({"step": length, "name": "é" * length}),
        lambda group: group.broadcast_object((length, None)),
    ]


async def test_it_runs_no_python_of_ours(put):
    async with ranks(1) as (group,):
        for length in range(2, 30):
            for call in calls_of(length, put):
                assert bool(ours_during(call, group.blocking)[0]) == (length == 2)


class Unusual(np.ndarray):
    """Every call on one is checked by Python."""


@pytest.mark.parametrize("hosts", ["aa", "aaa", "aaaaaaaa", "ab", "abcde", "aabbbcd"])
async def test_a_rank_that_knows_the_call_agrees_with_one_that_does_not(hosts, place):
    rng = random.Random(hosts)
    lengths = [max(0, centre + rng.randint(-9, 9)) for centre in (5, 70, 1000, 8192, 43_690) for _ in range(3)]

    async def rank(group):
        put = identity if group.rank % 2 else lambda x: x.view(Unusual)
        for length in lengths:
            check = Checks(group, put, np.asarray, length, "float16" if length % 2 else "float32", root=1)
            await check.reductions("sum")
            await check.broadcasts()
            await check.blocks()
            await check.all_to_all()
            await check.messages()

    place(hosts)
    await run_in_loop(rank, len(hosts))


async def test_it_is_refused_just_when_python_would_refuse_it():
    rng = random.Random(0)

    def outcome(group, name, arrays, options, kind):
        before = group.stats()["calls_started"]
        x, out = (None if shape is None else np.ones(shape).view(kind) for shape in arrays)
        try:
            getattr(group, name)(x, out=out, **options).add_done_callback(lambda work: work.exception())
        except (TypeError, ValueError) as error:
            return str(error), group.stats()["calls_started"] - before
        return group._core.history()[-1][2], 1

    def some(length):
        return [rng.randrange(3) for _ in range(length)]

    async with ranks(2) as (group, _):
        outcomes = []
        for _ in range(9000):
            name = rng.choice(["all_reduce", "all_gather", "scatter", "reduce_scatter", "all_to_all"])
            names = {"all_reduce": [], "all_to_all": ["send_counts", "recv_counts"]}.get(name, ["counts"])
            options = {each: some(2) for each in names if rng.random() < 0.5}
            arrays = some(rng.randrange(3)), some(rng.randrange(3)) if rng.random() < 0.7 else None
            quick, checked = (outcome(group, name, arrays, options, kind) for kind in (np.ndarray, Unusual))
            assert quick == checked, (name, arrays, options)
            outcomes.append(quick[1])
        assert 0.1 < np.mean(outcomes) < 0.9
        group.abort()


async def test_an_array_that_overlaps_itself_is_still_refused(put):
    async with ranks(1) as (group,):
        await group.all_reduce(put(np.ones(4))[::2])
        with pytest.raises(ValueError, match="overlaps itself"):
            group.all_reduce(put(np.lib.stride_tricks.as_strided(np.ones(4), (3,), (0,))))


async def test_its_errors_show_its_own_shape_and_tag():
    async with ranks(2) as groups:
        await asyncio.gather(*(group.all_reduce(np.ones((1, 1))) for group in groups))
        for length in 1, 7:
            with pytest.raises(TimeoutError, match=rf"recv\(float64\[{length}\], src=1, tag={length}\)"):
                await groups[0].recv(np.ones(length), 1, length, timeout=0)
        for work in groups[0].all_reduce(np.ones((2, 3))), groups[1].all_reduce(np.ones((3, 2))):
            with pytest.raises(aiocoll.MismatchError, match=r"(?s)(?=.*float64\[2, 3\])(?=.*float64\[3, 2\])"):
                await work


async def test_lists_of_new_shapes_share_their_plans(monkeypatch):
    compiled, lay_out = [], stages._lay_out
    monkeypatch.setattr(stages, "_lay_out", lambda *given: compiled.append(1) or lay_out(*given))
    async with ranks(1) as (group,):
        for length in range(9000, 10_000, 10):
            await group.all_reduce([np.ones(length), np.ones(3)])
    assert len(compiled) == 1
