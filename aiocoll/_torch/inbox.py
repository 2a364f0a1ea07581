"""Receives from any rank: a probe, and then a receive from the rank that it names."""

import collections
import threading

from torch import Tensor

from .._api.completion import Completion, Outcome
from .._api.detached import DetachedCalls
from .._engine import CallState, give_up
from .watcher import Task, Watcher


class _QueuedReceive(Completion):
    """A receive that cannot start when it is posted, and whose stages the watcher starts. Its value is the sender.

    It is on the CPU, so only a wait has a timeout. It leaves its stages uncommitted, so that both can be undone.
    """

    def __init__(self, group: DetachedCalls, tensor: Tensor, src: int | None, tag: int) -> None:
        self._group, self._tensor, self._src, self._tag = group, tensor, src, tag
        self._lock = threading.Lock()  # so that no stage starts once it has been given up
        self._probe: Completion | None = None
        self._receive: Completion | None = None
        self._own_error: Exception | None = None
        super().__init__()
        self.detach()

    def advance(self, watcher: Watcher, after_probe: Task) -> bool:
        """Start the next stage, and return whether it is past its probe. If not, `after_probe` will be called."""
        with self._lock:
            try:
                if self._src is None and not self.ended:
                    is_new, probe = self._probe is None, self._probe or self._group.probe(self._tag, timeout=None)
                    self._probe = probe
                    if not probe.ended:
                        if is_new:
                            watcher.after_end(probe, after_probe)
                        return False
                    self._src, error = probe.outcome()
                    if error:
                        raise error
                if self._src is not None and not self.ended:
                    self._receive = self._group.recv(self._tensor, self._src, self._tag, timeout=None)
                    watcher.after_end(self._receive, lambda: self.end(CallState.SUCCEEDED))
            except Exception as error:
                self._own_error = error.with_traceback(None)
                self.end(CallState.FAILED)
            return True

    def time_out(self, limit: float) -> None:
        self._withdraw(TimeoutError(f"rank {self._group.rank}: recv timed out before all of a message had come"))

    def abandon(self) -> None:
        self._withdraw(RuntimeError(f"rank {self._group.rank}: recv was given up by a wait that was interrupted"))

    def _withdraw(self, error: Exception) -> None:
        with self._lock:
            if not self.committed:
                for stage in filter(None, (self._receive, self._probe)):  # the probe last, to find the message again
                    give_up([stage])
                self._own_error = self._own_error or error
                self.end(CallState.WITHDRAWN)

    def outcome(self) -> Outcome:
        with self._lock:
            if (receive := self._receive) is not None and receive.poll() and receive.state is not CallState.WITHDRAWN:
                return self._src, receive.error
            return None, self._own_error if self._own_error or receive is None else receive.error

    @property
    def group_works(self) -> bool:
        return False  # which matters only to a call on a GPU


class Inbox:
    """Gives messages to receives in the order of posting: while one waits for any rank, later ones of its tag queue."""

    def __init__(self, group: DetachedCalls, watcher: Watcher) -> None:
        self._group, self._watcher, self._lock = group, watcher, threading.Lock()
        self._queues: dict[int, collections.deque[_QueuedReceive]] = {}

    def receive(self, tensor: Tensor, src: int | None, tag: int, timeout: float) -> Completion:
        with self._lock:
            if src is not None and (tag not in self._queues or tensor.is_cuda):
                return self._group.recv(tensor, src, tag, timeout=timeout)
            receive = _QueuedReceive(self._group, tensor, src, tag)
            self._queues.setdefault(tag, collections.deque()).append(receive)
        self._watcher.run(lambda: self._advance(tag))  # each time, since Ctrl-C may have kept the last from it
        return receive

    def _advance(self, tag: int) -> None:
        """Start the receives up to the next that must wait for its probe. It runs in the watcher."""
        with self._lock:
            queue = self._queues.get(tag)
            while queue and queue[0].advance(self._watcher, lambda: self._advance(tag)):
                queue.popleft()
            if not queue:
                self._queues.pop(tag, None)
