"""Makes a batch of no rows, and takes one through DDP whether or not the model can."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._api.group import Group
from .._model.arrays import is_array

_PROBE_ROWS = 2, 3  # batch normalisation refuses one


def without_rows(fewer: Any, more: Any, finish: Callable[[Any], Any]) -> Any:
    """Return what no rows would give, from what a sample gives when it is repeated fewer and more times.

    A length or a number that differs becomes 0. `finish` converts each array, and each value of an unknown type.
    """
    empty = functools.partial(without_rows, finish=finish)
    if is_array(fewer) and fewer.shape != more.shape:
        return finish(fewer[tuple(slice(None if a == b else 0) for a, b in zip(fewer.shape, more.shape, strict=True))])
    if is_array(fewer):
        return finish(fewer * (fewer == more) if fewer.ndim == 0 else fewer)
    if isinstance(fewer, int | float):
        return fewer if fewer == more else type(fewer)(0)
    if isinstance(fewer, str | bytes | None):
        return fewer
    if isinstance(fewer, Mapping):
        mapping = copy.copy(fewer) if isinstance(fewer, MutableMapping) else {}
        for key in fewer:
            mapping[key] = empty(fewer[key], more[key])
        return mapping
    if isinstance(fewer, Sequence):
        items = list(map(empty, fewer, more)) if len(fewer) == len(more) else []
        kind: Any = type(fewer)
        return kind(*items) if hasattr(fewer, "_fields") else kind(items)
    if dataclasses.is_dataclass(fewer):
        record = copy.copy(fewer)
        for name in (field.name for field in dataclasses.fields(fewer)):
            object.__setattr__(record, name, empty(getattr(fewer, name), getattr(more, name)))  # it may be frozen
        return record
    return finish(fewer)


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_model(ddp: Any, group: Group, /, *args: Any, **kwargs: Any) -> Any:
    """Run DDP's model on no rows. Many refuse, as by `view(len(x), -1)`, and then their output is made for them.

    Made-up rows show its form, and leave no trace in a tensor, a buffer or a gradient. The refusal stands if the model
    communicates, since other ranks would count those rows.
    """
    calls = group.stats()["calls_started"]
    zero = functools.cache(lambda: _zero_loss(ddp, tensors_in((args, kwargs))))

    def probe(rows: int) -> Any:
        def fill(x: Tensor) -> Tensor:
            return x if x.numel() else x.new_ones([each or rows for each in x.shape]).requires_grad_(x.requires_grad)

        buffers = {name: each.clone() for name, each in ddp.module.named_buffers()}
        return torch.func.functional_call(ddp.module, buffers, *tree_map_only(Tensor, fill, (args, kwargs)))

    def has_communicated() -> bool:
        return group.stats()["calls_started"] != calls

    def blank(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if is_array(value) and not value.size else None
        zeros = torch.zeros_like(value)
        return zeros + zero().to(zeros) if value.requires_grad else zeros

    try:
        output = type(ddp)._run_ddp_forward(ddp, *args, **kwargs)
    except Exception as refusal:
        try:
            probes = [probe(rows) for rows in _PROBE_ROWS if not has_communicated()]
        except Exception:
            probes = []
        if not probes or has_communicated():
            raise refusal from None
        fewer, more = probes
        return without_rows(fewer, more, blank)
    if not torch.is_grad_enabled() or any(each.requires_grad for each in tensors_in(output)):
        return output
    # No row has reached a parameter, as where each picks its expert, and `backward()` would refuse.
    return tree_map_only(Tensor, lambda x: x + zero().to(x) if x.is_floating_point() else x, output)


def empty_forward(ddp: Any) -> Any:
    """Return a loss whose `backward()` has DDP average the gradients as they then are."""
    vars(ddp)["_run_ddp_forward"] = lambda *_: _zero_loss(ddp, [])
    syncs, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True  # `no_sync` may enclose the step
    try:
        with torch.enable_grad():
            return ddp(None)
    finally:
        ddp.require_backward_grad_sync = syncs
        vars(ddp).pop("_run_ddp_forward", None)


def _zero_loss(ddp: Any, inputs: list[Tensor]) -> Tensor:
    """Return a zero whose `backward()` reaches DDP's parameters, and whatever has made these inputs."""
    parameters, sparse = ddp._build_params_for_reducer()
    add_nothing: Any = _AddNothing.apply
    loss: Tensor = add_nothing(ddp.device, ddp.find_unused_parameters, sparse, *parameters)
    return sum((each.flatten()[:0].sum().to(loss) for each in inputs if each.requires_grad), loss)


class _AddNothing(torch.autograd.Function):
    """Reaches every parameter. Where DDP looks for unused ones, those without a gradient stay unused."""

    @staticmethod
    def forward(context: Any, device: Any, finds_unused: bool, sparse: list[bool], *parameters: Tensor) -> Tensor:
        context.inputs_of_forward = finds_unused, sparse, parameters
        return torch.zeros((), device=device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        finds_unused, sparse, parameters = context.inputs_of_forward

        def nothing_for(parameter: Tensor, is_sparse: bool) -> Tensor | None:
            if is_sparse:  # as an embedding's, with no rows
                rows = parameter.new_empty((1, 0), dtype=torch.long)
                return torch.sparse_coo_tensor(rows, parameter[:0], parameter.shape, check_invariants=False)
            return None if finds_unused and parameter.grad is None else torch.zeros_like(parameter)

        return None, None, None, *map(nothing_for, parameters, sparse)
