"""Saving and resuming. test_random_faults.py kills ranks that do so."""

import asyncio
import contextlib
import os
import resource
import shutil
import struct
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import xxhash
from elastic.forked import run as run_forked
from elastic.values import Box, Pair

import aiocoll
from aiocoll._elastic.checkpoint_files import Writer


def counter():
    return {"count": 0, "weights": np.zeros(1000)}


def counting(count, after_step=None):
    async def run(job):
        first = job.step
        async for step in job.steps(count):
            async with step:
                pass
            job.state["count"] += 1
            job.state["weights"] += 1
            if after_step:
                await after_step(job)
        return first, job.state["count"]

    return run


@pytest.fixture
def train(jobs, tmp_path):
    async def train(program, size=2, build=counter, **options):
        return await jobs.run(program, size, [build() for _ in range(size)], **{"checkpoint": tmp_path, **options})

    return train


def steps_in(folder):
    return sorted(int(name.removeprefix("step-").removesuffix(".ckpt")) for name in os.listdir(folder))


async def test_a_job_saves_every_so_many_steps_and_at_its_end_and_keeps_two(train, tmp_path):
    seen = []

    async def look(job):
        seen.append(steps_in(tmp_path))

    assert await train(counting(7, look), 1, checkpoint_every=2) == [(0, 7)]
    assert seen == [[], [], [2], [2], [2, 4], [2, 4], [4, 6]] and steps_in(tmp_path) == [6, 7]
    assert await train(counting(9), 3) == [(7, 9)] * 3 and await train(counting(9)) == [(9, 9)] * 2
    step, state = aiocoll.load_checkpoint(str(tmp_path))
    assert step == state["count"] == 9 and (state["weights"] == 9).all()
    assert aiocoll.load_checkpoint(tmp_path / "step-000000007.ckpt")[0] == 7


async def test_it_may_save_every_so_often(train, tmp_path):
    async def run(job):
        async for step in job.steps():
            async with step as group:
                if await group.broadcast_object(any(tmp_path.glob("*.ckpt"))):
                    return aiocoll.load_checkpoint(tmp_path)[0] == step.number

    assert await train(run, checkpoint_every=timedelta(milliseconds=50)) == [True] * 2


@pytest.mark.parametrize("leavers", [[0], [0, 1]])
async def test_the_last_rank_to_leave_saves(leavers, train, tmp_path):
    async def leave(job):
        if job.step == (3 if job.group.members[job.group.rank].id in leavers else 5):
            assert not steps_in(tmp_path)
            job.leave()

    await train(counting(None, leave))
    assert steps_in(tmp_path) == [3 if 1 in leavers else 5]


async def test_a_rank_that_cannot_go_on_saves_first(train, tmp_path):
    async def fail(job):
        if (job.step, job.group.rank) == (3, 1):
            raise ZeroDivisionError

    waiter, _ = await train(counting(None, fail), min_size=2, timeout=1)
    assert isinstance(waiter, aiocoll.InitTimeoutError) and steps_in(tmp_path) == [3]


@pytest.mark.parametrize("callers", [[0, 1], [0], [1]])
async def test_save_ends_once_the_file_is_there(callers, train, tmp_path):
    async def save(job):
        if job.step == 2 and job.group.rank in callers:
            await job.save()
            assert aiocoll.load_checkpoint(tmp_path)[1]["count"] == 2

    assert await train(counting(4, save)) == [(0, 4)] * 2 and steps_in(tmp_path) == [2, 4]


async def test_save_works_before_a_steps_block_but_not_in_it_nor_without_a_folder(train, jobs, tmp_path):
    async def run(job):
        async for step in job.steps(2):
            await job.save()
            assert steps_in(tmp_path)[-1] == step.number
            async with step:
                with pytest.raises(RuntimeError, match="inside a step"):
                    await job.save()

    assert await train(run) == [None] * 2
    assert "nowhere to save" in str(await jobs.run(lambda job: job.save(), 1))


class StopError(Exception):
    pass


