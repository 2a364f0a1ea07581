"""A call on a GPU's arrays, from its caller's thread to the end of its kernels."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._backends.operation import OnSpoiled, Operation
from .._engine import BackendQueue
from .._model.arrays import Array, is_tensor, producer_stream
from .._model.cuda import is_pending
from .._plans.program import Program
from .device import Device
from .recording import Recording, addresses_of


class Pipeline(Protocol):
    """One communicator's calls in flight, as the launcher sees them. No method raises."""

    events: list[int]  # behind each call, in order

    def launch(self, operation: "GpuOperation", op_id: int, after: Sequence[int]) -> None: ...
    def advance(self, finished: int, error: int) -> None: ...


class GpuOperation(Operation):
    """An operation that is launched after the events `marks`, one on each of the caller's `streams`.

    If it `orders_streams`, its caller need not wait for its end: once it is `launched`, the caller's streams may
    `follow` it. With a `recording` it needs no `inputs` or `outputs`, only their `addresses`. If it `is_captured`, it
    is not launched, but added to the graph of the stream `captured_on`.
    """

    cupy_stream: Any = None  # keeps that one of `streams` alive; torch never frees its own
    marks: Sequence[int] = ()
    finish: int | None = None  # the event behind its kernels, until they have run
    orders_streams = launched = False
    recording: Recording | None = None
    addresses: list[int] | None = None
    launch_error: BaseException | None = None  # that its caller met, in launching it
    captured_on = 0
    _on_launch: Callable[[], object] = staticmethod(lambda: None)

    def __init__(
        self, queue: BackendQueue, program: Program, inputs: list[Array], outputs: list[Array], snapshot: bool
    ) -> None:
        super().__init__(queue, program.spec, inputs, outputs, snapshot)
        self.program, self._sources = program, list[Any]()
        if arrays := inputs + outputs:
            self._sources = [array.source for array in arrays]
            self.addresses = None if snapshot else addresses_of(arrays)

    def take_unviewed(self, arrays: list[Any], addresses: list[int], device: int) -> None:
        """Take the caller's arrays as they are, which will do for a recording."""
        self._sources, self.addresses, self.device = arrays, addresses, device

    def use(self, recording: Recording, launcher: object | None) -> None:
        """Have it launched from a recording, and by its caller if that may stand in for this `launcher`."""
        self.recording, self.stands_in_for = recording, launcher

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
            self._mark()
        else:
            self.stands_in_for = None
            with gpu.current:
                self._mark()

    def _mark(self) -> None:
        if capturing := list(filter(self.gpu.is_capturing, self.streams)):
            self._prepare_capture(capturing)
        else:
            self.marks = list(map(self.gpu.record, self.streams))

    def _prepare_capture(self, capturing: list[int]) -> None:
        if self.spec.peer >= 0:
            raise NotImplementedError(f"{self.spec.name} cannot be part of a CUDA graph: only collectives can")
        if any(x.data.ndim > 1 and not x.data.flags.c_contiguous for x in self.outputs):
            raise ValueError("in a CUDA graph, an array that a call writes must be contiguous, or have one axis")
        is_torchs = self.orders_streams or is_tensor(self._sources[0])
        own = self.gpu.torch_stream() if is_torchs else self.cupy_stream.ptr
        self.captured_on = own if own in capturing else capturing[0]
        self.is_captured, self.recording, self.stands_in_for = True, None, None
        self.join_capture = functools.partial(self.gpu.join_capture, self.captured_on)

    def place_after_graph(self, gpu: Device, pipeline: Pipeline, launch: Callable[[], None], stream: int) -> None:
        """Launch a graph on a stream, and mark its end."""
        self.gpu, self.pipeline, self.orders_streams, self.streams = gpu, pipeline, True, {stream}
        launch()
        with gpu.current:
            self.marks = [gpu.record(stream)]
        if not gpu.is_current():
            self.stands_in_for = None

    def take_as_done(self, on_spoiled: OnSpoiled | None) -> None:
        self.followed_at = time.monotonic()
        self.when_spoiled(on_spoiled)

    @property
    def has_run(self) -> bool:
        return self.launched and self.finish is None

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
            self.inputs = self.outputs = self._sources = []
        for source in self._sources:  # which it keeps alive, but whose storage may now be resized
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
