"""The server's side."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from .._base import log
from . import leaves, targets
from .concurrency import in_thread, run_to_end
from .manifest import Request
from .messages import NO_VERSION, Version
from .mirror import Arrival
from .relay import Relay
from .targets import Inspection, Written
from .topic import Topic
from .worker import Worker


class Update:
    """A version that has come whole, and has been checked.

    Attributes:
        version: Its number. It starts from 1 again when another publisher takes over.
        stamp: A value that is equal on all subscribers for this version, and greater for a later one of any publisher.
        mended: The paths of the arrays in host memory that something else has changed since the last `apply`.
    """

    def __init__(self, stamp: Version, mended: list[str], write: Callable[[], Any]) -> None:
        self.version, self.stamp, self.mended = stamp[1], stamp, mended
        self._write: Callable[[], Any] | None = write
        self._state: Any = None

    def __repr__(self) -> str:
        return f"<aiocoll.Update to version {self.version}>"

    def apply(self) -> Any:
        """Write this version to `into`, and return that. With no `into`, return a new state.

        It is one copy, and writes all or nothing. It may be called in any thread, and a second call does nothing.

        Raises:
            ValueError: `into` no longer has the form that it had at `subscribe`.
            RuntimeError: A later update has been applied.
        """
        if self._write is not None:
            self._state, self._write = self._write(), None  # which frees the version's memory
        return self._state

    async def apply_in_thread(self) -> Any:
        """Do as `apply` does, without blocking the loop. If cancelled it first finishes, so a lock still holds."""
        return await run_to_end(self.apply)


class _Destination:
    """The user's arrays. An update refers to these alone, so that it does not keep a subscription from ending."""

    def __init__(self, into: Any, request: Request, relay: Relay, worker: Worker) -> None:
        self._into, self._request, self._relay, self._worker = into, request, relay, worker
        self._applied, self._lock = NO_VERSION, threading.Lock()
        self._written: Written | None = None

    async def inspect(self, arrival: Arrival) -> list[str]:
        """Return the paths that have been changed."""

        async def run() -> list[str]:
            return await in_thread(inspection.run)

        if self._into is None:
            return []
        written = self._written
        inspection = Inspection(arrival, targets.read_again(self._into, self._request).leaves, written)
        changed = await self._worker.call(run())
        return changed if written is self._written else []  # or it saw an update that was applied meanwhile

    def write(self, arrival: Arrival) -> Any:
        with self._lock:
            if arrival.version < self._applied:
                raise RuntimeError(f"version {arrival.version[1]} is out of date: a later update has been applied")
            if self._into is None:
                state, found = leaves.build(arrival.plan.manifest, targets.values_of(arrival))
            else:
                state, found = self._into, targets.read_again(self._into, self._request)
            self._written = None
            targets.write(arrival, found)
            self._applied, self._written = arrival.version, Written.of(arrival)
            self._worker.post(self._relay.note_applied, arrival.version)
        return state


class Subscription:
    """Yields an `Update` whenever there is a later version, and always the latest. Get one from `Pool.subscribe`.

    It takes versions and passes them on by itself, however busy the loop is. Cancelling a wait loses nothing. It ends
    when the pool closes, when it is closed, or when nothing refers to it, as after a `break`.
    """

    def __init__(self, topic: Topic, into: Any, strict: bool) -> None:
        parts = None if into is None else [leaf.part for leaf in leaves.read_target(into).leaves]
        request = Request(None, True) if parts is None else Request.of(parts, strict)
        self._name, self._relay, self._yielded = topic.name, Relay(topic.name, request), NO_VERSION
        self._worker = Worker(self._relay.run(topic.enter), f"subscription to {topic.name!r}")
        self._destination = _Destination(into, request, self._relay, self._worker)
        self._has_warned = False
        weakref.finalize(self, self._worker.stop).atexit = False
        topic.on_start(self._worker)

    def __repr__(self) -> str:
        return f"<aiocoll.Subscription to {self._name!r}>"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        try:
            self._worker.check_running()
            arrival = await self._worker.call(self._relay.next_after(self._yielded))
            changed = await self._destination.inspect(arrival)
        except Exception as error:
            if not (self._worker.is_running or self._worker.has_failed):
                raise StopAsyncIteration from None
            # The task that follows the weights is seldom awaited, so the server would go on with old ones in silence.
            log.error("the subscription to %r has ended: %s", self._name, error)
            self._worker.stop()  # or its publisher would wait for it
            raise
        if changed and not self._has_warned:
            self._has_warned, more = True, f" and {len(changed) - 1} more" * (len(changed) > 1)
            log.warning(
                "%s%s of %r changed between updates. Each apply() puts that right", changed[0], more, self._name
            )
        self._yielded, destination = arrival.version, self._destination
        return Update(arrival.version, changed, lambda: destination.write(arrival))

    async def aclose(self) -> None:
        """End the subscription. The arrays keep the version that they have."""
        await asyncio.shield(self._worker.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
