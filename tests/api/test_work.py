import asyncio
import ctypes
import gc
import re
import signal
import sys
import threading
import time
import weakref

import anyio
import numpy as np
import pytest
import uvloop
from control_support import descriptors

import aiocoll
from aiocoll.testing import ranks, run_in_loop, run_in_processes


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


def test_work_is_a_future_for_all_of_asyncio(run):
    async def rank(group):
        def work():
            return group.all_reduce(np.ones(1))

        async def wait(future):
            return await future

        assert isinstance(first := work(), asyncio.Future) and await first == 2
        assert await asyncio.wait_for(work(), 30) == 2
        async with asyncio.timeout(30):
            assert await asyncio.shield(work()) == 2
        assert await asyncio.gather(work(), work()) == [2, 2]
        done, _ = await asyncio.wait([work(), work()])
        assert [future.result() for future in done] == [2, 2]
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(wait(work()))
        assert task.result() == 2

    run(run_in_loop(rank, 2))


async def many_in_flight(group):
    works = [group.all_reduce(np.full(1 + i * 37 % 5000, i), timeout=10) for i in range(1000)]
    for i, work in reversed(list(enumerate(works))):
        assert (await work == 3 * i).all()


async def test_a_thousand_calls_may_be_awaited_later_in_any_order(transport):
    await run_in_processes(many_in_flight, 3, transport=transport)


async def test_a_call_that_finished_in_time_succeeds_though_awaited_late():
    async with ranks(2) as groups:
        works = [group.all_reduce(np.ones(1 << 20), timeout=1) for group in groups]
        time.sleep(3)
        assert all((x == 2).all() for x in await asyncio.gather(*works))


async def finish_without_the_loop(group):
    x = np.ones(64 << 20, np.float32)
    sys.setswitchinterval(1e6)  # or the loop below would hand the GIL to any thread that asks
    work = group.all_reduce(x)
    while group.stats()["calls_pending"]:
        pass
    sys.setswitchinterval(0.005)
    assert not work.done() and x[0] == x[-1] == 2
    assert (await work == 2).all()


async def test_a_large_call_finishes_while_python_holds_the_gil(transport):
    await run_in_processes(finish_without_the_loop, 2, transport=transport)


async def busy_before_barrier(group):
    if group.rank == 1:
        hold_the_gil(5)
    await group.barrier()


async def test_a_busy_rank_is_late_not_lost():
    await run_in_processes(busy_before_barrier, 2, peer_timeout=1)


def test_calls_that_finish_at_once_still_let_other_tasks_in(run):
    async def rank(group):
        other = asyncio.create_task(asyncio.sleep(0.001))
        for _ in range(2_000_000):
            await group.all_reduce(np.ones(1))
            if other.done():
                return True

    assert run(run_in_loop(rank, 1)) == [True]


def test_so_do_receives_whose_messages_all_wait(run):
    async def rank(group):
        count, received, longest = 20_000, [], 0
        await asyncio.gather(*(group.send_object(number, 0) for number in range(count)))

        async def receive():
            while len(received) < count:
                received.append(await group.recv_object(0))

        task = asyncio.create_task(receive())
        while not task.done():
            before = len(received)
            await asyncio.sleep(0)
            longest = max(longest, len(received) - before)
        return longest

    assert run(run_in_loop(rank, 1)) < [2000]


def test_a_call_that_finishes_at_once_after_long_work_ends_in_a_later_turn(run):
    async def rank(group):
        x = bytearray(8)
        hold_the_gil(0.001)
        kept, cancelled = group.broadcast(x), group.barrier()
        assert not kept.done() and cancelled.cancel("why")
        await asyncio.wait([kept, cancelled])
        assert kept.result() is x and cancelled.cancelled()
        await group.barrier()

    run(run_in_loop(rank, 1))


async def test_every_callback_runs_once_in_order_whichever_were_removed():
    async with ranks(2) as (group, other):
        work, called = group.barrier(), []
        callbacks = [lambda _, number=number: called.append(number) for number in range(4)]
        for callback in callbacks:
            work.add_done_callback(callback)
        work.remove_done_callback(callbacks[0])
        await asyncio.gather(work, other.barrier())
        assert called == [1, 2, 3]


