"""One averaging of gradients: from the first bucket that `backward()` fills, until all are back in `.grad`."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._api.completion import Completion, guarded
from .._api.detached import DetachedCalls
from .buckets import InFlight, Parameter, as_real, deliver, stage, too_early
from .weights import Weight


class _Usage(NamedTuple):
    """How the ranks have used one parameter, as sums over them."""

    trainers: float
    gradients: float
    sparse_gradients: float
    sparse_dims: float


class Round:
    def __init__(
        self, parameters: list[Parameter], buckets: list[list[int]], guards: dict[int, InFlight], compress: str | None
    ) -> None:
        self._parameters, self._buckets, self._guards, self._compress = parameters, buckets, guards, compress
        self._waiting = [set(bucket) for bucket in buckets]  # the parameters that each bucket still lacks
        self.calls: list[Completion] = []  # one for each bucket, and then others
        self.staged: dict[int, Tensor] = {}
        self._taken: dict[int, tuple[Tensor, int]] = {}  # the gradients whose place a guard holds, and their versions
        self._meddled: list[str] = []
        self._has_weight = True
        self._sums: Any = None

    def on_gradient(self, index: int, bucket: int, calls: DetachedCalls, scale: float) -> None:
        self._waiting[bucket].discard(index)
        # Buckets start in one order on all ranks, in whatever order they fill.
        while (turn := len(self.calls)) < len(self._buckets) and not self._waiting[turn]:
            self.start(self._buckets[turn], calls, scale)

    @guarded
    def start(self, bucket: list[int], calls: DetachedCalls, scale: float) -> None:
        arrays = {}
        for index in bucket:
            name, parameter = self._parameters[index]
            gradient = parameter.grad if scale else None
            staged = self.staged[index] = stage(parameter, gradient)
            if gradient is not None:
                if scale != 1:
                    staged.mul_(scale)
                if index not in self._guards:
                    self._guards[index] = InFlight.standing_for(gradient, name)
                self._taken[index], parameter.grad = (gradient, gradient._version), self._guards[index]
            arrays[name] = as_real(staged).data  # so that only the program's own writes change the gradient's version
        self.calls.append(calls.all_reduce(arrays, "avg", self._compress, timeout=None))

    @guarded
    def start_rest(self, calls: DetachedCalls, weight: Weight) -> None:
        """Start the last buckets, and the sum of what the ranks know of each parameter and of their own weights."""
        for bucket in self._buckets[len(self.calls) :]:
            self.start(bucket, calls, weight.scale)
        self._has_weight, rows = bool(weight.scale), []
        for index, (_, parameter) in enumerate(self._parameters):
            gradient = self._taken[index][0] if index in self._taken else parameter.grad if weight.scale else None
            sparse_dims = gradient.sparse_dim() if gradient is not None and gradient.is_sparse else 0
            rows.append((parameter.requires_grad, gradient is not None, bool(sparse_dims), sparse_dims))
        self._sums = np.array([*rows, (*weight, 0, 0)], np.float64)
        self.calls.append(calls.all_reduce(self._sums, timeout=None))

    @functools.cached_property
    def _usage(self) -> list[_Usage]:
        """Each parameter's usage. It is known, as all below is, once the calls have ended."""
        return [_Usage(*row) for row in self._sums[:-1].tolist()]

    def trained(self) -> list[int]:
        return [index for index, usage in enumerate(self._usage) if usage.trainers]

    def unfrozen(self) -> list[int]:
        """Return the parameters that have a gradient, and had no bucket."""
        return [index for index in self.trained() if index not in self.staged and self._usage[index].gradients]

    def deliver(self, size: int) -> None:
        """Put the averages in `.grad`, once it has been restored."""
        total = Weight(*self._sums[-1, :2].tolist())
        is_whole = any(math.isclose(each, size) for each in total)  # or some ranks have skipped their part
        for index, staged in self.staged.items() if total.first else ():
            if (usage := self._usage[index]).gradients:
                if not is_whole:
                    staged.mul_(size / total.first)
                sparse_dims = int(usage.sparse_dims / usage.gradients) * (usage.sparse_gradients == usage.gradients)
                deliver(self._parameters[index].tensor, staged, sparse_dims)
            elif not self._has_weight:
                self._parameters[index].tensor.grad = None
        if self._meddled:
            raise RuntimeError(too_early(self._meddled[0]))

    def restore(self) -> None:
        """Put the gradients back in their places, and note those that the program has meanwhile changed."""
        for index, (gradient, version) in self._taken.items():
            name, parameter = self._parameters[index]
            if parameter.grad is self._guards[index]:
                parameter.grad = gradient
                if gradient._version == version:
                    continue
            self._meddled.append(name)
        self._taken = {}


def drop_gradients(parameters: Iterable[Parameter]) -> None:
    for parameter in parameters:
        parameter.tensor.grad = None
