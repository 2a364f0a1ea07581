import asyncio
import contextlib
import os
import signal
import sys

import numpy as np
import pytest
from control_support import is_frozen
from processes import freeze

import aiocoll
from aiocoll.testing import ranks, run_in_processes


def ones(shape, dtype="float32"):
    return np.ones(shape, dtype)


CASES = {
    "length": (lambda g: g.all_reduce(ones(100)), lambda g: g.all_reduce(ones(200))),
    "algorithm": (lambda g: g.all_reduce(ones(1)), lambda g: g.all_reduce(ones(10_000_000))),
    "empty": (lambda g: g.all_reduce(ones(0)), lambda g: g.all_reduce(ones(1))),
    "shape": (lambda g: g.all_reduce(ones((2, 3))), lambda g: g.all_reduce(ones((3, 2)))),
    "dtype": (lambda g: g.all_reduce(ones(9)), lambda g: g.all_reduce(ones(9, "int32"))),
    "reduction": (lambda g: g.all_reduce(ones(9)), lambda g: g.all_reduce(ones(9), "max")),
    "operation": (lambda g: g.barrier(), lambda g: g.all_gather(ones(9))),
    "objects": (lambda g: g.all_gather_object(1), lambda g: g.all_reduce(ones(9))),
    "keys": (lambda g: g.all_reduce({"a": ones(2)}), lambda g: g.all_reduce({"b": ones(2)})),
    "counts": (
        lambda g: g.reduce_scatter(ones(g.size)),
        lambda g: g.reduce_scatter(ones(g.size), counts=[0] * (g.size - 1) + [g.size]),
    ),
    "no root": (lambda g: g.broadcast(ones(9), g.size - 1), lambda g: g.broadcast(ones(9), 0)),
    "two large roots": (lambda g: g.broadcast(ones(1 << 24), 0), lambda g: g.broadcast(ones(1 << 24), g.size - 1)),
}


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("case", CASES)
async def test_calls_that_differ_are_a_mismatch_without_a_timeout(case, size, transport):
    usual, odd = CASES[case]
    async with ranks(size, transport=transport, op_timeout=None) as groups:
        works = [(odd if group.rank == size - 1 else usual)(group) for group in groups]
        errors = await asyncio.gather(*works, return_exceptions=True)
    assert isinstance(errors[-1], aiocoll.MismatchError)
    for error in errors:
        if case != "two large roots" or isinstance(error, Exception):
            assert isinstance(error, aiocoll.MismatchError) and error.seq == 1
            assert len(set(error.calls.values())) == 2 and all(call in str(error) for call in error.calls.values())


async def broadcast_from_each(groups):
    for group in groups:
        with contextlib.suppress(aiocoll.MismatchError):  # if it waits for a link, it may find out at once
            await group.broadcast(ones(3), group.rank)


async def test_ranks_that_only_sent_learn_of_it_at_the_next_call(transport):
    async with ranks(2, transport=transport) as groups:
        await broadcast_from_each(groups)
        for error in await asyncio.gather(*(group.barrier() for group in groups), return_exceptions=True):
            assert isinstance(error, aiocoll.MismatchError) and error.seq == 1
            assert error.calls == {0: "broadcast(float32[3], root=0)", 1: "broadcast(float32[3], root=1)"}


async def test_two_roots_break_the_group_even_if_no_call_follows(transport):
    async with ranks(2, transport=transport) as groups:
        await broadcast_from_each(groups)
        assert isinstance(await groups[0].wait_broken(), aiocoll.MismatchError)


async def test_a_rank_that_comes_late_with_another_call_is_caught(transport):
    async with ranks(2, transport=transport, op_timeout=None) as (early, late):
        waiting = early.broadcast(ones(3), 1)
        await asyncio.wait([waiting], timeout=0.05)
        for error in await asyncio.gather(waiting, late.broadcast(ones(3), 0), return_exceptions=True):
            assert isinstance(error, aiocoll.MismatchError)


async def differs_from_a_frozen_peer(group, patience):
    await group.all_reduce(ones(1))  # opens the link
    if group.rank == 1:
        work = group.all_reduce(ones(2))
        freeze()
        return await asyncio.gather(work, return_exceptions=True)
    await is_frozen(group, 1)
    work = group.all_reduce(ones(3), timeout=0.1 if patience == "timeout" else None)
    if patience == "cancel":
        work.cancel()
    ended_alone = bool((await asyncio.wait([work], timeout=0.3 if patience == "wait" else 1.9))[0])
    os.kill(group.members[1].pid, signal.SIGCONT)
    await asyncio.wait([work])
    return ended_alone, None if work.cancelled() else work.exception().calls


async def test_a_mismatch_waits_for_the_call_of_a_peer_that_is_slow_to_answer():
    outcome, _ = await run_in_processes(differs_from_a_frozen_peer, 2, "wait")
    assert outcome == (False, {0: "all_reduce(float32[3], op=sum)", 1: "all_reduce(float32[2], op=sum)"})


@pytest.mark.parametrize("patience", ["timeout", "cancel"])
async def test_a_mismatch_does_not_keep_a_caller_who_gives_up(patience):
    (ended_alone, _), _ = await run_in_processes(differs_from_a_frozen_peer, 2, patience)
    assert ended_alone


async def test_all_to_all_counts_that_do_not_pair_are_a_mismatch(transport):
    async with ranks(2, transport=transport) as groups:
        first = groups[0].all_to_all(ones(3), send_counts=[1, 2], recv_counts=[1, 1])
        with pytest.raises(aiocoll.MismatchError, match=r"send_counts=\(1, 2\)"):
            await groups[1].all_to_all(ones(2), send_counts=[1, 1], recv_counts=[3, 1])
        await asyncio.gather(first, return_exceptions=True)


async def test_split_against_dup_and_disagreeing_orders_are_mismatches():
    async with ranks(2) as (a, b):
        errors = await asyncio.gather(a.new_group([0, 1]), b.new_group([1, 0]), return_exceptions=True)
        assert "calls differ" in str(await a.wait_broken())
        a, b = await asyncio.gather(a.recover(), b.recover())
        errors += await asyncio.gather(a.dup(), b.split(0), return_exceptions=True)
        assert all(isinstance(error, aiocoll.MismatchError) for error in errors)


async def test_a_call_site_is_never_in_asyncio():
    async with ranks(2) as (a, b):
        bare = asyncio.create_task(a.dup())
        with pytest.raises(aiocoll.MismatchError) as caught:
            await asyncio.wait_for(b.split(0), 60)
        await asyncio.gather(bare, return_exceptions=True)
    waited = "test_mismatch.py" if sys.version_info >= (3, 12) else "an unknown place"  # 3.11's wait_for makes a task
    assert f"dup() at an unknown place; rank 1 called split() at {waited}" in str(caught.value)
