"""Arrays from `group.empty`, which the other ranks of a host read and write where they lie."""

import asyncio
import ctypes
import errno
import itertools
import os
import platform
import random
import resource
import signal
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from control_support import is_frozen
from processes import after_all_are_ready, die, freeze, survivors

import aiocoll
from aiocoll.testing import ranks, run_in_loop, run_in_processes

HEAP = "memfd:aiocoll-arrays"


def heap_mappings():
    """The start and end of each, whether of this process's heap or of a peer's."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if HEAP in line]
    return [tuple(int(address, 16) for address in line.split()[0].split("-")) for line in lines]


def shared_bytes(x):
    start, end = np.lib.array_utils.byte_bounds(x)
    return sum(max(0, min(end, high) - max(start, low)) for low, high in heap_mappings())


def heap_under(x):
    """The descriptor of the file that holds `x`. A peer's heap has the same name, and may have a lower number."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    inode = next(int(line.split()[4]) for line in lines if int(line.partition("-")[0], 16) == x.ctypes.data)
    heaps = (path for path in Path("/proc/self/fd").iterdir() if path.exists() and HEAP in os.readlink(path))
    return next(path for path in heaps if path.stat().st_ino == inode)


def filled(group, values):
    x = group.empty(values.shape, values.dtype)
    x[...] = values
    return x


async def introduce_heaps(group):
    """Calls are staged until each peer has been sent this rank's heap, and notes follow it down the same channel."""
    await group.all_to_all(group.empty((group.size, 1 << 15), np.uint8))
    await (await group.dup()).close()


async def every_call(group, who_shares):
    rank, size = group.rank, group.size
    await introduce_heaps(group)
    for count, (shared_in, shared_out) in itertools.product((9, 20_001, 300_007), [(1, 1), (1, 0), (0, 1)]):

        def values(of, count=count):
            return np.arange(size * count).reshape(size, count) % 1009 * (of + 1)

        def source(shared=shared_in):
            return filled(group, values(rank)) if shared and rank in who_shares else values(rank)

        def target(shared=shared_out):
            return filled(group, -values(0)) if shared and rank in who_shares else -values(0)

        total, x = sum(map(values, range(size))), source()
        assert np.array_equal(await group.all_reduce(source()), total)
        assert np.array_equal(await group.all_reduce(x, out=target()), total)
        assert np.array_equal(await group.all_gather(x[0], out=target()), [values(of)[0] for of in range(size)])
        assert np.array_equal(await group.all_to_all(x, out=target()), [values(of)[rank] for of in range(size)])
        assert np.array_equal(await group.reduce_scatter(x, out=target()[0]), total[rank])
        assert np.array_equal(await group.scatter(x, 1, out=target()[0]), values(1)[rank])
        gathered = await group.gather(x[0], 0, out=target())
        assert rank or np.array_equal(gathered, [values(of)[0] for of in range(size)])
        assert np.array_equal(x, values(rank))
        assert np.array_equal(await group.all_to_all(x, out=x), [values(of)[rank] for of in range(size)])
        assert np.array_equal(await group.broadcast(source(), 1), values(1))
        assert np.array_equal(await group.reduce(source(), 1), total if rank == 1 else values(rank))
        sending = group.send(source(), (rank + 1) % size)
        assert np.array_equal(await group.recv(target(), (rank - 1) % size), values((rank - 1) % size))
        await sending


@pytest.mark.parametrize(("size", "who_shares"), [(2, [0, 1]), (2, [1]), (3, [0, 1, 2]), (3, [0, 2])])
async def test_every_call_is_right_on_shared_arrays_and_beside_ordinary_ones(size, who_shares):
    await run_in_processes(every_call, size, who_shares)


@pytest.mark.parametrize("hosts", ["aab", "aabb", "ab"])
async def test_the_same_on_several_hosts(place, hosts):
    place(hosts)
    await run_in_loop(every_call, len(hosts), range(len(hosts)))


async def views_and_lists(group):
    await introduce_heaps(group)
    common, own = random.Random(0), np.random.default_rng(group.rank)
    for _ in range(12):
        count, start, step = common.randrange(50_000, 400_000), int(own.integers(2000)), common.choice([1, 1, 1, 2])
        before = own.random(start + 2 * count * step + 2000).astype(common.choice(["f2", "f4", "f8"]))
        shared, ordinary = filled(group, before), before.copy()
        for whole in shared, ordinary:
            view = whole[start::step][: 2 * count]
            await group.all_reduce(view[:count], "avg")
            await group.all_reduce([view[count + 7 :], view[count : count + 5], np.ones(3, "i1")], "max")
        assert shared.tobytes() == ordinary.tobytes() != before.tobytes()


async def test_views_and_lists_get_the_bits_of_ordinary_arrays_and_nothing_around_them_changes():
    await run_in_processes(views_and_lists, 3)


