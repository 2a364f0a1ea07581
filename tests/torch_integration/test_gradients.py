import asyncio

import pytest

import aiocoll
from aiocoll.testing import ranks, run_in_loop

torch = pytest.importorskip("torch")
from aiocoll.torch import average_gradients  # noqa: E402

same = torch.testing.assert_close


def parameters(*dtypes):
    return [torch.nn.Parameter(torch.ones(2, 3, dtype=dtype)) for dtype in dtypes]


def slope(rank, index):
    return torch.arange(6.0).view(2, 3) * (rank + 1) + index


def backward(weights, rank, indices):
    for index in indices:
        (weights[index] * slope(rank, index)).sum().backward()


@pytest.mark.parametrize("bucket_bytes", [1, 30, 1 << 20])
async def test_ranks_may_use_other_parameters_in_another_order(bucket_bytes):
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.float32, torch.float16
    used = [[4, 2, 1, 0], [0, 1, 4]]

    async def rank(group):
        weights = parameters(*dtypes)
        async with average_gradients(group, [*weights, weights[0], torch.ones(1)], bucket_bytes=bucket_bytes) as grads:
            for _ in range(2):
                for weight in weights:
                    weight.grad = None
                backward(weights, group.rank, used[group.rank])
                await group.barrier()  # though the ranks have started different buckets
                await grads.wait()
        return [weight.grad for weight in weights]

    sums = [sum(slope(rank, index) for rank in range(2) if index in used[rank]) for index in range(5)]
    expected = [None if index == 3 else (sums[index] / 2).to(dtypes[index]) for index in range(5)]
    same(await run_in_loop(rank, 2), [expected] * 2)


async def test_buckets_start_during_backward_and_not_while_accumulating():
    async def rank(group):
        weights, started = parameters(torch.float32, torch.float32), []
        async with average_gradients(group, weights, bucket_bytes=1) as grads:
            before = grads._group.stats()["calls_started"]
            weights[0].register_hook(lambda _: started.append(grads._group.stats()["calls_started"] - before))
            with grads.no_sync():
                (weights[0] * 2 * weights[1] * slope(group.rank, 0)).sum().backward()
            (weights[0] * 2 * weights[1] * slope(group.rank, 0)).sum().backward()
            with pytest.raises(RuntimeError, match="already being averaged"):
                backward(weights, group.rank, [1])
            await grads.wait()
            same([weight.grad for weight in weights], [2 * (slope(0, 0) + slope(1, 0))] * 2)
        backward(weights, group.rank, [1, 1])  # the hooks are gone
        return started

    assert await run_in_loop(rank, 2) == [[0, 1]] * 2


async def test_cancelling_breaks_the_averaging_on_every_rank():
    async with ranks(2) as groups:
        first, second = await asyncio.gather(*(average_gradients(g, parameters(torch.float32)) for g in groups))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first.wait(), 0.01)
        await second._group.wait_broken()
        with pytest.raises(aiocoll.AbortedError, match=r"Rank 1 .* has not called it"):
            await second.wait()


async def test_bad_parameters_are_refused_at_the_call():
    async with ranks(1) as (group,):
        with pytest.raises(ValueError, match="requires a gradient"):
            average_gradients(group, [torch.ones(1)])
        with pytest.raises(TypeError, match="leaf"):
            average_gradients(group, [parameters(torch.float32)[0] * 2])
