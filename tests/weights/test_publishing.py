"""Publishers and subscribers, through the public calls."""

import asyncio
import gc
import logging
import re
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from control_support import descriptors, spin_until, until
from weights.support import Trainer, apply_until, deliver

import aiocoll
from aiocoll._weights import copying, deltas
from aiocoll._weights.snapshots import Buffers


async def test_each_version_arrives_bit_for_bit_and_only_changes_travel(enter, transport):
    trainer, (source, server) = Trainer(), [await enter(transport=transport) for _ in range(2)]
    publisher, updates = source.publisher("policy"), server.subscribe(" Policy", into := trainer.blank())
    assert await deliver(publisher, trainer.state, updates) > trainer.size / 2 and trainer.is_in(into)
    for version in 2, 3:
        assert await deliver(publisher, trainer.step(), updates) < trainer.size / 100
        assert trainer.is_in(into) and publisher.version == version
    assert await deliver(publisher, trainer.state, updates) < trainer.size / 200
    assert source.publisher("POLICY") is publisher


async def test_when_every_element_changes_no_more_than_the_state_travels(enter, transport):
    trainer, (source, server) = Trainer(), [await enter(transport=transport) for _ in range(2)]
    publisher, updates = source.publisher("policy"), server.subscribe("policy", into := trainer.blank())
    for _ in range(3):
        trainer.state["w"].view(np.uint8)[:] = trainer.random.integers(256, size=(len(trainer.state["w"]), 256))
        assert await deliver(publisher, trainer.state, updates) < 1.02 * trainer.size and trainer.is_in(into)


async def test_the_state_is_read_at_the_call_and_written_only_by_apply(enter):
    pool, weights, into = await enter(), np.ones(1000), np.zeros(1000)
    updates = pool.subscribe("policy", into)
    publishing = pool.publisher("policy").publish(weights)
    weights[:] = 2
    update = await anext(updates)
    assert (await publishing, update.version, into.any()) == (1, 1, False)
    await pool.publisher("policy").publish(weights)
    later = await anext(updates)
    assert update.apply() is into and (into == 1).all()
    await asyncio.to_thread(later.apply)
    assert (into == 2).all() and update.apply() is into and (into == 2).all()


async def test_an_update_cannot_follow_a_later_one(enter):
    pool = await enter()
    publisher, updates = pool.publisher("policy"), pool.subscribe("policy", into := np.zeros(3))
    early, late = [await anext(updates) for value in (1, 2) if await publisher.publish(np.full(3, value, float))]
    late.apply()
    with pytest.raises(RuntimeError, match="version 1 is out of date"):
        early.apply()
    assert (into == 2).all()


async def test_a_subscriber_that_is_behind_skips_to_the_latest(enter):
    trainer, pool = Trainer(), await enter()
    publisher, updates = pool.publisher("policy"), pool.subscribe("policy", into := trainer.blank())
    await deliver(publisher, trainer.state, updates)
    for _ in range(20):
        await publisher.publish(trainer.step())
    await publisher.close()
    assert (await apply_until(updates, 2)).version == 21 and trainer.is_in(into)


async def test_the_trainers_upload_does_not_grow_with_subscribers_and_a_late_one_costs_nothing(enter):
    trainer, source = Trainer(), await enter()
    publisher, states = source.publisher("policy"), [trainer.blank() for _ in range(6)]
    subscriptions = [(await enter()).subscribe("policy", states[0])]
    await deliver(publisher, trainer.state, *subscriptions)
    for_one, before = await deliver(publisher, trainer.step(), *subscriptions), publisher.stats()["bytes_sent"]
    for state in states[1:]:
        subscriptions.append((await enter()).subscribe("policy", state))
        await apply_until(subscriptions[-1], 2)
    assert publisher.stats()["bytes_sent"] - before < 100
    assert await deliver(publisher, trainer.step(), *subscriptions) < 1.3 * for_one
    assert all(map(trainer.is_in, states))
    await publisher.wait(3)
    assert publisher.stats()["subscribers"] == 6


