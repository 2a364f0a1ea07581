"""Memory cannot be taken from under a call in flight, and is the user's again as soon as the call has ended."""

import array
import asyncio
import gc
import mmap
import weakref
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from control_support import until
from example_backend import StoreBackend
from processes import finish, scripts

import aiocoll
from aiocoll.testing import ranks

LENGTH = 1000
RESIZES = {
    "free the storage": lambda x: x.untyped_storage().resize_(0),
    "grow the tensor": lambda x: x.resize_(100 * LENGTH),
    "grow a view": lambda x: x[5:].resize_(100 * LENGTH),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def swapping(torch):
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this torch cannot lock a storage for a while")


@pytest.mark.parametrize("backend", [None, StoreBackend], ids=["engine", "backend"])
@pytest.mark.parametrize("role", ["output", "input"])
@pytest.mark.parametrize("resize", RESIZES)
async def test_a_tensor_cannot_be_resized_until_its_call_has_ended(resize, role, backend, torch, swapping):
    async with ranks(2, backend=backend) as (group, other):
        x, out = torch.ones(LENGTH), torch.zeros(LENGTH)
        victim = x if role == "input" else out
        work = group.all_reduce(x, out=out)
        with pytest.raises(RuntimeError, match="not resizable"):
            RESIZES[resize](victim.detach())
        await asyncio.gather(work, other.all_reduce(torch.ones(LENGTH)))
        assert out.tolist() == [2] * LENGTH
        RESIZES[resize](victim)


@pytest.mark.parametrize("ending", ["result", "cancel", "timeout"])
async def test_a_storage_is_free_once_the_last_of_its_calls_has_ended(ending, torch, swapping):
    async with ranks(2) as (group, other):
        x = torch.zeros(4)
        storage, address = x.untyped_storage(), x.data_ptr()
        first, second = group.recv(x[:2], 1), group.recv({"w": x[2:]}, 1, 1, timeout=0 if ending == "timeout" else 60)
        if ending == "cancel":
            second.cancel()
        elif ending == "result":
            await other.send({"w": torch.ones(2)}, 0, 1)
        await asyncio.gather(second, return_exceptions=True)
        assert not storage.resizable()
        await asyncio.gather(first, other.send(torch.ones(2), 0))
        assert storage.resizable() and x.data_ptr() == address and x[:2].tolist() == [1, 1]
        storage = weakref.ref(storage)
        del x, first, second
        await asyncio.sleep(0)
        gc.collect()
        assert storage() is None


async def test_a_blocking_call_holds_its_tensor_against_other_threads(torch, swapping):
    async with ranks(2) as (group, other):
        x = torch.zeros(LENGTH)
        call = asyncio.create_task(asyncio.to_thread(group.blocking.broadcast, x, 1))
        await until(lambda: not x.untyped_storage().resizable())
        await asyncio.gather(call, other.broadcast(torch.ones(LENGTH), 1))
        assert x.sum() == LENGTH and x.untyped_storage().resizable()


@pytest.mark.parametrize("backend", [None, StoreBackend], ids=["engine", "backend"])
@pytest.mark.parametrize("resizable", [True, False])
async def test_a_tensor_that_is_moved_all_the_same_fails_its_call_and_no_other(resizable, backend, torch, swapping):
    async with ranks(2, backend=backend) as (group, other):
        work = group.all_reduce(x := torch.ones(LENGTH) if resizable else torch.from_numpy(np.ones(LENGTH, "f4")))
        x.share_memory_()
        later = group.all_reduce(x, out=torch.empty(LENGTH))
        bystanders = [torch.zeros(LENGTH) for _ in range(100)]
        assert (await other.all_reduce(torch.ones(LENGTH)) == 2).all()
        with pytest.raises(RuntimeError, match="resized or moved"):
            await work
        assert x.is_shared() and (x == 1).all() and not any(each.any() for each in bystanders)
        assert (torch.stack(await asyncio.gather(later, other.all_reduce(torch.ones(LENGTH)))) == 2).all()


async def test_a_tensor_in_shared_memory_stays_shared(torch):
    async with ranks(2) as (group, other):
        work = group.all_reduce(x := torch.ones(LENGTH).share_memory_())
        address = x.data_ptr()
        assert x.is_shared() and x.share_memory_().data_ptr() == address
        await asyncio.gather(work, other.all_reduce(torch.ones(LENGTH)))


async def test_torchs_backend_frees_the_tensors_of_calls_that_nobody_waited_for(port, torch):
    source = """
        import logging, torch, torch.distributed as dist, aiocoll.torch
        logging.getLogger("aiocoll").setLevel("ERROR")
        dist.init_process_group("aiocoll")
        for later in dist.barrier, lambda: dist.all_reduce(torch.ones(1)):
            tensors = [torch.ones(1 << 21) for _ in range(20)]
            works = [dist.all_reduce(x, async_op=True) for x in tensors]
            later()
            assert all(x.resize_(1 << 22)[0] == 2 for x in tensors)
    """
    async with scripts(source, 2, port) as ranks:
        assert [await finish(rank) for rank in ranks] == ["", ""]


async def test_where_torch_cannot_refuse_a_resize_the_call_fails(torch, monkeypatch):
    monkeypatch.setattr(aiocoll._model.pins, "_stand_in_for", lambda _: None)
    async with ranks(2) as (group, other):
        work = group.recv(x := torch.zeros(LENGTH), 1)
        other.blocking.send(torch.ones(LENGTH), 0)
        while group.stats()["calls_pending"]:  # so that this test does not itself write to freed memory
            pass
        x.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="resized or moved"):
            await work


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::2], lambda x: x[-1:]], ids=["whole", "strided", "end"])
async def test_a_tensor_whose_storage_has_shrunk_is_refused(view, torch):
    async with ranks(1) as (group,):
        x = view(torch.zeros(LENGTH))
        x.untyped_storage().resize_(4 * (LENGTH - 2))
        with pytest.raises(ValueError, match="freed or shrunk"):
            group.all_reduce(x)


