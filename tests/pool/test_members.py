"""Who is in a pool, while members and its store come and go."""

import asyncio
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from control_support import is_stopped, until
from processes import finish, holdings, line, scripts

import aiocoll
from aiocoll._pool import pairs

# It answers each message with the same, and obeys some.
ECHO = """
import time
async def main():
    async with aiocoll.pool(role="echo", peer_timeout=float(os.environ.get("SILENCE", 30))) as pool:
        print("in")
        while True:
            sender, state = await pool.recv()
            if state == "hang":
                time.sleep(1000)
            if state == "hold the GIL":
                import ctypes; ctypes.PyDLL(None).sleep(3)
            if state == "send and freeze":
                asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGSTOP)
                state = np.ones(3_000_000)
            try:
                await pool.send(state, sender)
            except aiocoll.PeerLostError:
                pass
aiocoll.run(main())
"""


async def echoes(pool, member, state="hello"):
    await pool.send(state, member)
    return await pool.recv(member) == (member, state)


def by_pid(members, process):
    return next(member for member in members if member.pid == process.pid)


async def test_members_have_roles_and_ids_that_grow(enter):
    trainer = await enter(" Trainer ")
    changes, waiting = trainer.changes(), asyncio.create_task(trainer.wait_for("worker", 2))
    first = await enter("worker")
    assert await anext(changes) == ([first.me], []) and not waiting.done()
    second = await enter("WORKER")
    assert await waiting == [first.me, second.me] == trainer.members("worker")
    assert (await anext(changes)).came == [second.me]
    assert second.members() == [trainer.me, first.me, second.me] and second.members("trainer")[0].role == "Trainer"
    await first.close()
    assert (await anext(changes)).left == [first.me]
    assert (await enter()).me.id > second.me.id > first.me.id
    await trainer.close()
    assert len([change async for change in changes]) <= 1
    with pytest.raises(RuntimeError, match="the pool is closed"):
        await trainer.recv()


async def test_waiting_in_vain_says_which_roles_there_are(enter):
    with pytest.raises(aiocoll.InitTimeoutError, match=r"0 of 1 members with the role 'trainr'.*'trainer'"):
        await (await enter("trainer")).wait_for("trainr", timeout=0.01)


async def test_pools_of_different_names_never_meet_and_share_a_store_with_a_job(enter, port):
    a = await enter(job="a")
    assert (await enter()).members()[0] == a.me
    b = await enter(job="B")
    assert b.members() == [b.me]
    with pytest.raises(aiocoll.StoreError, match="several pools: 'a', 'b'"):
        await enter()
    async with aiocoll.init(f"tcp://127.0.0.1:{port}", rank=0, world_size=1, job="b") as group:
        assert await group.all_reduce(1) == 1 and len((await enter(job="b")).members()) == 2


async def test_entering_leaves_nothing_open_if_it_is_cancelled_or_closed(port):
    before = holdings()
    for turns in (1, 3, 10, 30):
        opening = asyncio.ensure_future(aiocoll.pool(f"tcp://127.0.0.1:{port}"))
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        opening.cancel()
        await asyncio.wait([opening])
        if not opening.cancelled():
            await opening.result().close()
    await until(lambda: holdings()["threads"] == before["threads"])


async def test_the_first_member_hosts_the_store_and_another_takes_over(port):
    async with scripts(ECHO, 1, port) as (host,):
        assert await line(host) == "in"
        async with aiocoll.pool(f"tcp://127.0.0.1:{port}") as a, aiocoll.pool(f"tcp://127.0.0.1:{port}") as b:
            await a.wait_for(None, 3)
            (dead,), before, changes = a.members("echo"), (a.me, b.me), a.changes()
            host.kill()
            assert await anext(changes) == ([], [dead]) and (a.me, b.me) == before
            async with aiocoll.pool(f"tcp://127.0.0.1:{port}") as c:
                assert await anext(changes) == ([c.me], []) and c.members() == [*before, c.me]


async def test_messages_go_on_without_a_store_and_ids_outlive_its_restart(port):
    store = await aiocoll.serve_store("127.0.0.1", port)
    async with aiocoll.pool(f"tcp://127.0.0.1:{port}") as a, aiocoll.pool(f"tcp://127.0.0.1:{port}") as b:
        before, changes = await a.wait_for(None, 2), a.changes()
        await store.close()
        assert (await asyncio.gather(a.send(1, b.me), b.recv()))[1] == (a.me, 1)
        async with aiocoll.serve_store("127.0.0.1", port), aiocoll.pool(f"tcp://127.0.0.1:{port}") as c:
            assert await c.wait_for(None, 3) == [*before, c.me] and await anext(changes) == ([c.me], [])


async def test_a_member_keeps_its_id_if_the_store_moves_while_it_holds_the_gil(port):
    host = await aiocoll.pool(f"tcp://127.0.0.1:{port}")
    async with aiocoll.pool(f"tcp://127.0.0.1:{port}") as pool, scripts(ECHO, 1, port):
        (member,) = await pool.wait_for("echo")
        await pool.send("hold the GIL", member)
        await host.close()
        assert await pool.recv(member) == (member, "hold the GIL")
        await until(lambda: not pool._roster.unconfirmed())
        assert pool.members() == [pool.me, member]


