"""CUDA tensors: their memory outlives a call, and one that fails after its `wait()` is heard of before it is read."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from nccl.rig import another_job, held, is_stand_in

import aiocoll
from aiocoll._nccl.executor import NcclExecutor

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402

import aiocoll.torch  # noqa: E402


def ones(cupy):
    if not is_stand_in(cupy):
        return torch.ones(4, device="cuda")
    from nccl.standin_tensors import on_gpu

    return on_gpu(torch.ones(4))


async def resize(group, cupy):
    x, stream = ones(cupy), "a stream" if is_stand_in(cupy) else torch.cuda.Stream()
    if group.rank:
        await group.store.get("tried")
    work = group.all_reduce(x)
    if group.rank == 0:
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(0)
        x.record_stream(stream)
        await group.store.set("tried", True)
    assert (await work).cpu().tolist() == [2] * 4
    address = x.data_ptr()
    if is_stand_in(cupy):
        x.untyped_storage().resize_(0)
        return (address, stream) in sys.modules["nccl.standin_tensors"].recorded
    with held(cupy, cupy.cuda.Stream.from_external(stream)):
        x.untyped_storage().resize_(0)
        return torch.empty(4, device="cuda").data_ptr() != address


async def test_a_tensor_cannot_be_resized_during_a_call_and_still_records_streams(on):
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this torch cannot lock a storage for a while")
    assert await on(resize, 2) == [True, False]


def start(group, cupy, folder):
    """Make the default group, and give a tensor whose all-reduce has been waited for. Rank 1 then dies."""
    place = {"rank": group.rank, "world_size": 2, "timeout": timedelta(seconds=60)}
    dist.init_process_group("aiocoll", f"file://{folder}/store", **place)
    with ThreadPoolExecutor() as pool:  # which is not the thread to tell
        groups, spare = [dist.group.WORLD, pool.submit(dist.new_group).result()], dist.new_group()
    for each in groups:
        dist.all_reduce(x := ones(cupy), group=each)
        assert x.cpu().tolist() == [2] * 4
    dist.barrier()
    tensors = [ones(cupy) for _ in groups]
    with held(cupy, cupy.cuda.get_current_stream()) if group.rank else contextlib.nullcontext():
        for x, each in zip(tensors, groups, strict=True):
            dist.all_reduce(x, group=each)
        spare.abort()  # which says nothing of the others
        group.blocking.barrier()
        if group.rank:
            group.blocking.recv_object(0)
            os.kill(os.getpid(), signal.SIGKILL)
    return tensors[-1]


async def save(group, cupy, folder):
    x = start(group, cupy, folder)
    try:
        group.blocking.send_object("die", 1)
        (folder / "checkpoint").write_text(str(x.cpu().tolist()))
    except RuntimeError as error:
        assert x.cpu().isnan().all()
        dist.destroy_process_group()  # with no second error, though both groups have broken
        return isinstance(error, aiocoll.PeerLostError) and error.ranks, error.__notes__
    return "saved"


async def test_the_error_is_raised_before_the_program_can_save(on, tmp_path):
    (ranks, notes), _ = await on(save, 2, tmp_path, return_exceptions=True)
    assert ranks == [1] and "whose wait() had returned" in notes[0]
    assert not (tmp_path / "checkpoint").exists()


async def test_torchs_switch_turns_that_off(on, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    assert (await on(save, 2, tmp_path, return_exceptions=True))[0] == "saved"
    assert (tmp_path / "checkpoint").read_text() == "[nan, nan, nan, nan]"


async def save_regardless(group, cupy, folder):
    """The error is raised inside a log handler, which swallows it, and which holds its lock until the GPU goes on."""

    class Loss:
        def __str__(self):
            group.blocking.send_object("die", 1)
            return str(x.cpu())

    logging.basicConfig(level=logging.INFO, force=True)
    x = start(group, cupy, folder)
    logging.info("loss %s", Loss())
    with pytest.raises(aiocoll.PeerLostError):
        await asyncio.to_thread(torch.save, x.cpu(), folder / "checkpoint")
    dist.destroy_process_group()
    torch.save(torch.ones(1), folder / "later")


async def save_early(group, cupy, folder):
    """`torch.save` is entered while the call still runs."""
    x = start(group, cupy, folder)
    with pytest.raises(aiocoll.PeerLostError):
        group.blocking.send_object("die", 1)
        torch.save(x, folder / "checkpoint")


async def save_after_recovering(group, cupy, folder):
    """As from a `finally`, or by a background saver that is behind."""
    x = start(group, cupy, folder)
    with pytest.raises(aiocoll.PeerLostError):
        group.blocking.send_object("die", 1)
        x.cpu()
    dist.destroy_process_group()
    model = torch.nn.Module()
    model.register_buffer("x", x)
    for state in {"model": model.state_dict()}, model:
        with pytest.raises(RuntimeError, match=r"NaN.*lost rank"):
            torch.save(state, folder / "checkpoint")
    torch.save([x.cpu(), ones(cupy), torch.ones(2).to_sparse()], folder / "on purpose")
    x.zero_()
    torch.save(model, folder / "mended")


async def save_own_nan(group, cupy, folder):
    dist.init_process_group("aiocoll", f"file://{folder}/store", rank=group.rank, world_size=2)
    dist.all_reduce(x := ones(cupy).fill_(torch.nan))
    torch.save(x, folder / f"checkpoint{group.rank}")
    dist.destroy_process_group()


@pytest.mark.parametrize("program", [save_regardless, save_early, save_after_recovering])
async def test_torch_save_refuses_and_leaves_the_last_checkpoint_whole(on, program, tmp_path):
    torch.save("good", tmp_path / "checkpoint")
    assert (await on(program, 2, tmp_path, return_exceptions=True))[0] is None
    assert torch.load(tmp_path / "checkpoint") == "good"


async def test_nan_is_saved_if_no_call_has_failed(on, tmp_path):
    await on(save_own_nan, 2, tmp_path)
    assert (tmp_path / "checkpoint0").exists()


async def wait_elsewhere(group, cupy, folder, where):
    """Gives how many errors the program gets."""
    x, errors = start(group, cupy, folder), []
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    try:
        try:
            group.blocking.send_object("die", 1)
            if where == "handler":
                raise RuntimeError("of another library")
            future.wait() if where == "future" else x.cpu()
        except RuntimeError as error:
            errors.append(error)
            assert x.cpu().isnan().all()
            with pytest.raises(RuntimeError):
                future.wait()
    except RuntimeError as error:
        errors.append(error)
    return len(errors)


@pytest.mark.parametrize("where", ["gpu", "future", "handler"])
async def test_a_program_with_a_future_pending_gets_one_error_wherever_it_waits(on, where, tmp_path):
    assert (await on(wait_elsewhere, 2, tmp_path, where, return_exceptions=True))[0] == 1


async def reduce_along_a_chain(group, cupy, folder):
    """Rank 2 dies, and shares no call with rank 0. Gives the error, and whether `torch.save` blames that loss."""
    place = {"rank": group.rank, "world_size": 3, "timeout": timedelta(seconds=60)}
    dist.init_process_group("aiocoll", f"file://{folder}/store", **place)
    pairs = [each for each in map(dist.new_group, [[0, 1], [1, 2]]) if isinstance(each, dist.ProcessGroup)]
    for is_last in False, True:
        x = ones(cupy)
        with held(cupy, cupy.cuda.get_current_stream()) if is_last and group.rank == 2 else contextlib.nullcontext():
            for pair in reversed(pairs):
                dist.all_reduce(x, group=pair)
            try:
                group.blocking.barrier()
                if is_last and group.rank == 2:
                    for rank in range(2):
                        group.blocking.recv_object(rank)
                    os.kill(os.getpid(), signal.SIGKILL)
                if is_last:
                    group.blocking.send_object("die", 2)
                x.cpu()
            except RuntimeError as error:
                with pytest.raises(RuntimeError) as refusal:
                    torch.save(x, folder / "checkpoint")
                return str(error), isinstance(refusal.value, aiocoll.PeerLostError)


async def test_a_rank_that_the_nan_would_reach_through_another_group_hears_too(on, tmp_path):
    (far, _), (near, blames_the_loss), _ = await on(reduce_along_a_chain, 3, tmp_path, return_exceptions=True)
    assert "rank 1 gave up: its GPU calls follow one that has failed" in far and "lost rank" in near
    assert blames_the_loss  # and not the abort of its older group, which follows from it


def report_second_group_first():
    """As when the peer, having heard of one group's abort, is quick to break the other."""
    usual, is_first, reported = NcclExecutor._report_spoiled, threading.Lock(), threading.Event()

    def report(executor):
        if is_first.acquire(blocking=False):
            reported.wait()
        try:
            return usual(executor)
        finally:
            reported.set()

    NcclExecutor._report_spoiled = report


