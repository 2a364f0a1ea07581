"""Averages gradients over a group while `backward()` still runs."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from torch import Tensor

from .._api.group import Group, companion_of, handle_calls
from .._api.handles import Handle
from .._api.starter import Timeout
from .._base.opening import Opening
from .._base.values import DEFAULT, choice, finite, integer, seconds
from .._elastic.job import Job, follow, is_in_step, unfollow
from .._model.collectives import COMPRESSIONS
from ..errors import OpTimeoutError
from .buckets import Parameter, as_real, deliver, fill_buckets, read_parameters, stage

_SLOW = 0.02  # a wait this long begins to look out for a rank that has skipped the step


class _Round:
    """The averaging of one step's gradients."""

    def __init__(self, buckets: list[list[int]]) -> None:
        self.waiting = [set(bucket) for bucket in buckets]  # the parameters that each bucket still lacks
        self.touched = False
        self.calls: list[Handle] = []  # one for each bucket, and then others
        self.staged: dict[int, Tensor] = {}


class GradientAverager:
    """Made by `average_gradients`. Every rank awaits `wait()` once for each step."""

    def __init__(self, parameters: list[Parameter], bucket_bytes: int, compress: str | None, job: Job | None) -> None:
        self._parameters, self._bucket_bytes, self._compress, self._job = parameters, bucket_bytes, compress, job
        self._lock = threading.Lock()
        self._group: Group | None = None
        self._accumulating = self._closed = False
        self._waited = False  # in this step of a job
        self._hooks: dict[int, list[Any]] = {}
        self._follower = _Follower(self)
        self._lay_out([])

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """`backward()` inside this only accumulates. The sum is averaged by the next one outside, or by `wait()`."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    async def wait(self, timeout: Timeout = DEFAULT) -> None:
        """Return once every `.grad` is the average over the ranks, for which a rank without one counts as zero.

        A parameter with no gradient on any rank keeps None. `timeout` counts from here, and is by default the group's
        `op_timeout`. It and cancelling give the averaging up, which breaks it on every rank, and end once the gradients
        are no longer written to.
        """
        if self._closed:
            raise RuntimeError("the gradient averager is closed")
        if not self._is_active():
            raise RuntimeError("a job's gradients are averaged only inside `async with step`")
        limit = self._calls.op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        deadline, facts = asyncio.get_running_loop().time() + limit, self._facts()
        self._waited = True
        self._companion.note_user()
        try:
            with self._lock:
                for bucket in self._buckets[len(self._round.calls) :]:
                    self._start(bucket)
                self._round.calls.append(self._calls.all_reduce(facts, "max", timeout=None))
            await self._finish(deadline, limit)
            trainable, dense, sparse_dims = facts.tolist()
            used = [index for index in range(len(dense)) if dense[index] or sparse_dims[index]]
            if unfrozen := [index for index in used if trainable[index] and index not in self._round.staged]:
                for bucket in fill_buckets(self._parameters, unfrozen, self._bucket_bytes):
                    self._start(bucket)
                await self._finish(deadline, limit)
            for index in self._round.staged.keys() & used:
                dims = 0 if dense[index] else int(sparse_dims[index])
                deliver(self._parameters[index].tensor, self._round.staged[index], dims)
            self._lay_out(trainable)
        except BaseException:
            await self._give_up()
            raise

    async def close(self) -> None:
        """Remove the hooks. If this is cancelled, closing goes on in the background."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._closed = True
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()
        if self._job:
            unfollow(self._job, self._follower)
        if self._group:
            await self._group.__aexit__(*error)
            self._calls.sweep()

    async def _attach(self, parent: Group) -> None:
        """On a `dup()`, since ranks start their buckets at different points among their other calls."""
        if self._group:
            await self._group.close(timeout=0)
        self._group = await parent.dup()
        self._calls = handle_calls(self._group)  # autograd runs a GPU's hooks in a thread that has no loop
        self._companion = companion_of(parent, self._group)
        self._lay_out((await self._group.all_reduce(self._facts()[0], "max")).tolist())

    def _is_active(self) -> bool:
        return self._job is None or is_in_step(self._job)

    def _facts(self) -> Any:
        """For each parameter: whether it is trained, whether its gradient is dense, and else its sparse dimensions."""
        tensors = [each.tensor for each in self._parameters]
        gradients = [tensor.grad for tensor in tensors]
        trainable = [tensor.requires_grad for tensor in tensors]
        dense = [each is not None and not each.is_sparse for each in gradients]
        sparse_dims = [each.sparse_dim() if each is not None and each.is_sparse else 0 for each in gradients]
        return np.array([trainable, dense, sparse_dims], np.float32)

    def _lay_out(self, trainable: list[float]) -> None:
        """Ready the next round, for the parameters that any rank trains."""
        chosen = [index for index, trained in enumerate(trainable) if trained]
        if not chosen or chosen != self._chosen:
            self._chosen: list[int] = chosen
            self._buckets = fill_buckets(self._parameters, chosen, self._bucket_bytes)
            self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket}
        self._round = _Round(self._buckets)
        for index in chosen:
            if index not in self._hooks and (tensor := self._parameters[index].tensor).requires_grad:
                self._hooks[index] = [
                    tensor.register_hook(functools.partial(self._before_gradient, index)),  # type: ignore[no-untyped-call]
                    tensor.register_post_accumulate_grad_hook(functools.partial(self._after_gradient, index)),  # type: ignore[no-untyped-call]
                ]

    def _before_gradient(self, index: int, _: Tensor) -> None:
        if index in self._round.staged:
            raise RuntimeError(
                f"backward() reached {self._parameters[index].name}, whose gradient is already being averaged. Await "
                "wait() first, or accumulate gradients inside no_sync()."
            )

    def _after_gradient(self, index: int, _: Tensor) -> None:
        if self._accumulating or index not in self._bucket_of or not self._is_active():
            return
        with self._lock:
            current = self._round
            current.touched = True
            current.waiting[self._bucket_of[index]].discard(index)
            # Buckets start in one order on all ranks, in whatever order they fill.
            while (turn := len(current.calls)) < len(self._buckets) and not current.waiting[turn]:
                self._start(self._buckets[turn])

    def _start(self, bucket: list[int]) -> None:
        staged = {index: stage(self._parameters[index].tensor) for index in bucket}
        arrays = {self._parameters[index].name: as_real(tensor) for index, tensor in staged.items()}
        self._round.calls.append(self._calls.all_reduce(arrays, "avg", self._compress, timeout=None))
        self._round.staged |= staged

    async def _finish(self, deadline: float, limit: float) -> None:
        calls = self._round.calls
        if not all(call.poll() for call in calls):
            await self._end_by(deadline, limit)
        if errors := [call.error for call in calls if call.error]:
            raise min(errors, key=lambda error: not isinstance(error, OpTimeoutError))

    async def _end_by(self, deadline: float, limit: float) -> None:
        watches = []
        timer = asyncio.get_running_loop().call_later(
            _SLOW, lambda: watches.append(asyncio.create_task(self._companion.break_if_skipped()))
        )
        try:
            async with asyncio.timeout_at(finite(deadline)):
                await self._all_ended()
        except TimeoutError:
            for call in self._round.calls:
                call.give_up(limit)
            await self._all_ended()
        finally:
            timer.cancel()
            for watch in watches:
                watch.cancel()

    async def _give_up(self) -> None:
        try:
            for call in self._round.calls:
                call.give_up()
            await self._all_ended()
        finally:
            self._round = _Round(self._buckets)

    async def _all_ended(self) -> None:
        for call in self._round.calls:
            await call.wait_in_loop()


