import asyncio
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from conformance import same, sample
from control_support import bytes_received, spin_until
from processes import freeze

import aiocoll
from aiocoll.testing import ranks, run_in_loop, run_in_processes


async def swap_large(group):
    other, x = 1 - group.rank, np.empty(8 << 20, "int64")
    await asyncio.gather(group.send(sample(group.rank, len(x), "int64"), other), group.recv(x, other))
    same(x, sample(other, len(x), "int64"))


async def test_two_large_sends_do_not_deadlock(transport):
    await run_in_processes(swap_large, 2, transport=transport)


async def test_messages_of_one_tag_keep_their_order_whatever_their_size(transport):
    sizes = [1 + i * 7919 % 30_000 for i in range(300)]
    async with ranks(2, transport=transport) as (sender, receiver):
        sends = [sender.send(np.full(size, i), 1) for i, size in enumerate(sizes)]
        for i, size in enumerate(sizes):
            assert (await receiver.recv(np.empty(size, int), 0) == i).all()
        await asyncio.gather(*sends)


async def test_unasked_messages_block_nothing_and_are_not_all_taken_in(transport):
    async with ranks(3, transport=transport) as groups:
        sender, receiver, third = groups
        x = np.arange(4096.0)
        unasked = [sender.send(x, 1, tag=1) for _ in range(2000)]
        other = sender.send_object("other tag", 1, tag=2), sender.send(x, 2)
        assert await third.recv(np.empty_like(x), 0) is not None
        assert await receiver.recv_object(0, tag=2) == "other tag"
        await asyncio.gather(*other, *(group.barrier() for group in groups))
        assert bytes_received(receiver) < 2 << 20
        for y in await asyncio.gather(*(receiver.recv(np.empty_like(x), 0, tag=1) for _ in unasked)):
            same(y, x)
        await asyncio.gather(*unasked)


async def test_small_sends_end_before_anyone_receives(transport):
    async with ranks(2, transport=transport) as (sender, receiver):
        for i in range(1000):
            await sender.send_object(i, 1)
        await sender.close()
        assert [await receiver.recv_object(0) for _ in range(1000)] == list(range(1000))
        with pytest.raises(aiocoll.PeerLostError, match="closed the group"):
            await receiver.recv_object(0)


async def test_too_many_waiting_sends_are_refused():
    async with ranks(2) as (sender, _):
        x, sends = np.zeros(10_000), []
        with pytest.raises(ValueError, match="65536 sends"):
            while len(sends) < 70_000:
                sends.append(sender.send(x, 1))
        sender.abort()
        await asyncio.gather(*sends, return_exceptions=True)


async def test_a_receive_that_has_not_begun_is_withdrawn_harmlessly(transport, caplog):
    async with ranks(2, transport=transport) as (sender, receiver):
        with pytest.raises(TimeoutError) as caught:
            await receiver.recv(np.empty(1), 0, timeout=0.01)
        assert type(caught.value) is TimeoutError
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.recv_object(0), 0.01)
        await sender.send(np.ones(1), 1)
        assert await receiver.recv(np.empty(1), 0) == 1
        assert not caplog.messages


async def test_a_receive_cancelled_too_late_loses_no_message():
    async with ranks(2) as (sender, receiver):
        works = receiver.recv_object(0), receiver.recv(np.empty(1), 0, tag=1)
        sends = sender.send_object("first", 1), sender.send_object("second", 1), sender.send(np.ones(1), 1, tag=1)
        while receiver.stats()["calls_pending"]:
            pass
        assert all(work.cancel() for work in works)
        await asyncio.wait([*works, *sends])
        assert [await receiver.recv_object(0), await receiver.recv_object(0)] == ["first", "second"]
        assert await receiver.recv(np.empty(1), 0, tag=1) == 1


async def test_a_send_that_times_out_breaks_the_group():
    async with ranks(2) as (sender, receiver):
        with pytest.raises(
            aiocoll.OpTimeoutError, match=r"send\(float64\[100000\], dst=1, tag=3\) timed out"
        ) as caught:
            await sender.send(np.ones(100_000), 1, tag=3, timeout=0.05)
        assert (caught.value.seq, caught.value.missing) == (None, [1])
        assert isinstance(await receiver.wait_broken(), aiocoll.AbortedError)


@pytest.mark.parametrize("length", [4, 100_000])
async def test_a_receive_of_another_shape_is_a_mismatch(length, transport):
    async with ranks(2, transport=transport) as (sender, receiver):
        send = sender.send(np.ones(length, "f4"), 1)
        with pytest.raises(aiocoll.MismatchError) as caught:
            await receiver.recv(np.ones(length, "i4"), 0)
        assert caught.value.calls == {
            0: f"send(float32[{length}], dst=1, tag=0)",
            1: f"recv(int32[{length}], src=0, tag=0)",
        }
        await asyncio.gather(send, return_exceptions=True)


