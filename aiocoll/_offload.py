"""Runs a backend's blocking methods for one group, under the engine's ordering, checks and deadlines.

The engine matches each call across ranks and then holds it. A lane, which is a thread, runs the backend's part and
releases it; it ends once the peers have released theirs. That end reaches the caller through the lane too, and so
never while the backend still runs the call.
"""

import collections
import contextlib
import copy
import importlib.metadata
import logging
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ._arrays import Array, import_cupy
from ._control.formation import WORLD
from ._control.mesh import Mesh
from ._control.store_protocol import ProtocolError, decode, encode
from ._cpu import _engine
from ._cpu.codes import DONE, FAILED, READY
from ._pins import pin
from ._spec import VARIES, Spec
from ._values import name_ranks
from .backend import Backend
from .errors import DeviceError

log = logging.getLogger("aiocoll")

ENTRY_POINTS = "aiocoll.backends"
ABORT_PATIENCE = 5.0


def find_backend(backend: Any) -> Backend | None:
    """The backend that `backend=` names; None for the built-in choice."""
    if isinstance(backend, str):
        name = backend.strip().lower()
        if name in ("cpu", "auto"):
            return None
        if name == "nccl":
            from ._nccl import NcclBackend

            return NcclBackend()
        known = {entry.name.lower(): entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}
        if name not in known:
            raise ValueError(f"no backend is named {backend!r}; there are {', '.join(['cpu', 'nccl', *known])}")
        backend = known[name].load()
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"backend must be a name or an aiocoll.backend.Backend, not {type(backend).__name__}")
    return backend


class _Context:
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
    """One call for a backend. `source` and `target` are what the engine moves meanwhile."""

    deliver: Callable[[int, Any], object]

    def __init__(
        self,
        port: _engine.Port,
        spec: Spec,
        inputs: list[Array],
        outputs: list[Array],
        snapshot: bool,
        scope: AbstractContextManager[Any],
    ) -> None:
        self.port, self.spec, self._snapshot, self.scope = port, spec, snapshot, scope
        self.inputs, self.outputs = inputs, outputs
        self.device = next((array.device for array in inputs or outputs), None)
        self.error: Exception | None = None
        self._pins = pin(inputs, outputs)
        self.source = self.target = None
        if spec.name == "all_to_all" and VARIES in spec.forms[0].shape:
            self.source = np.array(spec.counts, np.int64)
            self.target = np.empty_like(self.source)

    def matches(self) -> bool:
        return self.target is None or tuple(self.target) == self.spec.recv_counts

    def run(self, backend: Backend) -> None:
        spec, inputs, outputs = self.spec, self.inputs, self.outputs
        method = getattr(backend, spec.name)
        options = [value for value in (spec.root, spec.op) if value is not None]
        if self._snapshot:
            inputs = [Array(None, array.data.copy(), array.dtype, array.device) for array in inputs]
        if spec.name == "all_reduce":
            for source, target in zip(inputs or outputs, outputs, strict=True):
                method(source, target, spec.op)
        elif spec.counts is None:
            for array in inputs or outputs:
                method(array, *options or [spec.peer])
        else:
            counts = [[rows * spec.row for rows in each] for each in (spec.counts, spec.recv_counts) if each]
            method(inputs[0] if inputs else None, outputs[0] if outputs else None, *counts, *options)

    def end(self, kind: int, detail: Any) -> None:
        self.inputs = self.outputs = []
        self.scope = contextlib.nullcontext()
        if self._pins and (moved := self._pins.release()) and kind == DONE:
            kind, detail = FAILED, moved
        self.deliver(kind, self.error or detail)


