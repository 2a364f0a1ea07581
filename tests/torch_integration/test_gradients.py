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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.complex64])
async def test_later_steps_may_have_gradients_of_another_layout_and_free_them(dtype):
    async def rank(group):
        weights = parameters(dtype, dtype)
        async with average_gradients(group, weights) as grads:
            for step in range(4):
                for index, weight in enumerate(weights):
                    own = slope(group.rank, index + step).to(dtype)
                    weight.grad = own.T.contiguous().T if step == 2 + group.rank else own
                await grads.wait()
                for index, weight in enumerate(weights):
                    same(weight.grad, ((slope(0, index + step) + slope(1, index + step)) / 2).to(dtype))
                    gradient, weight.grad = weight.grad, None
                    assert gradient.untyped_storage().resize_(0).nbytes() == 0

    await run_in_loop(rank, 2)


async def test_buckets_start_during_backward_and_not_while_accumulating():
    async def rank(group):
        weights, started = parameters(torch.float32, torch.float32), []
        async with average_gradients(group, weights, bucket_bytes=1) as grads:
            before = grads._group.stats()["calls_started"]
            weights[0].register_hook(lambda _: started.append(grads._group.stats()["calls_started"] - before))
            with grads.no_sync():
                (weights[0] * 2 * weights[1] * slope(group.rank, 0)).sum().backward()
            (weights[0] * 2 * weights[1] * slope(group.rank, 0)).sum().backward()
            with pytest.raises(RuntimeError, match="parameter 1, whose gradient is already being averaged"):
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


async def test_a_module_starts_from_rank_0s_and_its_buffers_stay_equal():
    async def rank(group):
        model, seen = torch.nn.BatchNorm1d(2), []
        model.bias.requires_grad_(False).fill_(group.rank + 1)
        model.register_buffer("mask", torch.full([1 << 15], group.rank + 5.0), persistent=False)
        model.register_buffer("cache", torch.full([group.rank + 1], group.rank), persistent=False)
        async with average_gradients(group, model) as grads:
            for _ in range(2):
                model.mask += 1
                model(torch.eye(2) + group.rank).sum().backward()
                await grads.wait()
                seen.append((model.running_mean[0].item(), model.mask.unique().item()))
        return model.bias.tolist(), model.cache.tolist(), seen

    seen = [pytest.approx(each) for each in ((0.05, 6), (0.095, 7))]
    assert await run_in_loop(rank, 2) == [([1, 1], [0], seen), ([1, 1], [1, 1], seen)]


async def test_bad_parameters_are_refused_at_the_call():
    async with ranks(1) as (group,):
        with pytest.raises(ValueError, match="requires a gradient"):
            average_gradients(group, [torch.ones(1)])
        with pytest.raises(TypeError, match="leaf"):
            average_gradients(group, [parameters(torch.float32)[0] * 2])
        with pytest.raises(TypeError, match=r"parameter 0 \(table\) must be a dense tensor"):
            average_gradients(group, [("table", torch.nn.Parameter(torch.eye(2).to_sparse()))])
        with pytest.raises(ValueError, match="compress must be one of"):
            average_gradients(group, parameters(torch.float32), compress="int4")


async def test_a_timeout_names_the_late_rank():
    async with ranks(2) as groups:
        first, _ = await asyncio.gather(*(average_gradients(g, parameters(torch.float32)) for g in groups))
        with pytest.raises(aiocoll.OpTimeoutError, match=r"timeout 30 ms.*Rank 1 .* has not called it") as caught:
            await first.wait(timeout=0.03)
        assert caught.value.missing == [1]


@pytest.mark.parametrize("done", [[], [1]], ids=["no backward", "half of it"])
@pytest.mark.parametrize("earlier_steps", [0, 2])
async def test_a_rank_that_skips_a_step_and_votes_no_frees_the_others(done, earlier_steps):
    async def rank(group):
        weights = parameters(torch.float32, torch.float32)
        async with average_gradients(group, weights, bucket_bytes=1) as grads:
            for _ in range(earlier_steps):
                await grads.wait()
            backward(weights, group.rank, done if group.rank == 1 else [1, 0])
            if group.rank != 1:
                with pytest.raises(aiocoll.AbortedError, match="rank 1, which has skipped wait"):
                    await grads.wait()
            return await asyncio.wait_for(group.agree(group.rank != 1), 60)

    assert await run_in_loop(rank, 3) == [False] * 3


