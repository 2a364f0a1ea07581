"""`key=`: tasks share a group in any order, and giving a call up harms no other."""

import asyncio
import functools
import os
import random
import signal
import uuid
import zlib

import numpy as np
import pytest
from conformance import check_every_call
from control_support import idle, is_frozen, spin_until, until
from example_backend import StoreBackend
from processes import after_all_are_ready, die, freeze, survivors

import aiocoll
from aiocoll.testing import ranks, run_in_loop, run_in_processes

BULK, HUGE = 600_000, 9_000_000  # float64s: too many to be copied aside at once, and at all


class Keyed:
    """A group whose collectives all take one key."""

    def __init__(self, group, key):
        self._group, self._key = group, key

    def __getattr__(self, name):
        found = getattr(self._group, name)
        is_collective = callable(found) and "key" in found.__code__.co_varnames[:12] and name != "split"
        return functools.partial(found, key=self._key) if is_collective else found


async def test_every_array_call_takes_a_key(transport):
    await run_in_loop(lambda group: check_every_call(Keyed(group, "k"), dtypes=["int64"]), 3, transport=transport)


async def test_calls_on_objects_and_numbers_take_a_key_in_any_order():
    async def main(group):
        rank = group.rank
        calls = {
            "sum": lambda key: group.all_reduce(rank + 0.5, key=key),
            "scan": lambda key: group.scan(rank, key=key),
            "exscan": lambda key: group.exscan(rank + 1, key=key),
            "reduce": lambda key: group.reduce(1, root=rank * 0, key=key),
            "number": lambda key: group.broadcast(7 if rank == 1 else None, 1, key=key),
            "object": lambda key: group.broadcast_object((rank,), 1, key=key),
            "state": lambda key: group.broadcast_state({"a": rank}, 1, key=key),
            "all": lambda key: group.all_gather_object(rank, key=key),
            "gather": lambda key: group.gather_object(rank, key=key),
            "scatter": lambda key: group.scatter_object(["", "b"], key=key),
            "swap": lambda key: group.all_to_all_object([rank, -rank], key=key),
            "counts": lambda key: group.all_gather(np.ones(rank), counts="auto", key=key),
            "barrier": lambda key: group.barrier(key=key),
        }
        works = {key: calls[key](key) for key in sorted(calls, reverse=bool(rank))}
        return [np.asarray(await works[key]).tolist() for key in calls]

    assert await run_in_loop(main, 2) == [
        [2.0, 0, 0, 2, 7, [1], {"a": 1}, [0, 1], [0, 1], "", [0, 1], [1.0], None],
        [2.0, 1, 1, 1, 7, [1], {"a": 1}, [0, 1], None, "b", [0, -1], [1.0], None],
    ]


async def test_keys_are_equal_as_python_compares_them():
    keys = [1, "1", "", -5, 2**64, uuid.UUID(int=2**127).int, "é" * 128, "\ud800"]

    async def main(group):
        own = keys if group.rank else [np.int32(1), np.str_("1"), *keys[2:]]
        for _ in range(2):  # the second time, the binding reads them
            works = {i: group.all_reduce(np.array([i]), key=own[i]) for i in sorted(range(8), reverse=bool(group.rank))}
            assert [(await works[i])[0] for i in range(8)] == list(range(0, 16, 2))

    await run_in_loop(main, 2)


async def test_a_bad_key_is_refused_at_the_call():
    async with ranks(1) as (group,):
        x = await group.all_reduce(np.ones(1), key=1)
        for key, error in [(1.0, TypeError), (True, TypeError), ((1, 2), TypeError), ("x" * 257, ValueError)]:
            with pytest.raises(error, match="key"):
                group.all_reduce(x, key=key)
        await group.send(x, 0)
        with pytest.raises(TypeError, match="key"):
            group.send(x, 0, key=1)


async def test_keyed_calls_and_others_never_wait_for_each_other(transport):
    async with ranks(2, transport=transport) as (a, b):
        plain = a.all_reduce(np.ones(1))
        keyed = a.all_reduce(np.full(1, 2.0), key="second"), a.all_reduce(np.full(1, 3.0), key="first")
        assert await b.all_reduce(np.full(1, 3.0), key="first") == 6
        assert await b.all_reduce(np.ones(1)) == await plain == 2
        assert await b.all_reduce(np.full(1, 2.0), key="second") == await keyed[0] == 4


