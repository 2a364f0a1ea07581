"""A rank's GPU: whether it can be used, where it is, and its streams and events."""

import collections
import contextlib
import importlib
import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._model.cuda import WHICH_EXTRA, import_cupy, on_device, start_driver, uuid_of
from ..errors import DeviceError

_LEGACY_STREAM = 1  # the default one, as 0 is too

# By ordinal. None is ever destroyed: in a thread that has no current device, that would open a context on GPU 0.
_spare_events: dict[int, list[int]] = collections.defaultdict(list)
_spare_streams: dict[int, list[Any]] = collections.defaultdict(list)
_all_streams: list[Any] = []


class Place(NamedTuple):
    """Where a GPU is, as NCCL sees it."""

    host: str
    uuid: str
    bus: str


class Device:
    """One GPU. Making it raises `DeviceError` if the device, its driver, CuPy or NCCL is missing."""

    def __init__(self, ordinal: int, rank: int) -> None:
        self.ordinal, self.cupy = ordinal, import_cupy()
        start_driver()
        try:
            count = self.cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise DeviceError(
                f"rank {rank} cannot use CUDA ({error}). Check that nvidia-smi works here, that the driver is new "
                "enough for CuPy's CUDA version, and CUDA_VISIBLE_DEVICES."
            ) from error
        if ordinal >= count:
            seen = {0: "no device", 1: "1 device (0)", 2: "2 devices (0 and 1)"}
            raise DeviceError(
                f"rank {rank} asked for CUDA device {ordinal}, but this process sees "
                f"{seen.get(count, f'{count} devices (0 to {count - 1})')}. Start fewer ranks per host, or check "
                "CUDA_VISIBLE_DEVICES."
            )
        self.nccl = importlib.import_module("cupy.cuda.nccl")
        if not self.nccl.available:
            raise DeviceError(f"rank {rank} has CuPy, but CuPy cannot load NCCL. {WHICH_EXTRA}")
        self.current = on_device(ordinal)
        self.runtime, self.sees_only_this = self.cupy.cuda.runtime, count == 1
        self.spare_events, self._current_context = _spare_events[ordinal], self.cupy.cuda.driver.ctxGetCurrent

    def is_current(self) -> bool:
        """Whether it is this thread's device already."""
        return bool(self._current_context() == self.current.address)

    def place(self) -> Place:
        boot = ""
        with contextlib.suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname() + boot
        return Place(host, uuid_of(self.ordinal), self.cupy.cuda.Device(self.ordinal).pci_bus_id)

    def torch_stream(self) -> int:
        """Return this thread's current stream. `torch.cuda.current_stream` would take several microseconds."""
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.ordinal))

    def torch_streams(self) -> list[int]:
        """Return that stream in a list, which is empty if torch has not started CUDA."""
        torch = sys.modules.get("torch")
        return [self.torch_stream()] if torch is not None and torch.cuda.is_initialized() else []

    def take_stream(self) -> Any:
        """Return an idle stream. The device must be current."""
        with contextlib.suppress(IndexError):
            return _spare_streams[self.ordinal].pop()
        # It does not wait for the default stream, and goes ahead of kernels that fill the GPU: peers wait for it.
        _all_streams.append(stream := self.cupy.cuda.Stream(non_blocking=True, priority=-1))
        return stream

    def recycle_stream(self, stream: Any) -> None:
        """Take back an idle stream, and free the scratch memory that was used on it. The device must be current."""
        self.cupy.get_default_memory_pool().free_all_blocks(stream)
        _spare_streams[self.ordinal].append(stream)

    def record(self, stream: int) -> int:
        """Return an event behind all that a stream holds now. The device must be current."""
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = self.runtime.eventCreateWithFlags(self.runtime.eventDisableTiming)
        self.runtime.eventRecord(event, stream)
        return event

    def recycle(self, events: Iterable[int]) -> None:
        self.spare_events += events

    def is_capturing(self, stream: int) -> bool:
        """Whether what goes to this stream is added to a CUDA graph. The device must be current."""
        return stream > _LEGACY_STREAM and self.runtime.streamIsCapturing(stream)

    def join_capture(self, stream: int) -> None:
        """Have torch's current stream follow another, if that is still being captured."""
        with self.current:
            if (current := self.torch_stream()) != stream and self.is_capturing(stream):
                self.runtime.streamWaitEvent(current, event := self.record(stream))
                self.recycle([event])
