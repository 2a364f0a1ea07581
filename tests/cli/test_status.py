import asyncio
import itertools
import json
import os
import re
import signal
import sys

import numpy as np
import pytest
from control_support import until
from processes import PRELUDE

import aiocoll
from aiocoll._cli import main
from aiocoll.testing import ranks


@pytest.fixture
def status(capsys):
    async def status(port, *options, code=0):
        assert await asyncio.to_thread(main, ["status", f"127.0.0.1:{port}", *options]) == code
        return "".join(capsys.readouterr())

    async def until_it_says(port, pattern, timeout="30"):
        async with asyncio.timeout(60):
            while not re.search(pattern, output := await status(port, "--timeout", timeout)):
                await asyncio.sleep(0.05)
        return output

    status.until_it_says = until_it_says
    return status


def port_of(group):
    return group.store._client.connection.address[1]


async def test_it_shows_each_call_and_who_is_waited_for(status, monkeypatch):
    monkeypatch.setenv("AIOCOLL_TOKEN", "secret")
    async with ranks(3, token="secret") as groups:
        port, copies = port_of(groups[0]), await asyncio.gather(*(group.dup() for group in groups))
        works = [copies[0].recv(np.ones(1), 1), copies[1].recv(np.ones(1), 0)]
        output = await status.until_it_says(port, "Waiting for each other: ranks 0, 1.")
        assert re.search(
            r'\n  0 .* rank 1 +[\d.]+ s in recv\(float64\[1\], src=1, tag=0\) of "dup 1" at test_s', output
        )

        works += [group.all_reduce(np.ones(4)) for group in groups[:2]]
        output = await status.until_it_says(port, rf"Waiting for rank 2 \(host \S+, pid {os.getpid()}\).")
        assert re.search(r"\n +rank 2 +[\d.]+ s in all_reduce seq=2 at test_status.py:\d+\n", output)
        await status.until_it_says(port, r"\n  0 .* \d\d+% ")  # though no call has ended
        assert re.search(r"\n  2 .* after dup seq=1\n", output)

        groups[2].abort("red \x1b[31m\nalert")
        copies[2].abort()
        await asyncio.gather(*works, *(group.wait_broken() for group in groups), return_exceptions=True)
        assert "red \\x1b[31m\\nalert" in await status(port, "--timeout", "30")

        monkeypatch.setenv("AIOCOLL_TOKEN", "wrong")
        assert "token" in await status(port, "--timeout", "30", code=1)


async def test_it_shows_who_keeps_a_broken_group_from_recovering(status):
    async with ranks(3, token="") as groups:
        waits = [asyncio.create_task(call) for call in (groups[0].recover(), groups[1].agree(True))]
        await until(lambda: all(group._local.waits and group._local.membership.broken for group in groups[:2]))
        output = await status.until_it_says(port_of(groups[0]), "Waiting for rank 2 ")
        assert re.findall(r"rank 2 +[\d.]+ s in (\w+)\n", output) == ["recover", "agree"]
        for task in waits:
            task.cancel()
        await asyncio.wait(waits)


async def test_groups_have_the_names_by_which_the_program_made_them(status):
    async def make(group):
        half = await group.split("even" if group.rank != 1 else "odd")
        return [await half.dup(), await group.new_group([0, 2])] if group.rank != 1 else []

    async with ranks(3, token="") as groups:
        made, *_ = await asyncio.gather(*map(make, groups))
        works = [each.barrier() for each in made]
        (job,) = json.loads(await status(port_of(groups[0]), "--json", "--timeout", "30"))["jobs"]
        calls = {call["group"]: call["waits_for"] for call in job["members"][0]["calls"]}
        assert calls == {"dup 1 of split 'even'": [2], "ranks 0, 2": [2]}  # which is their rank 1
        for work in works:
            work.cancel()
        await asyncio.wait(works)


async def test_a_side_tasks_receive_is_no_hold_up_while_calls_go_on(status):
    async def work(group):
        while await group.all_reduce(int(not is_over), "min"):
            await asyncio.sleep(0.01)

    async with ranks(2, token="") as groups:
        is_over, receives = False, [group.recv_object(1 - group.rank) for group in groups]
        working = asyncio.gather(*map(work, groups))
        while True:
            (job,) = json.loads(await status(port_of(groups[0]), "--json", "--timeout", "30"))["jobs"]
            calls = [call for member in job["members"] for call in member["calls"] if "recv" in call["call"]]
            if sum(call["seconds"] > 1 for call in calls) == 2 and job["members"][0]["last_call"]["seconds"] < 1:
                break
        assert not job["deadlocked"]
        is_over = True
        await asyncio.gather(working, *(group.send_object(0, 1 - group.rank) for group in groups), *receives)


