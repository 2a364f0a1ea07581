"""verl's own manager and rollout workers update weights through our engine, on Ray. Only the model engines are ours."""

import asyncio
import types

import ray
import torch
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig

CONFIG = CheckpointEngineConfig(backend="aiocoll", engine_kwargs={"aiocoll": {"rollout_dtype": "bfloat16"}})
ELEMENTS = 1 << 20


def weights_at(step):
    """They share one buffer, as gathered weights may."""
    buffer = torch.empty(ELEMENTS)
    for layer in range(3):
        torch.randn(ELEMENTS, generator=torch.Generator().manual_seed(layer), out=buffer)
        buffer[step * 1000 :][:1000] += 1
        yield f"layers.{layer}.weight", buffer.view(1024, -1)
    yield "count", torch.tensor(step)


@ray.remote
class Actor(Worker):
    def __init__(self):
        super().__init__()
        options = CONFIG.engine_kwargs["aiocoll"]
        self.engine = CheckpointEngineRegistry.new("aiocoll", is_master=self.rank == 0, bucket_size=1 << 20, **options)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode=None):
        metrics = await self.engine.send_weights(weights := weights_at(global_steps), global_steps=global_steps)
        assert next(weights, None) is None, "every rank must take every weight"
        return metrics

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Server:
    async def update_weights(self, weights, global_steps, wire_format):
        got = {name: tensor async for name, tensor in weights}
        expected = {name: x.bfloat16() if x.ndim else x for name, x in weights_at(global_steps)}
        assert wire_format == "named_tensors" and list(got) == list(expected)
        assert all(got[name].dtype == x.dtype and torch.equal(got[name], x) for name, x in expected.items())


class Replica:
    def __init__(self, name):
        config = types.SimpleNamespace(checkpoint_engine=CONFIG, name="test")
        self.workers = start(name, 1, ray.remote(CheckpointEngineWorker), config, None, Server()).workers

    async def abort_all_requests(self, reject_request):
        pass

    async def release_kv_cache(self):
        pass

    resume_kv_cache = resume_generation = release_kv_cache


def start(name, size, kind, *arguments):
    resources = RayResourcePool([size], use_gpu=False, max_colocate_count=1, name_prefix=name)
    return RayWorkerGroup(
        resources, RayClassWithInitArgs(kind, *arguments), name_prefix=name, use_gpu=False, device_name="cpu"
    )


async def main():
    ray.init(num_cpus=8, include_dashboard=False)
    manager = CheckpointEngineManager(CONFIG, start("actor", 2, Actor), [first := Replica("first")])
    megabytes = []
    for step in range(5):
        if step == 2:
            manager.add_replicas([Replica("second")])
        if step == 3:
            manager.remove_replicas([first])
            ray.kill(first.workers[0])
        megabytes += (await manager.update_weights(global_steps=step)).values()
    assert megabytes[1] > 3 and max(megabytes[2:]) < 0.1, megabytes
    print("updated 5 times")


asyncio.run(main())
