"""Runs one group's GPU calls: on its device's launcher, with a stream for each communicator."""

import asyncio
import collections
import contextlib
import logging
import time
import weakref
from typing import Any, NamedTuple

from .. import _engine
from .._backends.executor import GroupContext, Job, Offload
from .._engine.codes import Cause
from .._model.arrays import Array, producer_stream
from .._model.cuda import check, current_ordinal, is_busy
from .._model.spec import Spec
from .._runtime.communicator import Mesh
from ..errors import DeviceError
from .communicators import Communicators, Pair, refuse_shared_gpu
from .device import Device
from .job import GpuJob
from .launch import Launch, direct_call
from .launcher import Launcher, join_launcher, leave_launcher
from .poison import Spoiler

log = logging.getLogger("aiocoll")

ALARM_PATIENCE = 1.0
DRAIN_CHECK = 0.002


class _InFlight(NamedTuple):
    op: int
    job: "weakref.ref[GpuJob]"
    event: Any


class _Lane:
    """The calls in flight on one communicator. Only the launcher changes it."""

    def __init__(self, offload: "NcclOffload", pair: Pair) -> None:
        self.pair, self._offload = pair, offload
        self.stream: Any = None
        self.calls: collections.deque[_InFlight] = collections.deque()
        self.events: list[int] = []

    def launch(self, job: GpuJob, op: int) -> None:
        self._offload.launch(self, job, op)

    def advance(self, finished: int, error: int) -> None:
        self._offload.advance(self, finished, error)

    def jobs(self) -> list[GpuJob]:
        """From any thread."""
        return [job for call in self.calls.copy() if (job := call.job()) is not None]


