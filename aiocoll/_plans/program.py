"""Turns a call into what the engine runs: its description, its sizes, and the plan for its class of sizes."""

import functools
import itertools
import math
from typing import NamedTuple

from .. import _engine
from .._engine import CallKind, Cargo, Sizing, size_class
from .._model import collectives
from .._model.collectives import Collective, Payload
from .._model.spec import NUMBER, VARIES, Spec, digest
from .algorithms.hosts import hosts_of
from .plan import Layout
from .stages import Part, PlanKey, compile_plan
from .tuning import smallest_class

PLANS_KEPT = 512

_CARGOES = {Payload.OBJECT: Cargo.OBJECT, Payload.STATE: Cargo.STATE}
_FOR_NUMBERS = {collectives.BROADCAST: collectives.BROADCAST_OBJECT, collectives.REDUCE: collectives.GATHER_OBJECT}
_SIZINGS = {
    collectives.ALL_GATHER: Sizing.GATHER,
    collectives.GATHER: Sizing.GATHER,
    collectives.SCATTER: Sizing.SCATTER,
    collectives.REDUCE_SCATTER: Sizing.REDUCE_SCATTER,
    collectives.ALL_TO_ALL: Sizing.ALL_TO_ALL,
}


class Program(NamedTuple):
    call: _engine.Call
    spec: Spec

    @property
    def sizing(self) -> Sizing:
        """How the binding may find the program of a like call with other dimensions."""
        if self.spec.keys is not None or self.spec.backend is not None or not self.spec.forms:
            return Sizing.FIXED
        return _SIZINGS.get(self.spec.collective, Sizing.WHOLE)


class Compiler:
    """Builds the programs of one rank of one group."""

    def __init__(
        self, rank: int, layout: Layout, latency: float = 0.0, group_id: str = "", crowded: bool = False
    ) -> None:
        hosts = hosts_of(layout, latency, crowded)
        self._rank, self._group_id, self._smallest_class = rank, group_id, smallest_class(hosts)
        self._plan = functools.lru_cache(PLANS_KEPT)(functools.partial(compile_plan, rank, hosts))

    def compile(self, spec: Spec, backend: str | None = None, ordered: bool = False) -> Program:
        """With a `backend`, the program only matches the call and, if `ordered`, agrees its launch order."""
        spec = spec._replace(backend=backend) if backend else spec
        collective, sizes, parts = _measure(spec, self._smallest_class)
        varies = any(VARIES in form.shape for form in spec.forms[:1])
        finds_counts, offloaded = spec.offered is not None, backend is not None
        key = PlanKey(collective, parts, spec.op, spec.root, spec.compress, varies, finds_counts, offloaded, ordered)
        cargo = Cargo.STATE if finds_counts else _CARGOES.get(collective.payload, Cargo.ARRAYS)
        stream = digest((self._group_id, spec.pair(self._rank))) if ordered else None
        dimensions = *spec.dimensions(), sizes, spec.row * spec.forms[0].itemsize if finds_counts else 0
        signature, outline = spec.outline()
        size = spec.nbytes if offloaded else None
        call = _engine.Call(
            collective.kind, signature, outline, self._plan(key), spec.peer, cargo, size, stream, dimensions
        )
        return Program(call, spec)


def _measure(spec: Spec, smallest: int) -> tuple[Collective, list[int], tuple[Part, ...]]:
    """Return the collective whose algorithm the call takes, the sizes that its plan needs, and their classes.

    The binding's fitting.cpp finds the same for a single array.
    """
    collective, forms = spec.collective, spec.forms
    if forms and forms[0] is NUMBER:
        return _FOR_NUMBERS.get(collective, collectives.ALL_GATHER_OBJECT), [], ()
    if collective.payload is not Payload.ARRAYS:
        return collective, list(itertools.accumulate(spec.counts or ())), ()
    if not forms or spec.backend is not None or collective.kind is not CallKind.COLLECTIVE:
        return collective, [], ()
    if collective.has_blocks:
        dtype, itemsize, shape = forms[0]
        row = spec.row if collective.reduces else spec.row * itemsize
        sizes = [end * row for counts in (spec.counts, spec.recv_counts) for end in itertools.accumulate(counts or ())]
        if spec.offered is not None or (collective is collectives.ALL_TO_ALL and VARIES in shape):
            return collective, sizes, (Part(0),)  # no rank knows all the sizes, so they must sway nothing
        largest = size_class(max(max(spec.counts or ()) * row, smallest))
        return collective, sizes, (Part(largest, dtype, itemsize) if collective.reduces else Part(largest),)
    if not collective.reduces:
        size = sum(math.prod(form.shape) * form.itemsize for form in forms)
        return collective, [size], (Part(size_class(max(size, smallest))),)
    sizes, parts = [], []  # neighbours of one dtype are reduced as one array
    for (dtype, itemsize), alike in itertools.groupby(forms, lambda form: (form.dtype, form.itemsize)):
        sizes.append(sum(math.prod(form.shape) for form in alike))
        parts.append(Part(size_class(max(sizes[-1], smallest)), dtype, itemsize))
    return collective, sizes, tuple(parts)
