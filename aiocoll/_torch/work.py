"""What `async_op=True` returns: torch's view of one or more completions.

As on Gloo, it needs no waiter. Once its calls are usable, the watcher writes its outputs and runs the callbacks of its
future. All of that comes before `wait` returns and, for a collective, before a later barrier ends.
"""

import heapq
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as BaseWork
from torch.futures import Future

from .._api.completion import attempt
from .._api.detached import DetachedCalls
from .._base import log
from .._base.values import seconds
from .._engine import CallState, give_up
from .errors import as_dist_error
from .late_failures import LateFailures
from .translation import Started
from .watcher import Watcher

_c10d: Any = torch._C._distributed_c10d


class Backlog:
    """A group's collectives that have outputs to write or callbacks to run, which a later barrier must see done."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._works: dict[int, Work] = {}
        self._numbers: list[int] = []  # a heap, whose top is in `_works`

    def add(self, number: int, work: "Work") -> None:
        if number:
            with self._lock:
                self._works[number] = work
                heapq.heappush(self._numbers, number)

    def discard(self, number: int) -> None:
        with self._lock:
            self._works.pop(number, None)
            self._prune()

    def oldest_before(self, number: int) -> "Work | None":
        with self._lock:
            self._prune()
            return self._works[self._numbers[0]] if self._numbers and self._numbers[0] < number else None

    def _prune(self) -> None:
        while self._numbers and self._numbers[0] not in self._works:
            heapq.heappop(self._numbers)


class _Callback:
    """A function that the watcher is to run, and that others can wait for."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function: Callable[[], object] | None = function
        self._thread: int | None = None
        self.returned = threading.Event()

    def __call__(self) -> None:
        function, self._function, self._thread = self._function, None, threading.get_ident()
        try:
            if function is not None:
                function()
        finally:
            self.returned.set()

    def has_returned(self, blocking: bool) -> bool:
        """Whether it has run. That is true within the callback itself, which may wait for its own work."""
        return self._thread == threading.get_ident() or self.returned.wait(None if blocking else 0)


