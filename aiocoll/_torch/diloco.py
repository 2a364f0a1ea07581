"""Streaming DiLoCo (Douillard et al., 2025): ranks train alone, and sync one fragment of the model at a time."""

import asyncio
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._api.completion import Completion, guarded
from .._api.detached import DetachedCalls
from .._api.group import Group, public_group
from .._api.work import until_ended
from .._base.values import choice, finite, integer
from .._elastic import contents
from .._elastic.attempts import Attempts
from .._elastic.blocking import BlockingJob
from .._elastic.buffers import BufferSharer
from .._elastic.followers import LocalSteps
from .._elastic.gradients import parameters_of
from .._elastic.job import Job
from .._engine import give_up
from .._model.collectives import COMPRESSIONS
from .jobs import inside_of

KEY = "diloco"  # in the job's state
_FRAGMENTS = 4


def diloco(
    job: Job | BlockingJob,
    model: torch.nn.Module,
    outer_optimizer: torch.optim.Optimizer,
    *,
    every: int,
    fragments: int | None = None,
    compress: str | None = None,
) -> None:
    """Have each rank of a job train its model alone, and sync the models in the background. For slow networks.

    Call it once, before the loop, and average no gradients. The fragments of the model take turns: each rank's progress
    on one is averaged while training goes on, and `outer_optimizer` then takes that for the gradient of the weights
    that all ranks share. Those are in `job.state["diloco"]`. When a loop ends, the models are averaged and so equal.

    The ranks do not wait for each other between syncs. So a failure loses the dead rank's progress since its last
    syncs, and a survivor that was behind skips to the furthest one's step. Newcomers start from the shared weights.

    Args:
        model: It must be in the job's state. Its tensors, and those of its other optimizers, may differ between ranks.
        outer_optimizer: Of the model's parameters, such as `SGD(model.parameters(), 0.7, momentum=0.9, nesterov=True)`.
        every: The number of steps in a round, in which each fragment is synced once.
        fragments: How many; by default 4. Each has `every / fragments` steps to travel.
        compress: As for `all_reduce`.
    """
    inside, every = inside_of(job), integer(every, "every", 1, 2**62)
    count = min(_FRAGMENTS, every) if fragments is None else integer(fragments, "fragments", 1, every)
    compress = None if compress is None else choice(compress, "compress", COMPRESSIONS)
    if inside.is_sharded:
        raise ValueError("diloco() is for whole models, and this job has replica=")
    if any(isinstance(each, LocalSteps) for each in inside.followers):
        raise RuntimeError("diloco() has been called for this job before")
    values = list(contents.walk(job.state))
    if not isinstance(model, torch.nn.Module) or not any(each is model for _, each in values):
        raise ValueError('the model must be a module in the job\'s state, as in elastic({"model": model, ...})')
    if not isinstance(outer_optimizer, torch.optim.Optimizer):
        raise TypeError(f"outer_optimizer must be a torch optimizer, not {type(outer_optimizer).__name__}")
    ids, outer_ids = set(map(id, model.parameters())), set(map(id, parameters_of(outer_optimizer)))
    parameters = [each for each in model.parameters() if id(each) in outer_ids]
    if outer_ids - ids or any(each.requires_grad and id(each) not in outer_ids for each in model.parameters()):
        raise ValueError("outer_optimizer must hold the model's own parameters, and all that are trained")
    shared = _Shared(parameters, outer_optimizer, any(each is outer_optimizer for _, each in values))
    inside.follow_from_next_step(_Syncer(inside, model, shared, every, _cut(parameters, count), compress))
    # The model, and each optimizer of it but the outer.
    others = ((path, each) for path, each in values if each is not outer_optimizer)
    inside.copy.keep_own(path for path, each in others if not ids.isdisjoint(map(id, parameters_of(each))))
    if KEY in job.state:  # as on a newcomer, or in a job that has resumed
        shared.load_state_dict(job.state[KEY])
    else:
        shared.note_merged(job.step)
    job.state[KEY] = shared


