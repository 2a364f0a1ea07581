"""A backend in twenty lines: all_reduce through the store. Slow, but complete. See docs/guides/backends.md.

aiocoll run -n 3 examples/store_backend.py
"""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

import aiocoll
from aiocoll.backend import Array, Backend

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class StoreBackend(Backend):
    name = "store"

    def prepare(self, call: str, arrays: Sequence[Array], op: str | None) -> contextlib.AbstractContextManager[None]:
        if op not in UFUNCS:
            raise ValueError(f"the store backend has {', '.join(UFUNCS)}, but not {op}")
        if any(array.device is not None or array.dtype != array.data.dtype.name for array in arrays):
            raise TypeError("the store backend takes only NumPy's dtypes, on the CPU")
        return contextlib.nullcontext()

    def all_reduce(self, x: Array, out: Array, op: str) -> None:
        # `exchange` raises when the group breaks, so this backend needs no `abort` of its own.
        blobs = self.context.exchange(x.data.astype(x.dtype).tobytes())
        wide = "float32" if x.dtype == "float16" else x.dtype  # so that no partial result overflows
        parts = [np.frombuffer(blob, x.dtype).astype(wide).reshape(x.data.shape) for blob in blobs]
        out.data[...] = functools.reduce(UFUNCS[op], parts)


async def main() -> None:
    async with aiocoll.init(backend=StoreBackend) as group:
        total = await group.all_reduce(np.arange(4) + group.rank)
        print(f"rank {group.rank}: {total}")
        try:
            await group.broadcast(total)
        except NotImplementedError as error:
            print(f"rank {group.rank}: {error}")


if __name__ == "__main__":
    aiocoll.run(main())