class Work(BaseWork):
    """One of torch's calls in flight. `number` is its place among the group's collectives, or 0 for a message."""

    def __init__(
        self,
        group: DetachedCalls,
        watcher: Watcher,
        backlog: Backlog,
        late_failures: LateFailures,
        started: Started,
        number: int,
        is_barrier: bool,
    ) -> None:
        super().__init__()
        self._group, self._watcher, self._backlog, self._number = group, watcher, backlog, number
        self._calls, self._outputs, last_step, self._source, self._wait_limit = started
        self._last_step = last_step or None
        self._late_failures, self._is_barrier = late_failures, is_barrier
        self._is_written = self._last_step is None
        self._future: Future[list[Tensor]] | None = None
        self._callbacks: list[_Callback] = []
        self._unregister: Callable[[], object] | None = None
        self._error: Exception | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the call, or raise. On a GPU and with no timeout, it is the current stream that waits for the end.

        A timeout or Ctrl-C gives the call up, as everywhere in aiocoll. For torch, zero means that none was given.
        """
        limit = seconds(timeout, "timeout") if timeout else None
        try:
            self.block(limit)
            while not self._is_usable():  # another thread has cancelled a receive, or the group has broken
                self.block(limit)
            self._catch_up(blocking=True)
            self._group.sweep()  # the caller may now know earlier calls to have ended, and resize their tensors
            if unregister := self._unregister:
                self._unregister = None
                unregister()
            self._write_outputs()
        except BaseException:
            give_up(self._calls)
            self._write_outputs()  # if the calls had succeeded, the watcher must not do that later
            raise
        self._result()
        return True

    def block(self, limit: float | None = None) -> None:
        """Wait until its calls are usable. Until they are polled, a receive can still put its message back."""
        limit = self._wait_limit if limit is None else limit
        for call in self._calls:
            call.wait(or_launch=True) if limit is None else call.wait(limit)

    def is_completed(self) -> bool:
        if completed := all(call.poll() for call in self._calls) and self._catch_up(blocking=False):
            self._write_outputs()
        return completed

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        for call in self._calls:
            if self._error is None and call.poll_usable() and call.error:
                self._error = as_dist_error(call.error)
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        sender = self._source if self._source >= 0 or not self._calls else self._calls[0].value
        return sender if isinstance(sender, int) else -1

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> Future[list[Tensor]]:
        devices: list[Any] = list({x.device for x in self._outputs if x.is_cuda})
        ended: Future[Any] = Future(devices=devices)
        # With no callback of ours in this thread, since torch would turn a Ctrl-C there into the future's error.
        if not devices and self.is_completed() and self.is_success():
            ended.set_result(self._outputs)
            return ended

        def finish(_: object) -> list[Tensor]:
            self._write_outputs()
            if error := self.exception():
                self._late_failures.before_failing_a_future()
                raise error
            return self._outputs

        # Only an error raised in a callback reaches torch's C++ side, such as DDP's reducer, as an error.
        # With `devices`, each callback gets a stream of its own, and its users wait for that.
        future = ended.then(finish)
        self.when_usable(lambda: ended.set_result(None), here_if_usable=bool(devices) or not self.is_success())
        return future

    def when_usable(self, function: Callable[[], object], here_if_usable: bool = True) -> None:
        """Have the watcher call `function` once its calls are usable, or else call it now."""
        if here_if_usable and self._is_usable() and self._finish_earlier(blocking=False):
            function()
            return
        callback = _Callback(function)
        self._watch(callback)
        self._callbacks.append(callback)  # only now, or after a Ctrl-C a wait might be for one that never runs
        self._backlog.add(self._number, self)
        self._leave_backlog_if_done()

    def may_go_unawaited(self) -> None:
        """Have the watcher write the outputs. On a GPU that would hold up its stream, so a wait or a barrier does."""
        if self._last_step is None:
            return
        if any(output.is_cuda for output in self._outputs):
            self._backlog.add(self._number, self)
        elif self._is_usable():
            self._write_outputs()
        else:
            self._backlog.add(self._number, self)
            self._watch(self._write_outputs)

    def _watch(self, function: Callable[[], object]) -> None:
        def task() -> None:
            try:
                self._finish_earlier(blocking=True)
            finally:
                function()
                self._leave_backlog_if_done()

        self._watcher.after(self._calls, task)

    def _leave_backlog_if_done(self) -> None:
        if self._is_written and all(each.returned.is_set() for each in self._callbacks):
            self._backlog.discard(self._number)

    def _is_usable(self) -> bool:
        return all(call.poll_usable() for call in self._calls)

    def _catch_up(self, blocking: bool) -> bool:
        """Return whether all that must precede its end is done, once its calls are usable. It is, if `blocking`."""
        return self._finish_earlier(blocking) and all(each.has_returned(blocking) for each in self._callbacks)

    def _finish_earlier(self, blocking: bool) -> bool:
        """If it is a barrier that has succeeded, see the collectives before it to their ends."""
        if not self._is_barrier or self.exception() is not None:
            return True
        while earlier := self._backlog.oldest_before(self._number):
            earlier.block()
            if not earlier._catch_up(blocking):
                return False
            earlier._write_outputs()
            self._backlog.discard(earlier._number)
        self._group.sweep()
        return True

    def _write_outputs(self) -> None:
        """Make the outputs ready for the caller's stream, unless a call has failed or still runs."""
        # One that is launched is followed even if its group has just broken, so that the stream then reads NaN.
        if not all(call.poll() or call.state is CallState.LAUNCHED for call in self._calls):
            return
        for call in self._calls:
            call.follow()
        if self.exception() is None and self._last_step is not None and (error := attempt(self._last_step)[1]):
            log.error("rank %d: the outputs of a call could not be written: %s", self._group.rank, error)
            self._error = as_dist_error(error)
        if not self._is_written:
            self._is_written = True
            self._leave_backlog_if_done()

    def _result(self) -> list[Tensor]:
        if error := self.exception():
            self._late_failures.before_raising(error)
            raise error
        return self._outputs

    def register_as_graph_input(self, wrapper: BaseWork | None) -> None:
        """Let `wait_tensor` find it by its outputs, until it is waited for. torch has done that for its `wrapper`."""
        if wrapper is None:
            ticket = _Ticket(self)
            for output in self._outputs:
                _c10d._register_work(output, ticket)
        self._unregister = ticket.let_go if wrapper is None else wrapper.synchronize


def joined(works: list[Work]) -> Started:
    """Return the makings of one work that stands for them all."""
    steps = [work._last_step for work in works if work._last_step is not None]

    def take_steps() -> None:
        for step in steps:
            step()

    calls, outputs = [call for work in works for call in work._calls], [x for work in works for x in work._outputs]
    wait_limit = max((work._wait_limit for work in works if work._wait_limit is not None), default=None)
    return Started(calls, outputs, take_steps if steps else None, wait_limit=wait_limit)


class _Ticket(BaseWork):
    """Stands for a work in torch's registry, from which only `wait_tensor` removes it, so it must let go by itself."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work: Work | None = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        return (work := self._work) is None or work.wait(timeout)

    def let_go(self) -> None:
        self._work = None
