"""A call on a GPU's arrays, from its caller's thread to the end of its kernels."""

from collections.abc import Callable
from typing import Any, Protocol

from .._backends.executor import Job
from .._model.cuda import is_pending
from .device import Device


class Lane(Protocol):
    """One communicator's calls in flight, as the launcher sees them. No method raises."""

    events: list[int]  # behind each call, in order

    def launch(self, job: "GpuJob", op: int) -> None: ...
    def advance(self, finished: int, error: int) -> None: ...


class GpuJob(Job):
    """It is launched after the events `marks`, one on each of the caller's `streams`.

    If it `orders_streams`, its caller need not wait for its end: once it is `launched`, the caller's streams may
    `follow` it.
    """

    gpu: Device
    lane: Lane
    streams: set[int]
    cupy_stream: Any = None  # keeps that one of `streams` alive; torch never frees its own
    marks: list[Any]
    finish: Any = None  # the event behind its kernels, until they have run

    orders_streams = launched = followed = False
    on_launch: Callable[[], object] | None = None

    def follow(self) -> None:
        """Make torch's current stream wait for it."""
        self.followed = True
        self.go_before(self.gpu.torch_stream())

    def go_before(self, stream: int) -> None:
        if (event := self.finish) is not None:
            with self.gpu.current:
                self.gpu.cupy.cuda.runtime.streamWaitEvent(stream, event.ptr)

    def is_behind_caller(self) -> bool:
        """Whether kernels that were queued before the call have yet to run."""
        with self.gpu.current:
            return self.finish is not None and any(is_pending(mark.ptr) for mark in self.marks)
