"""Training, compiling and the ways to start, on two ranks of torchrun."""

import asyncio
import contextlib
import json
import os
import socket
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from checks import IS_NEW, run_checks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import aiocoll
import aiocoll.torch
from aiocoll._torch.registration import backend_of

TIMEOUT = timedelta(seconds=60)
rank = int(os.environ["RANK"])
same = torch.testing.assert_close


def mine():
    return torch.arange(4.0) + 10 * rank


TOTAL = 2 * torch.arange(4.0) + 10


def own_sum(*args):
    async def main():
        async with aiocoll.init(*args, timeout=60) as group:
            return await group.all_reduce(mine())

    return asyncio.run(main())


def torch_sum(group=None):
    dist.all_reduce(x := mine(), group=group)
    return x


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 301), nn.BatchNorm1d(301), nn.Tanh(), nn.Linear(301, 1))


def losses(model, workers=0):
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(rank))
    loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 16, num_workers=workers)
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.005), []
    for _ in range(3):
        for inputs, targets in loader:
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(inputs), targets)).backward()
            optimizer.step()
            found.append(loss.detach())
    assert found[-4] < found[0]
    return torch.stack(found)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        dist.broadcast_object_list(port := [probe.getsockname()[1]])
    return port[0]


def check_init_alone():
    same(own_sum(), TOTAL)


def check_init_beside_torch_distributed():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    same([own_sum(), torch_sum(), torch_sum(dist.new_group(backend="aiocoll"))], [TOTAL] * 3)
    same(own_sum(f"tcp://127.0.0.1:{free_port()}"), TOTAL)
    dist.destroy_process_group()


def check_env_again_and_again():
    for _ in range(3):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("aiocoll", timeout=TIMEOUT)
        same(torch_sum(), TOTAL)
    assert {peer.address for peer in backend_of(dist.group.WORLD)._calls._local.view.peers} == {"127.0.0.1"}


def check_ddp_matches_gloo():
    gloo = dist.new_group(backend="gloo")
    for options in ({}, {"find_unused_parameters": True, "bucket_cap_mb": 0.001}, {"static_graph": True}):
        ours, theirs = (losses(DistributedDataParallel(network(), process_group=g, **options)) for g in (None, gloo))
        same(ours, theirs)
    assert not torch.allclose(ours, losses(network()))
    hooked = DistributedDataParallel(network())
    hooked.register_comm_hook(None, fp16_compress_hook)
    same(losses(hooked), theirs, rtol=0.01, atol=0.01)


def check_compiled_ddp_matches_gloo():
    models = (DistributedDataParallel(network(), process_group=g) for g in (None, dist.new_group(backend="gloo")))
    same(*(losses(torch.compile(model, backend="aot_eager")) for model in models))


def check_sparse_embeddings_match_gloo():
    def weights(group):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Embedding(10, 3, sparse=True), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.arange(step, 3 + 4 * rank)).square().sum().backward()
            assert model.module.weight.grad.is_sparse
            optimizer.step()
        return model.module.weight

    same(weights(None), weights(dist.new_group(backend="gloo")))


def check_a_pipeline_gives_the_gradients_of_one_process():
    torch.manual_seed(0)
    whole, x, y = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(8, 4), torch.randn(8, 1)
    expected = torch.autograd.grad(nn.functional.mse_loss(whole(x), y), whole[rank].weight)[0]
    schedule = ScheduleGPipe(PipelineStage(whole[rank], rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    schedule.step(target=y) if rank else schedule.step(x)
    same(whole[rank].weight.grad, expected)


def check_checkpoints():
    torch.manual_seed(rank)
    model, options = nn.Linear(8, 301), StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else network()[0].state_dict(), options=options)
    same(model.state_dict(), network()[0].state_dict())
    checkpoint.async_save(model.state_dict(), checkpoint_id=(directory := f"{sys.argv[1]}/checkpoint")).result()
    checkpoint.load(loaded := nn.Linear(8, 301).state_dict(), checkpoint_id=directory)
    same(loaded, model.state_dict())


def hooks_see_the_calls(backend):
    with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"):
        group, before, after = dist.new_group(backend=backend), [], []
    group.register_pre_hook(1, before.append)
    group.register_post_hook(1, after.append)
    torch_sum(group)
    group.unregister_pre_hook(1)
    group.unregister_post_hook(1)
    torch_sum(group)
    assert len(before) == len(after) == 1
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([torch.nan]), group=group)
    dist.destroy_process_group(group)


