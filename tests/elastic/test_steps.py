"""What a step does with its calls and its errors."""

import asyncio
import logging
import subprocess
import sys

import numpy as np
import pytest

import aiocoll


def attempts(body, count=3):
    """Runs `body(group, attempt)` in each step, and gives each attempt's number and outcome."""

    async def run(job):
        seen = []
        async for step in job.steps(count):
            try:
                async with step as group:
                    await body(group, len(seen))
            except KeyError:
                seen.append((step.number, step.committed, "raised"))
            else:
                seen.append((step.number, step.committed))
        assert job.step == count
        return seen

    return run


ONCE_MORE = [(0, True), (1, False), (1, True), (2, True)]


async def test_a_step_that_times_out_comes_again_and_the_log_says_why(jobs, caplog):
    timed_out = asyncio.Event()

    async def body(group, attempt):
        if (attempt, group.rank) == (1, 2):
            await timed_out.wait()
        try:
            await group.barrier(timeout=0.05 if (attempt, group.rank) == (1, 0) else None)
        except aiocoll.OpTimeoutError:
            timed_out.set()
            raise

    assert await jobs.run(attempts(body), 3) == [ONCE_MORE] * 3
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "step 1: the members are the same" in warning and "not committed" in warning and "Rank 2" in warning


@pytest.mark.parametrize("when", ["before its call", "after it", "while the others wait in a dup"])
async def test_another_exception_votes_no_and_is_raised(when, jobs):
    async def body(group, attempt):
        if "dup" in when:
            group = await group.dup()
        if (attempt, group.rank) == (1, 1) and when != "after it":
            raise KeyError
        await group.all_reduce(np.ones(1))
        if (attempt, group.rank) == (1, 1):
            raise KeyError

    outcomes = await jobs.run(attempts(body), 3)
    assert outcomes == [ONCE_MORE, [(0, True), (1, False, "raised"), (1, True), (2, True)], ONCE_MORE]


async def test_a_rank_that_raises_out_of_the_job_leaves_the_other_to_go_on(jobs):
    async def body(group, attempt):
        await group.barrier()
        if (attempt, group.rank) == (1, 1):
            raise ZeroDivisionError

    stays, raises = await jobs.run(attempts(body), 2)
    assert stays == ONCE_MORE and isinstance(raises, ZeroDivisionError)


async def test_a_task_groups_errors_are_absorbed_too(jobs):
    async def body(group, attempt):
        async def call():
            await group.barrier()

        if (attempt, group.rank) == (1, 0):
            group.abort()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(call())

    assert await jobs.run(attempts(body), 2) == [ONCE_MORE] * 2


async def test_calls_that_nobody_awaited_end_with_the_step_and_their_failure_counts(jobs, caplog):
    async def run(job):
        outcomes = []
        async for step in job.steps(1):
            async with step as group:
                x = np.ones(1 << 21 if outcomes else group.rank + 1)
                works = group.all_reduce(x), group.probe(), group.recv_object(1 - group.rank, tag=3)
            outcomes.append(step.committed)
            assert all(work.done() for work in works)
        return outcomes, np.unique(x).tolist(), [work.cancelled() for work in works]

    assert await jobs.run(run, 2) == [([False, True], [2], [False, True, True])] * 2
    assert "step 0 ended while recv_object(src=1, tag=3) still waited" in caplog.text


async def test_the_calls_of_a_task_from_outside_the_step_are_left_alone(jobs):
    async def run(job):
        inside = asyncio.Event()

        async def listen():
            await inside.wait()
            return await job.group.recv_object(1 - job.group.rank)

        listener = asyncio.create_task(listen())
        async for step in job.steps(1):
            async with step:
                inside.set()
                await asyncio.sleep(0)
        await job.group.send_object("later", 1 - job.group.rank)
        return await listener

    assert await jobs.run(run, 2) == ["later"] * 2


async def test_a_message_of_a_failed_attempt_does_not_reach_the_next(jobs):
    async def body(group, attempt):
        await group.send_object(attempt, 1 - group.rank)
        if attempt == 1:
            raise KeyError
        assert await group.recv_object(1 - group.rank) == attempt

    assert [len(seen) for seen in await jobs.run(attempts(body), 2)] == [4, 4]


async def test_a_step_that_can_never_succeed_is_given_up(jobs):
    async def body(group, _):
        await group.all_reduce(np.ones(1 + group.rank))

    for error in await jobs.run(attempts(body), 2):
        assert isinstance(error, aiocoll.GroupError)
        assert "step 0 has failed 21 times in a row" in str(error) and "calls differ" in str(error)


async def test_cancelling_a_rank_in_a_step_waits_for_no_other(jobs):
    entered, gone = asyncio.Event(), asyncio.Event()

    async def body(group, attempt):
        if group.rank == 1:
            entered.set()
            await asyncio.Future()
        await gone.wait()

    stays, cancelled = jobs.found(attempts(body, 1), 2)
    await entered.wait()
    cancelled.cancel()
    await asyncio.wait([cancelled])
    gone.set()
    assert cancelled.cancelled() and await stays == [(0, False), (0, True)]


async def test_a_step_must_be_entered_and_only_once(jobs):
    async def run(job):
        with pytest.raises(RuntimeError, match="step 0 was never run"):
            async for _ in job.steps():
                pass
        async for step in job.steps(1):
            async with step:
                with pytest.raises(RuntimeError, match="read it after"):
                    assert step.committed
            with pytest.raises(RuntimeError, match="entered before"):
                await step.__aenter__()
        await job.close()
        with pytest.raises(RuntimeError, match="closed"):
            await anext(job.steps())

    assert await jobs.run(run, 1) == [None]


@pytest.mark.parametrize(
    ("state", "options", "error", "message"),
    [
        ([np.ones(1)], {}, TypeError, "state must be a dict"),
        ({"a": {"loss": len}}, {}, TypeError, r"state\['a'\]\['loss'\]: cannot send a value of type builtin"),
        ({"o": {"state": {}, "param_groups": []}}, {}, TypeError, r"state\['o'\] is a state_dict"),
        ({}, {"checkpoint_every": 5}, ValueError, "needs checkpoint"),
        ({}, {"checkpoint": "a", "checkpoint_every": 0}, ValueError, "checkpoint_every must be from 1"),
        ({}, {"checkpoint": "a", "checkpoint_every": 0.5}, TypeError, "a number of steps or a timedelta"),
        ({}, {"checkpoint": ""}, TypeError, "path of a folder"),
        ({"a": [np.broadcast_to(1, 3)]}, {}, ValueError, r"state\['a'\]\[0\] is read-only"),
        ({}, {"min_size": 0}, ValueError, "min_size"),
        ({}, {"peer_timout": 1}, TypeError, "peer_timout"),
        ({}, {"voting": "no"}, TypeError, "voting"),
        ({}, {}, ValueError, "MASTER_ADDR is not set"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(state, options, error, message):
    with pytest.raises(error, match=message):
        aiocoll.elastic(state, **options)


def test_it_needs_no_torch(port):
    source = f"""
import sys, aiocoll
async def main():
    async with aiocoll.elastic({{}}, init_method="tcp://127.0.0.1:{port}", rank=0, world_size=1) as job:
        async for step in job.steps(2):
            async with step: pass
aiocoll.run(main())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", source], check=True)
