"""Ranks that come and go, and the state that they get."""

import asyncio
import logging
import random

import numpy as np
import pytest
from processes import finish, line, scripts

import aiocoll


def counting(state, until):
    """Counts committed steps in the state, until every rank finds that `until(group)` holds."""

    async def run(job):
        async for step in job.steps():
            async with step as group:
                done = await group.all_reduce(np.array(bool(until(group))), "min")
            assert step.committed and state["count"] == step.number
            state["count"] += 1
            if done:
                return job.step

    return run


def counter():
    return {"count": np.array(0)}


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


async def test_every_rank_starts_from_rank_0s_state_which_is_filled_in_place(jobs):
    def build(seed):
        generators = np.random.default_rng(seed), random.Random(seed), np.random.RandomState(seed)
        return {"scaler": Scaler((seed, 2**100)), "layers": [{"w": np.full((2, 3), seed).T}], "random": generators}

    states = [build(seed) for seed in (5, 6, 7)]
    arrays = [state["layers"][0]["w"] for state in states]
    assert await jobs.run(lambda job: asyncio.sleep(0, job.step), 3, states) == [0] * 3
    assert all((array == 5).all() for array in arrays) and {state["scaler"].scale for state in states} == {(5, 2**100)}
    assert len({tuple(each.random() for each in state["random"]) for state in states}) == 1


@pytest.mark.parametrize(("size", "newcomers"), [(1, 1), (2, 1), (2, 3)])
async def test_newcomers_get_the_state_and_the_number(size, newcomers, jobs, caplog):
    caplog.set_level(logging.INFO, "aiocoll")
    states, stepped = [counter() for _ in range(size + newcomers)], asyncio.Event()

    def until(group):
        stepped.set()
        return group.size == len(states)

    tasks = [
        jobs.start(counting(states[rank], until), states[rank], rank=rank, world_size=size) for rank in range(size)
    ]
    await stepped.wait()
    tasks += [jobs.start(counting(state, until), state) for state in states[size:]]
    assert len(set(ends := await asyncio.gather(*tasks))) == 1 and ends[0] > 1
    assert f"member {size} (host" in caplog.text and "came" in caplog.text


async def test_rank_0_may_load_a_checkpoint_but_a_newcomers_does_not_count(jobs):
    states, stepped = [counter() for _ in range(3)], asyncio.Event()

    def loading(state, step):
        async def run(job):
            if step is not None:
                state["count"][...] = job.step = step
            return await counting(state, lambda group: stepped.set() or group.size == 3)(job)

        return run

    tasks = [
        jobs.start(loading(states[rank], [500, None][rank]), states[rank], rank=rank, world_size=2) for rank in (0, 1)
    ]
    await stepped.wait()
    tasks.append(jobs.start(loading(states[2], 10**9), states[2]))
    assert len(set(ends := await asyncio.gather(*tasks))) == 1 and 500 < ends[0] < 10**9


async def test_a_newcomer_with_another_state_is_told_and_the_job_goes_on(jobs):
    state, refused = counter(), asyncio.Event()
    member = jobs.start(counting(state, lambda _: refused.is_set()), state, rank=0, world_size=1)
    with pytest.raises(
        ValueError, match=r"state\['count'\] is an array int64\[2\] on this rank, but an array int64\[\]"
    ):
        await jobs.start(None, {"count": np.zeros(2, int)})
    refused.set()
    assert await member == state["count"]


async def test_a_state_that_can_no_longer_be_sent_turns_the_newcomer_away_and_harms_no_member(jobs):
    state, refused, spoilt = {**counter(), "scaler": Scaler(1)}, asyncio.Event(), asyncio.Event()

    def until(_):
        state["scaler"].scale = len
        spoilt.set()
        return refused.is_set()

    member = jobs.start(counting(state, until), state, rank=0, world_size=1)
    await spoilt.wait()
    with pytest.raises(aiocoll.Error, match=r"cannot give this rank its state: .*state\['scaler'\]\['scale'\]"):
        await jobs.start(None, {**counter(), "scaler": Scaler(1)})
    refused.set()
    assert await member == state["count"]


async def test_ranks_that_leave_while_the_job_waits_for_newcomers_are_not_missed(jobs):
    states, members = [counter() for _ in range(5)], {}

    async def run(job, state):
        members[job.group.members[job.group.rank].id] = job
        if len(members) == 3:
            job.leave()
        return await counting(state, lambda group: group.members[-1].id == 4)(job)

    def start(state, **options):
        return jobs.start(lambda job: run(job, state), state, min_size=3, **options)

    founders = [start(states[rank], rank=rank, world_size=3) for rank in range(3)]
    _, waiting = await asyncio.wait(founders, return_when=asyncio.FIRST_COMPLETED)
    second = next(rank for rank in range(3) if founders[rank] in waiting)
    while not members[second].group._local.waits:  # in recover()
        await asyncio.sleep(0.01)
    members[second].leave()
    await founders[second]
    assert await asyncio.gather(*waiting - {founders[second]}, *map(start, states[3:])) == [1, 1, 1]


