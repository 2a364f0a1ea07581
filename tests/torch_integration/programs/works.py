"""What is true of Gloo's works, on two ranks of `aiocoll run`. Each check runs on Gloo too, which shows it to be so."""

import functools
import gc
import os
import sys
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from checks import IS_NEW, run_checks

if not IS_NEW:
    import aiocoll.torch  # noqa: F401

dist.init_process_group("aiocoll", timeout=timedelta(seconds=60))
GROUPS = {"gloo": dist.new_group(backend="gloo"), "aiocoll": dist.group.WORLD}
rank, peer = dist.get_rank(), 1 - dist.get_rank()
same = torch.testing.assert_close


def on_both(check):
    @functools.wraps(check)
    def both():
        for group in GROUPS.values():
            check(group)

    return both


def in_flight(start):
    """Rank 0's call cannot end within its start, since rank 1 makes its own only afterwards."""
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    started = start()
    if rank == 0:
        dist.send(torch.empty(1), 1)
    return started


def poll(work):
    while not work.is_completed():
        os.sched_yield()


def check_no_import_was_needed():
    assert ("aiocoll.torch" in sys.modules) != IS_NEW


@on_both
def check_a_barrier_leaves_no_stale_output(group):
    image = torch.arange(24.0).view(1, 2, 3, 4)
    for _ in range(50):
        blocks, transposed = [torch.zeros(2), torch.zeros(2)], torch.full((2, 3), rank + 1.0).T
        channels_last = image.contiguous(memory_format=torch.channels_last)
        in_flight(lambda: dist.all_gather(blocks, torch.full((2,), rank + 1.0), group, async_op=True))  # noqa: B023
        for x in transposed, channels_last:
            dist.all_reduce(x, group=group, async_op=True)
        dist.barrier(group)
        same([*blocks, transposed], [torch.ones(2), torch.full((2,), 2.0), torch.full((3, 2), 3.0)])
        same(channels_last, image * 2)


@on_both
def check_outputs_are_written_with_no_further_call(group):
    blocks = [torch.zeros(1), torch.zeros(1)]
    in_flight(lambda: dist.all_gather(blocks, torch.ones(1), group, async_op=True))
    while not all(blocks):
        os.sched_yield()


@on_both
def check_callbacks_have_run_when_a_wait_a_poll_or_a_barrier_says_so(group):
    def start(x):
        work = dist.all_reduce(x, group=group, async_op=True)
        return work, work.get_future().then(lambda done: done.value()[0].div_(2))

    barriers = lambda _: dist.barrier(group), lambda _: dist.barrier(group, async_op=True).get_future().wait()
    for end in (lambda work: work.wait(), poll, *barriers) * 20:
        work, halved = in_flight(functools.partial(start, x := torch.ones(100_000)))
        end(work)
        assert halved.done() and work.is_completed() and x.max() == 1


@on_both
def check_callbacks_never_run_in_a_thread_that_waits_or_polls(group):
    def start():
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        return work, work.get_future().then(lambda _: threading.current_thread())

    for end in (lambda work: work.wait(), poll, lambda _: dist.barrier(group)) * 50:
        work, thread = in_flight(start)
        end(work)
        assert rank == 1 or thread.wait() is not threading.current_thread()


def check_a_callback_may_wait_for_its_own_work_and_call_a_barrier():
    def start():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        return work.get_future().then(lambda _: (work.wait(), dist.barrier()))

    in_flight(start).wait()


def check_an_idle_group_keeps_no_output():
    x = torch.ones(3)
    in_flight(lambda: dist.all_reduce(x, async_op=True).get_future()).wait()  # noqa: F821
    reference = weakref.ref(x)
    del x
    dist.barrier()
    while reference() is not None:
        gc.collect()


