"""Programs as people write them before they have read any rule. Each gives the right result, or says why not."""

import asyncio
import json
import logging
import os
import signal

import hosts as namespaces
import numpy as np
import pytest
from elastic.forked import Cluster, founder, outcomes, run, run_with_replacement, say
from processes import after_all_are_ready, die, finish, freeze, line, scripts

import aiocoll

torch = pytest.importorskip("torch")
from aiocoll.torch import average_gradients  # noqa: E402

LARGE = 1 << 15  # elements, from which the job watches an array and no longer copies it
SIZES = pytest.mark.parametrize("size", [1, LARGE], ids=["small", "large"])


def die_at(step, number):
    if (founder(), step.number) == (2, number):
        die()


def weight_and_optimizer(size=1):
    weight = torch.nn.Parameter(torch.zeros(size, dtype=torch.float64))
    return weight, torch.optim.SGD([weight], lr=1.0)


async def handling_items():
    async with aiocoll.elastic({}) as job:
        async for step in job.steps(2):
            async with step as group:
                await group.barrier()
                if (step.number, group.size) == (1, 3):
                    await after_all_are_ready(group, 2, die)
                mine = [(step.number, item) for item in range(6)][group.rank :: group.size]
            if step.committed:
                say(mine)


async def test_a_step_whose_rank_dies_after_its_last_collective_comes_again():
    async with Cluster() as cluster:
        assert await outcomes(cluster.found(3, handling_items)) == [None, None, "killed"]
    handled = sorted(item for rank in cluster.ranks for items in rank.said for item in items)
    assert handled == [(step, item) for step in range(2) for item in range(6)]


CUT_OFF = """
    import json, logging
    logging.disable(logging.ERROR)

    async def main():
        total = np.zeros(1)
        try:
            async with aiocoll.elastic({"total": total}, peer_timeout=1) as job:
                async for step in job.steps(1):
                    async with step as group:
                        update = await group.all_reduce(np.ones(1))
                        if group.size == 3:
                            print("summed")
                            await asyncio.to_thread(input)
                    if step.committed:
                        total += update
            print(json.dumps([job.group.rank, total[0]]))
        except aiocoll.PeerLostError as error:
            print(json.dumps(error.ranks))
    asyncio.run(main())
"""


@pytest.mark.skipif(not namespaces.available(), reason="network namespaces need root and iproute2")
async def test_only_the_majority_finishes_when_rank_0_is_cut_off_in_the_last_step():
    with namespaces.Hosts(3) as hosts:
        options = {"MASTER_ADDR": hosts.address(0), "AIOCOLL_TOKEN": "secret"}
        async with scripts(CUT_OFF, 3, 29500, wrap=hosts.command, **options) as ranks:
            assert [await line(rank) for rank in ranks] == ["summed"] * 3
            hosts.cut(0)
            for rank in ranks:
                rank.stdin.write(b"\n")
            assert [json.loads(await finish(rank)) for rank in ranks] == [[1, 2], [0, 2], [1, 2]]


async def zeroing_late(size, every, set_to_none, death):
    weight, optimizer = weight_and_optimizer(size)
    async with aiocoll.elastic({"weight": weight}) as job, average_gradients(job, [weight]) as gradients:
        async for step in job.steps(4):
            async with step as group:
                (-weight).sum().backward()
                await gradients.wait()
                die_at(step, death)
                await group.barrier()
            if step.committed and job.step % every == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
    return weight.unique().tolist()


@SIZES
@pytest.mark.parametrize(("every", "set_to_none", "death"), [(1, True, 2), (1, False, 2), (2, True, 1), (2, False, 2)])
async def test_a_failed_attempt_leaves_nothing_in_the_gradients(size, every, set_to_none, death):
    assert await run(zeroing_late, size, every, set_to_none, death) == [[4], [4], "killed"]


async def never_zeroing(size):
    weight, optimizer = weight_and_optimizer(size)
    async with aiocoll.elastic({"w": weight}, min_size=3) as job, average_gradients(job, [weight]) as gradients:
        async for step in job.steps(3):
            async with step:
                die_at(step, 1)
                (-weight).sum().backward()
                await gradients.wait()
            if step.committed:
                optimizer.step()
    return weight.unique().tolist()