class NcclOffload(Offload):
    ordered = True

    _device: Device
    _launcher: Launcher

    def __init__(self, mesh: Mesh) -> None:
        super().__init__("nccl", mesh)
        context = GroupContext(mesh)
        self._default = current_ordinal() if context.device is None else context.device
        self._communicators = Communicators(context)
        self._lanes: dict[Pair, _Lane] = {}
        self._spoiler: Spoiler | None = None
        self._bound = self._spoiled = False

    def _bind(self, ordinal: int) -> None:
        """The first device that the group needs is its device for good."""
        mesh, device = self._mesh, Device(ordinal, self._mesh.rank)
        with self._lock:
            if self._bound or self.broken:
                return
            self._device, self._launcher = device, join_launcher(ordinal, mesh.id, mesh.rank)
            self._bound = True
        # Ranks in one process would wait for each other on the one launcher, and so never compare their GPUs.
        sharing = [rank for group_id, rank in self._launcher.ranks.copy() if group_id == mesh.id]
        refuse_shared_gpu(sharing, [tuple(device.place())] * len(sharing))

    def _connect(self) -> None:
        self._bind(self._default)
        if self._bound:
            with self._device.current:
                self._communicators.get(self._device, None)

    def _job(self, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool) -> Job:
        producers = []
        for array in inputs + outputs:
            if not array.data.dtype.isnative:
                raise TypeError("an array on a GPU must be in this machine's byte order")
            if (stream := producer_stream(array)) is not None:
                producers.append(stream)
        ordinal = (inputs or outputs)[0].device
        assert ordinal is not None
        if not self._bound and not self.broken:
            self._bind(ordinal)
        if self.broken:  # the engine will fail it
            return Job(_engine.Port(), spec, inputs, outputs, snapshot)
        device = self._device
        if device.ordinal != ordinal:
            raise DeviceError(
                f"rank {self._mesh.rank} gave {spec.name} an array on CUDA device {ordinal}, but uses device "
                f"{device.ordinal} in this group. Move the array there, or make a group for each device."
            )
        job, pair = GpuJob(self._launcher.port, spec, inputs, outputs, snapshot), spec.pair(self._mesh.rank)
        job.gpu = device
        job.lane = self._lanes.get(pair) or self._lanes.setdefault(pair, _Lane(self, pair))
        if orders_streams:  # not after CuPy's stream too: that is the default one, which a side stream is to overlap
            job.orders_streams, job.streams = True, {device.torch_stream()}
        else:
            job.cupy_stream = device.cupy.cuda.get_current_stream(ordinal)
            job.streams = {job.cupy_stream.ptr, *device.torch_streams(), *producers}
        job.marks = device.mark(job.streams)
        return job

    def launch(self, lane: _Lane, job: GpuJob, op: int) -> None:
        if not self._admit(job, op):
            return
        try:
            self._enqueue(lane, job)
            lane.calls.append(_InFlight(op, weakref.ref(job), job.finish))
            lane.events.append(job.finish.ptr)
            job.launched = True
        except BaseException as error:  # the call then ends once the group has been aborted
            self._fail(job, error)
        finally:
            self._leave()
        if job.on_launch is not None:
            job.on_launch()

    def _enqueue(self, lane: _Lane, job: GpuJob) -> None:
        device, mesh = self._device, self._mesh
        cupy, guarded = device.cupy, job.orders_streams and mesh.size > 1
        if guarded and self._spoiler is None:
            self._spoiler = Spoiler(cupy)
            mesh.core.flag_faults_at(self._spoiler.alarm)
        if lane.stream is None:
            if lane.pair is None:  # even if this rank has nothing to move, since making it takes every rank
                self._communicators.get(device, None)
            # It does not wait for the default stream, and goes ahead of kernels that fill the GPU: peers wait for it.
            lane.stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        stream = lane.stream
        for mark in job.marks:
            stream.wait_event(mark)
        if call := direct_call(job, mesh.size):
            self._communicators.get(device, None).enqueue([call], stream.ptr)
        else:
            with stream:
                launch = Launch(device, mesh.rank, mesh.size, self._communicators, lane.pair, stream.ptr)
                self._perform(job, launch)
                launch.flush()
        if guarded and self._spoiler is not None:
            with stream:
                for output in job.outputs:
                    self._spoiler.guard(output)
        (event := device.event()).record(stream)
        job.finish = event

    def advance(self, lane: _Lane, finished: int, error: int) -> None:
        """Confirm the calls whose kernels have run, all at once."""
        try:
            check(error, "running a call")
            self._communicators.verify(lane.pair)
        except Exception as raised:
            if (job := lane.calls[0].job()) is not None:
                self._fail(job, raised)
            job, finished = None, len(lane.calls) if error else finished  # after CUDA's error, nothing runs any more
        if self._spoiler is not None and not self._mesh.core.working():
            self._spoiled |= any(job.followed for job in lane.jobs())
        ops = [self._retire(lane.calls.popleft()) for _ in range(finished)]
        del lane.events[:finished]
        if ops:
            self._mesh.core.release(ops)

    def _retire(self, call: _InFlight) -> int:
        if (job := call.job()) is not None:
            job.finish = None
            self._device.spare_events += job.marks
        self._device.spare_events.append(call.event)
        return call.op

    def _in_flight(self) -> list[GpuJob]:
        return [job for lane in list(self._lanes.values()) for job in lane.jobs()]

    def _log_delay(self) -> None:
        """The engines see only that every rank has called. Whose GPU is late, only that rank knows."""
        if self._mesh.fault().cause not in (Cause.TIMEOUT, Cause.CANCEL):
            return
        oldest = [jobs[0] for lane in list(self._lanes.values()) if (jobs := lane.jobs())]
        if late := next((job for job in oldest if job.is_behind_caller()), None):
            log.error(
                'rank %d: its GPU had not begun %s in group "%s": kernels queued before that call were still running',
                self._mesh.rank,
                late.spec.name,
                self._mesh.name,
            )

    def _log_spoiling(self) -> None:
        if self._spoiler is not None and (any(job.followed for job in self._in_flight()) or self._spoiled):
            log.error(
                "rank %d: the group broke during a GPU call whose wait() had returned. Its output is now NaN (-1 in "
                "integers), and the group's next call raises. The cause: %s",
                self._mesh.rank,
                self._mesh.error(),
            )

    def _abort(self) -> None:
        try:
            self._log_delay()
            self._log_spoiling()
        finally:  # even if a log handler fails
            if self._spoiler is not None:
                self._await_alarms()
            self._communicators.abort()

    def _await_alarms(self) -> None:
        """An aborted kernel feeds its peers, so their engines must first have heard of the fault, and raised theirs."""
        mesh = self._mesh

        async def meet() -> None:
            mesh.tell("alarm raised", None)
            await asyncio.wait_for(mesh.collect("alarm raised"), ALARM_PATIENCE)

        with contextlib.suppress(Exception):
            mesh.node.thread.submit(meet()).result()

    def _becomes_idle(self, deadline: float) -> bool:
        if not super()._becomes_idle(deadline):
            return False
        if not self._bound:
            return True
        with self._device.current:
            for lane in list(self._lanes.values()):
                while lane.stream is not None and is_busy(lane.stream.ptr):
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(DRAIN_CHECK)
        return True

    def _leave_running(self) -> None:
        """A launched kernel cannot be taken back, but what the caller does next with its arrays can go after it."""
        if not (jobs := self._in_flight()):
            return super()._leave_running()
        for job in jobs:
            for stream in job.streams:
                job.go_before(stream)
        log.error(
            "rank %d: its GPU is still busy, so an aborted call has yet to run, and may then write to its arrays. Use "
            "them on the stream that was current at the call, which waits for that, or synchronise the device first.",
            self._mesh.rank,
        )

    def _close(self, stuck: bool) -> None:
        if not self._bound:
            return
        # Not destroy, which waits for the host's other ranks. The peers have confirmed every call, so nothing is lost.
        self._communicators.abort()
        leave_launcher(self._device.ordinal, self._mesh.id, self._mesh.rank)
        lanes, self._lanes = self._lanes, {}
        with self._device.current:
            for lane in lanes.values():
                if lane.stream is not None:  # the pool would keep its scratch memory for a stream that is gone
                    self._device.cupy.get_default_memory_pool().free_all_blocks(lane.stream)
