"""The pool in which one name's publisher and subscribers meet."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._api.group import Group
from .._model.member import Member
from .concurrency import Signal, Tasks, tasks
from .worker import Worker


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
    on_start: Callable[[Worker], None]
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
        async with tasks() as scope:
            scope.start(watch(pool.changes()))
            yield pool, scope
    finally:
        await pool.close(timeout=0)