def in_shared_memory():
    memory = SharedMemory(create=True, size=LENGTH)
    memory.unlink()
    return memory.buf, memory.close


BUFFERS = {
    "mmap": lambda: (memory := mmap.mmap(-1, LENGTH), memory.close),
    "bytearray": lambda: (memory := bytearray(LENGTH), memory.clear),
    "array": lambda: (memory := array.array("B", bytes(LENGTH)), memory.pop),
    "shared memory": in_shared_memory,
}


@pytest.mark.parametrize("buffer", BUFFERS)
async def test_the_buffer_under_a_numpy_array_cannot_go_until_its_call_has_ended(buffer):
    async with ranks(2) as (group, other):
        for _ in range(2):  # a call that was seen before starts another way
            memory, take_away = BUFFERS[buffer]()
            work = group.broadcast(x := np.ndarray(LENGTH, "uint8", memory)[1:], 1)
            with pytest.raises(BufferError):
                take_away()
            await asyncio.gather(work, other.broadcast(np.ones(LENGTH - 1, "uint8"), 1))
            assert x.all()
            take_away()


async def test_a_repeated_call_on_a_tensor_keeps_its_checks_and_its_pin(torch):
    async with ranks(2) as (group, other):
        for _ in range(3):
            work = group.all_reduce(x := torch.ones(LENGTH, dtype=torch.complex64))
            if hasattr(x.untyped_storage(), "_swap_data_ptr_"):
                with pytest.raises(RuntimeError, match="not resizable"):
                    x.untyped_storage().resize_(0)
            await asyncio.gather(work, other.all_reduce(torch.ones(2 * LENGTH, dtype=x.dtype)[::2]))
            assert await work is x and (x == 2).all()
        with pytest.raises(ValueError, match="lazy conjugate"):
            group.all_reduce(x.conj())
        with pytest.raises(TypeError, match="on meta"):
            group.all_reduce(x.to("meta"))
        x.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="no memory of its own"):
            group.all_reduce(x)