def check_each_device_is_on_its_own_backend():
    def calls_on_ours(backend):
        same(torch_sum(group := dist.new_group(backend=backend)), TOTAL)
        dist.barrier(group)
        count = aiocoll.torch.stats(group)["calls_completed"]
        dist.destroy_process_group(group)
        return count

    assert calls_on_ours("cpu:gloo,cuda:aiocoll") == 0
    assert calls_on_ours("cuda:gloo,cpu:aiocoll") == 2
    with pytest.warns(UserWarning, match='as in "cuda:gloo,cpu:aiocoll"'):
        assert calls_on_ours("cpu:aiocoll,cuda:gloo") == 2
    if IS_NEW:
        hooks_see_the_calls("cpu:gloo,cuda:aiocoll")
        hooks_see_the_calls("cuda:gloo,cpu:aiocoll")


def check_another_backend_is_called_without_the_gil():
    """Gloo frees a tensor, which takes the GIL, under the lock that each new call needs."""
    group = dist.new_group(backend="cpu:gloo,cuda:aiocoll")
    for _ in range(100):
        for x in (tensors := [mine() for _ in range(10)]):
            dist.all_reduce(x, group=group, async_op=True)
        dist.barrier(group)
        same(tensors, [TOTAL] * 10)
    dist.destroy_process_group(group)


def check_ddp_goes_on_with_forked_loader_workers():
    same(losses(DistributedDataParallel(network()), workers=2), losses(DistributedDataParallel(network())))


def check_ddp_raises_the_diagnosis():
    model = DistributedDataParallel(nn.Linear(2, 2), process_group=(group := dist.new_group()))
    dist.barrier()
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.2))
        with pytest.raises(RuntimeError, match=r"Rank 1 .* has not called it"):
            model(torch.ones(2)).sum().backward()
    dist.barrier()


def check_fsdp2_matches_gloo():
    def sharded(mesh):
        model = network()
        for part in (model[0], model[3], model):
            fully_shard(part, mesh=mesh)
        return losses(model)

    theirs = sharded(DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu"))
    for shape, names in (((2,), None), ((2, 1), ("replicate", "shard"))):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        assert dist.get_backend(mesh.get_group(0)) == "aiocoll"
        same(sharded(mesh), theirs)


def check_fsdp2_divides_gradients_by_its_factor():
    for mesh in init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard")):
        model = fully_shard(nn.Linear(4, 2, bias=False), mesh=mesh)
        model.set_gradient_divide_factor(8.0)
        model(mine()).sum().backward()
        same(model.weight.grad.full_tensor(), TOTAL.repeat(2, 1) / 8)


def check_functional_collectives():
    world, both = dist.group.WORLD, torch.cat([torch.arange(4.0), torch.arange(4.0) + 10])
    same(functional.all_reduce(mine(), "avg", world) + 0, TOTAL / 2)
    same(functional.broadcast(mine(), 1, world) + 0, both[4:])
    same(functional.all_gather_tensor(mine(), 0, world) + 0, both)
    same(functional.reduce_scatter_tensor(mine(), "sum", 0, world) + 0, TOTAL.chunk(2)[rank])
    same(functional.all_to_all_single(mine(), None, None, world) + 0, both.view(2, 2, 2)[:, rank].flatten())
    same([x + 0 for x in functional.all_reduce_coalesced([mine(), mine()], "sum", world)], [TOTAL] * 2)


def check_functional_collectives_under_compile():
    inside = torch.compile(lambda x: functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, backend="aot_eager")
    waiting = torch.compile(lambda x: functional.wait_tensor(x) + 1, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        same(inside(mine()), TOTAL * 2 + 1)
        same(waiting(functional.all_reduce(mine(), "sum", dist.group.WORLD)), TOTAL + 1)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            if rank == 1:
                dist.recv(torch.empty(1), 0)  # so that rank 0's call is still in flight
            dist.all_reduce(x := mine().repeat(500_000), async_op=True)
            if rank == 0:
                dist.send(torch.empty(1), 1)
            same(waiting(x), TOTAL.repeat(500_000) + 1)


@contextlib.contextmanager
def bound_to_a_device(backend="aiocoll"):
    """With an accelerator that is only said to be there.

    Make no Gloo group after it: names start again, and Gloo would find old addresses in torchrun's store.
    """
    port, device = free_port(), torch.device("cuda", 0)
    dist.destroy_process_group()
    try:
        with (
            mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
            mock.patch("torch.accelerator.device_count", return_value=1),
            mock.patch("torch.accelerator.is_available", return_value=True),
        ):
            store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
            dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=TIMEOUT, device_id=device)
            assert dist.group.WORLD.bound_device_id == device
            yield
    finally:
        dist.destroy_process_group()
        dist.init_process_group("aiocoll", timeout=TIMEOUT)


def check_a_bound_device():
    with bound_to_a_device():
        alone = dist.new_group([0])
        same(torch_sum(), TOTAL)
        if rank == 0:
            same(torch_sum(alone), mine())


def check_a_mesh_of_two_dimensions_with_a_bound_device():
    for backend in "aiocoll", "cpu:gloo,cuda:aiocoll":
        with bound_to_a_device(backend):
            mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
            same([torch_sum(group) for group in mesh.get_all_groups()], [TOTAL, mine()])
            assert all(map(backend_of, mesh.get_all_groups()))
            same(functional.all_reduce(mine(), "sum", mesh["replicate"]) + 0, TOTAL)
            assert isinstance(group := dist.split_group(split_ranks=[[1]]), dist.ProcessGroup) == (rank == 1)
            if rank == 1:
                assert (work := dist.all_reduce(mine(), group=group, async_op=True)).wait() and work.is_completed()
            same(torch_sum(), TOTAL)


def check_nccl_is_not_told_to_split_our_backend():
    """Its constructor is replaced, since it needs a GPU."""

    class Nccl(mock.Mock):
        Options = SimpleNamespace

    c10d = dist.distributed_c10d
    with (
        bound_to_a_device(),
        mock.patch.object(c10d, "is_nccl_available", return_value=True),
        mock.patch.multiple(c10d, ProcessGroupNCCL=Nccl, ProcessGroupNCCL2=Nccl, create=True),
        mock.patch.object(Nccl, "__init__", side_effect=InterruptedError) as constructor,
        pytest.raises(InterruptedError),
    ):
        dist.new_group(backend="nccl")
    assert not hasattr(constructor.call_args.args[3], "split_from")


def check_torch_sees_a_backend():
    assert torch.device("cpu") in dist.group.WORLD._device_types and dist.group.WORLD.name() == "aiocoll"
    if IS_NEW:
        assert isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), torch._C._distributed_c10d.Backend)
        with CommDebugMode() as mode:
            same(torch_sum(), TOTAL)
        assert mode.get_total_counts() == 1
    if torch.__version__ >= "2.16":
        same(torch_sum(dist.split_group(split_ranks=[[1, 0]])), TOTAL)