async def test_other_tasks_hear_of_leaving_as_of_a_fault(jobs):
    async def run(job):
        job.leave()
        assert not [step async for step in job.steps()]
        with pytest.raises(aiocoll.GroupError, match="closed"):
            job.group.probe()

    assert await jobs.run(run, 2) == [None] * 2


@pytest.mark.parametrize("leavers", [[0], [1, 2], [0, 1, 2]])
async def test_ranks_that_leave_cost_the_others_no_step_and_no_quorum(leavers, jobs, caplog):
    async def run(job):
        seen, founder = [], job.group.rank
        async for step in job.steps(4):
            async with step as group:
                if step.number == 1 and founder in leavers:
                    job.leave()
                seen.append(int(await group.all_reduce(np.array(1))))
            assert step.committed
        return seen

    rest = 3 - len(leavers)
    assert await jobs.run(run, 3) == [[3, 3] + [rest, rest] * (rank not in leavers) for rank in range(3)]
    assert (f"member {leavers[0]} (host" in caplog.text and " left, " in caplog.text) == bool(rest)


async def test_min_size_waits_for_newcomers_and_leaving_ends_that_wait(jobs):
    state, entered = counter(), asyncio.Event()

    async def wait_and_leave(job):
        asyncio.get_running_loop().call_later(0.1, job.leave)
        return [step async for step in job.steps()]

    assert await jobs.run(wait_and_leave, 1, min_size=2) == [[]]

    async def run(job):
        entered.set()
        return await counting(state, lambda group: True)(job)

    first = jobs.start(run, state, rank=0, world_size=1, min_size=2)
    await entered.wait()
    assert await asyncio.gather(first, jobs.start(counting(other := counter(), bool), other, min_size=2)) == [1, 1]


async def test_a_rank_that_comes_early_for_the_next_job_does_not_wait_for_the_last(jobs):
    async def nothing(job):
        return job.group.size

    async with aiocoll.init(jobs.address, rank=0, world_size=1):
        early = jobs.start(nothing, rank=1, world_size=2)
        assert not (await asyncio.wait([early], timeout=0.2))[0]
    assert await asyncio.gather(jobs.start(nothing, rank=0, world_size=2), early) == [2, 2]


DYING = """
    import logging

    class Fuse(logging.Handler):
        '''Kills this process while a state is on its way to or from it.'''
        armed, owner = False, RANK

        def emit(self, record):
            if self.armed and os.environ["DIES"] == "sending" and "giving the state" in record.getMessage():
                asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGKILL)

        def state_dict(self):
            return self.owner

        def load_state_dict(self, owner):
            self.owner = owner
            if os.environ["DIES"] == "receiving":
                os.kill(os.getpid(), signal.SIGKILL)

    async def main():
        state = {"fuse": Fuse(), "x": np.full(1 << 24, RANK + 10)}
        logging.basicConfig(level=logging.INFO, handlers=[state["fuse"]])
        entering = aiocoll.elastic(state)
        state["fuse"].armed = "AT_ONCE" in os.environ
        async with entering as job:
            state["fuse"].armed = True
            print("entered")
            async for step in job.steps():
                async with step as group:
                    ids = await group.all_gather_object(RANK)
                if step.committed:
                    state["x"][0] += 1
                    if ids == eval(os.environ["LAST"]):
                        break
        print(state["x"][0] - job.step, np.unique(state["x"][1:]))
    asyncio.run(main())
"""


@pytest.mark.parametrize(("dies", "last"), [("sending", [1, 2]), ("receiving", [0, 1, 3])])
async def test_a_death_while_a_newcomer_gets_the_state_is_survived(dies, last, port):
    def start(rank, fate, **env):
        return scripts(DYING, 2, port, ranks=[rank], DIES=dies if fate == dies else "", LAST=str(last), **env)

    async with start(0, "sending") as (first,), start(1, None) as (second,):
        assert [await line(first), await line(second)] == ["entered"] * 2
        async with start(2, "receiving", AIOCOLL_JOIN="1") as (third,):
            await finish(first if dies == "sending" else third, -9)
            async with scripts("", 0, port) if dies == "sending" else start(3, None, AIOCOLL_JOIN="1") as later:
                for process in [second, third] if dies == "sending" else [first, second, *later]:
                    assert (await finish(process)).splitlines()[-1] == "10 [10]"


async def test_if_rank_0_dies_giving_out_the_first_state_the_next_ranks_counts(port):
    options = {"LAST": "[1, 2]", "AT_ONCE": "1"}
    async with (
        scripts(DYING, 3, port, ranks=[0], DIES="sending", **options),
        scripts(DYING, 3, port, ranks=[1, 2], DIES="", **options) as survivors,
    ):
        assert [(await finish(process)).splitlines()[-1] for process in survivors] == ["11 [11]"] * 2