@SIZES
async def test_gradients_that_outlive_the_optimizers_step_are_put_back_and_given_to_a_newcomer(size):
    assert await run_with_replacement(never_zeroing, size) == [[1 + 2 + 3]] * 3


def generators():
    torch.manual_seed(0)
    np.random.seed(0)
    own = {"numpy": np.random.default_rng(0), "torch": torch.Generator().manual_seed(0)}

    def draw():
        return (
            own["numpy"].random(),
            torch.rand((), generator=own["torch"]).item(),
            torch.rand(()).item(),
            np.random.rand(),
        )

    return own, draw


async def drawing():
    (state, draw), batches = generators(), []
    async with aiocoll.elastic(state) as job:
        async for step in job.steps(3):
            async with step as group:
                die_at(step, 1)
                if group.rank:  # and so draws nothing in the step that fails
                    await group.broadcast_object(None, group.size - 1)
                batch = draw()
                if not group.rank:
                    await group.broadcast_object(None, group.size - 1)
                await group.barrier()
            if step.committed:
                batches.append(batch)
    return batches


async def test_a_failed_attempt_draws_nothing_from_the_generators():
    _, draw = generators()
    assert await run(drawing) == [*[[draw() for _ in range(3)]] * 2, "killed"]


async def scaling(in_state):
    (weight, optimizer), scaler = weight_and_optimizer(), torch.amp.GradScaler("cpu", growth_interval=2)
    state = {"weight": weight} | ({"scaler": scaler} if in_state else {})
    async with aiocoll.elastic(state) as job, average_gradients(job, [weight]) as gradients:
        async for step in job.steps(4):
            async with step as group:
                optimizer.zero_grad()
                scaler.scale(-3 * weight.sum()).backward()
                await gradients.wait()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_value_([weight], 2)
                if (step.number, group.size) == (1, 3):
                    await after_all_are_ready(group, 2, die)
                await group.barrier()
            if step.committed:
                scaler.step(optimizer)
                scaler.update()
    return weight.item(), scaler.get_scale()


@pytest.mark.parametrize("in_state", [True, False])
async def test_a_scaler_forgets_that_a_failed_attempt_has_unscaled(in_state):
    assert await run(scaling, in_state) == [(8, 2**18), (8, 2**18), "killed"]


async def normalising():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    async with aiocoll.elastic({"model": model}) as job, average_gradients(job, model.parameters()) as gradients:
        async for step in job.steps(3):
            async with step as group:
                model(torch.arange(8.0).view(4, 2) + 10 * group.rank).sum().backward()
                await gradients.wait()
            say(model[0].running_mean.tolist())


async def test_batch_normalisation_keeps_rank_0s_statistics_on_every_rank():
    async with Cluster() as cluster:
        assert await outcomes(cluster.found(3, normalising)) == [None] * 3
    for rank in cluster.ranks:
        np.testing.assert_allclose(rank.said, [np.array([3, 4]) * (1 - 0.9**steps) for steps in (1, 2, 3)], rtol=1e-6)


async def in_epochs(death):
    weight, optimizer = weight_and_optimizer()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    async with aiocoll.elastic({"weight": weight, "optimizer": optimizer, "scheduler": scheduler}, min_size=3) as job:
        for epoch in range(4):
            async for step in job.steps(2 * (epoch + 1)):
                async with step as group:
                    die_at(step, death)
                    weight.grad = await group.all_reduce(-torch.ones_like(weight), "avg")
                if step.committed:
                    optimizer.step()
            scheduler.step()
    return weight.item(), scheduler.get_last_lr()


@pytest.mark.parametrize("death", [4, 5, 7])
async def test_a_newcomer_that_runs_the_ends_of_past_epochs_gets_the_state_after_that(death):
    assert await run_with_replacement(in_epochs, death) == [(3.75, [0.0625])] * 3


async def setting_the_rate():
    weight, optimizer = weight_and_optimizer()
    settings = optimizer.param_groups[0]
    settings["momentum"] = 0.5 * bool(founder())  # so that there is something to load
    async with aiocoll.elastic({"weight": weight, "optimizer": optimizer}) as job:
        async for step in job.steps(10):
            async with step:
                weight.grad = -torch.ones_like(weight)
            if step.committed:
                settings["lr"] = 0.25
                optimizer.step()
    return weight.item()


