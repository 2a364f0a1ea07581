"""A pool's sends and receives, between members in one loop."""

import asyncio
import gc
import weakref

import numpy as np
import pytest
from control_support import until
from processes import finish, holdings, line, scripts

import aiocoll
from aiocoll._pool import correspondent

SIZES = [1, 100_000, 3_000_000]


def pairs_of(pool):
    return [group for group in pool._runtime.groups.copy() if not group.closing]


@pytest.mark.parametrize("size", SIZES)
async def test_a_state_arrives_with_its_sender(enter, transport, size):
    a, b = await enter("a", transport=transport), await enter("b", transport=transport)
    state = {"x": np.arange(size, dtype=np.float32)[::-1], "who": [a.me, (1, 2**80)]}
    _, (sender, got) = await asyncio.gather(a.send(state, b.me), b.recv())
    assert sender == a.me == got["who"][0] and type(got["who"][0]) is aiocoll.Member and got["who"][1] == (1, 2**80)
    assert np.array_equal(got["x"], state["x"]) and got["x"].flags.writeable
    assert (await asyncio.gather(b.send(None, sender.id), a.recv(b.me.id)))[1] == (b.me, None)


async def test_messages_keep_their_order_for_each_sender_and_tag(enter):
    a, b, c = await enter(), await enter(), await enter()
    sends = [
        asyncio.create_task(sender.send((number, np.zeros(SIZES[number % 3 % 2])), c.me, number % 2))
        for number in range(20)
        for sender in (a, b)
    ]
    assert [(await c.recv(b.me, 1))[1][0] for _ in range(10)] == list(range(1, 20, 2))
    assert [(await c.recv(tag=1))[0] for _ in range(10)] == [a.me] * 10
    evens = await asyncio.gather(*(c.recv() for _ in range(20)))
    assert [state[0] for sender, state in evens if sender == a.me] == list(range(0, 20, 2))
    await asyncio.gather(*sends)


@pytest.mark.parametrize("size", SIZES)
async def test_a_send_waits_for_a_receive_and_a_timeout_withdraws_it(enter, size):
    a, b = await enter(), await enter("slow")
    await asyncio.gather(a.send(0, b.me), b.recv())
    with pytest.raises(TimeoutError, match=rf"withdrawn.*member {b.me.id} \(role slow") as caught:
        await a.send(np.zeros(size), b.me, timeout=0.05)
    assert not isinstance(caught.value, aiocoll.GroupError)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(a.send(np.zeros(size), b.me), 0.01)
    assert (await asyncio.gather(a.send("next", b.me), b.recv()))[1][1] == "next"


