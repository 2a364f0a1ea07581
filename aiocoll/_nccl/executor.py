"""Runs one group's GPU calls: on its device's launcher, with a stream for each communicator."""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .. import _engine
from .._backends.executor import Executor, ExecutorContext
from .._backends.operation import OnSpoiled, Operation
from .._base import log
from .._engine import Cause
from .._model.arrays import Array
from .._model.cuda import check, current_ordinal, is_busy
from .._plans.program import Program
from ..errors import DeviceError
from .communicators import DRAIN_CHECK, GRAPHS, Communicators, Pair, refuse_shared_gpu
from .device import Device
from .graphs import Graphs
from .launch import Launch
from .launcher import MOST_IN_FLIGHT, Launcher, join_launcher, leave_launcher
from .operation import GpuOperation
from .poison import Poisoner
from .recording import Recording, record

ALARM_TIMEOUT = 1.0
RECORDINGS_KEPT = 1024
_OFFERED = frozenset(vars(Launch))

_InFlight: TypeAlias = tuple[int, "weakref.ref[GpuOperation]"]  # with the engine's id for it

# By ordinal, a group that broke with a launch under way. Until that returns it may yet write to its call's arrays.
_overdue: dict[int, "NcclExecutor"] = {}


class _Pipeline:
    """The calls in flight on one communicator. Only the launcher changes it, or a caller that stands in for that."""

    def __init__(self, executor: "NcclExecutor", pair: Pair) -> None:
        self.pair, self._executor = pair, executor
        self.stream: Any = None
        self.calls: collections.deque[_InFlight] = collections.deque()
        self.events: list[int] = []  # behind each of them

    def launch(self, operation: GpuOperation, op_id: int, after: Sequence[int]) -> None:
        self._executor.launch(self, operation, op_id, after)

    def advance(self, finished: int, error: int) -> None:
        self._executor.advance(self, finished, error)

    def operations(self) -> list[GpuOperation]:
        """Return those in flight, from any thread."""
        return [operation for _, reference in self.calls.copy() if (operation := reference()) is not None]