class _Follower:
    """What a job asks of an averager, and users do not."""

    def __init__(self, averager: GradientAverager) -> None:
        self._averager = averager

    async def attach(self, group: Group) -> None:
        await self._averager._attach(group)

    async def end_step(self, failed: bool) -> None:
        if failed:
            await self._averager._give_up()
        elif self._averager._round.touched:
            await self._averager.wait()
        elif not self._averager._waited:
            self._averager._companion.before_vote()
        self._averager._waited = False


def average_gradients(
    group: Group | Job, parameters: Iterable[Any], *, bucket_bytes: int = 8 << 20, compress: str | None = None
) -> Opening[GradientAverager]:
    """Have `backward()` start averaging the gradients of `parameters`, in place, a bucket at a time.

    Every rank calls it, with the same parameters in the same order; `named_parameters()` gives errors their names.
    Await the result, or use it with `async with`. It works on a `dup()` of `group`, so other calls may come at any
    time. Given an elastic job, it follows that from group to group. Cancelling breaks the group.
    """
    if not isinstance(group, Group | Job):
        raise TypeError(f"group must be a Group, or the job that elastic() gives, not {type(group).__name__}")
    bucket_bytes, found = integer(bucket_bytes, "bucket_bytes", 1, 2**62), read_parameters(parameters)
    if not any(each.tensor.requires_grad for each in found):
        raise ValueError("none of the parameters requires a gradient")
    if compress is not None:
        compress = choice(compress, "compress", COMPRESSIONS)
        if on_gpu := next((each for each in found if each.tensor.is_cuda), None):
            raise ValueError(f"compress is for tensors on the CPU, and {on_gpu.name} is on {on_gpu.tensor.device}")

    async def make() -> GradientAverager:
        averager = GradientAverager(found, bucket_bytes, compress, group if isinstance(group, Job) else None)
        try:
            await (follow(group, averager._follower) if isinstance(group, Job) else averager._attach(group))
        except BaseException as error:
            await averager.__aexit__(type(error), error, None)
            raise
        return averager

    return Opening(make)