def check_the_timeout_of_a_message_counts_from_its_wait():
    for name in GROUPS:
        group, clock = (dist.new_group(backend=name, timeout=timedelta(seconds=limit)) for limit in (2, 2.1))
        x = torch.full((1 << 22,), float(rank))
        if rank == 0:
            works = dist.isend(torch.full_like(x, 5), 1, group), dist.irecv(x, 1, group)
            with pytest.raises(RuntimeError, match=r"(?i)timed out"):
                dist.recv(torch.empty(1), 1, clock)
        dist.barrier()
        if rank == 1:
            works = dist.isend(torch.full_like(x, 5), 0, group), dist.irecv(x, 0, group)
        assert all(work.wait() for work in works) and (x == 5).all()


@on_both
def check_thousands_of_calls_in_flight_take_no_descriptor_and_few_threads(group):
    def start():
        descriptors = len(os.listdir("/proc/self/fd"))
        for number, blocks in enumerate(gathered):
            work = dist.all_gather(blocks, torch.tensor([number]), group, async_op=True)
            work.get_future().then(lambda _: threads.append(threading.active_count()))
        assert len(os.listdir("/proc/self/fd")) < descriptors + 10

    gathered, threads = [[torch.tensor([-1]), torch.tensor([-1])] for _ in range(3000)], []
    in_flight(start)
    dist.barrier(group)
    assert [[*map(int, blocks)] for blocks in gathered] == [[number] * 2 for number in range(3000)]
    assert len(threads) == 3000 and max(threads) < 50


@on_both
def check_a_callback_may_wait_for_a_call_of_its_own(group):
    def again(done):
        return dist.all_reduce(done.value()[0], group=group, async_op=True).get_future().wait()[0]

    future = in_flight(lambda: dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().then(again))
    assert future.wait().item() == 4


@on_both
def check_autograd_does_not_see_an_all_reduce(group):
    x = (torch.ones(2, 3, requires_grad=True) * 2).T
    loss = x.square().sum()
    dist.all_reduce(x, group=group)
    loss.backward()


def refuses_a_gradient_after(write):
    x = torch.ones(4, requires_grad=True) * 2
    loss = x.square().sum()
    write(x.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_both
def check_autograd_sees_a_gather_or_a_scatter(group):
    for _ in range(2):  # a repeated call starts another way
        refuses_a_gradient_after(lambda x: dist.all_gather_into_tensor(x, torch.ones(2), group))
        refuses_a_gradient_after(lambda x: dist.all_gather(list(x.split(2)), torch.ones(2), group))
        refuses_a_gradient_after(lambda x: dist.reduce_scatter_tensor(x, torch.ones(8), group=group))


def check_autograd_sees_what_gloo_writes_unseen():
    refuses_a_gradient_after(lambda x: dist.all_to_all_single(x, torch.ones(4)))
    for root in range(2):
        for call in (lambda x: dist.broadcast(x, root), lambda x: (dist.send if rank == root else dist.recv)(x, peer)):  # noqa: B023
            call(torch.ones(4)) if rank == root else refuses_a_gradient_after(call)


def check_the_profiler_has_an_event_for_each_call():
    events = {}
    for name, group in GROUPS.items():
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(5), group=group)
            blocks = [torch.ones(2), torch.ones(2)]
            dist.all_gather(blocks, torch.ones(2), group, async_op=True).get_future().wait()
            dist.barrier(group)
            dist.send(torch.ones(3), peer, group) if rank else dist.recv(torch.ones(3), peer, group)
        found = [event for event in profile.events() if event.name.startswith(f"{name}:")]
        spans = {event.name.removeprefix(f"{name}:"): event.time_range for event in found}
        assert name == "gloo" or spans["all_gather"].end < spans["barrier"].start  # another thread ends it
        events[name] = sorted((event.name.removeprefix(name), event.input_shapes) for event in found)
    assert events["aiocoll"] == events["gloo"] and (":all_reduce", [[5]]) in events["gloo"], events


run_checks(globals())
dist.destroy_process_group()