@pytest.mark.parametrize("length", [1, BULK])
async def test_a_timeout_withdraws_the_call_and_names_the_key_and_the_late_rank(transport, length):
    async with ranks(3, transport=transport) as (a, b, c):
        x = np.ones(length)
        waiting = b.all_reduce(x.copy(), key="r1")
        await asyncio.gather(*(group.barrier(key="all have heard") for group in (a, b, c)))
        with pytest.raises(TimeoutError, match=r"key='r1'\) timed out .* Rank 2 \(.*has not called it") as caught:
            await a.all_reduce(x, key="r1", timeout=0.05)
        assert not isinstance(caught.value, aiocoll.GroupError) and (x == 1).all()
        assert (caught.value.key, caught.value.missing) == ("r1", [2])
        for late in (waiting, c.all_reduce(x.copy(), key="r1")):
            with pytest.raises(aiocoll.AbandonedError, match=r"key='r1'.* since rank 0 \(.* gave up") as caught:
                await late
            assert (caught.value.key, caught.value.rank) == ("r1", 0)
            assert not isinstance(caught.value, aiocoll.GroupError)
        again = await asyncio.gather(*(group.all_reduce(np.ones(1), key="r1") for group in (a, b, c)))
        assert again == [3, 3, 3]


async def test_cancelling_one_call_of_a_key_leaves_those_around_it():
    async with ranks(2) as (a, b):
        ours = [a.all_reduce(np.full(1, i), key=0) for i in range(3)]
        with pytest.raises(TimeoutError) as caught:
            await asyncio.wait_for(ours[1], 0.01)
        assert "key=0) was cancelled" in str(caught.value.__cause__) and "Rank 1" in str(caught.value.__cause__)
        theirs = await asyncio.gather(*(b.all_reduce(np.full(1, i), key=0) for i in range(3)), return_exceptions=True)
        assert theirs[0] == await ours[0] == 0 and theirs[2] == await ours[2] == 4
        assert isinstance(theirs[1], aiocoll.AbandonedError)


async def test_a_blocking_call_with_a_key_times_out_harmlessly():
    async with ranks(2) as (a, b):
        with pytest.raises(TimeoutError, match="key=3"):
            a.blocking.barrier(key=3, timeout=0.01)
        with pytest.raises(aiocoll.AbandonedError):
            b.blocking.barrier(key=3)


async def test_calls_that_differ_name_their_key(transport):
    async with ranks(3, transport=transport) as groups:
        works = [group.all_reduce(np.ones(2 + (group.rank == 1)), key="r") for group in groups]
        for error in await asyncio.gather(*works, return_exceptions=True):
            assert isinstance(error, aiocoll.MismatchError) and "calls differ at key='r'" in str(error)
            assert error.calls == {rank: f"all_reduce(float64[{2 + rank % 2}], op=sum, key='r')" for rank in range(3)}


async def test_counts_that_do_not_fit_are_found_in_a_keyed_call():
    async with ranks(2) as (a, b):
        works = [
            a.all_to_all(np.ones(3), send_counts=[1, 2], recv_counts=[1, 1], key=9),
            b.all_to_all(np.ones(2), send_counts=[1, 1], recv_counts=[1, 1], key=9),
        ]
        with pytest.raises(aiocoll.MismatchError, match=r"key=9.*recv_counts"):
            await works[1]
        await asyncio.gather(*works, return_exceptions=True)


async def test_a_rank_that_closes_fails_only_the_calls_that_need_it(transport):
    async with ranks(2, transport=transport) as (a, b):
        got = b.broadcast(np.zeros(1), key="made")
        with pytest.raises(TimeoutError):
            await a.barrier(key="given up", timeout=0)
        await a.broadcast(np.ones(1), key="made")
        await a.close()
        assert await got == 1
        with pytest.raises(aiocoll.AbandonedError):
            await b.barrier(key="given up")
        with pytest.raises(aiocoll.PeerLostError, match="closed the group"):
            await b.barrier(key="never made")


async def test_closing_withdraws_the_calls_that_still_wait():
    async with ranks(2) as (a, b):
        await asyncio.gather(a.barrier(key=0), b.barrier(key=0))
        waiting = a.barrier(key=1)
        await a.close(timeout=0)
        with pytest.raises(aiocoll.AbortedError, match=r"closed the group while barrier\(key=1\)"):
            await waiting
        with pytest.raises(aiocoll.AbandonedError):
            await b.barrier(key=1)