@pytest.mark.parametrize("size", SIZES)
async def test_giving_up_at_any_turn_of_the_loop_tells_the_truth_and_loses_nothing(enter, size):
    a, b = await enter(), await enter()
    sent, received = [], []
    for turns in range(60):
        x = np.full(size, turns)
        tasks = [asyncio.create_task(a.send(x, b.me)), asyncio.create_task(b.recv())]
        for _ in range(turns // 2):
            await asyncio.sleep(0 if size == 1 else 0.0003)
        tasks[turns % 2].cancel()
        await asyncio.wait([tasks[turns % 2]])
        tasks[1 - turns % 2].cancel()
        await asyncio.wait(tasks)
        x[:] = -1
        sent += [] if tasks[0].cancelled() else [turns]
        received += [] if tasks[1].cancelled() else [tasks[1].result()[1]]
    last = asyncio.create_task(a.send(None, b.me))
    while (state := (await b.recv())[1]) is not None:
        received.append(state)
    await last
    assert [(x.min(), x.max()) for x in received] == [(turns, turns) for turns in sent]


async def test_polling_with_no_patience_gets_a_message_that_waits(enter):
    a, b = await enter(), await enter()
    with pytest.raises(TimeoutError, match="nothing came"):
        await b.recv(timeout=0)
    send = asyncio.create_task(a.send("here", b.me))
    await until(lambda: b._office._inbox._lines)
    assert await b.recv(timeout=0) == (a.me, "here")
    await send


@pytest.mark.parametrize("size", SIZES)
async def test_a_member_can_send_to_itself(enter, size):
    a = await enter()
    x = np.ones(size)
    _, (sender, got) = await asyncio.gather(a.send(x, a.me), a.recv(a.me))
    assert sender == a.me and np.array_equal(got, x) and not np.shares_memory(got, x)


async def test_the_last_message_of_a_member_that_closes_at_once_arrives(enter, transport):
    b = await enter(transport=transport)
    for number in range(25):
        a = await enter(transport=transport)
        unwanted = asyncio.create_task(a.send("never received", b.me, 1))
        receive = asyncio.create_task(b.recv(a.me))
        await a.send(number, b.me)
        await a.close()
        assert (await receive)[1] == number
        with pytest.raises(RuntimeError, match="the pool is closed"):
            await unwanted
        with pytest.raises(aiocoll.PeerLostError):
            await b.recv(a.me, 1)


async def test_a_member_that_leaves_fails_only_the_calls_that_name_it(enter):
    a, b, c = await enter(), await enter("leaver"), await enter()
    named = [asyncio.create_task(call) for call in (a.send(1, b.me), a.recv(b.me))]
    others = [asyncio.create_task(call) for call in (a.recv(), a.send(2, c.me))]
    await until(lambda: len(pairs_of(a)) == 2)
    await b.close()
    for call in (*named, a.send(1, b.me), c.send(1, b.me), c.recv(b.me)):
        with pytest.raises(aiocoll.PeerLostError, match=rf"member {b.me.id} \(role leaver") as caught:
            await call
        assert caught.value.ranks == [b.me.id]
    assert await c.recv() == (a.me, 2)
    await c.send(3, a.me)
    assert await asyncio.gather(*others) == [(c.me, 3), None]


async def test_pairs_connect_when_first_used_and_are_given_up_when_idle(enter, monkeypatch):
    monkeypatch.setattr(correspondent, "IDLE_TIME", 0.2)
    a, b, c = await enter(), await enter(), await enter()
    await a.wait_for(None, 3)
    assert not pairs_of(a)
    for _ in range(2):
        before = holdings()
        await asyncio.gather(a.send(1, b.me), b.send(2, a.me), a.recv(), b.recv())
        assert not pairs_of(c)
        await until(lambda: not a._runtime.groups and not b._runtime.groups)
        gc.collect()
        await until(lambda: holdings()["descriptors"] <= before["descriptors"] + 2)  # noqa: B023


async def test_a_connection_that_breaks_is_replaced_and_loses_nothing(enter):
    a, b = await enter(), await enter()
    sends = asyncio.gather(*(a.send(np.full(SIZES[number % 2], number), b.me) for number in range(40)))
    for number in range(40):
        assert (await b.recv())[1][0] == number
        for group in pairs_of((a, b)[number % 2]):
            group.faults.abort("a test has broken it")
    await sends


async def test_a_connection_that_keeps_breaking_fails_the_send(enter):
    a, b = await enter(), await enter()
    send = asyncio.create_task(a.send(1, b.me))
    while not send.done():
        for group in pairs_of(b):
            group.faults.abort("it ran out of memory")
        await asyncio.sleep(0.001)
    with pytest.raises(aiocoll.PeerLostError, match=r"keeps breaking.*ran out of memory"):
        await send


async def test_a_withdrawal_in_mid_transfer_disturbs_no_other_message(enter):
    a, b = await enter(), await enter()
    await asyncio.gather(a.send(0, b.me), b.recv())
    (pair,), x = pairs_of(a), np.ones(5_000_000)
    send, receive = asyncio.create_task(a.send(x, b.me)), asyncio.create_task(b.recv())
    while not a._office._by_id[b.me.id]._pair._transfers:
        await asyncio.sleep(0)
    send.cancel()
    await asyncio.wait([send])
    await a.send("next", b.me)
    assert await receive == (a.me, "next") and pairs_of(a) == [pair]


async def test_a_busy_sender_does_not_act_on_a_claim_that_was_dropped_meanwhile(enter, port):
    source = """
    async def main():
        async with aiocoll.pool() as pool:
            (to,) = await pool.wait_for("receiver")
            await pool.send("connected", to)
            send = asyncio.create_task(pool.send("late", to, "request 7", timeout=None))
            await asyncio.sleep(0)
            input("offered\\n")
            await pool.recv()
            print(send.cancel())
    asyncio.run(main())
    """
    pool = await enter("receiver")
    async with scripts(source, 1, port) as (process,):
        sender, _ = await pool.recv()
        await line(process)
        await until(lambda: "request 7" in pool._office._inbox._lines)
        with pytest.raises(TimeoutError):
            await pool.recv(tag="request 7", timeout=0)
        await until(lambda: not pool._office._inbox.is_waiting_for_senders)
        process.stdin.write(b"\n")
        await pool.send("awake", sender)
        assert await finish(process) == "True\n"


@pytest.mark.parametrize("kind", ["numpy", "strided", "torch"])
async def test_arrays_that_change_before_their_send_has_ended_are_not_delivered(enter, kind):
    a, b = await enter(), await enter()
    small, large = np.zeros(10), np.zeros((300, 300))
    sent = pytest.importorskip("torch").from_numpy(large) if kind == "torch" else large[:, :: 1 + (kind == "strided")]
    sends = [asyncio.create_task(a.send({"w": x}, b.me)) for x in (sent, small)]
    small += 0.1
    large += 0.1
    assert not (await b.recv())[1]["w"].any()
    with pytest.raises(RuntimeError, match="changed before its send had ended"):
        await sends[0]
    await sends[1]


async def test_a_send_that_has_ended_holds_no_array(enter):
    a, b = await enter(), await enter()
    x = np.ones(SIZES[1])
    alive = weakref.ref(x)
    await asyncio.gather(a.send(x, b.me), b.recv())
    del x
    assert alive() is None


async def test_bad_arguments_are_refused_by_name(enter, monkeypatch):
    a, b = await enter(), await enter()
    for call, error, words in [
        (lambda: a.send(object(), b.me), TypeError, "state"),
        (lambda: a.send(1, [b.me]), TypeError, "give a list"),
        (lambda: a.send(1, b.me, -1), ValueError, "tag"),
        (lambda: a.recv(timeout=-1), ValueError, "timeout"),
        (lambda: a.send(1, 7), aiocoll.PeerLostError, "member 7 is not in the pool"),
        (lambda: a.wait_for(3), TypeError, "role"),
        (lambda: enter(" "), ValueError, "role"),
        (lambda: asyncio.to_thread(asyncio.run, a.recv()), RuntimeError, "loop"),
    ]:
        with pytest.raises(error, match=words):
            await call()
    monkeypatch.setattr(correspondent, "MAX_SENDS", 1)
    first = asyncio.create_task(a.send(1, b.me))
    await asyncio.sleep(0)
    with pytest.raises(ValueError, match="already wait"):
        await a.send(2, b.me)
    assert (await asyncio.gather(first, b.recv()))[1][1] == 1


async def test_op_timeout_counts_for_a_receive_from_anyone_only_if_it_is_given(enter):
    with pytest.raises(TimeoutError):
        await (await enter(op_timeout=0.01)).recv()
    assert (await enter())._idle_timeout == float("inf")
