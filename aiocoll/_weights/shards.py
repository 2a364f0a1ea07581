"""Says where an array lies in a larger one."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from .._base.values import integer
from .boxes import Box

_LONGEST_AXIS = 2**62


class Shard:
    """An array that is a part of a larger one, in a state that is published or subscribed `into`.

    Args:
        array: The part.
        offset: The index of its first element in the whole, with a number for each axis.
        shape: The shape of the whole.
    """

    def __init__(self, array: Any, offset: Sequence[int] | int, shape: Sequence[int] | int) -> None:
        if not (hasattr(array, "shape") and hasattr(array, "dtype")) or is_dtensor(array):
            raise TypeError(f"a Shard holds a plain array or tensor, not a {type(array).__name__}")
        self.array, self.offset, self.shape = array, _read_index(offset, "offset"), _read_index(shape, "shape")
        own = tuple(array.shape)
        if not len(own) == len(self.offset) == len(self.shape):
            raise ValueError(f"offset {self.offset} and shape {self.shape} need a number for each axis of {own}")
        if any(end > length for end, length in zip(Box(self.offset, own).ends, self.shape, strict=True)):
            raise ValueError(f"an array of shape {own} at offset {self.offset} reaches past the whole, {self.shape}")

    def __repr__(self) -> str:
        return f"<aiocoll.Shard {Box(self.offset, tuple(self.array.shape))} of {self.shape}>"


class Shards:
    """Several shards of one array, such as a rank's heads in a fused query, key and value."""

    def __init__(self, *shards: Shard) -> None:
        if not shards or not all(isinstance(shard, Shard) for shard in shards):
            raise TypeError("Shards takes one or more Shard objects, each as an argument of its own")
        if len({(shard.shape, shard.array.dtype) for shard in shards}) > 1:
            raise ValueError("the shards of one array must agree on its shape and dtype")
        self.shards = shards

    def __repr__(self) -> str:
        return f"aiocoll.Shards{self.shards}"


def is_dtensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def shards_of(tensor: Any) -> list[Shard]:
    """Return what this rank holds of a DTensor."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("it is a DTensor that has yet to be reduced: redistribute it first")
    local, shape, mesh = tensor.detach().to_local(), tuple(tensor.shape), tensor.device_mesh
    local = local.wait() if hasattr(local, "wait") else local
    if mesh.get_coordinate() is None or not local.numel():
        return [Shard(local.new_empty([0] * len(shape)), [0] * len(shape), shape)] if shape else []
    return cut_by_runs(local, runs_of(mesh, tuple(tensor.placements), shape), shape)


def runs_of(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> list[list[tuple[int, int]]]:
    """Return for each axis of a DTensor the start and length of each run of indices that this rank holds."""
    return [_runs(mesh, placements, axis, length, len(shape)) for axis, length in enumerate(shape)]


def cut_by_runs(local: Any, runs_by_axis: Sequence[Sequence[tuple[int, int]]], shape: Sequence[int]) -> list[Shard]:
    parts = [(local, tuple[int, ...]())]
    for axis, runs in enumerate(runs_by_axis):
        if sum(lengths := [length for _, length in runs]) != local.shape[axis]:
            raise ValueError(f"its local shape, {tuple(local.shape)}, is not what its placements give: use a Shard")
        parts = [
            (strip, (*offset, start))
            for array, offset in parts
            for strip, (start, _) in zip(array.split(lengths, axis), runs, strict=True)
        ]
    return [Shard(array, offset, shape) for array, offset in parts]


@functools.lru_cache(maxsize=4096)
def _runs(mesh: Any, placements: tuple[Any, ...], axis: int, length: int, axes: int) -> list[tuple[int, int]]:
    """Have torch deal the indices out, with no communication, so that uneven and strided shards are as it cuts them."""
    torch, module = sys.modules["torch"], sys.modules["torch.distributed.tensor"]
    along = [each if getattr(each, "dim", None) == axis else module.Replicate() for each in placements]
    indices = torch.arange(length, device="cpu").view([length if each == axis else 1 for each in range(axes)])
    own = module.distribute_tensor(indices, mesh, along, src_data_rank=None).to_local().flatten().cpu()
    runs = own.tensor_split((own.diff() != 1).nonzero().flatten() + 1)
    return [(int(run[0]), len(run)) for run in runs if len(run)]


def _read_index(value: Any, name: str) -> tuple[int, ...]:
    numbers = value if hasattr(value, "__iter__") else [value]
    return tuple(integer(number, f"each number of {name}", 0, _LONGEST_AXIS) for number in numbers)
