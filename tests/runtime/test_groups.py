import asyncio

import numpy as np
import pytest
from processes import holdings

import aiocoll
from aiocoll.testing import ranks, run_in_loop


async def test_split_orders_by_key_and_leaves_out_none(transport):
    async def rank(group):
        part = await group.split([0, "odd", 0, "odd", None][group.rank], key=-group.rank)
        return part and (part.rank, [member.id for member in part.members], await part.all_gather_object(group.rank))

    expected = [(1, [2, 0], [2, 0]), (1, [3, 1], [3, 1]), (0, [2, 0], [2, 0]), (0, [3, 1], [3, 1]), None]
    assert await run_in_loop(rank, 5, transport=transport) == expected


async def test_new_group_needs_only_its_members_and_not_the_store(port):
    groups = await asyncio.gather(*(aiocoll.init(f"tcp://127.0.0.1:{port}", rank=r, world_size=3) for r in range(3)))
    for ranks_, message in ([1, 1], "twice"), ([0, 2], "only the members"), ([1, 3], "from 0 to 2"):
        with pytest.raises(ValueError, match=message):
            await groups[1].new_group(ranks_)
    await groups[0].close()
    for _ in range(2):
        second, first = await asyncio.gather(*(group.new_group([2, 1]) for group in groups[1:]))
        assert await asyncio.gather(first.broadcast_object("from 2"), second.broadcast_object(None)) == ["from 2"] * 2
    await asyncio.gather(*(group.close() for group in groups))


async def test_a_stalled_or_broken_group_holds_up_no_other(transport):
    async with ranks(2, transport=transport) as groups:
        threads = holdings()["threads"]
        copies = await asyncio.gather(*(group.dup() for group in groups))
        assert holdings()["threads"] == threads
        stalled = groups[0].all_reduce(np.ones(1 << 22))
        assert await asyncio.gather(*(copy.all_reduce(np.ones(1)) for copy in copies)) == [2, 2]
        groups[1].abort("enough")
        with pytest.raises(aiocoll.AbortedError) as caught:
            await stalled
        assert (caught.value.rank, caught.value.reason) == (1, "enough")
        assert await asyncio.gather(*(copy.all_reduce(np.ones(1)) for copy in copies)) == [2, 2]


async def test_closing_closes_the_groups_made_from_it():
    async with ranks(1) as (group,):
        grandchild = await (child := await group.dup()).dup()
        await group.close()
        await group.close()
        for closed in group, child, grandchild:
            with pytest.raises(RuntimeError, match="closed"):
                closed.barrier()
        with pytest.raises(RuntimeError, match="closed"):
            await group.wait_broken()


async def test_close_waits_for_work_but_not_for_ever():
    async with ranks(2) as (group, peer):
        work, closing = group.all_reduce(np.ones(1 << 20)), asyncio.create_task(group.close())
        await asyncio.wait([closing], timeout=0.05)
        assert (await peer.all_reduce(np.ones(1 << 20)) == await work).all()
        await closing
    async with ranks(2) as (group, peer):
        work = group.barrier()
        await group.close(timeout=0.05)
        for error in work.exception(), await peer.wait_broken():
            assert isinstance(error, aiocoll.AbortedError) and "unfinished" in error.reason


async def test_a_rank_that_closes_spoils_only_the_calls_that_need_it(transport):
    async with ranks(3, transport=transport) as (root, first, second):
        await root.broadcast(np.arange(1000.0))
        await root.close()
        for group in first, second:
            assert (await group.broadcast(np.empty(1000)))[-1] == 999
        await asyncio.gather(first.send(np.ones(1), 2), second.recv(np.empty(1), 1))
        for error in await asyncio.gather(first.barrier(), second.barrier(), return_exceptions=True):
            assert isinstance(error, aiocoll.PeerLostError) and error.ranks == [0]


async def test_an_exception_reaches_the_peers_of_every_group():
    async def rank(world):
        group = await world.dup()
        if world.rank == 1:
            raise KeyError("no such \x1b[2Jbatch")
        await group.barrier()

    told, raised = await run_in_loop(rank, 2, return_exceptions=True)
    assert type(raised) is KeyError
    assert isinstance(told, aiocoll.AbortedError) and told.rank == 1 and "raised KeyError: 'no such" in told.reason


async def test_a_reason_reaches_terminals_as_text():
    async with ranks(2) as (group, peer):
        group.abort("\x1b[2J\n" + "x" * 10**7)
        reason = (await peer.wait_broken()).reason
        assert reason.startswith(r"\x1b[2J\n") and len(reason) < 5000


async def test_stats_count_calls_and_bytes():
    async with ranks(2) as groups:
        await asyncio.gather(*(group.all_reduce(np.ones(1000)) for group in groups))
        stats = groups[0].stats()
    assert stats.pop("call_seconds") == stats.pop("wait_seconds") > 0
    assert {name: count for name, count in stats.items() if count} == {
        "calls_started": 1,
        "calls_completed": 1,
        "bytes_sent_shm": 8000,
        "bytes_received_shm": 8000,
    }
