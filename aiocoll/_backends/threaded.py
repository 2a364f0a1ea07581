"""Runs a user's backend on threads: one for the collectives, and one for each peer and direction."""

import contextlib
import copy
import threading
from typing import Any

from .. import _engine
from .._model.arrays import Array
from .._model.cuda import import_cupy
from .._plans.program import Program
from ..backend import Backend
from .executor import Executor, ExecutorContext
from .operation import Operation


class _ScopedOperation(Operation):
    scope: contextlib.AbstractContextManager[Any]


class ThreadedExecutor(Executor):
    def __init__(self, backend: Backend, context: ExecutorContext) -> None:
        super().__init__(backend.name, context)
        self._backend = copy.copy(backend)
        self._backend.context = context.shared
        self._backend.open()
        self.name = self._backend.name
        self._workers: dict[tuple[int, int] | None, tuple[_engine.BackendQueue, threading.Thread]] = {}
        self._connected = self._stopping = False

    def _prepare(
        self, program: Program, inputs: list[Array], outputs: list[Array], snapshot: bool, orders_streams: bool
    ) -> Operation:
        backend, spec = self._backend, program.spec
        self._check_support(backend, spec)
        if any(array.device is not None for array in inputs or outputs):
            import_cupy()
        scope = contextlib.nullcontext() if self.broken else backend.prepare(spec.name, inputs + outputs, spec.op)
        operation = _ScopedOperation(self._queue_for(spec.pair(self._rank)), spec, inputs, outputs, snapshot)
        operation.scope = scope
        return operation

    def _connect(self) -> None:
        if not self._connected:
            self._backend.connect()
            self._connected = True

    def _abort(self) -> None:
        self._backend.abort()

    def _close(self, stuck: bool) -> None:
        self._stopping = True
        for queue, _ in self._workers.values():
            queue.interrupt()
        if not stuck:
            for _, thread in self._workers.values():
                thread.join()
            self._backend.close()

    def _queue_for(self, pair: tuple[int, int] | None) -> _engine.BackendQueue:
        with self._lock:
            if pair not in self._workers:
                queue = _engine.BackendQueue()
                if self.broken:
                    return queue
                thread = threading.Thread(target=self._serve, args=(queue,), name="aiocoll-backend", daemon=True)
                thread.start()
                self._workers[pair] = queue, thread
            return self._workers[pair][0]

    def _serve(self, queue: _engine.BackendQueue) -> None:
        _engine.reset_float_mode()  # a backend that computes on the CPU must give every rank the same bits too
        while not self._stopping:
            for operation, op_id in queue.take(3600.0):
                self._attend(operation(), op_id)
                self._core.release([op_id])
        queue.take(0)

    def _attend(self, operation: _ScopedOperation | None, op_id: int) -> None:
        if operation is None or not self._admit(operation, op_id):
            return
        try:
            self._run(operation)
        except BaseException as error:
            self._fail(operation, error)
        finally:
            self._leave()

    def _run(self, operation: _ScopedOperation) -> None:
        if operation.spec.peer < 0:
            self._connect()
        with operation.scope:
            try:
                _kept = self._perform(operation, self._backend)  # until the scope has ended
            except BaseException as error:
                self._fail(operation, error)  # now, for leaving the scope may wait for work that only abort() ends