async def test_param_groups_that_were_kept_from_before_the_job_still_set_the_rate():
    assert await run(setting_the_rate) == [2.5] * 3


async def rebinding(in_state):
    w = np.zeros(1)
    async with aiocoll.elastic({"w": w}, min_size=3 if in_state else 2) as job:
        async for step in job.steps(10 if in_state else None):
            async with step as group:
                die_at(step, 4)
                g = await group.all_reduce(np.full(1, 3.0), "avg")
            if step.committed and in_state:
                job.state["w"] = job.state["w"] + g
            elif step.committed:
                w = w + g
                if founder() is None:
                    return w
    return job.state["w"].item()


async def test_a_name_that_has_parted_from_the_state_is_named_when_a_newcomer_comes():
    async with Cluster() as cluster:
        await cluster.found(3, rebinding, False)[2].outcome()
        error = await cluster.start(rebinding, False).outcome()
    assert isinstance(error, aiocoll.Error) and "`w` has been given a new value, but state['w']" in str(error)


async def test_a_value_that_is_replaced_in_the_state_reaches_a_newcomer():
    assert await run_with_replacement(rebinding, True) == [30] * 3


async def loading_on_rank_0():
    weights = np.zeros(1)
    async with aiocoll.elastic({"weights": weights}) as job:
        if job.group.rank == 0:
            weights[:] = 500
        async for step in job.steps(10):
            async with step:
                say(step.number)
            weights += 3
    return weights


async def test_weights_that_one_rank_loads_inside_the_job_are_an_error_before_the_first_step():
    async with Cluster() as cluster:
        for error in await outcomes(cluster.found(3, loading_on_rank_0)):
            assert type(error).__name__ == "DivergedError" and (error.path, error.ranks) == ("state['weights']", [0])
    assert not any(rank.said for rank in cluster.ranks)


async def touching_too_early(how):
    weight, optimizer = weight_and_optimizer()
    async with aiocoll.elastic({"weight": weight}) as job, average_gradients(job, [weight]) as gradients:
        async for step in job.steps(2):
            async with step as group:
                optimizer.zero_grad(set_to_none=False)
                kept = weight.grad
                (weight * 100**group.rank).sum().backward()
                match how:
                    case "clip":
                        torch.nn.utils.clip_grad_value_([weight], 1)
                    case "step":
                        optimizer.step()
                    case "drop":
                        optimizer.zero_grad()
                    case "through an alias" if kept is not None:
                        kept.clamp_(-1, 1)
                await gradients.wait()


@pytest.mark.parametrize("how", ["clip", "step", "drop", "through an alias"])
async def test_touching_a_gradient_in_flight_is_an_error_that_names_wait(how):
    for error in await run(touching_too_early, how):
        assert isinstance(error, RuntimeError) and "wait()" in str(error)


async def unseeded():
    model = torch.nn.Linear(1, 1)
    first, optimizer = model.weight.item(), torch.optim.SGD(model.parameters(), lr=0.25)
    async with aiocoll.init() as group, average_gradients(group, model.parameters()) as gradients:
        start = model.weight.item()
        for _ in range(30):
            optimizer.zero_grad()
            (model(torch.ones(1)) - 3).square().backward()
            await gradients.wait()
            optimizer.step()
    return first, start, model(torch.ones(1)).item()


async def test_unseeded_models_start_from_rank_0s():
    firsts, starts, ends = zip(*await run(unseeded), strict=True)
    assert len(set(firsts)) == 3 and starts == firsts[:1] * 3 and ends == pytest.approx([3] * 3)


def gradient_of(model, batch):
    model.zero_grad()
    model(batch).square().mean().backward()
    return model.weight.grad.tolist()


def linear_and_batches():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 1).double(), [torch.randn(rows, 8).double() for rows in (24, 3, 1, 24)]


async def sharing(skips):
    (model, batches), found = linear_and_batches(), []
    async with aiocoll.elastic({"model": model}) as job, average_gradients(job, model) as gradients:
        async for step in job.steps(len(batches)):
            async with step as group:
                if len(mine := step.share(batches[step.number])) or not skips:
                    model.zero_grad()
                    model(mine).square().mean().backward()
                    await gradients.wait()
                rows = await group.all_reduce(np.array(len(mine)))
            assert step.committed and rows == len(batches[step.number])
            found.append(model.weight.grad.tolist())
    return found


