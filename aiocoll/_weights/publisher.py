"""The trainer's side."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import sys
from collections.abc import Coroutine
from types import TracebackType
from typing import Any, Self

from .._api.starter import Timeout
from .._base import log
from .._base.values import DEFAULT, MAX_RANKS, Duration, integer, seconds
from .._diagnostics.diagnosis import raised
from ..errors import GroupError
from . import copying, leaves
from .crew import find_seat
from .manifest import encode
from .origin import Draft, Origin
from .snapshots import Buffers, Snapshot
from .topic import Topic
from .worker import Worker

DRAIN_TIMEOUT = 10.0
_MOST_OVERDUE = 2


def is_interruption(error: BaseException | None) -> bool:
    """Whether a block ends by Ctrl-C or a cancellation, which should not have to wait for the subscribers."""
    return isinstance(error, KeyboardInterrupt | asyncio.CancelledError)


class Publisher:
    """Publishes versions of a state under one name. Get one from `Pool.publisher`.

    It works on threads of its own, so versions travel while the trainer computes, even if that blocks its loop.
    """

    def __init__(self, topic: Topic, group: Any) -> None:
        seat = find_seat(group)
        self._topic, self._origin, self._buffers = topic, Origin(topic.name), Buffers()
        self._undecided: list[concurrent.futures.Future[int]] = []
        self._drains_at_exit = False
        self._is_overdue = False  # the last call, which then keeps its snapshot until the other ranks come
        self._worker = Worker(self._origin.run(topic.enter, seat), f"publisher of {topic.name!r}")
        topic.on_start(self._worker)

    def __repr__(self) -> str:
        return f"<aiocoll.Publisher of {self._topic.name!r} at version {self.version}>"

    @property
    def version(self) -> int:
        """The latest version, or 0 before the first."""
        return self._origin.number

    @property
    def closed(self) -> bool:
        """Whether it has been closed, has failed, or has been replaced by a later publisher."""
        return not self._worker.is_running

    def publish(self, state: Any, *, dtype: Any = None, timeout: Timeout = DEFAULT) -> Coroutine[Any, Any, int]:
        """Make `state` the next version, and return its number. Versions count from 1.

        The state is copied at the call, so it may be changed at once, and cancelling does not take it back. This waits
        for no subscriber. With a `group` it waits for the other ranks' calls.

        Args:
            state: A module, or dicts and lists of arrays, tensors, DTensors, shards and plain values.
            dtype: What to convert its floating-point arrays to, such as `torch.bfloat16`.

        Raises:
            TypeError, ValueError: The state cannot be published, on this rank or another. The last version stays.
            TimeoutError: Some rank had not called within `timeout`, by default the pool's `op_timeout`.
            GroupError: A rank of the group is lost, or has closed. Close this publisher, and make another.
            RuntimeError: It is closed, or a later publisher has taken its name.
        """
        self._worker.check_running()
        outcome: concurrent.futures.Future[int] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()
        self._undecided = [each for each in self._undecided if not each.done()]
        self._is_overdue &= bool(self._undecided)
        try:
            if self._is_overdue and len(self._undecided) >= _MOST_OVERDUE:
                raise TimeoutError(f"{_MOST_OVERDUE} calls of publish() already wait for another rank")
            limit, found = self._limit(timeout), leaves.read_state(state, copying.read_dtype(dtype))
            parts, values = encode([leaf.part for leaf in found]), leaves.pack_values(found)
            draft = Draft(outcome, Snapshot(found, self._buffers), parts, values)
        except BaseException as error:  # the other ranks must hear, or this one's next call would pair with their last
            self._worker.post(self._origin.submit, Draft(outcome, None, b"", {}, raised(error)))
            raise
        self._worker.post(self._origin.submit, draft)
        self._undecided.append(outcome)
        return self._await_publish(outcome, limit)

    async def wait(self, version: int | None = None, *, timeout: Timeout = DEFAULT) -> None:
        """Wait until every present subscriber has applied this version or a later one. By default it is the latest.

        One that dies or leaves stops counting, and so does a frozen one after `peer_timeout`. Cancelling is harmless.

        Raises:
            TimeoutError: Some had not within `timeout`, by default the pool's `op_timeout`. It names them.
        """
        limit, audience = self._limit(timeout), self._origin.audience
        highest = sum(not each.done() for each in self._undecided) + self.version  # in this order, never too few
        number = highest if version is None else integer(version, "version", -sys.maxsize, sys.maxsize)
        if number > highest:
            raise ValueError(f"version {number} has not been published: the latest is {highest}")
        try:
            if number > 0:
                await self._worker.call(audience.wait_until_applied(number, limit))
        except GroupError:
            if not audience.has_applied(number):  # or else rank 0 has merely closed first
                raise

    async def wait_for_subscribers(self, count: int = 1, *, timeout: Timeout = DEFAULT) -> None:
        """Wait until at least `count` subscriptions are present. Cancelling is harmless.

        Raises:
            InitTimeoutError: Too few came within `timeout`, which is by default that of `pool`.
        """
        self._worker.check_running()
        limit = self._topic.timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        count = integer(count, "count", 0, MAX_RANKS)
        await self._worker.call(self._origin.audience.wait_for_subscribers(count, limit))

    def stats(self) -> dict[str, int]:
        """Return this rank's `bytes_sent` to subscribers, the number of `subscribers`, and the latest `version`."""
        subscribers = self._origin.audience.standing.subscribers
        return {"bytes_sent": self._origin.bytes_sent, "subscribers": subscribers, "version": self.version}

    async def close(self, *, timeout: Duration = DRAIN_TIMEOUT) -> None:
        """Stop, once every subscriber has received the latest version, or nothing has moved for `timeout`.

        A `timeout` of 0 stops at once, and any other is at least 2 s. Subscribers keep their weights, and follow the
        next publisher. The pool's closing does this too, and so does the program's end.
        """
        patience = seconds(timeout, "timeout")
        try:
            await self._worker.call(self._origin.drain(patience))
        except Exception as error:
            if self._worker.has_failed and not (isinstance(error, GroupError) and self._origin.is_delivered):
                log.warning("the publisher of %r had stopped: %s", self._topic.name, error)
        finally:
            self._buffers = Buffers()
            atexit.unregister(self._drain_at_exit)
            await self._worker.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self.close(timeout=0 if is_interruption(error) else DRAIN_TIMEOUT)

    async def _await_publish(self, outcome: concurrent.futures.Future[int], limit: float) -> int:
        try:
            version = await self._worker.call(self._origin.await_outcome(outcome, limit))
        except Exception as error:
            if outcome.done() and not outcome.exception():  # the publisher has ended since
                return outcome.result()
            self._is_overdue |= isinstance(error, TimeoutError)
            raise
        if not self._drains_at_exit:
            self._drains_at_exit = True
            atexit.register(self._drain_at_exit)  # only now, so that it runs before its pool's own handler
        return version

    def _drain_at_exit(self) -> None:
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            with contextlib.suppress(KeyboardInterrupt):
                self._worker.block_on(self._origin.drain(DRAIN_TIMEOUT))

    def _limit(self, timeout: Timeout) -> float:
        return self._topic.op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
