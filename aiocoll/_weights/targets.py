"""Writes a version into a subscriber's arrays, and notices when something else has written to them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._model.pins import pin
from .._model.states import unpack_object
from . import copying, deltas, leaves, staging
from .leaves import Leaf, Target
from .manifest import Part, Request, bare, show
from .mirror import Arrival
from .plan import Plan


class Written(NamedTuple):
    """What the arrays should still hold."""

    plan: Plan
    digests: dict[int, int]  # by a segment's start

    @classmethod
    def of(cls, arrival: Arrival) -> "Written":
        pieces = ((piece, arrival.contents[index].digests) for index, piece in enumerate(arrival.plan.pieces))
        pairs = (pair for piece, digests in pieces for pair in zip(piece.segments, digests, strict=True))
        return cls(arrival.plan, {segment.start: digest for segment, digest in pairs})


def read_again(into: Any, request: Request) -> Target:
    """List the arrays that `into` holds now. They may be new ones, but must have the form that was subscribed with."""
    found = leaves.read_target(into)
    if odd := {bare(leaf.part) for leaf in found.leaves}.symmetric_difference(request.parts or ()):
        raise ValueError(
            f"into{show(min(odd, key=repr).path)} has been added, removed, or given another shape or dtype since "
            "subscribe(). Subscribe again."
        )
    return found


def write(arrival: Arrival, target: Target) -> None:
    """Copy all of a version, and not only what changed, so that the result does not depend on what was there."""
    values = values_of(arrival)
    try:
        _write(arrival, target, values)
    except BaseException:  # as from a signal's handler, which must not leave a mixture
        _write(arrival, target, values)
        raise


def values_of(arrival: Arrival) -> dict[Any, Any]:
    return {path: unpack_object(value) for path, value in arrival.values.items()}


def _write(arrival: Arrival, target: Target, values: dict[Any, Any]) -> None:
    firsts: dict[int, Leaf] = {}  # of tied arrays, only one
    for number, leaf in enumerate(target.leaves):
        if bare(leaf.part) in arrival.plan.segments:
            firsts.setdefault(number if leaf.part.tied_to is None else leaf.part.tied_to, leaf)
    staging.copy_in(each for leaf in firsts.values() for each in _copies(arrival, leaf.part, leaf.content))
    for leaf in firsts.values():
        if leaf.is_plain:
            leaves.assign(leaf, values[leaf.part.path])
    target.load_copies()


def _copies(arrival: Arrival, part: Part, array: Any) -> Iterator[staging.Copy]:
    for _, box, start, end in arrival.plan.stretches[bare(part)]:
        yield staging.Copy(copying.view(array, box.within(part.box)), arrival.memory[start:end], part.dtype)


class Inspection:
    """Checks the arrays before an update is handed out. It is made on the user's thread, and runs on another."""

    def __init__(self, arrival: Arrival, targets: list[Leaf], written: Written | None) -> None:
        self._arrival, self._targets, self._written = arrival, targets, written
        views = ((leaf, copying.host_view(leaf.content)) for leaf in targets if leaf.part.tied_to is None)
        self._views = [(leaf.part, view) for leaf, view in views if view is not None]
        self._pins = pin([view for _, view in self._views])

    def run(self) -> list[str]:
        """Return the paths of the arrays that have been changed. Raises `ValueError` if the version cannot fit."""
        self._check_ties()
        return list(dict.fromkeys(self._changed(self._written))) if self._written else []

    def _changed(self, written: Written) -> Iterator[str]:
        for part, view in self._views:
            for segment in written.plan.segments.get(bare(part), ()):
                memory = copying.bytes_in(view[segment.box.within(part.box)])
                if deltas.digest(memory) != written.digests[segment.start]:
                    yield f"into{show(part.path)}"
                    break

    def _check_ties(self) -> None:
        segments, firsts = self._arrival.plan.segments, dict[int, Leaf]()
        for number, leaf in enumerate(self._targets):
            if bare(leaf.part) not in segments:
                continue
            first = firsts.setdefault(number if leaf.part.tied_to is None else leaf.part.tied_to, leaf)
            if segments[bare(first.part)] != segments[bare(leaf.part)] and not self._are_equal(first, leaf):
                raise ValueError(
                    f"into{show(first.part.path)} and into{show(leaf.part.path)} share their memory, but are published "
                    "with different values"
                )

    def _are_equal(self, one: Leaf, other: Leaf) -> bool:
        return np.array_equal(self._assemble(one), self._assemble(other))

    def _assemble(self, leaf: Leaf) -> copying.Bytes:
        array = np.empty(leaf.part.box.shape, f"V{leaf.part.itemsize}")
        staging.copy_in(_copies(self._arrival, leaf.part, array))
        return copying.bytes_in(array)
