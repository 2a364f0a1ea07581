"""`aiocoll.torch.diloco`, against the same method written out for one process."""

import asyncio
import copy
import random
import signal
import time

import pytest
from elastic.forked import Cluster, outcomes, run, say

import aiocoll

torch = pytest.importorskip("torch")
from aiocoll.torch import diloco  # noqa: E402


def build():
    model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1)).double()
    return model, *optimizers(model)


def optimizers(model):
    return torch.optim.Adam(model.parameters(), 0.01), torch.optim.SGD(model.parameters(), 0.7, 0.5, nesterov=True)


def loss_of(model, seed):
    x = torch.randn(16, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (model(x) - x[:, :1]).square().mean()


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def train(steps, every, fragments, folder=None, pace=0.0, ending="count"):
    torch.manual_seed(0)
    model, inner, outer = build()
    state = {"model": model, "inner": inner, "schedule": torch.optim.lr_scheduler.ExponentialLR(inner, 0.999)}
    with aiocoll.elastic(state, checkpoint=folder) as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        diloco(job, model, outer, every=every, fragments=fragments)
        for step in job.steps(steps if ending == "count" else None):
            with step as group:
                time.sleep(pace * random.random())
                loss_of(model, step.number * 100 + group.rank).backward()
            if step.committed:
                inner.step()
                inner.zero_grad()
                state["schedule"].step()
                say((step.number, {member.pid for member in group.members}))
                if job.step == steps:
                    break
    return None if job.left else (flat(model), inner.param_groups[0]["lr"], loss_of(model, -1).item())


def simulate(ranks, steps, syncs):
    """`syncs` has, for each step before which one begins, its last step and its parameters' numbers."""
    torch.manual_seed(0)
    shared, _, outer = build()
    weights, models = list(shared.parameters()), [copy.deepcopy(shared) for _ in range(ranks)]
    owns, inners = [list(model.parameters()) for model in models], [optimizers(model)[0] for model in models]
    last = None
    for step in range(steps):
        if step in syncs:
            last, chosen = syncs[step]
            begun = [{index: own[index].detach().clone() for index in chosen} for own in owns]
        for rank, model in enumerate(models):
            loss_of(model, step * 100 + rank).backward()
        with torch.no_grad():
            if step == last:
                for index in chosen:
                    weights[index].grad = weights[index] - sum(each[index] for each in begun) / ranks
                outer.step()
                outer.zero_grad()
                for own, then in zip(owns, begun, strict=True):
                    for index in chosen:
                        own[index] += weights[index] - then[index]
        for inner in inners:
            inner.step()
            inner.zero_grad()
            inner.param_groups[0]["lr"] *= 0.999
    return torch.tensor([flat(model) for model in models], dtype=torch.float64).mean(0).tolist()


@pytest.mark.parametrize("ending", ["count", "break"])
async def test_fragments_take_turns_and_land_late_and_the_models_end_equal(ending, tmp_path):
    first, *others = await run(train, 13, 5, 2, tmp_path, 0.0, ending)
    large, rest = [0], [1, 2, 3]
    syncs = {2: (4, large), 5: (6, rest), 7: (9, large), 10: (11, rest)}
    assert others == [first] * 2 and first[0] == pytest.approx(simulate(3, 13, syncs), abs=1e-9)
    saved = aiocoll.load_checkpoint(tmp_path)[1]["model"].values()
    assert torch.cat([each.flatten() for each in saved]).tolist() == first[0]
    assert await run(train, 13, 5, 2, tmp_path, size=2) == [first] * 2


async def test_ranks_do_not_wait_for_each_other_between_syncs():
    async with Cluster() as cluster:
        free, frozen = cluster.found(2, train, 400, 200, 1, None, 0.002)
        await frozen.hear()
        frozen.signal(signal.SIGSTOP)
        await cluster.until(lambda: len(free.said) >= 199)
        frozen.signal(signal.SIGCONT)
        assert await free.outcome() == await frozen.outcome()


async def all_step_together(cluster, members):
    pids = {rank.pid for rank in members}
    await cluster.until(lambda: members[0].ended or all(rank.said and rank.said[-1][1] == pids for rank in members))


@pytest.mark.parametrize("seed", range(3))
async def test_it_trains_on_while_ranks_die_leave_and_come(seed, tmp_path):
    rng, program = random.Random(seed), (train, 400, 8, 3, tmp_path, 0.006)
    async with Cluster() as cluster:
        members = cluster.found(3, *program)
        for _ in range(4):
            members.append(cluster.start(*program))
            await all_step_together(cluster, members)
            await asyncio.sleep(rng.random() * 0.03)
            if members[0].ended:
                break
            members.pop(rng.randrange(len(members))).signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
        first, *others = await outcomes([rank for rank in members if rank.said])
    assert others == [first] * len(others) and first[1] == pytest.approx(0.01 * 0.999**400) and first[2] < 0.01


async def test_what_does_not_fit_is_refused(jobs):
    model, _, outer = build()

    async def main(job):
        for arguments, options, words in [
            ((build()[0], outer), {}, "in the job's state"),
            ((model, build()[2]), {}, "the model's own parameters"),
            ((model, outer), {"fragments": 5}, "fragments"),
            ((model, outer), {"compress": "zip"}, "compress"),
        ]:
            with pytest.raises(ValueError, match=words):
                diloco(job, *arguments, every=4, **options)

    assert await jobs.run(main, 1, [{"model": model}]) == [None]


def take_unit_steps():
    """Rank 1 fails the step at which a fragment lands, once rank 0 has committed it."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    with aiocoll.elastic({"model": model}) as job:
        diloco(job, model, torch.optim.SGD(model.parameters(), 1), every=4, fragments=1)
        taken = 0
        for step in job.steps(16):
            with step as group:
                if (step.number, group.rank) == (7, 1):
                    group.recv_object(0)
                    raise aiocoll.GroupError("as if a call had failed")
            if step.committed:
                model.weight.detach().sub_(1)
                taken += 1
                if (step.number, group.rank) == (7, 0):
                    group.send_object(None, 1)
    return taken, model.weight.item()


async def test_progress_counts_once_where_a_fragment_has_landed_on_only_some_ranks():
    (first, weight), (second, same) = await run(take_unit_steps, size=2)
    assert second < first and weight == same == -(first + second) / 2
