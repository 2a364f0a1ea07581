"""One operation as NCCL calls. What is not reduced travels as bytes, so any dtype will do."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._plans.algorithms.hosts import Hosts
from ..backend import Array, Backend
from .communicators import Call, Communicators, Pair, Route
from .compression import CompressedSum, Round, saves_bytes
from .device import Device
from .reductions import Recipe, recipe_for

FOLD_BYTES = 64 << 20  # of scratch memory, for a reduction that NCCL lacks


class Launch(Backend):
    """Gathers one operation's NCCL calls, packing arrays on the current stream. `flush` launches them as one."""

    _routes: frozenset[Route] = frozenset()  # of the messages among them
    is_all_nccl = True  # unless it has launched other kernels on the call's own arrays

    def __init__(
        self, device: Device, rank: int, hosts: Hosts, communicators: Communicators, pair: Pair, stream: int
    ) -> None:
        self._device, self._cupy, self._nccl = device, device.cupy, device.nccl
        self._rank, self._size, self._hosts = rank, hosts.size, hosts
        self._communicators, self._pair, self._stream = communicators, pair, stream
        self._calls: list[Call] = []
        self.launched: list[Call] = []
        self._sums: list[Iterator[Round]] = []  # compressed ones, which launch kernels between their rounds
        self._unpacking: list[tuple[Array, Any, Callable[[Any], Any] | None]] = []
        # Scratch arrays, until they are launched on. CuPy's pool then reuses their memory on the same stream only.
        self._scratch: list[Any] = []

    def flush(self, in_flight: Sequence[int] = (), connect_on: int | None = None) -> None:
        """Launch. The first message on a route waits for `in_flight`, the events of the communicator's other calls.

        Routes are connected on its own stream, or on `connect_on`.
        """
        if self._calls or self._sums:
            communicator = self._communicators.get(self._device, self._pair)
            if self._routes:
                communicator.connect(self._routes, connect_on or self._stream, in_flight)
            self.launched += self._calls
            for calls in filter(None, itertools.chain([self._calls], *self._sums)):
                communicator.enqueue(calls, self._stream)
        for array, flat, decode in self._unpacking:
            self._write(array, decode(flat) if decode else flat)
        self._calls, self._sums, self._unpacking = [], [], []

    def all_reduce(self, x: Array, out: Array, op: str) -> None:
        def calls(source: Any, target: Any, recipe: Recipe) -> list[Call]:
            return [("allReduce", source.data.ptr, target.data.ptr, *_terms(self._nccl, source, recipe))]

        self._reduce(x, out, 0, op, calls)

    def compressed_all_reduce(self, xs: Sequence[Array], outs: Sequence[Array], op: str, compress: str) -> None:
        pairs = [(x, out) for x, out in zip(xs, outs, strict=True) if x.data.size]
        for (dtype, itemsize), run in itertools.groupby(pairs, lambda pair: (pair[0].dtype, pair[0].data.itemsize)):
            if not saves_bytes(self._hosts, itemsize, compress):
                for x, out in run:
                    self.all_reduce(x, out, op)
                continue
            total = CompressedSum(self._device, self._hosts, self._rank, dtype, op, compress)
            self._routes |= total.routes
            self.is_all_nccl = False
            self._sums.append(total.rounds([(self._read(x), self._written(out)) for x, out in run]))

    def reduce(self, x: Array, root: int, op: str) -> None:
        def calls(source: Any, target: Any, recipe: Recipe) -> list[Call]:
            return [self._reduce_to(root, source, target, recipe)]

        self._reduce(x, x if root == self._rank else None, 0, op, calls)

    def reduce_scatter(self, x: Array, out: Array, counts: Sequence[int], op: str) -> None:
        def calls(source: Any, target: Any, recipe: Recipe) -> list[Call]:
            if self._is_one_call(counts):
                return [("reduceScatter", source.data.ptr, target.data.ptr, *_terms(self._nccl, target, recipe))]
            return [self._reduce_to(root, block, target, recipe) for root, block in _blocks(source, counts)]

        self._reduce(x, out, sum(counts[: self._rank]), op, calls)

    def broadcast(self, x: Array, root: int) -> None:
        if x.data.size:
            flat = self._read(x) if root == self._rank else self._written(x)
            self._calls.append(("broadcast", flat.data.ptr, *self._bytes(flat), root))

    def all_gather(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        self._all_gather(self._read(x), self._written(out), counts)

    def gather(self, x: Array, out: Array | None, counts: Sequence[int], root: int) -> None:
        self._swap([(root, self._read(x))], [] if out is None else _blocks(self._written(out), counts))

    def scatter(self, x: Array | None, out: Array, counts: Sequence[int], root: int) -> None:
        self._swap([] if x is None else _blocks(self._read(x), counts), [(root, self._written(out))])

    def all_to_all(self, x: Array, out: Array, send_counts: Sequence[int], recv_counts: Sequence[int]) -> None:
        self._swap(_blocks(self._read(x), send_counts), _blocks(self._written(out), recv_counts))

    # In a pair's communicator the sender is rank 0 and the receiver rank 1.
    def send(self, x: Array, dst: int) -> None:
        if x.data.size:
            self._add_messages("send", [(1, self._read(x))])

    def recv(self, x: Array, src: int) -> None:
        if x.data.size:
            self._add_messages("recv", [(0, self._written(x))])

    def _is_one_call(self, counts: Sequence[int]) -> bool:
        """Whether NCCL's allGather or reduceScatter will do for these blocks. Otherwise each gets a call."""
        return len(set(counts)) == 1 and not self._communicators.get(self._device, self._pair).may_permute_blocks

    def _add_messages(self, way: str, blocks: list[tuple[int, Any]]) -> None:
        self._calls += [(way, *self._bytes(block), peer) for peer, block in blocks]
        self._routes |= {(way, peer) for peer, _ in blocks}

    def _reduce(
        self, x: Array, out: Array | None, start: int, op: str, calls: Callable[[Any, Any, Recipe], list[Call]]
    ) -> None:
        """Reduce `x`, and give `out` the elements from `start` on."""
        if not x.data.size:
            return
        recipe, source = recipe_for(x.dtype, op, self._size), self._read(x)
        if recipe.encode:
            self._scratch.append(source := recipe.encode(source))
        if recipe.fold:
            result = self._fold(source, getattr(self._cupy, recipe.fold))
            if out is not None:
                self._write(out, result[start : start + out.data.size])
        elif out is None:
            self._calls += calls(source, None, recipe)
        elif recipe.decode:
            self._unpacking.append((out, result := self._cupy.empty(out.data.size, source.dtype), recipe.decode))
            self._calls += calls(source, result, recipe)
        else:
            self._calls += calls(source, self._written(out), recipe)

    def _reduce_to(self, root: int, source: Any, target: Any, recipe: Recipe) -> Call:
        written = target if root == self._rank else source  # NCCL ignores it off the root
        return "reduce", source.data.ptr, written.data.ptr, *_terms(self._nccl, source, recipe), root

    def _fold(self, source: Any, ufunc: Any) -> Any:
        """Gather a piece at a time and reduce it here, in rank order, so that all ranks get the same bits."""
        result = self._cupy.empty(source.size, source.dtype)
        step = max(1, FOLD_BYTES // (self._size * source.itemsize))
        for start in range(0, source.size, step):
            piece = source[start : start + step]
            rows = self._cupy.empty((self._size, piece.size), source.dtype)
            self._all_gather(piece, rows.reshape(-1), [piece.size] * self._size)
            self.flush()
            folded = functools.reduce(ufunc, [rows[rank] for rank in range(self._size)])
            self._cupy.copyto(result[start : start + step], folded)
        return result

    def _all_gather(self, own: Any, whole: Any, counts: Sequence[int]) -> None:
        if own.size and self._is_one_call(counts):
            self._calls.append(("allGather", own.data.ptr, whole.data.ptr, own.nbytes, self._nccl.NCCL_UINT8))
            return
        for root, block in _blocks(whole, counts):
            source = own if root == self._rank else block
            self._calls.append(("broadcast", source.data.ptr, *self._bytes(block), root))

    def _swap(self, sent: list[tuple[int, Any]], received: list[tuple[int, Any]]) -> None:
        """Send and receive blocks, each with its rank, all at once."""
        own, place = dict(sent).get(self._rank), dict(received).get(self._rank)
        if own is not None and place is not None and own.data.ptr != place.data.ptr:
            self._cupy.copyto(place, own.view(place.dtype))
            self.is_all_nccl = False
        for way, blocks in ("send", sent), ("recv", received):
            self._add_messages(way, [(peer, block) for peer, block in blocks if peer != self._rank and block.size])

    def _bytes(self, flat: Any) -> tuple[int, int, int]:
        return flat.data.ptr, flat.nbytes, self._nccl.NCCL_UINT8

    def _read(self, array: Array) -> Any:
        """Return the elements in a row, copying them only if they are strided."""
        data = array.data
        self._scratch.append(data := data if data.flags.c_contiguous else data.copy(order="C"))
        return data if data.ndim == 1 else data.reshape(-1)

    def _written(self, array: Array) -> Any:
        """Return a row to fill, which is the array itself unless that is strided."""
        data = array.data
        if data.flags.c_contiguous:
            return data if data.ndim == 1 else data.reshape(-1)
        self._unpacking.append((array, flat := self._cupy.empty(data.size, data.dtype), None))
        return flat

    def _write(self, array: Array, flat: Any) -> None:
        if flat.size:
            self._cupy.copyto(array.data, flat.view(array.data.dtype).reshape(array.data.shape))


def _terms(nccl: Any, flat: Any, recipe: Recipe) -> tuple[int, int, int]:
    """Return NCCL's count, datatype and reduction."""
    return flat.nbytes // recipe.itemsize, getattr(nccl, recipe.dtype), getattr(nccl, recipe.op)


def _blocks(flat: Any, counts: Sequence[int]) -> list[tuple[int, Any]]:
    """Cut it into blocks, and return those that are not empty, each with its rank."""
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [(rank, flat[start:end]) for rank, (start, end) in enumerate(bounds) if end > start]
