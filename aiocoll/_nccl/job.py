"""A call on a GPU's arrays, from its caller's thread to the end of its kernels."""

from collections.abc import Callable
from typing import Any

from .._offload import Job
from .device import Device


class GpuJob(Job):
    """It is launched after the events `marks`.

    If it `orders_streams`, its caller need not wait for its end: once it is `launched`, the caller's streams may
    `follow` it.
    """

    gpu: Device
    marks: list[Any]
    finish: Any = None  # the event behind its kernels, until they have run

    orders_streams = launched = followed = False
    called_on = 0  # torch's stream at the call
    on_launch: Callable[[], object] | None = None

    def follow(self) -> None:
        """Make torch's current stream wait for it."""
        self.followed, stream = True, self.gpu.torch_stream()
        if (event := self.finish) is not None:
            with self.gpu.current:
                self.gpu.cupy.cuda.runtime.streamWaitEvent(stream, event.ptr)
