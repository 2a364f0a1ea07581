"""torch's tensors as the flat ones that a call is given, since in torch only dtypes and sizes must agree."""

import threading
from typing import Any

import torch
from torch import Tensor

from .._model.arrays import check_storage


class Copies:
    """Outputs that a call cannot write directly. Calling it fills them, once, from the stand-ins that it wrote."""

    def __init__(self, divisor: int = 1) -> None:
        self._divisor = divisor
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._lock = threading.Lock()
        self._copied: Any = None  # on a GPU, the event behind the copies

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def add(self, output: Tensor, flat: Tensor) -> None:
        if not output.is_contiguous() and any(not output.stride(axis) and n > 1 for axis, n in enumerate(output.shape)):
            raise ValueError("an output is expanded, so its elements share memory: pass tensor.contiguous()")
        torch.autograd.graph.increment_version(output)  # now, since the write itself comes at no known moment
        self._pairs.append((output.data, flat))

    def __call__(self) -> None:
        with self._lock, torch.inference_mode():  # in which any tensor may be written
            stream = None
            for output, flat in self._pairs:
                check_storage(output, "an output")  # the call did not hold it
                values = flat if self._divisor == 1 else flat.div(self._divisor, rounding_mode="trunc")
                output.copy_(values.view(output.shape))
                if flat.is_cuda:
                    flat.record_stream(stream := torch.cuda.current_stream(flat.device))
            if stream is not None:
                self._copied = stream.record_event()
            self._pairs = []
        if self._copied is not None:  # perhaps on another stream
            torch.cuda.current_stream(self._copied.device).wait_event(self._copied)


def flat_input(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"this call takes dense tensors, not {tensor.layout}: pass tensor.to_dense(). Only all_reduce takes a "
            "sparse one, in the COO layout."
        )
    return tensor if tensor.dim() == 1 else tensor.detach().reshape(-1)


def flat_output(tensor: Tensor, copies: Copies, keep: bool = False) -> Tensor:
    """Return a flat view, or else a stand-in to be copied back. With `keep` that starts with the tensor's values."""
    if tensor.layout is not torch.strided or tensor.is_contiguous() or (tensor.dim() == 1 and tensor.stride(0)):
        return flat_input(tensor)
    flat = tensor.detach().contiguous().view(-1) if keep else tensor.new_empty(tensor.numel())
    copies.add(tensor, flat)
    return flat


def joined_input(blocks: list[Tensor]) -> Tensor:
    _check_one_dtype(blocks)
    return torch.cat([flat_input(block).detach() for block in blocks])


def joined_output(blocks: list[Tensor], copies: Copies) -> Tensor:
    _check_one_dtype(blocks)
    counts = [block.numel() for block in blocks]
    whole = blocks[0].new_empty(sum(counts))
    for block, part in zip(blocks, whole.split_with_sizes(counts), strict=True):
        copies.add(block, part)
    return whole


def multiplied(flats: Tensor | list[Tensor], factor: float | Tensor, in_place: bool) -> Tensor | list[Tensor]:
    tensors = flats if isinstance(flats, list) else [flats]
    if exact := [x.dtype for x in tensors if not (x.is_floating_point() or x.is_complex())]:
        raise TypeError(f"PREMUL_SUM is for floating-point tensors, not {exact[0]}")
    scalar = factor.reshape(()) if isinstance(factor, Tensor) else factor
    with torch.inference_mode():  # in which any tensor may be written
        products = [x.mul_(scalar) if in_place else x * scalar for x in tensors]
    return products if isinstance(flats, list) else products[0]


def _check_one_dtype(blocks: list[Tensor]) -> None:
    if len(dtypes := {str(block.dtype) for block in blocks}) != 1:
        raise TypeError(f"the tensors of a list must have one dtype, not {sorted(dtypes)}")