async def test_pending_calls_have_a_limit_and_abandoned_keys_are_forgotten():
    async with ranks(2) as (a, b):
        works = [a.barrier(key=key) for key in range(65_536)]
        with pytest.raises(ValueError, match="65536 keyed calls"):
            a.barrier(key="one more")
        for work in works:
            work.cancel()
        await asyncio.wait(works)
        with pytest.raises(TimeoutError):
            await a.barrier(key="one more", timeout=0)
        await asyncio.gather(a.barrier(key="b has heard"), b.barrier(key="b has heard"))
        with pytest.raises(aiocoll.AbandonedError):
            await b.barrier(key=1)
        await asyncio.gather(a.barrier(key=0), b.barrier(key=0))


async def test_a_backend_gets_keyed_calls_and_others_in_one_order():
    async def main(group):
        rng, works = random.Random(group.rank), {}
        keys = rng.sample(range(20), 20)
        for number in range(20):
            works[-number - 1] = group.all_reduce(np.full(1, -number - 1.0))
            works[keys[number]] = group.all_reduce(np.full(1, float(keys[number])), key=keys[number])
        for value, work in works.items():
            assert await work == 3 * value

    await run_in_loop(main, 3, backend=StoreBackend)


async def give_up_on_a_frozen_rank(group, length, shared):
    """Rank 1 has made the call when it freezes, so it is too late to withdraw."""
    x = group.empty(length, float) if shared else np.empty(length)
    x[:] = 1
    await group.all_reduce(x, key="opens the links")
    await group.all_reduce(x, key="and passes the heap")
    if group.rank == 1:
        work = group.all_reduce(x, key="r")
        await group.barrier(key="rank 0 has heard")
        await after_all_are_ready(group, 1, freeze)
        return float((await work).max()), float(x.min())
    await group.barrier(key="rank 0 has heard")
    await after_all_are_ready(group, 1, None)
    await is_frozen(group, 1)
    work = group.all_reduce(x, key="r")
    work.cancel()
    if length < HUGE:
        await asyncio.wait([work])
        x[:] = -1
    os.kill(group.members[1].pid, signal.SIGCONT)
    await asyncio.wait([work])
    await until(idle(group))
    return work.cancelled(), float(x.max())


@pytest.mark.parametrize(
    ("length", "shared"), [(1, False), (100_000, False), (100_000, True), (BULK, False), (HUGE, False)]
)
async def test_a_call_given_up_after_all_have_come_still_gives_the_others_their_result(length, shared):
    outcomes = await run_in_processes(give_up_on_a_frozen_rank, 2, length, shared)
    assert outcomes == [(True, -1 if length < HUGE else 8), (8, 8)]


async def retry_after(group, how):
    """Rank 0 gives up a step that rank 1, which is frozen meanwhile, then finishes."""
    await group.barrier(key="opens the links")
    if group.rank == 1:
        first = group.all_reduce(np.ones(1), key="r")
        await group.barrier(key="rank 0 has heard")
        await after_all_are_ready(group, 1, freeze)
        assert await first == 2
    else:
        await group.barrier(key="rank 0 has heard")
        await after_all_are_ready(group, 1, None)
        await is_frozen(group, 1)
        with pytest.raises(TimeoutError):
            work = group.all_reduce(np.ones(1), key="r", timeout=0.01 if how == "timeout" else None)
            await asyncio.wait_for(work, None if how == "timeout" else 0.01)
        os.kill(group.members[1].pid, signal.SIGCONT)
    for _ in range(2):  # on rank 0 the same step again, and on rank 1 the next
        with pytest.raises(aiocoll.AbandonedError, match="rank 0"):
            await group.all_reduce(np.full(1, 10.0 * group.rank), key="r")
    return await group.all_reduce(1, key="new")


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_a_second_try_never_pairs_with_the_others_next_step(how):
    assert await run_in_processes(retry_after, 2, how) == [2, 2]


async def test_cancelling_a_call_that_has_in_fact_finished_retires_its_key_unless_this_rank_only_gives():
    async with ranks(2) as (a, b):
        for call, is_retired in (("all_gather_object", True), ("broadcast_object", False)):
            works = [getattr(group, call)(0, key=call) for group in (a, b)]
            spin_until(idle(a, b))
            works[0].cancel()
            await asyncio.wait(works)
            again = await asyncio.gather(*(getattr(g, call)(0, key=call) for g in (a, b)), return_exceptions=True)
            assert [isinstance(each, aiocoll.AbandonedError) for each in again] == [is_retired] * 2
            assert not is_retired or "use a new key" in str(again[0])


