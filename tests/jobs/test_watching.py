"""`aiocoll status` on a running job. With no address it runs on a host of its own, so as to find no other test's."""

import asyncio
import contextlib
import json
import os
import pty
import re
import signal
import sys
import termios
import urllib.request

import hosts as namespaces
import pytest
from control_support import reserve_port
from jobs.programs import COUNTER, all_end, all_reach
from prometheus_client.parser import text_string_to_metric_families

SLOW = COUNTER.replace("asyncio.sleep(0.01)", 'asyncio.sleep(float(os.environ.get("PAUSE", 0)))')


@pytest.fixture
def two_hosts():
    if not namespaces.available():
        pytest.skip("needs root and network namespaces")
    with namespaces.Hosts(2) as hosts:
        yield [hosts.command(host) for host in range(2)]


@contextlib.asynccontextmanager
async def terminal(rows, *command):
    """Gives a function that returns the next frame that matches, and the process."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (rows, 80))
    environment = {name: value for name, value in os.environ.items() if name not in ("LINES", "COLUMNS")}
    process = await asyncio.create_subprocess_exec(*command, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    reader = asyncio.StreamReader()
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(ours, "rb", 0)
    )

    async def until(pattern):
        while True:
            drawn = (await reader.readuntil(b"\x1b[J")).decode()
            frame = re.sub(r"\x1b\[\??\d*\w|\r", "", drawn)
            assert drawn.startswith("\x1b[H") and frame.count("\n") < rows and max(map(len, frame.split("\n"))) <= 80
            if re.search(pattern, frame):
                return frame

    try:
        yield until, process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        pipe.close()


async def test_watching_shows_a_slow_rank_a_death_a_newcomer_and_the_end(programs, two_hosts):
    here, _ = two_hosts
    watch = *here, sys.executable, "-m", "aiocoll", "status", "--watch", "--interval", "0.2", "--timeout", "30"
    async with terminal(24, *watch) as (until, watcher):
        await until("no job on this machine")
        ranks = [
            await programs.start(SLOW, RANK=rank, WORLD_SIZE=3, PAUSE=0.2 * (rank == 2), on=here) for rank in range(3)
        ]
        slowest = rf"Slowest: rank \d \(host \S+, pid {ranks[2].pid}\)"
        frame = await until(slowest)
        assert re.search(r"3 ranks, step \d+, [\d.]+ (steps/s|s a step), [\d.]+ k?B/s", frame) and "world" not in frame

        await ranks[1].kill()
        await until(rf"(?s)2 ranks.*{slowest}.*step \d+: member 1 \(host \S+, pid {ranks[1].pid}\) died")
        newcomer = await programs.start(SLOW, on=here)
        await until(rf"(?s)3 ranks.* died\n.*member 3 \(host \S+, pid {newcomer.pid}\) came")

        await all_end(programs, ranks[0], ranks[2], newcomer)
        await until(r"(?s)no job on this machine.*As it was at .* died")
        watcher.send_signal(signal.SIGINT)
        assert await watcher.wait() == 130


async def test_a_job_that_is_taller_than_the_terminal_keeps_its_findings(programs):
    source = """
        async def main():
            address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
            groups = await asyncio.gather(*(aiocoll.init(address, rank=rank, world_size=12) for rank in range(12)))
            await asyncio.gather(*(group.barrier() for group in groups if group.rank != 9))
        asyncio.run(main())
    """
    await programs.start(source)
    watch = sys.executable, "-m", "aiocoll", "status", f"127.0.0.1:{programs.port}", "--watch", "--interval", "0.2"
    async with terminal(10, *watch) as (until, _):
        assert re.search(r"(?s)\n  9 .*\n  and \d more\n", await until("12 ranks(?s:.*)Waiting for rank 9 "))


async def test_with_no_address_it_finds_a_job_that_has_a_token_of_its_own_on_this_host_alone(programs, two_hosts):
    here, there = two_hosts
    ranks = await programs.ranks(2, on=here, OPTIONS={"token": "not the user's", "job": "mine", "transport": "tcp"})
    await all_reach(2, *ranks)
    report = json.loads(await (await programs.aiocoll("status", "--json", "--timeout", 30, on=here)).finish())
    (job,) = report["jobs"]
    assert (report["version"], job["name"]) == (1, "mine") and "not the user's" not in str(report)
    assert [member["pid"] for member in job["members"]] == [rank.pid for rank in ranks]
    assert "no job on this machine" in await (await programs.aiocoll("status", on=there)).finish(1)

    as_nobody = "import os, sys, encodings.idna, aiocoll._cli as cli; os.setuid(65534); sys.exit(cli.main(['status']))"
    assert "no job on this machine" in await (await programs.command("-c", as_nobody, on=here)).finish(1)
    await all_end(programs, *ranks)


async def test_the_job_says_why_each_member_has_gone(programs):
    source = COUNTER.replace(
        "if stop:", 'assert not os.path.exists(f"fail-{os.getpid()}"), "no disk"\n' + 20 * " " + "if stop:"
    )
    source = source.replace(
        " as job:\n", " as job:\n            signal.signal(signal.SIGTERM, lambda *_: job.leave())\n"
    )
    await programs.store()
    *stayers, leaver, raiser, sleeper = ranks = await programs.ranks(5, source)
    await all_reach(5, *ranks)
    ends = lambda: leaver.signal(signal.SIGTERM), lambda: programs.touch(f"fail-{raiser.pid}")
    for size, end in zip((4, 3, 2), [*ends, lambda: sleeper.signal(signal.SIGSTOP)], strict=True):
        end()
        await all_reach(size, *stayers)
    status = await programs.aiocoll("status", f"127.0.0.1:{programs.port}", "--json", "--timeout", 10)
    (job,) = json.loads(await status.finish())["jobs"]
    assert [(change["id"], change["event"], change["reason"]) for change in job["changes"]] == [
        (2, "left", None),
        (3, "left", "it raised AssertionError: no disk"),
        (4, "lost", "it was frozen or cut off"),
    ]
    await all_end(programs, *stayers)


async def test_prometheus_can_scrape_every_member_from_one_address(programs):
    ranks = await programs.ranks(2)
    await all_reach(2, *ranks)
    with reserve_port() as reserved:
        port, store = reserved.getsockname()[1], f"127.0.0.1:{programs.port}"
        exporter = await programs.aiocoll("status", store, "--prometheus", port, "--timeout", 30)
        url = (await exporter.until(r"Serving (\S+)"))[1]
        assert "cannot serve" in await (await programs.aiocoll("status", store, "--prometheus", port)).finish(1)
        with await asyncio.to_thread(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, url) as page:
            families = {each.name: each for each in text_string_to_metric_families(page.read().decode())}
    assert families["aiocoll_stores_unreachable"].samples[0].value == 0
    assert (families["aiocoll_steps"].type, families["aiocoll_step"].type) == ("counter", "gauge")
    assert {each.labels["member"]: each.value > 0 for each in families["aiocoll_steps"].samples} == {
        "0": True,
        "1": True,
    }
    await all_end(programs, *ranks)