class Offload:
    def __init__(self, backend: Backend, mesh: Mesh) -> None:
        self.backend, self._mesh = copy.copy(backend), mesh
        self.backend.context = _Context(mesh)
        self.backend.open()
        self._lanes: dict[tuple[str, int] | None, tuple[_engine.Port, threading.Thread]] = {}
        self._connected = self._stopping = False
        self._changed = threading.Condition()  # guards the lanes, and all below
        self._running = 0
        self._to_self: dict[int, collections.deque[list[Any]]] = {}  # copies of what this rank sent itself, by tag
        self.broken = mesh.broken  # or closed: no call reaches the backend any more

    def job(self, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool) -> Job:
        """Raises if the backend refuses the call."""
        backend = self.backend
        if getattr(getattr(backend, spec.name), "__func__", None) is getattr(Backend, spec.name):
            raise NotImplementedError(f"{spec.name} is unsupported by the backend {backend.name!r}")
        try:
            if any(array.device is not None for array in inputs or outputs):
                import_cupy()
            scope = contextlib.nullcontext() if self.broken else backend.prepare(spec.name, inputs + outputs, spec.op)
        except DeviceError as error:  # unlike a bad argument it will not pass, so the others must not wait
            self._mesh.abort(f"it raised DeviceError: {error}")
            raise
        port = self._lane((spec.name, spec.peer) if spec.peer >= 0 else None)
        return Job(port, spec, inputs, outputs, snapshot, scope)

    def connect(self) -> None:
        """Blocks. The group's `close` does not free the backend under it."""
        if not self._enter():
            raise self._mesh.error() if self._mesh.core.fault() else RuntimeError("the group is closed")
        try:
            self._connect()
        finally:
            self._leave()

    def _connect(self) -> None:
        if not self._connected:
            self.backend.connect()
            self._connected = True

    def _lane(self, key: tuple[str, int] | None) -> _engine.Port:
        with self._changed:
            if key not in self._lanes:
                port = _engine.Port()
                if self.broken:
                    return port
                thread = threading.Thread(target=self._serve, args=(port,), name="aiocoll-lane", daemon=True)
                thread.start()
                self._lanes[key] = port, thread
            return self._lanes[key][0]

    def _serve(self, port: _engine.Port) -> None:
        _engine.reset_float_mode()  # a backend that computes on the CPU must give every rank the same bits too
        ready: collections.deque[tuple[Job, int]] = collections.deque()
        while not self._stopping:
            ready += _deliver_ends(port, 0 if ready else 3600.0)
            if ready:
                self._attend(*ready.popleft())
        _deliver_ends(port, 0)

    def _attend(self, job: Job, op: int) -> None:
        if not job.matches():
            self._mesh.core.reject(op)
        elif self._enter():
            try:
                self._run(job)
            except BaseException as error:
                self._fail(job, error)
            finally:
                self._leave()
            self._mesh.core.release(op)  # which does nothing on a broken group

    def _enter(self) -> bool:
        with self._changed:
            # The engine knows first, and the calls that it has failed may have been given back already.
            allowed = not self.broken and self._mesh.core.fault() is None
            self._running += allowed
            return allowed

    def _leave(self) -> None:
        with self._changed:
            self._running -= 1
            self._changed.notify_all()

    def _run(self, job: Job) -> None:
        spec, copies = job.spec, None
        if spec.peer < 0:
            self._connect()
        with job.scope:
            try:
                if spec.peer != self._mesh.rank:
                    job.run(self.backend)
                elif spec.name == "send":
                    copies = [array.data.copy() for array in job.inputs]
                else:
                    kept = self._from_self(spec.tag)  # alive until the scope has ended
                    for array, data in zip(job.outputs, kept, strict=False):
                        array.data[...] = data
            except BaseException as error:
                self._fail(job, error)  # now, for leaving the scope may wait for work that only abort() ends
        if copies is not None:
            with self._changed:
                self._to_self.setdefault(spec.tag, collections.deque()).append(copies)
                self._changed.notify_all()

    def _from_self(self, tag: int) -> list[Any]:
        """Nothing if the group breaks first."""
        with self._changed:
            self._changed.wait_for(lambda: tag in self._to_self or self.broken)
            if self.broken:
                return []
            waiting = self._to_self[tag]
            if len(waiting) == 1:
                del self._to_self[tag]
            return waiting.popleft()

    def _fail(self, job: Job, error: BaseException) -> None:
        mesh, text = self._mesh, f"{type(error).__name__}: {error}"
        if mesh.core.fault() is None:
            if isinstance(error, DeviceError):
                job.error = DeviceError(*error.args)
            elif job.device is not None:
                job.error = DeviceError(f"rank {mesh.rank}: {job.spec.name} failed on CUDA device {job.device}: {text}")
            else:  # the Work's error cannot carry the traceback, which leads to the arrays
                trace = "".join(traceback.format_exception(error))
                log.error("rank %d: the backend %r failed\n%s", mesh.rank, self.backend.name, trace)
            mesh.abort(f"its backend {self.backend.name!r} raised {text}")
        traceback.clear_frames(error.__traceback__)

    def abort(self) -> None:
        """Blocks. The engine has already failed the calls, so what the backend then reports cannot pass for success."""
        with self._changed:
            self.broken = True
            self._changed.notify_all()
        deadline = time.monotonic() + ABORT_PATIENCE
        aborting = threading.Thread(target=self._abort_backend, name="aiocoll-abort", daemon=True)
        aborting.start()
        aborting.join(ABORT_PATIENCE)
        with self._changed:
            if self._changed.wait_for(lambda: not self._running, deadline - time.monotonic()):
                return
        log.error("the backend %r ignores abort(), and may still write to the arrays of its call", self.backend.name)
        for port, _ in list(self._lanes.values()):
            _deliver_ends(port, 0)

    def _abort_backend(self) -> None:
        try:
            self.backend.abort()
        except Exception:
            log.exception("the backend %r failed to abort", self.backend.name)

    def close(self) -> None:
        """Blocks. The engine has ended every call."""
        with self._changed:
            self.broken = self._stopping = True
            self._to_self.clear()
            stuck = self._running
        for port, _ in self._lanes.values():
            port.interrupt()
        if not stuck:
            for _, thread in self._lanes.values():
                thread.join()
            self.backend.close()


def _deliver_ends(port: _engine.Port, wait: float) -> list[tuple[Job, int]]:
    """Returns the calls that are ready to run."""
    ready = []
    for job, op, kind, _, detail in port.take(wait):
        if kind == READY:
            ready.append((job, op))
        else:
            job.end(kind, detail)
    return ready
