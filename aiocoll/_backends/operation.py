"""One call, in the form in which a backend gets it."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._engine import BackendQueue
from .._model.arrays import Array
from .._model.collectives import ALL_REDUCE, ALL_TO_ALL
from .._model.spec import VARIES, Spec
from ..backend import Backend

OnSpoiled: TypeAlias = Callable[[Exception, float], None]
# Takes what launches a graph, its stream, its number in the group, and a timeout.
Replayer: TypeAlias = Callable[[Callable[[], None], int, int, float], None]


class Operation:
    """A backend's part of one call. The engine matches it, swapping `source` into `target`, and sends it to `queue`.

    Only the call in flight owns its operation, so that no backend's thread keeps the arrays after its end.
    """

    error: Exception | None = None  # for the rank at fault, in place of the group's
    followed_at = 0.0  # when a stream of the caller's began to follow it, and so to take the call as done
    _on_spoiled: OnSpoiled | None = None
    stands_in_for: Any = None  # the GPU's launcher, if the caller may launch it in that one's place
    is_captured = False  # in a CUDA graph, and not run
    replayer: Replayer | None = None
    replay_timeout = math.inf
    source: Any = None
    target: Any = None

    def __init__(
        self, queue: BackendQueue, spec: Spec, inputs: list[Array], outputs: list[Array], snapshot: bool
    ) -> None:
        self.queue, self.spec, self._snapshot = queue, spec, snapshot
        self.inputs, self.outputs = inputs, outputs
        self.device = arrays[0].device if (arrays := inputs or outputs) else None
        if spec.collective is ALL_TO_ALL and VARIES in spec.forms[0].shape:
            self.source = np.array(spec.counts, np.int64)
            self.target = np.empty_like(self.source)

    def blame(self, error: Exception) -> None:
        self.error = error

    def when_launched(self, callback: Callable[[], object]) -> None:
        """Call back once a GPU's stream can `follow` it, if that ever is so."""

    def follow(self) -> bool:
        """Make torch's current stream wait for it. Returns whether that lets it give up its arrays."""
        raise NotImplementedError

    def when_spoiled(self, callback: OnSpoiled | None) -> None:
        """Set what is given the error and `followed_at`, if the call fails after that."""
        self._on_spoiled = callback

    def replay_by(self, replayer: Replayer, timeout: float) -> None:
        """Say how the graph in which it `is_captured` is to be replayed."""
        self.replayer, self.replay_timeout = replayer, timeout

    def report_spoiled(self, error: Exception) -> None:
        """Tell the caller, if that has followed it, that its group has broken."""
        if self.followed_at and self._on_spoiled:
            self._on_spoiled(error, self.followed_at)

    def matches(self) -> bool:
        return self.target is None or tuple(self.target) == self.spec.recv_counts

    def run(self, backend: Backend) -> None:
        spec, inputs, outputs = self.spec, self.inputs, self.outputs
        method = getattr(backend, f"compressed_{spec.name}" if spec.compress else spec.name)
        if self._snapshot:
            inputs = [Array(None, array.data.copy(), array.dtype, array.device) for array in inputs]
        if spec.compress:
            method(inputs or outputs, outputs, spec.op, spec.compress)
            return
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
