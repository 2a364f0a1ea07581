"""Keeps modules' buffers equal to rank 0's, as DDP does: each rank updates them from its own data."""

from typing import Any

from .._api.group import Group
from .._api.starter import Timeout
from .._base.values import DEFAULT
from .._model import states
from .._model.arrays import is_dense
from .contents import is_module, walk
from .dtensors import local_of
from .marks import is_large, mark_of


def persistent_buffers(state: Any) -> dict[str, Any]:
    """Return the buffers that the `state_dict()` of a state's modules holds, by their path."""
    found: dict[str, Any] = {}
    for path, value in walk(state):
        if is_module(value) and (buffers := dict(value.named_buffers(remove_duplicate=False))):
            found |= {f"{path}[{name!r}]": buffers[name] for name in value.state_dict() if name in buffers}
    return found


class BufferSharer:
    """Broadcasts buffers in one group. A large one, mostly a constant such as a mask, travels only once it changes."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sent: dict[str, Any] = {}

    async def share(self, buffers: dict[str, Any], timeout: Timeout = DEFAULT) -> None:
        """Take rank 0's buffers, on all ranks together. One of another shape, as a cache may be, is left alone."""
        if self._group.size == 1:
            return
        own = {name: each for name, each in buffers.items() if is_dense(each) and not each.is_quantized}
        own = {name: local_of(each) for name, each in own.items()}
        if self._group.rank == 0:
            marks = {name: (each.data_ptr(), mark_of(each)) for name, each in own.items() if is_large(each)}
            changed = {name: each.data for name, each in own.items() if marks.get(name) != self._sent.get(name, 0)}
            await self._group.broadcast_state(states.pack(changed, from_gpu=True), timeout=timeout)
            self._sent = marks
            return
        for name, given in (await self._group.broadcast_state(None, timeout=timeout)).items():
            if name in own and (own[name].dtype, own[name].shape) == (given.dtype, given.shape):
                own[name].data.copy_(given)  # through .data, or a backward() that is still to come would refuse it