async def give_up(group, cupy, folder, peer_is_quick):
    x = start(group, cupy, folder)
    if peer_is_quick:
        report_second_group_first()
    for each in reversed(list(dist.distributed_c10d._world.pg_map)):
        each.abort()
    return bool(x.cpu().isnan().all())


@pytest.mark.parametrize("peer_is_quick", [False, True])
async def test_a_program_that_aborts_its_groups_itself_is_not_interrupted(on, peer_is_quick, tmp_path):
    assert (await on(give_up, 2, tmp_path, peer_is_quick, return_exceptions=True))[0] is True


async def reduce_between_steps(group, cupy):
    async with another_job(group) as options, aiocoll.elastic({}, **options) as job:
        process_group, stream, waits = aiocoll.torch.process_group(job), cupy.cuda.get_current_stream(), []

        def overlaps():
            """Whether `wait()` returns before the call's kernel can run."""
            with held(cupy, stream):
                work = dist.all_reduce(ones(cupy), group=process_group, async_op=True)
                (waiter := threading.Thread(target=work.wait)).start()
                waiter.join(30 if job._internal.is_in_step else 0.3)
                returned = not waiter.is_alive()
            waiter.join()
            return returned

        async for step in job.steps(1):
            async with step:
                dist.all_reduce(ones(cupy), group=process_group)
                waits.append(overlaps())
            waits.append(overlaps())
    return waits


async def test_a_jobs_process_group_waits_for_the_end_of_a_call_that_no_vote_will_confirm(on):
    assert await on(reduce_between_steps, 2) == [[True, False]] * 2
