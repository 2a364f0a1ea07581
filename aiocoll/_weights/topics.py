"""A pool's publishers and subscriptions."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from .._base.values import job_name
from .publisher import Publisher
from .subscription import Subscription
from .topic import Pool, Topic, Worker


class Topics:
    def __init__(self, enter: Callable[[str, str], Awaitable[Pool]], timeout: float, op_timeout: float) -> None:
        """`enter` takes a name and a role."""
        self._enter, self._timeouts = enter, (timeout, op_timeout)
        self._publishers: dict[str, tuple[Publisher, Any]] = {}  # each with its group
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()

    def publisher(self, name: str, group: Any) -> Publisher:
        topic = self._topic(name)
        earlier, its_group = self._publishers.get(topic.name, (None, None))
        if earlier is None or earlier.closed or its_group is not group:  # the earlier one then yields to the new
            self._publishers[topic.name] = Publisher(topic, group), group
        return self._publishers[topic.name][0]

    def subscribe(self, name: str, into: Any, strict: bool) -> Subscription:
        return Subscription(self._topic(name), into, bool(strict))

    async def close(self, timeout: float) -> None:
        await asyncio.gather(*(publisher.close(timeout=timeout) for publisher, _ in self._publishers.values()))
        await asyncio.gather(*(worker.aclose() for worker in list(self._workers)))
        self._publishers.clear()

    def _topic(self, name: str) -> Topic:
        if (cleaned := job_name(name, "name")) is None:
            raise ValueError("name must not be blank")
        return Topic(cleaned, functools.partial(self._enter, cleaned), self._workers.add, *self._timeouts)
