"""Which parameters are averaged together, and how each kind of gradient that autograd makes is readied for that."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._elastic.dtensors import local_of
from .._model.arrays import as_array


class Parameter(NamedTuple):
    name: str  # for errors
    tensor: Tensor


def read_parameters(parameters: torch.nn.Module | Iterable[Any]) -> list[Parameter]:
    """Read a module's parameters, or tensors, or pairs of a name and a tensor. One that comes twice counts once."""
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.named_parameters()
    if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        raise TypeError(f"parameters must be a module or its parameters(), not a {type(parameters).__name__}")
    found: dict[int, Parameter] = {}
    for index, each in enumerate(parameters.items() if isinstance(parameters, Mapping) else parameters):
        label, tensor = each if isinstance(each, tuple) and len(each) == 2 else (None, each)
        name = f"parameter {index}" + ("" if label is None else f" ({label})")
        if not isinstance(tensor, Tensor) or not tensor.is_leaf:
            raise TypeError(f"parameters must be leaf tensors, such as those of model.parameters(), and {name} is not")
        if tensor.requires_grad:
            as_array(local_of(tensor), name)
        found.setdefault(id(tensor), Parameter(name, tensor))
    return list(found.values())


def fill_buckets(parameters: list[Parameter], chosen: Iterable[int], limit: int) -> list[list[int]]:
    """Group parameters into buckets, last first, which is about the order in which `backward()` reaches them."""
    buckets: list[list[int]] = []
    room = 0
    for index in sorted(chosen, reverse=True):
        tensor = parameters[index].tensor
        if room <= 0 or tensor.device != parameters[buckets[-1][0]].tensor.device:
            buckets.append([])
            room = limit
        buckets[-1].append(index)
        room -= local_of(tensor).nbytes
    return buckets


def stage(parameter: Tensor, gradient: Tensor | None) -> Tensor:
    """Return what to average in place: the gradient itself if that is safe, else a dense copy, or zeros for none."""
    if gradient is None:
        return torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    if gradient.layout is not torch.strided:
        return gradient.detach().to_dense()
    # Autograd may keep a view as a gradient, while the same memory is another's gradient or has yet to be used.
    shared = (
        torch._C._storage_Use_Count(local_of(gradient).untyped_storage()._cdata) > 2
    )  # the tensor, and this storage object
    if shared or gradient.requires_grad or gradient.is_conj() or gradient.is_neg():
        return gradient.detach().clone().resolve_conj().resolve_neg()
    return gradient


class InFlight(Tensor):
    """Stands in `.grad` while that is being averaged, so that a program which touches it too early is told."""

    label = ""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        label = next((each.label for each in args if isinstance(each, cls)), "a parameter")
        raise RuntimeError(too_early(label))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the gradient of {self.label}, which is being averaged until wait()>"

    @classmethod
    def standing_for(cls, gradient: Tensor, label: str) -> "InFlight":
        guard = torch.zeros((), dtype=gradient.dtype, device=gradient.device).expand(gradient.shape).as_subclass(cls)
        guard.label = label
        return guard


def too_early(label: str) -> str:
    return (
        f"the gradient of {label} was used while it was being averaged. Await the averager's wait() after backward(), "
        "before anything reads, clips, zeroes or applies gradients."
    )


def as_real(staged: Tensor) -> Tensor:
    local: Tensor = local_of(staged)
    return torch.view_as_real(local) if local.is_complex() else local


def deliver(parameter: Tensor, average: Tensor, sparse_dims: int) -> None:
    """Make `average` the parameter's gradient. `sparse_dims` is 0 if any rank's gradient was dense."""
    gradient = parameter.grad
    if sparse_dims:
        parameter.grad = average.to_sparse(sparse_dims)
    elif gradient is None or gradient.layout is not torch.strided:
        parameter.grad = average
    elif gradient is not average:
        local_of(gradient).detach().copy_(local_of(average))
