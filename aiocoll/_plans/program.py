"""Turns a kind of call into what the engine runs."""

import itertools
import math
from typing import Any, NamedTuple

import msgpack

from .. import _engine
from .._engine.codes import COLLECTIVE, RECEIVE, SEND
from .._model.spec import VARIES, Spec, digest
from . import tuning
from .plan import WHOLE, Buffer, Copy, Layout, Receive, Reduce, Send, Span, Task
from .widening import needs_widening

COUNT_BYTES = 8  # a backend's uneven all_to_all first swaps its counts


class Program(NamedTuple):
    call: _engine.Call
    spec: Spec
    algorithm: str


class _Stage(NamedTuple):
    choice: tuning.Choice
    dtype: str = ""
    itemsize: int = 1
    base: int = 0  # where its part of the arrays starts, in bytes
    finds_launch_time: bool = False


def compile_call(
    spec: Spec, rank: int, layout: Layout, group_id: str = "", backend: str | None = None, ordered: bool = False
) -> Program:
    """With a `backend` the engine only matches the call and, if it is `ordered`, places it in a GPU's launch order."""
    spec = spec._replace(backend=backend)
    kind = COLLECTIVE if spec.peer < 0 else SEND if spec.name.startswith("send") else RECEIVE
    facts, held = msgpack.packb(spec.facts()), spec.backend is not None
    stream = digest((group_id, spec.pair(rank))) if ordered else None
    call = _engine.Call(kind, spec.signature(), facts, spec.peer, spec.tag, spec.name == "recv_object", held, stream)
    stages = _stages(spec, rank, layout) if kind == COLLECTIVE else []
    if stages and ordered:
        stages.append(_Stage(tuning.all_reduce(rank, layout, 1, 8), "uint64", 8, finds_launch_time=True))
    for stage in stages:
        op = "max" if stage.finds_launch_time else spec.op or ""
        plan, divisor = stage.choice.schedule, len(layout) if op == "avg" else 1
        call.add_stage(
            [_task(task, stage, divisor) for task in plan.outgoing],
            [_task(task, stage, divisor) for task in plan.incoming],
            plan.segment * stage.itemsize,
            plan.scratch * stage.itemsize,
            plan.windows,
            plan.depth,
            stage.dtype,
            op,
            stage.choice.widened,
        )
    return Program(call, spec, spec.backend or (stages[0].choice.name if stages else "mailbox"))


def _stages(spec: Spec, rank: int, layout: Layout) -> list[_Stage]:
    root, even = spec.root or 0, not any(VARIES in form.shape for form in spec.forms)
    if spec.backend is not None and spec.name == "all_to_all" and not even:
        counts = (COUNT_BYTES,) * len(layout)
        return [_Stage(tuning.all_to_all(rank, layout, counts, counts, False))]
    if spec.name == "broadcast_object":
        return [_Stage(tuning.broadcast_object(rank, layout, root))]
    if spec.name in ("all_gather_object", "split", "dup"):
        return [_Stage(tuning.all_gather_object(rank, layout))]
    if spec.name == "gather_object":
        return [_Stage(tuning.gather_object(rank, layout, root))]
    if spec.backend is not None or not spec.forms:
        return [_Stage(tuning.barrier(rank, layout))]
    if spec.name == "all_reduce":
        return _all_reduce_stages(spec, rank, layout)
    if spec.name == "broadcast":
        size = sum(math.prod(form.shape) * form.itemsize for form in spec.forms)
        return [_Stage(tuning.broadcast(rank, layout, size, root))]

    dtype, itemsize, _ = spec.forms[0]
    narrow = needs_widening(dtype, spec.op)
    if spec.name == "reduce":
        return [_Stage(tuning.reduce(rank, layout, spec.numel_in, itemsize, root, narrow), dtype, itemsize)]
    assert spec.counts is not None
    if spec.name == "reduce_scatter":
        elements = tuple(count * spec.row for count in spec.counts)
        return [_Stage(tuning.reduce_scatter(rank, layout, elements, itemsize, narrow), dtype, itemsize)]
    sizes = tuple(count * spec.row * itemsize for count in spec.counts)
    if spec.name == "all_gather":
        return [_Stage(tuning.all_gather(rank, layout, sizes))]
    if spec.name == "all_to_all":
        received = tuple(count * spec.row * itemsize for count in spec.recv_counts or spec.counts)
        return [_Stage(tuning.all_to_all(rank, layout, sizes, received, even))]
    return [_Stage((tuning.gather if spec.name == "gather" else tuning.scatter)(rank, layout, sizes, root))]


def _all_reduce_stages(spec: Spec, rank: int, layout: Layout) -> list[_Stage]:
    """Neighbours of one dtype are reduced as one array."""
    stages, base = [], 0
    for (dtype, itemsize), forms in itertools.groupby(spec.forms, lambda form: (form.dtype, form.itemsize)):
        count = sum(math.prod(form.shape) for form in forms)
        choice = tuning.all_reduce(rank, layout, count, itemsize, needs_widening(dtype, spec.op))
        stages.append(_Stage(choice, dtype, itemsize, base))
        base += count * itemsize
    return stages


def _task(task: Task, stage: _Stage, divisor: int) -> tuple[Any, ...]:
    """As py_call.cpp reads it: (kind, delay, needs, span, peers sent to, inputs, divisor)."""

    def in_bytes(span: Span) -> tuple[int, int, int, bool]:
        offset = span.offset if span.buffer in (Buffer.WINDOW, Buffer.BLOB) else span.offset * stage.itemsize
        callers = span.buffer in (Buffer.IN, Buffer.OUT)
        buffer = Buffer.LAUNCH_TIME if callers and stage.finds_launch_time else span.buffer
        size = WHOLE if span.length == WHOLE else span.length * stage.itemsize
        return int(buffer), stage.base * callers + offset, size, span.wide

    step = task.step
    sources: tuple[Span | int, ...] = ()
    if isinstance(step, Reduce):
        sources = step.inputs
    elif not isinstance(step, Send):
        sources = (step.peer if isinstance(step, Receive) else step.source,)
    span = in_bytes(step.span)
    return (
        (Send, Receive, Reduce, Copy).index(type(step)),
        task.round * stage.choice.schedule.lag,
        task.needs,
        span,
        step.peers if isinstance(step, Send) else (),
        [(-1, in_bytes(source)) if isinstance(source, Span) else (source, span) for source in sources],
        divisor if isinstance(step, Reduce) and step.final else 1,
    )
