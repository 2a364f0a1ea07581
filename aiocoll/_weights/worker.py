"""The thread on which a publisher or a subscription works, since a trainer's or a server's loop is often busy."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from .._base.threads import ControlThread, LoopStoppedError
from .concurrency import THREADS

T = TypeVar("T")


class Worker:
    """Runs a coroutine on a loop of its own, until that fails or is stopped."""

    def __init__(self, main: Coroutine[Any, Any, None], noun: str) -> None:
        self._noun, self._pid, self._thread = noun, os.getpid(), ControlThread()
        self._failure: Exception | None = None
        self._is_stopped = False
        self._thread.loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(THREADS, "aiocoll-weights"))
        self._thread.submit(self._run(main))

    @property
    def is_running(self) -> bool:
        return not (self._is_stopped or self._failure)

    @property
    def is_stopped(self) -> bool:
        return self._is_stopped

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def check_running(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(f"the {self._noun} belongs to the parent process: a forked child cannot use it")
        if not self.is_running:
            raise self._error()

    def post(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Have the loop make a call, unless it has ended."""
        with contextlib.suppress(RuntimeError):
            self._thread.loop.call_soon_threadsafe(callback, *arguments)

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop. If the worker ends first, raise why."""
        try:
            return await self._thread.call(coroutine)
        except LoopStoppedError:
            pass
        raise self._error()

    def block_on(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine on the loop, for a caller that has none, unless the worker ends first."""
        with contextlib.suppress(LoopStoppedError, concurrent.futures.CancelledError):
            self._thread.block_on(coroutine)

    def stop(self) -> None:
        """Start to end it, from any thread."""
        self._is_stopped = True
        self._thread.stop()

    async def aclose(self) -> None:
        self.stop()
        await self._thread.aclose()

    def _error(self) -> Exception:
        return self._failure or RuntimeError(f"the {self._noun} is closed")

    async def _run(self, main: Coroutine[Any, Any, None]) -> None:
        try:
            await main
        except Exception as error:
            self._failure = None if self._is_stopped else error
        finally:
            self._thread.stop()
