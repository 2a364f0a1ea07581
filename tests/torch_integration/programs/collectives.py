"""torch.distributed's calls, on three ranks of `aiocoll run`."""

import asyncio
import functools
import gc
import operator
import pickle
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from checks import IS_NEW, run_checks
from torch.distributed import ReduceOp

import aiocoll
import aiocoll.torch

TIMEOUT = timedelta(seconds=30)
dist.init_process_group("aiocoll", timeout=TIMEOUT)
rank, size = dist.get_rank(), dist.get_world_size()
ranks, left, right = range(size), (rank - 1) % size, (rank + 1) % size
same = torch.testing.assert_close
if not hasattr(dist, "all_gather_single"):  # before torch 2.13
    dist.all_gather_single, dist.reduce_scatter_single = dist.all_gather_into_tensor, dist.reduce_scatter_tensor


def of(rank, *shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) % 1000 * (rank + 1) + rank + 1).to(dtype)


def total(*shape, dtype=torch.float32):
    return sum(of(other, *shape, dtype=dtype) for other in ranks)


def when_done(future):
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    assert done.wait(30)


def check_premul_sum_multiplies_each_ranks_input_and_keeps_it():
    expected = sum(of(other, 6) * (other + 0.5) for other in ranks)
    for op in map(dist._make_nccl_premul_sum, [rank + 0.5, torch.tensor([rank + 0.5])]):
        dist.all_reduce(x := of(rank, 6).requires_grad_(), op)
        same(x, expected)
        dist.all_reduce(x := of(rank, 2, 3).T, op)
        same(x, expected.view(2, 3).T)
        dist.reduce(x := of(rank, 6), 1, op)
        same(x, expected if rank == 1 else of(rank, 6))
        dist.reduce_scatter_single(block := torch.empty(2), x := of(rank, 6), op)
        same([block, x], [expected.view(3, 2)[rank], of(rank, 6)])
    with pytest.raises(TypeError, match=r"PREMUL_SUM is for floating-point tensors, not torch\.int64"):
        dist.all_reduce(torch.arange(2), op)
    with pytest.raises(ValueError, match="sparse tensors can only be summed"):
        dist.all_reduce(torch.ones(2).to_sparse(), op)


