"""Runs a backend for one group, under the engine's ordering, checks and deadlines.

The engine matches each call across ranks and sends it, as a job, to an event queue of the backend's. A thread runs it
there and releases it. Only then can the call end, and it succeeds once the peers have released theirs.
"""

import collections
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _engine
from .._base import log
from .._diagnostics.faults import Faults
from .._model.arrays import Array
from .._model.collectives import SEND
from .._model.spec import Spec
from ..backend import Backend, Context
from ..errors import DeviceError
from .job import Job

ABORT_PATIENCE = 5.0


class ExecutorContext(NamedTuple):
    """All that an executor knows of its group."""

    group_id: str
    core: _engine.Group
    faults: Faults
    shared: Context  # the part that a user's backend sees too
    meet: Callable[[str, float], None]  # waits so long for the living ranks to reach a topic, on a broken group too


class Executor:
    """What is common to a user's backend and to NCCL's."""

    ordered = False  # whether its calls go to a GPU's launch order, and may overlap

    def __init__(self, name: str, context: ExecutorContext) -> None:
        self.name, self._context, self._core, self._faults = name, context, context.core, context.faults
        self._rank, self._size = context.shared.rank, context.shared.size
        self._lock = threading.RLock()  # guards the two below
        self._changed = threading.Condition(self._lock)
        self._running = 0
        self.broken = context.faults.found()  # or closed: no call reaches the backend any more
        self._to_self: dict[int, collections.deque[list[Any]]] = {}  # copies of what this rank sent itself, by tag

    def job(self, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool) -> Job:
        """In the caller's thread. Raises if the backend refuses the call."""
        try:
            return self._job(spec, inputs, outputs, snapshot, orders_streams)
        except DeviceError as error:  # unlike a bad argument it will not pass, so the others must not wait
            self._faults.abort(f"it raised DeviceError: {error}")
            raise

    def connect(self) -> None:
        """Blocks. The group's `close` does not free the backend under it."""
        if not self._enter():
            raise self._faults.error() if self._faults.found() else RuntimeError("the group is closed")
        try:
            self._connect()
        finally:
            self._leave()

    def abort(self) -> None:
        """Blocks. The engine has already failed the calls, so what the backend then reports cannot pass for success."""
        with self._lock:
            self.broken = True
        deadline = time.monotonic() + ABORT_PATIENCE
        aborting = threading.Thread(target=self._abort_and_log, name="aiocoll-abort", daemon=True)
        aborting.start()
        aborting.join(ABORT_PATIENCE)
        if not self._becomes_idle(deadline):
            self._leave_running()

    def close(self) -> None:
        """Blocks. The engine has ended every call."""
        with self._lock:
            self.broken = True
            self._to_self.clear()
            stuck = bool(self._running)
        self._close(stuck)

    def _job(self, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool) -> Job:
        raise NotImplementedError

    def _connect(self) -> None:
        raise NotImplementedError

    def _abort(self) -> None:
        raise NotImplementedError

    def _close(self, stuck: bool) -> None:
        raise NotImplementedError

    def _check_support(self, backend: object, spec: Spec) -> None:
        method = getattr(backend, spec.name, None)
        if getattr(method, "__func__", method) is getattr(Backend, spec.name, None):
            raise NotImplementedError(f"{spec.name} is unsupported by the backend {self.name!r}")

    def _abort_and_log(self) -> None:
        try:
            self._abort()
        except Exception:
            log.exception("the backend %r failed to abort", self.name)

    def _leave_running(self) -> None:
        """Its calls are about to end, although the backend has not let go of them."""
        log.error("the backend %r ignores abort(), and may still write to the arrays of its call", self.name)

    def _becomes_idle(self, deadline: float) -> bool:
        with self._lock:
            return self._changed.wait_for(lambda: not self._running, deadline - time.monotonic())

    def _admit(self, job: Job, op: int) -> bool:
        """Whether the job is to run, after which its thread must `_leave`."""
        if not job.matches():
            self._core.reject(op)
        return self._enter()

    def _enter(self) -> bool:
        with self._lock:
            allowed = not self.broken and self._core.working()  # the engine knows first
            self._running += allowed
            return allowed

    def _leave(self) -> None:
        with self._lock:
            self._running -= 1
            if self.broken:
                self._changed.notify_all()

    def _perform(self, job: Job, backend: Backend) -> object:
        """Returns what must stay alive while a device may still read it."""
        spec = job.spec
        if spec.peer != self._rank:
            job.run(backend)
            return None
        # One thread runs all messages to oneself, and the engine hands over each send before its receive.
        waiting = self._to_self.setdefault(spec.tag, collections.deque())
        if spec.collective is SEND:
            waiting.append([array.data.copy() for array in job.inputs])
            return None
        copies = waiting.popleft()
        if not waiting:
            del self._to_self[spec.tag]
        for array, data in zip(job.outputs, copies, strict=True):
            array.data[...] = data
        return copies

    def _fail(self, job: Job, error: BaseException) -> None:
        text = f"{type(error).__name__}: {error}"
        if self._core.working():
            if isinstance(error, DeviceError):
                job.blame(DeviceError(*error.args))
            elif job.device is not None:
                job.blame(DeviceError(f"rank {self._rank}: {job.spec.name} failed on CUDA device {job.device}: {text}"))
            else:  # the Work's error cannot carry the traceback, which leads to the arrays
                trace = "".join(traceback.format_exception(error))
                log.error("rank %d: the backend %r failed\n%s", self._rank, self.name, trace)
            self._faults.abort(f"its backend {self.name!r} raised {text}")
        traceback.clear_frames(error.__traceback__)
