"""`torch.distributed`'s calls in terms of ours. As in torch, only dtypes and numbers of elements must agree."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._api import embedded
from .._api.handles import Handle
from .._base import at_exit
from .._model import collectives
from .watcher import Watcher
from .work import Copies, Work, parts_of

NAME = "aiocoll"

Tensors = list[Tensor]


def create(options: Any, _: Any) -> "ProcessGroup":
    """Called by `init_process_group` and `new_group`, on the members only."""
    timeout, ranks = options.timeout.total_seconds(), options.global_ranks_in_group
    world = dist.group.WORLD
    if ranks and isinstance(world, ProcessGroup):
        calls = world._calls.new_group(ranks, not _waits_block())
    else:
        place = _store_host(options.store), options.group_rank, options.group_size
        calls = embedded.enter(options.store, *place, timeout, not _waits_block())
    return ProcessGroup(calls, options.store, timeout)


def _store_host(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


class ProcessGroup(dist.ProcessGroup):
    """torch finds these methods by name, and passes single tensors in lists."""

    def __init__(self, calls: embedded.EmbeddedGroup, store: Store, timeout: float) -> None:
        super().__init__(calls.rank, calls.size)  # type: ignore[call-arg]
        self._calls, self._watcher, self._store, self._timeout = calls, Watcher(), store, timeout
        self._name = self._description = ""
        self._batch: list[Work] | None = None
        self._pid = os.getpid()
        at_exit.after_handlers(self._finish_calls)

    def __repr__(self) -> str:
        return f"<aiocoll process group {self._name!r}: rank {self._calls.rank} of {self._calls.size}>"

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def abort(self) -> None:
        at_exit.withdraw(self._finish_calls)
        self._calls.abort("its process group was aborted")

    def shutdown(self) -> None:
        at_exit.withdraw(self._finish_calls)
        self._finish_calls()
        self._calls.close()
        self._watcher.close()
        self._calls.sweep()

    def _finish_calls(self) -> None:
        if os.getpid() == self._pid:
            self._calls.finish_followed()

    def allreduce(self, tensors: Tensors, opts: Any = None, *_: Any) -> Work:  # type: ignore[override]
        tensors, copies = _listed(tensors), Copies()
        flats = [_output(tensor, copies, keep=True) for tensor in tensors]
        op = self._start(collectives.ALL_REDUCE, opts, flats[0] if len(flats) == 1 else flats)
        return self._work([op], tensors, copies)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:  # type: ignore[override]
        tensors, copies = _listed(tensors), Copies()
        flat = _input(_only(tensors)) if _root(opts) == self._calls.rank else _output(_only(tensors), copies)
        return self._work([self._start(collectives.BROADCAST, opts, flat)], tensors, copies)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:  # type: ignore[override]
        tensor, root, copies = _only(tensors), opts.rootRank, Copies()
        flat = _output(tensor, copies, keep=True) if root == self._calls.rank else _input(tensor)
        return self._work([self._start(collectives.REDUCE, opts, flat)], tensors, copies)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:  # type: ignore[override]
        ops, copies = list[Handle](), Copies()
        for blocks, block in zip(outputs, inputs, strict=True):
            whole, counts = _joined_output(blocks, copies), self._counts(blocks)
            ops.append(self._start(collectives.ALL_GATHER, opts, _input(block), out=whole, counts=counts))
        return self._work(ops, [block for blocks in outputs for block in blocks], copies)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self.allgather([list(blocks) for blocks in zip(*outputs, strict=True)], inputs, opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        ops, copies = list[Handle](), Copies()
        for whole, block in zip(outputs, inputs, strict=True):
            ops.append(self._start(collectives.ALL_GATHER, opts, _input(block), out=_output(whole, copies)))
        return self._work(ops, outputs, copies)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:  # type: ignore[override]
        blocks, copies = _only(outputs) if opts.rootRank == self._calls.rank else [], Copies()
        whole = _joined_output(blocks, copies) if blocks else None
        op = self._start(collectives.GATHER, opts, _input(_only(inputs)), out=whole)
        return self._work([op], blocks, copies)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:  # type: ignore[override]
        whole, copies = _joined_input(_only(inputs)) if opts.rootRank == self._calls.rank else None, Copies()
        op = self._start(collectives.SCATTER, opts, whole, out=_output(_only(outputs), copies))
        return self._work([op], outputs, copies)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:  # type: ignore[override]
        return self._reduce_scatter(outputs, [(_joined_input(each), self._counts(each)) for each in inputs], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        equal = [[block.numel()] * self._calls.size for block in outputs]
        return self._reduce_scatter(outputs, list(zip(map(_input, inputs), equal, strict=True)), opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def _reduce_scatter(self, outputs: Tensors, inputs: list[tuple[Tensor, list[int]]], opts: Any) -> Work:
        copies = Copies()
        ops = [
            self._start(collectives.REDUCE_SCATTER, opts, whole, out=_output(block, copies), counts=counts)
            for block, (whole, counts) in zip(outputs, inputs, strict=True)
        ]
        return self._work(ops, outputs, copies)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        sent, received, copies = self._counts(inputs), self._counts(outputs), Copies()
        source, target = _joined_input(inputs), _joined_output(outputs, copies)
        op = self._start(collectives.ALL_TO_ALL, opts, source, out=target, send_counts=sent, recv_counts=received)
        return self._work([op], outputs, copies)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Work:
        sent, received, copies = self._split(input, input_rows), self._split(output, output_rows), Copies()
        source, target = _input(input), _output(output, copies)
        op = self._start(collectives.ALL_TO_ALL, opts, source, out=target, send_counts=sent, recv_counts=received)
        return self._work([op], [output], copies)

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        return self._work([self._calls.send(_input(_only(tensors)), dst, tag, timeout=self._timeout)], tensors, [])

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> Work:
        copies = Copies()
        op = self._calls.recv(_output(_only(tensors), copies), src, tag, timeout=self._timeout)
        return self._work([op], tensors, copies, src)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if self._calls.size != 2:
            raise NotImplementedError("the aiocoll backend cannot receive from any rank: pass src=")
        return self.recv(tensors, 1 - self._calls.rank, tag)

    def barrier(self, opts: Any = None) -> Work:
        return self._work([self._start(collectives.BARRIER, opts)], [], [])

    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch or [], None
        return self._work(*parts_of(works))

    def _work(self, ops: list[Handle], outputs: Tensors, copies: Copies, peer: int = -1) -> Work:
        work = Work(self._calls, self._watcher, ops, outputs, copies, peer)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _start(self, collective: collectives.Collective, opts: Any, *arrays: Any, **options: Any) -> Handle:
        """Start it with the root, the reduction and the timeout of torch's `opts`."""
        if collective.rooted:
            options["root"] = _root(opts)
        if collective.reduces:
            options["op"] = _op(opts)
        handle: Handle = getattr(self._calls, collective.name)(*arrays, **options, timeout=self._limit(opts))
        return handle

    def _limit(self, opts: Any) -> float:
        own: timedelta | None = getattr(opts, "timeout", None)  # negative unless it was given
        return own.total_seconds() if own and own.days >= 0 else self._timeout

    def _counts(self, blocks: Tensors) -> list[int]:
        if len(blocks) != self._calls.size:
            raise ValueError(f"the list must hold a tensor for each of the {self._calls.size} ranks, not {len(blocks)}")
        return [block.numel() for block in blocks]

    def _split(self, tensor: Tensor, rows: Sequence[int] | None) -> list[int]:
        """Elements for each rank, from rows of axis 0."""
        size = self._calls.size
        if not rows and len(tensor) % size:
            raise ValueError(f"{size} ranks cannot share {len(tensor)} rows equally: give split sizes")
        return [count * tensor.shape[1:].numel() for count in rows or [len(tensor) // size] * size]


def _waits_block() -> bool:
    """torch's own switch, with the values that torch takes for true."""
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").strip().lower() in ("1", "y", "yes", "t", "true")


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else int(opts.rootRank)


def _op(opts: Any) -> str:
    """From options, or from the bare reduction that `group.allreduce(tensors, op)` takes."""
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    name: str = getattr(op, "op", op).name
    ours = "prod" if name == "PRODUCT" else name.lower()
    if ours not in collectives.REDUCTIONS:
        raise ValueError(
            f"the aiocoll backend has no ReduceOp.{name}: it has SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR and BXOR"
        )
    return ours


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the aiocoll backend takes one tensor, or one list, for each rank, not {len(items)}")
    return items[0]


def _input(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise TypeError(f"the aiocoll backend takes dense tensors, not {tensor.layout}: pass tensor.to_dense()")
    return tensor if tensor.dim() == 1 else tensor.detach().reshape(-1)


def _output(tensor: Tensor, copies: Copies, keep: bool = False) -> Tensor:
    """A flat view, or else a stand-in to be copied back. With `keep` that starts with the tensor's values."""
    if tensor.layout is not torch.strided or tensor.dim() == 1 or tensor.is_contiguous():
        return _input(tensor)
    flat = tensor.detach().contiguous().view(-1) if keep else tensor.new_empty(tensor.numel())
    copies.append((tensor.detach(), flat))
    return flat


def _one_dtype(blocks: Tensors) -> None:
    if len(dtypes := {str(block.dtype) for block in blocks}) != 1:
        raise TypeError(f"the tensors of a list must have one dtype, not {sorted(dtypes)}")


def _joined_input(blocks: Tensors) -> Tensor:
    _one_dtype(blocks)
    return torch.cat([_input(block).detach() for block in blocks])


def _joined_output(blocks: Tensors, copies: Copies) -> Tensor:
    _one_dtype(blocks)
    counts = [block.numel() for block in blocks]
    whole = blocks[0].new_empty(sum(counts))
    copies += zip([block.detach() for block in blocks], whole.split_with_sizes(counts), strict=True)
    return whole
