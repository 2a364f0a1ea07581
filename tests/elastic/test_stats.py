"""`job.stats()` counts over all of a job's groups, and its whole life."""

import asyncio

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

import aiocoll.prometheus


def sent(stats):
    return stats["bytes_sent_shm"] + stats["bytes_sent_tcp"]


async def test_the_gradients_bytes_are_counted_through_a_retry(jobs):
    torch = pytest.importorskip("torch")
    from aiocoll.torch import average_gradients

    async def train(job):
        model, totals, may_fail = job.state["model"], [], job.group.rank == 1
        async with average_gradients(job, model) as gradients:
            async for step in job.steps(4):
                async with step as group:
                    if step.number == 2 and may_fail:
                        may_fail = False
                        group.abort()
                    model(torch.ones(500)).sum().backward()
                    await gradients.wait()
                totals.append(sent(job.stats()))
        assert totals == sorted(totals)
        return job

    states = [{"model": torch.nn.Linear(500, 500, bias=False)} for _ in range(2)]
    for job in await jobs.run(train, 2, states):
        stats = job.stats()
        assert (stats["step"], stats["steps"], stats["retries"], stats["calls_pending"]) == (4, 4, 1, 0)
        assert (stats["members"], stats["members_came"], stats["members_left"]) == (2, 0, 0)
        assert 4e6 <= sent(stats) < 7e6  # with rank 0's first weights, and perhaps a part of the failed step


async def test_members_that_came_and_went_are_counted_and_reach_prometheus(jobs):
    aiocoll.prometheus.register(registry := CollectorRegistry())
    with pytest.raises(ValueError, match="Duplicated"):
        aiocoll.prometheus.register(registry)
    has_begun = asyncio.Event()

    async def stay(job):
        async for step in job.steps():
            async with step as group:
                has_begun.set()
                is_over = await group.all_reduce(job.stats()["members_left"], "min")
            if step.committed and is_over:
                break
        samples = {
            sample.name: sample.value
            for family in registry.collect()
            for sample in family.samples
            if (sample.labels["name"], sample.labels["member"]) == ("counted", str(job.group.members[group.rank].id))
        }
        stats = job.stats()
        assert (samples["aiocoll_steps_total"], samples["aiocoll_step"]) == (stats["steps"], job.step)
        assert samples["aiocoll_bytes_sent_shm_total"] == stats["bytes_sent_shm"] > 0
        return stats

    async def visit(job):
        async for step in job.steps():
            async with step as group:
                await group.all_reduce(0, "min")
            job.leave()
        return job.stats()

    founders = jobs.found(stay, 2, [{"w": np.ones(1)} for _ in range(2)], job="counted")
    await has_begun.wait()
    visitor = await jobs.start(visit, {"w": np.ones(1)}, job="counted")
    assert (visitor["steps"], visitor["members"], visitor["members_came"]) == (1, 3, 0)
    for stats in await asyncio.gather(*founders):
        assert (stats["members"], stats["members_came"], stats["members_left"]) == (2, 1, 1)
        assert stats["steps"] == stats["step"] > 1
    assert not [each for family in registry.collect() for each in family.samples if each.labels["name"] == "counted"]