async def test_the_slow_rank_is_found_across_groups_and_one_that_waits_for_its_messages_is_not(status):
    """Rank 3 keeps rank 2 in a collective, and rank 1 in a receive, for which rank 1 then keeps rank 0."""

    async def work(group):
        pair, side = await group.split(group.rank // 2), await group.dup()
        ending = side.barrier() if group.rank else None  # which waits throughout
        for turn in itertools.count():
            if group.rank == 3:
                await asyncio.sleep(0.2)  # the lateness under test
                await group.send_object(None, 1)
            if group.rank == 1:
                await group.recv_object(3)
            await pair.barrier()
            if turn % 5 == 4 and await group.all_reduce(int(is_over), "min"):
                return await (ending or side.barrier())

    async with ranks(4, token="") as groups:
        is_over, working = False, asyncio.gather(*map(work, groups))
        await status.until_it_says(port_of(groups[0]), r"Slowest: rank 3 ")
        is_over = True
        await working


async def test_a_circle_of_waits_names_no_bystander_and_a_job_that_hangs_has_no_rate(status):
    async def work(job):
        async for step in job.steps():
            async with step as group:
                if step.number == 5:
                    await group.recv_object([1, 0, 0, 2][group.rank])

    async def enter(rank, address):
        async with aiocoll.elastic({}, init_method=address, rank=rank, world_size=4) as job:
            await work(job)

    async with aiocoll.serve_store("127.0.0.1", 0) as store:
        tasks = [asyncio.create_task(enter(rank, f"tcp://127.0.0.1:{store.port}")) for rank in range(4)]
        await status.until_it_says(store.port, r"(?s)step 5, no step for \d+ s.*each other: ranks 0, 1\.")
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_pools_member_that_goes_on_sending_is_not_held_up_by_its_side_task(status, enter, port):
    learner, actor = await enter("learner"), await enter("actor")
    stop = asyncio.create_task(actor.recv(learner.me, "stop"))
    while True:
        await asyncio.gather(actor.send(None, learner.me), learner.recv())
        (pool,) = json.loads(await status(port, "--json", "--timeout", "30"))["pools"]
        if pool["members"][1]["calls"][0]["seconds"] > 1 > pool["members"][1]["last_call"]["seconds"]:
            break
    assert not pool["waiting_for"]
    stop.cancel()


async def test_a_closed_pipe_ends_it_quietly(port):
    async with aiocoll.serve_store("127.0.0.1", port):
        reading, writing = os.pipe()
        os.close(reading)
        command = sys.executable, "-m", "aiocoll", "status", f"127.0.0.1:{port}", "--watch"
        process = await asyncio.create_subprocess_exec(*command, stdout=writing, stderr=asyncio.subprocess.PIPE)
        os.close(writing)
        assert (await process.communicate(), process.returncode) == ((None, b""), 141)


async def test_a_pool_shows_its_waits_its_messages_and_who_came_and_left(status, enter, port):
    trainer, worker, passer = await enter("trainer"), await enter("worker"), await enter("passer")
    await asyncio.gather(worker.send(np.ones(1 << 16), trainer.me), trainer.recv(), trainer.wait_for("passer"))
    await passer.close()
    receive = asyncio.create_task(worker.recv(trainer.me, "weights"))
    output = await status.until_it_says(port, r"(?s)Waiting for trainer .*passer \d+ .* left")
    assert re.search(r"worker .* trainer +[\d.]+ s in recv\(tag='weights'\)", output)
    (pool,) = json.loads(await status(port, "--json", "--timeout", "30"))["pools"]
    changes = [(change["role"], change["event"]) for change in pool["changes"]]
    assert changes == [("worker", "came"), ("passer", "came"), ("passer", "left")]
    receiver, sender = (member["stats"] for member in pool["members"])
    assert (sender["messages_sent"], receiver["messages_received"], receiver["members"]) == (1, 1, 2)
    assert sender["bytes_sent_shm"] >= 8 << 16 and pool["bytes_per_second"] is not None
    receive.cancel()


STUCK = """
import ctypes
async def main():
    async with aiocoll.init() as group:
        await group.barrier()
        print(os.getpid())
        if RANK == 1:
            ctypes.PyDLL(None).sleep(100)  # holds the GIL
        await group.barrier()
asyncio.run(main())
"""


async def test_a_rank_that_cannot_answer_is_described_by_its_peers(status, port, tmp_path, monkeypatch):
    monkeypatch.setenv("AIOCOLL_TOKEN", "secret")
    (script := tmp_path / "stuck.py").write_text(PRELUDE + STUCK)
    command = [sys.executable, "-m", "aiocoll", "run", "-n", "2", "--port", str(port), script]
    launcher = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)

    try:
        pid = int(dict([(await launcher.stdout.readline()).split() for _ in range(2)])[b"[1]"])
        row = rf"{pid} +after barrier seq=1 at stuck.py:\d+\n  Rank 1 .* may hold the GIL"
        await status.until_it_says(port, rf"{row}.*\n  Waiting for rank 1 ", timeout="1")
        os.kill(pid, signal.SIGSTOP)
        await status.until_it_says(port, rf"pid {pid}\): .* frozen or cut off", timeout="1")
    finally:
        launcher.kill()
        await launcher.communicate()


async def test_no_store_and_no_job_are_told_apart(status, port):
    assert "no store answers" in await status(port, code=1)
    async with aiocoll.serve_store("127.0.0.1", port):
        assert "No job has formed" in await status(port, "--timeout", "30")
        busy = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "aiocoll",
            "run",
            "-n",
            "1",
            "--port",
            str(port),
            __file__,
            stderr=asyncio.subprocess.PIPE,
        )
        assert b"Choose another --port" in (await busy.communicate())[1]


@pytest.mark.parametrize(
    "arguments", ["127.0.0.1", ":1", "::1:5", "127.0.0.1:0", "--timeout nan", "--interval 0", "--prometheus 70000"]
)
def test_bad_arguments_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["status", *arguments.split()])
    assert "must be" in capsys.readouterr().err
