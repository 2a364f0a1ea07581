"""Turns a kind of call into what the engine runs."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import msgspec

from .. import _engine
from .._engine import Buffer, CallKind, Cargo, TaskKind
from .._model.collectives import ALL_TO_ALL, Payload
from .._model.spec import VARIES, Spec, digest
from . import tuning
from .algorithms.hosts import Hosts, hosts_of
from .plan import WHOLE, Copy, Layout, Receive, Reduce, Send, Span, Task
from .widening import codec_for

_TASK_KINDS = {Send: TaskKind.SEND, Receive: TaskKind.RECEIVE, Reduce: TaskKind.REDUCE, Copy: TaskKind.COPY}
_CARGOES = {Payload.OBJECT: Cargo.OBJECT, Payload.STATE: Cargo.STATE}
COUNT_BYTES = 8  # a backend's uneven all_to_all first swaps its counts


class Program(NamedTuple):
    call: _engine.Call
    spec: Spec


class _Stage(NamedTuple):
    choice: tuning.Choice
    dtype: str = ""
    itemsize: int = 1
    base: int = 0  # where its part of the arrays starts, in bytes
    finds_launch_time: bool = False
    op: str = ""  # if it is not the call's own


def compile_call(
    spec: Spec,
    rank: int,
    layout: Layout,
    latency: float = 0.0,
    group_id: str = "",
    backend: str | None = None,
    ordered: bool = False,
) -> Program:
    """Build a call's program. With a `backend` it only matches the call and, if `ordered`, agrees its launch order."""
    spec, hosts = spec._replace(backend=backend), hosts_of(layout, latency)
    kind, cargo = spec.collective.kind, _CARGOES.get(spec.collective.payload, Cargo.ARRAYS)
    summary = msgspec.msgpack.encode(spec.summary())
    stream = digest((group_id, spec.pair(rank))) if ordered else None
    call = _engine.Call(kind, spec.signature(), summary, spec.peer, spec.tag, cargo, backend is not None, stream)
    stages = _stages(spec, rank, hosts) if kind is CallKind.COLLECTIVE else []
    if stages and ordered:
        stages.append(_Stage(tuning.all_reduce(rank, hosts, 1, 8), "uint64", 8, finds_launch_time=True, op="max"))
    for stage in stages:
        op = stage.op or spec.op or ""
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
            stage.choice.codec,
            stage.choice.writes_back,
        )
    return Program(call, spec)


def _stages(spec: Spec, rank: int, hosts: Hosts) -> list[_Stage]:
    collective, even = spec.collective, not any(VARIES in form.shape for form in spec.forms)
    if spec.backend is not None and collective is ALL_TO_ALL and not even:
        counts = (COUNT_BYTES,) * hosts.size
        return [_Stage(tuning.all_to_all(rank, hosts, counts, counts, False))]
    if not hasattr(tuning, spec.name):
        raise NotImplementedError(f"{spec.name} has no algorithm: tuning.py needs a function of that name")
    if spec.backend is not None or (collective.payload is Payload.ARRAYS and not spec.forms):
        return [_Stage(tuning.barrier(rank, hosts))]  # there is nothing to move, but the calls must be matched

    root = {"root": spec.root} if collective.rooted else {}
    choose = functools.partial(getattr(tuning, spec.name), rank, hosts, **root)
    if collective.payload is Payload.VOTE:
        return [_Stage(choice, "uint8", op="min") for choice in choose()]
    if collective.payload is not Payload.ARRAYS:
        return [_Stage(choose())]
    if collective.has_blocks:
        dtype, itemsize, _ = spec.forms[0]
        unit = spec.row if collective.reduces else spec.row * itemsize
        sizes = [tuple(rows * unit for rows in counts) for counts in (spec.counts, spec.recv_counts) if counts]
        if collective.reduces:
            return [_Stage(choose(*sizes, itemsize, codec=codec_for(spec, dtype)), dtype, itemsize)]
        return [_Stage(choose(*sizes, even) if spec.recv_counts else choose(*sizes))]
    if not collective.reduces:
        return [_Stage(choose(sum(math.prod(form.shape) * form.itemsize for form in spec.forms)))]
    stages, base = [], 0  # neighbours of one dtype are reduced as one array
    for (dtype, itemsize), forms in itertools.groupby(spec.forms, lambda form: (form.dtype, form.itemsize)):
        count = sum(math.prod(form.shape) for form in forms)
        compressed = spec.compress and tuning.compressed(rank, hosts, count, itemsize, spec.compress)
        stages.append(
            _Stage(compressed or choose(count, itemsize, codec=codec_for(spec, dtype)), dtype, itemsize, base)
        )
        base += count * itemsize
    return stages


def _task(task: Task, stage: _Stage, divisor: int) -> tuple[Any, ...]:
    """Lay a task out for py_call.cpp: (kind, delay, needs, span, peers sent to, inputs, divisor, merges, may lend)."""

    def in_bytes(span: Span) -> tuple[Buffer, int, int, bool]:
        offset = span.offset if span.buffer in (Buffer.WINDOW, Buffer.BLOB) else span.offset * stage.itemsize
        callers = span.buffer in (Buffer.IN, Buffer.OUT)
        buffer = Buffer.LAUNCH_TIME if callers and stage.finds_launch_time else span.buffer
        size = WHOLE if span.length == WHOLE else span.length * stage.itemsize
        return buffer, stage.base * callers + offset, size, span.encoded

    step = task.step
    sources: tuple[Span | int, ...] = ()
    if isinstance(step, Reduce):
        sources = step.inputs
    elif not isinstance(step, Send):
        sources = (step.peer if isinstance(step, Receive) else step.source,)
    span = in_bytes(step.span)
    return (
        _TASK_KINDS[type(step)],
        task.round * stage.choice.schedule.lag,
        task.needs,
        span,
        step.peers if isinstance(step, Send) else (),
        [(-1, in_bytes(source)) if isinstance(source, Span) else (source, span) for source in sources],
        divisor if isinstance(step, Reduce) and step.final else 1,
        step.merges if isinstance(step, Reduce) else (),
        task.steady and (bool(stage.choice.schedule.incoming) or span[2] <= tuning.LONE_LOAN),
    )
