import asyncio
import threading

import pytest
from control_support import descriptors

from aiocoll._base.threads import ControlThread, LoopStoppedError


@pytest.fixture
async def thread():
    thread = ControlThread()
    yield thread
    await thread.aclose()


async def test_call_runs_on_the_thread_and_carries_results_and_errors(thread):
    async def where():
        return threading.current_thread()

    async def fail():
        raise KeyError("x")

    assert await thread.call(thread.call(where())) is thread
    assert thread.submit(where()).result() is thread
    with pytest.raises(KeyError):
        await thread.call(fail())


async def test_cancelling_a_call_waits_for_its_clean_up(thread):
    started, cleaned = threading.Event(), []

    async def work():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            cleaned.append(True)

    task = asyncio.create_task(thread.call(work()))
    await asyncio.to_thread(started.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert cleaned


async def test_stopping_from_its_own_loop_ends_calls_and_refuses_new_ones(thread):
    async def stop_and_wait():
        thread.stop()
        await asyncio.Event().wait()

    with pytest.raises(LoopStoppedError):
        await thread.call(stop_and_wait())
    with pytest.raises(LoopStoppedError):
        await thread.call(asyncio.sleep(0))
    thread.join()
    assert thread.loop.is_closed()


async def test_a_thousand_threads_leave_nothing(thread):
    await thread.call(asyncio.sleep(0))
    before = descriptors(), threading.active_count()
    for _ in range(1000):
        other = ControlThread()
        other.submit(asyncio.sleep(1000))
        await other.aclose()
    assert descriptors() <= before[0]
    assert threading.active_count() <= before[1]
