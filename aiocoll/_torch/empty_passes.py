"""Passes through DDP that add nothing to the gradients, for a rank whose program makes none where others' do."""

from typing import Any

import torch
from torch import Tensor


class _AddNothing(torch.autograd.Function):
    """Reaches every parameter. Where DDP looks for unused ones, those without a gradient stay unused."""

    @staticmethod
    def forward(context: Any, finds_unused: bool, *parameters: Tensor) -> Tensor:
        context.finds_unused, context.parameters = finds_unused, parameters
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            None if context.finds_unused and each.grad is None else torch.zeros_like(each)
            for each in context.parameters
        )


def empty_forward(ddp: Any) -> Any:
    """Return a loss whose `backward()` has DDP average the gradients as they then are."""
    parameters = [each for each in ddp.parameters() if each.requires_grad]
    add_nothing: Any = _AddNothing.apply
    vars(ddp)["_run_ddp_forward"] = lambda *_: add_nothing(ddp.find_unused_parameters, *parameters)
    syncs, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True  # `no_sync` may enclose the step
    try:
        with torch.enable_grad():
            return ddp(None)
    finally:
        ddp.require_backward_grad_sync = syncs
        del vars(ddp)["_run_ddp_forward"]


def find_cleared(ddp: Any) -> list[bool]:
    """Return whether each parameter's gradient is None or zero."""
    gradients = (each.grad for each in ddp.parameters())
    return [each is None or not (each._values() if each.is_sparse else each).any() for each in gradients]


def clear_gradients(ddp: Any, cleared: list[bool]) -> None:
    for parameter, is_cleared in zip(ddp.parameters(), cleared, strict=True):
        if is_cleared:
            parameter.grad = None
