"""What `async_op=True` returns."""

import threading
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as BaseWork
from torch.futures import Future

from .._api.handles import Handle, HandleCalls
from .._base.values import seconds
from .._model.arrays import check_storage
from .watcher import Watcher

_c10d: Any = torch._C._distributed_c10d

# Outputs that the calls could not write directly, each with the flat tensor that they wrote instead.
Copies: TypeAlias = list[tuple[Tensor, Tensor]]


class Work(BaseWork):
    """One or more calls. `outputs` is the value of its future."""

    def __init__(
        self,
        calls: HandleCalls,
        watcher: Watcher,
        ops: list[Handle],
        outputs: list[Tensor],
        copies: Copies,
        peer: int = -1,
    ) -> None:
        super().__init__()
        self._calls = calls
        self._watcher, self._ops, self._outputs, self._copies, self._peer = watcher, ops, outputs, copies, peer
        self._lock = threading.RLock()
        self._future: Future[list[Tensor]] | None = None
        self._copied: Any = None  # on a GPU, the event behind the copies
        self._ticket: _Ticket | None = None
        if _c10d._allow_inflight_collective_as_graph_input():  # wait_tensor() must then find it, by its outputs
            self._ticket = _Ticket(self)
            for output in outputs:
                _c10d._register_work(output, self._ticket)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU it makes the current stream wait, and blocks only until the launch, unless it has a timeout.

        A timeout gives the call up, as it does everywhere in aiocoll. For torch, zero means that none was given.
        """
        limit = seconds(timeout, "timeout") if timeout else None
        for op in self._ops:
            op.wait(limit)
        self._calls.sweep()  # the caller may now know earlier calls to have ended, and resize their tensors
        self._finish()
        return True

    def is_completed(self) -> bool:
        ended = all(op.poll() for op in self._ops)
        if ended and self.exception() is None:
            self._finish()
        return ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return next((op.error for op in self._ops if op.poll_usable() and op.error), None)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        return self._peer

    def get_future(self) -> Future[list[Tensor]]:
        with self._lock:
            if self._future is not None:
                return self._future
            # Only an error raised in a callback reaches torch's C++ side, such as DDP's reducer, as an error.
            # With `devices`, each callback gets a stream of its own, and its users wait for that.
            ended: Future[Any] = Future(devices=list({output.device for output in self._outputs if output.is_cuda}))
            self._future = future = ended.then(lambda _: self._finish())
        self._after(0, ended)
        return future

    def _after(self, index: int, ended: Future[Any]) -> None:
        while index < len(self._ops) and self._ops[index].poll_usable():
            index += 1
        if index == len(self._ops):
            ended.set_result(None)
        else:
            self._ops[index].when_usable(lambda: self._after(index + 1, ended))
            self._watcher.watch(self._ops[index])

    def _finish(self) -> list[Tensor]:
        for op in self._ops:
            op.follow()
        if (error := self.exception()) is not None:
            raise error
        if self._copies:
            self._copy()
        if self._copied is not None:  # perhaps on another stream
            torch.cuda.current_stream(self._copied.device).wait_event(self._copied)
        if self._ticket is not None:
            self._ticket.work = None
        return self._outputs

    def _copy(self) -> None:
        with self._lock, torch.inference_mode():  # in which any tensor may be written
            stream = None
            for output, flat in self._copies:
                check_storage(output, "an output")  # the call did not hold it
                output.copy_(flat.view(output.shape))
                if flat.is_cuda:
                    flat.record_stream(stream := torch.cuda.current_stream(flat.device))
            if stream is not None:
                self._copied = stream.record_event()
            self._copies = []


def parts_of(works: list[Work]) -> tuple[list[Handle], list[Tensor], Copies]:
    """What one work that stands for them all is made from."""
    ops, outputs = [op for work in works for op in work._ops], [x for work in works for x in work._outputs]
    return ops, outputs, [copy for work in works for copy in work._copies]


class _Ticket(BaseWork):
    """Stands for a work in torch's registry, from which only `wait_tensor` removes it, so it must let go by itself."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work: Work | None = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        return (work := self.work) is None or work.wait(timeout)
