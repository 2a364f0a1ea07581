"""Makes a batch of no rows, and takes one through DDP whether or not the model can."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .._api.group import Group
from .._model.arrays import is_array

_PROBE_ROWS = 2, 3  # batch normalisation refuses one

_Numbers: TypeAlias = dict[tuple[torch.nn.Module, str], float]  # a model's attributes, such as a count of its calls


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
    if isinstance(fewer, Sequence):
        items = list(map(empty, fewer, more)) if len(fewer) == len(more) else []
        kind: Any = type(fewer)
        return kind(*items) if hasattr(fewer, "_fields") else kind(items)
    if fields := _fields_of(fewer):
        others = _fields_of(more)
        return _with_fields(fewer, {name: empty(each, others[name]) for name, each in fields.items()})
    return fewer if isinstance(fewer, Mapping) else finish(fewer)


def _fields_of(value: Any) -> Mapping[Any, Any]:
    """Return what a mapping or a dataclass holds. torch's trees enter neither, unless it is a plain dict."""
    if isinstance(value, Mapping):
        return value
    is_record = dataclasses.is_dataclass(type(value))
    return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)} if is_record else {}


def _with_fields(value: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return fields
    result = copy.copy(value)
    assign: Any = operator.setitem if isinstance(value, Mapping) else object.__setattr__  # it may be frozen
    for name, each in fields.items():
        assign(result, name, each)
    return result


def tensors_in(value: Any) -> Iterator[Tensor]:
    for each in tree_leaves(value):
        if isinstance(each, Tensor):
            yield each
        elif fields := _fields_of(each):
            yield from tensors_in(list(fields.values()))


def _with_rows(value: Any, rows: int) -> Any:
    """Return a model's input with ones for the rows that it lacks. An empty list is taken to be of lengths."""

    def fill(x: Any) -> Any:
        if isinstance(x, Tensor) and not x.numel():
            return x.new_ones([each or rows for each in x.shape]).requires_grad_(x.requires_grad)
        if fields := _fields_of(x):
            return _with_fields(x, {name: _with_rows(each, rows) for name, each in fields.items()})
        return [1] * rows if isinstance(x, list) else x

    return tree_map(fill, value, is_leaf=lambda x: isinstance(x, list) and not x)


def _numbers_of(model: torch.nn.Module) -> _Numbers:
    attributes = ((module, *each) for module in model.modules() for each in vars(module).items())
    return {(module, name): value for module, name, value in attributes if isinstance(value, int | float)}


def _set_numbers(numbers: _Numbers) -> None:
    for (module, name), value in numbers.items():
        vars(module)[name] = value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_model(ddp: Any, group: Group, /, *args: Any, **kwargs: Any) -> Any:
    """Run DDP's model on no rows. Many refuse, as by `view(len(x), -1)`, and then their output is made for them.

    Made-up rows show its form, and leave no trace in a tensor, a buffer or a gradient. The model's numbers move as in
    one call, unless they depend on the rows. The refusal stands if the model communicates, since other ranks would
    count those rows.
    """
    calls, numbers = group.stats()["calls_started"], _numbers_of(ddp.module)
    zero = functools.cache(lambda: _zero_loss(ddp, tensors_in((args, kwargs))))

    def probe(rows: int) -> tuple[Any, _Numbers]:
        _set_numbers(numbers)
        buffers = {name: each.clone() for name, each in ddp.module.named_buffers()}
        output = torch.func.functional_call(ddp.module, buffers, *_with_rows((args, kwargs), rows))
        return output, _numbers_of(ddp.module)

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
        (fewer, after_fewer), (more, after_more) = probes
        _set_numbers({key: value for key, value in numbers.items() if after_fewer.get(key) != after_more.get(key)})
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


def _zero_loss(ddp: Any, inputs: Iterable[Tensor]) -> Tensor:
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
