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


async def test_a_rank_that_skips_the_averaging_fails_the_step_at_once(jobs, caplog):
    async def run(job):
        weight, seen = torch.nn.Parameter(torch.zeros(2)), []
        async with average_gradients(job, [weight]) as gradients:
            async for step in job.steps(2):
                async with step as group:
                    if step.number and (group.rank == 0 or False in seen):  # in step 0 all skip it, which is no fault
                        await gradients.wait()
                seen.append(step.committed)
        return seen

    assert await jobs.run(run, 2) == [[True, False, True]] * 2 and "rank 1, which has skipped wait()" in caplog.text
