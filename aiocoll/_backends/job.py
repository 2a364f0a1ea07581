"""One call, in the form in which a backend gets it."""

import weakref
from typing import Any

import numpy as np

from .._engine import EventKind, EventQueue
from .._model.arrays import Array
from .._model.collectives import ALL_REDUCE, ALL_TO_ALL
from .._model.spec import VARIES, Spec
from ..backend import Backend


class Job:
    """The engine matches it, swapping `source` into `target`, and sends it to `queue`.

    Only the call in flight owns its job, so that no thread of a backend's keeps the arrays after the call has ended.
    """

    error: Exception | None = None  # for the rank at fault, in place of the group's
    source: Any = None
    target: Any = None

    def __init__(
        self, queue: EventQueue, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool
    ) -> None:
        self.queue, self.spec, self._snapshot = queue, spec, snapshot
        self.inputs, self.outputs = inputs, outputs
        self.device = arrays[0].device if (arrays := inputs or outputs) else None
        if spec.collective is ALL_TO_ALL and VARIES in spec.forms[0].shape:
            self.source = np.array(spec.counts, np.int64)
            self.target = np.empty_like(self.source)

    def blame(self, error: Exception) -> None:
        self.error = error

    def matches(self) -> bool:
        return self.target is None or tuple(self.target) == self.spec.recv_counts

    def run(self, backend: Backend) -> None:
        spec, inputs, outputs = self.spec, self.inputs, self.outputs
        method = getattr(backend, spec.name)
        if self._snapshot:
            inputs = [Array(None, array.data.copy(), array.dtype, array.device) for array in inputs]
        if spec.collective is ALL_REDUCE:
            for source, target in zip(inputs or outputs, outputs, strict=True):
                method(source, target, spec.op)
            return
        options = [value for value in (spec.root, spec.op) if value is not None]
        if not spec.collective.has_blocks:
            for array in inputs or outputs:
                method(array, *options or [spec.peer])
        else:
            counts = [[rows * spec.row for rows in each] for each in (spec.counts, spec.recv_counts) if each]
            method(inputs[0] if inputs else None, outputs[0] if outputs else None, *counts, *options)


def ready_jobs(queue: EventQueue, wait: float) -> list[tuple["weakref.ref[Any]", int]]:
    """The jobs that have come, each with its op."""
    return [(event.entry, event.id) for event in queue.take(wait) if event.kind is EventKind.READY]