class NcclExecutor(Executor):
    orders_messages = compresses = True

    _device: Device
    _launcher: Launcher

    def __init__(self, context: ExecutorContext) -> None:
        if context.encrypts_between_machines:
            raise ValueError(
                "this group encrypts what leaves a machine, but NCCL would carry GPU arrays between its machines in "
                "the clear. On a network that you trust, give every rank encrypt=False or AIOCOLL_ENCRYPT=0. "
                "Otherwise copy the arrays to the CPU."
            )
        super().__init__("nccl", context)
        self._default = current_ordinal() if context.shared.device is None else context.shared.device
        self._communicators = Communicators(context.shared, context.newcomers)
        self._pipelines: dict[Pair, _Pipeline] = {}
        self._poisoner: Poisoner | None = None
        self._graphs: Graphs | None = None
        # By the program's call, its number of inputs, and whether it orders streams.
        self._recordings: dict[tuple[_engine.Call, int, bool], tuple[Recording, _Pipeline]] = {}
        self._bound, self._peers_warned = False, threading.Event()

    def _bind(self, ordinal: int) -> None:
        """Tie the group, for good, to the first device that it needs."""
        own_id, device = self._context.group_id, Device(ordinal, self._rank)
        with self._lock:
            if self._bound or self.broken:
                return
            self._device, self._launcher = device, join_launcher(ordinal, own_id, self._rank)
            self._bound = True
        # Ranks in one process would wait for each other on the one launcher, and so never compare their GPUs.
        sharing = [rank for group_id, rank in self._launcher.ranks.copy() if group_id == own_id]
        refuse_shared_gpu(dict.fromkeys(sharing, device.place()))

    def _connect(self) -> None:
        self._bind(self._default)
        if self._bound:
            with self._device.current:
                self._communicators.get(self._device, None)

    def _prepare(
        self, program: Program, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool
    ) -> Operation:
        spec = program.spec
        if spec.name not in _OFFERED:
            self._check_support(Launch, spec)
        for array in inputs + outputs:
            if not array.data.dtype.isnative:
                raise TypeError("an array on a GPU must be in this machine's byte order")
        ordinal = (inputs or outputs)[0].device
        assert ordinal is not None
        if not self._bound and not self.broken:
            self._bind(ordinal)
        if self.broken:  # the engine will fail it
            return Operation(_engine.BackendQueue(), spec, inputs, outputs, snapshot)
        device = self._device
        if device.ordinal != ordinal:
            raise DeviceError(
                f"rank {self._rank} gave {spec.name} an array on CUDA device {ordinal}, but uses device "
                f"{device.ordinal} in this group. Move the array there, or make a group for each device."
            )
        if _is_stuck(device):
            raise DeviceError(
                f"rank {self._rank} cannot launch on CUDA device {ordinal}: a call of a group that has broken is stuck "
                "there, and cannot be aborted. Start this process again. If another library uses NCCL before aiocoll "
                "does, start it with NCCL_RUNTIME_CONNECT=0."
            )
        pair = spec.pair(self._rank)
        pipeline = self._pipelines.get(pair) or self._pipelines.setdefault(pair, _Pipeline(self, pair))
        operation = GpuOperation(self._launcher.queue, program, inputs, outputs, snapshot)
        if operation.addresses and (found := self._recordings.get((program.call, len(inputs), orders_streams))):
            self._use(found[0], pipeline, operation)
        operation.place_after_caller(device, pipeline, orders_streams)
        return operation

    def prepare_again(
        self, program: Program, arrays: list[Any], inputs: int, addresses: list[int], orders_streams: bool
    ) -> Operation:
        found = self._recordings.get((program.call, inputs, orders_streams))
        if found is None or self.broken or _is_stuck(self._device):
            return super().prepare_again(program, arrays, inputs, addresses, orders_streams)
        recording, pipeline = found
        operation = GpuOperation(self._launcher.queue, program, [], [], False)
        operation.take_unviewed(arrays, addresses, self._device.ordinal)
        self._use(recording, pipeline, operation)
        operation.place_after_caller(self._device, pipeline, orders_streams)
        return operation

    def launch_graph(
        self, program: Program, launch: Callable[[], None], stream: int, on_spoiled: OnSpoiled | None
    ) -> Operation | None:
        if self._graphs is None or (pipeline := self._pipelines.get(None)) is None:
            return None
        operation = GpuOperation(self._launcher.queue, program, [], [], False)
        operation.take_unviewed([], [], self._device.ordinal)
        self._use(self._graphs.recording, pipeline, operation)
        operation.take_as_done(on_spoiled)
        self._graphs.note_replay(operation)  # first, so that a fault just after the check finds it
        try:
            if self._core.working():
                operation.place_after_graph(self._device, pipeline, launch, stream)
                return operation
        finally:
            if not operation.marks:
                self._graphs.forget_replay(operation)
        return None

    def _use(self, recording: Recording, pipeline: _Pipeline, operation: GpuOperation) -> None:
        """Have an operation launched from a recording, and by its caller unless its pipeline is full."""
        operation.use(recording, self._launcher if len(pipeline.events) < MOST_IN_FLIGHT else None)

    def launch(self, pipeline: _Pipeline, operation: GpuOperation, op_id: int, after: Sequence[int]) -> None:
        if not self._admit(operation, op_id):
            return
        try:
            event = self._enqueue(pipeline, operation, after)
            pipeline.calls.append((op_id, weakref.ref(operation)))
            pipeline.events.append(event)
            operation.mark_launched(event)
        except BaseException as error:  # the call then ends once the group has been aborted
            self._fail(operation, error)
        finally:
            self._leave()

    def _enqueue(self, pipeline: _Pipeline, operation: GpuOperation, after: Sequence[int]) -> int:
        """Launch its kernels after these events and its own, and return the event behind them."""
        if operation.launch_error is not None:
            raise operation.launch_error
        device = self._device
        poisoner = self._get_poisoner() if operation.orders_streams and self._size > 1 else None
        if pipeline.stream is None:
            if pipeline.pair is None:  # even if this rank has nothing to move, since making it takes every rank
                self._communicators.get(device, None)
            pipeline.stream = device.take_stream()
        stream = pipeline.stream
        for event in (*after, *operation.marks):
            device.runtime.streamWaitEvent(stream.ptr, event)
        if operation.is_captured:  # it still takes its place here, to be confirmed after the calls before it
            self._capture(operation, stream)
        elif operation.recording is None:
            self._launch_afresh(pipeline, operation, poisoner)
        else:
            communicator = self._communicators.get(device, pipeline.pair)
            communicator.inside(_engine.play, operation.recording, operation.addresses)
        return device.record(stream.ptr)

    def _get_poisoner(self) -> Poisoner:
        if self._poisoner is None:
            self._poisoner = Poisoner(self._device.cupy)
            self._core.flag_faults_at(self._poisoner.alarm)
            if self.broken:  # too late for `_abort` to release it
                self._poisoner.release()
        return self._poisoner

    def _capture(self, operation: GpuOperation, own_stream: Any) -> None:
        """Add its kernels to the graph of its caller, who waits meanwhile."""
        device, stream = self._device, operation.captured_on
        if self._graphs is None:
            communicator = self._communicators.get(device, GRAPHS)
            self._graphs = Graphs(device, communicator, self._get_poisoner(), own_stream.ptr)
        with self._graphs.capture(operation):
            launch = Launch(device, self._rank, self._context.hosts, self._communicators, GRAPHS, stream)
            self._perform(operation, launch)
            launch.flush(connect_on=own_stream.ptr)

    def _launch_afresh(self, pipeline: _Pipeline, operation: GpuOperation, poisoner: Poisoner | None) -> None:
        """Work out its kernels and launch them, and keep a recording if they were only NCCL's."""
        device, stream, inputs, outputs = self._device, pipeline.stream, operation.inputs, operation.outputs
        with stream:
            launch = Launch(device, self._rank, self._context.hosts, self._communicators, pipeline.pair, stream.ptr)
            self._perform(operation, launch)
            launch.flush(pipeline.events)
        if poisoner is not None:
            for output in outputs:
                poisoner.guard(output, stream)
        needs_python = operation.target is not None or not launch.is_all_nccl
        if operation.addresses and launch.launched and not needs_python:
            communicator = self._communicators.get(device, pipeline.pair)
            if recording := record(device.nccl, communicator, launch.launched, stream, inputs, outputs, poisoner):
                if len(self._recordings) >= RECORDINGS_KEPT:
                    self._recordings.clear()
                self._recordings[operation.program.call, len(inputs), operation.orders_streams] = recording, pipeline

    def advance(self, pipeline: _Pipeline, finished: int, error: int) -> None:
        """Confirm the calls whose kernels have run, all at once."""
        try:
            check(error, "running a call")
            self._communicators.verify(pipeline.pair)
            if self._graphs is not None and pipeline.pair is None:
                self._communicators.verify(GRAPHS)
        except Exception as raised:
            if (operation := pipeline.calls[0][1]()) is not None:
                self._fail(operation, raised)
            # After CUDA's error, nothing runs any more.
            operation, finished = None, len(pipeline.calls) if error else finished
        if ops := [_retire(*pipeline.calls.popleft()) for _ in range(finished)]:
            self._device.recycle(pipeline.events[:finished])
            del pipeline.events[:finished]
            self._core.release(ops)

    def _in_flight(self) -> list[GpuOperation]:
        return [operation for pipeline in list(self._pipelines.values()) for operation in pipeline.operations()]

    def _find_delayed(self) -> str | None:
        """Name a call for which this rank's GPU is late. The engines see only that every rank has called."""
        if self._faults.fault().cause not in (Cause.TIMEOUT, Cause.CANCEL):
            return None
        oldest = [operations[0] for pipeline in list(self._pipelines.values()) if (operations := pipeline.operations())]
        return next((operation.spec.name for operation in oldest if operation.is_behind_caller()), None)

    def _report_spoiled(self) -> bool:
        """Report the calls that the program takes to be done, and only then let the GPU show it their outputs."""
        try:
            replays = self._graphs.replays_under_way() if self._graphs else []
            if followed := [operation for operation in self._in_flight() + replays if operation.followed_at]:
                max(followed, key=lambda operation: operation.followed_at).report_spoiled(self._faults.error())
            return bool(followed)
        finally:
            if self._poisoner is not None:
                self._poisoner.release()

    def _abort(self) -> None:
        try:
            self._await_alarms()
            has_spoiled, delayed = self._report_spoiled(), self._find_delayed()
        finally:
            self._communicators.abort()
        # Only now: a thread that logs a tensor holds the handler's lock while it waits for the GPU.
        if has_spoiled:
            log.error(
                "rank %d: the group broke during a GPU call whose wait() had returned, or that a CUDA graph replayed, "
                "so its output is NaN (-1 in integers). The cause: %s",
                self._rank,
                self._faults.error(),
            )
        if delayed is not None:
            log.error(
                'rank %d: its GPU had not begun %s in group "%s": kernels queued before that call were still running',
                self._rank,
                delayed,
                self._faults.reporter.group,
            )

    def _await_alarms(self) -> None:
        """Wait until the peers have heard of the fault and raised their alarms, since an aborted kernel feeds them."""
        if self._poisoner is not None:
            with contextlib.suppress(Exception):
                self._context.meet("alarm raised", ALARM_TIMEOUT)
        self._peers_warned.set()

    def until_peers_are_warned(self) -> None:
        self._peers_warned.wait(2 * ALARM_TIMEOUT)

    def _becomes_idle(self, deadline: float) -> bool:
        if not super()._becomes_idle(deadline):
            return False
        if not self._bound:
            return True
        with self._device.current:
            for pipeline in list(self._pipelines.values()):
                while pipeline.stream is not None and is_busy(pipeline.stream.ptr):
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(DRAIN_CHECK)
        return True

    def _leave_running(self) -> None:
        """Order the caller's streams after the launched kernels, which cannot be taken back."""
        if self._bound and self._running:
            _overdue[self._device.ordinal] = self
        if self._poisoner is not None:
            self._poisoner.keep_for_good()
        if not (operations := self._in_flight()):
            return super()._leave_running()
        for operation in operations:
            for stream in operation.streams:
                operation.go_before(stream)
        log.error(
            "rank %d: its GPU is still busy, so an aborted call has yet to run, and may then write to its arrays. Use "
            "them on the stream that was current at the call, which waits for that, or synchronise the device first.",
            self._rank,
        )

    def _close(self, stuck: bool) -> None:
        if not self._bound:
            return
        if self._graphs is not None:
            self._graphs.close()
        # Not destroy, which waits for the host's other ranks. The peers have confirmed every call, so nothing is lost.
        self._communicators.abort()
        leave_launcher(self._device.ordinal, self._context.group_id, self._rank)
        pipelines, self._pipelines, self._recordings = self._pipelines, {}, {}
        with self._device.current:
            for pipeline in pipelines.values():
                may_get_more = stuck or pipeline.pair in self._communicators.left_behind
                if pipeline.stream is not None and not (may_get_more or is_busy(pipeline.stream.ptr)):
                    self._device.recycle_stream(pipeline.stream)


def _is_stuck(device: Device) -> bool:
    return device.ordinal in _overdue and bool(_overdue[device.ordinal]._running)


def _retire(op_id: int, reference: "weakref.ref[GpuOperation]") -> int:
    if (operation := reference()) is not None:
        operation.retire()
    return op_id
