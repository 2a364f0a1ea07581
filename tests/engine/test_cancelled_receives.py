"""However late a receive is cancelled, its message is kept, and in its place."""

import asyncio
import functools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import uvloop
from control_support import bytes_received, idle, spin_until
from processes import line, scripts

import aiocoll
from aiocoll._api.completion import Completion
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
    values = [[i, bytes(rng.choice([0, 10, 3_000_000]))] for i in range(40)]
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
            spin_until(lambda: sys._current_frames()[main].f_code is Completion.wait.__code__)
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


@pytest.mark.parametrize("kind", ["array", "strided", "object", "state"])
async def test_a_receive_cancelled_half_way_loses_nothing(kind, transport):
    x, name = np.arange(1 << 23), {"object": "_object", "state": "_state"}.get(kind, "")
    async with ranks(2, transport=transport) as (sender, receiver):
        target = np.zeros(2 * len(x), int)[::2] if kind == "strided" else np.zeros_like(x)
        work = getattr(receiver, f"recv{name}")(*[target] * (not name), 0)
        sends = getattr(sender, f"send{name}")(x, 1), sender.send_object("next", 1)
        spin_until(lambda: bytes_received(receiver) > 1 << 20)
        assert work.cancel()
        await asyncio.wait([work])
        target[:] = -1  # it is the caller's again
        assert np.array_equal(await getattr(receiver, f"recv{name}")(*[np.zeros_like(x)] * (not name), 0), x)
        assert await receiver.recv_object(0) == "next" and (target == -1).all()
        await asyncio.gather(*sends, sender.barrier(), receiver.barrier())


async def test_taking_the_first_of_several_receives_and_cancelling_the_rest_loses_nothing(transport):
    async with ranks(3, transport=transport) as (server, *workers):
        sends = [worker.send_object([i, bytes(1_000_000)], 0) for i in range(20) for worker in workers]
        got = {1: [], 2: []}
        while sum(map(len, got.values())) < len(sends):
            works = {rank: server.recv_object(rank) for rank in got}
            await asyncio.wait(works.values(), return_when=asyncio.FIRST_COMPLETED)
            for rank, work in works.items():
                if not work.cancel():
                    got[rank].append(work.result()[0])
        assert got == {1: list(range(20)), 2: list(range(20))}
        await asyncio.gather(*sends)


@pytest.mark.parametrize("timeout", [0, 0.001])
async def test_polling_with_a_timeout_gets_every_large_message(timeout, transport):
    async with ranks(2, transport=transport) as (sender, receiver):
        sends, x = [sender.send(np.arange(1 << 22) + i, 1) for i in range(4)], np.empty(1 << 22, int)
        for i in range(4):
            while True:
                try:
                    await receiver.recv(x, 0, timeout=timeout)
                    break
                except TimeoutError as error:
                    assert not isinstance(error, aiocoll.GroupError)
            assert np.array_equal(x, np.arange(1 << 22) + i)
        await asyncio.gather(*sends)


@pytest.mark.parametrize("call", ["recv", "recv_state"])
async def test_a_receive_times_out_on_a_sender_that_froze_half_way_and_gets_it_all_later(call, port, transport):
    source = f"""
        async def main():
            async with aiocoll.init(transport={transport!r}) as group:
                await group.{call.replace("recv", "send")}(np.arange(1 << 25), 0)
                print("sent")
        asyncio.run(main())
    """
    async with (
        scripts(source, 2, port, ranks=[1]) as (sender,),
        aiocoll.init(f"tcp://127.0.0.1:{port}", rank=0, world_size=2, transport=transport) as group,
    ):
        arguments = [np.zeros(1 << 25, int)] * (call == "recv")
        work = getattr(group, call)(*arguments, 1)
        spin_until(lambda: bytes_received(group))
        os.kill(sender.pid, signal.SIGSTOP)
        assert work.cancel()
        await asyncio.wait([work])
        with pytest.raises(TimeoutError, match="before all of it had come"):
            await getattr(group, call)(*arguments, 1, timeout=0.05)
        work = getattr(group, call)(*arguments, 1)
        os.kill(sender.pid, signal.SIGCONT)
        assert np.array_equal(await work, np.arange(1 << 25)) and await line(sender) == "sent"


@pytest.mark.parametrize("loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("call", ["recv_object", "probe"])
def test_a_deadline_in_the_turn_that_brings_the_message_does_not_lose_it(call, loop):
    async def main():
        async with ranks(2) as (sender, receiver):
            receive, got = functools.partial(getattr(receiver, call), 0), []

            def send_and_block():
                sender.blocking.send_object(0, 1)
                spin_until(idle(receiver))
                time.sleep(0.003)  # past the deadline

            for _ in range(5):
                asyncio.get_running_loop().call_soon(send_and_block)
                try:
                    async with asyncio.timeout(0.002):
                        got.append(await receive())
                except TimeoutError:
                    got.append(await receive(timeout=20))
            return got

    with asyncio.Runner(loop_factory=loop) as runner:
        assert runner.run(main()) == [0] * 5


async def test_the_first_task_to_get_a_message_may_cancel_one_whose_message_has_come_too():
    async with ranks(2) as (sender, receiver):

        async def race(tag):
            got = await receiver.recv_object(0, tag)
            tasks[1 - tag].cancel()
            return got

        tasks = [asyncio.create_task(race(tag)) for tag in range(2)]
        await asyncio.sleep(0)
        for tag in range(2):
            sender.blocking.send_object(tag, 1, tag)
        spin_until(idle(receiver))
        await asyncio.wait(tasks)
        assert tasks[0].result() == 0 and tasks[1].cancelled() and await receiver.recv_object(0, 1, timeout=20) == 1
