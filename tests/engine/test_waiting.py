"""Who moves a call while it waits: its caller, its loop, or the engine's thread. Ranks in one process never poll."""

import asyncio
import time

import numpy as np
import pytest
from control_support import idle, spin_until

import aiocoll
from aiocoll.testing import run_in_processes


async def exchange(group, turn, tag=0):
    other, got = 1 - group.rank, np.zeros(1)
    works = group.recv(got, other, tag), group.send(np.full(1, float(turn)), other, tag)
    if turn % 2:
        await asyncio.gather(*works)
    for work in works:
        await work
    assert got == turn


async def breaks_its_habit(group):
    for turn in range(60):
        x = np.ones(300_000)
        works = [group.all_reduce(x), group.send(x.copy(), 1 - group.rank), group.recv(x.copy(), 1 - group.rank)]
        if turn % 20 == 19:
            spin_until(idle(group))  # neither the caller nor its loop comes back
        for work in works:
            await work
        assert (x == 2).all()


async def test_calls_go_on_when_a_caller_that_used_to_wait_does_not(transport):
    await run_in_processes(breaks_its_habit, 2, transport=transport)


async def only_starts_calls(group):
    """Rank 0 stops awaiting with a collective half done, and sends until the peer has finished that."""
    x, got = np.zeros(500_000), np.zeros(1)
    for _ in range(20):
        await group.all_reduce(x)
    if group.rank:
        await group.recv(got, 0, 1)
        await group.all_reduce(x)
        await group.recv(got, 0, 2)
        return await group.send(got, 0, 3)
    before = group.stats()["bytes_received_shm"]
    works = [group.recv(got, 1, 3), group.all_reduce(x), group.send(np.ones(1), 1, 1)]
    while group.stats()["bytes_received_shm"] - before < x.nbytes:
        works.append(group.send(np.ones(0), 0))  # which ends at once
        time.sleep(0.0001)
    await asyncio.gather(*works, group.send(np.ones(1), 1, 2))


async def test_a_run_of_starts_holds_up_no_earlier_call():
    await run_in_processes(only_starts_calls, 2)


async def answers_only_after_another_task_has_run(group):
    async def reply():
        await asyncio.sleep(0)
        await group.send(np.ones(1), 1, 1)

    for _ in range(200):
        if group.rank:
            await group.recv(np.ones(1), 0, 1)
            await group.send(np.ones(1), 0)
        else:
            task = asyncio.create_task(reply())
            await group.recv(np.ones(1), 1)
            await task


async def test_other_tasks_run_while_one_polls():
    await run_in_processes(answers_only_after_another_task_has_run, 2)


async def waits_long_after_short_waits(group, blocking):
    for _ in range(30):
        time.sleep(0.003 * group.rank)
        await group.barrier()
    time.sleep(1.5 * group.rank)
    before = time.process_time()
    group.blocking.barrier() if blocking else await group.barrier()
    return time.process_time() - before


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_long_wait_ends_the_polling(blocking):
    seconds_of_processor, _ = await run_in_processes(waits_long_after_short_waits, 2, blocking)
    assert seconds_of_processor < 0.3


async def is_cancelled_while_polling(group):
    await exchange(group, 0)
    for turn in range(300):
        got = np.zeros(1)
        if group.rank:
            await group.send(np.full(1, float(turn)), 0)
            await group.recv(got, 0)
            continue
        while True:
            task = asyncio.create_task(receive(group, got))
            for _ in range(turn % 4):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                break
            if turn % 4 == 0 or turn % 3 == 0:
                await group.recv(got, 1)
                break
        assert got == turn
        await group.send(got, 1)


async def receive(group, got):
    await group.recv(got, 1)


async def test_a_task_that_is_cancelled_while_its_loop_polls_loses_no_message(transport):
    await run_in_processes(is_cancelled_while_polling, 2, transport=transport)


async def ends_in_order(group):
    for _ in range(200):
        works = [group.all_reduce(np.ones(5000)) for _ in range(3)]
        await works[-1]
        assert group.stats()["calls_pending"] == 0
        assert [(await work)[0] for work in works] == [2] * 3


async def test_awaiting_a_later_call_moves_the_earlier_ones():
    await run_in_processes(ends_in_order, 2)


async def times_out_while_polling(group):
    for _ in range(20):
        time.sleep(0.003 * group.rank)
        await group.barrier()
    if group.rank:
        await group.wait_broken()
        return
    with pytest.raises(aiocoll.OpTimeoutError, match="has not called it"):
        await group.barrier(timeout=0.001)


async def test_a_timeout_reaches_a_call_that_is_being_polled():
    await run_in_processes(times_out_while_polling, 2)


async def wakes_one_of_many_groups(world):
    groups = [await world.dup() for _ in range(40)]
    for group in groups:
        await exchange(group, 0)
    works = [group.recv(np.zeros(1), 1 - world.rank) for group in groups]
    for number, group in enumerate(groups):
        await asyncio.sleep(0.002 * (number % 2))  # the others have long been left to the engine's thread
        await group.send(np.full(1, float(number)), 1 - world.rank)
        assert await works[number] == number


async def test_a_group_that_has_gone_quiet_hears_of_its_message(transport):
    await run_in_processes(wakes_one_of_many_groups, 2, transport=transport)
