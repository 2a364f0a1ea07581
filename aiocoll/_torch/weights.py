"""How much one rank's gradients count in an averaging, where `step.share` has given the ranks unequal parts."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._elastic.attempts import Attempts
from .._elastic.shares import Shares


class Weight(NamedTuple):
    """A rank's share over the even share, so that the weights of one batch add up to the number of ranks.

    Gradients are multiplied by the `scale` only as they are sent. What `.grad` held before, which is an earlier average
    and the same on every rank, then comes through whole.
    """

    first: float  # for the first batch, where several accumulate
    scale: float  # for the first of which this rank has a part


ABSENT = Weight(0.0, 0.0)


class Weigher:
    """Fixes the weight at the first `backward()` of an averaging, and scales those of later batches to it."""

    def __init__(self) -> None:
        self._fixed: Weight | None = None

    @property
    def has_weight(self) -> bool:
        return bool(self._fixed and self._fixed.scale)

    def weight(self, shares: Shares) -> Weight:
        return self._fixed or Weight(0.0 if shares.has_skipped else shares.weight, shares.weight)

    def on_backward(self, shares: Shares) -> bool:
        """Note a `backward()`, and return whether to drop this rank's gradients so far, since they had no weight."""
        shares.use()
        if shares.is_void or self.has_weight:
            return False
        self._fixed = Weight(self.weight(shares).first, shares.weight)
        return bool(shares.weight) and not self._fixed.first

    def adjust(self, gradient: Tensor, shares: Shares) -> Tensor:
        """Return the gradient to accumulate in this one's place. A mean over an empty share may have made it NaN."""
        if not shares.weight:
            return torch.zeros_like(gradient)
        scale = self.weight(shares).scale
        return gradient if shares.weight == scale else gradient * (shares.weight / scale)


class ShareHooks:
    """Weights each gradient by the step's share as autograd makes it, for code of torch's that averages evenly."""

    def __init__(self, job: Attempts) -> None:
        self._job = job
        self._hooks: dict[int, tuple[Any, Any]] = {}  # with what each is on, which must stay alive
        self._has_run = False  # FSDP2's backward pass or an evaluation, since its hooks were added for this step

    def add_parameters(
        self, parameters: Iterable[Tensor], needs_weight: Callable[[], bool], lacks_rows: Callable[[], bool]
    ) -> None:
        def weigh(gradients: tuple[Tensor | None]) -> tuple[Tensor | None]:
            (gradient,) = gradients
            if gradient is not None and lacks_rows():  # the mean over an empty part of a share is NaN, even times 0
                gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
            return (self._weigh(gradient) if needs_weight() else gradient,)

        for parameter in parameters:
            if parameter.requires_grad and id(parameter) not in self._hooks:
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                self._hooks[id(parameter)] = node.register_prehook(weigh), node

    def add_fsdp(self, module: torch.nn.Module, group: Any, on_reached: Callable[[Tensor], None]) -> None:
        """Hook the whole parameters that FSDP2 gathers, since it mixes the ranks' gradients before it shards them."""

        def weigh(sharded: Tensor, gradient: Tensor) -> Tensor | None:
            on_reached(sharded)
            self._has_run = True
            return self._weigh(gradient)

        def hook_gathered(*forward: object) -> None:
            self._has_run = bool(forward) and (self._has_run or not torch.is_grad_enabled())
            for each in group.fsdp_params:
                whole: Any = getattr(each, "_unsharded_param", None)  # from the first forward pass on
                if whole is not None and whole.requires_grad and id(whole) not in self._hooks:
                    self._hooks[id(whole)] = whole.register_hook(functools.partial(weigh, each.sharded_param)), whole

        if id(group) not in self._hooks:
            untraced = torch.compiler.disable(hook_gathered)  # type: ignore[no-untyped-call]
            self._hooks[id(group)] = module.register_forward_pre_hook(untraced), group
        hook_gathered()

    def refuse_skipping(self) -> None:
        """Raise if this rank has skipped a pass through FSDP2 for want of rows, where others had some.

        A rank of its replica would wait for it, or the other replicas would get whatever gradients it holds.
        """
        shares = self._job.shares
        if not self._has_run and shares.rank in shares.idle_ranks and not shares.is_void:
            raise RuntimeError(
                "this rank's share is empty, and it has skipped a pass. FSDP2 needs every rank: run the model "
                "and backward() on the empty batch too."
            )

    def _weigh(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not self._job.is_in_step:
            return gradient
        shares = self._job.shares
        shares.use()
        if not shares.weight:  # a mean over no rows may have made it NaN
            return torch.zeros_like(gradient)
        return gradient if shares.weight == 1 else gradient * shares.weight

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][0].remove()
