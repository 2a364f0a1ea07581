"""Finds the backend that a user names."""

import importlib.metadata
from typing import Any

from ..backend import Backend

ENTRY_POINTS = "aiocoll.backends"


class Nccl(Backend):
    """Stands for the built-in GPU backend, which has a way of its own to run calls."""

    name = "nccl"


def find_backend(backend: Any) -> Backend | None:
    """The backend that `backend=` names; None for the built-in choice."""
    if isinstance(backend, str):
        name = backend.strip().lower()
        if name in ("cpu", "auto"):
            return None
        if name == "nccl":
            return Nccl()
        known = {entry.name.lower(): entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}
        if name not in known:
            raise ValueError(f"no backend is named {backend!r}; there are {', '.join(['cpu', 'nccl', *known])}")
        backend = known[name].load()
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if backend is not None and not isinstance(backend, Backend):
        raise TypeError(f"backend must be a name or an aiocoll.backend.Backend, not {type(backend).__name__}")
    return backend
