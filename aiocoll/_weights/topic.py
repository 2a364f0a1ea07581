"""The pool in which one name's publisher and subscribers meet, and the thread that each of them has for it.

A pool's messages need its loop to run, and a trainer's or a server's loop is often busy for seconds.
"""

import concurrent.futures
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from .._api.group import Group
from .._base.threads import ControlThread, LoopStoppedError
from .._model.member import Member
from .concurrency import THREADS, Signal, Tasks, tasks

T = TypeVar("T")


class Pool(Protocol):
    """The public calls that this package uses."""

    @property
    def me(self) -> Member: ...
    def members(self, role: str | None = None) -> list[Member]: ...
    def changes(self) -> AsyncIterator[object]: ...
    async def wait_for(self, role: str | None, count: int = 1, *, timeout: Any = ...) -> list[Member]: ...
    def send(self, state: Any, member: Member, tag: str, *, timeout: Any) -> Awaitable[None]: ...
    async def recv(self, member: None, tag: str, *, timeout: Any) -> tuple[Member, Any]: ...
    def group(self, members: Iterable[Member], *, timeout: Any = ...) -> Awaitable[Group]: ...
    async def close(self, *, timeout: Any) -> None: ...


Enter: TypeAlias = Callable[[str], Awaitable[Pool]]  # with a role


class Topic(NamedTuple):
    name: str
    enter: Enter
    on_start: Callable[["Worker"], None]
    timeout: float
    op_timeout: float


@contextlib.asynccontextmanager
async def membership(enter: Enter, role: str, signal: Signal) -> AsyncIterator[tuple[Pool, Tasks]]:
    """Be in the pool for a block, with tasks that end when it does. `signal` hears of those who come and leave."""

    async def watch(changes: AsyncIterator[object]) -> None:
        async for _ in changes:
            signal.notify()

    pool = await enter(role)
    try:
        async with tasks() as group:
            group.start(watch(pool.changes()))
            yield pool, group
    finally:
        await pool.close(timeout=0)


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