async def test_an_object_is_not_decoded_within_a_first_call():
    async with ranks(1) as (group,):
        assert not any(work.done() for work in [group.broadcast_object(1), group.all_gather_object(1)])


LINE = (
    r"rank 0: all_reduce seq=2 {} after \d+ ms \({}numel_in=6, numel_out=6, float64, group \"world\"\)\. "
    r"Rank 1 \(host \S+, pid \d+\) has not called it: its last call was seq=1 at test_work.py:\d+"
)


def test_a_timeout_names_the_absent_rank(run, transport, caplog):
    async def main():
        async with ranks(2, transport=transport) as (group, absent):
            await asyncio.gather(group.barrier(), absent.barrier())
            x = np.ones(6)
            alive, work = weakref.ref(x), group.all_reduce(x, timeout=0.5)
            del x
            with pytest.raises(aiocoll.OpTimeoutError) as caught:
                await work
            assert alive() is None
            return caught.value, await absent.wait_broken()

    error, news = run(main())
    assert re.match(LINE.format("timed out", "timeout 500 ms; "), str(error))
    assert caplog.messages == [str(error)]
    assert isinstance(error, TimeoutError) and error.elapsed >= error.timeout == 0.5
    assert (error.rank, error.seq, error.op, error.numel_in, error.numel_out) == (0, 2, "all_reduce", 6, 6)
    assert error.missing == [1]
    assert isinstance(news, aiocoll.AbortedError) and (news.rank, news.reason) == (0, str(error))


async def by_wait_for(work):
    await asyncio.wait_for(work, 0.5)


async def by_timeout(work):
    async with asyncio.timeout(0.05):
        await work


@pytest.mark.parametrize("give_up", [by_wait_for, by_timeout])
def test_giving_up_is_loud(run, give_up, caplog):
    async def main():
        async with ranks(2) as (group, absent):
            await asyncio.gather(group.barrier(), absent.barrier())
            x = np.ones(6)
            alive, work, behind = weakref.ref(x), group.all_reduce(x), group.barrier()
            del x
            with pytest.raises(TimeoutError) as caught:
                await give_up(work)
            assert work.cancelled() and alive() is None
            await absent.wait_broken()
            for later in behind, group.barrier(), absent.all_reduce(np.ones(6)):
                with pytest.raises(aiocoll.AbortedError, match="rank 0 gave up"):
                    await later
            return caught.value

    cause = run(main()).__cause__
    assert re.match(LINE.format("was cancelled", ""), str(cause))
    assert caplog.messages == [str(cause)]


async def test_anyio_takes_a_cancelled_call_for_its_own():
    async with ranks(2) as (group, peer):
        with anyio.move_on_after(0.01) as scope:
            await group.recv_object(1)
        with pytest.raises(TimeoutError), anyio.fail_after(0.01):
            await group.barrier()
        assert scope.cancelled_caught and "barrier seq=1 was cancelled" in str(await peer.wait_broken())


async def test_a_task_group_that_fails_gives_its_calls_up():
    async with ranks(2) as (group, peer):

        async def wait():
            await group.barrier()

        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(wait())
                await asyncio.sleep(0)
                raise KeyError
        assert "barrier seq=1 was cancelled" in str(await peer.wait_broken())


async def test_shield_and_wait_do_not_give_up():
    async with ranks(2) as (group, peer):
        work = group.all_reduce(np.ones(1))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(work), 0.01)
        await asyncio.wait([work], timeout=0.01)
        assert await peer.all_reduce(np.ones(1)) == await work == 2


async def test_cancelling_what_has_finished_breaks_nothing():
    async with ranks(2) as groups:
        works = [group.all_reduce(np.ones(1 << 21)) for group in groups]
        while groups[0].stats()["calls_pending"]:
            pass
        assert works[0].cancel()
        await asyncio.wait(works)
        assert works[0].cancelled()
        assert await asyncio.gather(*(group.all_reduce(np.ones(1)) for group in groups)) == [2, 2]


