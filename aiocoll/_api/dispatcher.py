"""For one group: which backend takes a call, and the programs that its calls have needed."""

import functools
import threading

from .._backends.executor import Executor
from .._model.arrays import Array
from .._plans.program import Compiler
from .._runtime.backend_context import executor_context
from .._runtime.local_group import LocalGroup
from .._runtime.runtime import Runtime

PROGRAMS_KEPT = 512


class Dispatcher:
    def __init__(self, runtime: Runtime, local: LocalGroup, keeps: object = None) -> None:
        """Calls in flight refer to the dispatcher, so what it `keeps` alive outlasts them."""
        self.runtime, self.local, self._keeps = runtime, local, keeps
        layout = tuple(greeting.first_neighbour for greeting in local.greetings)
        compiler = Compiler(local.rank, layout, local.latency, local.view.id, local.crowded)
        self.program = functools.lru_cache(PROGRAMS_KEPT)(compiler.compile)
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._backend = runtime.options.backend
        self.defers_failures = False

    def defer_failures(self, defers: bool) -> None:
        """Have a collective that fails give its result all the same, with whatever its arrays then hold."""
        self.defers_failures = defers

    def executor_for(self, arrays: list[Array], cpu_only: str = "") -> Executor | None:
        """Return the executor that takes these arrays, or None if the engine moves them itself.

        `cpu_only` names a call that no backend has.
        """
        devices = {array.device for array in arrays}
        if len(devices) > 1:
            places = sorted("the CPU" if device is None else f"CUDA device {device}" for device in devices)
            raise ValueError(f"the arrays of one call must be in one place, but these are on {' and '.join(places)}")
        if not arrays or (devices == {None} and (cpu_only or not self._backend.takes_cpu_arrays)):
            return None
        if cpu_only:
            raise NotImplementedError(f"{cpu_only} is unsupported for arrays on a GPU")
        return self.executor()

    def executor(self) -> Executor:
        return self._executor or self._first_executor()

    def _first_executor(self) -> Executor:
        with self._lock:
            if self._executor is None:
                executor = self._backend.make_executor(executor_context(self.runtime, self.local))
                self.local.attach(executor)
                self._executor = executor
            return self._executor
