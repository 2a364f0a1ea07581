"""Keeps the memory under arrays from being freed, closed or resized while something else uses it."""

import functools
import sys
import weakref
from typing import Any

from numpy import ndarray

from .._engine import Pins
from .arrays import is_storage, owner_of

# By the address of each pinned CUDA storage's implementation, the stand-in that owns its memory meanwhile.
_owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def pin(*values: Any, pins: Pins | None = None) -> Pins:
    """Add arrays, or lists of them, to `pins` or to new ones. They hold until they are dropped."""
    pins = Pins() if pins is None else pins
    for value in values:
        for array in value if type(value) is list else (value,):
            if type(array) is ndarray and array.base is None:  # the usual case, in which NumPy guards the memory
                continue
            if (owner := owner_of(array)) is not None:
                pins.add_storage(owner, _stand_in_for) if is_storage(owner) else pins.add_buffer(owner)
    return pins


def _stand_in_for(storage: Any) -> Any:
    """Make a storage of fixed size over the same memory, or return None if this one cannot swap with that.

    torch has the swap from 2.12. It would forget that the CPU's memory is shared between processes.
    """
    if not hasattr(storage, "_swap_data_ptr_") or ((device := storage.device).type == "cpu" and storage.is_shared()):
        return None
    stand_in = sys.modules["torch"]._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    if device.type != "cpu":
        _forward_record_stream()
        _owners[storage._cdata] = stand_in
    return stand_in


@functools.cache
def _forward_record_stream() -> None:
    """Have `record_stream` on a pinned tensor reach its memory's owner. torch ignores it for memory that is lent."""
    torch = sys.modules["torch"]
    usual = torch.Tensor.record_stream

    @functools.wraps(usual)
    def record_stream(self: Any, *args: Any, **options: Any) -> None:
        owner = _owners.get(self.untyped_storage()._cdata) if _owners and torch._C._has_storage(self) else None
        if owner is not None:
            usual(torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner), *args, **options)
        usual(self, *args, **options)  # too, since its call may have just ended

    torch.Tensor.record_stream = record_stream
