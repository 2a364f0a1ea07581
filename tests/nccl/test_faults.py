"""Each way to fail gives its error, leaves nothing stuck, and is followed by `recover()` and a right result."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from conformance import same
from nccl.rig import allow_many_devices, another_job, check_sum, held, still_pending, until, values

import aiocoll
from aiocoll import AbortedError, DeviceError, MismatchError, OpTimeoutError, PeerLostError
from aiocoll._backends.executor import ABORT_TIMEOUT
from aiocoll._nccl.communicators import Communicator
from aiocoll.testing import run_in_loop, run_in_processes


async def recovered(group, cupy):
    group = await group.recover()
    await check_sum(group, cupy)
    return group


async def fail_in_turn(group, cupy):
    await check_sum(group, cupy)
    x = cupy.asarray(values(group.rank))

    if group.rank == 0:
        line = r"all_reduce seq=2 timed out after \d+ ms \(timeout 100 ms; numel_in=1000.*Rank 1 .*has not called it"
        with pytest.raises(OpTimeoutError, match=line):
            await group.all_reduce(x, timeout=0.1)
    await group.wait_broken()
    group = await recovered(group, cupy)

    # Both have called, and rank 0's kernel waits on the GPU for that of rank 1.
    for give_up in "timeout", "cancel":
        if group.rank == 0:
            await group.barrier()
            started = time.monotonic()
            with pytest.raises(TimeoutError) as caught:
                await (
                    group.all_reduce(x, timeout=0.3)
                    if give_up == "timeout"
                    else asyncio.wait_for(group.all_reduce(x), 0.3)
                )
            assert isinstance(caught.value, OpTimeoutError) == (give_up == "timeout")
            assert time.monotonic() - started < ABORT_TIMEOUT
        else:
            with held(cupy, cupy.cuda.get_current_stream()):
                await group.barrier()
                work = group.all_reduce(x)
                await group.wait_broken()
                assert not work.done()  # its kernel is still to run
            with pytest.raises(AbortedError, match="rank 0 gave up"):
                await work
        group = await recovered(group, cupy)

    for mine in x[: 10 + group.rank], x if group.rank else values(0):
        with pytest.raises(MismatchError):
            await group.all_reduce(mine)
        group = await recovered(group, cupy)

    with pytest.raises(MismatchError):
        await group.all_to_all(x[:4], send_counts=[2, 2], recv_counts=[2, 3] if group.rank == 0 else [2, 2])
    group = await recovered(group, cupy)

    with pytest.raises(TimeoutError, match=r"before rank . sent anything"):
        await group.recv(x, 1 - group.rank, timeout=0.01)
    await check_sum(group, cupy)


async def test_timeout_cancel_and_mismatch_are_each_survived(on):
    await on(fail_in_turn, 2)


async def time_out_behind_own_kernels(group, cupy):
    aiocoll._backends.executor.ABORT_TIMEOUT, lines = 0.3, []
    logging.getLogger("aiocoll").addFilter(lambda record: lines.append(record.getMessage()))
    x, saved = cupy.asarray(values(group.rank)), cupy.asarray(values(9))
    await group.all_reduce(x, "max")  # which ends in a copy to x, even if NCCL's kernel is aborted
    stream = cupy.cuda.get_current_stream()
    with held(cupy, stream) if group.rank else contextlib.nullcontext():
        await group.barrier()
        with pytest.raises(AbortedError if group.rank else OpTimeoutError):
            await group.all_reduce(x, "max", timeout=None if group.rank else 0.5)
        cupy.copyto(x, saved)
    group._dispatcher.executor()._pipelines[None].stream.synchronize()
    same(x.get(), values(9))
    await recovered(group, cupy)
    return "\n".join(lines)


async def test_a_rank_whose_gpu_is_late_says_so_and_its_stream_waits_for_the_aborted_call(on):
    waiting, late = await on(time_out_behind_own_kernels, 2)
    assert "had not begun" not in waiting
    assert 'rank 1: its GPU had not begun all_reduce in group "world"' in late and "has yet to run" in late


async def lose_a_rank(group, cupy):
    await check_sum(group, cupy)
    arrays = [cupy.asarray(values(group.rank)) for _ in range(3)]
    if group.rank == 2:
        with held(cupy, cupy.cuda.get_current_stream()):
            assert await still_pending(*map(group.all_reduce, arrays))
            os.kill(os.getpid(), signal.SIGKILL)
    errors = await asyncio.gather(*map(group.all_reduce, arrays), return_exceptions=True)
    assert [(type(error), error.ranks) for error in errors] == [(PeerLostError, [2])] * 3
    return (await recovered(group, cupy)).size


async def test_a_rank_killed_in_mid_kernel_is_survived(on):
    *survivors, killed = await on(lose_a_rank, 3, return_exceptions=True)
    assert survivors == [2, 2]
    assert isinstance(killed, ChildProcessError)


async def stall_inside_nccl(group, cupy):
    import cupy.cuda.nccl as nccl

    x, loop = cupy.asarray(values(group.rank)), asyncio.get_running_loop()
    for step in "NcclCommunicator", "groupEnd":  # rank 0 blocks in the same step, for rank 1 never gets through it
        real, entered, gate = getattr(nccl, step), asyncio.Event(), threading.Event()

        def late(*args, real=real, entered=entered, gate=gate, rank=group.rank):
            loop.call_soon_threadsafe(entered.set)
            if rank:
                gate.wait()
            return real(*args)

        setattr(nccl, step, late)
        work = group.all_to_all(x, out=(out := cupy.asarray(values(9))))
        await entered.wait()
        await group.store.barrier(f"entered {step}", group.rank, 2)
        setattr(nccl, step, real)
        if group.rank == 0:
            group.abort("enough")
        with pytest.raises(AbortedError, match="enough"):
            await work
        group = await group.recover()
        await check_sum(group, cupy)
        before = out.get()
        gate.set()
        for thread in threading.enumerate():
            if thread.name == "aiocoll-nccl":
                await asyncio.to_thread(thread.join)
        assert len(nccl._alive) == 1  # those that came too late were aborted too
        same(out.get(), before)
        await group.store.barrier(f"counted {step}", group.rank, 2)
        group = await group.recover()


async def test_a_call_that_waits_in_nccl_for_a_frozen_peer_ends_and_never_writes_later(on_standin):
    await on_standin(stall_inside_nccl, 2)


FIRST_CALLS = {
    "collective": lambda group, x: group.all_reduce(x[:10]),
    "large collective": lambda group, x: group.all_reduce(x),
    "all_to_all": lambda group, x: group.all_to_all(x),
    "message": lambda group, x: group.recv(x, 2) if group.rank == 0 else group.send(x, 0),
}


async def die_in_a_first_call(group, cupy, kind):
    x, entered, loop = cupy.asarray(values(group.rank, 300_000)), asyncio.Event(), asyncio.get_running_loop()
    if kind == "large collective":
        await check_sum(group, cupy)
    launch = Communicator._launch

    def enter(*arguments):
        """The ranks have matched the call and made its communicator. Rank 2 gets no further."""
        loop.call_soon_threadsafe(entered.set)
        threading.Event().wait() if group.rank == 2 else launch(*arguments)

    Communicator._launch = enter
    if takes_part := kind != "message" or group.rank != 1:
        work = FIRST_CALLS[kind](group, x)
        await entered.wait()
    await group.store.barrier("entered", group.rank, 3)
    if group.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    Communicator._launch = launch
    if takes_part:
        with pytest.raises(PeerLostError):
            await work
    await group.wait_broken()
    return (await recovered(group, cupy)).size


@pytest.mark.parametrize("kind", FIRST_CALLS)
async def test_a_rank_killed_in_a_first_call_is_survived_with_no_abort_under_a_thread(on, kind):
    assert (await on(die_in_a_first_call, 3, kind, return_exceptions=True))[:2] == [2, 2]


async def give_up_a_first_exchange(group, cupy):
    import cupy.cuda.nccl as nccl

    aiocoll._backends.executor.ABORT_TIMEOUT = 0.3
    await check_sum(group, cupy)
    x, executor = cupy.asarray(values(group.rank)), group._dispatcher.executor()
    with held(cupy, cupy.cuda.get_current_stream()) if group.rank else contextlib.nullcontext():
        work = group.all_to_all(x)
        await until(lambda: executor._pipelines[None].events)
        await group.store.barrier("launched", group.rank, 2)
        group.abort("enough")
        await asyncio.gather(work, return_exceptions=True)
    await until(lambda: not nccl._alive)


async def test_a_slow_gpu_leaves_no_thread_behind_in_a_peers_first_exchange(on_standin):
    await on_standin(give_up_a_first_exchange, 2)


async def stick_in_a_launch(group, cupy):
    aiocoll._backends.executor.ABORT_TIMEOUT, gate, entered = 0.3, threading.Event(), threading.Event()
    launch = Communicator._launch
    Communicator._launch = lambda *arguments: (entered.set(), gate.wait(), launch(*arguments))
    work = group.all_reduce(cupy.asarray(values(0)))
    await asyncio.to_thread(entered.wait)
    executor = group._dispatcher.executor()
    group.abort("enough")
    with pytest.raises(AbortedError):
        await work
    group = await group.recover()
    with pytest.raises(DeviceError, match=r"is stuck there.*Start this process again"):
        await check_sum(group, cupy)
    gate.set()
    await until(lambda: not executor._running)
    await recovered(group, cupy)


async def test_no_call_is_made_while_a_launch_that_cannot_be_aborted_may_still_write(on_standin):
    await on_standin(stick_in_a_launch, 1)


async def run_out_of_memory(group, cupy):
    def refuse(*args):
        raise MemoryError("Out of memory allocating 2,000 bytes")

    await check_sum(group, cupy)
    x, real = cupy.asarray(values(group.rank))[::2], cupy.empty
    cupy.empty = refuse if group.rank else real
    with pytest.raises(DeviceError if group.rank else AbortedError, match="Out of memory"):
        await group.all_reduce(x)
    cupy.empty = real
    await recovered(group, cupy)


async def test_a_device_error_in_mid_call_frees_the_others(on):
    await on(run_out_of_memory, 2)


async def ask_for_wrong_devices(group, cupy):
    allow_many_devices(cupy)
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # NCCL reads them once
    count, own = cupy.cuda.runtime.getDeviceCount(), cupy.cuda.Device().id
    async with another_job(group) as job:
        with pytest.raises(DeviceError if group.rank else AbortedError, match=f"device {count}, but .* sees {count} "):
            await aiocoll.init(**job, device=count if group.rank else own)
    os.environ.pop("NCCL_HOSTID", None)
    async with another_job(group) as job:
        with pytest.raises((DeviceError, AbortedError), match="ranks 0, 1 use the same GPU"):
            await aiocoll.init(**job, device=0)
    os.environ["NCCL_HOSTID"] = f"rank{group.rank}"
    cupy.cuda.Device(0).use()
    await check_sum(group, cupy)


async def test_a_device_past_the_count_or_shared_is_named_on_every_rank(on):
    await on(ask_for_wrong_devices, 2)


async def share_a_gpu_in_one_process(group, cupy):
    with pytest.raises((DeviceError, AbortedError), match="ranks 0, 1 use the same GPU"):
        await run_in_loop(check_sum, 2, cupy)


async def test_ranks_of_one_process_that_share_a_gpu_are_told_so(on):
    await on(share_a_gpu_in_one_process, 1)


async def fail_on_the_device(group, cupy):
    import cupy.cuda.nccl as nccl

    await check_sum(group, cupy)
    for cause in "NCCL_ERROR_REMOTE_ERROR", "CUDA failed while running a call":
        await group.barrier()
        x = cupy.asarray(values(group.rank))
        if group.rank == 0:
            with held(cupy, cupy.cuda.get_current_stream()):  # so that rank 1's kernel hangs
                work = group.all_reduce(x)
                await group.wait_broken()
        else:
            if cause.startswith("NCCL"):
                next(iter(nccl._alive))._lost = True
            else:
                cupy.cuda._failure = 700
            work = group.all_reduce(x)
        with pytest.raises(DeviceError if group.rank else AbortedError, match=cause):
            await work
        cupy.cuda._failure = 0
        group = await recovered(group, cupy)


async def test_a_failed_link_or_kernel_is_an_error_long_before_the_timeout(on_standin):
    await on_standin(fail_on_the_device, 2)


async def pass_another_devices_array(group, cupy):
    allow_many_devices(cupy)
    await check_sum(group, cupy)
    await group.barrier()
    with cupy.cuda.Device(0):
        x = cupy.asarray(values(group.rank))
    if group.rank:
        with pytest.raises(DeviceError, match="on CUDA device 0, but uses device 1"):
            group.all_reduce(x)
    else:
        assert "on CUDA device 0, but uses device 1" in str(await group.wait_broken())
    await recovered(group, cupy)


async def test_an_array_on_another_device_is_refused_and_the_others_hear(on):
    await on(pass_another_devices_array, 2, gpus=2)


async def lack_software(group, cupy):
    import cupy.cuda.nccl as nccl

    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")

    async def refused(text):
        async with another_job(group) as job:
            with pytest.raises(DeviceError, match=text):
                await aiocoll.init(**job, device=0)

    nccl.available = False
    await refused(r"cannot load NCCL.*aiocoll\[cuda13\]")
    cupy.cuda.runtime.getDeviceCount = no_driver
    await refused("cudaErrorInsufficientDriver.*nvidia-smi")
    sys.modules["cupy"] = None
    await refused(r"need CuPy.*aiocoll\[cuda13\]")


async def test_missing_software_is_named(on_standin):
    await on_standin(lack_software, 1)


class Tensor:
    """What `as_array` asks of a CUDA tensor, so that one can be passed where torch has no CUDA."""

    layout, dtype, shape, device = "strided", np.dtype("float32"), (4,), namedtuple("device", "index")(0)
    is_cuda, is_cpu, is_nested, __dlpack__ = True, False, False, None
    is_conj = is_neg = storage_offset = lambda self: False
    numel = element_size = lambda self: 4
    is_contiguous = data_ptr = untyped_storage = lambda self: Memory(4096)


class Memory(int):
    nbytes = int.__int__


async def pass_a_tensor_without_cupy(group):
    if group.rank:
        cuda = SimpleNamespace(is_initialized=lambda: False)
        sys.modules.update(cupy=None, torch=SimpleNamespace(Tensor=Tensor, strided=Tensor.layout, cuda=cuda))
        with pytest.raises(DeviceError, match="need CuPy"):
            group.all_reduce(Tensor())
    return str(await group.wait_broken())


async def test_a_tensor_without_cupy_is_refused_and_the_others_hear():
    assert all("aiocoll[cuda13]" in seen for seen in await run_in_processes(pass_a_tensor_without_cupy, 2))


async def keep_time(group):
    async def tick():
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.001)
            gaps.append(time.monotonic() - before)

    import cupy.cuda.nccl  # loading libraries holds the GIL

    os.environ.update(NCCL_HOSTID=f"rank{group.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    gaps = []
    ticker = asyncio.create_task(tick())
    async with another_job(group) as job, aiocoll.init(**job, device=0):  # which starts CUDA
        x, y = await asyncio.to_thread(lambda: (cupy.asarray(values(0)), cupy.asarray(values(1))))
    await group.all_reduce(x)
    await asyncio.gather(group.send(x, 1 - group.rank), group.recv(y, 1 - group.rank))
    await group.barrier()
    await (await group.recover()).all_reduce(x)
    await group.close()
    ticker.cancel()
    return max(gaps)


async def test_cuda_loop_stays_free_through_start_up_creation_first_message_and_abort(on_cuda):
    assert max(await run_in_processes(keep_time, 2)) < 0.2  # each of those takes about half a second
