"""Every array call against NumPy. Each rank runs it, on any backend and link."""

import functools
import zlib

import numpy as np

LENGTHS = (0, 1, 5, 1000, 70_001)
DTYPES = ("float32", "int64")
OPS = ("sum", "max")
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def identity(x):
    return x


def sample(rank, shape, dtype, salt=""):
    """What a rank holds: varied whole numbers, small enough that sums are exact in any order."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng([rank, zlib.crc32(salt.encode())])
    high = 2 if dtype.kind == "b" else 3 if salt == "prod" else 16 if dtype.itemsize <= 2 else 100_000
    values = random.integers(0, high, shape)
    return np.asarray(values + 1j * random.integers(0, high, shape) if dtype.kind == "c" else values).astype(dtype)


def reduced(arrays, op):
    total = functools.reduce(UFUNCS[op], arrays)
    return np.asarray(total / len(arrays)).astype(arrays[0].dtype) if op == "avg" else np.asarray(total)


def same(actual, expected, op=None):
    assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)
    if op == "avg":
        rounding = 1e-2 if actual.itemsize <= 2 else 1e-6
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), rtol=rounding)
    else:
        assert np.array_equal(actual, expected), f"{actual} != {expected}"


async def check_every_call(group, put=identity, get=identity, *, lengths=LENGTHS, dtypes=DTYPES, ops=OPS):
    """`put` turns a NumPy array into the kind under test, and `get` turns it back."""
    for number, length in enumerate(lengths):
        for dtype in dtypes:
            check = Checks(group, put, get, length, dtype, root=(number + 1) % group.size)
            for op in ops:
                await check.reductions(op)
            await check.broadcasts()
            await check.blocks()
            await check.all_to_all()
            await check.messages()
    await group.barrier()


class Checks:
    def __init__(self, group, put, get, length, dtype, root):
        self.group, self.put, self.get, self.length, self.dtype, self.root = group, put, get, length, dtype, root
        self.rank, self.ranks = group.rank, range(group.size)
        self.counts = [length * ((rank + 1) % 3) // 4 for rank in self.ranks]  # uneven, with zeros

    def all(self, shape, salt=""):
        return [sample(rank, shape, self.dtype, salt) for rank in self.ranks]

    def blank(self, shape):
        return self.put(np.zeros(shape, self.dtype))

    async def reductions(self, op):
        group, put, get, rank = self.group, self.put, self.get, self.rank
        inputs = self.all(self.length, op)
        total = reduced(inputs, op)
        x = put(inputs[rank].copy())
        assert await group.all_reduce(x, op) is x
        same(get(x), total, op)

        x, out = put(inputs[rank].copy()), self.blank(self.length)
        assert await group.all_reduce(x, op, out=out) is out
        same(get(out), total, op)
        same(get(await group.reduce_scatter(x, op)), np.array_split(total, group.size)[rank], op)
        same(get(x), inputs[rank])

        assert await group.reduce(x, self.root, op) is x
        same(get(x), total if rank == self.root else inputs[rank], op)

        inputs = self.all((sum(self.counts), 2), op)
        out = self.blank((self.counts[rank], 2))
        assert await group.reduce_scatter(put(inputs[rank]), op, out=out, counts=self.counts) is out
        same(get(out), np.split(reduced(inputs, op), np.cumsum(self.counts))[rank], op)

    def mixed(self, rank):
        return {
            "w": sample(rank, self.length, self.dtype),
            "b": sample(rank, (2, 3), "float64"),
            7: sample(rank, (), "i4"),
        }

    async def broadcasts(self):
        group, put, get = self.group, self.put, self.get
        inputs = self.all(self.length)
        x = put(inputs[self.rank].copy())
        assert await group.broadcast(x, self.root) is x
        same(get(x), inputs[self.root])

        state = {key: put(value) for key, value in self.mixed(self.rank).items()}
        assert await group.broadcast(state, self.root) is state
        for key, value in self.mixed(self.root).items():
            same(get(state[key]), value)

        arrays = [put(value) for value in self.mixed(self.rank).values()]
        assert await group.all_reduce(arrays) is arrays
        for array, values in zip(arrays, zip(*(self.mixed(r).values() for r in self.ranks), strict=True), strict=True):
            same(get(array), reduced(values, "sum"))

    async def blocks(self):
        group, put, get, rank, root = self.group, self.put, self.get, self.rank, self.root
        even = self.all(self.length)
        uneven = [sample(other, (self.counts[other], 2), self.dtype) for other in self.ranks]
        for inputs, whole, counts in (even, np.stack(even), None), (uneven, np.concatenate(uneven), self.counts):
            x, out = put(inputs[rank]), self.blank(whole.shape)
            same(get(await group.all_gather(x, counts=counts)), whole)
            assert await group.all_gather(x, out=out, counts=counts) is out
            same(get(out), whole)

            gathered = await group.gather(x, root, counts=counts)
            if rank == root:
                same(get(gathered), whole)
            else:
                assert gathered is None

            out = self.blank(inputs[rank].shape)
            assert await group.scatter(put(whole) if rank == root else None, root, out=out, counts=counts) is out
            same(get(out), inputs[rank])

    async def all_to_all(self):
        group, put, get, rank = self.group, self.put, self.get, self.rank
        inputs = self.all((group.size, self.length))
        same(get(await group.all_to_all(put(inputs[rank]))), np.stack([x[rank] for x in inputs]))

        def block(src, dst):
            return sample(src, (self.length * ((src + 2 * dst) % 4) // 6, 2), self.dtype, str(dst))

        sent, received = [block(rank, other) for other in self.ranks], [block(other, rank) for other in self.ranks]
        counts = {"send_counts": list(map(len, sent)), "recv_counts": list(map(len, received))}
        same(get(await group.all_to_all(put(np.concatenate(sent)), **counts)), np.concatenate(received))

    async def messages(self):
        group, put, get, rank = self.group, self.put, self.get, self.rank
        if group.size == 1:
            return
        left, right = (rank - 1) % group.size, (rank + 1) % group.size
        x, state = self.blank(self.length), {key: put(np.zeros_like(value)) for key, value in self.mixed(left).items()}
        first = group.send(put(sample(rank, self.length, self.dtype)), right, tag=1)
        second = group.send({key: put(value) for key, value in self.mixed(rank).items()}, right, tag=2)
        assert await group.recv(state, left, tag=2) is state
        assert await group.recv(x, left, tag=1) is x
        assert (await first, await second) == (None, None)
        same(get(x), sample(left, self.length, self.dtype))
        for key, value in self.mixed(left).items():
            same(get(state[key]), value)