async def test_two_subscribers_can_link_to_each_other_at_once(enter):
    """They do while there is no publisher. If the links collided, the second would leave the chain for the trainer."""
    enter_topic = (await enter())._directory._enter
    async with await enter_topic("policy", "a") as a, await enter_topic("policy", "b") as b:
        await asyncio.gather(a.wait_for("b"), b.wait_for("a"))
        calls = [(a, b, a), (b, a, b), (a, a, b), (b, b, a)]  # who calls, the source and the follower
        groups = await asyncio.gather(*(own.group([source.me, follower.me]) for own, source, follower in calls))
        assert await asyncio.gather(*(group.broadcast_object(n) for n, group in enumerate(groups))) == [3, 2, 2, 3]


async def test_the_chain_closes_over_one_that_leaves_and_still_sends_only_changes(enter):
    trainer, pool, subscriptions = Trainer(), await enter(), []
    publisher, states = pool.publisher("policy"), [trainer.blank() for _ in range(4)]
    for count, state in enumerate(states, 1):
        subscriptions.append(pool.subscribe("policy", state))
        await publisher.wait_for_subscribers(count)
    await deliver(publisher, trainer.state, *subscriptions)
    for leaver in 1, 0, 0:
        await subscriptions.pop(leaver).aclose()
        del states[leaver]
        assert await deliver(publisher, trainer.step(), *subscriptions) < trainer.size / 100
        assert all(map(trainer.is_in, states))


async def test_a_newcomer_gets_the_weights_after_the_trainer_has_gone(enter):
    trainer, source = Trainer(), await enter()
    first = (await enter()).subscribe("policy", trainer.blank())
    await source.publisher("policy").wait_for_subscribers()
    await source.publisher("policy").publish(trainer.state)
    await source.close()  # which delivers the last version first
    await apply_until((await enter()).subscribe("policy", into := trainer.blank()), 1)
    assert trainer.is_in(into) and (await anext(first)).version == 1


async def test_versions_travel_while_both_loops_are_blocked(enter):
    trainer, pool = Trainer(), await enter()
    publisher, updates = pool.publisher("policy"), pool.subscribe("policy", trainer.blank())
    await publisher.publish(trainer.state)
    spin_until(lambda: publisher.stats()["bytes_sent"] > trainer.size)
    assert (await anext(updates)).version == 1


async def test_a_restarted_publisher_is_followed_from_its_first_version(enter):
    trainer, server = Trainer(), await enter()
    updates, stamps = server.subscribe("policy", into := trainer.blank()), []
    for seed in range(3):
        trainer, source = Trainer(seed=seed), await enter()
        for version in 1, 2:
            await source.publisher("policy").publish(trainer.step())
            stamps.append((update := await apply_until(updates, 1)).stamp)
            assert update.version == version and trainer.is_in(into)
        await source.publisher("policy").wait(2)
        await source.close(timeout=0)
    assert stamps == sorted(set(stamps))


async def test_a_later_publisher_takes_over_and_the_earlier_is_told(enter):
    old, new = [await enter() for _ in range(2)]
    earlier, updates = old.publisher("policy"), old.subscribe("policy", into := np.zeros(3))
    await deliver(earlier, np.ones(3), updates)
    await deliver(new.publisher("policy"), np.full(3, 2.0), updates)
    await until(lambda: earlier.closed)
    with pytest.raises(RuntimeError, match=r"a later publisher of 'policy', pid \d+ .* has taken over.* group="):
        earlier.publish(np.ones(3))
    assert (into == 2).all()


async def test_arrays_that_were_changed_are_noticed_and_mended(enter, caplog):
    trainer, pool = Trainer(), await enter()
    publisher, updates = pool.publisher("policy"), pool.subscribe("policy", into := trainer.blank())
    await deliver(publisher, trainer.state, updates)
    into["w"][17, 3] += 1
    into["layers"][1] = np.full(5, 9)
    await publisher.publish(trainer.step())
    update = await anext(updates)
    assert update.mended == ["into['w']", "into['layers'][1]"] and "into['w'] and 1 more of 'policy'" in caplog.text
    into["w"][:] = 0  # after the check
    update.apply()
    assert trainer.is_in(into)
    await publisher.publish(trainer.step())
    assert (await anext(updates)).mended == []