async def stages_nothing(group):
    def outbox_kib():
        fields = Path("/proc/self/smaps").read_text().split("memfd:aiocoll (deleted)")[1:]
        return sum(int(each.split("Rss:")[1].split()[0]) for each in fields)

    await introduce_heaps(group)
    x, before = filled(group, np.ones(1 << 20)), outbox_kib()
    await group.all_reduce(x)
    await group.broadcast(x[: 1 << 19])
    await group.reduce_scatter(x)
    await group.all_gather(x)
    shared = outbox_kib() - before
    await group.barrier()
    await group.all_reduce(x.copy())
    return shared < 100, outbox_kib() - before > 900


async def test_their_bytes_do_not_pass_through_the_outboxes():
    assert await run_in_processes(stages_nothing, 3) == [(True, True)] * 3


async def peer_freezes_while_it_writes(group):
    """A signal finds the peer between two segments now and then, so this goes on until it has caught it writing."""
    rng = random.Random(0)
    while True:
        twin, whole = await group.dup(), filled(group, np.ones(4 << 20))
        x = whole[100:-100]
        await introduce_heaps(twin)
        works = [twin.all_reduce(x) for _ in range(100)]
        if group.rank == 1:
            await works[1]
            time.sleep(rng.uniform(0, 0.01))  # to any point of a later call
            freeze()
        else:
            await is_frozen(group, 1)
            works[-1].cancel()
        await asyncio.wait(works)
        caught = shared_bytes(x) < x.nbytes
        x[:] = -1
        if group.rank == 0:
            os.kill(group.members[1].pid, signal.SIGCONT)
        caught = await group.broadcast_object(caught)
        await group.barrier()  # the peer's calls have now ended too
        assert (x == -1).all() and (whole[:100] == 1).all() and (whole[-100:] == 1).all()
        assert (await group.all_reduce(x) == -2).all()
        await asyncio.gather(twin.close(), *works, return_exceptions=True)
        if caught:
            return True


async def test_a_peer_that_wakes_after_the_work_has_ended_leaves_the_array_untouched():
    assert await run_in_processes(peer_freezes_while_it_writes, 2) == [True, True]


async def changes_what_it_lent(group, call):
    await introduce_heaps(group)
    x = filled(group, np.ones((2, 1 << 13)))
    if group.rank == 1:
        work = getattr(group, call)(x)
        freeze()
        return (await asyncio.gather(work, return_exceptions=True))[0]
    await is_frozen(group, 1)
    await asyncio.gather(getattr(group, call)(x, timeout=0.05), return_exceptions=True)
    x[:] = -1
    os.kill(group.members[1].pid, signal.SIGCONT)
    await group.agree(True)


@pytest.mark.parametrize("call", ["all_gather", "reduce_scatter"])
async def test_no_rank_uses_an_array_that_its_owner_has_taken_back(call):
    result = (await run_in_processes(changes_what_it_lent, 2, call, return_exceptions=True))[1]
    assert isinstance(result, aiocoll.AbortedError), result


async def survives_a_death(group):
    await introduce_heaps(group)
    x = filled(group, np.zeros(1 << 20))
    works = [group.all_reduce(x) for _ in range(200)]
    await after_all_are_ready(group, 2, die)
    await asyncio.gather(*works, group.wait_broken(), return_exceptions=True)
    group = await group.recover()
    await introduce_heaps(group)
    x[:] = group.rank + 1
    return set(await group.all_reduce(x))


async def test_an_array_serves_the_group_that_recovers_from_a_death():
    assert survivors(await run_in_processes(survives_a_death, 3, return_exceptions=True), 2) == [{3}] * 2


async def comes_and_goes(group):
    rng, arrays = random.Random(group.rank), {}
    for turn in range(300):
        if len(arrays) > 8:
            gone = rng.choice(list(arrays))
            assert (arrays.pop(gone) == gone).all()
        arrays[turn] = filled(group, np.full(rng.randrange(5_000, 100_000), turn))
        probe = filled(group, np.ones(20_000 + 100 * turn))
        assert (await group.all_reduce(probe) == 2).all()
    heap = heap_under(probe)
    assert heap.stat().st_size < 32 << 20
    del arrays, probe
    await asyncio.sleep(0)  # the future that woke this task still has its result
    return heap.stat().st_blocks


async def test_the_memory_of_a_dropped_array_is_given_back_and_its_place_used_again():
    assert await run_in_processes(comes_and_goes, 2) == [0, 0]


async def forks(group):
    x = filled(group, np.ones(1 << 16))
    if not (child := os.fork()):
        seen = x.sum() == x.size
        x[:] = 2
        own = filled(group, np.full(1 << 16, 3.0))
        seen &= (x == 2).all()
        del x, own
        os._exit(int(not seen))
    return os.waitpid(child, 0)[1], set(x)


