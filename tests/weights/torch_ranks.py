"""A rank of an FSDP2 trainer, or of a tensor-parallel server. Each checks the memory that publishing takes in it."""

import asyncio
import math
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import aiocoll
from aiocoll._weights.snapshots import Buffers

WIDTH, HIDDEN, VERSIONS = 1001, 2003, 3  # which neither 2 nor 3 divides
MODEL_BYTES = 2 * WIDTH * HIDDEN * 2
SPLIT = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def model_of(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, HIDDEN), torch.nn.LayerNorm(2), torch.nn.Linear(HIDDEN, WIDTH))


@torch.no_grad()
def step(model):
    for parameter in model.parameters():
        parameter.mul_(1.0001)


async def train(pool, mesh):
    model = model_of(0)
    if mesh.ndim == 2:
        parallelize_module(model, mesh["axis1"], SPLIT)
    fully_shard(model, mesh=mesh["axis0"])
    publisher = pool.publisher("policy", group=mesh if mesh.ndim == 2 else dist.group.WORLD)
    await publisher.wait_for_subscribers(2)
    for _ in range(VERSIONS):
        step(model)
        await publisher.wait(await publisher.publish(model.state_dict(), dtype=torch.bfloat16))


async def serve(pool, mesh):
    model, expected = parallelize_module(model_of(1).bfloat16(), mesh, SPLIT), model_of(0)
    async for update in pool.subscribe("policy", into=model.state_dict()):
        update.apply()
        step(expected)
        for own, whole in zip(model.parameters(), expected.parameters(), strict=True):
            whole = whole.detach().bfloat16()
            if hasattr(own, "placements"):
                own, whole = (
                    own.to_local(),
                    distribute_tensor(whole, mesh, own.placements, src_data_rank=None).to_local(),
                )
            assert torch.equal(own, whole)
        if update.version == VERSIONS:
            break


async def main(port, folder, role, shape, rank):
    shape = tuple(map(int, shape.split(",")))
    dist.init_process_group("gloo", init_method=f"file://{folder}/{role}", rank=int(rank), world_size=math.prod(shape))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=[f"axis{axis}" for axis in range(len(shape))])
    sizes, take = [], Buffers.take
    Buffers.take = lambda self, size: sizes.append(size) or take(self, size)
    DTensor.full_tensor = None
    async with aiocoll.pool(f"tcp://127.0.0.1:{port}", role=role) as pool:
        await (train if role == "trainer" else serve)(pool, mesh)
    assert sizes and max(sizes) < 1.02 * MODEL_BYTES / math.prod(shape)
    dist.destroy_process_group()


asyncio.run(main(*sys.argv[1:]))
