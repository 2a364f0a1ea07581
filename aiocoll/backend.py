"""Move a group's arrays over a transport of your own. docs/backends.md has a worked example.

aiocoll still checks the arguments, numbers the calls, compares them across ranks, and keeps the deadlines. A backend's
methods are therefore plain blocking code: each runs on a thread of the group's, only once every rank has made the same
call, and in the same order on all ranks.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Protocol

from ._model.arrays import Array

__all__ = ["Array", "Backend", "Context"]


class Context(Protocol):
    """What a backend is told of its group."""

    rank: int
    size: int
    device: int | None  # as given to init

    def exchange(self, value: Any, *, topic: str = "", ranks: Sequence[int] | None = None) -> list[Any]:
        """Swap a small msgpack value with all ranks, or with `ranks`; blocks until all have come.

        Exchanges that may run at the same time need different topics. Raises `GroupError` if the group breaks.
        """


class Backend:
    """Override the calls that you support; the others raise `NotImplementedError` where the user makes them.

    Each group works on its own shallow copy of the object. Counts are in elements, taken in C order. An input and an
    output overlap only where a method says so. A call on a list or a dict runs the method once for each array.
    An exception from a method breaks the group.
    """

    name = "custom"
    context: Context

    def open(self) -> None:
        """Set up this group's state. It runs in the caller's thread, so it must not wait for other ranks."""

    def connect(self) -> None:
        """Meet the other ranks. Runs once for each group, off the loop, before the group is handed to the user."""

    def prepare(self, call: str, arrays: Sequence[Array], op: str | None) -> contextlib.AbstractContextManager[Any]:
        """Runs in the caller's thread, at the call, and may refuse it by raising. The call runs inside the result.

        A `DeviceError` also breaks the group, so that the other ranks do not wait.
        """
        return contextlib.nullcontext()

    def abort(self) -> None:
        """The group broke: make the methods that are running return or raise. Called once, from another thread."""

    def close(self) -> None:
        """Free what the group held. No method is running."""

    def all_reduce(self, x: Array, out: Array, op: str) -> None:
        """`out` may be `x`."""
        raise NotImplementedError

    def reduce(self, x: Array, root: int, op: str) -> None:
        """In place, and on the root only."""
        raise NotImplementedError

    def broadcast(self, x: Array, root: int) -> None:
        raise NotImplementedError

    def all_gather(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        """`x` may be this rank's block of `out`."""
        raise NotImplementedError

    def gather(self, x: Array, out: Array | None, counts: Sequence[int], root: int) -> None:
        """`out` is None off the root. `x` may be the root's block of it."""
        raise NotImplementedError

    def scatter(self, x: Array | None, out: Array, counts: Sequence[int], root: int) -> None:
        """`x` is None off the root. `out` may be the root's block of it."""
        raise NotImplementedError

    def reduce_scatter(self, x: Array, out: Array, counts: Sequence[int], op: str) -> None:
        """`out` may be this rank's block of `x`."""
        raise NotImplementedError

    def all_to_all(self, x: Array, out: Array, send_counts: Sequence[int], recv_counts: Sequence[int]) -> None:
        raise NotImplementedError

    def send(self, x: Array, dst: int) -> None:
        """Tags are already matched. Each peer and direction has its own thread, where both ends see one order.

        `dst` is never this rank: aiocoll copies such a message itself.
        """
        raise NotImplementedError

    def recv(self, x: Array, src: int) -> None:
        raise NotImplementedError