@pytest.mark.parametrize("replays", [True, False], ids=["epochs from 0", "from job.step"])
@pytest.mark.parametrize("saves", ["every 3 steps", "in the loop", "before the epoch's end", "after it"])
@pytest.mark.parametrize("stop", [3, 4, 6])
async def test_a_resumed_job_has_run_the_end_of_each_epoch_once(stop, saves, replays, train):
    def in_epochs(stop):
        async def run(job):
            async def save_if(where):
                if saves == where:
                    await job.save()

            for epoch in range(0 if replays else job.step // 3, 3):
                async for step in job.steps(3 * (epoch + 1)):
                    if step.number == stop:
                        raise StopError
                    async with step:
                        pass
                    job.state["log"].append(step.number)
                    await save_if("in the loop")
                await save_if("before the epoch's end")
                job.state["log"].append("end")
                await save_if("after it")
            return job.state["log"]

        return run

    options = {"build": lambda: {"log": []}, "checkpoint_every": 3 if "every" in saves else None}
    assert all(isinstance(error, StopError) for error in await train(in_epochs(stop), **options))
    assert await train(in_epochs(None), **options) == [[0, 1, 2, "end", 3, 4, 5, "end", 6, 7, 8, "end"]] * 2


@pytest.mark.parametrize("first_epoch", ["0", "from the state"])
@pytest.mark.parametrize("crashes", [1, 2])
async def test_a_save_in_the_middle_of_an_epochs_end_loses_neither_half_of_that(first_epoch, crashes, train):
    def in_epochs(crash):
        async def run(job):
            meta = job.state["meta"].contents
            for epoch in range(0 if first_epoch == "0" else meta["epoch"], 3):
                async for step in job.steps(2 * (epoch + 1)):
                    async with step:
                        pass
                job.state["rate"] /= 2
                if crash or job.step > job.state["meta"].contents["best"]:
                    job.state["meta"].contents["best"] = job.step
                    await job.save()
                if crash and epoch == 1:
                    raise StopError
                job.state["meta"].contents["epoch"] += 1
            return job.state["rate"], job.state["meta"].contents

        return run

    def build():
        return {"rate": 8, "meta": Box({"best": 0, "epoch": 0})}

    for _ in range(crashes):
        assert all(isinstance(error, StopError) for error in await train(in_epochs(True), build=build))
    assert await train(in_epochs(False), build=build) == [(1, {"best": 6, "epoch": 3})] * 2


@pytest.mark.parametrize("how", ["a timeout", "an exception"])
async def test_a_step_that_may_be_half_applied_is_not_saved(how, train, tmp_path):
    async def run(job):
        async def interrupt(job):
            if job.step == 3 and how == "an exception":
                raise TimeoutError
            if job.step == 3:
                timeout.reschedule(0)
                await asyncio.Future()

        try:
            async with asyncio.timeout(None) as timeout:
                await counting(5, interrupt)(job)
        except TimeoutError:
            if how == "an exception":
                await job.save()

    assert "interrupted after the commit" in str(await train(run, 1, checkpoint_every=2)) and steps_in(tmp_path) == [2]


async def test_a_rank_that_was_left_out_does_not_replace_the_others_last_checkpoint(train, tmp_path):
    async def run(job):
        async def hang(job):
            if job.group.rank == 2:
                await others_ended.wait()
                job.leave()

        await counting(1, hang)(job)
        if not job.left:
            job.state["count"] = 100
            await job.close()
            others_ended.set()
        return job.left

    others_ended = asyncio.Event()
    assert await train(run, 3, op_timeout=1, timeout=2) == [False, False, True]
    assert aiocoll.load_checkpoint(tmp_path)[1]["count"] == 100


async def test_a_job_saves_before_it_waits_for_newcomers(train, tmp_path, monkeypatch):
    loop, write = asyncio.get_running_loop(), Writer.write

    async def run(job):
        async def fail(job):
            if (job.step, job.group.rank) == (3, 1):
                raise ZeroDivisionError

        if job.group.rank == 0:
            monkeypatch.setattr(Writer, "write", lambda *args: (write(*args), loop.call_soon_threadsafe(job.leave)))
        return await counting(None, fail)(job)

    assert (await train(run, min_size=2))[0] == (0, 3) and steps_in(tmp_path) == [3]


async def test_a_value_that_cannot_be_saved_is_an_error_long_before_the_first_save(train):
    async def spoil(job):
        job.state["folder"] = Path()

    for error in await train(counting(None, spoil)):
        assert isinstance(error, aiocoll.CheckpointError) and "state['folder']" in str(error)


async def test_a_save_from_another_task_while_the_loop_is_between_steps_is_refused(train):
    async def run(job):
        loop = asyncio.create_task(counting(1)(job))
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="from the loop's own task"):
            await job.save()
        return await loop

    assert await train(run) == [(0, 1)] * 2


