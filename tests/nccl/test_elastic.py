"""An elastic job whose state is on GPUs."""

import asyncio
import json
import signal

import numpy as np
import pytest
from conformance import same
from jobs.programs import Programs
from nccl import elastic_program
from nccl.rig import allow_many_devices, another_job, take_gpu, values

import aiocoll
from aiocoll._elastic import tutor

DEATHS = "2:1", "5:0", "5:2", "9:1"


async def replace_by_launcher(programs, program, environment):
    launcher = await programs.aiocoll("run", "-n", 4, "--max-restarts", len(DEATHS), *program, **environment)
    await launcher.finish()


async def replace_by_hand(programs, program, environment):
    """No variable says which GPU is free."""

    async def keep_running(**place):
        rank = await programs.command(
            *program, MASTER_ADDR="127.0.0.1", MASTER_PORT=programs.port, **environment | place
        )
        output = (await rank.process.communicate())[0].decode()
        if rank.process.returncode == -signal.SIGKILL:
            return await keep_running()
        assert rank.process.returncode == 0, output

    await programs.store()
    async with asyncio.TaskGroup() as tasks:
        for rank in range(4):
            tasks.create_task(keep_running(RANK=rank, WORLD_SIZE=4))


@pytest.mark.parametrize("replace", [replace_by_launcher, replace_by_hand])
async def test_replacements_take_the_free_gpus_and_the_result_is_one_processs(gpus, replace, tmp_path, port):
    async with Programs(tmp_path, port) as programs:
        await replace(programs, [elastic_program.__file__, tmp_path, *DEATHS], gpus.environment)
    assert all((tmp_path / death).exists() for death in DEATHS)
    for local_rank in range(4):
        device, contexts, w = json.loads((tmp_path / f"{local_rank}.json").read_text())
        assert [device] == contexts == [local_rank % gpus.count]
        assert w == pytest.approx(elastic_program.alone(), rel=1e-12)
    step, saved = aiocoll.load_checkpoint(tmp_path / "saves")
    assert (step, saved["w"].tolist()) == (elastic_program.STEPS, w)


def new_state(cupy):
    return {"small": cupy.asarray(values(0, 3)), "large": cupy.asarray(values(0, 100_000))[::2]}


async def add_ones(cupy, job, steps, fails_at=None):
    """Adds the group's size to the state in each step, in place and before the commit."""
    async for step in job.steps(steps):
        async with step as group:
            for x in job.state.values():
                x[...] = x + await group.all_reduce(cupy.asarray(np.ones(x.shape, x.dtype)))
            if step.number == fails_at:
                fails_at = None
                group.abort("once")


def check_added(state, total):
    same(state["small"].get(), values(0, 3) + total)
    same(state["large"].get(), values(0, 100_000)[::2] + total)


async def fail_a_step(group, cupy):
    arrays = new_state(cupy)
    async with another_job(group) as options, aiocoll.elastic(dict(arrays), **options) as job:
        await add_ones(cupy, job, 3, fails_at=1)
    check_added(arrays, 6)


async def test_a_failed_step_is_undone_in_place(on):
    await on(fail_a_step, 2)


async def drift(group, cupy, factor):
    async with another_job(group) as options:
        try:
            async with aiocoll.elastic(state := new_state(cupy), **options) as job:
                async for step in job.steps(1):
                    async with step:
                        state["large"][...] = state["large"] * (factor if group.rank else 1)
        except aiocoll.DivergedError as error:
            return error.path
    check_added(state, 0)


async def test_states_are_compared_and_rounding_is_mended(on):
    assert await on(drift, 2, 2.0) == ["state['large']"] * 2
    assert await on(drift, 2, 1 + 2e-7) == [None] * 2


async def resume(group, cupy, folder):
    for steps in 2, 5:
        arrays = new_state(cupy)
        async with (
            another_job(group) as options,
            aiocoll.elastic(dict(arrays), checkpoint=folder, checkpoint_every=1, **options) as job,
        ):
            check_added(arrays, 2 * job.step)
            await add_ones(cupy, job, steps)
    check_added(arrays, 10)


async def test_a_checkpoint_is_saved_from_a_gpu_and_fills_arrays_there(on, tmp_path):
    await on(resume, 2, tmp_path)
    same(aiocoll.load_checkpoint(tmp_path)[1]["small"], values(0, 3) + 10)


async def come_late(group, cupy):
    tutor.LEAST_BYTES, state = 1, new_state(cupy)
    async with another_job(group) as options:
        if group.rank:
            await group.barrier()
        place = {"rank": None, "world_size": None} if group.rank else {"world_size": 1}
        async with aiocoll.elastic(state, **options | place) as job:
            async for step in job.steps():
                async with step as inner:
                    ones = await inner.all_reduce(cupy.asarray(np.ones(3, np.float32)), "avg")
                    await (group.barrier() if step.number == 0 else asyncio.sleep(0.005))
                if step.committed:
                    state["small"] = state["small"] + ones
                    state["large"][...] = state["large"] + 1
                    if inner.size == 2:
                        break
    check_added(state, job.step)


async def test_a_newcomer_takes_a_gpus_state_in_the_background(on):
    await on(come_late, 2)


async def come_to_a_taken_gpu(group, cupy, connects_at_once):
    """Rank 2 comes late, with rank 1's GPU."""
    allow_many_devices(cupy)
    device = take_gpu(cupy, min(group.rank, 1), group.size)
    async with another_job(group) as options:
        options |= {"device": device} if connects_at_once else {}
        if group.rank == 2:
            await group.barrier()
            with pytest.raises(aiocoll.DeviceError, match="ranks 1, 2 use the same GPU"):
                async with aiocoll.elastic({}, **options | {"rank": None, "world_size": None}) as job:
                    async for step in job.steps():
                        async with step as inner:
                            await inner.all_reduce(cupy.asarray(np.array([1, 0])))
            return await group.store.set("refused", True)
        refused = asyncio.ensure_future(group.store.get("refused"))
        async with aiocoll.elastic({}, **options | {"world_size": 2}) as job:
            await group.barrier()
            async for step in job.steps():
                async with step as inner:
                    total = await inner.all_reduce(cupy.asarray(np.array([1, refused.done()])))
                if step.committed and total.get().tolist() == [2, 2]:
                    break


@pytest.mark.parametrize("connects_at_once", [False, True])
async def test_a_newcomer_on_a_members_gpu_fails_alone(on, connects_at_once):
    await on(come_to_a_taken_gpu, 3, connects_at_once)