async def test_a_damaged_piece_is_fetched_again_and_never_handed_out(enter, monkeypatch, caplog):
    def patch(memory, changes):
        real(memory, changes)
        memory[0] ^= next(faults, 0)

    real, faults, trainer, pool = deltas.patch, iter([1, 1]), Trainer(), await enter()
    publisher, updates = pool.publisher("policy"), pool.subscribe("policy", into := trainer.blank())
    await deliver(publisher, trainer.state, updates)
    monkeypatch.setattr(deltas, "patch", patch)
    await deliver(publisher, trainer.step(), updates)
    assert trainer.is_in(into) and "came damaged" in caplog.text


async def test_damage_that_keeps_coming_is_an_error(enter, monkeypatch):
    monkeypatch.setattr(deltas, "unpack", lambda memory, frames: memory.fill(7))
    pool = await enter(transport="tcp")
    await pool.publisher("policy").publish(np.ones(100))
    with pytest.raises(RuntimeError, match="came damaged"):
        await anext(pool.subscribe("policy"))


async def test_wait_names_who_is_late_and_forgets_one_that_breaks_out(enter):
    pool = await enter()
    publisher, updates = pool.publisher("policy"), pool.subscribe("policy", np.zeros(3))
    await publisher.wait(publisher.version - 2)
    await publisher.wait_for_subscribers(1)
    await publisher.publish(np.ones(3))
    await anext(updates)
    with pytest.raises(ValueError, match="version 2 has not been published"):
        await publisher.wait(2)
    with pytest.raises(TimeoutError, match=r"not every subscriber to 'policy' has applied version 1: pid \d+ on"):
        await publisher.wait(1, timeout=0.1)
    with pytest.raises(aiocoll.InitTimeoutError, match="1 of 2 subscribers"):
        await publisher.wait_for_subscribers(2, timeout=0.1)
    del updates
    await publisher.wait(timeout=60)


async def test_wait_counts_a_server_that_subscribes_as_the_trainer_starts(enter):
    pool, into = await enter(), np.zeros(3)
    await pool.publisher("policy").publish(np.ones(3))
    serving = asyncio.create_task(apply_until(pool.subscribe("policy", into), 1))
    await pool.publisher("policy").wait(1)
    assert into.all() and await serving


async def test_giving_up_a_wait_loses_no_update(enter):
    pool = await enter()
    publisher, updates, seen = pool.publisher("policy"), pool.subscribe("policy", np.zeros(3)), []
    for version in range(1, 30):
        await publisher.publish(np.ones(3))
        for attempt in range(10**6):
            waiting = asyncio.ensure_future(anext(updates))
            await asyncio.wait([waiting], timeout=attempt * 1e-4)
            waiting.cancel()
            if not isinstance((outcome := (await asyncio.gather(waiting, return_exceptions=True))[0]), BaseException):
                break
        seen.append(outcome.version == version)
    assert all(seen)


async def test_a_publishers_memory_does_not_grow_with_a_subscribers_lag(enter, monkeypatch):
    def stuck(*arguments):
        thawed.wait()
        return real(*arguments)

    real, thawed, trainer, pool = deltas.patch, threading.Event(), Trainer(1 << 20), await enter()
    publisher, updates = pool.publisher("policy"), pool.subscribe("policy", into := trainer.blank())
    await deliver(publisher, trainer.state, updates)
    monkeypatch.setattr(deltas, "patch", stuck)
    tracemalloc.start()
    try:
        for _ in range(100):
            await publisher.publish(trainer.step())
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        thawed.set()
    assert grown < 5 * trainer.size  # the subscriber's too
    await apply_until(updates, 101)
    assert trainer.is_in(into)


async def test_names_and_pools_keep_apart_and_a_nameless_process_still_finds_its_pool(enter):
    one, other = await enter(job="one"), await enter(job="other")
    for value, (pool, name) in enumerate([(one, "a"), (one, "b"), (other, "a")]):
        await pool.publisher(name).publish(np.full(2, value))
    await other.close(timeout=0)
    nameless = await enter()
    assert [(await anext(nameless.subscribe(name))).apply()[0] for name in "ab"] == [0, 1]
    assert nameless.members() == [one.me, nameless.me]


