"""Turns what `backend=` names into the way to make each group's executor."""

import functools
from typing import Any

from .._backends.executor import BackendChoice
from .._backends.threaded import ThreadedExecutor
from .._nccl.executor import NcclExecutor
from ..backend import Backend

ENTRY_POINTS = "aiocoll.backends"

DEFAULT_BACKEND = BackendChoice(NcclExecutor, takes_cpu_arrays=False, connects_at_once=False)
_BUILT_IN = {"auto": DEFAULT_BACKEND, "cpu": DEFAULT_BACKEND, "nccl": DEFAULT_BACKEND._replace(connects_at_once=True)}


def choose_backend(backend: Any) -> BackendChoice:
    if backend is None:
        return DEFAULT_BACKEND
    if isinstance(backend, str):
        if (name := backend.strip().lower()) in _BUILT_IN:
            return _BUILT_IN[name]
        import importlib.metadata  # which would add 10 ms to every start

        known = {entry.name.lower(): entry for entry in importlib.metadata.entry_points(group=ENTRY_POINTS)}
        if name not in known:
            raise ValueError(f"no backend is named {backend!r}; there are {', '.join(['cpu', 'nccl', *known])}")
        backend = known[name].load()
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a name or an aiocoll.backend.Backend, not {type(backend).__name__}")
    return BackendChoice(functools.partial(ThreadedExecutor, backend), takes_cpu_arrays=True, connects_at_once=True)
