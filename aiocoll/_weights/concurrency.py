"""The few means by which this package's tasks wait for each other."""

import asyncio
import collections
import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from .._base.values import finite

T = TypeVar("T")

THREADS = min(len(os.sched_getaffinity(0)), 8)  # past which memory is the limit
_LONG_REVIEW = 5e-4


class Signal:
    """Lets tasks wait until a condition holds. Whoever may have changed one calls `notify`."""

    def __init__(self) -> None:
        self._event, self._count = asyncio.Event(), 0

    def notify(self) -> None:
        self._count += 1
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()

    async def within(self, timeout: float, condition: Callable[[], bool]) -> bool:
        """Return whether the condition came true in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(finite(timeout)):
                await self.until(condition)
        return condition()

    async def repeat(self, review: Callable[[], None]) -> None:
        """Make a call now and after each `notify`, for ever. After a long call it rests, so that news piles up."""
        while True:
            seen, started = self._count, time.thread_time()
            review()
            if (spent := time.thread_time() - started) > _LONG_REVIEW:
                await asyncio.sleep(4 * spent)
            if seen == self._count:
                await self._event.wait()


class Tasks:
    """The tasks of a `tasks()` block."""

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt, self._is_ending = interrupt, False
        self.running: set[asyncio.Task[Any]] = set()
        self.errors: list[BaseException] = []

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.running.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._on_done)
        if self._is_ending:
            task.cancel()
        return task

    async def end(self) -> None:
        self._is_ending, was_cancelled = True, False
        for task in self.running:
            task.cancel()
        while self.running:
            try:
                await asyncio.wait(self.running)
            except asyncio.CancelledError:
                was_cancelled = True
        if was_cancelled:
            raise asyncio.CancelledError

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self.running.remove(task)
        if not task.cancelled() and (error := task.exception()) and not (self.errors or self._is_ending):
            self.errors.append(error)
            self._interrupt()


@contextlib.asynccontextmanager
async def tasks() -> AsyncIterator[Tasks]:
    """Run tasks until they and the block have ended, or until one fails, whose error is then raised as it is.

    A `TaskGroup` loses a cancellation that coincides with a failure, as it does whenever a link is closed at both ends.
    """
    limit = asyncio.timeout(None)
    scope = Tasks(lambda: limit.reschedule(0))  # noqa: F821
    try:
        async with limit:
            try:
                yield scope
                while scope.running:
                    await asyncio.wait(scope.running)
            finally:
                await scope.end()
    except TimeoutError:
        if not limit.expired():
            raise
    finally:
        del limit  # it refers to this task, whose error's frames would then keep snapshots until a garbage collection
    if scope.errors:
        raise scope.errors.pop()


async def pipeline(jobs: Iterable[Coroutine[Any, Any, T]], use: Callable[[T], Awaitable[None]]) -> None:
    """Use the jobs' results in order, while the next few run. Only a few, so that other work gets its turn."""
    running: collections.deque[asyncio.Task[T]] = collections.deque()
    async with tasks() as scope:
        for job in jobs:
            running.append(scope.start(job))
            if len(running) > THREADS:
                await use(await running.popleft())
        while running:
            await use(await running.popleft())


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    except RuntimeError:  # the interpreter is exiting, and a last version has yet to go out
        return function(*arguments)
    return await running


async def run_to_end(function: Callable[[], T]) -> T:
    """Call a function in a thread. A cancellation is raised only once it has ended."""
    running, cancelled = asyncio.get_running_loop().run_in_executor(None, function), None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled and not running.exception():
        raise cancelled
    return running.result()
