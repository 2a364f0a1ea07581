import asyncio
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

    return status


async def test_it_shows_each_call_and_who_is_waited_for(status, monkeypatch):
    monkeypatch.setenv("AIOCOLL_TOKEN", "secret")
    async with ranks(3, token="secret") as groups:
        port = groups[0].store._client.connection.address[1]
        copies = await asyncio.gather(*(group.dup() for group in groups))
        works = [group.all_reduce(np.ones(4)) for group in groups[:2]]
        works += [copies[0].recv(np.ones(1), 1), copies[1].recv(np.ones(1), 0)]
        world, copy = (await status(port, "--timeout", "30")).split('group "world/dup1"')
        assert re.search(rf"0 +\S+ +{os.getpid()} +all_reduce seq=2 +test_status.py:\d+ +[\d.]+ s +rank 2\n", world)
        assert re.search(r"\n  2 .* none; last was dup seq=1 ", world)
        assert "Waiting for rank 2." in world
        assert "Waiting for each other: ranks 0, 1." in copy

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
        output = await status(groups[0].store._client.connection.address[1], "--timeout", "30")
        assert re.findall(r"(\w+) +- +[\d.]+ s +rank 2\n", output) == ["recover", "agree"]
        assert "Waiting for rank 2." in output
        for task in waits:
            task.cancel()
        await asyncio.wait(waits)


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

    async def until_it_says(pattern):
        async with asyncio.timeout(25):
            while not re.search(pattern, output := await status(port, "--timeout", "1")):
                pass
        return output

    try:
        pid = int(dict([(await launcher.stdout.readline()).split() for _ in range(2)])[b"[1]"])
        output = await until_it_says(rf"{pid} +none; last was barrier seq=1 +stuck.py:\d+ .* as of its heartbeat")
        assert "Waiting for rank 1." in output
        os.kill(pid, signal.SIGSTOP)
        await until_it_says(rf"{pid} .* frozen or cut off")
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


@pytest.mark.parametrize("arguments", ["127.0.0.1", ":1", "::1:5", "127.0.0.1:0", "127.0.0.1:1 --timeout nan"])
def test_bad_arguments_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["status", *arguments.split()])
    assert "must be" in capsys.readouterr().err
