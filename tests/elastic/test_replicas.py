"""Jobs whose replicas are sharded. Random faults are in training_chaos.py."""

import os
import shutil
import signal

import pytest
from elastic.forked import Cluster, enter_replica, outcomes, say

import aiocoll

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

from aiocoll._elastic.checkpoint_files import Writer  # noqa: E402
from aiocoll.torch import GradientAverager, average_gradients  # noqa: E402

ROWS = torch.linspace(-1, 1, 30, dtype=torch.float64).view(10, 3)


def build(mesh=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    if mesh:
        fully_shard(model, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def alone(steps):
    model, optimizer = build()
    for _ in range(steps):
        for rows in ROWS[:7], ROWS[7:]:
            model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def train(steps, fault=None, options=None, mesh=None):
    """Gives the step that it began at, the number of replicas at its end, and the first layer's weights."""
    options = (options or {}) | ({} if mesh else {"init_method": enter_replica()})
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model, optimizer = build(mesh)
    with aiocoll.elastic({"model": model, "optimizer": optimizer}, replica=mesh, **options) as job:
        first, gradients = job.step, average_gradients(job, model)
        for step in job.steps(steps):
            with step as group:
                if fault and step.number == 2 and group.rank == 1 and mesh.get_local_rank() == 1:
                    os.kill(os.getpid(), fault) if isinstance(fault, int) else 1 / 0
                for rows in ROWS[:7], ROWS[7:]:
                    model.set_requires_gradient_sync(len(rows) == 3 and fault != "never syncs")
                    model(step.share(rows)).square().mean().backward()
                gradients.wait()
            if step.committed:
                optimizer.step()
                optimizer.zero_grad()
                say(step.number)
    return first, job.group.size, model[0].weight.full_tensor().tolist()


def result(first, size, steps):
    return first, size, [pytest.approx(row) for row in alone(steps)["model"]["0.weight"].tolist()]


async def run(replicas, *args, shards=2):
    async with Cluster() as cluster:
        return await outcomes([rank for _ in range(replicas) for rank in cluster.start_replica(shards, train, *args)])


def train_in_one_world():
    enter_replica()
    return train(5, signal.SIGKILL, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "shard"))["shard"])


async def test_in_one_world_of_2_by_2_a_death_costs_its_replica_and_no_step():
    async with Cluster() as cluster:
        ranks = cluster.start_replica(4, train_in_one_world)
        *survivors, mate, victim = await outcomes(ranks)
    assert survivors == [result(0, 1, 5)] * 2 and ranks[0].said == [0, 1, 2, 3, 4]
    assert victim == "killed" and isinstance(mate, RuntimeError | aiocoll.PeerLostError)


@pytest.mark.parametrize("fault", [signal.SIGSTOP, "raises"])
async def test_the_job_does_not_wait_for_a_rank_that_hangs_in_a_call_with_a_lost_mate(fault):
    async with Cluster() as cluster:
        replicas = [cluster.start_replica(2, train, 5, fault, {"start_size": 2, "peer_timeout": 1}) for _ in range(2)]
        await cluster.until(lambda: any(all(rank.ended and len(rank.said) == 5 for rank in each) for each in replicas))
        assert await outcomes(max(replicas, key=lambda each: len(each[0].said))) == [result(0, 1, 5)] * 2


async def test_each_shard_has_files_of_its_own_which_resume_and_load_whole(tmp_path):
    options = {"checkpoint": tmp_path, "checkpoint_every": 1}
    assert await run(2, 3, None, options | {"start_size": 2}) == [result(0, 2, 3)] * 4
    names = sorted(str(file.relative_to(tmp_path)) for file in tmp_path.glob("*/*"))
    assert names == [f"shard-{shard}-of-2/step-00000000{step}.ckpt" for shard in (0, 1) for step in (2, 3)]
    step, state = aiocoll.load_checkpoint(tmp_path)
    assert step == 3
    torch.testing.assert_close(state["model"], alone(3)["model"])
    torch.testing.assert_close(state["optimizer"]["state"], alone(3)["optimizer"]["state"])

    # As if the job had died while it saved step 3, which only shard 0 had finished.
    (tmp_path / names[1]).rename((tmp_path / names[1]).with_suffix(".unconfirmed"))
    (tmp_path / names[3]).unlink()
    assert await run(1, 5, None, {"checkpoint": tmp_path}) == [result(2, 1, 5)] * 2
    assert not list(tmp_path.glob("*/*.unconfirmed"))

    for error in await run(1, 6, None, options, shards=3):
        assert isinstance(error, aiocoll.CheckpointError) and "in 2 shards, and this job is in 3" in str(error)
    shutil.rmtree(tmp_path / "shard-1-of-2")
    for error in await run(1, 6, None, options):
        assert isinstance(error, aiocoll.CheckpointError) and "some of its shards" in str(error)
    with pytest.raises(aiocoll.CheckpointError, match="lacks some shards of step 5"):
        aiocoll.load_checkpoint(tmp_path)