@pytest.mark.parametrize("skips", [False, True], ids=["with backward() on nothing", "with none"])
async def test_unequal_and_empty_shares_give_the_batchs_own_gradient(skips):
    model, batches = linear_and_batches()
    for found in await run(sharing, skips, size=5):
        np.testing.assert_allclose(found, [gradient_of(model, batch) for batch in batches], rtol=1e-12)


async def running_dry(ends_its_loop):
    (weight, optimizer), data = weight_and_optimizer(), [1.0 + founder()] * (2 if founder() == 2 else 3)
    async with aiocoll.elastic({"weight": weight}) as job, average_gradients(job, [weight]) as gradients:
        async for step in job.steps(len(data) if ends_its_loop else 3):
            async with step:
                if step.number < len(data):
                    optimizer.zero_grad()
                    (-weight * data[step.number]).sum().backward()
                    await gradients.wait()
            assert step.committed
            optimizer.step()
    return weight.item(), job.step


@pytest.mark.parametrize("ends_its_loop", [False, True])
async def test_a_rank_that_runs_out_of_data_a_step_early_has_an_empty_share(ends_its_loop):
    assert await run(running_dry, ends_its_loop) == [(2 + 2 + 1.5, 3)] * 3


async def loading_and_dying(dies):
    weights = np.zeros(1)
    async with aiocoll.elastic({"weights": weights}) as job:
        await job.group.barrier()
        if founder() == (0 if dies else 1):
            weights[:] = job.step = 900
        if dies:
            await after_all_are_ready(job.group, 0, die)
        async for step in job.steps(902):
            async with step:
                say(step.number)
            weights += 1
    return weights.item()


async def test_a_step_that_one_rank_sets_counts_with_that_ranks_state():
    async with Cluster() as cluster:
        assert await outcomes(cluster.found(3, loading_and_dying, False)) == [902] * 3
    assert [rank.said for rank in cluster.ranks] == [[900, 901]] * 3


async def test_if_that_rank_dies_the_others_do_not_start_from_step_0():
    _, *errors = await run(loading_and_dying, True)
    assert all(isinstance(error, aiocoll.Error) and "had step 900 have gone" in str(error) for error in errors)


async def saving(folders, count, every=None, fault=None):
    weights, first = np.zeros(1), None
    options = {"checkpoint": folders[founder() % len(folders)], "checkpoint_every": every, "peer_timeout": 1}
    async with aiocoll.elastic({"weights": weights}, **options) as job:
        async for step in job.steps(count):
            async with step:
                first = step.number if first is None else first
            if step.committed:
                weights += 1
                if fault and (founder(), job.step) == (0, 100):
                    fault()
                if fault and job.step == 101:
                    say(aiocoll.load_checkpoint(options["checkpoint"])[0])
    return first, weights.item()


async def test_a_checkpoint_on_one_ranks_disk_alone_is_resumed_from(tmp_path):
    folders = [tmp_path / str(rank) for rank in range(3)]
    assert await run(saving, folders[1:2], 900, size=1) == [(0, 900)]
    assert await run(saving, folders, 902) == [(900, 902)] * 3
    assert [aiocoll.load_checkpoint(folder)[0] for folder in folders] == [902] * 3


async def test_a_rank_0_that_dies_between_a_commit_and_the_save_costs_no_checkpoint(tmp_path):
    async with Cluster() as cluster:
        assert await outcomes(cluster.found(3, saving, [tmp_path], 150, 100, die)) == ["killed", (0, 150), (0, 150)]
    assert cluster.ranks[1].said == [100]


async def test_a_rank_0_that_is_left_out_and_wakes_replaces_no_later_checkpoint(tmp_path):
    async with Cluster() as cluster:
        sleeper, *others = cluster.found(3, saving, [tmp_path], 1000, 100, freeze)
        assert await outcomes(others) == [(0, 1000)] * 2
        sleeper.signal(signal.SIGCONT)
        assert isinstance(await sleeper.outcome(), aiocoll.PeerLostError)
    assert sorted(os.listdir(tmp_path)) == ["step-000000900.ckpt", "step-000001000.ckpt"]
    assert aiocoll.load_checkpoint(tmp_path) == (1000, {"weights": [1000]})


