"""What a job's state may hold, and how the job undoes, compares and mends it."""

import asyncio
import collections
import random

import numpy as np
import pytest
from elastic.values import Box, Pair

import aiocoll

LARGE = 1 << 15


def build():
    zeros = np.zeros(2)
    plain = {"count": 0, "best": None, "history": [], "seen": set(), "tally": collections.Counter()}
    return plain | {"w": zeros, "first": zeros, "pair": Pair(0, np.zeros(1)), "recent": collections.deque(maxlen=2)}


def change(state):
    state["count"] += 1
    state["w"] = state["w"] + 1
    state["best"] = {"at": (state["count"], "steps"), "w": state["w"].copy()}
    state["history"].append(state["count"] / 2)
    state["seen"].add(str(state["count"]))
    state["tally"][state["count"] % 2] += 1
    state["pair"] = Pair(state["pair"].count + 1, np.append(state["pair"].array, 1))
    state["recent"].append(np.full(1, state["count"]))
    state[f"key {state['count'] % 3}"] = state.pop(f"key {(state['count'] - 1) % 3}", 0) + 1


def shown(state):
    return {key: repr(sorted(value) if type(value) is set else value) for key, value in state.items()}


def after(steps):
    state = build()
    for _ in range(steps):
        change(state)
    return shown(state)


async def test_plain_and_replaced_values_reach_a_newcomer(jobs):
    stepped = asyncio.Event()

    async def run(job):
        history = job.state["history"]
        async for step in job.steps():
            async with step as group:
                if step.number > 3:
                    stepped.set()
                await asyncio.sleep(0.001)
            change(job.state)
            if group.size == 2:
                assert history is job.state["history"]
                return job.step, shown(job.state)

    (member,) = jobs.found(run, 1, [build()])
    await stepped.wait()
    for steps, state in await asyncio.gather(member, jobs.start(run, build())):
        assert state == after(steps)


@pytest.mark.parametrize("where", ["before the block", "in it", "after it"])
async def test_what_a_failed_attempt_has_changed_is_put_back(where, jobs, caplog):
    async def run(job):
        attempts = 0
        async for step in job.steps(3):
            for place in "before the block", "in it", "after it":
                if place == "in it":
                    async with step as group:
                        touch(job.state, where == place)
                        if (attempts := attempts + 1) == 2:
                            group.abort()
                        await group.barrier()
                else:
                    touch(job.state, where == place)
        return job.state.pop("box").contents, shown(job.state)

    def touch(state, now):
        if now:
            change(state)
            state["box"].contents.append(np.ones(1))
            state["box"].contents[0] += 1

    ends = await jobs.run(run, 2, [build() | {"box": Box([])} for _ in range(2)])
    assert ends == [([4, 1, 1], after(3))] * 2
    assert ("so the change to state[" in caplog.text) == (where == "after it")


async def test_a_change_that_answers_an_error_of_the_programs_own_stays(jobs):
    async def run(job):
        async for step in job.steps(1):
            try:
                async with step:
                    if job.state["rate"] > 0.25:
                        raise FloatingPointError
            except FloatingPointError:
                job.state["rate"] /= 2
        return job.state["rate"]

    assert await jobs.run(run, 2, [{"rate": 1.0}, {"rate": 1.0}]) == [0.25] * 2


def writing_large_arrays(fails_at, writers, sparsely=False):
    async def run(job):
        attempts = 0
        async for step in job.steps(3):
            async with step as group:
                if attempts != fails_at or group.rank in writers:
                    table = job.state["table"]
                    (table if isinstance(table, np.ndarray) else table.data)[1 : 2 if sparsely else None] += 1
                if (attempts := attempts + 1) == fails_at + 1:
                    group.abort()
                await group.barrier()
        return job.state["table"][1].item()

    return run


def tables(library):
    return [{"table": pytest.importorskip(library).zeros(LARGE)} for _ in range(2)]


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("sparsely", [False, True])
@pytest.mark.parametrize(("fails_at", "writers"), [(1, [0, 1]), (0, [0])], ids=["from a copy", "from another rank"])
async def test_a_large_array_that_a_failed_attempt_has_written_is_put_back(library, sparsely, fails_at, writers, jobs):
    assert await jobs.run(writing_large_arrays(fails_at, writers, sparsely), 2, tables(library)) == [3, 3]


@pytest.mark.parametrize("library", ["numpy", "torch"])
async def test_one_that_cannot_be_put_back_is_named(library, jobs):
    for error in await jobs.run(writing_large_arrays(0, [0, 1]), 2, tables(library)):
        assert isinstance(error, aiocoll.DivergedError) and (error.path, error.ranks) == ("state['table']", [0, 1])