async def test_a_rank_can_send_to_itself():
    async with ranks(1) as (group,):
        early = group.recv(np.empty(3), 0)
        await group.send(np.arange(3.0), 0)
        await group.send_object({"a": 1}, 0)
        assert (await early).tolist() == [0, 1, 2] and await group.recv_object(0) == {"a": 1}


@pytest.mark.parametrize("hosts", ["a", "aaa", "abcde", "aabbb"])
async def test_object_calls(hosts, place):
    place(hosts)

    def value(rank):
        return {"rank": rank, 3: [None, b"x" * (rank * 300_001)]}

    async def rank(group):
        values, last = [value(rank) for rank in range(group.size)], group.size - 1
        works = (
            group.all_gather_object(value(group.rank)),
            group.gather_object(value(group.rank), last),
            group.broadcast_object(value(group.rank), last),
            group.send_object(value(group.rank), (group.rank + 1) % group.size),
            group.recv_object((group.rank - 1) % group.size),
        )
        gathered = values if group.rank == last else None
        assert await asyncio.gather(*works) == [values, gathered, values[last], None, values[group.rank - 1]]
        same((await group.broadcast_object({"w": np.arange(3.0)}))["w"], np.arange(3.0))

    await run_in_loop(rank, len(hosts))


@pytest.mark.parametrize("length", [1000, 200_000, 2_000_000])
@pytest.mark.parametrize("order", [1, -1], ids=["receive first", "send first"])
async def test_a_message_to_oneself_may_overlap_its_receive(length, order):
    async with ranks(1) as (group,):
        x, shift = np.arange(length), length // 10
        calls = [lambda: group.recv(x[shift:], 0), lambda: group.send(x[:-shift], 0)]
        await asyncio.gather(*(call() for call in calls[::order]))
        same(x[shift:], np.arange(length - shift))


@pytest.mark.parametrize("hosts", ["a", "aaa", "abcde", "aabbb"])
async def test_state_calls_take_their_place_among_the_others(hosts, place):
    place(hosts)

    def state(rank):
        return {"rank": (rank,), "arrays": [np.full(i * 70_001, rank, "u1") for i in range(9)]}

    async def rank(group):
        own, last = state(group.rank), group.size - 1
        works = (
            group.broadcast_state(own if group.rank == last else object(), last),
            group.all_reduce(np.ones(1)),
            group.broadcast_state(group.rank),
            group.send_state(own, (group.rank + 1) % group.size),
            group.recv_state((group.rank - 1) % group.size),
        )
        lasts, total, first, _, neighbours = await asyncio.gather(*works)
        np.testing.assert_equal([lasts, neighbours], [state(last), state((group.rank - 1) % group.size)])
        assert (total, first, lasts is own) == (group.size, 0, group.rank == last)

    await run_in_loop(rank, len(hosts))


async def test_a_state_may_be_larger_than_an_object_and_comes_while_the_loop_is_blocked():
    x = np.arange(35 << 20)
    async with ranks(2) as (sender, receiver):
        works = receiver.broadcast_state(None), receiver.recv_state(0)
        sender.blocking.broadcast_state([x])
        sender.blocking.send_state([x], 1)
        assert all(np.array_equal(got[0], x) for got in await asyncio.gather(*works))


async def test_a_state_does_not_pair_with_an_object():
    async with ranks(2) as (sender, receiver):
        await sender.send_state(1, 1)
        with pytest.raises(aiocoll.MismatchError, match=r"send_state.*recv_object"):
            await receiver.recv_object(0)


async def serve_beside_a_frozen_rank(group):
    x = np.ones(1 << 25 if group.rank != 2 else 1 << 20)
    if group.rank == 1:
        work = group.recv(x, 0)
        spin_until(lambda: bytes_received(group))
        freeze()
        await work
    elif group.rank == 2:
        await group.recv(x, 0)
    else:
        work, status = group.send(x, 1), Path(f"/proc/{group.members[1].pid}/status")
        spin_until(lambda: "T (stopped)" in status.read_text())
        await group.send(x[: 1 << 20], 2, timeout=20)
        assert not work.done()
        os.kill(group.members[1].pid, signal.SIGCONT)
        await work


async def test_a_frozen_rank_holds_up_no_message_to_another(transport):
    await run_in_processes(serve_beside_a_frozen_rank, 3, transport=transport)


async def test_small_sends_round_a_ring_never_run_out_of_credit(transport):
    """Each sends before it receives, and only its sends ever look at the link on which its credit comes back."""

    async def rank(group):
        x = np.zeros(2000)
        for _ in range(300):
            await group.send(x, (group.rank + 1) % 3, timeout=20)
            await group.recv(x, (group.rank - 1) % 3)

    await run_in_loop(rank, 3, transport=transport)