async def test_a_replica_that_is_cut_in_another_way_is_refused_and_the_job_goes_on():
    async with Cluster() as cluster:
        first, _ = cluster.start_replica(2, train, None)
        await first.hear()
        assert all("the job's has 2 shards" in str(each) for each in await outcomes(cluster.start_replica(1, train, 1)))
        steps = len(first.said)
        await cluster.until(lambda: first.ended or len(first.said) > steps + 5)
        assert not first.ended


async def test_gradients_that_fsdp_has_not_reduced_by_the_steps_end_are_refused():
    assert all("has not reduced" in str(error) for error in await run(1, 1, "never syncs"))


def misplace():
    enter_replica()
    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "shard"))
    state = {"model": build(mesh)[0]}
    for replica, words in (None, "with replica=mesh"), (mesh["shard"], "beyond this replica"), (2, "a DeviceMesh"):
        with pytest.raises((TypeError, ValueError), match=words):
            aiocoll.elastic(state, replica=replica)


async def test_a_state_that_does_not_fit_its_replica_is_refused():
    async with Cluster() as cluster:
        assert await outcomes(cluster.start_replica(2, misplace)) == [None] * 2


def train_while_a_mate_dies_before_the_step():
    """Only one rank of the healthy replica is in a group with it just then."""
    attach = GradientAverager._attach

    async def die_or_attach(averager, group):
        if (group.rank, dist.get_rank()) == (1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        await attach(averager, group)

    GradientAverager._attach = die_or_attach
    return train(2, None, {"start_size": 2})


async def test_the_ranks_of_a_replica_begin_a_step_together_or_not_at_all():
    async with Cluster() as cluster:
        ends = await outcomes(
            [rank for _ in range(2) for rank in cluster.start_replica(2, train_while_a_mate_dies_before_the_step)]
        )
    assert ends.count(result(0, 1, 2)) == 2


def save_twice(folder):
    address, state = enter_replica(), {"w": torch.zeros(1)}
    with aiocoll.elastic(state, replica=dist.group.WORLD, init_method=address, checkpoint=folder) as job:
        for step in job.steps(1):
            with step:
                pass
        state["w"] += 7
        if dist.get_rank():  # it dies once the other has written its file
            Writer.write = lambda *_: (dist.barrier(), os.kill(os.getpid(), signal.SIGKILL))
        else:
            write = Writer.write
            Writer.write = lambda *args: (write(*args), dist.barrier())
        job.save()


async def test_shards_of_two_saves_of_one_step_are_never_mixed(tmp_path):
    async with Cluster() as cluster:
        await outcomes(cluster.start_replica(2, save_twice, tmp_path))
    assert len(list(tmp_path.glob("*/*.unconfirmed"))) == 1
    assert [each["w"].item() for each in aiocoll.load_checkpoint(tmp_path)[1]] == [0, 0]


def skip_the_model(replicas, shares, runs_forward):
    """In step 1 only the first rank has rows: by its share, or since each has data of its own."""
    address, mesh = enter_replica(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model, optimizer = build(mesh)
    options = {"replica": mesh, "init_method": address, "start_size": replicas}
    with aiocoll.elastic({"model": model, "optimizer": optimizer}, **options) as job, average_gradients(job, model):
        for step in job.steps(2):
            with step as group:
                rows = ROWS[:1] if step.number else ROWS
                if len(rows := step.share(rows) if shares else rows[step.number * group.rank :]) or runs_forward:
                    loss = model(rows).mean() * (1 + step.number)
                if len(rows):
                    optimizer.zero_grad()
                    loss.backward()
    return model[2].bias.grad.full_tensor().item()


async def skip_in(replicas, shards, shares, runs_forward=False):
    async with Cluster() as cluster:
        starts = [
            cluster.start_replica(shards, skip_the_model, replicas, shares, runs_forward) for _ in range(replicas)
        ]
        return await outcomes([rank for ranks in starts for rank in ranks])


@pytest.mark.parametrize(("replicas", "shards"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("runs_forward", [False, True])
async def test_a_rank_that_skips_fsdps_model_is_told(replicas, shards, runs_forward):
    ends = await skip_in(replicas, shards, True, runs_forward)
    assert sum("run the model and backward()" in str(each) for each in ends) == 1


async def test_a_replica_that_has_run_out_of_its_own_data_counts_for_nothing():
    assert await skip_in(2, 1, False) == [2, 2]