def drifting(by, count=2):
    async def run(job):
        async for step in job.steps(count):
            async with step as group:
                await asyncio.sleep(0.001)
            if group.rank == 0 and step.number == 1:
                by(job.state)
        return job.state

    return run


def models():
    return [{"w": np.array([1, np.inf, np.nan, 1e-9], np.float32), "n": 1, "box": Box(0.1)} for _ in range(3)]


async def test_a_difference_of_rounding_is_mended_in_silence(jobs, caplog):
    def by(state):
        state["w"][[0, 3]] += 2e-7
        state["box"].contents = np.nextafter(0.1, 1).item()

    for state in await jobs.run(drifting(by), 3, models()):
        assert state["w"].tobytes() == models()[0]["w"].tobytes() and state["box"].contents == 0.1
    assert not caplog.records


@pytest.mark.parametrize("count", [2, None], ids=["at the end", "now and then"])
@pytest.mark.parametrize(
    ("by", "path"),
    [
        (lambda state: state["w"].put(0, 1.001), "state['w']"),
        (lambda state: state["w"].put(0, np.nan), "state['w']"),
        (lambda state: state.update(n=2), "state['n']"),
        (lambda state: state.update(more=0), "state['more']"),
        (lambda state: setattr(state["box"], "contents", 0.2), "state['box']['contents']"),
    ],
)
async def test_any_other_difference_is_an_error_on_every_rank(by, path, count, jobs):
    for error in await jobs.run(drifting(by, count), 3, models()):
        assert isinstance(error, aiocoll.DivergedError) and (error.path, error.ranks) == (path, [0])


async def test_a_loop_that_is_left_by_break_is_compared_too(jobs):
    async def run(job):
        async for step in job.steps():
            async with step as group:
                pass
            job.state["n"] += group.rank
            break

    assert [error.path for error in await jobs.run(run, 2, models())] == ["state['n']"] * 2


async def test_what_one_rank_does_to_the_state_after_the_last_loop_is_its_own_business(jobs, tmp_path):
    async def run(job):
        await drifting(id)(job)
        job.state["n"] += job.group.rank == 0

    assert await jobs.run(run, 2, models(), checkpoint=tmp_path) == [None] * 2
    assert aiocoll.load_checkpoint(tmp_path)[1]["n"] == 1


async def test_an_object_that_has_the_jobs_state_already_is_not_loaded(jobs):
    states = [{"same": Box([1]), "other": Box(rank)} for rank in range(2)]
    await jobs.run(drifting(id), 2, states)
    assert [(state["same"].loads, state["other"].loads) for state in states] == [(0, 0), (0, 1)]


async def test_an_optimizer_keeps_the_dtype_of_its_moments(jobs):
    torch = pytest.importorskip("torch")
    optimizers = [torch.optim.SGD([torch.zeros(2, dtype=torch.bfloat16)]) for _ in range(2)]
    optimizers[0].state[optimizers[0].param_groups[0]["params"][0]]["master"] = moment = torch.tensor([1.001, 2])
    await jobs.run(drifting(id), 2, [{"optimizer": each} for each in optimizers])
    torch.testing.assert_close(optimizers[1].state_dict()["state"], {0: {"master": moment}}, rtol=0, atol=0)


async def test_the_modules_of_random_numbers_may_be_in_the_state(jobs):
    async def run(job):
        seen = []
        async for step in job.steps(1):
            async with step as group:
                seen.append((random.random(), np.random.randn()))
                if len(seen) == 1:
                    group.abort()
        return len(seen), len(set(seen))

    assert await jobs.run(run, 1, [{"python": random, "numpy": np.random}]) == [(2, 1)]


@pytest.mark.parametrize("name", ["layers", "count", "box", "state"])
async def test_a_name_that_has_parted_from_the_state_is_named_at_a_save(name, jobs, tmp_path):
    layers, count, box = [np.zeros(2)], 0, Box(0)
    state = {"weights": layers, "count": count, "box": box}
    with pytest.raises(aiocoll.CheckpointError, match=f"`{name}` has been given a new value"):
        async with aiocoll.elastic(state, checkpoint=tmp_path, init_method=jobs.address, rank=0, world_size=1) as job:
            async for step in job.steps(2):
                async with step:
                    pass
                layers = [each + 1 for each in layers] if name == "layers" else layers
                count += name == "count"
                box = Box(1) if name == "box" else box
                state = {**state, "count": job.step} if name == "state" else state
    assert not list(tmp_path.iterdir())


