"""Each array call as NCCL calls. What is not reduced travels as bytes, so any dtype will do."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..backend import Array, Backend
from ..errors import DeviceError
from .communicators import Communicators
from .device import Device, current_ordinal
from .reductions import Recipe, recipe_for

FOLD_BYTES = 64 << 20  # of scratch memory, for a reduction that NCCL lacks

Call = tuple[Any, ...]  # a communicator's method, then its arguments but for the stream


class NcclBackend(Backend):
    name = "nccl"

    def open(self) -> None:
        self._rank, self._size = self.context.rank, self.context.size
        self._default = current_ordinal() if self.context.device is None else self.context.device
        self._communicators = Communicators(self.context)
        self._lock = threading.Lock()
        self._lane = threading.local()

    def _bind(self, ordinal: int) -> Device:
        """The first device that the group needs is its device for good."""
        with self._lock:
            if not hasattr(self, "_device"):
                self._device = Device(ordinal, self._rank)
                self._cupy, self._nccl = self._device.cupy, self._device.nccl
        return self._device

    def connect(self) -> None:
        self._communicators.get(self._bind(self._default), None)

    def prepare(self, call: str, arrays: Sequence[Array], op: str | None) -> contextlib.AbstractContextManager[Any]:
        ordinal = arrays[0].device
        assert ordinal is not None
        device = self._bind(ordinal)
        if device.ordinal != ordinal:
            raise DeviceError(
                f"rank {self._rank} gave {call} an array on CUDA device {ordinal}, but uses device {device.ordinal} in "
                "this group. Move the array there, or make a group for each device."
            )
        return self._running(device.mark(arrays))

    @contextlib.contextmanager
    def _running(self, marks: list[Any]) -> Iterator[None]:
        used = self._lane.used = set()
        with self._device.after(marks):
            yield
        for pair in used:
            self._communicators.verify(pair)

    def abort(self) -> None:
        self._communicators.abort()

    def close(self) -> None:
        self._communicators.close()

    def all_reduce(self, x: Array, out: Array, op: str) -> None:
        def calls(source: Any, target: Any, recipe: Recipe) -> list[Call]:
            return [("allReduce", source.data.ptr, target.data.ptr, *self._terms(source, recipe))]

        self._reduce(x, out, 0, op, calls)

    def reduce(self, x: Array, root: int, op: str) -> None:
        def calls(source: Any, target: Any, recipe: Recipe) -> list[Call]:
            return [self._reduce_to(root, source, target, recipe)]

        self._reduce(x, x if root == self._rank else None, 0, op, calls)

    def reduce_scatter(self, x: Array, out: Array, counts: Sequence[int], op: str) -> None:
        def calls(source: Any, target: Any, recipe: Recipe) -> list[Call]:
            if len(set(counts)) == 1:
                return [("reduceScatter", source.data.ptr, target.data.ptr, *self._terms(target, recipe))]
            return [self._reduce_to(root, block, target, recipe) for root, block in _blocks(source, counts)]

        self._reduce(x, out, sum(counts[: self._rank]), op, calls)

    def broadcast(self, x: Array, root: int) -> None:
        if x.data.size:
            with contextlib.nullcontext(self._read(x)) if root == self._rank else self._written(x) as flat:
                self._enqueue([("broadcast", flat.data.ptr, *self._bytes(flat), root)])

    def all_gather(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        own = self._read(x)
        with self._written(out) as whole:
            if own.size and len(set(counts)) == 1:
                self._gather_evenly(own, whole)
                return
            self._enqueue(
                [
                    ("broadcast", (own if root == self._rank else block).data.ptr, *self._bytes(block), root)
                    for root, block in _blocks(whole, counts)
                ]
            )

    def gather(self, x: Array, out: Array | None, counts: Sequence[int], root: int) -> None:
        own = self._read(x)
        with contextlib.nullcontext() if out is None else self._written(out) as whole:
            self._swap([(root, own)], [] if out is None else _blocks(whole, counts))

    def scatter(self, x: Array | None, out: Array, counts: Sequence[int], root: int) -> None:
        blocks = [] if x is None else _blocks(self._read(x), counts)
        with self._written(out) as own:
            self._swap(blocks, [(root, own)])

    def all_to_all(self, x: Array, out: Array, send_counts: Sequence[int], recv_counts: Sequence[int]) -> None:
        blocks = _blocks(self._read(x), send_counts)
        with self._written(out) as whole:
            self._swap(blocks, _blocks(whole, recv_counts))

    # In a pair's communicator the sender is rank 0 and the receiver rank 1.
    def send(self, x: Array, dst: int) -> None:
        if (flat := self._read(x)).size:
            self._enqueue([("send", *self._bytes(flat), 1)], (self._rank, dst))

    def recv(self, x: Array, src: int) -> None:
        if x.data.size:
            with self._written(x) as flat:
                self._enqueue([("recv", *self._bytes(flat), 0)], (src, self._rank))

    def _reduce(
        self, x: Array, out: Array | None, start: int, op: str, calls: Callable[[Any, Any, Recipe], list[Call]]
    ) -> None:
        """`out` gets the reduced elements from `start` on."""
        if not x.data.size:
            return
        recipe, source = recipe_for(x.dtype, op), self._read(x)
        if recipe.encode:
            source = recipe.encode(source)
        if recipe.fold:
            result = self._fold(source, getattr(self._cupy, recipe.fold))
            if out is not None:
                self._write(out, result[start : start + out.data.size])
        elif out is None:
            self._enqueue(calls(source, None, recipe))
        elif recipe.decode:
            result = self._cupy.empty(out.data.size, source.dtype)
            self._enqueue(calls(source, result, recipe))
            self._write(out, recipe.decode(result))
        else:
            with self._written(out) as target:
                self._enqueue(calls(source, target, recipe))

    def _reduce_to(self, root: int, source: Any, target: Any, recipe: Recipe) -> Call:
        written = target if root == self._rank else source  # NCCL ignores it off the root
        return "reduce", source.data.ptr, written.data.ptr, *self._terms(source, recipe), root

    def _fold(self, source: Any, ufunc: Any) -> Any:
        """Gather a piece at a time and reduce it here, in rank order, so that all ranks get the same bits."""
        result = self._cupy.empty(source.size, source.dtype)
        step = max(1, FOLD_BYTES // (self._size * source.itemsize))
        for start in range(0, source.size, step):
            piece = source[start : start + step]
            rows = self._cupy.empty((self._size, piece.size), source.dtype)
            self._gather_evenly(piece, rows)
            folded = functools.reduce(ufunc, [rows[rank] for rank in range(self._size)])
            self._cupy.copyto(result[start : start + step], folded)
        return result

    def _gather_evenly(self, own: Any, whole: Any) -> None:
        self._enqueue([("allGather", own.data.ptr, whole.data.ptr, own.nbytes, self._nccl.NCCL_UINT8)])

    def _swap(self, sent: list[tuple[int, Any]], received: list[tuple[int, Any]]) -> None:
        """Send and receive blocks, each with its rank, all at once."""
        own, place = dict(sent).get(self._rank), dict(received).get(self._rank)
        if own is not None and place is not None and own.data.ptr != place.data.ptr:
            self._cupy.copyto(place, own.view(place.dtype))
        self._enqueue(
            [
                (name, *self._bytes(block), peer)
                for name, blocks in (("send", sent), ("recv", received))
                for peer, block in blocks
                if peer != self._rank and block.size
            ]
        )

    def _enqueue(self, calls: list[Call], pair: tuple[int, int] | None = None) -> None:
        if calls:
            self._lane.used.add(pair)
            self._communicators.get(self._device, pair).enqueue(calls)

    def _bytes(self, flat: Any) -> tuple[int, int, int]:
        return flat.data.ptr, flat.nbytes, self._nccl.NCCL_UINT8

    def _terms(self, flat: Any, recipe: Recipe) -> tuple[int, int, int]:
        """NCCL's count, datatype and reduction."""
        dtype, op = (getattr(self._nccl, f"NCCL_{name.upper()}") for name in (recipe.dtype, recipe.op))
        return flat.nbytes // recipe.itemsize, dtype, op

    # Scratch arrays may be dropped while kernels still use them: CuPy's pool reuses memory on the same stream only.
    def _read(self, array: Array) -> Any:
        """The elements in a row; a copy only if they are strided."""
        data = array.data
        return (data if data.flags.c_contiguous else data.copy(order="C")).reshape(-1)

    def _write(self, array: Array, flat: Any) -> None:
        if flat.size:
            self._cupy.copyto(array.data, flat.view(array.data.dtype).reshape(array.data.shape))

    @contextlib.contextmanager
    def _written(self, array: Array) -> Iterator[Any]:
        """A row to fill, which is the array itself unless that is strided."""
        data = array.data
        if data.flags.c_contiguous:
            yield data.reshape(-1)
        else:
            yield (flat := self._cupy.empty(data.size, data.dtype))
            self._write(array, flat)


def _blocks(flat: Any, counts: Sequence[int]) -> list[tuple[int, Any]]:
    """Those that are not empty, each with its rank."""
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [(rank, flat[start:end]) for rank, (start, end) in enumerate(bounds) if end > start]
