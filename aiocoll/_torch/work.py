"""What `async_op=True` returns.

As on Gloo, a work *settles* by itself once its calls have ended: its outputs are written, its future completes, and the
callbacks of that run, in the watcher's thread. All of it comes before `wait` returns and, for a collective, before a
later barrier ends.
"""

import contextlib
import heapq
import math
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as BaseWork
from torch.futures import Future

from .._api.handles import HandleCalls
from .._base import log
from .._base.values import seconds
from .errors import as_dist_error
from .translation import Started
from .watcher import Watcher

_c10d: Any = torch._C._distributed_c10d


class Backlog:
    """A group's collectives that have not settled, and have something to do then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._works: dict[int, Work] = {}
        self._numbers: list[int] = []  # a heap, whose top is in `_works`

    def add(self, number: int, work: "Work") -> None:
        with self._lock:
            self._works[number] = work
            heapq.heappush(self._numbers, number)

    def discard(self, number: int) -> None:
        with self._lock:
            self._works.pop(number, None)
            while self._numbers and self._numbers[0] not in self._works:
                heapq.heappop(self._numbers)

    def oldest_before(self, number: int) -> "Work | None":
        with self._lock:
            return self._works[self._numbers[0]] if self._numbers and self._numbers[0] < number else None


class Work(BaseWork):
    """`number` is its place among the group's collectives, or 0 for a message."""

    def __init__(
        self, calls: HandleCalls, watcher: Watcher, backlog: Backlog, started: Started, number: int, is_barrier: bool
    ) -> None:
        super().__init__()
        self._calls, self._watcher, self._backlog, self._number = calls, watcher, backlog, number
        self._ops, self._outputs, last_step, self._source, self._patience = started
        self._last_step = last_step or None
        self._is_barrier = is_barrier
        self._lock = threading.RLock()  # held while it settles
        self._settling = False
        self._future: Future[list[Tensor]] | None = None
        self._called_back: threading.Event | None = None  # if the future was pending when it was handed out
        self._on_settling: list[Callable[[], object]] = []
        self._unregister: Callable[[], object] | None = None
        self._listed = False
        self._error: Exception | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU it makes the current stream wait, and blocks only until the launch, unless it has a timeout.

        A timeout gives the call up, as it does everywhere in aiocoll. For torch, zero means that none was given.
        """
        limit = seconds(timeout, "timeout") if timeout else self._patience
        for op in self._ops:
            op.wait(limit)
        self._settle()
        self._calls.sweep()  # the caller may now know earlier calls to have ended, and resize their tensors
        if unregister := self._unregister:
            self._unregister = None
            unregister()
        self._finish()
        return True

    def is_completed(self) -> bool:
        if completed := all(op.poll() for op in self._ops) and self._settle(blocking=False):
            self._try_to_finish()
        return completed

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        if self._error is None and (
            error := next((op.error for op in self._ops if op.poll_usable() and op.error), None)
        ):
            self._error = as_dist_error(error)
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        sender = self._source if self._source >= 0 or not self._ops else self._ops[0].value
        return sender if isinstance(sender, int) else -1

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            with self._lock:
                if self._future is None:
                    self._future = self._make_future()
        return self._future

    def _make_future(self) -> Future[list[Tensor]]:
        # Only an error raised in a callback reaches torch's C++ side, such as DDP's reducer, as an error.
        # With `devices`, each callback gets a stream of its own, and its users wait for that.
        ended: Future[Any] = Future(devices=list({x.device for x in self._outputs if x.is_cuda}))
        future = ended.then(lambda _: self._finish())
        if self._settle_if_ready():
            ended.set_result(None)
        else:
            self._called_back = threading.Event()
            self._on_settling.append(lambda: ended.set_result(None))
            self._settle_later()
        return future

    def when_settled(self, callback: Callable[[], object]) -> None:
        self._on_settling.append(callback)
        if not self._settle_if_ready():
            self._settle_later()

    def may_go_unawaited(self) -> None:
        """On a GPU the last step would hold up the watcher's stream, so there it is left to a wait or a barrier."""
        if self._last_step is None:
            return
        if any(output.is_cuda for output in self._outputs):
            self._list()
        else:
            self.when_settled(self._try_to_finish)

    def _list(self) -> None:
        if self._number:
            self._listed = True
            self._backlog.add(self._number, self)

    def _settle_if_ready(self) -> bool:
        return all(op.poll_usable() for op in self._ops) and self._settle(blocking=False)

    def _settle_later(self) -> None:
        self._list()
        self._watch_from(0)

    def _watch_from(self, index: int) -> None:
        while index < len(self._ops) and self._ops[index].poll_usable():
            index += 1
        if index == len(self._ops):
            self._watcher.run(self._settle)
        else:
            self._ops[index].when_usable(lambda: self._watch_from(index + 1))
            self._watcher.watch(self._ops[index])

    def _settle(self, blocking: bool = True) -> bool:
        """Once its calls are usable. False if that would have meant waiting for another thread."""
        if self._is_barrier and self.exception() is None and not self._settle_earlier(blocking):
            return False
        if self._called_back is not None and not self._watcher.may_run_here():
            return self._called_back.wait(None if blocking else 0)
        if not (self._on_settling or self._listed or self._settling):
            return True
        if not self._lock.acquire(blocking):
            return False
        try:
            if (self._on_settling or self._listed) and not self._settling:  # it is, if its own callback asks
                self._call_back()
        finally:
            self._lock.release()
        return True

    def _call_back(self) -> None:
        self._settling = True
        try:
            while self._on_settling:
                self._on_settling.pop(0)()
        finally:
            self._settling = self._listed = False
            if self._called_back is not None:
                self._called_back.set()
            self._backlog.discard(self._number)

    def _settle_earlier(self, blocking: bool) -> bool:
        while earlier := self._backlog.oldest_before(self._number):
            for op in earlier._ops:
                op.wait()
            if not earlier._settle(blocking):
                return False
            earlier._try_to_finish()
            self._backlog.discard(earlier._number)  # it is still there if its own callback called this barrier
        self._calls.sweep(math.inf)
        return True

    def _finish(self) -> list[Tensor]:
        """Make the outputs ready for the caller's stream, or raise."""
        for op in self._ops:
            op.follow()
        if self.exception() is None and self._last_step is not None:
            try:
                self._last_step()
            except Exception as error:
                log.error("rank %d: the outputs of a call could not be written: %s", self._calls.rank, error)
                self._error = as_dist_error(error)
        if self._error is not None:
            raise self._error
        return self._outputs

    def _try_to_finish(self) -> None:
        with contextlib.suppress(Exception):  # which is kept for whoever asks
            self._finish()

    def register_as_graph_input(self, wrapper: BaseWork | None) -> None:
        """Lets `wait_tensor` find it by its outputs, until it is waited for. torch has done that for its `wrapper`."""
        if wrapper is None:
            ticket = _Ticket(self)
            for output in self._outputs:
                _c10d._register_work(output, ticket)
        self._unregister = ticket.let_go if wrapper is None else wrapper.synchronize


def joined(works: list[Work]) -> Started:
    """What one work that stands for them all is made from."""
    steps = [work._last_step for work in works if work._last_step is not None]

    def take_steps() -> None:
        for step in steps:
            step()

    ops, outputs = [op for work in works for op in work._ops], [x for work in works for x in work._outputs]
    patience = max((work._patience for work in works if work._patience is not None), default=None)
    return Started(ops, outputs, take_steps if steps else None, patience=patience)


class _Ticket(BaseWork):
    """Stands for a work in torch's registry, from which only `wait_tensor` removes it, so it must let go by itself."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work: Work | None = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        return (work := self._work) is None or work.wait(timeout)

    def let_go(self) -> None:
        self._work = None