async def test_closing_the_pool_ends_the_loop_and_leaves_nothing_behind(enter, caplog):
    async def use():
        pool = await enter()
        publisher, updates = pool.publisher("policy"), pool.subscribe("policy", np.zeros(3))
        await publisher.wait_for_subscribers()
        await deliver(publisher, np.ones(3), updates)
        waiting = asyncio.ensure_future(anext(updates, "ended"))
        await pool.close()
        assert await waiting == await anext(updates, "ended") == "ended"
        with pytest.raises(RuntimeError, match="the publisher of 'policy' is closed"):
            publisher.publish(np.ones(3))

    await use()
    gc.collect()
    threads, files = threading.active_count(), descriptors()
    await use()
    await until(lambda: gc.collect() >= 0 and threading.active_count() <= threads and descriptors() <= files)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_copies_are_freed_without_the_garbage_collector(enter, monkeypatch, request):
    def take(self, size):
        copies.append(weakref.ref((memory := real(self, size)).base.obj))
        return memory

    def count():
        return len({id(copy()) for copy in copies if copy() is not None})

    real, copies, weights, pool = Buffers.take, [], np.zeros(4 << 20), await enter()
    monkeypatch.setattr(Buffers, "take", take)
    request.addfinalizer(gc.enable)
    gc.disable()
    publisher = pool.publisher("policy")
    for _ in range(4):  # each leaves in mid-transfer
        await publisher.publish(weights)
        before = publisher.stats()["bytes_sent"]
        async with pool.subscribe("policy"):
            spin_until(lambda: publisher.stats()["bytes_sent"] > before + 10**6)  # noqa: B023
    await until(lambda: count() <= 2)
    await publisher.close()
    await until(lambda: not count())


async def test_a_cancelled_apply_in_a_thread_ends_before_its_lock_is_released(enter, monkeypatch):
    def slow(*arguments):
        loop.call_soon_threadsafe(applying.cancel)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
        real(*arguments)

    real, loop, pool, into = copying.copy_in, asyncio.get_running_loop(), await enter(), np.zeros((20, 3))
    await pool.publisher("policy").publish([np.ones(3) for _ in into])
    update = await anext(pool.subscribe("policy", list(into)))
    monkeypatch.setattr(copying, "copy_in", slow)
    await asyncio.wait([applying := asyncio.create_task(update.apply_in_thread())])
    assert applying.cancelled() and into.all()


ENDING = """
import asyncio, sys, numpy as np, aiocoll

async def main():
    pool = await aiocoll.pool(sys.argv[1], transport="tcp")
    await pool.publisher("policy").wait_for_subscribers()
    await pool.publisher("policy").publish(np.arange(4 << 20))
    if sys.argv[2] == "raises":
        async with pool:
            raise ValueError("the next line")

asyncio.run(main())
"""


@pytest.mark.parametrize("how", ["never closes", "raises"])
async def test_a_trainers_last_version_arrives_however_it_ends(enter, port, how):
    updates = (await enter()).subscribe("policy")
    command = sys.executable, "-c", ENDING, f"tcp://127.0.0.1:{port}", how
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    _, errors = await process.communicate()
    assert errors.endswith(b"ValueError: the next line\n") if how == "raises" else not errors
    assert (await apply_until(updates, 1)).apply()[-1] == (4 << 20) - 1


async def test_status_lists_a_names_publisher_and_subscribers(enter, port):
    pool = await enter(job="rl")
    async with pool.subscribe("policy"):
        await pool.publisher("policy").wait_for_subscribers()
        command = sys.executable, "-m", "aiocoll", "status", f"127.0.0.1:{port}", "--job", "rl"
        output, _ = await (await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)).communicate()
    titles = re.findall(r"(?m)^(\S.*) at \S+: (\d) member", output.decode())
    assert titles == [('pool "rl"', "1"), ('weights "policy" of pool "rl"', "2")]
