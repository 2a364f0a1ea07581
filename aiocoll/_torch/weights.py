"""How much one rank's gradients count in an averaging, where `step.share` has given the ranks unequal parts."""

from typing import NamedTuple

import torch
from torch import Tensor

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
