"""Receives from any rank: a probe, and then a receive from the rank that it names."""

import collections
import threading

from torch import Tensor

from .._api.handles import Handle, HandleCalls
from .watcher import Watcher


class _Receive(Handle):
    """One that cannot start when it is posted. Its value is the sender. The inbox's lock guards its stages.

    It is on the CPU, so only a wait has a timeout.
    """

    def __init__(self, calls: HandleCalls, lock: threading.Lock, tensor: Tensor, src: int | None, tag: int) -> None:
        super().__init__(calls)
        self._lock, self._tensor, self._src, self._tag = lock, tensor, src, tag
        self._probe: Handle | None = None
        self._call: Handle | None = None

    def start(self) -> Handle | None:
        """Gives the probe, if it must wait for that and be called again."""
        if self._call is not None:  # it was given up
            return None
        try:
            if self._src is None:
                self._probe = probe = self._probe or self._calls.probe(self._tag, timeout=None)
                if not probe.done:
                    return probe
                if probe.error:
                    raise probe.error
                self._src = probe.value
            self._call = self._calls.recv(self._tensor, self._src, self._tag, timeout=None)
        except Exception as error:
            self._call = Handle(self._calls).ended(None, error.with_traceback(None))
        return None

    def end_with_its_call(self, watcher: Watcher) -> None:
        assert self._call is not None
        self._call.when_usable(self._end)
        watcher.watch(self._call)

    def give_up(self, patience: float | None = None) -> None:
        with self._lock:
            if stage := self._call or self._probe:
                # A probe reports a message once, so one that it has found is not put back for want of patience.
                if not (self._call and self._probe and patience is not None):
                    stage.give_up(patience)
                return
            late = TimeoutError(f"rank {self._calls.rank}: recv timed out behind an earlier one from any rank")
            self._call = Handle(self._calls).ended(None, late)
        self._end()

    def _end(self) -> None:
        assert self._call is not None
        self.ended(self._src, self._call.error)
        self.events.interrupt()
        self._call_back()


class Inbox:
    """Messages go to receives in the order of posting. So while one waits for any rank, later ones of its tag queue."""

    def __init__(self, calls: HandleCalls, watcher: Watcher) -> None:
        self._calls, self._watcher, self._lock = calls, watcher, threading.Lock()
        self._queues: dict[int, collections.deque[_Receive]] = {}

    def receive(self, tensor: Tensor, src: int | None, tag: int, timeout: float) -> Handle:
        with self._lock:
            first = tag not in self._queues
            if src is not None and (first or tensor.is_cuda):
                return self._calls.recv(tensor, src, tag, timeout=timeout)
            receive = _Receive(self._calls, self._lock, tensor, src, tag)
            self._queues.setdefault(tag, collections.deque()).append(receive)
        if first:
            self._advance(tag)
        return receive

    def _advance(self, tag: int) -> None:
        """Start the receives up to the next that must probe. Callbacks may post more, so none runs under the lock."""
        probe, started = None, []
        while True:
            with self._lock:
                queue = self._queues[tag]
                while queue and (probe := queue[0].start()) is None:
                    started.append(queue.popleft())
                if not queue:
                    del self._queues[tag]
            if probe is None or not probe.poll():
                break
        if probe is not None:
            probe.when_usable(lambda: self._advance(tag))
            self._watcher.watch(probe)
        for receive in started:
            receive.end_with_its_call(self._watcher)