async def leaving_early(last_step):
    epochs = []
    async with aiocoll.elastic({}) as job:
        for epoch in range(10):
            async for step in job.steps(3 * (epoch + 1)):
                async with step:
                    if (founder(), step.number) == (2, last_step):
                        job.leave()
            epochs.append(epoch)
    return len(epochs), job.step, getattr(job, "left", None)


@pytest.mark.parametrize("last_step", [1, 2])
async def test_leaving_in_the_first_epoch_stops_the_loop_of_epochs(last_step):
    assert await run(leaving_early, last_step) == [(10, 30, False), (10, 30, False), (1, last_step + 1, True)]


async def beside_a_dying_replacement():
    """Ends three steps after the first that a replacement has failed."""
    logging.disable(logging.WARNING)
    async with aiocoll.elastic({}) as job:
        first_failed = None
        async for step in job.steps():
            async with step as group:
                if founder() is None:
                    die()
                say(step.number)
                await asyncio.sleep(0.5)  # a step is longer than a replacement takes to start
                await group.barrier()
            if first_failed is None and not step.committed:
                first_failed = step.number
            if first_failed is not None and job.step == first_failed + 3:
                break
    return job.step - first_failed


async def test_replacements_that_die_in_their_first_step_do_not_keep_the_others_from_theirs():
    async with Cluster() as cluster:
        healthy = cluster.found(2, beside_a_dying_replacement)
        await healthy[0].hear()
        while not healthy[0].ended and len(cluster.ranks) < 20:
            replacement = cluster.start(beside_a_dying_replacement)
            await cluster.until(lambda last=replacement: last.ended or healthy[0].ended)
        assert healthy[0].ended and await outcomes(healthy) == [3, 3]
        assert len(healthy[0].said) > 3


async def until_size(job, size):
    async for step in job.steps():
        async with step as group:
            await asyncio.sleep(0.005)
        if group.size == size:
            return


@pytest.mark.parametrize("change", ["a newcomer comes", "a rank leaves"])
async def test_sends_that_have_succeeded_outlast_a_change_of_members(change, transport, jobs):
    sent, size = asyncio.Event(), 3 if "newcomer" in change else 2
    messages = [np.full(number * 50, number) for number in range(40)]

    async def main(job):
        own = job.group.members[job.group.rank].id
        if size == 2 and own == 0:  # so that the others' ranks change
            await sent.wait()
            job.leave()
        elif own == 3 - size:
            for message in messages:
                await job.group.send_state(message, job.group.rank + 1, tag=5)
            await job.group.send(np.arange(3), job.group.rank + 1)
            sent.set()
        await until_size(job, size)
        if own == 4 - size:
            assert await job.group.probe(5, timeout=5) == 0
            assert (await job.group.recv(np.zeros(3, int), 0, timeout=5)).tolist() == [0, 1, 2]
            return [(await job.group.recv_state(0, 5, timeout=5)).tolist() for _ in messages]

    tasks = jobs.found(main, 5 - size, transport=transport)
    await sent.wait()
    tasks += [jobs.start(main, transport=transport)] if size == 3 else []
    assert (await asyncio.gather(*tasks))[4 - size] == [message.tolist() for message in messages]


async def test_a_leavers_messages_may_still_be_received_and_those_that_are_not_are_logged(jobs, caplog):
    async def main(job):
        if job.group.rank:
            for number in range(5):
                await job.group.send_object(number, 0)
            job.leave()
            return await until_size(job, 1)

        async def listen(group):
            return [await asyncio.sleep(0.01, await group.recv_object(1)) for _ in range(3)]

        listener = asyncio.create_task(listen(job.group))
        await until_size(job, 1)
        return await listener

    assert await jobs.run(main, 2) == [[0, 1, 2], None] and "2 messages are lost: rank 1 left" in caplog.text


async def test_a_pending_receive_hears_at_once_that_its_group_is_replaced(jobs):
    posted = asyncio.Event()

    async def main(job):
        group = job.group
        receive = group.recv_object(1 - group.rank)
        posted.set()
        await until_size(job, 3)
        error = receive.done() and receive.exception()
        receive.cancel()
        return error

    tasks = jobs.found(main, 2)
    await posted.wait()
    jobs.start(lambda job: until_size(job, 3))
    for error in await asyncio.gather(*tasks):
        assert isinstance(error, aiocoll.GroupError) and "the job has moved to a new group" in str(error)
