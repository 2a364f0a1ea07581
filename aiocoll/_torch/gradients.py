"""Averages gradients over a group while `backward()` still runs."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .._api.detached import DetachedCalls
from .._api.group import Group, public_group
from .._api.starter import Timeout
from .._api.work import until_ended
from .._base.opening import Opening
from .._base.values import DEFAULT, finite, seconds
from .._elastic.attempts import Attempts
from .._elastic.buffers import BufferSharer
from .._elastic.dtensors import local_of
from .._elastic.followers import Follower
from .._elastic.fsdp import check_reduced, fsdp_groups
from .._elastic.job import Job
from .._elastic.shares import Shares
from .._engine import give_up
from .._model.arrays import is_dense
from ..errors import GroupError, OpTimeoutError
from .buckets import InFlight, Parameter, fill_buckets
from .rounds import Round, drop_gradients
from .weights import ABSENT, ShareHooks, Weigher, Weight

_SLOW = 0.02  # a wait this long begins to look out for a rank that has skipped the step
_EVEN = Shares(0, 1)  # outside a job


class GradientAverager:
    """Averages gradients in place. Get one from `average_gradients`, and on every rank await `wait()` in each step.

    From `backward()` until `wait()` has ended, reading or changing a gradient in flight raises `RuntimeError`, as does
    another `backward()` that reaches one.
    """

    def __init__(
        self,
        parameters: list[Parameter],
        module: torch.nn.Module | None,
        bucket_bytes: int,
        compress: str | None,
        job: Attempts | None,
    ) -> None:
        self._parameters, self._module, self._bucket_bytes, self._compress = parameters, module, bucket_bytes, compress
        self._job = job
        self._lock = threading.Lock()
        self._group: Group | None = None
        self._accumulating = self._closed = False
        self._touched = False  # by a backward() since the last averaging
        self._hooks: dict[int, list[Any]] = {}
        self._guards: dict[int, InFlight] = {}
        self._accumulators: list[Any] = []  # autograd keeps one, and its hooks, only while another does
        self._follower = _Follower(self)
        self._fsdp = fsdp_groups([module])
        self._failure: GroupError | None = None  # that a replica's step hears of only at its end
        self._lay_out([])

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Have `backward()` only accumulate. The sum is averaged by the next one outside this, or by `wait()`."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    async def wait(self, timeout: Timeout = DEFAULT) -> None:
        """Return once every `.grad` is the average over the ranks, for which a rank without one counts as zero.

        A parameter with no gradient on any rank keeps None. A module's buffers are then rank 0's. `timeout` counts from
        here, and is by default the group's `op_timeout`. It and cancelling give the averaging up, which breaks it on
        every rank, and end once the gradients are no longer written to.

        Raises:
            OpTimeoutError: A rank is late, and the error names it.
            AbortedError: A rank has skipped the step, and called `agree(False)` on the group.
        """
        if self._closed:
            raise RuntimeError("the gradient averager is closed")
        if not self._is_active():
            raise RuntimeError("a job's gradients are averaged only inside `async with step`")
        self._follower.refuse_skipping()
        limit = self._calls.op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")
        self._companion.note_user()
        averaging = self._follower.take_over() or self._average(limit, self._weight())
        try:
            (await averaging).deliver(self._calls.size)
        except GroupError as error:
            if not (self._job and self._job.is_sharded):
                raise
            self._failure = error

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
        self._accumulators.clear()
        self._follower.close()
        if self._job:
            self._job.unfollow(self._follower)
        try:
            if self._group:
                await self._group.__aexit__(*error)
                self._calls.sweep()
        finally:
            self._round.restore()

    async def _attach(self, parent: Group) -> None:
        """Average on a new `dup()`, since ranks start their buckets at different points among their other calls."""
        if self._group:
            await self._group.close(timeout=0)
        group = self._group = public_group(await parent._internal.dup("gradients"))
        self._calls = DetachedCalls(group._internal.dispatcher)  # autograd runs a GPU's hooks in a thread with no loop
        self._companion, self._buffers = parent._internal.add_companion(group._internal), BufferSharer(group)
        trained = await group.all_reduce(np.array([each.tensor.requires_grad for each in self._parameters]), "max")
        self._lay_out(np.flatnonzero(trained).tolist())
        await self._start_from_rank_0(group)

    async def _start_from_rank_0(self, group: Group) -> None:
        kept_equal = set(map(id, self._job.tensors_kept_equal())) if self._job else set()
        tensors = [each.tensor for each in self._parameters]
        chosen = [
            index
            for index, tensor in enumerate(tensors)
            if id(tensor) not in kept_equal and is_dense(tensor) and not tensor.is_quantized and tensor.numel()
        ]
        for bucket in fill_buckets(self._parameters, chosen, self._bucket_bytes):
            await group.broadcast({self._parameters[index].name: local_of(tensors[index]).data for index in bucket})
        await self._share_buffers(DEFAULT)

    async def _share_buffers(self, timeout: Timeout) -> None:
        if self._module is not None and (buffers := dict(self._module.named_buffers())):
            await self._buffers.share(buffers, timeout)

    def _is_active(self) -> bool:
        return self._job is None or self._job.is_in_step

    def _shares(self) -> Shares:
        return self._job.shares if self._job and not self._fsdp else _EVEN  # FSDP2's gradients come weighted

    def _weight(self) -> Weight:
        return self._weigher.weight(self._shares())

    def _lay_out(self, trained: list[int]) -> None:
        """Ready the next round, for the parameters that any rank trains."""
        if not trained or trained != self._trained:
            self._trained: list[int] = trained
            self._buckets = fill_buckets(self._parameters, trained, self._bucket_bytes)
            self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket}
        self._round, self._touched = Round(self._parameters, self._buckets, self._guards, self._compress), False
        self._weigher = Weigher()
        for index in trained:
            if index not in self._hooks and (tensor := self._parameters[index].tensor).requires_grad:
                self._hooks[index] = [
                    tensor.register_hook(functools.partial(self._before_gradient, index)),  # type: ignore[no-untyped-call]
                    tensor.register_post_accumulate_grad_hook(functools.partial(self._after_gradient, index)),  # type: ignore[no-untyped-call]
                ]
                if self._job:  # a hook on the tensor itself would change what autograd.grad() returns too
                    self._accumulators.append(node := torch.autograd.graph.get_gradient_edge(tensor).node)
                    self._hooks[index].append(node.register_prehook(self._weigh))

    def _before_gradient(self, index: int, _: Tensor) -> None:
        if self._shares().weight if self._follower.stands_in else index in self._round.staged:
            raise RuntimeError(
                f"backward() reached {self._parameters[index].name}, whose gradient is already being averaged. Await "
                "wait() first, or accumulate gradients inside no_sync()."
            )

    def _weigh(self, gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        if not self._is_active() or gradients[0] is None:
            return None
        with self._lock:
            if not self._follower.stands_in and self._weigher.on_backward(self._shares()):
                drop_gradients(self._parameters)
        adjusted = self._weigher.adjust(gradients[0], self._shares())
        return None if adjusted is gradients[0] else (adjusted,)

    def _after_gradient(self, index: int, _: Tensor) -> None:
        if index not in self._bucket_of or not self._is_active() or self._follower.stands_in:
            return
        with self._lock:
            self._touched = True
            if not self._accumulating:
                self._round.on_gradient(index, self._bucket_of[index], self._calls, self._weight().scale)

    async def _average(self, limit: float, weight: Weight) -> Round:
        """Take the round to its end, all but the delivery."""
        current, deadline = self._round, asyncio.get_running_loop().time() + limit
        try:
            with self._lock:
                current.start_rest(self._calls, weight)
            await self._finish(deadline, limit)
            if unfrozen := current.unfrozen():
                for bucket in fill_buckets(self._parameters, unfrozen, self._bucket_bytes):
                    current.start(bucket, self._calls, weight.scale)
                await self._finish(deadline, limit)
            await self._share_buffers(limit)
            current.restore()
        except BaseException:
            await self._give_up()
            raise
        self._lay_out(current.trained())
        return current

    async def _finish(self, deadline: float, limit: float) -> None:
        calls = self._round.calls
        if not all(call.poll() for call in calls):
            await self._end_by(deadline, limit)
        if errors := [call.error for call in calls if call.error]:
            raise min(errors, key=lambda error: not isinstance(error, OpTimeoutError))

    async def _end_by(self, deadline: float, limit: float) -> None:
        watches = []

        def look_for_skippers() -> None:
            if self._job:
                self._companion.say_waiting()
            else:
                watches.append(asyncio.create_task(self._companion.break_if_skipped()))

        timer = asyncio.get_running_loop().call_later(_SLOW, look_for_skippers)
        try:
            async with asyncio.timeout_at(finite(deadline)):
                await self._all_ended()
        except TimeoutError:
            for call in self._round.calls:
                call.time_out(limit)
            await self._all_ended()
        finally:
            timer.cancel()
            for watch in watches:
                watch.cancel()

    async def _give_up(self) -> None:
        try:
            for call in self._round.calls:
                call.cancel()
            await self._all_ended()
        finally:
            give_up(self._round.calls)  # if that wait was interrupted too
            self._round.restore()
            self._lay_out(self._trained)

    async def _all_ended(self) -> None:
        for call in self._round.calls:
            await until_ended(call)


class _Follower(Follower):
    """What a job asks of an averager, and users do not.

    A program may skip `backward()` and `wait()` where it has no data. Once other ranks wait for it, this stands in for
    it, with no weight. It looks out for that from an empty share on, and from the end of the step's block.
    """

    def __init__(self, averager: GradientAverager) -> None:
        self._averager = averager
        self._timer: asyncio.TimerHandle | None = None
        self._lookout: asyncio.Task[None] | None = None
        self._stand_in: asyncio.Task[Round] | None = None
        self._share_hooks = ShareHooks(averager._job) if averager._job else None

    @property
    def parameters(self) -> Iterable[Tensor]:
        return (each.tensor for each in self._averager._parameters)

    @property
    def stands_in(self) -> bool:
        return self._stand_in is not None

    async def attach(self, group: Group) -> None:
        self._loop = asyncio.get_running_loop()
        await self._averager._attach(group)

    async def before_step(self, number: int) -> None:
        averager = self._averager
        if self._share_hooks and averager._fsdp:
            indices = {id(each.tensor): index for index, each in enumerate(averager._parameters)}
            for module, group in averager._fsdp:
                self._share_hooks.add_fsdp(
                    module, group, lambda each: averager._before_gradient(indices[id(each)], each)
                )

    def refuse_skipping(self) -> None:
        if self._share_hooks and self._averager._fsdp:
            self._share_hooks.refuse_skipping()

    def close(self) -> None:
        if self._share_hooks:
            self._share_hooks.remove()

    def on_share(self) -> None:
        if not self._averager._shares().weight:
            self._loop.call_soon_threadsafe(self._look_out_if_in_step)  # the step may have handed its work to a thread

    def _look_out_if_in_step(self) -> None:
        if self._averager._is_active():
            self._look_out(sure=False)

    async def before_vote(self) -> None:
        averager = self._averager
        self.refuse_skipping()
        check_reduced(group for _, group in averager._fsdp)
        if averager._touched:
            await averager.wait()
        if averager._failure:
            raise averager._failure
        self._stop_looking()
        self._look_out(sure=True)

    def _look_out(self, sure: bool) -> None:
        def begin() -> None:
            self._lookout = asyncio.create_task(self._stand_in_when_waited_for(sure))

        self._timer = self._timer or self._loop.call_later(_SLOW, begin)

    async def _stand_in_when_waited_for(self, sure: bool) -> None:
        """Join rounds that others wait in. Unless the block is `sure` to have ended, only with nothing to add."""
        averager = self._averager
        with contextlib.suppress(RuntimeError, GroupError):  # the step hears of that anyway
            while True:
                await averager._companion.until_waited_for()
                if not sure and (averager._weigher.has_weight or averager._shares().awaits_backward):
                    await asyncio.sleep(_SLOW)
                    continue
                if self._stand_in is None or self._stand_in.done():
                    self._stand_in = asyncio.create_task(averager._average(averager._calls.op_timeout, ABSENT))
                await asyncio.shield(self._stand_in)

    def _stop_looking(self) -> None:
        for waiting in self._timer, self._lookout:
            if waiting is not None:
                waiting.cancel()
        self._timer = self._lookout = None

    def take_over(self) -> "asyncio.Task[Round] | None":
        """Stop looking out, since the program waits after all. Returns the round in which this stood in, if any."""
        self._stop_looking()
        stand_in, self._stand_in = self._stand_in, None
        return stand_in

    async def end_step(self, committed: bool) -> bool:
        averager, stand_in = self._averager, self.take_over()
        averager._failure = None
        if stand_in is not None:
            if not committed:
                stand_in.cancel()
            await asyncio.wait([stand_in])
            if not stand_in.cancelled() and stand_in.exception() is None:
                stand_in.result().deliver(averager._calls.size)
        if not committed:
            await averager._give_up()
        return stand_in is not None


def open_averager(
    group: Group | Job, found: list[Parameter], module: torch.nn.Module | None, bucket_bytes: int, compress: str | None
) -> Opening[GradientAverager]:
    async def make() -> GradientAverager:
        job = group._internal if isinstance(group, Job) else None
        averager = GradientAverager(found, module, bucket_bytes, compress, job)
        try:
            await (group._internal.follow(averager._follower) if isinstance(group, Job) else averager._attach(group))
        except BaseException as error:
            await averager.__aexit__(type(error), error, None)
            raise
        return averager

    return Opening(make)
