"""The few means by which this package's tasks wait for each other."""

import asyncio
import collections
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

THREADS = min(len(os.sched_getaffinity(0)), 8)  # past which memory is the limit


class Signal:
    """Lets tasks wait until a condition holds. Whoever may have changed one calls `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()

    async def repeat(self, review: Callable[[], None]) -> None:
        """Make a call now, and after each `notify`, for ever."""
        await self.until(review)


class Tasks:
    """The tasks of a `tasks()` block."""

    def __init__(self, interrupt: Callable[[], None]) -> None:
        self._interrupt, self._is_ending = interrupt, False
        self.running: set[asyncio.Task[Any]] = set()
        self.error: BaseException | None = None

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self.running.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._on_done)
        if self._is_ending:
            task.cancel()
        return task

    async def end(self) -> None:
        self._is_ending, cancelled = True, None
        for task in self.running:
            task.cancel()
        while self.running:
            try:
                await asyncio.wait(self.running)
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self.running.remove(task)
        if not task.cancelled() and (error := task.exception()) and not (self.error or self._is_ending):
            self.error = error
            self._interrupt()


@contextlib.asynccontextmanager
async def tasks() -> AsyncIterator[Tasks]:
    """Run tasks until they and the block have ended, or until one fails, whose error is then raised as it is.

    A `TaskGroup` loses a cancellation that coincides with a failure, as it does whenever a link is closed at both ends.
    """
    scope = asyncio.timeout(None)
    group = Tasks(lambda: scope.reschedule(0))
    try:
        async with scope:
            try:
                yield group
                while group.running:
                    await asyncio.wait(group.running)
            finally:
                await group.end()
    except TimeoutError:
        if not scope.expired():
            raise
    if group.error:
        raise group.error


async def pipeline(jobs: Iterable[Coroutine[Any, Any, T]], use: Callable[[T], Awaitable[None]]) -> None:
    """Use the jobs' results in order, while the next few run. Only a few, so that other work gets its turn."""
    running: collections.deque[asyncio.Task[T]] = collections.deque()
    async with tasks() as group:
        for job in jobs:
            running.append(group.start(job))
            if len(running) > THREADS:
                await use(await running.popleft())
        while running:
            await use(await running.popleft())


def in_thread(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(None, function, *arguments)
