"""`torch.distributed` on CUDA tensors, beside torch's NCCL backend, on any number of ranks of `aiocoll run`."""

import asyncio
import contextlib
import os
import threading
from datetime import timedelta
from unittest import mock

import cupy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from nccl.rig import held, take_gpu
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_integration.programs.checks import run_checks

import aiocoll
import aiocoll.torch

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(device := torch.device("cuda", take_gpu(cupy, rank, size)))
dist.init_process_group("aiocoll", timeout=(TIMEOUT := timedelta(seconds=40)), device_id=device)
ours, theirs = dist.group.WORLD, dist.new_group(backend="nccl", timeout=TIMEOUT)
same = torch.testing.assert_close


def of(rank, length=6):
    return torch.arange(float(length), device=device) * (rank + 1) + 1


def total(length=6):
    return sum(of(other, length) for other in range(size))


def network():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(301, 301), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, 301), *layers, nn.Linear(301, 1)).to(device)


def losses(model, after_backward=lambda: None):
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(rank)).to(device)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x).float(), x.sum(1, keepdim=True))).backward()
        after_backward()
        optimizer.step()
        found.append(loss.detach())
    assert found[-1] < found[0]
    return torch.stack(found)


def without_and_with_a_hold(stream):
    """First without, since loading a kernel may wait for the GPU."""
    return contextlib.nullcontext(), held(cupy, cupy.cuda.Stream.from_external(stream))


def check_ddp_reaches_nccls_losses():
    for options in ({}, {"find_unused_parameters": True, "bucket_cap_mb": 0.1}):
        found = [losses(DistributedDataParallel(network(), process_group=g, **options)) for g in (ours, theirs)]
        same(*found)
    assert size == 1 or not torch.allclose(found[0], losses(network()))
    hooked = [DistributedDataParallel(network(), process_group=group) for group in (ours, theirs)]
    for model in hooked:
        model.register_comm_hook(model.process_group, fp16_compress_hook)
    same(*map(losses, hooked), rtol=1e-3, atol=1e-3)


def check_fsdp2_reaches_nccls_losses():
    def sharded(group, dtype):
        model, mesh = network(), DeviceMesh.from_group(group, device.type)
        for part in (*model, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        return losses(model)

    for dtype in torch.float32, torch.bfloat16:
        same(sharded(ours, dtype), sharded(theirs, dtype))


def check_hsdp_with_a_divide_factor_gives_the_sum_over_that():
    shape = (2, size // 2) if size > 1 else (1, 1)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    model = fully_shard(nn.Linear(6, 4, bias=False, device=device), mesh=mesh)
    model.set_gradient_divide_factor(8.0)
    model(of(rank)).sum().backward()
    same(model.weight.grad.full_tensor(), total().repeat(4, 1) / 8)


def check_average_gradients_reaches_nccls_losses_with_one_kernel_a_bucket():
    with asyncio.Runner() as runner:
        group, model = runner.run(opened(aiocoll.init())), network()
        averager = runner.run(opened(aiocoll.torch.average_gradients(group, model.parameters(), bucket_bytes=300_000)))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            found = losses(model, lambda: runner.run(averager.wait()))
        runner.run(group.close())
    same(found, losses(DistributedDataParallel(network(), process_group=theirs)))
    kernels = [event for event in profile.events() if event.name.startswith("ncclDevKernel")]
    assert len(kernels) == 10 * len(averager._buckets) * (size > 1) and len(averager._buckets) == 3, len(kernels)


async def opened(opening):
    return await opening


def check_calls_that_go_through_a_copy():
    dist.all_gather(blocks := [torch.empty(6, device=device) for _ in range(size)], of(rank))
    same(blocks, [of(other) for other in range(size)])
    dist.all_reduce(x := of(rank).view(2, 3).T)
    same(x, total().view(2, 3).T)
    dist.all_to_all(blocks, [of(rank) + other for other in range(size)])
    same(blocks, [of(other) + rank for other in range(size)])
    same(functional.all_reduce(of(rank), "sum", ours) + 0, total())
    dist.all_gather_object(found := [None] * size, rank)
    assert found == list(range(size))
    left, right = (rank - 1) % size, (rank + 1) % size
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, blocks[0], left), dist.P2POp(dist.isend, of(rank), right)]
    ):
        work.wait()
    same(blocks[0], of(left))


def check_wait_orders_the_current_stream_and_does_not_block():
    side = torch.cuda.Stream()
    for hold in without_and_with_a_hold(side):
        x, mine = torch.zeros(6, device=device), of(rank)
        torch.cuda.synchronize()
        with hold as holding:
            with torch.cuda.stream(side):
                work = dist.all_reduce(x.copy_(mine), async_op=True)
            work.wait()
            doubled = x * 2
            x.untyped_storage().resize_(0)  # as FSDP2 does
            assert not (holding and (work.is_completed() or torch.cuda.current_stream().query()))
        same(doubled, total() * 2)
        assert work.wait(TIMEOUT) and work.is_completed()


