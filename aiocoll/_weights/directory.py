"""A pool's publishers and subscriptions."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from .._base.values import job_name
from .publisher import Publisher
from .subscription import Subscription
from .topic import Pool, Topic
from .worker import Worker


class Directory:
    def __init__(self, enter: Callable[[str, str], Awaitable[Pool]], timeout: float, op_timeout: float) -> None:
        """`enter` takes a name and a role."""
        self._enter, self._timeouts = enter, (timeout, op_timeout)
        self._publishers: dict[str, tuple[Publisher, Any]] = {}  # each with its group
        self._publishing: dict[str, Worker] = {}  # theirs
        self._subscribing: weakref.WeakSet[Worker] = weakref.WeakSet()

    def publisher(self, name: str, group: Any) -> Publisher:
        def replace(worker: Worker) -> None:
            if name in self._publishing:
                self._publishing[name].stop()
            self._publishing[name] = worker

        name = _read_name(name)
        earlier, its_group = self._publishers.get(name, (None, None))
        # Ranks hear of a failure at different times, yet must agree on whether this call uses their group.
        if (
            earlier
            and its_group == group
            and not (earlier.closed if group is None else self._publishing[name].is_stopped)
        ):
            return earlier
        self._publishers[name] = Publisher(self._topic(name, replace), group), group
        return self._publishers[name][0]

    def subscribe(self, name: str, into: Any, strict: bool) -> Subscription:
        return Subscription(self._topic(_read_name(name), self._subscribing.add), into, bool(strict))

    async def close(self, timeout: float) -> None:
        await asyncio.gather(*(publisher.close(timeout=timeout) for publisher, _ in self._publishers.values()))
        await asyncio.gather(*(worker.aclose() for worker in list(self._subscribing)))

    def _topic(self, name: str, on_start: Callable[[Worker], None]) -> Topic:
        return Topic(name, functools.partial(self._enter, name), on_start, *self._timeouts)


def _read_name(name: str) -> str:
    if (cleaned := job_name(name, "name")) is None:
        raise ValueError("name must not be blank")
    return cleaned
