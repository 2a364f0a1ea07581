"""The process group before torch 2.14, which knows no backend in Python. So this hands it the calls by itself."""

from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from .._api.completion import guarded
from .._api.dynamo import hide_calls
from .backend import CALLS, NAME, Backend
from .process_group import bare_group, sit_out_split

_c10d: Any = torch._C._distributed_c10d
_Base: Any = dist.ProcessGroup

_NAMES_BEFORE_2_13 = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}

# Instead of lists and options these also take so many bare operands, and then the arguments named here.
_SHORT_FORMS = {
    "allreduce": (1, ["op", "timeout"]),
    "broadcast": (1, ["root", "timeout"]),
    "reduce": (1, ["root", "op", "timeout"]),
    "allgather": (2, ["timeout"]),
    "gather": (2, ["root", "timeout"]),
    "scatter": (2, ["root", "timeout"]),
    "reduce_scatter": (2, ["op", "timeout"]),
    "barrier": (0, ["timeout"]),
}


class OldProcessGroup(_Base):  # type: ignore[misc]
    """Takes the place of `plain`, to which it leaves the devices that already have a backend there."""

    def __init__(self, plain: Any, backend: Backend) -> None:
        super().__init__(*backend.place)
        self._plain, self._backend = plain, backend
        self._others = {device.type for device in plain._device_types}
        self._name = self._description = ""
        self.bound_device_id = plain.bound_device_id
        for device in {"cpu", "cuda", *self._others}:
            self._register_backend(torch.device(device), _Base.CUSTOM, None)  # only so that torch lists it

    def __repr__(self) -> str:
        return f"<aiocoll process group {self._name!r}: rank {self.rank()} of {self.size()}>"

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

    def get_group_store(self) -> Any:
        return self._plain.get_group_store()

    def _get_backend(self, device: torch.device) -> Any:
        return self._plain._get_backend(device) if device.type in self._others else self._backend

    get_backend = _get_backend

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)
        self._plain.set_timeout(timeout)

    def split_group(self, ranks: list[int], **options: Any) -> "OldProcessGroup | None":
        if self.rank() not in ranks:
            sit_out_split(self)
            return None
        name = options["group_name"]
        if self._others:
            for device in self._plain._device_types:  # or Gloo crashes, in a default group that is not its first
                theirs = self._plain._get_backend(device).options
                theirs.global_ranks_in_group = dist.get_process_group_ranks(self)
            plain = self._plain.split_group(ranks, **options)
        else:
            store = _c10d.PrefixStore(f"{name}/", self.get_group_store())
            plain = bare_group(store, ranks.index(self.rank()), len(ranks))
        group = OldProcessGroup(plain, self._backend.new_group(ranks, options["timeout"]))
        group.setGroupName(name)
        group.setGroupDesc(options["group_desc"] or f"{self._description}:split")
        return group

    def abort(self) -> None:
        self._backend.abort()
        self._plain.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()
        self._plain.shutdown()

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        if "cpu" in self._others:
            self._plain.monitored_barrier(timeout, wait_all_ranks)
        else:
            self._backend.monitored_barrier(SimpleNamespace(timeout=timeout), wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        self._plain._start_coalescing(device) if device.type in self._others else self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._plain._end_coalescing(device) if device.type in self._others else self._backend.end_coalescing()


def _device_of(arguments: Any) -> str:
    for leaf in tree_leaves(arguments):
        if isinstance(device := getattr(leaf, "device", None), torch.device):  # a tensor's, or a barrier's
            return device.type
    return "cpu"


def _long_form(name: str, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    count, names = _SHORT_FORMS[name]
    given = dict(zip(names, args[count:], strict=False)) | options
    opts = SimpleNamespace(
        rootRank=given.get("root", 0), reduceOp=given.get("op", dist.ReduceOp.SUM), timeout=given.get("timeout")
    )
    if any(isinstance(operand, torch.Tensor) for operand in args[:count]):
        return (*([operand] for operand in args[:count]), opts), {}
    return (*args[:count], opts), {}


def _method(name: str, ours: str) -> Callable[..., Any]:
    start = getattr(Backend, ours)

    def call(self: OldProcessGroup, *args: Any, **options: Any) -> Any:
        if self._others and _device_of((args, options)) in self._others:
            return getattr(self._plain, name)(*args, **options)
        if name in _SHORT_FORMS and "opts" not in options and not (args and hasattr(args[-1], "timeout")):
            args, options = _long_form(name, args, options)
        work = start(self._backend, *args, **options)
        if _c10d._allow_inflight_collective_as_graph_input():
            work.register_as_graph_input(None)
        return work

    return guarded(call)


for _name in (*CALLS, *_NAMES_BEFORE_2_13):
    setattr(OldProcessGroup, _name, _method(_name, _NAMES_BEFORE_2_13.get(_name, _name)))
hide_calls(OldProcessGroup)
