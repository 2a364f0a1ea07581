"""Runs a backend's blocking methods for one group, under the engine's ordering, checks and deadlines.

The engine matches each call across ranks and then holds it. A lane, which is a thread, runs the backend's part and
releases it. A call's end reaches the caller through its lane too, and so never while the backend still runs it.
"""

import copy
import importlib.metadata
import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ._arrays import Array
from ._control.mesh import Mesh
from ._cpu import _engine
from ._cpu.codes import READY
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
        mesh, ranks = self._mesh, list(range(self.size) if ranks is None else ranks)
        if self.rank not in ranks:
            raise ValueError(f"rank {self.rank} is not among {name_ranks(ranks)}")
        name = f"aiocoll/{mesh.id}/{topic}/{hash(tuple(ranks))}"
        gather = mesh.node.venue.store._gather(name, ranks.index(self.rank), len(ranks), value, None)
        return mesh.node.thread.submit(mesh.unless_broken(gather)).result()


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
        self.port, self._spec, self._snapshot, self._scope = port, spec, snapshot, scope
        self._inputs, self._outputs = inputs, outputs
        self.error: Exception | None = None
        self.source = self.target = None
        if spec.name == "all_to_all" and VARIES in spec.forms[0].shape:
            self.source = np.array(spec.counts, np.int64)
            self.target = np.empty_like(self.source)

    def matches(self) -> bool:
        return self.target is None or tuple(self.target) == self._spec.recv_counts

    def run(self, backend: Backend) -> None:
        spec, inputs, outputs = self._spec, self._inputs, self._outputs
        method = getattr(backend, spec.name)
        with self._scope:
            if self._snapshot:
                inputs = [Array(None, array.data.copy(), array.dtype, array.device) for array in inputs]
            if spec.name == "all_reduce":
                for source, target in zip(inputs or outputs, outputs, strict=True):
                    method(source, target, spec.op)
            elif spec.counts is None:
                options = [value for value in (spec.root, spec.op) if value is not None] or [spec.peer]
                for array in inputs or outputs:
                    method(array, *options)
            else:
                counts = [[rows * spec.row for rows in each] for each in (spec.counts, spec.recv_counts) if each]
                options = [value for value in (spec.root, spec.op) if value is not None]
                method(inputs[0] if inputs else None, outputs[0] if outputs else None, *counts, *options)

    def end(self, kind: int, detail: Any) -> None:
        self._inputs = self._outputs = []
        del self._scope
        self.deliver(kind, self.error or detail)


class Offload:
    def __init__(self, backend: Backend, mesh: Mesh) -> None:
        self.backend, self._mesh = copy.copy(backend), mesh
        self.backend.context = _Context(mesh)
        self.backend.open()
        self._lanes: dict[tuple[str, int] | None, tuple[_engine.Port, threading.Thread]] = {}
        self._lock = threading.Lock()
        self._connected = self._stopping = False
        self._idle = threading.Condition()
        self._running = 0
        self.broken = False

    def job(self, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool) -> Job:
        """Raises if the backend refuses the call."""
        backend = self.backend
        if getattr(type(backend), spec.name) is getattr(Backend, spec.name):
            raise NotImplementedError(f"{spec.name} is unsupported by the backend {backend.name!r}")
        if spec.peer == self._mesh.rank:
            raise ValueError(f"the backend {backend.name!r} cannot {spec.name} within one rank: copy the array instead")
        scope = backend.prepare(spec.name, inputs + outputs, spec.op)
        return Job(
            self._lane((spec.name, spec.peer) if spec.peer >= 0 else None), spec, inputs, outputs, snapshot, scope
        )

    def connect(self) -> None:
        if not self._connected:
            self.backend.connect()
            self._connected = True

    def _lane(self, key: tuple[str, int] | None) -> _engine.Port:
        with self._lock:
            if key not in self._lanes:
                port = _engine.Port()
                thread = threading.Thread(
                    target=self._serve, args=(port, key is None), name="aiocoll-lane", daemon=True
                )
                self._lanes[key] = port, thread
                thread.start()
            return self._lanes[key][0]

    def _serve(self, port: _engine.Port, collective: bool) -> None:
        while not self._stopping:
            self._take(port, collective, 3600.0)
        self._take(port, collective, 0)

    def _take(self, port: _engine.Port, collective: bool, wait: float) -> None:
        for job, op, kind, _, detail in port.take(wait):
            if kind != READY:
                job.end(kind, detail)
            elif not job.matches():
                self._mesh.core.reject(op)
            elif self._enter():
                try:
                    self._run(job, op, collective)
                finally:
                    with self._idle:
                        self._running -= 1
                        self._idle.notify_all()

    def _enter(self) -> bool:
        with self._idle:
            self._running += not self.broken
            return not self.broken

    def _run(self, job: Job, op: int, collective: bool) -> None:
        try:
            if collective:
                self.connect()
            job.run(self.backend)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, DeviceError) and self._mesh.core.fault() is None:
                job.error = DeviceError(*error.args)
            self._mesh.abort(f"its backend {self.backend.name!r} raised {type(error).__name__}: {error}")
        else:
            self._mesh.core.release(op)

    def abort(self) -> None:
        """Blocks. The engine has already failed the calls, so what the backend then reports cannot pass for success."""
        with self._idle:
            self.broken = True
        try:
            self.backend.abort()
        except Exception:
            log.exception("the backend %r failed to abort", self.backend.name)
        with self._idle:
            if self._idle.wait_for(lambda: not self._running, ABORT_PATIENCE):
                return
        log.error("the backend %r ignores abort(), and may still write to the arrays of its call", self.backend.name)
        for port, _ in list(self._lanes.values()):
            self._take(port, False, 0)

    def close(self) -> None:
        """Blocks. The engine has ended every call."""
        self._stopping = True
        for port, _ in self._lanes.values():
            port.interrupt()
        if not self._running:
            for _, thread in self._lanes.values():
                thread.join()
            self.backend.close()
