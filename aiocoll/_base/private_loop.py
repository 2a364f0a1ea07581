"""The event loop behind `with aiocoll.init()` and its like, for programs that have none."""

import asyncio
import contextlib
import contextvars
import sys
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_TURN = 0.03  # for which a long wait lets the loop run
_WAKE_EVERY = 0.2
_attended = threading.local()


class PrivateLoop:
    """Runs coroutines only while the caller waits, and in its thread, so that torch's settings for that apply."""

    def __init__(self) -> None:
        # Not uvloop's, which would only log what a signal handler raises.
        self._runner: asyncio.Runner | None = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self._lock, self._context = threading.RLock(), contextvars.copy_context()
        if "ray" in sys.modules:  # `ray.cancel` feigns Ctrl-C with no signal, which would not end the loop's sleep
            _keep_waking(self._runner.get_loop())

    def keep_running(self, has_work: bool) -> None:
        """Say whether the loop has work that other ranks may wait for, so that this thread's long waits must run it."""
        _attended.private_loop = self if has_work else None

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

    def run_at_once(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Run a coroutine that never waits, which is far quicker than to run the loop."""
        with self._lock, contextlib.suppress(StopIteration):
            self._context.run(coroutine.send, None)

    def close(self) -> None:
        with self._lock:
            runner, self._runner = self._runner, None
            if runner is not None:
                runner.close()


def _keep_waking(loop: asyncio.AbstractEventLoop) -> None:
    loop.call_later(_WAKE_EVERY, _keep_waking, loop)


def give_a_turn() -> None:
    """Let the loop that this thread is to keep running, if any, run for a moment."""
    if (loop := getattr(_attended, "private_loop", None)) and asyncio._get_running_loop() is None:
        loop.run(asyncio.sleep(_TURN))