async def test_replaced_arrays_and_named_tuples_come_back_as_they_were(train):
    data = np.arange(8).reshape(4, 2)

    def remembering(count):
        async def remember(job):
            job.state["last"] = data[job.step]
            job.state["memory"].append(Pair(job.step, [Pair(0, 1)]))

        async def run(job):
            await counting(count, remember)(job)
            return [(type(each), type(each.array[0])) for each in job.state["memory"]]

        return run

    def build():
        return counter() | {"last": data[0], "memory": []}

    await train(remembering(2), 1, build)
    assert await train(remembering(3), 1, build) == [[(Pair, Pair)] * 3] and data.ravel().tolist() == list(range(8))


async def test_an_object_that_has_come_later_must_be_there_to_be_loaded(train):
    async def add(job):
        job.state["late"] = job.state["late"] or Box(job.step)

    await train(counting(2, add), 1, lambda: counter() | {"late": None})
    assert "state['late'] has become an object" in str(await train(counting(3), 1, lambda: counter() | {"late": None}))
    box = Box(0)
    assert await train(counting(3), 1, lambda: counter() | {"late": box}) == [(2, 3)] and box.contents == 1


@pytest.mark.parametrize("averaged", [False, True], ids=["in a list", "known only to the averager"])
async def test_gradients_that_accumulate_inside_an_object_are_saved(averaged, train):
    torch = pytest.importorskip("torch")
    from aiocoll.torch import average_gradients

    def accumulating(count):
        async def run(job):
            weight = job.state["trainer"].parts[0]
            weight = weight() if averaged else weight
            async with average_gradients(job, [weight]) if averaged else contextlib.nullcontext():
                async for step in job.steps(count):
                    async with step:
                        weight.backward()
            return weight.grad.item()

        return run

    def build():
        trainer, weight = Box(0), torch.nn.Parameter(torch.zeros(()))
        trainer.parts = [(lambda: weight) if averaged else weight]
        return {"trainer": trainer}

    await train(accumulating(2), build=build)
    assert await train(accumulating(5), build=build) == [5] * 2


@pytest.mark.parametrize(("writer", "updates"), [("an undo", (0, 1, 2, 5)), ("the program", (2, 5))])
async def test_a_write_to_a_large_parameter_does_not_lose_what_its_gradient_has_accumulated(writer, updates, train):
    torch = pytest.importorskip("torch")

    def build():
        model = torch.nn.ParameterList([torch.zeros(1 << 15)])
        model.register_buffer("calls", torch.zeros(()))
        return {"model": model}

    async def run(job):
        model, is_fresh = job.state["model"], job.step == 0
        async for step in job.steps(6):
            async with step as group:
                if is_fresh and step.number == 4:
                    model.calls += 1  # which is undone by loading the whole module
                    job.leave()
                    group.abort()
                    await group.barrier()
                if step.number - 1 in updates:
                    model.zero_grad()
                model[0].sum().backward()
            if step.committed and step.number in updates:
                model[0].detach().add_(model[0].grad)
            if writer == "the program" and step.number == 3:
                model.load_state_dict(model.state_dict())  # as after evaluating averaged weights
                job.leave()
        return job.step, model[0][0].item()

    assert [await train(run, 1, build) for _ in range(2)] == [[(4, 3)], [(6, 6)]]


