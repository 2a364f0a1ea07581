"""Keeps `torch.save` from replacing a checkpoint with the NaN that a late failure leaves."""

import functools
import io
import pickle
import sys
from typing import Any

import torch

from .late_failures import confirm_calls


def guard_saving() -> None:
    """Have `torch.save` check before it opens, and so empties, its file."""
    serialization: Any = torch.serialization
    usual = serialization._open_zipfile_writer

    @functools.wraps(usual)
    def open_writer(*args: Any, **options: Any) -> Any:
        # The NaN outlives its group. `torch.save` itself cannot be wrapped, since programs import it by name.
        if (cause := confirm_calls()) is not None:
            arguments = sys._getframe(1).f_locals
            if _has_nan_on_gpu(arguments.get("obj"), arguments.get("pickle_module", pickle)):
                raise RuntimeError(
                    "torch.save() refuses a GPU tensor with NaN, since a call has failed after its wait(). Load your "
                    f"last checkpoint or, if the NaN is meant, save a copy on the CPU. The cause: {cause}"
                )
        return usual(*args, **options)

    serialization._open_zipfile_writer = open_writer


def _has_nan_on_gpu(state: Any, pickle_module: Any) -> bool:
    """Look at the tensors that a save would reach, in the way that it finds them."""
    tensors = []

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> str | None:
            if _is_plain_tensor(value):
                tensors.append(value)
            elif not torch.is_storage(value):
                return None
            return "left out"

    Finder(io.BytesIO()).dump(state)
    return any(x.is_cuda and x.is_floating_point() and x.element_size() > 1 and x.isnan().any() for x in tensors)


def _is_plain_tensor(value: Any) -> bool:
    """Others are pickled as their parts. To ask a DTensor for NaN would be a collective."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(value)
        and value.layout is torch.strided
        and not value.is_nested
    )
