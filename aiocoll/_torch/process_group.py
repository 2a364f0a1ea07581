"""torch's own process group, from 2.14, except that its callers get our `Work`.

torch wraps the work of a backend that is written in Python. In 2.14 that wrapper never completes and knows no sender,
and in 2.16 it still takes a failed call for a success.

A group that mixes backends makes its calls through a plain twin. For a subclass torch makes them with the GIL held,
which deadlocks with a thread of Gloo's that frees a tensor, and would stop all of Python while NCCL connects.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._api.completion import guarded
from .._api.dynamo import hide_calls
from .._base.values import env
from .backend import CALLS, NAME, Backend, collect_works
from .work import Work

_c10d: Any = torch._C._distributed_c10d
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):  # type: ignore[misc]
    """Takes the place of `plain`, with its backends, and those `added` by device."""

    def __init__(self, plain: Any, added: dict[str, Backend]) -> None:
        made = {device.type: plain.get_backend(device) for device in plain._device_types}
        backends = added | made
        first: Any = next(iter(backends.values()))
        super().__init__(plain.get_group_store(), first.rank(), first.size())
        types, default = dist.Backend.backend_type_map, plain.name()
        self._default_name = NAME if default == "custom" else default
        self._set_default_backend(types[self._default_name])
        self.bound_device_id = plain.bound_device_id
        for device, backend in backends.items():
            self._register_backend(torch.device(device), types.get(backend.name(), _Base.CUSTOM), backend)
        self._twin = None if all(isinstance(backend, Backend) for backend in made.values()) else plain
        if self._twin:
            for device in added.keys() - made:
                plain._register_backend(torch.device(device), _Base.CUSTOM, added[device])
            if env("TORCH_DIST_NAN_CHECK") == "1":  # torch attaches it only to the group that it is given
                _c10d.NanCheckHook.attach(plain)

    def __repr__(self) -> str:
        return f"<aiocoll process group {self.group_name!r}: rank {self.rank()} of {self.size()}>"

    def getBackendName(self) -> str:
        return self._default_name

    def split_group(self, ranks: list[int], **options: Any) -> "ProcessGroup | None":
        if self.rank() not in ranks:
            sit_out_split(self)
            return None
        group = ProcessGroup(plain := super().split_group(ranks, **options), {})
        group._set_group_desc(plain.group_desc)
        return group


def sit_out_split(group: Any) -> None:
    """Do the part of a rank that a split leaves out. Only NCCL has one."""
    for device in group._device_types:
        if hasattr(backend := group.get_backend(device), "perform_nocolor_split"):
            backend.perform_nocolor_split(group.bound_device_id)


def bare_group(store: Any, rank: int, size: int, device: torch.device | None = None) -> Any:
    """Make one of torch's own groups, with no backend yet."""
    plain = _Base(store, rank, size)
    plain._set_default_backend(_Base.CUSTOM)
    plain.bound_device_id = device
    return plain


def _method(name: str) -> Callable[..., Any]:
    usual = getattr(_Base, name)

    def call(self: ProcessGroup, *args: Any, **options: Any) -> Any:
        outer = collect_works(works := list[Work]())
        try:
            wrapper = usual(self._twin or self, *args, **options)
        finally:
            collect_works(outer)
        if len(works) != 1:  # another backend took the call, or a dispatch mode or a hook changed it
            return wrapper
        if _c10d._allow_inflight_collective_as_graph_input():
            works[0].register_as_graph_input(wrapper)
        return works[0]

    call.__code__ = call.__code__.replace(co_name=name)  # by which torch knows not to come back here
    return guarded(call)


def _hook_method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(_Base, name)(self._twin or self, *args, **options)


for _name in (*CALLS, "_end_coalescing"):
    if hasattr(_Base, _name):
        setattr(ProcessGroup, _name, _method(_name))
for _name in "register_pre_hook", "register_post_hook", "unregister_pre_hook", "unregister_post_hook":
    setattr(ProcessGroup, _name, _hook_method(_name))
hide_calls(ProcessGroup)
