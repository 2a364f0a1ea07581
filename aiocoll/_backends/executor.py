"""Runs a backend for one group, under the engine's ordering, checks and deadlines.

The engine matches each call across ranks and sends it, as an operation, to an event queue of the backend's. A thread
runs it there and releases it. Only then can the call end, and it succeeds once the peers have released theirs.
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
from .._model.arrays import Array, as_array
from .._model.collectives import SEND
from .._model.spec import Spec
from .._plans.algorithms.hosts import Hosts
from .._plans.program import Program
from ..backend import Backend, Context
from ..errors import DeviceError
from .operation import OnSpoiled, Operation

ABORT_TIMEOUT = 5.0


class ExecutorContext(NamedTuple):
    """All that an executor knows of its group."""

    group_id: str
    core: _engine.Group
    faults: Faults
    shared: Context  # the part that a user's backend sees too
    encrypts_between_machines: bool
    newcomers: frozenset[int]  # the ranks that had committed no step of an elastic job when the group formed
    meet: Callable[[str, float], None]  # waits so long for the living ranks to reach a topic, on a broken group too
    hosts: Hosts  # the ranks that share memory


class BackendChoice(NamedTuple):
    """What `backend=` has chosen."""

    make_executor: Callable[[ExecutorContext], "Executor"]
    takes_cpu_arrays: bool  # which the engine otherwise moves itself
    connects_at_once: bool  # as each group forms, and not at its first call


class Executor:
    """Runs one group's operations on a backend: a user's, or NCCL."""

    orders_messages = False  # whether they too take a place in its launch order, as all collectives do
    compresses = False  # whether its backend has `compressed_all_reduce`

    def __init__(self, name: str, context: ExecutorContext) -> None:
        self.name, self._context, self._core, self._faults = name, context, context.core, context.faults
        self._rank, self._size = context.shared.rank, context.shared.size
        self._lock = threading.RLock()  # guards the two below
        self._changed = threading.Condition(self._lock)
        self._running = 0
        self.broken = context.faults.found()  # or closed: no call reaches the backend any more
        self._to_self: dict[int, collections.deque[list[Any]]] = {}  # copies of what this rank sent itself, by tag

    def prepare(
        self, program: Program, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool
    ) -> Operation:
        """Make a call's operation, in the caller's thread. Raises if the backend refuses it."""
        try:
            return self._prepare(program, inputs, outputs, snapshot, orders_streams)
        except DeviceError as error:  # unlike a bad argument it will not pass, so the others must not wait
            self._faults.abort(f"it raised DeviceError: {error}")
            raise

    def prepare_again(
        self, program: Program, arrays: list[Any], inputs: int, addresses: list[int], orders_streams: bool
    ) -> Operation:
        """As `prepare`, for a call like one that has passed its checks.

        The first `inputs` of the caller's `arrays` are only read, and none overlaps another.
        """
        viewed = [as_array(x, "x") for x in arrays]
        return self.prepare(program, viewed[:inputs], viewed[inputs:], False, orders_streams)

    def connect(self) -> None:
        """Meet the peers' backends, and block until that is done. Closing the group waits for it."""
        if not self._enter():
            raise self._faults.error() if self._faults.found() else RuntimeError("the group is closed")
        try:
            self._connect()
        finally:
            self._leave()

    def abort(self) -> None:
        """Stop what is running, and wait for that. The engine has already failed the calls, so none can succeed."""
        with self._lock:
            self.broken = True
        deadline = time.monotonic() + ABORT_TIMEOUT
        aborting = threading.Thread(target=self._abort_and_log, name="aiocoll-abort", daemon=True)
        aborting.start()
        aborting.join(ABORT_TIMEOUT)
        if not self._becomes_idle(deadline):
            self._leave_running()

    def until_peers_are_warned(self) -> None:
        """Once the group has broken, wait until no peer's program can take what a call in flight gives it as good."""

    def launch_graph(
        self, program: Program, launch: Callable[[], None], stream: int, on_spoiled: OnSpoiled | None
    ) -> Operation | None:
        """Launch a CUDA graph that holds its calls, unless it is broken, and return an operation to end with it."""
        raise NotImplementedError

    def close(self) -> None:
        """Free the backend, once the engine has ended every call. It may block."""
        with self._lock:
            self.broken = True
            self._to_self.clear()
            stuck = bool(self._running)
        self._close(stuck)

    def _prepare(
        self, program: Program, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool
    ) -> Operation:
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
        """Log that calls are about to end, although the backend has not let go of them."""
        log.error("the backend %r ignores abort(), and may still write to the arrays of its call", self.name)

    def _becomes_idle(self, deadline: float) -> bool:
        with self._lock:
            return self._changed.wait_for(lambda: not self._running, deadline - time.monotonic())

    def _admit(self, operation: Operation, op_id: int) -> bool:
        """Whether the operation is to run, after which its thread must `_leave`."""
        if not operation.matches():
            self._core.reject(op_id)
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

    def _perform(self, operation: Operation, backend: Backend) -> object:
        """Run an operation, and return what must stay alive while a device may still read it."""
        spec = operation.spec
        if spec.peer != self._rank:
            operation.run(backend)
            return None
        # One thread runs all messages to oneself, and the engine hands over each send before its receive.
        waiting = self._to_self.setdefault(spec.tag, collections.deque())
        if spec.collective is SEND:
            waiting.append([array.data.copy() for array in operation.inputs])
            return None
        copies = waiting.popleft()
        if not waiting:
            del self._to_self[spec.tag]
        for array, data in zip(operation.outputs, copies, strict=True):
            array.data[...] = data
        return copies

    def _fail(self, operation: Operation, error: BaseException) -> None:
        text = f"{type(error).__name__}: {error}"
        if self._core.working():
            if isinstance(error, DeviceError):
                operation.blame(DeviceError(*error.args))
            elif operation.device is not None:
                operation.blame(
                    DeviceError(
                        f"rank {self._rank}: {operation.spec.name} failed on CUDA device {operation.device}: {text}"
                    )
                )
            else:  # the Work's error cannot carry the traceback, which leads to the arrays
                trace = "".join(traceback.format_exception(error))
                log.error("rank %d: the backend %r failed\n%s", self._rank, self.name, trace)
            self._faults.abort(f"its backend {self.name!r} raised {text}")
        traceback.clear_frames(error.__traceback__)