async def test_only_the_result_refers_to_the_arrays():
    async with ranks(2) as groups:
        arrays = [np.ones(1 << 20) for _ in groups]
        alive = list(map(weakref.ref, arrays))
        gc.disable()
        try:
            works = [group.all_gather(arrays.pop()) for group in groups]
            await asyncio.wait(works)
            assert [ref() for ref in alive] == [None, None]
        finally:
            gc.enable()


async def test_the_input_is_untouched_by_a_failure_when_out_is_given():
    async with ranks(3) as (group, peer, _):
        x = np.arange(300_000.0)
        other = peer.all_reduce(x.copy())
        with pytest.raises(aiocoll.OpTimeoutError) as caught:
            await group.all_reduce(x, out=np.empty_like(x), timeout=0.1)
        assert caught.value.missing == [2] and np.array_equal(x, np.arange(300_000.0))
        with pytest.raises(aiocoll.AbortedError):
            await other


async def test_blocking_calls_share_the_order_from_any_thread():
    async with ranks(2) as (group, peer):
        first, results = group.all_reduce(np.ones(2)), []
        thread = threading.Thread(target=lambda: results.append(group.blocking.all_gather_object("a")))
        thread.start()
        assert peer.blocking.all_reduce(np.ones(2)).tolist() == (await first).tolist() == [2, 2]
        assert await peer.all_gather_object("b") == ["a", "b"]
        thread.join()
        assert results == [["a", "b"]]
        with pytest.raises(RuntimeError, match=r"use group\.blocking"):
            await asyncio.to_thread(group.barrier)
        with pytest.raises(aiocoll.OpTimeoutError):
            group.blocking.barrier(timeout=0.01)


async def test_a_group_serves_a_second_loop():
    async with ranks(2) as (group, peer):

        async def elsewhere():
            return await group.all_reduce(np.ones(1 << 20))

        results = await asyncio.gather(asyncio.to_thread(asyncio.run, elsewhere()), peer.all_reduce(np.ones(1 << 20)))
        assert all((x == 2).all() for x in results)


@pytest.mark.parametrize("leaves_a_call", [False, True])
async def test_loops_that_have_closed_keep_no_descriptor(run, leaves_a_call):
    async with ranks(2) as (group, _):

        async def use():
            await group.send_object(None, 0)
            await group.recv_object(0)
            if leaves_a_call:
                group.recv_object(1)

        def descriptors_after(loops):
            for _ in range(loops):
                run(use())
            return descriptors()

        assert await asyncio.to_thread(descriptors_after, 2) >= await asyncio.to_thread(descriptors_after, 100) - 2
        await group.close(timeout=0)


WRITES = {
    "all_reduce": lambda calls, x: calls.all_reduce(x),
    "into out": lambda calls, x: calls.all_reduce(x.clone(), out=x),
    "a dict": lambda calls, x: calls.all_reduce({"x": x, "y": x.clone()}),
    "strided": lambda calls, x: calls.all_reduce(x[::2]),
    "all_gather": lambda calls, x: calls.all_gather(x.clone(), out=x),
    "recv": lambda calls, x: (calls.send(x.clone(), 0), calls.recv(x, 0)),
}


@pytest.mark.parametrize("write", WRITES)
async def test_autograd_refuses_a_tensor_that_a_call_has_overwritten(write):
    torch = pytest.importorskip("torch")
    async with ranks(1) as (group,):
        for _ in range(2):  # a repeated call starts another way
            x = torch.ones(4, requires_grad=True) * 2
            loss = x.square().sum()
            group.blocking.all_gather(x.detach())
            loss.backward(retain_graph=True)
            WRITES[write](group.blocking, x.detach())
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


async def interrupted_while_blocking(group):
    if group.rank == 1:
        return str(await group.wait_broken())
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        group.blocking.barrier()


async def test_ctrl_c_interrupts_a_blocking_call():
    assert "barrier seq=1 was cancelled" in (await run_in_processes(interrupted_while_blocking, 2))[1]
