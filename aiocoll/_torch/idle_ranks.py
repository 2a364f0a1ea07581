"""Has ranks whose share is empty make the passes through DDP that their program skips, with nothing to add."""

import collections
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._api.detached import DetachedCalls
from .._api.group import Group
from .._model.spec import EMPTY_SHARE_TAG
from .empty_batches import empty_forward

_FORWARD, _BLOCK_END = "forward", "block end"
_ROUNDING = 1e-5

# The sum of magnitudes in each parameter's gradient, before the passes of one average. Empty if that is not known.
_Start: TypeAlias = list[float]


class IdleRanks:
    """Those of one step. Rank 0, which has rows if any rank has, announces each of its passes that syncs.

    DDP also averages what the gradients held before. So an idle rank drops those that rank 0 has cleared, and raises if
    others differ.
    """

    def __init__(self, group: Group, calls: DetachedCalls) -> None:
        self._group, self._calls = group, calls
        self._ranks: set[int] = set()
        self._start: _Start | None = None
        self._has_run = self._has_synced = False  # a forward pass in this step, and a backward pass since the latest
        self._own_passes = collections.deque[_Start]()  # that rank 0's announcements have yet to be matched with

    @property
    def include_this_rank(self) -> bool:
        return self._group.rank in self._ranks

    def add(self, ranks: Iterable[int], are_accumulating: bool) -> None:
        if are_accumulating and not self._ranks:  # so each rank already holds a sum of its own
            self._start = []
        self._ranks.update(filter(None, ranks))

    def before_forward(self, syncs: bool) -> None:
        if self._has_synced:
            self._start = None
        self._has_run, self._has_synced = True, False
        if syncs:
            self._announce(_FORWARD)

    def before_gradient(self, ddps: list[Any], begins_sync: bool) -> None:
        if self._start is None and self._ranks and (self._group.rank == 0 or self.include_this_rank):
            self._start = [_magnitude(each.grad) for each in ddps[0].parameters()] if len(ddps) == 1 else []
        if begins_sync:
            self._has_synced = True
            self._announce(self._start or [])
            if self.include_this_rank:
                self._own_passes.append(self._start or [])

    def after_block(self) -> None:
        """Say that the passes to come are not the program's, but average what `no_sync` has kept."""
        self._announce(_BLOCK_END)

    async def finish(self, ddps: list[Any]) -> bool:
        """End the step's passes. Returns whether this rank's program had skipped one."""
        self._announce(None)
        has_skipped, is_programs = False, True
        while self.include_this_rank and (news := await self._group.recv_object(0, EMPTY_SHARE_TAG)) is not None:
            if news == _BLOCK_END:
                is_programs = False
            elif news != _FORWARD:
                if not self._own_passes:
                    has_skipped |= is_programs or self._start is None
                    self._stand_in(_only(ddps), news)
                _check_start(self._own_passes.popleft(), news)
            elif not self._own_passes and (len(ddps) == 1 or not self._has_run):
                empty_forward(_only(ddps))  # in which DDP may regroup its buckets
        return has_skipped

    def _stand_in(self, ddp: Any, start: _Start) -> None:
        loss = empty_forward(ddp)
        for parameter, magnitude in zip(ddp.parameters(), start if self._start is None else (), strict=False):
            if not magnitude:
                parameter.grad = None
        loss.backward()

    def _announce(self, news: str | _Start | None) -> None:
        for rank in self._ranks if self._group.rank == 0 else ():
            self._calls.send_object(news, rank, EMPTY_SHARE_TAG)


def _only(ddps: list[Any]) -> Any:
    if len(ddps) > 1:  # the order of their calls is not known
        raise RuntimeError("with several DDP models, a rank whose share is empty must run them and backward() too")
    return ddps[0]


def _magnitude(gradient: Tensor | None) -> float:
    if gradient is None:
        return 0.0
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return values.abs().sum(dtype=torch.float64).item()


def _check_start(own: _Start, of_rank_0: _Start) -> None:
    if own and of_rank_0 and not np.allclose(own, of_rank_0, _ROUNDING, 0, equal_nan=True):
        raise RuntimeError(
            "before backward(), this rank held other gradients than the ranks with rows, and DDP would average those "
            "in. Clear, clip or scale gradients on a rank whose share is empty too, and run the model there."
        )
