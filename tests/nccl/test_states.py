"""A state may not hold a GPU's arrays, but an elastic job's may."""

import numpy as np
import pytest
from nccl.rig import another_job

import aiocoll


async def refusing_and_filling(group, cupy):
    weights = cupy.asarray(np.arange(3.0) + group.rank)
    with pytest.raises(TypeError, match=r"state\['w'\]: cannot send a CuPy array"):
        group.send_state({"w": weights}, 0)
    async with another_job(group) as options, aiocoll.elastic({"w": weights}, **options) as job:
        async for step in job.steps(1):
            async with step as inner:
                await inner.all_reduce(weights)
    return weights.get().tolist(), step.committed


async def test_an_elastic_job_fills_arrays_on_a_gpu(on):
    assert await on(refusing_and_filling, 2) == [([0, 2, 4], True)] * 2


async def probing(group, cupy):
    if group.rank:
        return await group.send(cupy.asarray(np.ones(2)), 0)
    return (await group.recv(cupy.empty(2, float), await group.probe())).get().tolist()


async def test_a_probe_reports_a_gpus_message(on):
    assert await on(probing, 2) == [[1, 1], None]


async def publishing(group, cupy):
    async with another_job(group) as options, aiocoll.pool(options["init_method"], job="weights") as pool:
        whole, columns = np.arange(12.0).reshape(4, 3), cupy.asarray(np.zeros((4, 3), np.float32))
        updates = pool.subscribe("policy", {"w": aiocoll.Shard(columns[:, 1:], (0, 1), (4, 3))})
        rows = aiocoll.Shard(cupy.asarray(whole[2 * group.rank :][:2]), (2 * group.rank, 0), (4, 3))
        await pool.publisher("policy", group=group).publish({"w": rows}, dtype="float32")
        (await anext(updates)).apply()
        await group.barrier()
    return columns.get().tolist()


async def test_weights_are_published_from_a_gpu_to_a_gpu(on):
    assert await on(publishing, 2) == [[[0, row + 1, row + 2] for row in range(0, 12, 3)]] * 2


async def pooling(group, cupy):
    async with another_job(group) as options, aiocoll.pool(options["init_method"], job="pool", role="any") as pool:
        members, x = await pool.wait_for("any", 2), cupy.asarray(np.ones(2))
        with pytest.raises(TypeError, match=r"state\['x'\]: cannot send a CuPy array"):
            await pool.send({"x": x}, next(member for member in members if member != pool.me))
        async with await pool.group(members) as pair:
            await pair.all_reduce(x)
        await group.barrier()
    return x.get().tolist()


async def test_a_pool_refuses_to_send_a_gpus_array_and_its_groups_take_one(on):
    assert await on(pooling, 2) == [[2, 2]] * 2


async def refusing_objects(group, cupy):
    x = cupy.asarray(np.ones(2))
    for call in group.scatter_object, group.all_to_all_object:
        with pytest.raises(TypeError, match="a CuPy array inside an object"):
            call([x])
    return await group.all_reduce({"loss": cupy.asarray(np.array(1.5)), "count": 3})


async def test_objects_refuse_a_gpus_array_and_a_scalar_goes_with_numbers(on):
    assert await on(refusing_objects, 1) == [{"loss": 1.5, "count": 3}]