async def test_a_no_after_the_averaging_or_from_another_task_breaks_nothing():
    async def rank(group):
        async def vote():
            await turn.wait()
            return await group.agree(False)

        turn, weights = asyncio.Event(), parameters(torch.float32)
        async with average_gradients(group, weights) as grads:
            voter = asyncio.create_task(vote())
            await grads.wait()
            assert not await group.agree(False)
            if group.rank == 1:
                turn.set()
                await asyncio.wait([voter], timeout=0.2)  # for which the other rank waits for this one
            await grads.wait()
            turn.set()
            assert not await voter

    await run_in_loop(rank, 2)


async def test_a_parameter_that_is_unfrozen_later_is_averaged_even_if_only_one_rank_does_that():
    async def rank(group):
        weights, found = parameters(torch.float32, torch.float32), []
        weights[1].requires_grad_(False)
        async with average_gradients(group, weights) as grads:
            for trained in False, group.rank == 1, True, False:
                weights[0].grad = weights[1].grad = None
                weights[1].requires_grad_(trained)
                backward(weights, group.rank, range(1 + trained))
                await grads.wait()
                found.append(weights[1].grad)
        return found

    same(await run_in_loop(rank, 2), [[None, slope(1, 1) / 2, (slope(0, 1) + slope(1, 1)) / 2, None]] * 2)


class Odd(torch.nn.Module):
    """Has every odd kind of gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.early = torch.nn.Linear(3, 3)
        self.table, self.rare = (torch.nn.Embedding(9, 3, sparse=True) for _ in range(2))
        self.image = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.wave = torch.nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        self.scale, self.nothing = torch.nn.Parameter(torch.tensor(2.0)), torch.nn.Parameter(torch.empty(0))
        self.last = torch.nn.ParameterList(torch.randn(6) for _ in range(2))  # whose gradients share memory

    def forward(self, rank):
        x = self.early(slope(rank, 0) + self.table(torch.tensor([rank, 5])))
        rest = self.image(torch.ones(1, 2, 3, 3) * (rank + 1)).sum() + self.nothing.sum() + self.scale * rank
        rest = rest + (self.wave.conj() * (1 + 2j * rank)).real.sum() + (rank and self.rare(torch.tensor([7])).sum())
        return rest + ((x + self.last[0].view(2, 3) + self.last[1].view(2, 3)) * slope(rank, 1)).sum()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
async def test_whatever_autograd_makes_is_averaged_as_one_process_would(create_graph):
    async def rank(group):
        model = Odd()
        async with average_gradients(group, model.named_parameters(), bucket_bytes=1) as grads:
            model(group.rank).backward(create_graph=create_graph)
            await grads.wait()
        return {name: (each.grad.layout, each.grad.detach().to_dense()) for name, each in model.named_parameters()}

    alone = Odd()
    ((alone(0) + alone(1)) / 2).backward()
    for found in await run_in_loop(rank, 2):
        for name, parameter in alone.named_parameters():
            assert found[name][0] == parameter.grad.layout, name
            same(found[name][1], parameter.grad.to_dense().resolve_conj(), msg=name)


async def test_compression_is_close_and_keeps_an_unused_gradient_none(place):
    place("ab")

    async def rank(group):
        weights = [torch.nn.Parameter(torch.zeros(4096)) for _ in range(3)]
        async with average_gradients(group, weights, compress="INT8") as grads:
            (weights[0] * torch.linspace(0, 1e6, 4096) + (weights[1] if group.rank else 0)).sum().backward()
            await grads.wait()
        return [weight.grad for weight in weights]

    for large, half_used, unused in await run_in_loop(rank, 2):
        assert 0 < (large - torch.linspace(0, 1e6, 4096)).abs().max() < 1e4 and unused is None
        same(half_used, torch.full([4096], 0.5), rtol=0.02, atol=0)
