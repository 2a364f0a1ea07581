"""Runs a backend for one group, under the engine's ordering, checks and deadlines.

The engine matches each call across ranks and sends it, as a job, to a port of the backend's. A thread runs it there and
releases it. Only then can the call end, and it succeeds once the peers have released theirs.
"""

import collections
import importlib.metadata
import logging
import threading
import time
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _engine
from .._base.values import name_ranks
from .._engine.codes import READY
from .._model.arrays import Array
from .._model.spec import VARIES, Spec
from .._runtime.communicator import Mesh
from .._runtime.forming import WORLD
from .._store.protocol import ProtocolError, decode, encode
from ..backend import Backend
from ..errors import DeviceError

log = logging.getLogger("aiocoll")

ENTRY_POINTS = "aiocoll.backends"
ABORT_PATIENCE = 5.0


class Nccl(Backend):
    """Stands for the built-in GPU backend, which has a way of its own to run calls."""

    name = "nccl"


def find_backend(backend: Any) -> Backend | None:
    """The backend that `backend=` names; None for the built-in choice."""
    if isinstance(backend, str):
        name = backend.strip().lower()
        if name in ("cpu", "auto"):
            return None
        if name == "nccl":
            return Nccl()
        known = {entry.name.lower(): entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}
        if name not in known:
            raise ValueError(f"no backend is named {backend!r}; there are {', '.join(['cpu', 'nccl', *known])}")
        backend = known[name].load()
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"backend must be a name or an aiocoll.backend.Backend, not {type(backend).__name__}")
    return backend


class GroupContext:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.rank, self.size, self.device = mesh.rank, mesh.size, mesh.node.options.device

    def exchange(self, value: Any, *, topic: str = "", ranks: Sequence[int] | None = None) -> list[Any]:
        mesh = self._mesh
        if ranks is not None and self.rank not in ranks:
            raise ValueError(f"rank {self.rank} is not among {name_ranks(ranks)}")
        try:  # here, so that it fails in the sender, and so that the sender's own value comes back as the others' do
            value = decode(encode(value))
        except ProtocolError:
            raise TypeError("exchange() takes plain msgpack values, and a tuple cannot be a dict's key there") from None

        async def swap() -> list[Any]:
            if ranks is None and mesh.name == WORLD:
                store, name = mesh.node.venue.store, f"aiocoll/{mesh.id}/{topic}"
                return await store._gather(name, self.rank, self.size, value, None)
            # The rank that hosts the store may take no part, and so may have left.
            label = mesh.next_label(f"backend {topic} {None if ranks is None else list(ranks)} ")
            return await mesh.exchange(label, value, ranks)

        return mesh.node.thread.submit(mesh.unless_broken(swap())).result()


class Job:
    """One call for a backend. The engine matches it, swapping `source` into `target`, and sends it to `port`.

    Only the call in flight owns its job, so that no thread of a backend's keeps the arrays after the call has ended.
    """

    error: Exception | None = None  # for the rank at fault, in place of the group's
    source: Any = None
    target: Any = None

    def __init__(
        self, port: _engine.Port, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool
    ) -> None:
        self.port, self.spec, self._snapshot = port, spec, snapshot
        self.inputs, self.outputs = inputs, outputs
        self.device = arrays[0].device if (arrays := inputs or outputs) else None
        if spec.name == "all_to_all" and VARIES in spec.forms[0].shape:
            self.source = np.array(spec.counts, np.int64)
            self.target = np.empty_like(self.source)

    def matches(self) -> bool:
        return self.target is None or tuple(self.target) == self.spec.recv_counts

    def run(self, backend: Backend) -> None:
        spec, inputs, outputs = self.spec, self.inputs, self.outputs
        method = getattr(backend, spec.name)
        if self._snapshot:
            inputs = [Array(None, array.data.copy(), array.dtype, array.device) for array in inputs]
        if spec.name == "all_reduce":
            for source, target in zip(inputs or outputs, outputs, strict=True):
                method(source, target, spec.op)
            return
        options = [value for value in (spec.root, spec.op) if value is not None]
        if spec.counts is None:
            for array in inputs or outputs:
                method(array, *options or [spec.peer])
        else:
            counts = [[rows * spec.row for rows in each] for each in (spec.counts, spec.recv_counts) if each]
            method(inputs[0] if inputs else None, outputs[0] if outputs else None, *counts, *options)


def ready_jobs(port: _engine.Port, wait: float) -> list[tuple["weakref.ref[Any]", int]]:
    """The jobs that have come, each with its op."""
    return [(job, op) for job, op, kind, _, _ in port.take(wait) if kind == READY]


class Offload:
    """What is common to a user's backend and to NCCL's."""

    ordered = False  # whether its calls go to a GPU's launch order, and may overlap

    def __init__(self, name: str, mesh: Mesh) -> None:
        self.name, self._mesh = name, mesh
        self._lock = threading.RLock()  # guards the two below
        self._changed = threading.Condition(self._lock)
        self._running = 0
        self.broken = mesh.broken  # or closed: no call reaches the backend any more
        self._to_self: dict[int, collections.deque[list[Any]]] = {}  # copies of what this rank sent itself, by tag

    def job(self, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool) -> Job:
        """In the caller's thread. Raises if the backend refuses the call."""
        try:
            return self._job(spec, inputs, outputs, snapshot, orders_streams)
        except DeviceError as error:  # unlike a bad argument it will not pass, so the others must not wait
            self._mesh.abort(f"it raised DeviceError: {error}")
            raise

    def connect(self) -> None:
        """Blocks. The group's `close` does not free the backend under it."""
        if not self._enter():
            raise self._mesh.error() if self._mesh.core.fault() else RuntimeError("the group is closed")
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
            self._mesh.core.reject(op)
        return self._enter()

    def _enter(self) -> bool:
        with self._lock:
            allowed = not self.broken and self._mesh.core.working()  # the engine knows first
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
        if spec.peer != self._mesh.rank:
            job.run(backend)
            return None
        # One thread runs all messages to oneself, and the engine hands over each send before its receive.
        waiting = self._to_self.setdefault(spec.tag, collections.deque())
        if spec.name == "send":
            waiting.append([array.data.copy() for array in job.inputs])
            return None
        copies = waiting.popleft()
        if not waiting:
            del self._to_self[spec.tag]
        for array, data in zip(job.outputs, copies, strict=True):
            array.data[...] = data
        return copies

    def _fail(self, job: Job, error: BaseException) -> None:
        mesh, text = self._mesh, f"{type(error).__name__}: {error}"
        if mesh.core.working():
            if isinstance(error, DeviceError):
                job.error = DeviceError(*error.args)
            elif job.device is not None:
                job.error = DeviceError(f"rank {mesh.rank}: {job.spec.name} failed on CUDA device {job.device}: {text}")
            else:  # the Work's error cannot carry the traceback, which leads to the arrays
                trace = "".join(traceback.format_exception(error))
                log.error("rank %d: the backend %r failed\n%s", mesh.rank, self.name, trace)
            mesh.abort(f"its backend {self.name!r} raised {text}")
        traceback.clear_frames(error.__traceback__)
