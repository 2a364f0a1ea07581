"""The calls on a group. Each checks its arguments, describes itself in a `Spec`, and starts."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy import ndarray

from .._base.values import DEFAULT, choice, integer
from .._engine import COMPUTED, IN_PLACE, SNAPSHOT
from .._model import collectives, states
from .._model.arrays import Array, as_array, empty_like, form_of, result_of
from .._model.collectives import Collective
from .._model.operands import (
    Bundle,
    any_clash,
    bundle,
    check_compressible,
    check_fit,
    check_output,
    check_outputs,
    clashes,
    equal_counts,
    read_counts,
    reduction,
    rows_of,
    without_twins,
)
from .._model.spec import VARIES, Shape, Spec
from .completion import guarded
from .dispatcher import Dispatcher
from .starter import R, Starter, Timeout, repeatable

Counts: TypeAlias = Sequence[int] | ndarray[Any, Any] | None

_BARRIER = Spec(collectives.BARRIER)


class Calls(Starter[R]):
    """Every call starts at once, and takes its place in the group's order when it is made.

    `timeout=` counts from the call: left out it is the group's `op_timeout`, and None waits for ever. A call that times
    out or is cancelled breaks the group, unless it is a probe, or a receive on the CPU. Leave a call's arrays alone
    until it has ended.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self.rank, self.size = dispatcher.local.rank, dispatcher.local.size

    @repeatable
    def all_reduce(
        self, x: Any, op: str = "sum", compress: str | None = None, *, out: Any = None, timeout: Timeout = DEFAULT
    ) -> R:
        """Reduce `x` over all ranks, in place, and return it. `x` may be a list or a dict of arrays.

        Args:
            op: "sum", "prod", "min" or "max"; "avg" for floats; "band", "bor" or "bxor" for integers.
            compress: "bf16" or "int8" sends a sum or an average of floats between hosts in fewer bits.
            out: Takes the result in place of `x`, which then stays untouched even if the call fails.
        """
        if compress is not None:
            compress = choice(compress, "compress", collectives.COMPRESSIONS)
        if out is not None:
            return self._all_reduce_into(x, op, compress, out, timeout)
        arrays = bundle(x, "x")
        arrays = without_twins(arrays, check_outputs(arrays, "x"))
        return self._submit(_all_reduce_of(arrays, op, compress), [], arrays.arrays, IN_PLACE, timeout, x)

    def _all_reduce_into(self, x: Any, op: str, compress: str | None, out: Any, timeout: Timeout) -> R:
        inputs, outputs = bundle(x, "x"), bundle(out, "out")
        if inputs.keys != outputs.keys:
            raise ValueError("out must hold the same keys as x, with the same dtypes")
        for source, target in zip(inputs.arrays, outputs.arrays, strict=True):
            check_fit(target, "out", source, source.data.shape)
        twins = check_outputs(outputs, "out")
        if inputs.keys is None:
            overlap = clashes(inputs.arrays[0], outputs.arrays[0], 0)
        else:
            overlap = any_clash(inputs.arrays, outputs.arrays, twins)
        inputs, outputs = without_twins(inputs, twins), without_twins(outputs, twins)
        spec = _all_reduce_of(outputs, op, compress)
        return self._submit(spec, inputs.arrays, outputs.arrays, SNAPSHOT * overlap, timeout, out)

    @repeatable
    def broadcast(self, x: Any, root: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Copy the root's `x` into every other rank's, and return it. `x` may be a list or a dict of arrays."""
        root = self._rank(root, "root")
        arrays = bundle(x, "x")
        spec = _spec_of(collectives.BROADCAST, arrays, root=root)
        if root == self.rank:
            return self._submit(spec, arrays.arrays, [], 0, timeout, x)
        check_outputs(arrays, "x")
        return self._submit(spec, [], arrays.arrays, 0, timeout, x)

    @repeatable
    def reduce(self, x: Any, root: int = 0, op: str = "sum", *, timeout: Timeout = DEFAULT) -> R:
        """Reduce `x` over all ranks into the root's `x`, and return it. On other ranks it is unchanged."""
        array, root = as_array(x, "x"), self._rank(root, "root")
        spec = _spec_of(collectives.REDUCE, Bundle([array]), root=root, op=reduction(op, [array]))
        if root != self.rank:
            return self._submit(spec, [array], [], 0, timeout, x)
        check_output(array, "x")
        return self._submit(spec, [], [array], IN_PLACE, timeout, x)

    @repeatable
    def all_gather(self, x: Any, *, out: Any = None, counts: Counts = None, timeout: Timeout = DEFAULT) -> R:
        """Return every rank's `x`, stacked to the shape `(size, *x.shape)`.

        Args:
            out: Takes the result. It may also have the blocks joined along axis 0.
            counts: Each rank's number of rows, if those differ. Every rank passes the same, and the blocks are joined
                along axis 0.
        """
        return self._gather(collectives.ALL_GATHER, x, None, out, counts, timeout)

    @repeatable
    def gather(self, x: Any, root: int = 0, *, out: Any = None, counts: Counts = None, timeout: Timeout = DEFAULT) -> R:
        """Return on the root what `all_gather` does. Other ranks get None, and their `out` is ignored."""
        return self._gather(collectives.GATHER, x, self._rank(root, "root"), out, counts, timeout)

    def _gather(
        self, collective: Collective, x: Any, root: int | None, out: Any, counts: Counts, timeout: Timeout
    ) -> R:
        block = as_array(x, "x")
        spec, shapes, offset = self._blocks(collective, block, "x", root, counts)
        if root not in (None, self.rank):
            return self._submit(spec._replace(numel_out=0), [block], [], 0, timeout, None, ignored=out)
        whole, flags, result = _output(out, block, *shapes)
        flags |= SNAPSHOT * (out is not None and clashes(block, whole, offset))
        return self._submit(spec, [block], [whole], flags, timeout, result)

    @repeatable
    def scatter(self, x: Any, root: int = 0, *, out: Any, counts: Counts = None, timeout: Timeout = DEFAULT) -> R:
        """Copy each rank's block of the root's `x` into its `out`, and return that. Other ranks pass None as `x`.

        It is the inverse of `gather`, and takes the same shapes and `counts`.
        """
        block, root = as_array(out, "out"), self._rank(root, "root")
        check_output(block, "out")
        spec, shapes, offset = self._blocks(collectives.SCATTER, block, "out", root, counts)
        spec = spec._replace(numel_in=spec.numel_out * (root == self.rank), numel_out=spec.numel_in)
        if root != self.rank:
            return self._submit(spec, [], [block], 0, timeout, out, ignored=x)
        whole = as_array(x, "x")
        check_fit(whole, "x", block, *shapes)
        return self._submit(spec, [whole], [block], SNAPSHOT * clashes(block, whole, offset), timeout, out)

    def _blocks(
        self, collective: Collective, block: Array, label: str, root: int | None, counts: Counts
    ) -> tuple[Spec, list[Shape], int]:
        """Return the call, the shapes that the whole may have, and the element at which this rank's block starts."""
        form, numel = form_of(block), block.data.size
        if counts is None:
            rows, row, shapes = (1,) * self.size, numel, [(self.size, *form.shape)]
            if form.shape:
                shapes.append((self.size * form.shape[0], *form.shape[1:]))
        else:
            rows, rest = read_counts(counts, "counts", self.size), form.shape[1:]
            if rows_of(block, label) != rows[self.rank]:
                raise ValueError(f"counts[{self.rank}] is {rows[self.rank]}, but {label} has {form.shape[0]} rows")
            row, shapes, form = math.prod(rest), [(sum(rows), *rest)], form._replace(shape=(VARIES, *rest))
        spec = Spec(collective, (form,), numel, sum(rows) * row, root=root, counts=rows, row=row)
        return spec, shapes, sum(rows[: self.rank]) * row

    @repeatable
    def reduce_scatter(
        self, x: Any, op: str = "sum", *, out: Any = None, counts: Counts = None, timeout: Timeout = DEFAULT
    ) -> R:
        """Reduce `x` over all ranks, and return this rank's block of axis 0.

        `counts` has each rank's number of rows. Without it, the blocks are those of `numpy.array_split`.
        """
        whole = as_array(x, "x")
        total, rest, op = rows_of(whole, "x"), whole.data.shape[1:], reduction(op, [whole])
        if counts is None:
            rows = tuple(total // self.size + (rank < total % self.size) for rank in range(self.size))
        else:
            rows = read_counts(counts, "counts", self.size, total)
        shape, row = (rows[self.rank], *rest), math.prod(rest)
        block, flags, result = _output(out, whole, *([shape, rest] if shape[0] == 1 else [shape]))
        flags |= SNAPSHOT * (out is not None and clashes(block, whole, sum(rows[: self.rank]) * row))
        spec = Spec(
            collectives.REDUCE_SCATTER, (form_of(whole),), total * row, block.data.size, op, counts=rows, row=row
        )
        return self._submit(spec, [whole], [block], flags, timeout, result)

    @repeatable
    def all_to_all(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        timeout: Timeout = DEFAULT,
    ) -> R:
        """Send block i of axis 0 to rank i, and return the blocks received, joined along axis 0.

        Blocks are equal unless `send_counts` and `recv_counts` give their numbers of rows. To learn the second from the
        first, call `all_to_all(numpy.array(send_counts))`.
        """
        source = as_array(x, "x")
        total, rest, form = rows_of(source, "x"), source.data.shape[1:], form_of(source)
        if send_counts is None:
            sent = equal_counts(total, "x", self.size, "send_counts and recv_counts")
        else:
            sent = read_counts(send_counts, "send_counts", self.size, total)
        if recv_counts is not None:
            received = read_counts(recv_counts, "recv_counts", self.size)
        elif send_counts is None:
            received = sent
        elif out is not None:
            received = equal_counts(rows_of(as_array(out, "out"), "out"), "out", self.size, "recv_counts")
        else:
            raise ValueError("with send_counts, give recv_counts too: all_to_all(numpy.array(send_counts)) finds them")
        if sent[self.rank] != received[self.rank]:
            raise ValueError(f"this rank sends itself {sent[self.rank]} rows, but expects {received[self.rank]}")
        if send_counts is not None or recv_counts is not None:
            form = form._replace(shape=(VARIES, *rest))
        target, flags, result = _output(out, source, (sum(received), *rest))
        flags |= SNAPSHOT * (out is not None and clashes(source, target, None))
        numel_in, numel_out, row = source.data.size, target.data.size, math.prod(rest)
        spec = Spec(collectives.ALL_TO_ALL, (form,), numel_in, numel_out, counts=sent, recv_counts=received, row=row)
        return self._submit(spec, [source], [target], flags, timeout, result)

    @repeatable
    def send(self, x: Any, dst: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Send an array, or a list or a dict of them, to rank `dst`, which may be this rank.

        Messages arrive in order for each peer and tag, independently of collectives. The call ends once `x` may be
        reused. That is usually after the `recv` has been called: a small send may end sooner, but do not rely on it.
        """
        dst, tag = self._rank(dst, "dst"), _tag(tag)
        arrays = bundle(x, "x")
        spec = _spec_of(collectives.SEND, arrays, peer=dst, tag=tag)._replace(numel_out=0)
        return self._submit(spec, arrays.arrays, [], 0, timeout, None)

    @repeatable
    def recv(self, x: Any, src: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Receive the next message from `src` with this tag into `x`, and return that.

        Its dtypes and shapes must be the sender's. On the CPU, cancelling or a timeout breaks nothing and loses no
        message, but leaves `x` undefined. The timeout is then a plain `TimeoutError`.
        """
        src, tag = self._rank(src, "src"), _tag(tag)
        arrays = bundle(x, "x")
        check_outputs(arrays, "x")
        spec = _spec_of(collectives.RECV, arrays, peer=src, tag=tag)._replace(numel_in=0)
        return self._submit(spec, [], arrays.arrays, 0, timeout, x)

    @repeatable
    def barrier(self, *, timeout: Timeout = DEFAULT) -> R:
        """Wait until every rank has called it."""
        return self._submit(_BARRIER, [], [], 0, timeout, None)

    @guarded
    def broadcast_object(self, obj: Any, root: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return a copy of the root's `obj`, a state that is copied at the call. Other ranks' `obj` is ignored."""
        root = self._rank(root, "root")
        spec = Spec(collectives.BROADCAST_OBJECT, root=root)
        own = states.pack_object(obj) if root == self.rank else None  # the root unpacks it too, so all get equal values
        return self._with_blobs(spec, own, timeout, lambda blobs: states.unpack_object(own or blobs[root]))

    @guarded
    def all_gather_object(self, obj: Any, *, timeout: Timeout = DEFAULT) -> R:
        """Return a list of every rank's `obj`, by rank. Each is a state that is copied at the call."""
        return self._collect(collectives.ALL_GATHER_OBJECT, obj, None, timeout)

    @guarded
    def gather_object(self, obj: Any, root: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return on the root what `all_gather_object` does. Other ranks get None."""
        return self._collect(collectives.GATHER_OBJECT, obj, self._rank(root, "root"), timeout)

    @guarded
    def send_object(self, obj: Any, dst: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Send `obj`, a state that is copied at the call, for `recv_object`. It is ordered as `send` is."""
        spec = Spec(collectives.SEND_OBJECT, peer=self._rank(dst, "dst"), tag=_tag(tag))
        return self._with_blobs(spec, states.pack_object(obj), timeout, lambda _: None)

    @guarded
    def recv_object(self, src: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return the next object from `src` with this tag. Cancelling or a timeout loses nothing, as with `recv`."""
        spec = Spec(collectives.RECV_OBJECT, peer=self._rank(src, "src"), tag=_tag(tag))
        return self._with_blobs(spec, None, timeout, lambda blobs: states.unpack_object(blobs[0]))

    @guarded
    def broadcast_state(self, state: Any, root: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return the root's `state`: nested values and arrays of any size, such as a `state_dict()`.

        The root gets that very object. Its arrays are not copied, so leave them alone until the call has ended. Other
        ranks' `state` is ignored, and they get a new one.
        """
        spec = Spec(collectives.BROADCAST_STATE, root=(root := self._rank(root, "root")))
        if root == self.rank:
            return self._with_state(spec, state, timeout, state)
        return self._with_blobs(spec, None, timeout, lambda blobs: states.unpack(blobs[root]))

    @guarded
    def send_state(self, state: Any, dst: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Send a state for `recv_state`. Its arrays are not copied, so leave them alone until the call has ended."""
        spec = Spec(collectives.SEND_STATE, peer=self._rank(dst, "dst"), tag=_tag(tag))
        return self._with_state(spec, state, timeout, None)

    @guarded
    def recv_state(self, src: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return the next state from `src` with this tag, in new memory. Giving up loses nothing, as with `recv`."""
        spec = Spec(collectives.RECV_STATE, peer=self._rank(src, "src"), tag=_tag(tag))
        return self._with_blobs(spec, None, timeout, lambda blobs: states.unpack(blobs[0]))

    @guarded
    def probe(self, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return the rank whose message with this tag has waited longest for a receive.

        Receive it with the call that matches the sender's, in a task of its own if a frozen sender must not hold up the
        others. Each message is reported once, even if its receive is then given up, so keep receiving from that rank
        until you have it. A rank that has closed the group fails no probe, and its earlier messages are still reported.
        Age is by the senders' clocks: a wrong one can only reorder messages that came since the last report.

        Cancelling, or a timeout (a plain `TimeoutError`), breaks and loses nothing. Closing the group ends a probe at
        once, with `AbortedError`.
        """
        program, sender = self._dispatcher.program(Spec(collectives.PROBE, tag=_tag(tag))), bytearray(4)
        return self._start(program, None, sender, COMPUTED, timeout, lambda _: int.from_bytes(sender, sys.byteorder))

    def _with_state(self, spec: Spec, state: Any, timeout: Timeout, result: Any) -> R:
        packed = state if type(state) is states.Packed else states.pack(state)
        program = self._dispatcher.program(spec._replace(numel_in=packed.numel))
        return self._start(program, packed.pieces, None, 0, timeout, result)

    def _collect(self, collective: Collective, obj: Any, root: int | None, timeout: Timeout) -> R:
        own, rank, size = states.pack_object(obj), self.rank, self.size

        def result(blobs: dict[int, bytes]) -> list[Any] | None:
            if root not in (None, rank):
                return None
            return [states.unpack_object(own if other == rank else blobs[other]) for other in range(size)]

        return self._with_blobs(Spec(collective, root=root), own, timeout, result)

    def _with_blobs(self, spec: Spec, own: bytes | None, timeout: Timeout, result: Callable[[Any], Any]) -> R:
        return self._start(self._dispatcher.program(spec), own, None, COMPUTED, timeout, result)

    def _rank(self, value: Any, name: str) -> int:
        return integer(value, name, 0, self.size - 1)


def _spec_of(collective: Collective, arrays: Bundle, **options: Any) -> Spec:
    numel = arrays.numel
    return Spec(collective, arrays.forms, numel, numel, keys=arrays.keys, ties=arrays.ties, **options)


def _all_reduce_of(arrays: Bundle, op: str, compress: str | None) -> Spec:
    op = reduction(op, arrays.arrays)
    if compress:
        check_compressible(op, arrays.arrays)
    return _spec_of(collectives.ALL_REDUCE, arrays, op=op, compress=compress)


def _output(out: Any, like: Array, *shapes: Shape) -> tuple[Array, int, Any]:
    """Allocate or check the array to write, and return it with the flags and the result that go with it."""
    if out is not None:
        array = as_array(out, "out")
        check_fit(array, "out", like, *shapes)
        check_output(array, "out")
        return array, 0, out
    array = empty_like(like, shapes[0])
    result, computed = result_of(array, like)
    return array, COMPUTED * computed, result


def _tag(tag: Any) -> int:
    return integer(tag, "tag", 0, 2**63 - 1)