async def test_a_name_that_holds_a_working_copy_is_no_error(jobs, tmp_path):
    w = np.zeros(2)
    async with aiocoll.elastic({"w": w}, checkpoint=tmp_path, init_method=jobs.address, rank=0, world_size=1) as job:
        async for step in job.steps(2):
            async with step:
                w = job.state["w"] + 2
            job.state["w"] += w / 2
    assert aiocoll.load_checkpoint(tmp_path)[1]["w"].tolist() == [2.5, 2.5]


async def test_a_newcomer_whose_loop_ends_at_another_step_is_told(jobs):
    stepped, told = asyncio.Event(), asyncio.Event()

    async def run(job):
        async for step in job.steps(job.step + 10**9):
            async with step:
                await asyncio.sleep(0.001)
            stepped.set()
            if told.is_set():
                return

    (member,) = jobs.found(run, 1)
    await stepped.wait()
    with pytest.raises(RuntimeError, match=r"but the job is in job.steps\(1000000000\)"):
        await jobs.start(run)
    told.set()
    await member


@pytest.mark.parametrize("where", ["in the block", "after it, committed or not"])
async def test_an_optimizer_that_steps_in_a_failed_attempt_is_undone_from_the_first(where, jobs):
    torch = pytest.importorskip("torch")

    async def run(job):
        attempts, (table,) = 0, job.state["optimizer"].param_groups[0]["params"]
        async for step in job.steps(3):
            async with step as group:
                if where == "in the block":
                    apply(job.state["optimizer"], table)
                if (attempts := attempts + 1) % 2:
                    group.abort()
                await group.barrier()
            if where != "in the block":
                apply(job.state["optimizer"], table)
        return table[1].item()

    def apply(optimizer, table):
        table.grad = torch.zeros_like(table).index_fill_(0, torch.tensor(1), -1)
        optimizer.step()

    states = [each | {"optimizer": torch.optim.SGD([each["table"]], 1.0, fused=True)} for each in tables("torch")]
    assert await jobs.run(run, 2, states) == [3, 3]


async def test_a_loop_with_the_last_ones_count_is_an_error(jobs):
    async def run(job):
        for _ in range(2):
            await drifting(id)(job)

    assert "job.steps(2) has no step" in str(await jobs.run(run, 1))


async def test_newcomers_get_in_where_each_loop_has_one_step(jobs):
    stepped = asyncio.Event()

    async def run(job):
        while job.group.size == 1 or not job.state.get("met"):
            async for step in job.steps(job.step + 1):
                async with step as group:
                    stepped.set()
                job.state["met"] = group.size == 2

    (member,) = jobs.found(run, 1)
    await stepped.wait()
    await asyncio.gather(member, jobs.start(run))


@pytest.mark.parametrize("kind", [list, np.array, lambda order: [np.full(3, each / 7) for each in order]])
@pytest.mark.parametrize("differs", [False, True])
async def test_ranks_that_share_different_batches_are_told(kind, differs, jobs):
    async def run(job):
        async for step in job.steps(3):
            async with step as group:
                order = np.random.default_rng([step.number, differs and group.rank == 2]).permutation(50)
                step.share(kind(order.tolist()))
                step.share(np.linspace(0, 1, 99) + 1e-7 * group.rank)

    for end in await jobs.run(run, 3):
        assert (end.path, end.ranks) == ("step.share()", [2]) if differs else end is None


async def test_inputs_and_targets_are_shared_alike_and_samples_are_not_cut(jobs):
    x, y = np.zeros((4, 3)), np.zeros(4, int)

    async def run(job):
        async for step in job.steps(1):
            async with step:
                with pytest.raises(ValueError, match="two samples, or a batch's inputs and targets"):
                    step.share([x, x[:, :1]])
                return [[part.shape for part in step.share(batch)] for batch in ([x, y], Pair(x, x), [x, x])]

    assert await jobs.run(run, 2) == [[[(2, 3), (2,)], [(2, 3), (2, 3)], [(4, 3)]]] * 2


async def test_shares_are_slices_that_cover_the_batch(jobs):
    async def run(job):
        async for step in job.steps(1):
            async with step:
                for bad, error in (iter([1]), TypeError), ("text", TypeError), ({"x": [1], "y": []}, ValueError):
                    with pytest.raises(error, match="share"):
                        step.share(bad)
                return step.share(range(7)), step.share({"x": [5], "y": (6,)})

    empty = {"x": [], "y": ()}
    assert await jobs.run(run, 3) == [(range(3), {"x": [5], "y": (6,)}), (range(3, 5), empty), (range(5, 7), empty)]
