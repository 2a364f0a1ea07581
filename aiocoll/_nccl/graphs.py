"""A group's calls in CUDA graphs. They have a communicator of their own, since replays are outside the launch order."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from types import SimpleNamespace

from .._backends.operation import Replayer
from . import captures, replays
from .communicators import Communicator
from .device import Device
from .operation import GpuOperation
from .poison import Poisoner
from .recording import Recording


class Graphs:
    """Adds a group's calls to the graphs that are being captured.

    Attributes:
        recording: Of the call that follows each replay, which launches nothing.
    """

    def __init__(self, device: Device, communicator: Communicator, poisoner: Poisoner, own_stream: int) -> None:
        self._cuda, self._communicator, self._poisoner = device.cupy.cuda, communicator, poisoner
        self.recording = Recording([], [], own_stream, communicator.turn, communicator.handle.check_async_error)
        self._replays: dict[GpuOperation, None] = {}  # those calls, oldest first, whether or not they have been matched
        self._numbers, self._spare_pools = itertools.count(1), list[int]()
        poisoner.keep_for_good()

    @contextlib.contextmanager
    def capture(self, operation: GpuOperation) -> Iterator[None]:
        """Add to its caller's graph what the block launches for an operation, and then the guards of its outputs."""
        address, parts = operation.captured_on, replays.parts_of(operation.captured_on)
        if (part := parts.get(self)) is None:
            assert operation.replayer is not None
            part = parts[self] = self._new_part(operation.replayer)
        part.allow(operation.replay_timeout)
        stream = self._cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, address)))
        gating = captures.gating_callbacks(address, self._poisoner.alarm)
        with stream, self._cuda.using_allocator(self._communicator.used_by_graphs[part.pool].malloc), gating:
            yield
        for output in operation.outputs:
            self._poisoner.guard(output, stream)

    def _new_part(self, replayer: Replayer) -> replays.Part:
        """A graph's scratch memory is its own while it lives, and then the next one's: freeing it waits for the GPU."""
        pools = self._communicator.used_by_graphs  # which alone holds them, so that it decides where they are freed
        if not self._spare_pools:
            self._spare_pools.append(len(pools))
            pools.append(self._cuda.MemoryPool())
        part = replays.Part(next(self._numbers), replayer, pool := self._spare_pools.pop())
        weakref.finalize(part, self._spare_pools.append, pool)
        return part

    def note_replay(self, operation: GpuOperation) -> None:
        while (oldest := next(iter(self._replays), None)) and oldest.has_run:
            self.forget_replay(oldest)
        self._replays[operation] = None

    def forget_replay(self, operation: GpuOperation) -> None:
        self._replays.pop(operation, None)

    def replays_under_way(self) -> list[GpuOperation]:
        return [operation for operation in list(self._replays) if not operation.has_run]

    def close(self) -> None:
        """Have all later replays give NaN."""
        self._replays.clear()
        self._poisoner.spoil_from_now_on()
