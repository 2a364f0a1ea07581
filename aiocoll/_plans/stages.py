"""Chooses the stages of a class of calls, and lays them out for the engine."""

import functools
from typing import Any, NamedTuple

from .. import _engine
from .._engine import Buffer, CallKind, TaskKind
from .._model.collectives import ALL_TO_ALL, Collective, Payload
from . import tuning
from .algorithms.hosts import Hosts
from .plan import WHOLE, Copy, Receive, Reduce, Send, Span, Task
from .sizes import block_sizes, terms_of, whole_size
from .widening import codec_for

_TASK_KINDS = {Send: TaskKind.SEND, Receive: TaskKind.RECEIVE, Reduce: TaskKind.REDUCE, Copy: TaskKind.COPY}
_COUNT_BYTES = 8
_ANY_SIZE = 1 << 48


class Part(NamedTuple):
    """What one stage moves. Unless it reduces, its elements are bytes."""

    size_class: int  # of its elements, or of those of its largest block; 0 if there is no bound
    dtype: str = ""
    itemsize: int = 1


class PlanKey(NamedTuple):
    """All that a plan depends on, within one rank of one group."""

    collective: Collective
    parts: tuple[Part, ...]
    op: str | None
    root: int | None
    compress: str | None
    varies: bool  # the ranks' blocks may differ in length
    finds_counts: bool
    offloaded: bool
    ordered: bool


class _Stage(NamedTuple):
    choice: tuning.Choice
    dtype: str = ""
    itemsize: int = 1
    bases: tuple[int, int] = (0, 0)  # where its parts of the input and the output start, in bytes
    stand_in: Buffer | None = None  # for both of those
    op: str = ""  # if it is not the call's own


def compile_plan(rank: int, hosts: Hosts, key: PlanKey) -> _engine.Plan:
    stages = _stages(rank, hosts, key) if key.collective.kind is CallKind.COLLECTIVE else []
    if stages and key.ordered:
        stages.append(_Stage(tuning.all_reduce(rank, hosts, 1, 8), "uint64", 8, stand_in=Buffer.LAUNCH_TIME, op="max"))
    formulas = _Formulas()
    addends = rank + 1 if key.collective.prefix else hosts.size
    laid_out = [_lay_out(stage, stage.op or key.op or "", addends, formulas) for stage in stages]
    size_class = key.parts[0].size_class if key.parts else 0
    return _engine.Plan(
        list(formulas.numbers), laid_out, size_class, tuning.smallest_class(hosts), hosts.size * key.finds_counts
    )


def _stages(rank: int, hosts: Hosts, key: PlanKey) -> list[_Stage]:
    collective = key.collective
    if key.offloaded and collective is ALL_TO_ALL and key.varies:  # the backend needs the counts to be checked
        counts = (_COUNT_BYTES,) * hosts.size
        return [_Stage(tuning.all_to_all(rank, hosts, counts, counts, False))]
    if not hasattr(tuning, collective.name):
        raise NotImplementedError(f"{collective.name} has no algorithm: tuning.py needs a function of that name")
    if key.offloaded or (collective.payload is Payload.ARRAYS and not key.parts):
        return [_Stage(tuning.barrier(rank, hosts))]  # there is nothing to move, but the calls must be matched

    root = {"root": key.root} if collective.rooted else {}
    choose = functools.partial(getattr(tuning, collective.name), rank, hosts, **root)
    if collective.payload is Payload.VOTE:
        return [_Stage(choice, "uint8", op="min") for choice in choose()]
    if collective.payload is not Payload.ARRAYS:
        return [_Stage(choose(block_sizes(0, hosts.size, _ANY_SIZE)) if collective.scatters else choose())]
    if collective.has_blocks:
        largest, dtype, itemsize = key.parts[0]
        blocks, received = (block_sizes(first, hosts.size, largest or _ANY_SIZE) for first in (0, hosts.size))
        if collective.reduces:
            return [_Stage(choose(blocks, itemsize, codec=codec_for(key.op, dtype)), dtype, itemsize)]
        stage = _Stage(choose(blocks, received, not key.varies) if collective is ALL_TO_ALL else choose(blocks))
        return [_counting(rank, hosts, collective), stage] if key.finds_counts else [stage]
    if not collective.reduces:
        return [_Stage(choose(whole_size(0, key.parts[0].size_class)))]
    stages, base = [], 0
    for number, (largest, dtype, itemsize) in enumerate(key.parts):
        count = whole_size(number, largest)
        compressed = key.compress and tuning.compressed(rank, hosts, count, itemsize, key.compress)
        choice = compressed or choose(count, itemsize, codec=codec_for(key.op, dtype))
        stages.append(_Stage(choice, dtype, itemsize, (base, base)))
        base += count * itemsize
    return stages


def _counting(rank: int, hosts: Hosts, collective: Collective) -> _Stage:
    """Return the stage in which each rank learns how many rows every other has for it."""
    counts = (_COUNT_BYTES,) * hosts.size
    swaps = collective is ALL_TO_ALL
    choice = tuning.all_to_all(rank, hosts, counts, counts, True) if swaps else tuning.all_gather(rank, hosts, counts)
    return _Stage(choice, bases=(sum(counts), 0), stand_in=Buffer.COUNTS)


class _Formulas:
    """Numbers a plan's offsets and lengths, each once, in the form that py_call.cpp reads."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[int, tuple[tuple[int, ...], ...]], int] = {}

    def number(self, value: int) -> int:
        terms = terms_of(value)
        marks = tuple(sorted((factor, *mark) for mark, factor in terms.items() if mark))
        return self.numbers.setdefault((terms.get(None, 0), marks), len(self.numbers))


def _lay_out(stage: _Stage, op: str, addends: int, formulas: _Formulas) -> tuple[Any, ...]:
    """Lay a stage out for py_call.cpp, in bytes."""
    plan, itemsize = stage.choice.schedule, stage.itemsize

    def span_of(span: Span) -> tuple[Buffer, int, int, bool, bool]:
        buffer, whole = span.buffer, span.length == WHOLE
        offset = span.offset if buffer in (Buffer.WINDOW, Buffer.BLOB) else span.offset * itemsize
        if buffer in (Buffer.IN, Buffer.OUT):
            buffer, offset = stage.stand_in or buffer, offset + stage.bases[buffer is Buffer.OUT]
        return (
            buffer,
            formulas.number(offset),
            formulas.number(0 if whole else span.length * itemsize),
            whole,
            span.encoded,
        )

    def task_of(task: Task) -> tuple[Any, ...]:
        step = task.step
        sources: tuple[Span | int, ...] = ()
        if isinstance(step, Reduce):
            sources = step.inputs
        elif not isinstance(step, Send):
            sources = (step.peer if isinstance(step, Receive) else step.source,)
        span = span_of(step.span)
        return (
            _TASK_KINDS[type(step)],
            task.round * plan.lag,
            task.needs,
            span,
            step.peers if isinstance(step, Send) else (),
            [(-1, span_of(source)) if isinstance(source, Span) else (source, span) for source in sources],
            addends if isinstance(step, Reduce) and step.final and op == "avg" else 1,
            step.merges if isinstance(step, Reduce) else (),
            task.steady and (bool(plan.incoming) or step.span.length * itemsize <= tuning.LONE_LOAN),
        )

    tasks = [list(map(task_of, queue)) for queue in (plan.outgoing, plan.incoming)]
    memory = map(int, (plan.segment * itemsize, plan.scratch * itemsize, plan.windows, plan.depth))
    return *tasks, *memory, stage.dtype, op, stage.choice.codec, stage.choice.writes_back
