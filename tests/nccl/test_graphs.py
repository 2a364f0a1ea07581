"""Collectives can be captured in a CUDA graph, and their replays keep a call's promises about faults."""

import asyncio
import contextlib
import gc
import os
import re
import signal

import numpy as np
import pytest
from conformance import same
from nccl.rig import another_job, check_sum, held, still_pending, until, values

import aiocoll
from aiocoll import MismatchError, PeerLostError

STREAMS = []  # kept, or a collection in one of aiocoll's threads would destroy them there


class Rig:
    def __init__(self, cupy):
        self.cupy, self.stream = cupy, cupy.cuda.Stream(non_blocking=True)
        STREAMS.append(self.stream)

    def put(self, host):
        with self.stream:
            return self.cupy.asarray(host)

    def get(self, x):
        with self.stream:
            return x.get()

    def capture(self, function):
        with self.stream:
            self.stream.begin_capture()
            try:
                function()
            finally:
                graph = self.stream.end_capture()
        return graph

    async def replay(self, graph, x):
        graph.launch(self.stream)
        await until(lambda: self.stream.done)
        return self.get(x)


async def replay_each_call(group, cupy):
    rig, rank, size = Rig(cupy), group.rank, group.size
    x, total, greatest, root, packed, shard, mixed = (rig.put(values(9, 6)) for _ in range(7))
    whole, wide = rig.put(np.zeros((size, 6), "f4")), rig.put(values(9, 12))

    def calls():
        assert group.all_reduce(x, out=total).result() is total
        group.blocking.all_reduce(x, "max", out=greatest)
        group.all_reduce(x, out=wide[::2])
        group.all_reduce(x, out=packed, compress="bf16")
        group.all_gather(total, out=whole)
        group.reduce_scatter(x, out=shard[: 6 // size])
        group.all_to_all(x, out=mixed)
        cupy.copyto(root, x)
        group.broadcast(root, size - 1)

    graph = rig.capture(calls)
    same(rig.get(total), values(9, 6))  # nothing has run
    for turn in range(3):
        inputs = [values(other, 6) + turn for other in range(size)]
        with rig.stream:
            cupy.copyto(x, cupy.asarray(inputs[rank]))
        same(await rig.replay(graph, total), sum(inputs))
        for result in wide[::2], packed, whole[size - 1]:
            same(rig.get(result), sum(inputs))
        for result in greatest, root:
            same(rig.get(result), inputs[-1])
        same(rig.get(shard)[: 6 // size], np.split(sum(inputs), size)[rank])
        same(rig.get(mixed), np.concatenate([np.split(each, size)[rank] for each in inputs]))
        await check_sum(group, cupy)


@pytest.mark.parametrize("size", [1, 3])
async def test_a_graph_repeats_its_collectives_on_what_the_arrays_then_hold(on, size):
    await on(replay_each_call, size, transport="tcp")


async def await_in_a_capture(group, cupy):
    rig, others = Rig(cupy), []
    x = rig.put(values(group.rank))
    with rig.stream:
        for _ in range(2):  # so that the call is a repeated one
            await group.all_reduce(x, out=(y := rig.put(values(9))))
        asyncio.get_running_loop().call_soon(others.append, "ran")
        rig.stream.begin_capture()
        await group.all_reduce(x, out=y)
        await group.all_reduce(y)
        graph = rig.stream.end_capture()
    assert not others  # whose kernels would have been captured too
    same(await rig.replay(graph, y), 2 * (values(0) + values(1)))


async def test_awaiting_a_captured_call_lets_no_other_task_into_the_capture(on):
    await on(await_in_a_capture, 2)


async def capture_wrongly(group, cupy):
    rig = Rig(cupy)
    x, table = rig.put(values(0)), rig.put(np.ones((4, 4)))
    with pytest.raises(NotImplementedError, match="send cannot be part of a CUDA graph"):
        rig.capture(lambda: group.send(x, 1 - group.rank))
    with pytest.raises(ValueError, match="must be contiguous"):
        rig.capture(lambda: group.all_reduce(table.T))
    with pytest.raises(MismatchError, match="in a CUDA graph"):
        rig.capture(lambda: group.all_reduce(x)) if group.rank else await group.all_reduce(x)


async def test_what_cannot_be_captured_raises_at_once(on):
    await on(capture_wrongly, 2)


async def captured_sum(group, cupy, rig, **options):
    x, y = rig.put(values(group.rank)), rig.put(values(9))
    graph = rig.capture(lambda: group.all_reduce(x, out=y, **options))
    same(await rig.replay(graph, y), sum(map(values, range(group.size))))
    return graph, y, x


async def lose_a_rank(group, cupy):
    rig = Rig(cupy)
    arrays = [rig.put(values(group.rank)) for _ in range(100)]
    graph, y = rig.capture(lambda: group.all_reduce(arrays)), arrays[-1]
    await group.barrier()
    if group.rank == 2:
        await group.store.barrier("replaying", group.rank, 3)
        os.kill(os.getpid(), signal.SIGKILL)
    graph.launch(rig.stream)
    await group.store.barrier("replaying", group.rank, 3)
    assert isinstance(await group.wait_broken(), PeerLostError)
    assert np.isnan(rig.get(y)).all()
    with pytest.raises(PeerLostError):
        graph.launch(rig.stream)
    for _ in range(15):  # as if they had been queued: more work than NCCL's network thread has room for
        assert np.isnan(await rig.replay(graph.__wrapped__, y)).all()
    group = await group.recover()
    with pytest.raises(RuntimeError, match="closed or replaced: capture it in the new one"):
        graph.launch(rig.stream)
    kept = await captured_sum(group, cupy, rig)
    del graph
    gc.collect()
    same(await rig.replay(*kept[:2]), values(0) + values(1))


async def test_a_replay_that_loses_a_rank_gives_nan_and_the_survivors_capture_again(on):
    *survivors, _ = await on(lose_a_rank, 3, return_exceptions=True)
    assert survivors == [None, None]


async def replay_alone(group, cupy, peer_closes):
    rig = Rig(cupy)
    graph, y, _x = await captured_sum(group, cupy, rig, timeout=None if peer_closes else 5)
    if group.rank == 1 and peer_closes:
        await group.store.barrier("replaying", group.rank, 2)
        return await group.close()
    if group.rank == 0:
        graph.launch(rig.stream)
        if peer_closes:
            await group.store.barrier("replaying", group.rank, 2)
        assert np.isnan(rig.get(y)).all()
    return str(await group.wait_broken())


@pytest.mark.parametrize(
    ("peer_closes", "words"),
    [(False, "graph_replay .* timed out .* Rank 1 .* has not called it"), (True, "rank 1 .* closed")],
)
async def test_a_replay_that_waits_in_vain_names_the_rank(on, peer_closes, words):
    assert re.search(words, (await on(replay_alone, 2, peer_closes))[0])


async def replay_in_opposite_orders(group, cupy):
    rig = Rig(cupy)
    graphs = [(await captured_sum(group, cupy, rig)) for _ in range(2)]
    with pytest.raises(MismatchError, match=r"(?s)CUDA graph 1.*CUDA graph 2|CUDA graph 2.*CUDA graph 1"):
        for graph, *_ in graphs[:: -1 if group.rank else 1]:
            graph.launch(rig.stream)
        await group.barrier()


async def test_ranks_that_replay_different_graphs_are_told(on):
    await on(replay_in_opposite_orders, 2)


async def confirm_a_late_replay(group, cupy):
    rig = Rig(cupy)
    graph, y, _x = await captured_sum(group, cupy, rig)
    with held(cupy, rig.stream) if group.rank == 2 else contextlib.nullcontext():
        graph.launch(rig.stream)
        barrier = group.barrier()
        ending = barrier if group.rank else asyncio.ensure_future(group.close())
        assert await still_pending(ending)
        await group.store.barrier("looked", group.rank, 3)  # or rank 2 could let go while another still looks
    await ending
    same(rig.get(y), sum(map(values, range(3))))


async def test_a_barrier_and_closing_wait_for_every_ranks_replay(on):
    await on(confirm_a_late_replay, 3)


async def capture_again_and_again(group, cupy):
    rig = Rig(cupy)
    x = rig.put(values(0))
    for _ in range(4):
        same(await rig.replay(rig.capture(lambda: [group.all_reduce(x, "max") for _ in range(3)]), x), values(0))
    return len(group._dispatcher.executor()._graphs._communicator.used_by_graphs)


async def test_the_scratch_memory_of_a_graph_that_has_gone_serves_the_next(on):
    assert await on(capture_again_and_again, 1) == [1]


async def replay_around_closing(group, cupy):
    rig = Rig(cupy)
    graph, y, _x = await captured_sum(group, cupy, rig)
    graph.launch(rig.stream)
    await group.close()
    same(rig.get(y), sum(map(values, range(group.size))))
    with pytest.raises(RuntimeError, match="closed or replaced"):
        graph.launch(rig.stream)
    assert np.isnan(await rig.replay(graph.__wrapped__, y)).all()


@pytest.mark.parametrize("size", [1, 2])
async def test_closing_lets_a_replay_end_and_a_later_one_raises_or_gives_nan(on, size):
    await on(replay_around_closing, size)


async def close_under_a_replay(group, cupy):
    rig = Rig(cupy)
    graph, y, _x = await captured_sum(group, cupy, rig)
    if group.rank == 0:
        graph.launch(rig.stream)
        await group.close(timeout=0.1)
        assert np.isnan(rig.get(y)).all()
    else:
        assert "closed the group with calls unfinished" in str(await group.wait_broken())


async def test_closing_under_a_replay_that_waits_breaks_the_group(on):
    await on(close_under_a_replay, 2)


async def train_through_a_death(group, cupy):
    rig, graphs, tries = Rig(cupy), {}, []
    x, total = rig.put(values(0)), rig.put(values(9))
    async with another_job(group) as options:
        job = await aiocoll.elastic({}, **options)
    async with job:
        async for step in job.steps(3):
            async with step as inner:
                if inner not in graphs:
                    graphs = {inner: rig.capture(lambda: inner.all_reduce(x, out=total))}
                if group.rank == 2 and step.number == 1:  # it is willing to vote, but its GPU never gets to the call
                    stack = contextlib.ExitStack()
                    stack.enter_context(held(cupy, rig.stream))
                    asyncio.get_running_loop().call_later(0.5, os.kill, os.getpid(), signal.SIGKILL)
                graphs[inner].launch(rig.stream)
            tries.append((step.committed, rig.get(total)[1] if step.committed else None))
        return tries


async def test_an_elastic_step_commits_only_once_its_replay_has_succeeded(on):
    *survivors, _ = await on(train_through_a_death, 3, return_exceptions=True)
    assert survivors == [[(True, 3), (False, None), (True, 2), (True, 2)]] * 2
