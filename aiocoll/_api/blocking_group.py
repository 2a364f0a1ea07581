"""A group for a program that has no event loop."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, Self, TypeVar

from .._base.private_loop import PrivateLoop
from .._base.values import DEFAULT, Duration
from .._runtime.local_group import CLOSE_TIMEOUT
from .._store.store import Store
from ..errors import GroupError
from .blocking import Blocking
from .group import Group
from .starter import Timeout

T = TypeVar("T")


class Wrapped(NamedTuple, Generic[T]):
    """What a blocking object stands for, and the loop that runs that."""

    inner: T
    loop: PrivateLoop


class BlockingStore:
    """Has the methods of a `Store`, which here wait and return the result."""

    def __init__(self, store: Store, loop: PrivateLoop) -> None:
        self._store, self._loop = store, loop

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._store, name)
        return functools.wraps(method)(lambda *args, **options: self._loop.run(method(*args, **options)))


class BlockingGroup(Blocking):
    """What `with aiocoll.init()` gives. It has all that a `Group` has, and each method waits and returns its result."""

    def __init__(self, group: Group, loop: PrivateLoop) -> None:
        super().__init__(group._internal.dispatcher)
        self._internal, self._group, self._loop = Wrapped(group, loop), group, loop
        self.members, self.local_rank, self.store = group.members, group.local_rank, BlockingStore(group.store, loop)
        self.empty, self.abort, self.stats = group.empty, group.abort, group.stats

    def __repr__(self) -> str:
        return repr(self._group).replace("Group", "BlockingGroup", 1)

    @property
    def blocking(self) -> Self:
        return self

    def split(self, color: int | str | None, key: int | None = None) -> "BlockingGroup | None":
        part = self._loop.run(self._group.split(color, key))
        return None if part is None else self._wrap(part)

    def dup(self) -> "BlockingGroup":
        return self._wrap(self._loop.run(self._group.dup()))

    def new_group(self, ranks: Iterable[int]) -> "BlockingGroup":
        return self._wrap(self._loop.run(self._group.new_group(ranks)))

    def agree(self, ok: object, *, timeout: Timeout = DEFAULT) -> bool:
        return self._loop.run(self._group.agree(ok, timeout=timeout))

    def recover(
        self, min_size: int | None = None, timeout: Timeout = DEFAULT, *, quorum: int | None = None
    ) -> "BlockingGroup":
        return self._wrap(self._loop.run(self._group.recover(min_size, timeout, quorum=quorum)))

    def admit(self) -> "BlockingGroup":
        return self._wrap(self._loop.run(self._group.admit()))

    def wait_broken(self) -> GroupError:
        return self._loop.run(self._group.wait_broken())

    def close(self, *, timeout: Duration = CLOSE_TIMEOUT) -> None:
        self._loop.run(self._group.close(timeout=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._loop.run(self._group.__aexit__(*error))

    def _wrap(self, group: Group) -> "BlockingGroup":
        return self if group is self._group else BlockingGroup(group, self._loop)
