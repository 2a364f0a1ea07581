"""The backend of `ray.util.collective`. Ray wraps each array in a list, which has one for each GPU of a process."""

import importlib
from typing import Any, ClassVar

import numpy as np
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from .._api.group import Group
from .._api.init import init
from .._base.threads import ControlThread
from .._base.values import printable
from .._model.arrays import is_tensor
from .._model.spec import hex_digest
from .._rendezvous.launchers import RAY_METHOD
from .._rendezvous.ray.caller import find_ray_caller

NAME = "AIOCOLL"
_REDUCTIONS = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}


class CollectiveGroup(BaseGroup):  # type: ignore[misc]
    """Ray's blocking calls on a `Group`. They work from any thread, and on an async actor's loop."""

    init_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        opening = init(RAY_METHOD, rank=rank, world_size=world_size, job=_job_name(group_name), **self.init_options)
        self._thread = ControlThread()
        self._group: Group = self._thread.open_or_stop(opening)
        self._calls = self._group.blocking

    @classmethod
    def backend(cls) -> str:
        return NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        try:
            self._thread.block_on(self._group.close())
        finally:
            self._thread.stop()

    def allreduce(self, tensors: list[Any], options: Any = None) -> None:
        self._calls.all_reduce(_only(tensors), _reduction(options))

    def barrier(self, options: Any = None) -> None:
        self._calls.barrier()

    def reduce(self, tensors: list[Any], options: Any) -> None:
        self._calls.reduce(_only(tensors), options.root_rank, _reduction(options))

    def broadcast(self, tensors: list[Any], options: Any) -> None:
        self._calls.broadcast(_only(tensors), options.root_rank)

    def allgather(self, tensor_lists: list[list[Any]], tensors: list[Any], options: Any = None) -> None:
        own, *outputs = _alike(_only(tensors), _only(tensor_lists))
        gathered = self._calls.all_gather(own)
        for rank, output in enumerate(outputs):
            output[...] = gathered[rank]

    def reducescatter(self, tensors: list[Any], tensor_lists: list[list[Any]], options: Any = None) -> None:
        output, *inputs = _alike(_only(tensors), _only(tensor_lists))
        library = importlib.import_module("torch") if is_tensor(output) else np  # which passes CuPy's arrays on
        self._calls.reduce_scatter(library.stack(inputs), _reduction(options), out=output[None])

    def send(self, tensors: list[Any], options: Any) -> None:
        self._calls.send(_message(tensors, options), options.dst_rank)

    def recv(self, tensors: list[Any], options: Any) -> None:
        self._calls.recv(_message(tensors, options), options.src_rank)


def _job_name(group_name: str) -> str:
    """A group with a name is known throughout its Ray namespace, as Ray's own are. Its letter case counts."""
    caller = find_ray_caller()
    if caller and group_name == "default":
        return f"{caller.job_name}/collective"
    return f"collective/{printable(group_name)[:100]}/{hex_digest(group_name)}"


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(
            f"the aiocoll backend has one array for each rank, not {len(items)}: use an actor for each GPU"
        )
    return items[0]


def _reduction(options: Any) -> str:
    return "sum" if options is None else _REDUCTIONS[options.reduceOp.name]


def _message(tensors: list[Any], options: Any) -> Any:
    if options.n_elements:
        raise ValueError("the aiocoll backend takes no n_elements: pass a slice")
    return _only(tensors)


def _alike(array: Any, others: list[Any]) -> list[Any]:
    """Return views of them all that are of one library, after checking what a copy or a stack would convert."""
    arrays = [array, *others]
    if any(map(is_tensor, arrays)):
        arrays = [importlib.import_module("torch").as_tensor(each).detach() for each in arrays]
    kinds = [f"{each.dtype} of shape {tuple(each.shape)}" for each in arrays]
    for index, kind in enumerate(kinds[1:]):
        if kind != kinds[0]:
            raise ValueError(f"tensor_list[{index}] is {kind}, but tensor is {kinds[0]}")
    return arrays