def check_every_reduction():
    folds = {"SUM": operator.add, "PRODUCT": operator.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    for name, fold in {**folds, "BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}.items():
        dist.all_reduce(x := of(rank, 2, 5, dtype=torch.int64), getattr(ReduceOp, name))
        same(x, functools.reduce(fold, [of(other, 2, 5, dtype=torch.int64) for other in ranks]))
    dist.all_reduce(x := of(rank, 300_000), ReduceOp.AVG)
    same(x, total(300_000) / size)
    dist.all_reduce(x := torch.tensor([100, -rank * rank], dtype=torch.int8), ReduceOp.AVG)
    assert x.tolist() == [100, -1]


def check_dtypes_and_layouts():
    for dtype in (torch.bfloat16, torch.float16, torch.complex64, torch.uint8):
        dist.all_reduce(x := of(rank, 4, dtype=dtype))
        same(x, total(4, dtype=dtype))
    for shape in ((), (0,), (2, 0)):
        dist.all_reduce(x := of(rank, *shape))
        same(x, total(*shape))
    x = of(rank, 3, 4)
    dist.all_reduce(x := x.T.contiguous().T if rank else x)
    same(x, total(3, 4))
    dist.all_reduce((x := of(rank, 3, 4))[:, 1])
    same((x[:, 1], x[:, 2]), (total(3, 4)[:, 1], of(rank, 3, 4)[:, 2]))
    dist.all_reduce(parameter := torch.nn.Parameter(of(rank, 2, 2)))
    same(parameter.data, total(2, 2))


def check_bad_calls_are_refused_and_harm_nothing():
    with pytest.raises(RuntimeError, match="SparseCPU" if IS_NEW else "dense"):
        dist.all_gather([torch.ones(2)] * size, torch.ones(2).to_sparse())
    with pytest.raises(RuntimeError, match="only be summed"):
        dist.all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX)
    with pytest.raises(ValueError, match="each of the 3 ranks"):
        dist.all_gather([torch.ones(2)], torch.ones(2))
    uneven = [torch.ones(length) for length in (1, 2, 3)]
    for call in dist.gather, dist.scatter:
        with pytest.raises(ValueError, match="rank 0 has 1 elements, and must have 2"):
            call(torch.ones(2), uneven, rank)
    for shape in (4,), (2, 2):
        with pytest.raises(ValueError, match="expanded"):
            dist.all_reduce(torch.ones(1).expand(shape))
    with pytest.raises(ValueError, match="scalar"):
        dist.all_to_all_single(torch.ones(()), torch.ones(()))
    dist.barrier()


def check_rooted_calls():
    dist.broadcast(x := of(rank, 3, 2).T, 1)
    same(x, of(1, 3, 2).T)
    dist.reduce(x := of(rank, 5), 2)
    same(x, total(5) if rank == 2 else of(rank, 5))
    blocks = [torch.empty(2, 2) for _ in ranks] if rank == 1 else None
    dist.gather(of(rank, 2, 2), blocks, 1)
    same(blocks, [of(other, 2, 2) for other in ranks] if rank == 1 else None)
    dist.scatter(x := torch.empty(2, 2), blocks, 1)
    same(x, of(rank, 2, 2))


def check_all_gather():
    dist.all_gather(blocks := [torch.empty(other, 2) for other in ranks], of(rank, rank, 2))
    same(blocks, [of(other, other, 2) for other in ranks])
    expected = torch.stack([of(other, 2, 3) for other in ranks])
    for shape in ((size, 2, 3), (size * 2, 3)):
        dist.all_gather_single(whole := torch.empty(shape), of(rank, 2, 3))
        same(whole, expected.view(shape))
    whole = torch.zeros(size, 2, 3)
    dist.all_gather_single(whole, whole[rank].copy_(of(rank, 2, 3)))
    same(whole, expected)


def check_reduce_scatter():
    dist.reduce_scatter(x := torch.empty(rank + 1), [of(rank, other + 1) for other in ranks])
    same(x, total(rank + 1))
    dist.reduce_scatter_single(x := torch.empty(2, 2), of(rank, size * 2, 2), ReduceOp.AVG)
    same(x, total(size * 2, 2).chunk(size)[rank] / size)


def check_all_to_all():
    dist.all_to_all(blocks := [torch.empty(rank + 1) for _ in ranks], [of(rank, other + 1) for other in ranks])
    same(blocks, [of(other, rank + 1) for other in ranks])
    dist.all_to_all_single(x := torch.empty(size, 2), of(rank, size, 2))
    same(x, torch.stack([of(other, size, 2)[rank] for other in ranks]))
    dist.all_to_all_single(x := torch.empty(size * rank, 2), of(rank, 3, 2), [rank] * size, [0, 1, 2])
    same(x, torch.cat([of(other, 3, 2).split([0, 1, 2])[rank] for other in ranks]))


def check_coalesced_calls():
    dist.all_reduce_coalesced(tensors := [of(rank, 3), of(rank, 2, 2)])
    same(tensors, [total(3), total(2, 2)])
    dist.all_gather_coalesced(lists := [[torch.empty(1), torch.empty(2)] for _ in ranks], [of(rank, 1), of(rank, 2)])
    same(lists, [[of(other, 1), of(other, 2)] for other in ranks])
    for device in (None, torch.device("cpu")):
        wholes, blocks = [torch.empty(size * n) for n in (1, 2)], [torch.empty(n) for n in (1, 2)]
        with dist._coalescing_manager(device=device, async_ops=True) as gathers:
            for n, whole in enumerate(wholes, 1):
                dist.all_gather_single(whole, of(rank, n))
        with dist._coalescing_manager(device=device):
            for n, block in enumerate(blocks, 1):
                dist.reduce_scatter_single(block, of(rank, size * n))
        gathers.wait()
        same(wholes, [torch.cat([of(other, n) for other in ranks]) for n in (1, 2)])
        same(blocks, [total(size * n).chunk(size)[rank] for n in (1, 2)])


def check_the_short_forms_of_a_groups_methods():
    world = dist.group.WORLD
    world.allreduce(x := of(rank, 3), ReduceOp.MAX).wait()
    world.broadcast(y := of(rank, 3), 1).wait()
    same([x, y], [of(2, 3), of(1, 3)])
    world.reduce(x := of(rank, 3), root=1).wait()
    same(x, total(3) if rank == 1 else of(rank, 3))
    world.allgather(blocks := [torch.empty(3) for _ in ranks], of(rank, 3)).wait()
    same(blocks, [of(other, 3) for other in ranks])
    world.reduce_scatter(x, blocks, ReduceOp.MIN).wait()
    same(x, of(rank, 3))
    world.barrier(TIMEOUT).wait()
    world.allreduce(several := [of(rank, 3), of(rank, 3) * 2]).wait()
    same(several, [total(3) * 3] * 2)


def check_sparse_sums():
    def own(rank):  # with a row twice, and none at all on rank 1
        rows = [] if rank == 1 else [rank, 4, 4]
        return torch.sparse_coo_tensor(torch.tensor([rows], dtype=torch.int64), of(rank, len(rows), 2), (5, 2))

    works = [dist.all_reduce(x := own(rank), async_op=True), dist.all_reduce(y := of(rank, 2), async_op=True)]
    dist.barrier()
    same([x.to_dense(), y], [sum(own(other).to_dense() for other in ranks), total(2)])
    assert x.is_coalesced() and works[0].get_future().value()[0].is_sparse
    with pytest.raises(aiocoll.MismatchError, match=r"rank 0 .* shape \(1,\).* rank 1 .* shape \(2,\)"):
        dist.all_reduce(torch.ones(rank + 1).to_sparse())


def check_objects():
    dist.all_gather_object(found := [None] * size, {rank})
    assert found == [{0}, {1}, {2}]
    dist.broadcast_object_list(found := ["x" * rank, rank], 2)
    assert found == ["xx", 2]
    dist.gather_object("x" * rank, found := [None] * size if rank == 0 else None)
    dist.scatter_object_list(mine := [None], found)
    assert mine == ["x" * rank]
    dist.send_object_list([rank], right)
    dist.recv_object_list(mine, left)
    assert mine == [left]


def check_messages_pair_by_tag():
    sends = [dist.isend(of(rank, 100_000) * tag, right, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        x = torch.empty(1000, 100)
        assert dist.recv(x, left, tag=tag) == left
        same(x, of(left, 1000, 100) * tag)
    assert all(work.wait() for work in sends)
    batch = [dist.P2POp(dist.irecv, x := torch.empty(4), left), dist.P2POp(dist.isend, of(rank, 4), right)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(x, of(left, 4))


def check_receives_from_any_rank_take_messages_in_the_order_of_posting():
    if rank == 0:
        boxes = [torch.zeros(100_000) for _ in range(4)]
        works = [dist.irecv(box, src, tag=5) for box, src in zip(boxes, [None, 1, None, None], strict=True)]
    for sender in (1, 2):
        dist.barrier()
        for number in (0, 1) if rank == sender else ():
            dist.send(torch.full((100_000,), 10.0 * rank + number), 0, tag=5)
        if rank == 0:
            works[2 * sender - 1].get_future().wait()
    if rank == 0:
        assert all(work.wait() for work in works) and [work._source_rank() for work in works] == [1, 1, 2, 2]
        assert [box.unique().item() for box in boxes] == [10, 11, 20, 21]


def check_receives_from_any_rank_that_time_out_lose_nothing():
    first, second = dist.irecv(torch.empty(1), tag=6), dist.irecv(torch.empty(1), left, tag=6)
    for work in second, first:
        with pytest.raises(TimeoutError, match="timed out"):
            work.wait(timedelta(milliseconds=20))
    dist.barrier()
    dist.send(of(rank, 1), right, tag=6)
    sender = dist.recv(x := torch.empty(1), tag=6)
    same((sender, x), (left, of(left, 1)))


def check_futures_complete_without_a_wait():
    first, second = (dist.irecv(torch.empty(2), left, tag=tag) for tag in (1, 2))
    assert not first.is_completed()
    chained = first.get_future().then(lambda done: done.value() + second.get_future().wait())
    dist.barrier()
    for tag in (1, 2):
        dist.send(of(rank, 2) * tag, right, tag=tag)
        dist.barrier()
    when_done(chained)
    same(chained.value(), [of(left, 2), of(left, 2) * 2])
    assert first.wait() and first.is_completed() and first.is_success()
    future = dist.all_gather([torch.empty(9) for _ in ranks], of(rank, 9), async_op=True).get_future()
    when_done(future)
    same(future.value(), [of(other, 9) for other in ranks])


def check_waits_and_futures_race_safely():
    for _ in range(100):
        works = [dist.all_reduce(of(rank, 3), async_op=True) for _ in range(3)]
        futures = [work.get_future() for work in works]
        assert all(work.wait() for work in reversed(works))
        same([future.wait()[0] for future in futures], [total(3)] * 3)


def check_work_that_is_dropped_frees_its_tensors():
    group = dist.new_group()
    dist.all_reduce(x := torch.ones(1_000_000), group=group, async_op=True)
    alive = weakref.ref(x)
    del x
    dist.destroy_process_group(group)
    gc.collect()
    assert alive() is None


def check_subgroups():
    ends, gloo = dist.new_group([0, 2]), dist.new_group(backend="gloo")
    if rank != 1:
        dist.broadcast(x := of(rank, 2), 2, ends)
        same(x, of(2, 2))
        assert (dist.get_backend(ends), ends.size(), ends.rank()) == ("aiocoll", 2, rank // 2)
        dist.destroy_process_group(ends)
    for group in (gloo, None):
        dist.all_reduce(x := of(rank, 2), group=group)
        same(x, total(2))


def check_an_error_in_a_subgroup_gives_the_global_rank_too():
    group = dist.new_group([1, 2])
    if rank == 1:
        with pytest.raises(aiocoll.OpTimeoutError, match=r"Rank 1 \(member 2, host .* has not called it"):
            dist.barrier(group, async_op=True).wait(timedelta(seconds=0.1))
    dist.barrier()


def check_timeouts_name_the_late_rank_and_the_users_line():
    for own_timeout in (False, True):
        group = dist.new_group(timeout=timedelta(seconds=0.2) if own_timeout else TIMEOUT)
        group.barrier(TIMEOUT).wait()
        if rank == 0:
            work = dist.all_reduce(torch.ones(4), group=group, async_op=True)
            future = work.get_future()
            with pytest.raises(aiocoll.OpTimeoutError, match=r"timeout 200 ms.*Rank 1 .* has not called it") as caught:
                work.wait(timedelta(seconds=0 if own_timeout else 0.2))
            assert caught.value.missing == [1, 2]
            assert "at collectives.py:" in str(caught.value)
            for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
                assert isinstance(error, dist.DistBackendError) and error.missing == [1, 2]
            assert not work.is_success() and work.exception() is caught.value
            with pytest.raises(RuntimeError, match="has not called it"):
                future.wait()
        dist.barrier()
        with pytest.raises(aiocoll.AbortedError, match="rank 0 gave up"):
            dist.barrier(group)
        dist.destroy_process_group(group)


def check_a_monitored_barrier_names_the_late_ranks():
    monitored_barrier = dist.monitored_barrier if IS_NEW else lambda group, *args: group.monitored_barrier(*args)
    monitored_barrier(dist.group.WORLD, TIMEOUT)
    for late, wait_all_ranks, text in ([2], False, "Rank 2 failed"), ([1, 2], True, "Ranks 1, 2 failed"):
        group = dist.new_group()
        if rank == 1 and rank not in late:
            work = dist.barrier(group, async_op=True)
        dist.barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match=rf"^{text} to pass monitoredBarrier: .*\(host .* has not called it"):
                monitored_barrier(group, timedelta(seconds=0.1), wait_all_ranks)
        elif rank not in late:
            with pytest.raises(RuntimeError, match=r"Rank 2 .* has not called it"):
                work.wait()
        dist.barrier()
        dist.destroy_process_group(group)


def check_the_counters():
    group = dist.new_group()
    before = aiocoll.torch.stats(group)
    dist.all_reduce(torch.ones(100_000), group=group)
    after = aiocoll.torch.stats(group)
    assert after["calls_completed"] == before["calls_completed"] + 1 and after["bytes_sent_shm"] >= 400_000
    assert aiocoll.torch.stats()["calls_completed"] > after["calls_completed"]
    with pytest.raises(ValueError, match="on gloo"):
        aiocoll.torch.stats(dist.new_group(backend="gloo"))


def check_a_receive_that_times_out_breaks_nothing():
    with pytest.raises(TimeoutError, match="sent anything"):
        dist.irecv(torch.empty(1), left).wait(timedelta(milliseconds=20))
    dist.barrier()


def check_a_mismatch_is_reported():
    with pytest.raises(aiocoll.MismatchError, match=r"collectives\.py"):
        dist.all_reduce(torch.ones(rank + 1), group=dist.new_group())


def check_init_works_beside_it():
    async def main():
        async with aiocoll.init(timeout=30) as group:
            return await group.all_reduce(of(rank, 2))

    same(asyncio.run(main()), total(2))


def check_destroy_leaves_no_thread_and_init_works_again():
    dist.destroy_process_group()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(10)
    assert threading.active_count() == 1
    dist.init_process_group("aiocoll", timeout=TIMEOUT)
    same(dist.all_reduce(of(rank, 500_000), async_op=True).get_future().wait(), [total(500_000)])


run_checks(globals())  # and exit with the group open
