"""A call on a GPU's arrays, from its caller's thread to the end of its kernels."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._backends.operation import Operation
from .._model.arrays import is_tensor, producer_stream
from .._model.cuda import is_pending
from .device import Device
from .recording import Recording


class Pipeline(Protocol):
    """One communicator's calls in flight, as the launcher sees them. No method raises."""

    events: list[int]  # behind each call, in order

    def launch(self, operation: "GpuOperation", op_id: int, after: Sequence[int]) -> None: ...
    def advance(self, finished: int, error: int) -> None: ...


class GpuOperation(Operation):
    """An operation that is launched after the events `marks`, one on each of the caller's `streams`.

    If it `orders_streams`, its caller need not wait for its end: once it is `launched`, the caller's streams may
    `follow` it. With a `recording` it needs no `inputs` or `outputs`, only their `addresses`.
    """

    cupy_stream: Any = None  # keeps that one of `streams` alive; torch never frees its own
    marks: Sequence[int] = ()
    finish: int | None = None  # the event behind its kernels, until they have run
    orders_streams = launched = False
    sources: Sequence[Any] = ()  # the arrays as the caller passed them
    recording: Recording | None = None
    addresses: list[int] | None = None
    kind: Any = None  # the key of its recording
    launch_error: BaseException | None = None  # that its caller met, in launching it
    _on_launch: Callable[[], object] = staticmethod(lambda: None)

    def place_after_caller(self, gpu: Device, pipeline: Pipeline, orders_streams: bool) -> None:
        """Mark the point that the caller's streams have reached. It runs in the caller's thread."""
        self.gpu, self.pipeline, self.orders_streams = gpu, pipeline, orders_streams
        if orders_streams:  # not after CuPy's stream too: that is the default one, which a side stream is to overlap
            self.streams = {gpu.torch_stream()}
        else:
            self.cupy_stream = gpu.cupy.cuda.get_current_stream(gpu.ordinal)
            self.streams = {self.cupy_stream.ptr, *gpu.torch_streams()}
            for x in self.inputs + self.outputs:
                if x.source is not x.data and (stream := producer_stream(x)) is not None:
                    self.streams.add(stream)
        if gpu.is_current():
            self.marks = gpu.mark(self.streams)
        else:
            self.stands_in_for = None
            with gpu.current:
                self.marks = gpu.mark(self.streams)

    def when_launched(self, callback: Callable[[], object]) -> None:
        self._on_launch = callback
        if self.launched:
            callback()

    def mark_launched(self, finish: int) -> None:
        self.finish, self.launched = finish, True
        self._on_launch()

    def retire(self) -> None:
        self.finish = None
        marks, self.marks = self.marks, ()
        self.gpu.recycle(marks)

    def __del__(self) -> None:
        if self.marks:  # it was never retired
            self.retire()

    def follow(self) -> bool:
        self.followed_at, stream = self.followed_at or time.monotonic(), self.gpu.torch_stream()
        self.go_before(stream)
        # torch reuses freed memory on the stream that allocated it, which is safe only if that one has waited.
        if safe := stream in self.streams:
            self.inputs = self.outputs = self.sources = []
        for source in self.sources:  # which it keeps alive, but whose storage may now be resized
            if is_tensor(source):
                source.record_stream(sys.modules["torch"].cuda.current_stream(self.gpu.ordinal))
        return safe

    def go_before(self, stream: int) -> None:
        if (event := self.finish) is not None:
            with self.gpu.current:
                self.gpu.runtime.streamWaitEvent(stream, event)

    def is_behind_caller(self) -> bool:
        """Whether kernels that were queued before the call have yet to run."""
        with self.gpu.current:
            return self.finish is not None and any(map(is_pending, self.marks))
