"""What `init` and its like return: something to await, or to enter with `async with`, or with a plain `with`."""

from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from .private_loop import PrivateLoop

T = TypeVar("T", bound=AbstractAsyncContextManager[Any])
B = TypeVar("B")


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


class DualOpening(Opening[T], Generic[T, B]):
    """An `Opening` that a program with no loop enters by `with`, which gives what `wrap` makes of the result."""

    def __init__(self, factory: Callable[[], Coroutine[Any, Any, T]], wrap: Callable[[T, PrivateLoop], B]) -> None:
        super().__init__(factory)
        self._wrap = wrap

    def __enter__(self) -> B:
        self._loop = PrivateLoop()
        try:
            self._result = self._loop.run(self._coroutine)
        except BaseException:
            self._loop.close()
            raise
        return self._wrap(self._result, self._loop)

    def __exit__(self, *error: Any) -> bool | None:
        try:
            return self._loop.run(self.__aexit__(*error))
        finally:
            self._loop.close()
