"""Elastic training with torch on GPUs. Each test runs on the CPU too, so that a failure on a GPU is the GPU's."""

import functools
import os
import signal

import pytest
from elastic.forked import Cluster, enter_replica, founder, outcomes
from nccl.rig import need, take_gpu

import aiocoll

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

import aiocoll.torch  # noqa: E402

STEPS = 5
ROWS = torch.linspace(-1, 1, 36, dtype=torch.float64).view(12, 3)


@pytest.fixture(params=["cpu", "cuda"])
def kind(request):
    if request.param == "cuda":
        need(1)
    return request.param


def take_device(kind, number):
    if kind == "cuda":
        import cupy

        torch.cuda.set_device(take_gpu(cupy, number, 4))
    return torch.device(kind)


def build(device, mesh=None):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4000), torch.nn.Tanh(), torch.nn.Linear(4000, 1)  # too large to copy at each step
    model = torch.nn.Sequential(*layers).double().to(device)
    if mesh:
        fully_shard(model, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), 0.001)


def check(saved):
    model, optimizer = build("cpu")
    for _ in range(STEPS):
        model(ROWS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    step, state = aiocoll.load_checkpoint(saved)
    assert step == STEPS
    torch.testing.assert_close(dict(state["model"]), dict(model.state_dict()))


def train(job, model, optimizer, rows, dies, wait=lambda: None):
    for step in job.steps(STEPS):
        with step:
            model(step.share(rows)).square().mean().backward()
            wait()
            optimizer.step()  # before the commit, and so to be undone
            optimizer.zero_grad()
            if dies and step.number == 2:
                os.kill(os.getpid(), signal.SIGKILL)
    return job.group.local_rank


def train_with_ddp(kind, saved):
    device = take_device(kind, 1 if founder() is None else founder())
    model, optimizer = build(device)
    with aiocoll.elastic({"model": model, "optimizer": optimizer}, checkpoint=saved, min_size=3) as job:
        ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job))
        return train(job, ddp, optimizer, ROWS.to(device), founder() == 1)


async def test_ddp_undoes_a_step_replaces_a_rank_and_saves(kind, tmp_path):
    async with Cluster() as cluster:
        first, victim, last = cluster.found(3, train_with_ddp, kind, tmp_path)
        assert await victim.outcome() == "killed"
        assert await outcomes([first, cluster.start(train_with_ddp, kind, tmp_path), last]) == [0, 1, 2]
    check(tmp_path)


def train_a_replica(kind, saved, number, dies):
    device = take_device(kind, 2 * number + founder())
    address = enter_replica("aiocoll")
    model, optimizer = build(device, mesh := dist.init_device_mesh(kind, (2,)))
    options = {"init_method": address, "replica": mesh, "checkpoint": saved, "start_size": 2, "min_size": 2}
    with aiocoll.elastic({"model": model, "optimizer": optimizer}, **options) as job:
        averager = aiocoll.torch.average_gradients(job, model)
        return train(job, model, optimizer, ROWS.to(device), dies, averager.wait)


async def test_a_sharded_replica_is_replaced_and_saved(kind, tmp_path):
    async with Cluster() as cluster:
        kept = cluster.start_replica(2, train_a_replica, kind, tmp_path, 0, False)
        lost = await outcomes(cluster.start_replica(2, train_a_replica, kind, tmp_path, 1, True))
        assert "killed" in lost, lost
        numbers = await outcomes(kept + cluster.start_replica(2, train_a_replica, kind, tmp_path, 1, False))
        assert set(numbers) == {0, 1, 2, 3}, numbers
    check(tmp_path)


async def publish(kind):
    model, _ = build(take_device(kind, founder()))
    async with aiocoll.pool(role="any") as pool:
        if founder() == 0:
            await pool.wait_for("any", 2)
            publisher = pool.publisher("policy")
            for _ in range(2):
                model[0].bias.data += 1
                await publisher.wait(await publisher.publish(model.state_dict()))
        else:
            async for update in pool.subscribe("policy", into=model.state_dict()):
                update.apply()
                if update.version == 2:
                    break
    return model[0].bias.tolist()


async def test_weights_are_published_between_tensors(kind):
    async with Cluster() as cluster:
        published, applied = await outcomes(cluster.found(2, publish, kind))
    assert published == applied == (build("cpu")[0][0].bias + 1 + 1).tolist()


async def publish_masters(kind):
    def masters_of(version):
        torch.manual_seed(version)
        large, other = torch.randn(2, 5000, 5000, device=device)
        return {"large": large.requires_grad_(), "transposed": other.T, "small": large[0, :9] * 1e-40}

    def peak_of(call):
        if kind == "cpu":
            return call(), 0
        torch.cuda.reset_peak_memory_stats()
        return call(), torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    device = take_device(kind, 0)
    gpu, into = torch.get_device_module(kind), {key: each.detach().bfloat16() for key, each in masters_of(0).items()}
    async with aiocoll.pool() as pool, pool.subscribe("policy", into) as updates, pool.publisher("policy") as publisher:
        for version in 1, 2:
            with gpu.stream(gpu.Stream()):
                if kind == "cuda":
                    torch.cuda._sleep(10**8)  # so that another stream would read too soon
                masters = masters_of(version)
                published, publishing = peak_of(functools.partial(publisher.publish, masters, dtype=torch.bfloat16))
            await published
            with gpu.stream(gpu.Stream()):
                _, applying = peak_of((await anext(updates)).apply)
            assert all(torch.equal(into[key], each.bfloat16()) for key, each in masters.items())
            assert max(publishing, applying) <= 16 << 20


async def test_master_weights_are_published_in_stream_order_and_in_little_memory(kind):
    async with Cluster() as cluster:
        assert await outcomes(cluster.found(1, publish_masters, kind)) == [None]


async def average_compressed(kind):
    device = take_device(kind, founder())
    ramp = torch.linspace(0, 1e6, 4096, device=device)
    for compress, dtype in ("int8", torch.float32), ("int8", torch.bfloat16), ("bf16", torch.float32):
        weights = [torch.nn.Parameter(torch.zeros_like(ramp, dtype=dtype)) for _ in range(3)]
        async with (
            aiocoll.init(transport="tcp") as group,
            aiocoll.torch.average_gradients(group, weights, compress=compress) as averager,
        ):
            (weights[0] * ramp + (weights[1] if group.rank else 0)).sum().backward()
            await averager.wait()
        large, half_used, unused = (weight.grad for weight in weights)
        assert 0 < (large - ramp.to(dtype)).abs().max() < 1e4 and unused is None
        torch.testing.assert_close(half_used, torch.full_like(half_used, 0.5), rtol=0.02, atol=0)


async def test_gradients_are_averaged_with_compression(kind):
    async with Cluster() as cluster:
        assert await outcomes(cluster.found(2, average_compressed, kind)) == [None, None]


def train_with_diloco(kind, compress):
    model, inner = build(device := take_device(kind, founder()))
    with aiocoll.elastic({"model": model, "inner": inner}, transport="tcp") as job:
        aiocoll.torch.diloco(job, model, torch.optim.SGD(model.parameters(), 0.7), every=2, compress=compress)
        train(job, model, inner, ROWS.to(device), False)
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


async def test_diloco_with_compression_keeps_the_ranks_equal_and_near_the_exact_weights(kind):
    async with Cluster() as one, Cluster() as other:
        jobs = one.found(2, train_with_diloco, kind, None) + other.found(2, train_with_diloco, kind, "int8")
        exact, _, first, second = await outcomes(jobs)
    assert first == second != exact
    torch.testing.assert_close(first, exact, rtol=0, atol=1e-3)
