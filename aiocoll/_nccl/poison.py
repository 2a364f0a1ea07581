"""Poisons an aborted call's output on the GPU itself, since kernels that follow the call will read it in any case."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from .._model.arrays import Array

_SOURCE = """
extern "C" __global__ void spoil(const volatile int* raised, const volatile int* told, char* data, long long count,
                                 long long size, long long stride) {
  if (!__syncthreads_or(threadIdx.x == 0 && *raised)) return;
  while (!*told) {}
  for (long long i = threadIdx.x; i < count; i += blockDim.x)
    for (long long byte = 0; byte < size; ++byte) data[i * stride + byte] = (char)0xFF;
}
"""

_kept: list[Any] = []


class Poisoner:
    """Fills a failed call's output with set bits, which is a NaN in every width."""

    def __init__(self, cupy: Any) -> None:
        self._kernel, self._memory = cupy.RawKernel(_SOURCE, "spoil"), cupy.cuda.alloc_pinned_memory(8)
        self._kernel.compile()
        self.alarm: int = self._memory.ptr  # the address of an int that is to be set if the group breaks
        ctypes.memset(self.alarm, 0, 8)
        self._told = self.alarm + 4

    def release(self) -> None:
        """Let the streams go on. From the alarm until now they wait, so that the program is told before it reads."""
        ctypes.memset(self._told, 1, 1)

    def spoil_from_now_on(self) -> None:
        self.release()
        ctypes.memset(self.alarm, 1, 1)

    def keep_for_good(self) -> None:
        """Never free its flags, for the sake of kernels that will run after their group has closed."""
        _kept.append(self._memory)

    def guard(self, output: Array, stream: Any) -> None:
        """Launch what poisons a flat or contiguous array if the alarm has been raised by then."""
        if output.data.size:
            kernel, arguments = self.guard_of(output, output.data.data.ptr, stream)
            kernel(tuple(arguments))

    def guard_of(self, output: Array, address: object, stream: Any) -> tuple[Callable[[Any], object], list[Any]]:
        """Return that launch for an array like this one, and its arguments. CuPy passes an `int` as 64 bits."""
        data = output.data
        stride = data.itemsize if data.flags.c_contiguous else data.strides[0]
        kernel = functools.partial(self._kernel, (1,), (256,), stream=stream)
        return kernel, [self.alarm, self._told, address, data.size, data.itemsize, stride]
