"""`torch.distributed`'s calls in terms of ours. The methods are named as torch's, which passes tensors in lists."""

import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._api.completion import Completion
from .._api.detached import DetachedCalls
from .._model import collectives
from .inbox import Inbox
from .sparse import SparseSum
from .tensors import Copies, flat_input, flat_output, joined_input, joined_output, multiplied

Tensors = list[Tensor]

_PREMUL_SUM = int(dist.ReduceOp.RedOpType.PREMUL_SUM)  # type: ignore[attr-defined]
_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Started(NamedTuple):
    """The calls behind one of torch's. Once they have ended, `last_step` writes the outputs. It may be repeated."""

    calls: list[Completion]
    outputs: Tensors
    last_step: Callable[[], None] | None = None
    source: int = -1  # of a receive, if it is known
    wait_limit: float | None = None  # of a wait, where the `calls` have no timeout of their own


class Translation:
    def __init__(self, group: DetachedCalls, inbox: Inbox, timeout: float) -> None:
        self._group, self._inbox, self.timeout = group, inbox, timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout.total_seconds()

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Started:
        """Reduce in place. Several tensors are reduced with each other too, as if each were a rank's.

        As on Gloo and NCCL, autograd does not see this write, for tensor parallelism makes it on live activations.
        """
        if len(tensors) > 1:
            return self._allreduce_several(tensors, opts)
        if (tensor := _only(tensors)).is_sparse:
            return self.allreduce_sparse(tensors, opts)
        if not (tensor.is_floating_point() or tensor.is_complex()) and _op(opts) == "avg":
            return self._average_integers(tensor, opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_sparse(self, tensors: Tensors, opts: Any = None) -> Started:
        if _op(opts) != "sum" or _factor(opts) is not None:
            raise ValueError("sparse tensors can only be summed")
        total = SparseSum(self._group, _only(tensors), self._limit(opts))
        return Started(total.calls, tensors, total)

    def _average_integers(self, tensor: Tensor, opts: Any) -> Started:
        """Average integers, rounding towards zero as NCCL does. Lightning asks every backend but Gloo for it."""
        total, copies = flat_input(tensor).to(torch.int64, copy=True), Copies(divisor=self._group.size)
        copies.add(tensor.data, total)
        return Started([self._group.all_reduce(total, timeout=self._limit(opts))], [tensor], copies)

    def _allreduce_several(self, tensors: Tensors, opts: Any) -> Started:
        if len({(tensor.dtype, tensor.shape) for tensor in tensors}) > 1:
            raise ValueError("the tensors must have one dtype and shape: to reduce each alone, use allreduce_coalesced")
        flat, copies = functools.reduce(_FOLDS[_op(opts)], [flat_input(x).detach() for x in tensors]), Copies()
        for tensor in tensors:
            copies.add(tensor.data, flat)
        if _op(opts) == "avg":
            flat /= len(tensors)
        return Started([self._start(collectives.ALL_REDUCE, opts, flat)], tensors, copies)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Started:
        copies = Copies()
        flats = [flat_output(tensor.data, copies, keep=True) for tensor in tensors]
        call = self._start(collectives.ALL_REDUCE, opts, flats[0] if len(flats) == 1 else flats)
        return Started([call], tensors, copies)

    def broadcast(self, tensors: Tensors, opts: Any) -> Started:
        tensor, copies = _only(tensors), Copies()
        flat = flat_input(tensor) if opts.rootRank == self._group.rank else flat_output(tensor, copies)
        return Started([self._start(collectives.BROADCAST, opts, flat)], tensors, copies)

    def reduce(self, tensors: Tensors, opts: Any) -> Started:
        tensor, root, copies = _only(tensors), opts.rootRank, Copies()
        flat = flat_output(tensor, copies, keep=True) if root == self._group.rank else flat_input(tensor)
        return Started([self._start(collectives.REDUCE, opts, flat)], tensors, copies)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Started:
        calls, copies = list[Completion](), Copies()
        for blocks, block in zip(outputs, inputs, strict=True):
            whole, counts = joined_output(blocks, copies), self._counts(blocks)
            calls.append(self._start(collectives.ALL_GATHER, opts, flat_input(block), out=whole, counts=counts))
        return Started(calls, [block for blocks in outputs for block in blocks], copies)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Started:
        started = self.allgather([list(blocks) for blocks in zip(*outputs, strict=True)], inputs, opts)
        return started._replace(outputs=[block for blocks in outputs for block in blocks])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Started:
        calls, copies = list[Completion](), Copies()
        for whole, block in zip(outputs, inputs, strict=True):
            calls.append(self._start(collectives.ALL_GATHER, opts, flat_input(block), out=flat_output(whole, copies)))
        return Started(calls, outputs, copies)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Started:
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Started:
        blocks, whole, copies = [], None, Copies()
        if opts.rootRank == self._group.rank:
            self._check_equal(blocks := _only(outputs), _only(inputs))
            whole = joined_output(blocks, copies)
        return Started([self._start(collectives.GATHER, opts, flat_input(_only(inputs)), out=whole)], blocks, copies)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Started:
        copies = Copies()
        whole = flat_output(output, copies) if opts.rootRank == self._group.rank else None
        return Started([self._start(collectives.GATHER, opts, flat_input(input), out=whole)], [output], copies)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Started:
        whole, copies = None, Copies()
        if opts.rootRank == self._group.rank:
            self._check_equal(_only(inputs), _only(outputs))
            whole = joined_input(_only(inputs))
        call = self._start(collectives.SCATTER, opts, whole, out=flat_output(_only(outputs), copies))
        return Started([call], outputs, copies)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Started:
        return self._reduce_scatter(outputs, [(joined_input(each), self._counts(each)) for each in inputs], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Started:
        equal = [[block.numel()] * self._group.size for block in outputs]
        return self._reduce_scatter(outputs, list(zip(map(flat_input, inputs), equal, strict=True)), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Started:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def _reduce_scatter(self, outputs: Tensors, inputs: list[tuple[Tensor, list[int]]], opts: Any) -> Started:
        copies = Copies()
        calls = [
            self._start(collectives.REDUCE_SCATTER, opts, whole, out=flat_output(block, copies), counts=counts)
            for block, (whole, counts) in zip(outputs, inputs, strict=True)
        ]
        return Started(calls, outputs, copies)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Started:
        sent, received, copies = self._counts(inputs), self._counts(outputs), Copies()
        source, target = joined_input(inputs), joined_output(outputs, copies)
        call = self._start(collectives.ALL_TO_ALL, opts, source, out=target, send_counts=sent, recv_counts=received)
        return Started([call], outputs, copies)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Started:
        sent, received, copies = self._split(input, input_rows), self._split(output, output_rows), Copies()
        source, target = flat_input(input), flat_output(output, copies)
        call = self._start(collectives.ALL_TO_ALL, opts, source, out=target, send_counts=sent, recv_counts=received)
        return Started([call], [output], copies)

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Started:
        timeout, wait_limit = self._message_limits(tensor := _only(tensors))
        return Started(
            [self._group.send(flat_input(tensor), dst, tag, timeout=timeout)], tensors, wait_limit=wait_limit
        )

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> Started:
        (timeout, wait_limit), copies = self._message_limits(tensor := _only(tensors)), Copies()
        call = self._inbox.receive(flat_output(tensor, copies), src, tag, timeout)
        return Started([call], tensors, copies, -1 if src is None else src, wait_limit)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Started:
        if self._group.size == 2:
            return self.recv(tensors, 1 - self._group.rank, tag)
        if _only(tensors).is_cuda:
            raise NotImplementedError("NCCL cannot receive from any rank: pass src=")
        return self.recv(tensors, None, tag)

    def barrier(self, opts: Any = None) -> Started:
        return Started([self._start(collectives.BARRIER, opts)], [])

    def _start(self, collective: collectives.Collective, opts: Any, *arrays: Any, **options: Any) -> Completion:
        """Start it with the root, the reduction and the timeout of torch's `opts`."""
        if collective.rooted:
            options["root"] = opts.rootRank
        if collective.reduces:
            options["op"] = _op(opts)
            if (factor := _factor(opts)) is not None:
                is_output = collective is collectives.ALL_REDUCE or options.get("root") == self._group.rank
                arrays = (multiplied(arrays[0], factor, in_place=is_output),)
        call: Completion = getattr(self._group, collective.name)(*arrays, **options, timeout=self._limit(opts))
        return call

    def _limit(self, opts: Any) -> float:
        own: timedelta | None = getattr(opts, "timeout", None)  # negative unless it was given
        return own.total_seconds() if own and own.days >= 0 else self.timeout

    def _message_limits(self, tensor: Tensor) -> tuple[float, float | None]:
        """Return the timeout from the call, as on NCCL, and that from a wait, as on Gloo. Only one applies."""
        return (self.timeout, None) if tensor.is_cuda else (math.inf, self.timeout)

    def _check_equal(self, blocks: Tensors, own: Tensor) -> None:
        for rank, count in enumerate(self._counts(blocks)):
            if count != own.numel():
                raise ValueError(f"the list's tensor for rank {rank} has {count} elements, and must have {own.numel()}")

    def _counts(self, blocks: Tensors) -> list[int]:
        if len(blocks) != self._group.size:
            raise ValueError(f"the list must hold a tensor for each of the {self._group.size} ranks, not {len(blocks)}")
        return [block.numel() for block in blocks]

    def _split(self, tensor: Tensor, rows: Sequence[int] | None) -> list[int]:
        """Return the number of elements for each rank, given rows of axis 0."""
        size = self._group.size
        if not tensor.dim():
            raise ValueError("all_to_all_single splits axis 0, and a scalar has none")
        if not rows and len(tensor) % size:
            raise ValueError(f"{size} ranks cannot share {len(tensor)} rows equally: give split sizes")
        return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // size] * size]


def _op(opts: Any) -> str:
    op: Any = dist.ReduceOp.SUM if opts is None else opts.reduceOp
    return _op_numbered(int(op.op if hasattr(op, "op") else op))


def _factor(opts: Any) -> float | Tensor | None:
    """Return what `PREMUL_SUM` multiplies this rank's input by, or None for another reduction."""
    if opts is None or int(getattr(op := opts.reduceOp, "op", op)) != _PREMUL_SUM:
        return None
    factor: float | Tensor = op.__getstate__()[1]
    return factor


@functools.cache  # torch searches for the name each time
def _op_numbered(number: int) -> str:
    name: str = dist.ReduceOp.RedOpType(number).name
    ours = {"PRODUCT": "prod", "PREMUL_SUM": "sum"}.get(name, name.lower())
    if ours not in collectives.REDUCTIONS:
        raise ValueError(f"the aiocoll backend has no ReduceOp.{name}")
    return ours


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the aiocoll backend takes one tensor, or one list, for each rank, not {len(items)}")
    return items[0]