def check_a_call_on_a_side_stream_overlaps_the_default_one():
    side = torch.cuda.Stream()
    for hold in without_and_with_a_hold(torch.cuda.default_stream()):
        x = of(rank)
        torch.cuda.synchronize()
        with hold, torch.cuda.stream(side):
            dist.all_reduce(x, async_op=True).wait(timedelta(seconds=10))
        same(x, total())


def check_futures_and_their_callbacks_follow_the_call():
    side = torch.cuda.Stream()
    for hold in without_and_with_a_hold(side):
        x, mine, blocks = torch.zeros(6, device=device), of(rank), [of(9) for _ in range(size)]
        torch.cuda.synchronize()
        with hold as holding:
            with torch.cuda.stream(side):
                work = dist.all_gather(blocks, x.copy_(mine), async_op=True)
            done = threading.Event()
            (future := work.get_future().then(lambda blocks: blocks.value()[-1] * 2)).add_done_callback(
                lambda _, done=done: done.set()
            )
            assert done.wait(10)
            result = future.wait() + 1
            assert not (holding and work.is_completed())
        same(result, of(size - 1) * 2 + 1)


def captured(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(11):  # as many as DDP asks for
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    return graph, result


def check_a_graph_holds_calls_and_waits_on_other_streams():
    x, side = of(0), torch.cuda.Stream()

    def step():
        dist.all_reduce(y := x * 2)
        dist.all_gather(blocks := [torch.empty_like(x) for _ in range(size)], x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work = dist.all_reduce(z := y + 1, async_op=True)
        work.wait()
        return z + blocks[-1] + functional.all_reduce(x, "sum", ours)

    graph, result = captured(step)
    for turn in range(1, 4):
        x.copy_(of(rank) * turn)
        graph.replay()
        same(result, (2 * total() * turn + 1) * size + (of(size - 1) + total()) * turn)


def check_a_graph_holds_a_step_of_ddp():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(rank)).to(device)

    def weights_after_replays(group):
        with torch.cuda.stream(torch.cuda.Stream()):
            model = DistributedDataParallel(network(), process_group=group)
        torch.cuda.synchronize()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step():
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()

        replay = captured(step)[0].replay if group is ours else step
        for _ in range(5 if group is ours else 16):
            replay()
        torch.cuda.synchronize()
        return list(model.parameters())

    same(weights_after_replays(ours), weights_after_replays(theirs))


def check_a_graph_of_a_group_that_has_ended_raises():
    group, x = dist.new_group(), of(rank)
    graph, _ = captured(lambda: dist.all_reduce(x, dist.ReduceOp.MAX, group))
    graph.replay()
    same(x, of(size - 1))
    dist.barrier()
    if size > 1:
        with pytest.raises(aiocoll.MismatchError):
            dist.all_reduce(torch.ones(rank + 1), group=group)
        with pytest.raises(dist.DistBackendError) as raised:
            graph.replay()
        assert isinstance(raised.value, aiocoll.MismatchError)
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="closed or replaced"):
        graph.replay()


def check_torchs_switch_makes_wait_block():
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    group = dist.new_group()
    del os.environ["TORCH_NCCL_BLOCKING_WAIT"]
    dist.all_reduce(x := of(rank), group=group)
    torch.cuda._sleep(100_000_000)
    (work := dist.all_reduce(x, group=group, async_op=True)).wait()
    assert work.is_completed()


def check_a_call_aborted_after_its_wait_gives_nan_and_then_an_error():
    if size == 1:
        return  # nothing can abort its kernel
    with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):  # test_tensors.py has the default
        group = dist.new_group()
    dist.all_reduce(x := of(rank), group=group)
    (x * 2).cpu()
    with held(cupy, cupy.cuda.Stream.from_external(torch.cuda.current_stream())) if rank else contextlib.nullcontext():
        dist.all_reduce(x, group=group)
        doubled = x * 2
        dist.barrier()
        if rank == 0:
            group.abort()
            doubled.cpu()
        dist.barrier()
    assert doubled.isnan().all()
    with pytest.raises(aiocoll.AbortedError):
        dist.all_reduce(x, group=group)


run_checks(globals())
dist.destroy_process_group(theirs)

# Rank 0 exits, with the group open, long before the kernel of a call that it has waited for can run.
last = of(rank)
torch.cuda._sleep(2_000_000_000 * (rank == 0))
dist.all_reduce(last)
if rank:
    same(last, total())
