"""A stand-in for the part of CuPy that aiocoll uses, on host memory. Only the tests' rank processes import it.

As on a GPU, every kernel runs later, in the order of its stream, and fresh memory holds rubbish. Beyond a GPU, it ends
the process on what `_rules.py` forbids. Every name without an underscore is one of the real CuPy's.
"""

import ctypes
import operator
import time
from types import SimpleNamespace

import numpy as np

from . import _driver, _rules, cuda  # noqa: F401

_STAND_IN = True


class ndarray:
    def __init__(self, host, device=None):
        self._host, self.device = host, device or cuda.Device()
        self.data = SimpleNamespace(ptr=host.ctypes.data if host.size else 0, device_id=self.device.id)
        for name in "shape", "strides", "size", "ndim", "itemsize", "nbytes", "dtype", "flags":
            setattr(self, name, getattr(host, name))

    @property
    def __cuda_array_interface__(self):
        return {**self._host.__array_interface__, "stream": cuda.get_current_stream().ptr or 1}

    def __dlpack__(self, **options):
        return self

    def __dlpack_device__(self):
        return 2, self.device.id

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return ndarray(self._host[index if ... in index else (*index, ...)], self.device)  # never a scalar

    def __setitem__(self, index, value):
        copyto(self[index], value)

    @property
    def T(self):
        return ndarray(self._host.T, self.device)

    def reshape(self, shape):
        view = self._host.view()
        assert view.flags.c_contiguous, "CuPy would copy"
        return ndarray(view.reshape(shape), self.device)

    def view(self, dtype):
        return ndarray(self._host.view(dtype), self.device)

    def copy(self, order="C"):
        return _kernel(np.copy, self)

    def astype(self, dtype, order="K", copy=True):
        return self if not copy and self.dtype == dtype else _kernel(lambda x: x.astype(dtype), self)

    def get(self, out=None):
        out = np.empty(self.shape, self.dtype) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        with self.device:
            _run(lambda: np.copyto(out, self._host), [self], [])
            cuda.get_current_stream().synchronize()
        return out

    def set(self, arr, stream):
        """It reads `arr` only when its turn comes, as it does pinned memory."""
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype) and self.flags.c_contiguous
        with stream:
            _run(lambda: np.copyto(self._host, arr), [], [self])

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __len__(self):
        return len(self._host)


def _run(kernel, reads, writes):
    assert {x.device.id for x in reads + writes} == {cuda.Device().id}, "a kernel on another device's memory"
    cuda._launch(kernel, *([_rules.extent(x._host) for x in arrays] for arrays in (reads, writes)))


def _kernel(function, *operands):
    arrays = [x for x in operands if isinstance(x, ndarray)]
    dtype = function(*(np.empty(0, x.dtype) if isinstance(x, ndarray) else x for x in operands)).dtype
    out = empty(arrays[0].shape, dtype)
    _run(lambda: np.copyto(out._host, function(*(getattr(x, "_host", x) for x in operands))), arrays, [out])
    return out


def _ufunc(function):
    return lambda *operands: _kernel(function, *operands)


for _name in "and", "or", "xor", "rshift", "invert", "add", "sub", "mul", "truediv":
    setattr(ndarray, f"__{_name}__", _ufunc(getattr(operator, f"__{_name}__")))
ndarray.__rsub__ = _ufunc(lambda x, y: y - x)
bitwise_and, bitwise_or, bitwise_xor = map(_ufunc, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
multiply = _ufunc(np.multiply)


def empty(shape, dtype):
    host = np.empty(shape, dtype)
    host.reshape(-1).view(np.uint8)[:] = 0xA5
    # The real pool hands freed memory out again only on the same stream, so what is queued there may still use it.
    stream, allocator = cuda.get_current_stream(), cuda._current.allocator
    if stream._graph is not None and allocator is None:
        _rules.forbid("a graph's scratch memory from the common pool")
    (allocator or stream._pool.append)(host)
    return _allocated(host)


def _allocated(host):
    cuda._in_context()
    _rules.allocate(host)
    return ndarray(host)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda stream: stream._pool.clear())


class RawKernel:
    """Only aiocoll's own, which it does not compile but imitates."""

    def __init__(self, code, name):
        assert name in ("spoil", "recode")
        self._name = name

    def compile(self):
        pass

    def __call__(self, grid, block, args, *, stream=None):
        if self._name == "recode":
            from . import _recode  # only now, since ml_dtypes is slow to import

            return _recode.launch(grid, block, *map(int, args))
        raised, told, data, count, size, stride = map(int, args)

        def spoil():
            if not ctypes.c_int.from_address(raised).value:
                return
            while not ctypes.c_int.from_address(told).value:
                time.sleep(0.001)
            for i in range(count):
                ctypes.memset(data + i * stride, 0xFF, size)

        cuda._launch(spoil, [], [(data, data + (count - 1) * stride + size)], stream.ptr)


def copyto(dst, src):
    assert (dst.shape, dst.dtype) == (src.shape, src.dtype)
    _run(lambda: np.copyto(dst._host, src._host), [src], [dst])


def asarray(x):
    if isinstance(x, ndarray):
        return x
    if isinstance(x, np.ndarray):
        return _allocated(x.copy())
    return ndarray(np.asarray(SimpleNamespace(owner=x, __array_interface__=x.__cuda_array_interface__)))


def from_dlpack(x):
    return x.__dlpack__()[...]
