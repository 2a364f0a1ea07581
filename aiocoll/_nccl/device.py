"""A rank's GPU: whether it can be used, and the events that tie its streams together."""

import contextlib
import importlib
import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._model.cuda import WHICH_EXTRA, import_cupy, is_capturing, on_device, start_driver
from ..errors import DeviceError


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
        self._spare_events: list[Any] = []  # making and freeing one would each give up the GIL

    def place(self) -> list[str]:
        """Return what is equal for two ranks that NCCL takes to be on one GPU."""
        boot = ""
        with contextlib.suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname() + boot
        return [host, self.cupy.cuda.Device(self.ordinal).pci_bus_id]

    def torch_stream(self) -> int:
        """Return this thread's current stream. `torch.cuda.current_stream` would take several microseconds."""
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.ordinal))

    def torch_streams(self) -> list[int]:
        """Return that stream in a list, which is empty if torch has not started CUDA."""
        torch = sys.modules.get("torch")
        return [self.torch_stream()] if torch is not None and torch.cuda.is_initialized() else []

    def event(self) -> Any:
        """Return an unused event. The device must be current."""
        try:
            return self._spare_events.pop()
        except IndexError:
            return self.cupy.cuda.Event(disable_timing=True)

    def recycle(self, events: list[Any]) -> None:
        self._spare_events += events

    def mark(self, streams: Iterable[int]) -> list[Any]:
        """Record an event on each stream, behind all that it holds now."""
        marks = []
        with self.current:
            for stream in streams:
                if is_capturing(stream):
                    raise RuntimeError("a call cannot be part of a CUDA graph: make it before or after the capture")
                marks.append(event := self.event())
                self.cupy.cuda.runtime.eventRecord(event.ptr, stream)
        return marks
