"""For one group: which backend takes a call, and the programs that its calls have needed."""

import functools
import threading
from typing import Any

from .._backends.executor import Nccl, Offload
from .._backends.threaded import LaneOffload
from .._model.arrays import Array
from .._model.spec import Key, Shape
from .._nccl import NcclOffload
from .._plans.program import Program, compile_call
from .._runtime.communicator import Mesh

PROGRAMS_KEPT = 512


class Router:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.program = functools.lru_cache(PROGRAMS_KEPT)(
            functools.partial(compile_call, rank=mesh.rank, layout=mesh.layout, group_id=mesh.id)
        )
        self.shortcuts: dict[Any, tuple[Program, tuple[Key, ...] | None, Shape, bool]] = {}
        self._lock = threading.Lock()
        self._offload: Offload | None = None
        self._chosen = mesh.node.options.backend

    def remember(self, key: Any, program: Program, outputs: list[Array]) -> None:
        """With the output's shape, for calls that make their own, and whether the call writes at all."""
        if len(self.shortcuts) >= PROGRAMS_KEPT:
            self.shortcuts.clear()
        self.shortcuts[key] = program, program.spec.keys, outputs[0].data.shape if outputs else (), bool(outputs)

    def offload_for(self, arrays: list[Array]) -> Offload | None:
        """None if the engine moves these arrays itself."""
        devices = {array.device for array in arrays}
        if len(devices) > 1:
            places = sorted("the CPU" if device is None else f"CUDA device {device}" for device in devices)
            raise ValueError(f"the arrays of one call must be in one place, but these are on {' and '.join(places)}")
        if devices <= {None} and (self._chosen is None or isinstance(self._chosen, Nccl)):
            return None
        return self.offload()

    def offload(self) -> Offload:
        return self._offload or self._first_offload()

    def _first_offload(self) -> Offload:
        with self._lock:
            if self._offload is None:
                backend = self._chosen or Nccl()
                offload = NcclOffload(self.mesh) if isinstance(backend, Nccl) else LaneOffload(backend, self.mesh)
                self.mesh.attach(offload)
                self._offload = offload
            return self._offload
