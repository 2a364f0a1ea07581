"""A group's calls in CUDA graphs, from their capture to the group's end.

A replay runs without aiocoll. So each call is captured between two small kernels, which count it in host memory, and a
thread watches those counts. The calls have a communicator of their own, since replays are outside the launch order.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from .._backends.executor import ExecutorContext
from .._backends.operation import OnSpoiled
from .._engine import Presence
from .._model.spec import digest
from . import captures, replay_checks
from .communicators import Communicator
from .device import Device
from .operation import GpuOperation
from .poison import SPOIL, THREADS, Poisoner
from .replays import CapturedCall, Progress, ReplayJudge

REPLAY_CHECK = 0.25
LINGER = 0.25  # on closing: though a replay has ended here, NCCL may still be sending what the peers need

_BEGAN, _ENDED, _LATEST, _SUMS, _SUMS_KEPT = 0, 1, 2, 3, 1 << 15  # the words of host memory
_SOURCE = f"""{SPOIL}
typedef unsigned long long Word;
// Without a mark it counts a call's beginning. With one it guards an output, which saves a kernel, counts the call's
// end, and keeps the sum of the marks so far.
extern "C" __global__ void tally(Word* counts, volatile Word* shown, long long call, long long mark, PARAMETERS) {{
  if (!mark) {{
    shown[{_LATEST}] = call;
    shown[{_BEGAN}] = atomicAdd(counts, 1) + 1;
    return;
  }}
  spoil_if_raised(ARGUMENTS);
  if (threadIdx.x) return;
  const Word ended = atomicAdd(counts + 1, 1) + 1;
  shown[{_SUMS} + ended % {_SUMS_KEPT}] = atomicAdd(counts + 2, mark) + mark;
  shown[{_ENDED}] = ended;
}}
"""

_kept: list[Any] = []  # what a graph may use after its group has closed


class Graphs:
    """Captures a group's calls, and breaks the group if their replays stall or differ between ranks."""

    def __init__(
        self, context: ExecutorContext, device: Device, communicator: Communicator, poisoner: Poisoner
    ) -> None:
        """The current stream must be one that is not being captured."""
        self._context, self._device, self._communicator, self._poisoner = context, device, communicator, poisoner
        cupy, words = device.cupy, _SUMS + _SUMS_KEPT
        self._tally, self._counts = cupy.RawKernel(_SOURCE, "tally"), cupy.zeros(3, "uint64")
        self._tally.compile()
        memory = cupy.cuda.alloc_pinned_memory(8 * words)
        ctypes.memset(memory.ptr, 0, 8 * words)
        self._shown = (ctypes.c_uint64 * words).from_address(memory.ptr)
        self._calls: list[CapturedCall] = []
        self._announced = 0  # calls in the replays that torch or CuPy has launched
        self._on_spoiled: OnSpoiled | None = None
        self._before_raising: Callable[[Exception], Exception] = lambda error: error
        self._has_spoiled = False
        self._stopped = threading.Event()
        poisoner.keep_for_good()
        _kept.append((self._tally, self._counts, memory))
        if context.shared.size > 1:
            threading.Thread(target=self._watch, name="aiocoll-replays", daemon=True).start()

    @contextlib.contextmanager
    def capture(self, operation: GpuOperation, address: int) -> Iterator[None]:
        """Add to the graph of this stream what the block launches for an operation."""
        cuda, number = self._device.cupy.cuda, len(self._calls)
        stream = cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, address)))
        self._calls.append(CapturedCall(operation.spec.name, operation.replay_timeout))
        # In CuPy's own pool, the scratch memory would go to other arrays between replays.
        self._communicator.used_by_graphs.append(pool := cuda.MemoryPool())
        facts = self._counts.data.ptr, ctypes.addressof(self._shown), number
        guard = self._poisoner.arguments_for(operation.outputs[0] if operation.outputs else None)
        self._tally((1,), (1,), (*facts, 0, *guard), stream=stream)
        with stream, cuda.using_allocator(pool.malloc), captures.gating_callbacks(address, self._poisoner.alarm):
            yield
        for output in operation.outputs[1:]:
            self._poisoner.guard(output, stream)
        self._tally((1,), (THREADS,), (*facts, digest(number) >> 1 | 1, *guard), stream=stream)
        replay_checks.add_call(address, self._replaying)
        operation.become_part_of(self)

    def report_to(self, on_spoiled: OnSpoiled | None, before_raising: Callable[[Exception], Exception]) -> None:
        """Set what hears of a replay that fails under way, and what words the error of one that is refused."""
        self._on_spoiled, self._before_raising = on_spoiled, before_raising

    @contextlib.contextmanager
    def _replaying(self, calls: int) -> Iterator[None]:
        """Expect so many calls from the graph that the block launches, or raise if the group has ended."""
        self._announced += calls  # first, so that a fault just after the checks finds it under way
        try:
            if self._context.is_closed():  # no `GroupError`, or a loop that recovers would try it for ever
                raise RuntimeError(
                    "this CUDA graph holds calls of a group that has been closed or replaced: capture it in the new one"
                )
            if not self._context.core.working():
                self._announced, calls = self._announced - calls, 0  # now, since the error takes a moment
                raise self._before_raising(self._context.await_error())
            yield
        except BaseException:
            self._announced -= calls
            raise

    def report_fault(self) -> bool:
        """Tell the program if the group has broken under a replay, and say whether it has."""
        self._has_spoiled = has_spoiled = self._is_under_way()
        try:
            if has_spoiled and self._on_spoiled is not None:
                self._on_spoiled(self._context.faults.error(), time.monotonic())
        finally:
            self._stopped.set()
        return has_spoiled

    def is_replaying(self) -> bool:
        """Whether a replay has been launched that may yet succeed or fail."""
        return not self._stopped.is_set() and self._is_under_way()

    def take_failure(self) -> bool:
        """Return whether a replay has failed. It is true only once."""
        has_spoiled, self._has_spoiled = self._has_spoiled, False
        return has_spoiled

    def close(self) -> None:
        """Have all later replays give NaN."""
        if self._context.shared.size > 1:
            self._stopped.wait(LINGER)
        self._stopped.set()
        self._poisoner.spoil_from_now_on()

    def _is_under_way(self) -> bool:
        return bool(max(self._shown[_BEGAN], self._announced) > self._shown[_ENDED])

    def _sum_after(self, calls: int) -> int | None:
        total: int = self._shown[_SUMS + calls % _SUMS_KEPT]
        return total if 0 <= self._shown[_ENDED] - calls < _SUMS_KEPT else None

    def _watch(self) -> None:
        context, told = self._context, Progress()
        judge, ranks = ReplayJudge(context.shared.rank, context.shared.size, self._calls), range(context.shared.size)
        while not self._stopped.wait(REPLAY_CHECK):
            ended = self._shown[_ENDED]
            own = Progress(self._shown[_BEGAN], ended, self._shown[_LATEST], self._sum_after(ended) or 0)
            if own != told:
                context.tell("replays", told := own)
            left = [status.rank for status in context.faults.statuses(ranks) if status.presence is Presence.LEFT]
            peers = context.heard("replays", Progress)
            if problem := judge.judge(time.monotonic(), own, peers, left, self._sum_after):
                context.faults.abort(problem)
            elif judge.is_stalled:
                self._verify()

    def _verify(self) -> None:
        try:
            self._communicator.verify()
        except Exception as error:
            self._context.faults.abort(f"NCCL failed in a CUDA graph's replay: {error}")
