"""How much one rank's gradients count, where `step.share` has given the ranks unequal parts of a batch."""

import torch
from torch import Tensor


class Weights:
    """A weight is a rank's share over the even share, so a batch's add up to the number of ranks.

    A gradient is multiplied by the `scale` only as it is sent. What `.grad` held before, which is an earlier average
    and the same on every rank, then comes through whole.
    """

    def __init__(self) -> None:
        self.latest = 1.0
        self._rivals: set[int] = set()  # the lengths of the batches that were shared since the last backward()
        self._ambiguous = self._void = False  # the latter if the latest batch is empty, and so counts on no rank
        self.restart()

    def restart(self) -> None:
        """For the next averaging."""
        self._first: float | None = None
        self._scale = 0.0

    def end_step(self) -> None:
        self.latest, self._rivals, self._ambiguous = 1.0, set(), False
        self._void = False
        self.restart()

    @property
    def scale(self) -> float:
        return self.latest if self._first is None else self._scale

    @property
    def claim(self) -> float:
        """This rank's part of the total by which the sum is divided."""
        return self.latest if self._first is None else self._first

    def on_share(self, own: int, total: int, size: int) -> None:
        if torch.is_grad_enabled():  # or the batch is for evaluation
            if self._rivals and not self.latest:  # the program has skipped the backward() of an empty share
                self._ambiguous = False
                self.on_backward()
            self._rivals.add(total)
            self._ambiguous = len(self._rivals) > 1 and any(not each or each % size for each in self._rivals)
            self.latest, self._void = own * size / max(total, 1), not total

    def on_backward(self) -> bool:
        """Returns whether the gradients that this rank has so far are to be dropped, since they had no weight."""
        if self._ambiguous:
            lengths, self._ambiguous = sorted(self._rivals), False
            raise RuntimeError(
                f"step.share() has cut batches of {lengths} items since the last backward(), so it is not clear which "
                "this one is for. Share each batch just before its own backward(), and others under torch.no_grad()."
            )
        self._rivals.clear()
        if self._first is None and not self._void:
            self._first = self._scale = self.latest
        elif not self._scale and self.latest:
            self._scale = self.latest
            return True
        return False

    def adjust(self, gradient: Tensor) -> Tensor | None:
        """What to accumulate in its place, if that differs. A mean over an empty share may have made it NaN."""
        if not self.latest:
            return torch.zeros_like(gradient)
        return None if self.latest == self._scale else gradient * (self.latest / self._scale)
