"""Publishers of several ranks, and subscribers that hold slices."""

import asyncio
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from control_support import kill_all, until
from weights.support import apply_until

import aiocoll
from aiocoll import Shard

ROWS, COLUMNS = [slice(0, 400), slice(400, 401), slice(401, 1001)], [slice(0, 33), slice(33, 100)]


@pytest.fixture
async def crew(enter):
    pools = [await enter() for _ in ROWS]
    groups = await asyncio.gather(*(pool.group([each.me for each in pools]) for pool in pools))
    return [pool.publisher("policy", group=group) for pool, group in zip(pools, groups, strict=True)]


def publish(crew, state_of_rank):
    return asyncio.gather(
        *(each.publish(state_of_rank(rank)) for rank, each in enumerate(crew)), return_exceptions=True
    )


async def test_rows_of_three_ranks_reach_columns_of_two_and_each_element_travels_once(enter, crew):
    def rows(rank):
        own = {"w": Shard(whole[ROWS[rank]], (ROWS[rank].start, 0), whole.shape), "norm": np.ones(5), "step": step}
        return own | {f"stage {rank}": np.full(3, rank)}

    whole, rest = np.random.default_rng(0).random((1001, 100)), {f"stage {rank}": np.zeros(3, int) for rank in range(3)}
    slices = [Shard(np.zeros_like(whole[:, each]), (0, each.start), whole.shape) for each in COLUMNS * 2]
    states = [{"w": each, "norm": np.zeros(5), "step": 0, **rest} for each in slices]
    subscriptions = [(await enter()).subscribe("policy", state) for state in states]
    await crew[2].wait_for_subscribers(4)
    for step in 1, 2, 3:
        whole[step * 100, ::7] += 1
        assert await publish(crew, rows) == [step] * 3
        for updates in subscriptions:
            await apply_until(updates, step)
        await asyncio.gather(*(each.wait(step) for each in crew))
        assert all((each.array == whole[:, columns]).all() for each, columns in zip(slices, COLUMNS * 2, strict=True))
        assert all(state["step"] == step and state["norm"].all() and state["stage 2"][0] == 2 for state in states)
    assert whole.nbytes < sum(each.stats()["bytes_sent"] for each in crew) < 1.1 * whole.nbytes


@pytest.mark.parametrize(
    ("odd", "problem"),
    [
        (Shard(np.ones(1), 2, 4), r"state\['w'\] is incomplete: no rank holds its elements \[1:2\]"),
        (Shard(np.ones(1, "f4"), 1, 4), r"state\['w'\] is float64 of shape \(4,\) on rank 0, but float32 .* on rank 1"),
        (np.ones(1), r"on rank 1\. Give each rank's part .* as an aiocoll\.Shard"),
    ],
)
async def test_parts_that_make_no_whole_are_refused_on_every_rank(crew, odd, problem):
    parts = [Shard(np.ones(1), 0, 4), odd, Shard(np.ones(2), 2, 4)]
    for error in await publish(crew, lambda rank: {"w": parts[rank]}):
        with pytest.raises(ValueError, match=problem):
            raise error
    assert await publish(crew, lambda _: np.ones(2)) == [1] * 3


async def test_a_rank_whose_call_fails_or_is_given_up_stays_in_step(enter, crew):
    def part(rank, value):
        return Shard(np.full(1, value), rank, 3)

    with pytest.raises(TypeError):
        crew[1].publish({"w": np.array(["a"])})
    for publishing in [crew[rank].publish(part(rank, 1)) for rank in (0, 2)]:
        with pytest.raises(ValueError, match=r"rank 1 could not publish: .*state\['w'\]"):
            await publishing
    with pytest.raises(TimeoutError, match="ranks 1, 2 had not called publish"):
        await crew[0].publish(part(0, 2), timeout=0.05)
    assert await asyncio.gather(crew[1].publish(part(1, 2)), crew[2].publish(part(2, 2))) == [1, 1]
    assert await publish(crew, lambda rank: part(rank, 3)) == [2] * 3
    assert (await apply_until((await enter()).subscribe("policy"), 2)).apply().tolist() == [3] * 3


async def test_a_lost_rank_fails_the_others_calls(crew):
    assert await publish(crew, lambda _: np.ones(2)) == [1] * 3
    waiting = publish([crew[0], crew[2]], lambda _: np.ones(2))
    await crew[1].close(timeout=0)
    assert all(isinstance(error, aiocoll.GroupError) for error in await waiting)
    await until(lambda: crew[0].closed)


async def test_calls_that_have_timed_out_do_not_pile_up(crew):
    for problem in "timed out", "timed out", "2 calls of publish.. already wait":
        with pytest.raises(TimeoutError, match=problem):
            await crew[0].publish(np.ones(2), timeout=0.01)
    assert [await publish(crew[1:], lambda _: np.ones(2)) for _ in range(2)] == [[1, 1], [2, 2]]
    assert all(isinstance(error, ValueError) for error in await publish(crew[1:], lambda _: np.ones(2)))
    assert await publish(crew, lambda _: np.ones(2)) == [3] * 3


async def test_ranks_may_close_in_any_order_around_a_wait(enter, crew, caplog):
    updates = (await enter()).subscribe("policy")
    await crew[0].wait_for_subscribers()
    await publish(crew, lambda rank: {f"stage {rank}": np.ones(10 ** (3 * rank))})
    await crew[1].close()
    for error in await publish([crew[0], crew[2]], lambda _: np.ones(2)):
        assert isinstance(error, aiocoll.PeerLostError) and "rank 1 closed" in str(error)
    await apply_until(updates, 1)
    await crew[0].wait(1)
    await crew[0].close()
    await until(lambda: crew[2].closed)
    await crew[2].wait(1)
    await crew[2].close()
    assert not caplog.text


async def test_of_arrays_that_every_rank_holds_rank_0s_are_sent(enter, crew):
    await publish(crew, lambda rank: [np.full(2, rank) for _ in range(6)])
    assert not np.any((await anext((await enter()).subscribe("policy"))).apply())


async def test_a_group_must_be_one(enter):
    with pytest.raises(TypeError, match="group must be a Group, or torch's"):
        (await enter()).publisher("policy", group=[0, 1])


@pytest.mark.parametrize("mesh", ["3", "2,2"])
async def test_fsdp2_reaches_tensor_parallel_slices_and_no_process_holds_a_whole_tensor(enter, port, tmp_path, mesh):
    pytest.importorskip("torch")
    program, trainers = Path(__file__).with_name("torch_ranks.py"), math.prod(map(int, mesh.split(",")))
    jobs = [("trainer", mesh, rank) for rank in range(trainers)] + [("server", "2", rank) for rank in range(2)]
    processes = [
        await asyncio.create_subprocess_exec(sys.executable, program, *map(str, (port, tmp_path, *job))) for job in jobs
    ]
    try:
        for ending in asyncio.as_completed([process.wait() for process in processes]):
            assert await ending == 0
    finally:
        await kill_all(processes)
