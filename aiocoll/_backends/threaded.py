"""Runs a user's backend in lanes: a thread for the collectives, and one for each peer and direction."""

import contextlib
import copy
import threading
from typing import Any

from .. import _engine
from .._model.arrays import Array
from .._model.cuda import import_cupy
from .._model.spec import Spec
from .._runtime.communicator import Mesh
from ..backend import Backend
from .executor import GroupContext, Job, Offload, ready_jobs


class _LaneJob(Job):
    scope: contextlib.AbstractContextManager[Any]


class LaneOffload(Offload):
    def __init__(self, backend: Backend, mesh: Mesh) -> None:
        super().__init__(backend.name, mesh)
        self._backend = copy.copy(backend)
        self._backend.context = GroupContext(mesh)
        self._backend.open()
        self.name = self._backend.name
        self._lanes: dict[tuple[int, int] | None, tuple[_engine.Port, threading.Thread]] = {}
        self._connected = self._stopping = False

    def _job(self, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool) -> Job:
        backend = self._backend
        if getattr(getattr(backend, spec.name), "__func__", None) is getattr(Backend, spec.name):
            raise NotImplementedError(f"{spec.name} is unsupported by the backend {self.name!r}")
        if any(array.device is not None for array in inputs or outputs):
            import_cupy()
        scope = contextlib.nullcontext() if self.broken else backend.prepare(spec.name, inputs + outputs, spec.op)
        job = _LaneJob(self._lane(spec.pair(self._mesh.rank)), spec, inputs, outputs, snapshot)
        job.scope = scope
        return job

    def _connect(self) -> None:
        if not self._connected:
            self._backend.connect()
            self._connected = True

    def _abort(self) -> None:
        self._backend.abort()

    def _close(self, stuck: bool) -> None:
        self._stopping = True
        for port, _ in self._lanes.values():
            port.interrupt()
        if not stuck:
            for _, thread in self._lanes.values():
                thread.join()
            self._backend.close()

    def _lane(self, pair: tuple[int, int] | None) -> _engine.Port:
        with self._lock:
            if pair not in self._lanes:
                port = _engine.Port()
                if self.broken:
                    return port
                thread = threading.Thread(target=self._serve, args=(port,), name="aiocoll-lane", daemon=True)
                thread.start()
                self._lanes[pair] = port, thread
            return self._lanes[pair][0]

    def _serve(self, port: _engine.Port) -> None:
        _engine.reset_float_mode()  # a backend that computes on the CPU must give every rank the same bits too
        while not self._stopping:
            for job, op in ready_jobs(port, 3600.0):
                self._attend(job(), op)
                self._mesh.core.release([op])
        port.take(0)

    def _attend(self, job: _LaneJob | None, op: int) -> None:
        if job is None or not self._admit(job, op):
            return
        try:
            self._run(job)
        except BaseException as error:
            self._fail(job, error)
        finally:
            self._leave()

    def _run(self, job: _LaneJob) -> None:
        if job.spec.peer < 0:
            self._connect()
        with job.scope:
            try:
                _kept = self._perform(job, self._backend)  # until the scope has ended
            except BaseException as error:
                self._fail(job, error)  # now, for leaving the scope may wait for work that only abort() ends
