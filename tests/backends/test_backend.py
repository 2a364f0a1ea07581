"""A third-party backend gets the guarantees of the built-in ones for the price of one method."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest
from conformance import check_every_call
from example_backend import EXAMPLES, StoreBackend

import aiocoll
from aiocoll import AbortedError, MismatchError, OpTimeoutError
from aiocoll._backends import executor
from aiocoll.backend import Backend
from aiocoll.testing import ranks, run_in_loop


async def add(group):
    return (await group.all_reduce(np.arange(4) + group.rank)).tolist()


@pytest.mark.parametrize("backend", [StoreBackend, StoreBackend()], ids=["class", "object"])
async def test_all_reduce_alone_is_enough(backend):
    async def rank(group):
        table, out = np.arange(6.0).reshape(3, 2) * (group.rank + 1), {"a": np.zeros(()), "b": np.zeros(0)}
        await group.all_reduce(table[::-1, 0], "max")
        assert table[:, 0].tolist() == [0, 6, 12] and table[0, 1] == group.rank + 1
        assert (await group.all_reduce({"a": np.ones(()), "b": np.ones(0)}, out=out))["a"] == 3
        assert await group.all_gather_object(group.rank) == [0, 1, 2]
        await group.barrier()
        return await add(await group.dup())

    assert await run_in_loop(rank, 3, backend=backend) == [[3, 6, 9, 12]] * 3


async def test_the_bytes_that_a_backend_carries_are_counted():
    async def rank(group):
        await group.all_reduce(np.ones(100))
        await group.all_reduce([np.ones(10, "float32"), np.ones(5)])
        return group.stats()["bytes_offloaded"]

    assert await run_in_loop(rank, 2, backend=StoreBackend) == [880, 880]


async def test_a_backend_may_have_the_name_of_a_built_in_one():
    class Zeros(Backend):
        name = "nccl"

        def all_reduce(self, x, out, op):
            out.data[...] = 0

    assert await run_in_loop(add, 2, backend=Zeros) == [[0, 0, 0, 0]] * 2


async def test_a_part_of_the_job_needs_no_store(port):
    address = f"tcp://127.0.0.1:{port}"
    groups = await asyncio.gather(
        *(aiocoll.init(address, rank=r, world_size=3, backend=StoreBackend) for r in range(3))
    )
    await groups[0].close()
    parts = await asyncio.gather(*(group.new_group([1, 2]) for group in groups[1:]))
    assert await asyncio.gather(*map(add, parts)) == [[1, 3, 5, 7]] * 2
    await asyncio.gather(*(group.close() for group in groups))


async def test_a_backend_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (package := tmp_path / "plugin-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[aiocoll.backends]\nstore = store_backend:StoreBackend\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    assert await run_in_loop(add, 2, backend="Store") == [[1, 3, 5, 7]] * 2
    with pytest.raises(ValueError, match="no backend is named 'shop'; there are cpu, nccl, store"):
        aiocoll.init(backend="shop")
    with pytest.raises(TypeError, match=r"aiocoll\.backend\.Backend, not int"):
        aiocoll.init(backend=3)


async def test_refused_calls_harm_nothing():
    async def rank(group):
        if group.rank == 0:
            x = np.ones(2)
            for name in "broadcast", "reduce", "all_gather", "gather", "reduce_scatter", "all_to_all":
                with pytest.raises(NotImplementedError, match=f"^{name} is unsupported by the backend 'store'"):
                    getattr(group, name)(x)
            with pytest.raises(NotImplementedError, match="send is unsupported"):
                group.send(x, 1)
            with pytest.raises(ValueError, match="but not avg"):
                group.all_reduce(x, "avg")
        return await add(group)

    assert await run_in_loop(rank, 2, backend=StoreBackend) == [[1, 3, 5, 7]] * 2


class Complete(StoreBackend):
    """Every method, written from its docstring alone."""

    def prepare(self, call, arrays, op):
        return Backend.prepare(self, call, arrays, op)

    def _share(self, x, dtype, **options):
        blobs = self.context.exchange(b"" if x is None else x.data.tobytes(), **options)
        return [np.frombuffer(blob, dtype) for blob in blobs]

    def _block(self, flat, counts):
        return np.split(flat, np.cumsum(counts))[self.context.rank]

    def reduce(self, x, root, op):
        total = sum(self._share(x, x.dtype))
        if root == self.context.rank:
            x.data.flat = total

    def broadcast(self, x, root):
        x.data.flat = self._share(x, x.dtype)[root]

    def all_gather(self, x, out, counts):
        self.gather(x, out, counts, None)

    def gather(self, x, out, counts, root):
        parts = self._share(x, x.dtype)
        assert list(map(len, parts)) == list(counts)
        if out is not None:
            out.data.flat = np.concatenate(parts)

    def scatter(self, x, out, counts, root):
        out.data.flat = self._block(self._share(x, out.dtype)[root], counts)

    def reduce_scatter(self, x, out, counts, op):
        out.data.flat = self._block(sum(self._share(x, x.dtype)), counts)

    def all_to_all(self, x, out, send_counts, recv_counts):
        blocks = list(map(self._block, self._share(x, x.dtype), self.context.exchange(send_counts)))
        assert list(map(len, blocks)) == list(recv_counts)
        out.data.flat = np.concatenate(blocks)

    def send(self, x, dst):
        self._share(x, x.dtype, topic="mail", ranks=[self.context.rank, dst])

    def recv(self, x, src):
        x.data.flat = self._share(None, x.dtype, topic="mail", ranks=[src, self.context.rank])[0]


async def test_a_backend_with_every_method_conforms():
    async def rank(group):
        await check_every_call(group, lengths=(0, 9), dtypes=["int64"], ops=["sum"])
        received = group.recv(np.zeros(2), group.rank, tag=2)
        for tag, value in (1, 1.0), (1, 2.0), (2, 3.0):
            await group.send(np.full(2, value), group.rank, tag)
        return [(await work)[0] for work in (received, *(group.recv(np.zeros(2), group.rank, 1) for _ in range(2)))]

    assert await run_in_loop(rank, 3, backend=Complete) == [[3, 1, 2]] * 3


async def test_a_call_that_differs_or_is_alone_never_reaches_the_backend():
    class Watched(Backend):
        def all_reduce(self, x, out, op):
            reached.append(op)

    reached = []
    async with ranks(2, backend=Watched) as groups:
        works = [group.all_reduce(np.ones(3 + group.rank)) for group in groups]
        assert list(map(type, await asyncio.gather(*works, return_exceptions=True))) == [MismatchError] * 2
        first, _ = await asyncio.gather(*(group.recover() for group in groups))
        with pytest.raises(OpTimeoutError, match=r"Rank 1 .* has not called it"):
            await first.all_reduce(np.ones(3), timeout=0.05)
        with pytest.raises(aiocoll.GroupError):
            await first.all_reduce(np.ones(3))
    assert not reached


class Stuck(Backend):
    """Waits for `abort`, then writes its output and returns as if all were well."""

    def open(self):
        self.freed = threading.Event()

    def all_reduce(self, x, out, op):
        self.freed.wait()
        out.data[...] = 7

    def abort(self):
        self.freed.set()


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_giving_up_aborts_the_backend_and_waits_for_it(how):
    async with ranks(2, backend=Stuck) as (first, second):
        x, other = np.ones(3), second.all_reduce(np.ones(3))
        with pytest.raises(OpTimeoutError if how == "timeout" else TimeoutError):
            await (first.all_reduce(x, timeout=0.3) if how == "timeout" else asyncio.wait_for(first.all_reduce(x), 0.3))
        assert x.tolist() == [7, 7, 7]
        with pytest.raises(AbortedError, match="rank 0 gave up"):
            await other


class Fooled(Stuck):
    """On rank 1 it returns at once, as a kernel may when its peer's is aborted."""

    def all_reduce(self, x, out, op):
        if self.context.rank == 0:
            self.freed.wait()

    def send(self, x, dst):
        self.freed.wait()

    def recv(self, x, src):
        pass


