"""A loop on a thread of its own, which answers peers while the user's loop is blocked."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_LOOP_DESCRIPTORS = 10  # that a loop opens as it starts


class LoopStoppedError(RuntimeError):
    """The loop that was to run a coroutine stopped first."""


class ControlThread(threading.Thread):
    """A daemon thread that runs `loop` from its creation until `stop()`."""

    def __init__(self) -> None:
        super().__init__(name="aiocoll-control", daemon=True)
        with contextlib.ExitStack() as probe:  # for want of descriptors, libuv would abort the process
            for _ in range(_LOOP_DESCRIPTORS):
                probe.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        # Orders submissions before the stop, so that none is lost. Re-entrant, because finalizers call stop().
        self._gate = threading.RLock()
        self._stopping = False
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended.set_running_or_notify_cancel()
        self.start()

    def run(self) -> None:
        try:
            self.loop.run_forever()
            while tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks))
            # Also the turn of the loop in which the last tasks hand over their outcomes.
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        finally:
            self.loop.close()
            self._ended.set_result(None)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Start `coroutine` on the loop, from any thread. Raises `LoopStoppedError` after `stop()`."""
        if self.is_alive():  # not so in a forked child, where the lock may be held for ever
            with self._gate:
                if not self._stopping:
                    return asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        coroutine.close()
        raise LoopStoppedError("aiocoll's control thread has stopped")

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the loop. Cancelling cancels it, and waits for its clean-up."""
        return await run_on(self.loop, self, coroutine)

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the loop, for a caller that has none. Ctrl-C cancels the coroutine."""
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    def open_or_stop(self, opening: Coroutine[Any, Any, T]) -> T:
        """As `block_on`, for what the thread exists to serve. If that fails to open, the thread stops."""
        try:
            return self.block_on(opening)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Have the thread cancel its tasks, close the loop and end. Does not wait."""
        if self.is_alive():
            with self._gate:
                if not self._stopping:
                    self._stopping = True
                    self.loop.call_soon_threadsafe(self.loop.stop)

    async def aclose(self) -> None:
        """Stop, and wait for the thread's end. Cancelling ends only the wait."""
        self.stop()
        if self.is_alive() and threading.current_thread() is not self:
            await asyncio.wrap_future(self._ended)
            self.join()  # it is on its last line


async def run_on(loop: asyncio.AbstractEventLoop, thread: threading.Thread, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on `loop`, which `thread` runs. Cancelling cancels it, and waits for its clean-up."""
    if asyncio.get_running_loop() is loop:
        return await coroutine
    task: asyncio.Task[Any] | None = None
    abandoned = False

    async def tracked() -> T:
        nonlocal task
        task = asyncio.current_task()
        if abandoned:
            raise asyncio.CancelledError
        return await coroutine

    def cancel() -> None:
        if task is not None:
            task.cancel()

    try:
        if isinstance(thread, ControlThread):
            outcome = asyncio.wrap_future(thread.submit(tracked()))
        elif loop.is_closed():
            raise LoopStoppedError("the event loop is closed")
        else:
            outcome = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(tracked(), loop))
    except LoopStoppedError:
        coroutine.close()
        raise
    outcome.add_done_callback(lambda _: coroutine.close())  # in case it never started
    try:
        await asyncio.wait([outcome])
    except asyncio.CancelledError:
        abandoned = True
        outcome.add_done_callback(ignore_outcome)
        with contextlib.suppress(RuntimeError):  # a closed loop has cancelled it already
            loop.call_soon_threadsafe(cancel)
        await asyncio.wait([outcome])
        raise
    if outcome.cancelled():  # the caller was not, so a CancelledError would mislead it
        raise LoopStoppedError("the event loop stopped before the call ended")
    return outcome.result()


def ignore_outcome(future: asyncio.Future[Any]) -> None:
    """A done callback that keeps asyncio from logging an error which nobody is to await."""
    if not future.cancelled():
        future.exception()


async def unless(work: Awaitable[T], alarm: asyncio.Future[Any], error: Callable[[], Exception]) -> T:
    """Await `work`, but cancel it and raise `error()` if `alarm` ends first."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, alarm], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise error()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def in_daemon_thread(function: Callable[[], T]) -> T:
    """Call a blocking function. Cancelling abandons it: unlike an executor's thread, it cannot hold up exit."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="aiocoll-blocking", daemon=True).start()
    return await asyncio.wrap_future(outcome)
