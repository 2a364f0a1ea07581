import asyncio

import numpy as np
import pytest
from control_support import idle, spin_until, until
from processes import after_all_are_ready, die, line, scripts, survivors

import aiocoll
from aiocoll._diagnostics.diagnosis import Status
from aiocoll._membership import events
from aiocoll._membership.machine import Membership
from aiocoll._runtime.successor import SuccessorBuilder
from aiocoll.testing import ranks, run_in_loop, run_in_processes


async def dies_while_agreeing(group, notes):
    """Rank 0 leads the vote of a broken group, votes no, and dies when only some of its messages are out."""

    def handle(machine, event):
        nonlocal notes
        for action in real(machine, event):
            for rank in action.ranks if isinstance(action, events.Send) else [None]:
                notes -= rank is not None
                if notes < 0:
                    die()
                yield action if rank is None else events.Send([rank], action.message)

    if group.rank == 0:
        real, Membership.handle = Membership.handle, handle
    await after_all_are_ready(group, 0, group.abort)
    await group.wait_broken()
    answer = await group.agree(group.rank != 0)
    return answer if group.rank else die()


@pytest.mark.parametrize("notes", range(10))
async def test_survivors_agree_whenever_a_rank_dies_in_the_vote(notes):
    answers = survivors(await run_in_processes(dies_while_agreeing, 4, notes, return_exceptions=True), 0)
    assert answers in ([True] * 3, [False] * 3)


async def test_a_timeout_blames_no_rank_that_froze_after_it_had_voted(port):
    source = """
        from aiocoll._membership.agreement import VoteCoordinator
        from processes import freeze
        VoteCoordinator._announce = lambda *_: freeze()

        async def main():
            group = await aiocoll.init()
            group.abort()
            try:
                await group.agree(True, timeout=2)
            except aiocoll.OpTimeoutError as error:
                print("missing", error.missing, error)
        asyncio.run(main())
    """
    async with scripts(source, 2, port) as (_, follower):
        while not (text := await line(follower)).startswith("missing"):
            assert text
    assert text.startswith("missing [] ") and "Every rank had voted" in text


async def test_agree_meets_recover_as_a_no():
    async def rank(group):
        return (group.rank == 0 or not await group.agree(True)) and (await group.recover()).size

    assert await run_in_loop(rank, 2) == [2, 2]


@pytest.mark.parametrize("broken", [False, True], ids=["whole", "broken"])
async def test_agree_times_out_and_names_the_late_rank_and_its_last_call(broken):
    async with ranks(2, peer_timeout=2) as (group, late):
        await asyncio.gather(group.barrier(), late.barrier())
        if broken:
            late.abort()
            await group.wait_broken()
            await until(lambda: Status.read(group._core.survey([1])[0]).last)  # which a heartbeat brings
        last_call = r"Rank 1 \(host .*\) has not called it: its last (known )?call was seq=1 at test_agree.py:"
        with pytest.raises(aiocoll.OpTimeoutError, match=last_call) as caught:
            await group.agree(True, timeout=0.05)
        assert (caught.value.op, caught.value.missing) == ("agree", [1])
        assert await late.agree(True) is False
        assert isinstance(await late.wait_broken(), aiocoll.AbortedError)


@pytest.mark.parametrize("turns", [1, 2, 50])
async def test_a_cancelled_agree_breaks_the_group_and_counts_as_a_no(turns):
    async with ranks(2) as (group, late):
        task = asyncio.create_task(group.agree(True))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        assert isinstance(await late.wait_broken(), aiocoll.AbortedError)
        assert await late.agree(True) is False


async def test_a_rank_that_skips_a_collective_to_vote_no_frees_the_others(transport):
    async def rank(group):
        if group.rank:
            with pytest.raises(aiocoll.MismatchError, match=r"rank 0 called agree\(\) at test_agree.py:"):
                await group.all_reduce(np.ones(3))
        return await group.agree(group.rank != 0), (await group.recover()).size

    assert await run_in_loop(rank, 3, op_timeout=None, transport=transport) == [(False, 3)] * 3


async def test_agree_is_no_everywhere_while_a_recovery_waits_for_newcomers():
    async def rank(group):
        with pytest.raises(aiocoll.InitTimeoutError):
            await group.recover(min_size=4, timeout=0.1)
        return [await group.agree(True) for _ in range(group.rank + 1)], (await group.recover()).size

    assert await run_in_loop(rank, 3) == [([False] * votes, 3) for votes in (1, 2, 3)]


async def test_a_vote_never_pairs_with_an_admit_that_failed(monkeypatch):
    async with ranks(2) as (first, second):
        monkeypatch.setattr(SuccessorBuilder, "newcomers", lambda *_: asyncio.sleep(0, ["someone"]))
        admitting = asyncio.create_task(first.admit())
        await until(lambda: first.stats()["calls_pending"])
        second.abort()
        await asyncio.gather(admitting, return_exceptions=True)
        for votes in (True, True), (True, False), (True, True):
            assert await asyncio.gather(first.agree(votes[0]), second.agree(votes[1])) == [all(votes)] * 2


async def test_close_waits_for_this_ranks_vote():
    async def rank(group):
        return (await asyncio.gather(group.agree(True), group.close()))[0]

    assert await run_in_loop(rank, 3) == [True] * 3


async def test_a_whole_group_agrees_and_admits_in_the_engine_alone(monkeypatch, transport):
    async def rank(group):
        answers = await asyncio.gather(*(group.agree(group.rank != step) for step in range(2, 8)))
        return answers, await group.admit() is group

    def handle(machine, event):
        actions.extend(taken := real(machine, event))
        return taken

    real, actions = Membership.handle, []
    monkeypatch.setattr(Membership, "handle", handle)
    assert await run_in_loop(rank, 5, transport=transport) == [([False] * 3 + [True] * 3, True)] * 5
    assert len(actions) == 5 * 6 and all(isinstance(action, events.Answer) for action in actions)


async def test_an_agreement_that_ends_just_before_the_group_breaks_keeps_its_answer():
    async with ranks(3) as (first, second, third):
        votes = [asyncio.create_task(group.agree(group is not first)) for group in (first, second, third)]
        await asyncio.sleep(0)
        spin_until(idle(first, second, third))
        first.abort()
        spin_until(second._local.faults.found)
        assert await asyncio.gather(*votes) == [False] * 3
        await first.close()
        assert await asyncio.gather(second.agree(True), third.agree(True)) == [True] * 2
