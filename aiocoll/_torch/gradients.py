"""Averages gradients over a group while `backward()` still runs."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._api.group import Group, handle_calls
from .._api.handles import Handle
from .._base.opening import Opening
from .._base.values import integer


class _Started(NamedTuple):
    op: Handle
    gradients: list[Tensor]
    used: Tensor  # for each parameter, the share of the ranks that had a gradient


class GradientAverager:
    """Made by `average_gradients`. Every rank awaits `wait()` once for each step."""

    def __init__(self, group: Group, buckets: list[list[Tensor]]) -> None:
        self._group, self._buckets = group, buckets
        self._calls = handle_calls(group)  # autograd runs a GPU's hooks in a thread that has no loop
        self._lock = threading.Lock()
        self._ready: list[set[int]] = [set() for _ in buckets]
        self._started: list[_Started] = []
        self._accumulating = self._closed = False
        self._hooks: list[Any] = []
        for index, bucket in enumerate(buckets):
            for parameter in bucket:
                self._hooks += [
                    parameter.register_hook(functools.partial(self._before_gradient, index)),  # type: ignore[no-untyped-call]
                    parameter.register_post_accumulate_grad_hook(functools.partial(self._after_gradient, index)),  # type: ignore[no-untyped-call]
                ]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """`backward()` inside this only accumulates. The sum is averaged by the next one outside, or by `wait()`."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    async def wait(self) -> None:
        """Return once every `.grad` is the average over the ranks, for which a rank without one counts as zero.

        A parameter with no gradient on any rank keeps None. Cancelling gives the averaging up, which breaks it on every
        rank, and ends once the gradients are no longer written to.
        """
        if self._closed:
            raise RuntimeError("the gradient averager is closed")
        with self._lock:
            while len(self._started) < len(self._buckets):
                self._start_next()
        try:
            await self._all_ended()
        except asyncio.CancelledError:
            for each in self._started:
                each.op.give_up()
            await self._all_ended()
            raise
        finally:
            started, self._started, self._ready = self._started, [], [set() for _ in self._buckets]
        if errors := [each.op.error for each in started if each.op.error]:
            raise errors[0]
        for bucket, (_, gradients, used) in zip(self._buckets, started, strict=True):
            if all(parameter.grad is not None for parameter in bucket):
                continue  # without reading `used` back from a GPU
            for parameter, gradient, share in zip(bucket, gradients, used.tolist(), strict=True):
                if share and parameter.grad is None:
                    parameter.grad = gradient

    async def close(self) -> None:
        """Remove the hooks. If this is cancelled, closing goes on in the background."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._closed = True
        for hook in self._hooks:
            hook.remove()
        await self._group.__aexit__(*error)
        self._calls.sweep()

    async def _all_ended(self) -> None:
        for each in self._started:
            await each.op.wait_in_loop()

    def _before_gradient(self, index: int, _: Tensor) -> None:
        if index < len(self._started):
            raise RuntimeError(
                "backward() reached a gradient that is already being averaged. Await wait() first, or accumulate "
                "gradients inside no_sync()."
            )

    def _after_gradient(self, index: int, parameter: Tensor) -> None:
        if self._accumulating:
            return
        with self._lock:
            self._ready[index].add(id(parameter))
            # Buckets start in one order on all ranks, in whatever order they fill.
            while (turn := len(self._started)) < len(self._buckets):
                if len(self._ready[turn]) < len(self._buckets[turn]):
                    break
                self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[len(self._started)]
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in bucket]
        used = torch.tensor([each.grad is not None for each in bucket], dtype=torch.float32, device="cpu")
        used = used.to(bucket[0].device, non_blocking=True)  # or backward() would wait for the GPU at each bucket
        self._started.append(_Started(self._calls.all_reduce([*gradients, used], "avg"), gradients, used))


def average_gradients(
    group: Group, parameters: Iterable[Tensor], *, bucket_bytes: int = 8 << 20
) -> Opening[GradientAverager]:
    """Have `backward()` start averaging the gradients of `parameters`, in place, a bucket at a time.

    Every rank calls it, with the same parameters in the same order. Await the result, or use it with `async with`. It
    works on a `dup()` of `group`, so other calls may come at any time. Cancelling breaks `group`.
    """
    buckets = _fill_buckets(parameters, integer(bucket_bytes, "bucket_bytes", 1, 2**62))

    async def make() -> GradientAverager:
        return GradientAverager(await group.dup(), buckets)

    return Opening(make)


def _fill_buckets(parameters: Iterable[Tensor], limit: int) -> list[list[Tensor]]:
    """Last parameters first, which is about the order in which `backward()` reaches them."""
    buckets: list[list[Tensor]] = []
    room = 0
    for parameter in reversed({id(each): each for each in parameters}.values()):
        if not isinstance(parameter, Tensor) or not parameter.is_leaf:
            raise TypeError("parameters must be leaf tensors, such as those of model.parameters()")
        if parameter.requires_grad:
            if room <= 0 or parameter.device != buckets[-1][0].device:
                buckets.append([])
                room = limit
            buckets[-1].append(parameter)
            room -= parameter.nbytes
    if not buckets:
        raise ValueError("none of the parameters requires a gradient")
    return buckets
