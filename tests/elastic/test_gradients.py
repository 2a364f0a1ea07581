"""`average_gradients` on a job. test_training.py has it follow the job through deaths and newcomers."""

import pytest

torch = pytest.importorskip("torch")
from aiocoll.torch import average_gradients  # noqa: E402


@pytest.mark.parametrize("waits", [True, False], ids=["awaited", "left to the step"])
async def test_a_rank_that_fails_half_way_through_backward_costs_one_attempt(waits, jobs):
    async def run(job):
        weights, seen = [torch.nn.Parameter(torch.zeros(2)) for _ in range(2)], []
        async with average_gradients(job, weights, bucket_bytes=1) as gradients:
            with pytest.raises(RuntimeError, match="only inside"):
                await gradients.wait()
            async for step in job.steps(2):
                weights[0].sum().backward()  # outside a step it only accumulates
                weights[0].grad = weights[1].grad = None
                try:
                    async with step as group:
                        (weights[1] * group.rank).sum().backward()
                        if (len(seen), group.rank) == (1, 1):
                            raise MemoryError
                        (weights[0] * 2 * group.rank).sum().backward()
                        if waits:
                            await gradients.wait()
                except MemoryError:
                    pass
                seen.append(step.committed and [weight.grad.tolist() for weight in weights])
        return seen

    average = [[2, 2], [1, 1]]
    assert await jobs.run(run, 3) == [[average, False, average]] * 3


def batches(*lengths):
    return [torch.arange(length, dtype=torch.float64).square() + 1 for length in lengths]


@pytest.mark.parametrize("lengths", [(7, 4), (2, 7), (7, 1, 5), (0, 4)])
@pytest.mark.parametrize("across_steps", [False, True])
@pytest.mark.parametrize("skips", [False, True])
async def test_accumulated_batches_are_each_weighted_by_their_own_shares(lengths, across_steps, skips, jobs):
    async def run(job):
        weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        weight.grad = torch.tensor(100.0, dtype=torch.float64)
        async with average_gradients(job, [weight]) as gradients:
            async for step in job.steps(len(lengths) if across_steps else 1):
                async with step:
                    for batch in batches(*lengths)[step.number :][: 1 if across_steps else None]:
                        with gradients.no_sync():
                            if len(mine := step.share(batch)) or not skips:
                                (weight * mine.mean()).backward()
                assert step.committed
        return weight.grad.item()

    expected = 100 + sum(batch.mean().item() for batch in batches(*lengths) if len(batch))
    assert await jobs.run(run, 3) == pytest.approx([expected] * 3)


async def test_it_is_an_error_if_it_matters_which_share_a_backward_is_for(jobs):
    async def run(job):
        weight = torch.nn.Parameter(torch.ones(()))
        async with average_gradients(job, [weight]):
            async for step in job.steps(3):
                async with step:
                    mine = step.share(torch.ones(4))
                    with torch.set_grad_enabled(step.number > 0):
                        step.share(range([5, 6, 5][step.number]))
                    (weight * mine.mean()).backward()

    for error in await jobs.run(run, 2):
        assert isinstance(error, RuntimeError) and "batches of [4, 5] items" in str(error)


async def test_autograd_grad_is_not_weighted_and_weights_nothing(jobs):
    async def run(job):
        weight, slopes = torch.nn.Parameter(torch.ones((), dtype=torch.float64)), set()
        async with average_gradients(job, [weight]) as gradients:
            async for step in job.steps(2):
                weight.grad = None
                async with step:
                    for batch in batches(4, 3):
                        mine = step.share(batch)
                        slopes.add(torch.autograd.grad(2 * weight, weight)[0].item())
                        with gradients.no_sync():
                            (weight * mine.mean()).backward()
                if job.group.rank == 0:
                    torch.autograd.grad(weight.square(), weight)
        return slopes, weight.grad.item()

    assert await jobs.run(run, 3) == [({2}, pytest.approx(sum(each.mean().item() for each in batches(4, 3))))] * 3


@pytest.mark.parametrize("lengths", [(10, 8), (2, 8)])
async def test_two_averagers_may_each_have_their_own_batch(lengths, jobs):
    async def run(job):
        weights = [torch.nn.Parameter(torch.ones((), dtype=torch.float64)) for _ in lengths]
        async with average_gradients(job, weights[:1]) as first, average_gradients(job, weights[1:]) as second:
            async for step in job.steps(1):
                async with step:
                    for weight, batch, gradients in zip(weights, batches(*lengths), (first, second), strict=True):
                        if len(mine := step.share(batch)):
                            (weight * mine.mean()).backward()
                            await gradients.wait()
        return [weight.grad.item() for weight in weights]

    assert await jobs.run(run, 3) == [pytest.approx([each.mean().item() for each in batches(*lengths)])] * 3


async def test_a_share_under_no_grad_counts_if_it_is_the_only_one(jobs):
    async def run(job):
        weight = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        async with average_gradients(job, [weight]):
            async for step in job.steps(1):
                async with step:
                    with torch.no_grad():
                        features = step.share(*batches(4))
                    (weight * features.mean()).backward()
        return weight.grad.item()

    assert await jobs.run(run, 3) == pytest.approx([4.5] * 3)


async def test_a_step_that_averages_nothing_leaves_the_gradients_alone(jobs):
    async def run(job):
        weight = torch.nn.Parameter(torch.zeros(()))
        weight.grad = torch.tensor(float(job.group.rank))
        async with average_gradients(job, [weight]):
            async for step in job.steps(2):
                async with step:
                    step.share([1])
        return weight.grad.item()

    assert await jobs.run(run, 2) == [0, 1]