def check_tcp_file_and_store():
    port, directory = free_port(), sys.argv[1]
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]  # or torch would expect the agent at the new port
    store, notice = dist.FileStore(f"{directory}/store", 2), "0//cpu//aiocoll/store"
    if rank == 0:  # as a job that was killed while it met leaves it
        store.set(notice, json.dumps(["127.0.0.1", port, "its id"]))
    dist.barrier()
    for way in ({"store": store}, {"init_method": f"tcp://127.0.0.1:{port}"}, {"init_method": f"file://{directory}/f"}):
        dist.destroy_process_group()
        dist.init_process_group("aiocoll", rank=rank, world_size=2, timeout=TIMEOUT, **way)
        same(torch_sum(), TOTAL)
        assert b"its id" not in store.get(notice)
    dist.destroy_process_group()


def check_a_new_group_waits_as_long_as_its_own_timeout():
    store = dist.FileStore(f"{sys.argv[1]}/impatient", 2)
    dist.init_process_group("aiocoll", store=store, rank=rank, world_size=2, timeout=(short := timedelta(seconds=2)))
    if rank == 1:
        with pytest.raises(TimeoutError):
            dist.irecv(torch.empty(1), 0).wait(short * 2)  # which the world's timeout ends
        with pytest.raises(TimeoutError):
            dist.irecv(torch.empty(1), 0).wait(short / 4)
    same(torch_sum(dist.new_group(timeout=TIMEOUT)), TOTAL)
    dist.destroy_process_group()


def check_a_rank_that_never_comes_is_named():
    with pytest.raises(aiocoll.InitTimeoutError) as caught:
        dist.init_process_group("aiocoll", store=dist.HashStore(), rank=rank, world_size=2, timeout=timedelta(0, 0.1))
    assert caught.value.missing == [1 - rank] and isinstance(caught.value, dist.DistBackendError)


run_checks(globals())