async def test_a_replay_that_stops_early_is_an_error_and_one_of_a_finished_job_is_not(train):
    def in_epochs(patience, leaves_at=None):
        async def run(job):
            for epoch in range(4):
                async for step in job.steps(2 * (epoch + 1)):
                    async with step:
                        if step.number == leaves_at:
                            job.leave()
                job.state["count"] += 1
                if job.state["count"] > patience:
                    break
            return job.step

        return run

    assert await train(in_epochs(4, leaves_at=5)) == [None] * 2
    assert all('range(state["epoch"], epochs)' in str(error) for error in await train(in_epochs(4)))
    assert await train(in_epochs(99)) == await train(in_epochs(99)) == [8] * 2


async def test_what_a_resumed_program_does_before_its_loop_does_not_replace_the_checkpoint(train, caplog):
    async def initialising(job):
        job.state["count"] = 100
        return await counting(5)(job)

    await train(counting(3))
    assert await train(initialising) == [(3, 5)] * 2 and "the checkpoint replaces" in caplog.text


def cut(size):
    return lambda data: data[:size]


def flip(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place:][1:]


DAMAGE = [cut(0), cut(30), cut(-1), lambda data: data + b"\0", *map(flip, (0, 11, 15, 23, 39, 70, 4000, -1))]


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_named_and_the_one_before_it_stays_usable(damage, train, tmp_path):
    await train(counting(4), checkpoint_every=2)
    (file := tmp_path / "step-000000004.ckpt").write_bytes(damage(file.read_bytes()))
    with pytest.raises(aiocoll.CheckpointError, match=r"(cut off|damaged).*to use step-000000002.ckpt") as caught:
        aiocoll.load_checkpoint(tmp_path)
    assert {caught.value.path, *(error.path for error in await train(counting(6)))} == {str(file)}
    file.unlink()
    assert await train(counting(6)) == [(2, 6)] * 2


async def test_a_folder_that_cannot_serve_is_an_error_before_the_job_starts(train, tmp_path):
    (file := tmp_path / "model.pt").touch()
    assert "model.pt cannot hold checkpoints: it is a file" in str(await train(None, checkpoint=file))
    for missing in tmp_path, tmp_path / "nothing":
        with pytest.raises(FileNotFoundError):
            aiocoll.load_checkpoint(missing)


async def test_a_checkpoint_of_another_model_is_refused(train, tmp_path):
    await train(counting(2))
    (error,) = await train(None, 1, lambda: {"count": 0, "weights": np.zeros(5)})
    assert "state['weights'] is an array float64[5] on this rank" in str(error) and str(tmp_path) in str(error)


async def test_a_later_step_is_never_replaced_nor_passed_over_by_a_newcomer(train, jobs, tmp_path):
    async def going_back(job):
        await counting(9)(job)
        job.step = 0
        await counting(2)(job)

    assert "it holds step 9, which is later" in str(await train(going_back))
    assert "job.step was set to 0, but" in str(await train(going_back)) and steps_in(tmp_path) == [9]

    entered = asyncio.Event()

    async def idle(job):
        entered.set()
        async for step in job.steps():
            async with step:
                await asyncio.sleep(0.05)

    shutil.move(tmp_path / "step-000000009.ckpt", tmp_path / "step-999999999.ckpt")
    jobs.found(idle, 1, [counter()])
    await entered.wait()
    with pytest.raises(aiocoll.CheckpointError, match="holds step 999999999, but the job"):
        await jobs.start(None, counter(), checkpoint=tmp_path)


async def filling_the_disk(folder, limits_size):
    async def fill(job):
        if job.step == 3 and limits_size:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        elif job.step == 3:
            subprocess.run(["dd", "if=/dev/zero", f"of={folder.parent / 'filler'}"], capture_output=True)

    async with aiocoll.elastic(counter(), checkpoint=folder, checkpoint_every=1) as job:
        await counting(6, fill)(job)


@pytest.mark.parametrize("limits_size", [True, False], ids=["a quota", "a full file system"])
async def test_a_full_disk_stops_no_step_loses_nothing_and_is_raised_at_the_end(limits_size, tmp_path):
    if not limits_size and subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]).returncode:
        pytest.skip("mounting needs root")
    try:
        for error in await run_forked(filling_the_disk, folder := tmp_path / "run", limits_size, size=2):
            assert isinstance(error, aiocoll.CheckpointError) and "step 6 could not be saved" in str(error)
        assert steps_in(folder) == [1, 2] and aiocoll.load_checkpoint(folder)[1]["count"] == 2
    finally:
        if not limits_size:
            subprocess.run(["umount", tmp_path], check=True)