async def test_a_killed_member_fails_its_calls_and_leaves(enter, port):
    pool = await enter()
    async with scripts(ECHO, 2, port) as (known, stranger):
        members, changes = await pool.wait_for("echo", 2), pool.changes()
        assert await echoes(pool, by_pid(members, known))
        waiting = asyncio.create_task(pool.recv(by_pid(members, known)))
        for process in (known, stranger):
            process.kill()
            await process.wait()
        for call in (waiting, pool.send(1, by_pid(members, stranger))):
            with pytest.raises(aiocoll.PeerLostError, match="died"):
                await call
        while pool.members("echo"):
            assert (await anext(changes)).left


async def test_hung_and_frozen_members_delay_no_other(enter, port):
    pool = await enter()
    async with scripts(ECHO, 3, port, SILENCE="1000") as processes:
        members = await pool.wait_for("echo", 3)
        hung, frozen, healthy = (by_pid(members, process) for process in processes)
        await pool.send("hang", hung)
        await pool.send("send and freeze", frozen)
        await is_stopped(frozen.pid)
        stuck = [asyncio.create_task(pool.send(np.ones(size), to)) for to in (hung, frozen) for size in (1, 10**6)]
        for number in range(50):
            await pool.send(number, healthy)
            assert await pool.recv() == (healthy, number)
        for task in stuck:
            assert task.cancel()
        await asyncio.wait(stuck)
        processes[1].send_signal(signal.SIGCONT)
        sender, state = await pool.recv()
        assert sender == frozen and state.sum() == 3_000_000 and await echoes(pool, frozen)


async def test_a_frozen_member_is_lost_and_comes_back_with_a_new_id(enter, port):
    pool = await enter()
    async with scripts(ECHO, 1, port, SILENCE="1") as (process,):
        (old,), changes = await pool.wait_for("echo"), pool.changes()
        assert await echoes(pool, old)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(aiocoll.PeerLostError, match="silent"):
            await pool.send("never delivered", old)
        assert await anext(changes) == ([], [old])
        process.send_signal(signal.SIGCONT)
        (new,) = (await anext(changes)).came
        assert new.id > old.id and new.pid == old.pid and await echoes(pool, new)
        with pytest.raises(aiocoll.PeerLostError):
            await pool.send(1, old)


async def test_a_member_that_holds_the_gil_is_only_late(enter, port, monkeypatch):
    pool, other = await enter(), await enter()
    monkeypatch.setattr(pairs, "forming_timeout", lambda _: 1.0)
    async with scripts(ECHO, 1, port, SILENCE="1.5"):
        (member,) = await pool.wait_for("echo")
        await pool.send("hold the GIL", member)
        assert await asyncio.gather(pool.recv(), echoes(other, member)) == [(member, "hold the GIL"), True]
        assert pool.members("echo") == [member]


async def test_the_last_message_of_a_process_that_exits_without_closing_arrives(enter, port):
    source = """
    async def main():
        pool = await aiocoll.pool()
        (to,) = await pool.wait_for("receiver")
        asyncio.ensure_future(pool.send("unwanted", to, 1))
        await pool.send(RANK, to)
    asyncio.run(main())
    """
    pool = await enter("receiver")
    async with scripts(source, 3, port) as processes:
        assert sorted([(await pool.recv())[1] for _ in processes]) == [0, 1, 2]
        assert [await finish(process) for process in processes] == [""] * 3


async def test_status_lists_a_pools_members_and_its_groups(enter, port):
    a, b = await enter("front", job="search"), await enter("shard", job="search")
    groups = await asyncio.gather(*(each.group([a.me, b.me]) for each in (a, b)))
    waiting = groups[0].barrier(key="r7")
    command = [sys.executable, "-m", "aiocoll", "status", f"127.0.0.1:{port}"]
    output = await asyncio.to_thread(subprocess.check_output, command, text=True)
    assert f'pool "search" at 127.0.0.1:{port}: 2 members' in output and f"{b.me.id}  shard" in output
    assert re.search(r"""front .* shard .* barrier\(key='r7'\) of "pool: front \+ shard" at test_members.py:""", output)
    await asyncio.gather(waiting, groups[1].barrier(key="r7"))


def test_the_launcher_replaces_a_member_and_ends_well(tmp_path):
    (script := tmp_path / "program.py").write_text("""
import os, aiocoll
async def main():
    async with aiocoll.pool(role="boss" if os.environ["RANK"] == "0" else "worker", peer_timeout=1) as pool:
        if pool.me.role == "worker":
            _, order = await pool.recv()
            order and os.kill(os.getpid(), order)
            return
        for order in (9, 19, 0):
            (worker,), changes = await pool.wait_for("worker"), pool.changes()
            await pool.send(order, worker)
            while worker not in (await anext(changes)).left:
                pass
        print("three workers")
aiocoll.run(main())
""")
    command = [sys.executable, "-m", "aiocoll", "run", "-n", "2", "--max-restarts", "2", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "three workers" in done.stdout, done.stdout + done.stderr
