"""Calls that start at once in any thread, and whose end any thread can wait for. torch's `Work` is built on them."""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from .._base import log
from .._engine import EventQueue
from .._nccl.job import GpuJob
from .blocking import CANCEL_PATIENCE, SIGNAL_CHECK, raise_if_cancelled
from .calls import Calls
from .dispatcher import Dispatcher
from .request import Request


class Handle:
    """A call in flight. It has an event queue of its own, so whoever waits for it depends on no other thread.

    It is *usable* once it has ended or, if it orders streams, once it is launched: `follow` must then come before its
    tensors are used.
    """

    def __init__(self, calls: "HandleCalls") -> None:
        self.events, self._calls = EventQueue(), calls
        self.done = self.followed = False
        self.value: Any = None
        self.error: Exception | None = None
        self._request: Request | None = None  # until it has ended
        self._job: GpuJob | None = None  # likewise, if it orders streams
        self._callbacks: list[Callable[[], object]] = []
        self._patience: float | None = None  # of the wait that gave it up

    def ended(self, value: Any, error: Exception | None, slowly: bool = False) -> "Handle":
        self.value, self.error, self._request, self._job, self.done = value, error, None, None, True
        return self

    def track(self, request: Request) -> "Handle":
        self._request = request
        request.pin()
        if isinstance(job := request.source, GpuJob) and job.orders_streams:
            self._job = job
            job.when_launched(self.events.interrupt)
        self._calls.sweep(2)
        self._calls._pending.append(self)
        return self

    @property
    def usable(self) -> bool:
        return self.done or ((job := self._job) is not None and job.launched and self._calls.working())

    def poll(self, wait: float = 0.0) -> bool:
        """Whether it has ended. The thread that finds it usable runs the callbacks."""
        if not self.done:
            for end in self.events.take(wait):
                assert self._request is not None
                self.ended(*self._request.outcome(end, self._patience))
                self.events.interrupt()  # another thread may be waiting too
            if self._callbacks and self.usable:
                self._call_back()
        return self.done

    def poll_usable(self, wait: float = 0.0) -> bool:
        if self.poll(0.0 if self.usable else wait):
            return True
        if usable := self.usable:  # perhaps only since the poll
            self.events.interrupt()  # another thread may be waiting too
            self._call_back()
        return usable

    def when_usable(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.usable:
            self._call_back()

    def wait(self, limit: float | None = None) -> None:
        """Block until it is usable or, with a `limit`, has ended. After that, or on Ctrl-C, give it up."""
        try:
            if limit is None:
                while not self.poll_usable(SIGNAL_CHECK):
                    raise_if_cancelled()
            elif not self._ends_within(limit, raise_if_cancelled):
                self.give_up(limit)
                self._ends_within(math.inf)
        except BaseException:
            self.give_up()
            self._ends_within(CANCEL_PATIENCE)
            raise

    def follow(self) -> None:
        """Make torch's current stream wait for the call, which is usable. Its tensors are then the caller's again."""
        job, request = self._job, self._request
        if job is None or request is None:
            return
        if job.follow():
            request.drop_arrays()
        self.followed = True
        if moved := request.unpin():
            self.error = moved

    async def wait_in_loop(self) -> None:
        """Cancelling ends only the wait."""
        if self.poll():
            return
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.events.fileno(), lambda: ready.set() if self.poll() else None)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(self.events.fileno())

    def give_up(self, patience: float | None = None) -> None:
        """With the `patience` that has run out, it ends as one that timed out."""
        if (request := self._request) is not None:
            self._patience = self._patience if patience is None else patience
            request.cancel()

    def _ends_within(self, limit: float, check: Callable[[], None] = lambda: None) -> bool:
        deadline = time.monotonic() + limit
        while not self.poll(min(SIGNAL_CHECK, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return False
            check()
        return True

    def _call_back(self) -> None:
        for callback in _drain(self._callbacks):
            try:
                callback()
            except Exception:
                log.exception("completing a future failed")


def _drain(items: list[Any]) -> list[Any]:
    """Each item goes to one caller, however many threads ask."""
    taken = []
    with contextlib.suppress(IndexError):
        while items:
            taken.append(items.pop(0))
    return taken


class HandleCalls(Calls[Handle]):
    """Shares the order of the group whose dispatcher it is given."""

    def __init__(self, dispatcher: Dispatcher, *, orders_streams: bool = False) -> None:
        super().__init__(dispatcher)
        self._orders_streams = orders_streams
        self._pending: collections.deque[Handle] = collections.deque()

    def _waiter(self) -> Handle:
        return Handle(self)

    @property
    def op_timeout(self) -> float:
        return self._op_timeout

    def working(self) -> bool:
        return self._core.working()

    def finish_followed(self) -> None:
        """Before leaving: the caller takes the calls that it has waited for to be done, and the peers need them."""
        for handle in self._pending.copy():
            if handle.followed:
                handle.wait(math.inf)

    def sweep(self, most_unfinished: float = 16) -> None:
        """Let go of the tensors of calls that have ended, even if nobody waited for them.

        Those that have not go to the back, and a few of them end the sweep, so that its cost does not grow with theirs.
        """
        for _ in range(len(self._pending)):
            try:
                handle = self._pending.popleft()
            except IndexError:  # another thread sweeps too
                return
            # Callbacks may start calls, so they must not run within one.
            if not handle.done and (handle._callbacks or not handle.poll()):
                self._pending.append(handle)
                if not (most_unfinished := most_unfinished - 1):
                    return
