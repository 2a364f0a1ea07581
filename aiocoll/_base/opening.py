"""What `init` and its like return: something to await, or to enter with `async with`."""

from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

T = TypeVar("T", bound=AbstractAsyncContextManager[Any])


class Opening(Coroutine[Any, Any, T]):
    """A coroutine that gives `await factory()`, and a context manager that also closes it."""

    _result: T

    def __init__(self, factory: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._coroutine = factory()

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> T:
        self._result = await self._coroutine
        return self._result

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._result.__aexit__(*error)