async def test_a_call_that_differs_from_one_already_withdrawn_breaks_nothing(transport):
    async with ranks(2, transport=transport) as (a, b):
        with pytest.raises(TimeoutError):
            await a.all_reduce(np.ones(3), key=1, timeout=0.01)
        with pytest.raises(aiocoll.AbandonedError):
            await b.all_reduce(np.ones(4), key=1)
        await asyncio.gather(a.barrier(), b.barrier())


async def test_ranks_that_wait_for_different_keys_do_not_hold_up_each_others_closing():
    async with ranks(2) as groups:
        works = [group.barrier(key=group.rank) for group in groups]
        await asyncio.gather(*(group.close(timeout=None) for group in groups))
        assert all(isinstance(each, aiocoll.Error) for each in await asyncio.gather(*works, return_exceptions=True))


@pytest.mark.parametrize("awaited", [True, False])
async def test_a_keyed_call_that_fails_in_an_elastic_step_has_the_step_come_again(port, awaited):
    async def train(rank):
        state, attempts = {"w": np.zeros(1)}, 0
        async with aiocoll.elastic(state, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2) as job:
            async for step in job.steps(1):
                attempts, gradient = attempts + 1, np.full(1, rank + 1.0)
                async with step as group:
                    if attempts == 1 and rank == 1:
                        await until(lambda: works and works[0].done())
                    works.append(group.all_reduce(gradient, key="g", timeout=0 if attempts == 1 else None))
                    if awaited:
                        await works[-1]
                if step.committed:
                    state["w"] += gradient
        return attempts, state["w"][0]

    works = []
    assert await asyncio.gather(train(0), train(1)) == [(2, 3)] * 2


async def lose_a_rank(group):
    work = group.barrier(key="r") if group.rank != 2 else None
    await after_all_are_ready(group, 2, die)
    with pytest.raises(aiocoll.PeerLostError) as caught:
        await work
    group = await group.recover()
    return caught.value.ranks, await group.all_reduce(1, key="r")


async def test_a_death_fails_the_calls_that_wait_and_the_next_group_starts_afresh():
    assert survivors(await run_in_processes(lose_a_rank, 3, return_exceptions=True), 2) == [([2], 2)] * 2


async def random_requests(group, seed):
    """Many tasks, each with a key of its own, which this rank starts in its own order and may give up at any time."""
    shared, own, sealed = random.Random(seed), random.Random(seed * 100 + group.rank), []
    lengths = shared.choices([1, 1000, 60_000, BULK], [10, 5, 3, 1], k=120)

    async def request(key):
        await asyncio.sleep(own.uniform(0, 0.2))
        results = 0
        for step in range(3):
            x = group.empty(lengths[key], float) if key % 3 == 0 else np.empty((lengths[key], key % 3))[:, 0]
            x[:] = 1000 * key + 10 * step + group.rank
            work = group.all_reduce(x, key=key, timeout=own.choice([own.uniform(0, 0.1), *[None] * 9]))
            if own.random() < 0.1:
                asyncio.get_running_loop().call_later(own.choice([0, 1e-4, 1e-3, 0.05]), work.cancel)
            await asyncio.wait([work])
            if work.cancelled() or work.exception():
                assert work.cancelled() or type(work.exception()) in (aiocoll.KeyTimeoutError, aiocoll.AbandonedError)
                x[:] = -1e9  # which must neither reach a peer nor be overwritten
                sealed.append((x, zlib.crc32(x.copy())))
            else:
                assert (x == (1000 * key + 10 * step) * group.size + sum(range(group.size))).all()
                results += 1
        return results

    results = sum(await asyncio.gather(*map(request, range(len(lengths)))))
    await group.barrier()
    await until(idle(group))
    assert all(zlib.crc32(x.copy()) == checksum for x, checksum in sealed)
    return results, len(sealed)


@pytest.mark.parametrize(("seed", "size"), [(1, 2), (2, 3)])
async def test_under_random_orders_and_deadlines_each_call_gives_its_own_sum_or_an_error(seed, size, transport):
    for results, failures in await run_in_processes(random_requests, size, seed, transport=transport):
        assert results > 100 and failures > 10
