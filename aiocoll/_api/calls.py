"""The calls on arrays. Each checks its arguments, describes itself in a `Spec`, and starts."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from numpy import ndarray

from .._base.values import DEFAULT, choice
from .._engine import COMPUTED, IN_PLACE, SNAPSHOT
from .._model import collectives
from .._model.arrays import Array, adopt, as_array, empty_like, form_of, result_of
from .._model.collectives import Collective
from .._model.fields import extents_between_gaps
from .._model.keys import CallKey
from .._model.numbers import Numbers, identity_like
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
from .._model.trees import Tree, holds_jax
from .object_calls import ObjectCalls, read_tag
from .starter import R, Timeout, repeatable

Counts: TypeAlias = Sequence[int] | ndarray[Any, Any] | None
CountsOrAuto: TypeAlias = Counts | Literal["auto"]

_BARRIER = Spec(collectives.BARRIER)


class Calls(ObjectCalls[R]):
    """Every call starts at once. A collective takes its place in the group's order when it is made, unless it has a
    `key=`: it is then matched with the other ranks' next call with that key, whatever else they call meanwhile.

    `timeout=` counts from the call: left out it is the group's `op_timeout`, and None waits for ever. A call that times
    out or is cancelled breaks the group, unless it has a key, is a probe, or receives on the CPU. Leave a call's arrays
    alone until it has ended.
    """

    @repeatable
    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        compress: str | None = None,
        *,
        out: Any = None,
        key: CallKey = None,
        timeout: Timeout = DEFAULT,
    ) -> R:
        """Reduce `x` over all ranks, in place, and return it. `x` may be a list or a dict of arrays.

        What cannot be written gives a new value instead: a number, a list or a dict of numbers, a JAX array, or a tree
        that holds any.

        Args:
            op: "sum", "prod", "min" or "max"; "avg" for floats; "band", "bor" or "bxor" for integers.
            compress: "bf16" or "int8" sends a sum or an average of floats between hosts in fewer bits.
            out: Takes the result in place of `x`, which then stays untouched even if the call fails.
        """
        if compress is not None:
            compress = choice(compress, "compress", collectives.COMPRESSIONS)
        if out is None and (numbers := Numbers.of(x)):
            return self._reduce_numbers(collectives.ALL_REDUCE, numbers, op, None, key, timeout)
        inputs, outputs, flags, result = _operands(x, out)
        op = reduction(op, outputs.arrays)
        if compress:
            check_compressible(op, outputs.arrays)
        spec = _spec_of(collectives.ALL_REDUCE, outputs, op=op, compress=compress)
        return self._submit(spec, inputs, outputs.arrays, flags, timeout, result, key=key)

    @repeatable
    def broadcast(self, x: Any, root: int = 0, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Copy the root's `x` into every other rank's, and return it. `x` may be a list or a dict of arrays.

        Numbers and JAX's trees give a new value, as in `all_reduce`. For numbers, the other ranks may pass None.
        """
        root = self._rank(root, "root")
        if (x is None and root != self.rank) or Numbers.of(x):
            return self._broadcast_numbers(x, root, key, timeout)
        tree = Tree(x, reduces=False) if holds_jax(x) else None
        arrays = tree.inputs if tree else bundle(x, "x")
        spec = _spec_of(collectives.BROADCAST, arrays, root=root)
        if root == self.rank:
            return self._submit(spec, arrays.arrays, [], 0, timeout, x, key=key)
        if tree:
            return self._submit(spec, [], tree.make_outputs().arrays, COMPUTED, timeout, tree.result, key=key)
        check_outputs(arrays, "x")
        return self._submit(spec, [], arrays.arrays, 0, timeout, x, key=key)

    @repeatable
    def reduce(self, x: Any, root: int = 0, op: str = "sum", *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Reduce `x` over all ranks into the root's `x`, and return it. On other ranks it is unchanged.

        Numbers and a JAX array give a new value, as in `all_reduce`.
        """
        root = self._rank(root, "root")
        if numbers := Numbers.of(x):
            return self._reduce_numbers(collectives.REDUCE, numbers, op, root, key, timeout)
        array = as_array(x, "x")
        spec = _spec_of(collectives.REDUCE, Bundle([array]), root=root, op=reduction(op, [array]))
        if root != self.rank:
            return self._submit(spec, [array], [], 0, timeout, x, key=key)
        inputs, outputs, flags, result = _operands(x, None)
        return self._submit(spec, inputs, outputs.arrays, flags, timeout, result, key=key)

    @repeatable
    def scan(self, x: Any, op: str = "sum", *, out: Any = None, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Reduce `x` over the ranks up to and including this one, in place or into `out`, and return that.

        Numbers and a JAX array give a new value, as in `all_reduce`. Arrays must be on the CPU.
        """
        return self._scan(collectives.SCAN, x, op, out, key, timeout)

    @repeatable
    def exscan(self, x: Any, op: str = "sum", *, out: Any = None, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """As `scan`, over only the ranks before this one. Rank 0 gets the identity of `op`, such as 0 for a sum."""
        if choice(op, "op", collectives.REDUCTIONS) == "avg":
            raise ValueError("exscan has no op 'avg', since rank 0 would have nothing to average")
        return self._scan(collectives.EXSCAN, x, op, out, key, timeout)

    def _scan(self, collective: Collective, x: Any, op: str, out: Any, key: CallKey, timeout: Timeout) -> R:
        if out is None and (numbers := Numbers.of(x)):
            return self._reduce_numbers(collective, numbers, op, None, key, timeout)
        array = as_array(x, "x")
        inputs, outputs, flags, result = _operands(x, out)
        spec = _spec_of(collective, outputs, op=(op := reduction(op, [array])))
        if collective is collectives.EXSCAN and self.rank == 0 and array.device is None:
            inputs, flags = [array, identity_like(array, op)], flags & ~IN_PLACE
        return self._submit(spec, inputs, outputs.arrays, flags, timeout, result, key=key)

    @repeatable
    def all_gather(
        self, x: Any, *, out: Any = None, counts: CountsOrAuto = None, key: CallKey = None, timeout: Timeout = DEFAULT
    ) -> R:
        """Return every rank's `x`, stacked to the shape `(size, *x.shape)`.

        Args:
            out: Takes the result. It may also have the blocks joined along axis 0.
            counts: Each rank's number of rows, if those differ. Every rank passes the same, and the blocks are joined
                along axis 0. With "auto" the call finds them, and `Work.counts` then has them.
        """
        return self._gather(collectives.ALL_GATHER, x, None, out, counts, key, timeout)

    @repeatable
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        counts: CountsOrAuto = None,
        key: CallKey = None,
        timeout: Timeout = DEFAULT,
    ) -> R:
        """Return on the root what `all_gather` does. Other ranks get None, and their `out` is ignored."""
        return self._gather(collectives.GATHER, x, self._rank(root, "root"), out, counts, key, timeout)

    def _gather(
        self,
        collective: Collective,
        x: Any,
        root: int | None,
        out: Any,
        counts: CountsOrAuto,
        key: CallKey,
        timeout: Timeout,
    ) -> R:
        block = as_array(x, "x")
        if isinstance(counts, str):
            _check_auto(counts, "counts", out)
            spec = Spec(collective, root=root, offered=(rows_of(block, "x"),))
            return self._find_counts(spec, block, root in (None, self.rank), key, timeout)
        spec, shapes, offset = self._blocks(collective, block, "x", root, counts)
        if root not in (None, self.rank):
            return self._submit(spec._replace(numel_out=0), [block], [], 0, timeout, None, ignored=out, key=key)
        whole, flags, result = _output(out, block, *shapes)
        flags |= SNAPSHOT * (out is not None and clashes(block, whole, offset))
        return self._submit(spec, [block], [whole], flags, timeout, result, key=key)

    def _find_counts(self, spec: Spec, source: Array, receives: bool, key: CallKey, timeout: Timeout) -> R:
        """Start a call whose output the engine makes, once the ranks have told each other their counts."""
        if extents_between_gaps(source.data.dtype) is not None:
            raise TypeError(f"{spec.name} cannot find the counts for a dtype with gaps: give them")
        form, rest = form_of(source), source.data.shape[1:]

        def result(blobs: dict[Any, Any]) -> Any:
            if not receives:
                return None
            made, computed = result_of(adopt(source, (sum(blobs["counts"]), *rest), blobs[0].take), source)
            return made(None) if computed else made

        spec = spec._replace(
            forms=(form._replace(shape=(VARIES, *rest)),), numel_in=source.data.size, row=math.prod(rest)
        )
        return self._submit(spec, [source], [], COMPUTED, timeout, result, key=key)

    @repeatable
    def scatter(
        self, x: Any, root: int = 0, *, out: Any, counts: Counts = None, key: CallKey = None, timeout: Timeout = DEFAULT
    ) -> R:
        """Copy each rank's block of the root's `x` into its `out`, and return that. Other ranks pass None as `x`.

        It is the inverse of `gather`, and takes the same shapes and `counts`.
        """
        block, root = as_array(out, "out"), self._rank(root, "root")
        check_output(block, "out")
        spec, shapes, offset = self._blocks(collectives.SCATTER, block, "out", root, counts)
        spec = spec._replace(numel_in=spec.numel_out * (root == self.rank), numel_out=spec.numel_in)
        if root != self.rank:
            return self._submit(spec, [], [block], 0, timeout, out, ignored=x, key=key)
        whole = as_array(x, "x")
        check_fit(whole, "x", block, *shapes)
        return self._submit(spec, [whole], [block], SNAPSHOT * clashes(block, whole, offset), timeout, out, key=key)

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
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        counts: Counts = None,
        key: CallKey = None,
        timeout: Timeout = DEFAULT,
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
        return self._submit(spec, [whole], [block], flags, timeout, result, key=key)

    @repeatable
    def all_to_all(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Counts = None,
        recv_counts: CountsOrAuto = None,
        key: CallKey = None,
        timeout: Timeout = DEFAULT,
    ) -> R:
        """Send block i of axis 0 to rank i, and return the blocks received, joined along axis 0.

        Blocks are equal unless `send_counts` and `recv_counts` give their numbers of rows. If every rank gives only
        `send_counts`, and no `out`, the call finds the others, and `Work.counts` then has them.
        """
        source = as_array(x, "x")
        total, rest, form = rows_of(source, "x"), source.data.shape[1:], form_of(source)
        if send_counts is None:
            sent = equal_counts(total, "x", self.size, "send_counts and recv_counts")
        else:
            sent = read_counts(send_counts, "send_counts", self.size, total)
        if isinstance(recv_counts, str) or (recv_counts is None and send_counts is not None and out is None):
            _check_auto("auto" if recv_counts is None else recv_counts, "recv_counts", out)
            return self._find_counts(
                Spec(collectives.ALL_TO_ALL, counts=sent, offered=sent), source, True, key, timeout
            )
        if recv_counts is not None:
            received = read_counts(recv_counts, "recv_counts", self.size)
        elif send_counts is None:
            received = sent
        else:
            received = equal_counts(rows_of(as_array(out, "out"), "out"), "out", self.size, "recv_counts")
        if sent[self.rank] != received[self.rank]:
            advice = ": with out, the blocks received are equal unless you give recv_counts" * (recv_counts is None)
            raise ValueError(
                f"this rank sends itself {sent[self.rank]} rows, but expects {received[self.rank]}{advice}"
            )
        if send_counts is not None or recv_counts is not None:
            form = form._replace(shape=(VARIES, *rest))
        target, flags, result = _output(out, source, (sum(received), *rest))
        flags |= SNAPSHOT * (out is not None and clashes(source, target, None))
        numel_in, numel_out, row = source.data.size, target.data.size, math.prod(rest)
        spec = Spec(collectives.ALL_TO_ALL, (form,), numel_in, numel_out, counts=sent, recv_counts=received, row=row)
        return self._submit(spec, [source], [target], flags, timeout, result, key=key)

    @repeatable
    def send(self, x: Any, dst: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Send an array, or a list or a dict of them, to rank `dst`, which may be this rank.

        Messages arrive in order for each peer and tag, independently of collectives. The call ends once `x` may be
        reused. That is usually after the `recv` has been called: a small send may end sooner, but do not rely on it.
        """
        dst, tag = self._rank(dst, "dst"), read_tag(tag)
        arrays = bundle(x, "x")
        spec = _spec_of(collectives.SEND, arrays, peer=dst, tag=tag)._replace(numel_out=0)
        return self._submit(spec, arrays.arrays, [], 0, timeout, None)

    @repeatable
    def recv(self, x: Any, src: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Receive the next message from `src` with this tag into `x`, and return that.

        Its dtypes and shapes must be the sender's. On the CPU, cancelling or a timeout breaks nothing and loses no
        message, but leaves `x` undefined. The timeout is then a plain `TimeoutError`.
        """
        src, tag = self._rank(src, "src"), read_tag(tag)
        arrays = bundle(x, "x")
        check_outputs(arrays, "x")
        spec = _spec_of(collectives.RECV, arrays, peer=src, tag=tag)._replace(numel_in=0)
        return self._submit(spec, [], arrays.arrays, 0, timeout, x)

    @repeatable
    def barrier(self, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Wait until every rank has called it."""
        return self._submit(_BARRIER, [], [], 0, timeout, None, key=key)


def _spec_of(collective: Collective, arrays: Bundle, **options: Any) -> Spec:
    numel = arrays.numel
    return Spec(collective, arrays.forms, numel, numel, keys=arrays.keys, ties=arrays.ties, **options)


def _check_auto(counts: str, name: str, out: Any) -> None:
    choice(counts, name, ["auto"])
    if out is not None:
        raise ValueError(f'with {name}="auto" the result\'s size is not known at the call, so it takes no out')


def _operands(x: Any, out: Any) -> tuple[list[Array], Bundle, int, Any]:
    """Check a reduction's arrays. Return those that it only reads, those that it writes, its flags and its result."""
    if out is None and holds_jax(x):
        tree = Tree(x, reduces=True)
        return tree.inputs.arrays, tree.make_outputs(), COMPUTED, tree.result
    if out is None:
        arrays = bundle(x, "x")
        return [], without_twins(arrays, check_outputs(arrays, "x")), IN_PLACE, x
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
    return without_twins(inputs, twins).arrays, without_twins(outputs, twins), SNAPSHOT * overlap, out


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
