"""A rank's GPU: whether it can be used, and the streams on which calls run."""

import contextlib
import importlib
import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._arrays import Array, import_cupy, producer_streams
from ..errors import DeviceError


def current_ordinal() -> int:
    """This thread's device, found without starting CUDA, which takes long."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    with contextlib.suppress(RuntimeError):  # no driver, which `Device` will explain
        return 0 if cupy is None else int(cupy.cuda.runtime.getDevice())
    return 0


class Device:
    """Raises `DeviceError` if the device, its driver, CuPy or NCCL is missing."""

    def __init__(self, ordinal: int, rank: int) -> None:
        self.ordinal, self.cupy = ordinal, import_cupy()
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
            raise DeviceError(
                f"rank {rank} has CuPy, but CuPy cannot load NCCL. Install the extra that fits your CUDA version: "
                "aiocoll[cuda12] or aiocoll[cuda13]."
            )
        self._lane = threading.local()

    def place(self) -> list[str]:
        """Equal for two ranks that NCCL takes to be on one GPU."""
        boot = ""
        with contextlib.suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname() + boot
        return [host, self.cupy.cuda.Device(self.ordinal).pci_bus_id]

    def use(self) -> None:
        """Only for threads of our own: the caller's current device is never changed."""
        self.cupy.cuda.runtime.setDevice(self.ordinal)

    def mark(self, arrays: Sequence[Array]) -> list[Any]:
        """In the caller's thread: events that follow the work which may still produce or read `arrays`."""
        cuda, torch = self.cupy.cuda, sys.modules.get("torch")
        with cuda.Device(self.ordinal):
            streams = {cuda.get_current_stream().ptr, *producer_streams(arrays)}
            if torch is not None and torch.cuda.is_initialized():
                streams.add(torch.cuda.current_stream(self.ordinal).cuda_stream)
            events = [cuda.Event(disable_timing=True) for _ in streams]
            for event, stream in zip(events, streams, strict=True):
                cuda.runtime.eventRecord(event.ptr, stream)
        return events

    @contextlib.contextmanager
    def after(self, marks: list[Any]) -> Iterator[None]:
        """In a lane: what is launched inside runs on the lane's stream after `marks`, and has finished on leaving."""
        lane, cuda = self._lane, self.cupy.cuda
        if not hasattr(lane, "stream"):
            self.use()
            # Neither waits for the default stream, nor spins on the processor.
            lane.stream, lane.finished = cuda.Stream(non_blocking=True), cuda.Event(block=True, disable_timing=True)
        with lane.stream:
            for mark in marks:
                lane.stream.wait_event(mark)
            try:
                yield
            finally:
                lane.finished.record(lane.stream)
                lane.finished.synchronize()

    @property
    def stream(self) -> int:
        """This lane's."""
        return int(self._lane.stream.ptr)