async def test_a_save_leaves_the_loop_free_and_cancelling_it_leaves_no_torn_file(train, tmp_path, monkeypatch):
    loop, began, cancelled, ended = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event(), asyncio.Event()
    stream_out = Writer._stream_out

    def held(*args):
        loop.call_soon_threadsafe(began.set)
        asyncio.run_coroutine_threadsafe(cancelled.wait(), loop).result()
        try:
            return stream_out(*args)
        finally:
            loop.call_soon_threadsafe(ended.set)

    async def run(job):
        with monkeypatch.context() as patch:
            patch.setattr(Writer, "_stream_out", held)
            saving = asyncio.create_task(job.save())
            await began.wait()
        saving.cancel()
        await asyncio.wait([saving])
        cancelled.set()
        await ended.wait()
        assert not os.listdir(tmp_path)
        return await counting(1)(job)

    assert await train(run, 1) == [(0, 1)] and steps_in(tmp_path) == [1]


async def test_the_file_is_as_the_manual_says(train, tmp_path):
    await train(counting(3))
    data = (tmp_path / "step-000000003.ckpt").read_bytes()
    magic, version, flags, step, _, length = struct.unpack_from(">8sIIQQQ", data)
    assert (magic, version, flags, step, len(data)) == (b"AIOCOLLC", 1, 1, 3, 64 + length + 8)
    assert data[-8:] == xxhash.xxh3_64_digest(data[:-8])


def stored_state():
    """As it was built by the program that saved checkpoints_v1/, which then took two `stored_steps`."""
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)}
    return state | {"data": np.random.default_rng(0), "table": np.zeros((2, 3), np.int16).T, "notes": []}


async def stored_steps(job, count):
    import torch

    async for step in job.steps(count):
        async with step:
            job.state["model"](torch.eye(2)).sum().backward()
        job.state["optimizer"].step()
        job.state["table"] += np.arange(2, dtype=np.int16)
        job.state["notes"].append((step.number, 2**70, "é", int(job.state["data"].integers(100))))
    return job.state["model"][0].bias.tolist(), job.state["table"].tolist(), job.state["notes"]


def test_a_whole_checkpoint_that_needs_a_missing_library_is_not_to_be_moved_away(tmp_path):
    for name in "step-000000001.ckpt", "step-000000002.ckpt":
        shutil.copy(Path(__file__).with_name("checkpoints_v1") / "step-000000002.ckpt", tmp_path / name)
    program = "import sys, aiocoll; sys.modules['torch'] = None; aiocoll.load_checkpoint(sys.argv[1])"
    errors = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True).stderr
    assert errors.endswith("2.ckpt cannot be used: the state needs torch, which cannot be imported here.\n")


def test_a_checkpoint_of_format_1_keeps_the_values_that_msgpack_lacks():
    step, state = aiocoll.load_checkpoint(Path(__file__).with_name("checkpoint_v1_rare_values.ckpt"))
    table = state.pop("table")
    assert step == 1 and table["\udc81"].tolist() == [0, 1, 2]
    assert state == {
        "big": [2**64, -(2**63) - 1, 10**100],
        "text": ["\ud800", "é\udcff" * 200],
        "key\udc80": {2**70: b"\xed\xa0\x80"},
        "plain": (None, True, -1.5, "é"),
    }


async def test_a_checkpoint_of_format_1_still_resumes(train, tmp_path):
    pytest.importorskip("torch")
    shutil.copytree(Path(__file__).with_name("checkpoints_v1"), stored := tmp_path / "stored")
    assert aiocoll.load_checkpoint(stored)[1]["notes"] == [(0, 2**70, "é", 85), (1, 2**70, "é", 63)]
    resumed, whole = [
        await train(lambda job: stored_steps(job, 3), 1, stored_state, checkpoint=folder)
        for folder in (stored, tmp_path / "new")
    ]
    assert resumed == whole and whole[0][0] == [-15.5, -15.5]
