"""The event loop behind `with aiocoll.init()` and its like, for programs that have none."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class PrivateLoop:
    """Runs coroutines only while the caller waits, and in its thread, so that torch's settings for that apply."""

    def __init__(self) -> None:
        # Not uvloop's, which would only log what a signal handler raises.
        self._runner: asyncio.Runner | None = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self._lock, self._context = threading.RLock(), contextvars.copy_context()
        self.has_work = False  # that other ranks may wait for, so that a blocking call must let it run

    def keep_running(self, has_work: bool) -> None:
        self.has_work = has_work

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. Ctrl-C, or what another signal's handler raises, first cancels it."""
        if asyncio._get_running_loop() is not None:
            coroutine.close()
            raise RuntimeError("an event loop is running in this thread: use `async with`, `async for` and `await`")
        with self._lock:
            if self._runner is None:  # so that the coroutine itself says what is closed
                return asyncio.run(coroutine)
            task: asyncio.Task[Any] | None = None

            async def tracked() -> T:
                nonlocal task
                task = asyncio.current_task()
                return await coroutine

            try:
                return self._runner.run(tracked(), context=self._context)
            finally:
                if task is not None and task.cancel():
                    self._runner.run(asyncio.wait([task]))

    def call(self, function: Callable[[], T]) -> T:
        """Call a function with the coroutines' context variables, which is far quicker than to run the loop."""
        with self._lock:
            return self._context.run(function)

    def close(self) -> None:
        with self._lock:
            runner, self._runner = self._runner, None
            if runner is not None:
                runner.close()
