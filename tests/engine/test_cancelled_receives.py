"""However late a receive is cancelled, its message is kept, and in its place."""

import asyncio
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
from control_support import idle, spin_until

from aiocoll._api import blocking
from aiocoll.testing import ranks


@pytest.mark.parametrize("settled", [True, False], ids=["awaited", "at once"])
@pytest.mark.parametrize("length", [1, 300_000])
@pytest.mark.parametrize("order", ["01", "10", "0123456", "6543210", "3051624"])
async def test_receives_cancelled_too_late_leave_their_messages_in_order(order, length, settled, transport):
    count = len(order)
    async with ranks(2, transport=transport) as (sender, receiver):
        works = [receiver.recv(np.empty(length), 0) for _ in order]
        sends = [sender.send(np.full(length, float(i)), 1) for i in range(count + 1)]
        spin_until(idle(receiver))
        assert all(works[int(index)].cancel() for index in order)
        if settled:
            await asyncio.wait(works)
        again = [receiver.recv(np.empty(length), 0) for _ in sends]
        assert [np.unique(x).tolist() for x in await asyncio.gather(*again)] == [[i] for i in range(count + 1)]
        await asyncio.wait([*works, *sends])
        assert all(work.cancelled() for work in works)


@pytest.mark.parametrize("seed", range(6))
async def test_no_pattern_of_cancelled_receives_reorders_or_loses_a_message(seed):
    """Receives are cancelled before their message comes, while it is copied, and after it has come."""
    rng, source = random.Random(seed), seed % 2
    sizes = [0, 10] if source else [0, 10, 3_000_000]  # cancelling a large one that is on a link breaks the group
    values = [[i, bytes(rng.choice(sizes))] for i in range(40)]
    async with ranks(2) as groups:
        receiver, received = groups[0], []
        sends = [groups[source].send_object(value, 0) for value in values]
        while len(received) < len(values):
            works = [receiver.recv_object(source) for _ in range(rng.randint(1, 5))]
            if rng.random() < 0.5 and len(received) + len(works) <= len(values):
                spin_until(idle(receiver))
            rng.shuffle(works)
            assert all(work.cancel() for work in works)
            if rng.random() < 0.7:
                received.append(await receiver.recv_object(source))
        assert received == values
        await asyncio.gather(*sends)


async def test_a_waiting_receive_gets_the_oldest_message_that_was_put_back():
    async with ranks(2) as (sender, receiver):
        first, second, third = (receiver.recv_object(0) for _ in range(3))
        sends = [sender.send_object(i, 1) for i in range(2)]
        spin_until(lambda: receiver.stats()["calls_pending"] == 1)
        assert second.cancel() and first.cancel()
        assert [await third, await receiver.recv_object(0)] == [0, 1]
        await asyncio.gather(*sends)


async def test_a_message_put_back_does_not_meet_a_receive_that_is_cancelled_with_it():
    async with ranks(2) as (sender, receiver):
        head, body = receiver.recv(np.empty(1), 0), receiver.recv(np.empty(5), 0)
        send = sender.send(np.ones(1), 1)
        spin_until(lambda: receiver.stats()["calls_pending"] == 1)
        assert head.cancel() and body.cancel()
        await asyncio.wait([head, body, send])
        assert await receiver.recv(np.empty(1), 0) == 1


async def test_receives_that_find_their_messages_waiting_can_be_cancelled_too():
    async with ranks(1) as (group,):
        await asyncio.gather(*(group.send(np.array(i), 0) for i in range(3)))
        time.sleep(0.01)  # the loop is now due a turn, so that calls no longer end on the spot
        works = [group.recv(np.array(-1), 0) for _ in range(3)]
        assert all(work.cancel() for work in works)
        assert [await group.recv(np.array(-1), 0) for _ in works] == [0, 1, 2]


async def test_a_receive_cancelled_half_way_through_a_local_copy_loses_nothing():
    x = np.arange(1, 1 << 24, dtype="int32")
    async with ranks(1) as (group,):
        await group.send(x, 0)
        for stop in len(x) // 8, len(x) // 2, len(x) // 4:
            work = group.recv(y := np.zeros_like(x), 0)
            spin_until(lambda y=y, stop=stop: y[stop])
            assert work.cancel()
        assert np.array_equal(await group.recv(np.zeros_like(x), 0), x)


async def test_ctrl_c_in_a_blocking_receive_keeps_a_message_that_came_meanwhile():
    async with ranks(2) as (sender, receiver):

        def interrupt_and_send():
            main = threading.main_thread().ident
            spin_until(lambda: sys._current_frames()[main].f_code is blocking._wait.__code__)
            signal.pthread_kill(main, signal.SIGUSR1)
            sender.blocking.send_object("kept", 1)

        previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                (thread := threading.Thread(target=interrupt_and_send)).start()
                receiver.blocking.recv_object(0)
        finally:
            signal.signal(signal.SIGUSR1, previous)
        thread.join()
        assert await receiver.recv_object(0, timeout=30) == "kept"


async def test_a_waiting_receive_does_not_time_out_on_a_message_that_was_put_back():
    async with ranks(2) as (sender, receiver):
        first = receiver.recv_object(0)
        sender.blocking.send_object("kept", 1)
        spin_until(idle(receiver))
        second = receiver.recv_object(0, timeout=1)
        assert first.cancel()
        spin_until(idle(receiver))
        assert await second == "kept"


async def test_closing_at_once_while_a_message_is_put_back_breaks_nothing():
    async with ranks(3) as (sender, receiver, third):
        work, send = receiver.recv(np.empty(1 << 24), 0), sender.send(np.ones(1 << 24), 1)
        spin_until(idle(receiver))
        assert work.cancel()
        await asyncio.gather(receiver.close(timeout=0), send)
        await asyncio.gather(sender.send_object(None, 2), third.recv_object(0))
        assert work.cancelled()
