"""Move a group's arrays over a transport of your own.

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
    """What a backend is told of its group.

    Attributes:
        rank: This process's number in the group.
        size: The number of ranks.
        device: As given to `init`.
    """

    rank: int
    size: int
    device: int | None  # as given to init

    def exchange(self, value: Any, *, topic: str = "", ranks: Sequence[int] | None = None) -> list[Any]:
        """Swap a small msgpack value, such as an address, with all ranks or with `ranks`, and return theirs.

        It blocks until all have come, and raises `GroupError` if the group breaks. Tuples come back as lists, and
        cannot be keys. Values go through the store for the whole job, and directly for a part of it. Exchanges that may
        run at the same time, as in `send` and `recv`, each need a `topic`.
        """


class Backend:
    """A transport. Override the calls that you support; the others raise `NotImplementedError` where they are made.

    Each group works on its own shallow copy of the object. Collectives run one at a time, on one thread, and a method's
    output must be complete when it returns. Counts are in elements, taken in C order. An input and an output overlap
    only where a method says so. A call on a list or a dict runs the method once for each array. An exception from a
    method breaks the group.

    Attributes:
        name: What errors call it.
        context: Its group's `Context`.
    """

    name = "custom"
    context: Context

    def open(self) -> None:
        """Set up this group's state. It runs first, in the caller's thread, so it must not wait for other ranks."""

    def connect(self) -> None:
        """Meet the other ranks. Runs once for each group, off the loop, before the group is handed to the user."""

    def prepare(self, call: str, arrays: Sequence[Array], op: str | None) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager for a call to run in, or refuse the call by raising. Runs in the caller's thread.

        A `DeviceError` also breaks the group, so that the other ranks do not wait.
        """
        return contextlib.nullcontext()

    def abort(self) -> None:
        """Make the running methods return or raise, since the group broke. Called once, from another thread."""

    def close(self) -> None:
        """Free what the group held. It runs last, off the loop, with no other method running."""

    def all_reduce(self, x: Array, out: Array, op: str) -> None:
        """Reduce every rank's `x` into `out`, which may be `x`."""
        raise NotImplementedError

    def reduce(self, x: Array, root: int, op: str) -> None:
        """Reduce every rank's `x` into the root's."""
        raise NotImplementedError

    def broadcast(self, x: Array, root: int) -> None:
        """Copy the root's `x` into every other rank's."""
        raise NotImplementedError

    def all_gather(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        """Join every rank's `x` in `out`. `x` may be this rank's block of `out`."""
        raise NotImplementedError

    def gather(self, x: Array, out: Array | None, counts: Sequence[int], root: int) -> None:
        """Join every rank's `x` in the root's `out`, which is None elsewhere. `x` may be the root's block of it."""
        raise NotImplementedError

    def scatter(self, x: Array | None, out: Array, counts: Sequence[int], root: int) -> None:
        """Give each rank its block of the root's `x`, which is None elsewhere. `out` may be the root's block of it."""
        raise NotImplementedError

    def reduce_scatter(self, x: Array, out: Array, counts: Sequence[int], op: str) -> None:
        """Reduce every rank's `x`, and put this rank's block in `out`, which may be that block of `x`."""
        raise NotImplementedError

    def all_to_all(self, x: Array, out: Array, send_counts: Sequence[int], recv_counts: Sequence[int]) -> None:
        """Send block i of `x` to rank i, and join the blocks received in `out`."""
        raise NotImplementedError

    def send(self, x: Array, dst: int) -> None:
        """Send `x` to `dst`, which is never this rank. Tags are already matched.

        Each peer and direction has its own thread, beside that of the collectives, and both ends see one order.
        """
        raise NotImplementedError

    def recv(self, x: Array, src: int) -> None:
        """Receive the next message from `src` into `x`, as `send` describes."""
        raise NotImplementedError
