"""The sum of sparse tensors. No rank knows how many entries the others hold, so each broadcasts its own as a state."""

import threading

import torch
from torch import Tensor

from .._api.detached import DetachedCalls
from ..errors import MismatchError


class SparseSum:
    """A sum in flight. Calling it once its calls have ended fills `tensor`, with the same bits on every rank."""

    def __init__(self, group: DetachedCalls, tensor: Tensor, timeout: float) -> None:
        own = tensor.detach().coalesce()
        kind = f"all_reduce of a sparse {own.dtype} tensor of shape {tuple(own.shape)}, {own.sparse_dim()} axes sparse"
        state = kind, own.indices().cpu(), own.values().cpu()
        self.calls = [group.broadcast_state(state, root, timeout=timeout) for root in range(group.size)]
        self._tensor, self._lock, self._summed = tensor, threading.Lock(), False

    def __call__(self) -> None:
        tensor = self._tensor
        with self._lock, torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if self._summed:
                return
            kinds, indices, values = zip(*(call.value for call in self.calls), strict=True)
            if other := next((rank for rank, kind in enumerate(kinds) if kind != kinds[0]), None):
                message = f"calls differ: rank 0 called {kinds[0]}; rank {other} called {kinds[other]}."
                raise MismatchError(message, seq=None, calls=dict(enumerate(kinds)))
            total = torch.sparse_coo_tensor(
                torch.cat(indices, 1), torch.cat(values), tensor.shape, check_invariants=True
            )
            tensor.copy_(total.coalesce().to(tensor.device))
            self._summed = True