@pytest.mark.parametrize("collective", [True, False], ids=["all_reduce", "recv"])
async def test_no_rank_keeps_what_came_from_an_aborted_method(collective, transport):
    async with ranks(2, backend=Fooled, transport=transport) as (first, second):
        fooled = second.all_reduce(np.ones(3)) if collective else second.recv(np.ones(3), 0)
        with pytest.raises(OpTimeoutError):
            await (first.all_reduce(np.ones(3), timeout=0.3) if collective else first.send(np.ones(3), 1, timeout=0.3))
        with pytest.raises(AbortedError, match="rank 0 gave up"):
            await fooled


async def test_a_backend_that_ignores_abort_cannot_hang_the_caller(monkeypatch, caplog):
    class Deaf(Backend):
        def all_reduce(self, x, out, op):
            gate.wait()

    gate = threading.Event()
    monkeypatch.setattr(executor, "ABORT_TIMEOUT", 0.1)
    async with ranks(1, backend=Deaf) as (group,):
        with pytest.raises(OpTimeoutError):
            await group.all_reduce(np.ones(3), timeout=0.3)
    gate.set()
    assert "ignores abort()" in caplog.text


async def test_an_exception_in_a_method_breaks_the_group_on_every_rank(caplog):
    class Faulty(StoreBackend):
        def all_reduce(self, x, out, op):
            if self.context.rank == 1:
                raise OSError("the cable is out")
            super().all_reduce(x, out, op)

    async with ranks(2, backend=Faulty) as groups:
        for error in await asyncio.gather(*map(add, groups), return_exceptions=True):
            assert isinstance(error, AbortedError)
            assert (error.rank, error.reason) == (1, "its backend 'store' raised OSError: the cable is out")
    assert "in all_reduce" in caplog.text


