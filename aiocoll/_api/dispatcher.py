"""For one group: which backend takes a call, and the programs that its calls have needed."""

import functools
import threading

from .._backends.executor import Executor
from .._backends.registry import Nccl
from .._backends.threaded import ThreadedExecutor
from .._model.arrays import Array
from .._nccl.executor import NcclExecutor
from .._plans.program import compile_call
from .._runtime.backend_context import executor_context
from .._runtime.local_group import LocalGroup
from .._runtime.runtime import Runtime

PROGRAMS_KEPT = 512


class Dispatcher:
    def __init__(self, runtime: Runtime, local: LocalGroup) -> None:
        self.runtime, self.local = runtime, local
        layout = tuple(greeting.first_neighbour for greeting in local.greetings)
        self.program = functools.lru_cache(PROGRAMS_KEPT)(
            functools.partial(
                compile_call, rank=local.rank, layout=layout, latency=local.latency, group_id=local.view.id
            )
        )
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._chosen = runtime.options.backend

    def executor_for(self, arrays: list[Array]) -> Executor | None:
        """None if the engine moves these arrays itself."""
        devices = {array.device for array in arrays}
        if len(devices) > 1:
            places = sorted("the CPU" if device is None else f"CUDA device {device}" for device in devices)
            raise ValueError(f"the arrays of one call must be in one place, but these are on {' and '.join(places)}")
        if devices <= {None} and (self._chosen is None or isinstance(self._chosen, Nccl)):
            return None
        return self.executor()

    def executor(self) -> Executor:
        return self._executor or self._first_executor()

    def _first_executor(self) -> Executor:
        with self._lock:
            if self._executor is None:
                backend, context = self._chosen or Nccl(), executor_context(self.runtime, self.local)
                peers = self.local.view.peers
                is_private = peers[0].encrypt is not False
                if isinstance(backend, Nccl) and is_private and len({peer.machine for peer in peers}) > 1:
                    raise ValueError(
                        "this group encrypts what leaves a machine, but NCCL would carry GPU arrays between its "
                        "machines in the clear. On a network that you trust, give every rank encrypt=False or "
                        "AIOCOLL_ENCRYPT=0. Otherwise copy the arrays to the CPU."
                    )
                executor = NcclExecutor(context) if isinstance(backend, Nccl) else ThreadedExecutor(backend, context)
                self.local.attach(executor)
                self._executor = executor
            return self._executor