async def test_a_forked_child_neither_changes_nor_frees_its_parents_array():
    assert await run_in_processes(forks, 1) == [(0, {1})]


async def child_reads_late(group, parent_frees):
    x, (changed, tell) = filled(group, np.arange(1 << 16)), os.pipe()
    if not (child := os.fork()):
        os.read(changed, 1)
        os._exit(int(not np.array_equal(x, np.arange(1 << 16))))
    if parent_frees:
        del x
    else:
        x[:] = -1
    os.write(tell, b"!")
    return os.waitpid(child, 0)[1]


@pytest.mark.parametrize("parent_frees", [False, True])
async def test_a_forked_child_keeps_the_values_of_the_fork(parent_frees):
    assert await run_in_processes(child_reads_late, 1, parent_frees) == [0]


async def maps_after_a_large_array(group):
    large, small = group.empty(512 << 20, np.uint8), filled(group, np.ones(1 << 16))
    del large
    twin = await group.dup()
    await introduce_heaps(twin)
    assert (await twin.all_reduce(small) == 2).all()
    return sum(end - start for start, end in heap_mappings())


async def test_a_new_group_does_not_map_the_place_of_a_freed_array():
    assert max(await run_in_processes(maps_after_a_large_array, 2)) < 16 << 20


def refuse_to_punch_holes():
    """Has this thread's `fallocate` fail for any mode but 0, as under gVisor."""
    load, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.EOPNOTSUPP
    fallocate, offset_of_mode = {"x86_64": 285, "aarch64": 47}[platform.machine()], 24
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 3, fallocate),
        (load, 0, 0, offset_of_mode),
        (jump_if_equal, 1, 0, 0),
        (give, 0, 0, fail),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp, as_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(seccomp, as_filter, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


async def frees_with_no_holes(group):
    refuse_to_punch_holes()
    small, large = filled(group, np.ones(1 << 16)), group.empty(64 << 20, np.uint8)
    del large
    return heap_under(small).stat().st_blocks * 512, small.sum()


async def test_the_last_arrays_memory_is_given_back_where_holes_cannot_be_punched():
    ((held, total),) = await run_in_processes(frees_with_no_holes, 1)
    assert held < 4 << 20 and total == 1 << 16


async def has_no_room(group):
    if group.rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, resource.RLIM_INFINITY))
    x = filled(group, np.ones(1 << 20))
    return shared_bytes(x) > 0, set(await group.all_reduce(x))


async def test_an_array_is_an_ordinary_one_if_shared_memory_is_refused():
    assert await run_in_processes(has_no_room, 2) == [(True, {2}), (False, {2})]


@pytest.mark.parametrize("shape", [(), 0, 5, (3, 0), [300, 200], np.int64(50_000)])
@pytest.mark.parametrize("dtype", [np.float32, "int8", float, ">i4", "U3", "3f4", [("a", "u1"), ("b", "f8")]])
async def test_it_is_like_numpys_and_outlives_its_group(shape, dtype):
    async with ranks(1) as (group,):
        x, like = group.empty(shape, dtype), np.empty(shape, dtype)
    assert (type(x), x.shape, x.dtype, x.flags.carray) == (np.ndarray, like.shape, like.dtype, True)
    x[...] = 1
    assert np.array_equal(x, np.ones(shape, dtype)) and shared_bytes(x) == x.nbytes * (x.nbytes >= 32 << 10)


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "words"),
    [
        (-1, float, ValueError, "negative"),
        (2.5, float, TypeError, "integer"),
        (4, "flaot", TypeError, "not understood"),
        (1 << 20, object, TypeError, "Python objects"),
        (1 << 50, float, MemoryError, "Unable to allocate"),
    ],
)
async def test_bad_arguments_are_named(shape, dtype, error, words):
    async with ranks(1) as (group,):
        with pytest.raises(error, match=words):
            group.empty(shape, dtype)


async def tensors(group):
    import torch

    await introduce_heaps(group)
    for dtype, shape in itertools.product((torch.float32, torch.bfloat16), [(), 7, (500, 400)]):
        x = group.empty(shape, dtype).fill_(group.rank + 1)
        assert (x.dtype, x.shape) == (dtype, torch.empty(shape).shape)
        for total in 3, 6:
            assert await group.all_reduce(x) is x and (x == total).all()
    with pytest.raises(ValueError, match="negative"):
        group.empty(-1, torch.float32)
    view = x.view(torch.uint8)[1:]
    del x
    return shared_bytes(view.numpy()) == view.nbytes


async def test_a_torch_dtype_gives_a_tensor():
    pytest.importorskip("torch")
    assert await run_in_processes(tensors, 2) == [True, True]
