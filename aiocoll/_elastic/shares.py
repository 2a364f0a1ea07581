"""Cuts a step's batches into the ranks' shares, and remembers what averaging and the job's checks need to know."""

import math
import sys
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._model.arrays import is_array, is_dense, is_tensor

_SAMPLES = 16
_PROBE = np.sin(np.arange(1, 4 * _SAMPLES) ** 2)  # unrelated weights, so that another order gives another sum
_LEEWAY = 0.01  # for each batch, where other contents move its fingerprint by about 1


class Tally(NamedTuple):
    """A checksum of the batches that a rank has shared. Unlike a hash, it tolerates processors' rounding."""

    batches: int = 0
    fingerprint: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.batches + other.batches, self.fingerprint + other.fingerprint)

    def contradicts(self, other: "Tally") -> bool:
        apart = abs(self.fingerprint - other.fingerprint)
        return self.batches == other.batches and apart > _LEEWAY * math.sqrt(self.batches)


class Shares:
    """One rank's shares in one attempt at a step."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.tally = Tally()
        self.weight = 1.0  # of the share that a backward() would now be for, over an even share
        self.is_void = False  # that batch is empty, and so counts on no rank
        self.idle_ranks = range(0)  # those whose share of that batch is empty
        self.position: tuple[int, bool] | None = None  # the epoch, and whether this step ends it
        self.has_skipped = False  # it follows an empty share that had no backward()
        self._unused: set[int] = set()  # the lengths of the batches since the last backward()
        self._is_used = False  # a backward() has followed that share
        self._has_trained = False  # some share was taken with gradients enabled

    @property
    def awaits_backward(self) -> bool:
        return bool(self.weight) and not self._is_used

    def note_position(self, epoch: int, ends_epoch: bool) -> None:
        self.position = epoch, ends_epoch

    def take(self, items: Any) -> Any:
        columns = _columns_of(items)
        if len(lengths := set(map(len, columns))) != 1:
            raise ValueError(f"the parts of a batch to share must have one length, and these have {sorted(lengths)}")
        total = lengths.pop()
        part = part_of(total, self.rank, self.size)
        parts, own = [column[part] for column in columns], part.stop - part.start
        self.tally = self.tally.plus(Tally(1, total + sum(map(_fingerprint, columns))))
        self._weigh(own, total)
        if isinstance(items, Mapping):
            return dict(zip(items, parts, strict=True))
        if columns[0] is items:
            return parts[0]
        return type(items)(*parts) if hasattr(items, "_fields") else type(items)(parts)

    def _weigh(self, own: int, total: int) -> None:
        """Set the next `backward()`'s weight. A share under `no_grad` is for evaluation, unless there is no other."""
        if (torch := sys.modules.get("torch")) is None or torch.is_grad_enabled():
            is_skipped = bool(self._unused) and not self.weight
            self.has_skipped = is_skipped and (self.has_skipped or not self.is_void)
            self._unused = {total} if is_skipped else self._unused | {total}
            self._has_trained = True
        elif self._has_trained:
            return
        self.weight, self.is_void = own * self.size / max(total, 1), not total
        self.idle_ranks, self._is_used = range(total, self.size), False

    def use(self) -> None:
        """Note that a `backward()` has begun, and raise if it is unclear which share it is for."""
        lengths, self._unused, self._is_used = sorted(self._unused), set(), True
        if len(lengths) > 1 and any(length % self.size for length in lengths):
            raise RuntimeError(
                f"step.share() has cut batches of {lengths} items since the last backward(), so it is not clear which "
                "this one is for. Share each batch just before its own backward(), and others under torch.no_grad()."
            )


def part_of(total: int, rank: int, size: int) -> slice:
    """Return which of so many items a rank takes. The lower ranks get those that are left over."""
    least, spare = divmod(total, size)
    start = rank * least + min(rank, spare)
    return slice(start, start + least + (rank < spare))


def _columns_of(items: Any) -> list[Any]:
    """Return what is to be cut: a dict's values, the arrays of a batch such as `[x, y]`, or else the batch itself."""
    columns = list(items.values()) if isinstance(items, Mapping) else [items]
    if isinstance(items, list | tuple) and items and all(is_array(each) and each.ndim for each in items):
        if hasattr(items, "_fields") or len({(each.ndim, each.dtype) for each in items}) > 1:
            columns = list(items)  # these cannot be samples of one kind
        elif len(items) == items[0].ndim == 2 and len(items[0]) == len(items[1]) and items[0].shape != items[1].shape:
            raise ValueError(
                "step.share() cannot tell whether these two arrays are two samples, or a batch's inputs and targets. "
                "Share each of the latter by itself; for samples, share range(2) and pick by that."
            )
    for column in columns:
        if isinstance(column, str | Mapping) or not (hasattr(column, "__len__") and hasattr(column, "__getitem__")):
            raise TypeError(f"step.share() takes a sequence, an array or a dict of those, not {type(column).__name__}")
    return columns


def _fingerprint(value: Any, depth: int = 0) -> float:
    """Sum a few of a batch's items. What is costly to read, as a data set or a GPU's tensor is, counts for nothing."""
    if is_tensor(value) and value.is_cpu and is_dense(value) and not value.is_complex() and value.numel():
        flat = value.detach().reshape(-1)
        numbers = flat[:: flat.numel() // _SAMPLES | 1].tolist()
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        numbers = value.flat[:: value.size // _SAMPLES | 1].tolist()
    elif isinstance(value, list | tuple | range) and depth < 2:
        sample = value[:: len(value) // (_SAMPLES >> 2 * depth) | 1]
        numbers = [each if isinstance(each, float) else _fingerprint(each, depth + 1) for each in sample]
    elif isinstance(value, str | int | np.integer):
        return zlib.crc32(str(value).encode(errors="replace")) / 2**32
    else:
        return 0.0
    finite = [each if math.isfinite(each) else 0.0 for each in numbers]
    return float(np.dot(finite, _PROBE[: len(finite)]) / (max(map(abs, finite), default=0) or 1))