async def test_an_exception_in_connect_fails_init():
    class Unplugged(Backend):
        def connect(self):
            raise OSError("no such adapter")

    with pytest.raises((OSError, AbortedError), match="no such adapter"):
        await run_in_loop(add, 2, backend=Unplugged)


async def test_a_rank_that_fails_to_connect_the_next_group_takes_no_other_with_it():
    class Failing(StoreBackend):
        def connect(self):
            if failing and self.context.rank == 2:
                raise OSError("no route")

    async def rank(group):
        await group.agree(True)
        failing.append(True)
        group = await group.recover()
        with pytest.raises(AbortedError, match="no route"):
            await group.barrier()
        return await add(await group.recover())

    failing = []
    *sums, error = await run_in_loop(rank, 3, backend=Failing, return_exceptions=True)
    assert sums == [[1, 3, 5, 7]] * 2 and isinstance(error, OSError)


async def test_blocking_calls_share_the_sequence():
    async def rank(group):
        early = group.all_reduce(np.full(2, 10 + group.rank))
        x = np.full(3, group.rank + 1)
        await (asyncio.to_thread(group.blocking.all_reduce, x) if group.rank else group.all_reduce(x))
        return (await early).tolist(), x.tolist()

    assert await run_in_loop(rank, 2, backend=StoreBackend) == [([21, 21], [3, 3, 3])] * 2


@pytest.mark.parametrize("backend", [StoreBackend, Stuck], ids=["done", "failed"])
async def test_no_array_outlives_its_call(backend):
    async with ranks(1, backend=backend) as (group,):
        x = np.ones(3)
        gc.disable()
        try:
            reference, work = weakref.ref(x), group.all_reduce(x, out=np.ones(3), timeout=0.3)
            del x
            await asyncio.wait([work])
            assert (work.exception() is None) == (backend is StoreBackend)
            assert reference() is None
        finally:
            gc.enable()


async def test_close_frees_the_backend_and_its_threads():
    class Counted(Complete):
        def close(self):
            closed.append(self.context.rank)

    async def rank(group):
        await asyncio.gather(group.send(np.ones(1), 1 - group.rank), group.recv(np.ones(1), 1 - group.rank), add(group))
        return group, {thread for thread in threading.enumerate() if thread.name == "aiocoll-backend"}

    closed, before = [], set(threading.enumerate())
    (group, lanes), _ = await run_in_loop(rank, 2, backend=Counted)
    assert len(lanes - before) >= 3
    with pytest.raises(RuntimeError, match="closed"):
        group.all_reduce(np.ones(1))
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "aiocoll-backend"]
    assert sorted(closed) == [0, 1]