def _cut(parameters: list[Any], count: int) -> list[list[int]]:
    """Deal the parameters out to fragments of about one size. Some are empty if there are too few."""
    fragments: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index in sorted(range(len(parameters)), key=lambda index: -parameters[index].numel()):
        fragments[smallest := sizes.index(min(sizes))].append(index)
        sizes[smallest] += parameters[index].numel()
    return fragments


class _Shared:
    """What all ranks hold in common: the weights that the outer optimizer moves."""

    def __init__(self, parameters: list[Any], outer: torch.optim.Optimizer, is_outer_in_state: bool) -> None:
        self.parameters, self._outer, self._holds_outer = parameters, outer, not is_outer_in_state
        self.weights: list[Tensor] = [each.detach().clone() for each in parameters]
        self.merged_at = 0  # the last step at which every rank's model was these weights
        self.stepped_at = 0  # the last at which a fragment landed
        self._sent: tuple[int, dict[int, Tensor]] = 0, {}  # when the latest is to land, and this rank's progress in it

    def note_sent(self, lands_at: int, progress: dict[int, Tensor]) -> None:
        self._sent = lands_at, progress

    def note_merged(self, step: int) -> None:
        self.merged_at = step

    def state_dict(self) -> dict[str, Any]:
        outer = {"outer": self._outer.state_dict()} if self._holds_outer else {}
        return {"weights": self.weights, "merged_at": self.merged_at, "stepped_at": self.stepped_at, **outer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take other weights. The model moves with them, and so keeps this rank's own progress."""
        for parameter, own, given in zip(self.parameters, self.weights, state["weights"], strict=True):
            if given is not own:
                parameter.detach().sub_(own).add_(own.copy_(given))
        if self.stepped_at != state["stepped_at"] == self._sent[0]:  # it has landed elsewhere, and so is in them
            for index, progress in self._sent[1].items():
                self.parameters[index].detach().add_(progress)
        self.merged_at, self.stepped_at = state["merged_at"], state["stepped_at"]
        if self._holds_outer:
            self._outer.load_state_dict(state["outer"])

    def progress(self, indices: list[int]) -> list[Tensor]:
        """Return how far this rank has moved, with the sign of a gradient."""
        return [self.weights[index] - self.parameters[index].detach() for index in indices]

    def step(self, gradients: list[Tensor]) -> None:
        """Move the weights that were sent by the outer optimizer. The model keeps its progress since."""
        (self.stepped_at, sent), self._sent = self._sent, (0, {})
        held = [each.grad for each in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        for (index, since), gradient in zip(sent.items(), gradients, strict=True):
            parameter, weight = self.parameters[index], self.weights[index]
            since.add_(parameter.detach()).sub_(weight)
            parameter.detach().copy_(weight)
            parameter.grad = gradient
        self._outer.step()
        for index, since in sent.items():
            self.weights[index].copy_(value := self.parameters[index].detach())
            value.add_(since)
        for parameter, before in zip(self.parameters, held, strict=True):
            parameter.grad = before


class _Flight(NamedTuple):
    """One fragment's sync, from the step before which it began to that at whose end it lands."""

    steps: range
    average: list[Tensor]
    asks: Any  # whether any rank has asked for a meeting
    calls: list[Completion]


async def _until_landed(flight: _Flight) -> None:
    for call in flight.calls:
        await until_ended(call)


class _Syncer(LocalSteps):
    def __init__(
        self,
        job: Attempts,
        model: torch.nn.Module,
        shared: _Shared,
        every: int,
        fragments: list[list[int]],
        compress: str | None,
    ) -> None:
        self._job, self._model, self._shared = job, model, shared
        self._every, self._fragments, self._compress = every, fragments, compress
        self._group: Group | None = None
        self._dup: Group | None = None  # so that the program's own calls do not queue behind a fragment
        self._flight: _Flight | None = None
        self._asks = False

    def _turn(self, step: int) -> tuple[int, range]:
        """Return the number of the latest sync, counted from 1, and the steps during which it travels."""
        count = len(self._fragments)
        turn = ((step + 1) * count - 1) // self._every
        return turn, range(turn * self._every // count, (turn + 1) * self._every // count)

    def syncs_at(self, step: int) -> bool:
        return self._turn(step)[1].start == step

    def ask_for_meeting(self) -> None:
        self._asks = True

    def is_unmerged(self, step: int) -> bool:
        return self._shared.merged_at != step

    async def attach(self, group: Group) -> None:
        self._group = group
        self._drop_flight()
        await self._close_dup()

    async def pause(self) -> None:
        self.calls_meeting = self._asks = False
        if self._flight and self._group is self._job.group:
            await self._await_flight(self._flight)
        await self._close_dup()

    async def _close_dup(self) -> None:
        dup, self._dup = self._dup, None
        if dup is not None:
            await dup.close()

    async def before_step(self, number: int) -> None:
        if self._dup is None:
            self._dup = public_group(await self._job.group._internal.dup("DiLoCo"))
            self._calls = DetachedCalls(self._dup._internal.dispatcher)
        if self._flight and number not in self._flight.steps:  # the program has set the step
            self._drop_flight()
        turn, steps = self._turn(number)
        if steps.start == number and self._flight is None:
            # Before the first turn there is no progress, but a rank may already ask for a meeting.
            self._launch(steps, self._fragments[(turn - 1) % len(self._fragments)] if turn else [])

    @guarded
    def _launch(self, steps: range, indices: list[int]) -> None:
        own, asks = self._shared.progress(indices), np.array([self._asks], np.uint8)
        average, calls = [each.clone() for each in own], [self._calls.all_reduce(asks, "max", timeout=None)]
        if indices:
            calls.append(self._calls.all_reduce(average, "avg", self._compress, timeout=None))
        self._shared.note_sent(steps.stop, dict(zip(indices, own, strict=True)))
        self._flight, self._asks = _Flight(steps, average, asks, calls), False

    def _drop_flight(self) -> None:
        """Give a sync up. Nothing is lost, since the fragment's next one has its progress too."""
        flight, self._flight = self._flight, None
        self._shared.note_sent(0, {})
        give_up(flight.calls if flight else [])

    def _landing(self, step: int) -> _Flight | None:
        return self._flight if self._flight and self._flight.steps.stop == step + 1 else None

    async def before_vote(self) -> None:
        if flight := self._landing(self._job.copy.step):
            await self._await_flight(flight)

    async def _await_flight(self, flight: _Flight) -> None:
        try:
            async with asyncio.timeout(finite(self._calls.op_timeout)):
                await _until_landed(flight)
        except TimeoutError:
            for call in flight.calls:
                call.time_out(self._calls.op_timeout)
            await _until_landed(flight)
        if errors := [call.error for call in flight.calls if call.error]:
            raise errors[0]

    def after_commit(self) -> None:
        if flight := self._landing(self._job.copy.step - 1):
            self._flight, self.calls_meeting = None, bool(flight.asks[0])
            if flight.average:
                self._shared.step(flight.average)

    async def merge(self, group: Group, step: int) -> bool:
        self._drop_flight()
        shared = self._shared
        average = await group.all_reduce(shared.progress(list(range(len(shared.weights)))), "avg", self._compress)
        await BufferSharer(group).share(dict(self._model.named_buffers()))
        if is_agreed := await group._internal.commit(True):
            for parameter, weight, progress in zip(shared.parameters, shared.weights, average, strict=True):
                parameter.detach().copy_(weight.sub_(progress))
            shared.note_merged(step)
        return is_agreed

    def close(self) -> None:
        self._drop_flight()
