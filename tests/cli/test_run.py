import asyncio
import os
import signal
import textwrap

import pytest
from cli.launched import alive, finish
from control_support import until


async def test_ranks_get_their_variables_and_arguments(launch, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    source = """
        import os, sys
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE OMP_NUM_THREADS"
        print(*map(os.environ.get, names.split()), "AIOCOLL_TOKEN" in os.environ, *sys.argv[1:])
    """
    status, out, _ = await finish(await launch(source, program=["-m", "job0", "-n", "5", "--help"]))
    assert status == 0
    assert sorted(out.splitlines()) == [f"[{n}] {n} 2 {n} 2 7 False -n 5 --help" for n in range(2)]


@pytest.mark.parametrize(("size", "program", "complaint"), [("0", "job0.py", "from 1"), ("1", "no.py", "no such")])
async def test_bad_usage_is_named(launch, size, program, complaint):
    status, _, err = await finish(await launch("", "-n", size, program=[program]))
    assert status == 2
    assert complaint in err


async def test_eight_jobs_start_together(launch):
    source = "async def main():\n    await (await arrive()).close()\nasyncio.run(main()); print(rank)"
    for status, out, err in await asyncio.gather(*map(finish, [await launch(source) for _ in range(8)])):
        assert (status, sorted(out.splitlines()), err) == (0, ["[0] 0", "[1] 1"], "")


async def test_a_progress_bar_shows_before_its_line_ends(launch):
    process = await launch("import time; print('\\r1%\\r2%', end=''); time.sleep(1000)", "-n", "1")
    assert await process.stdout.readuntil(b"2%") == b"\r[0] 1%\r[0] 2%"


async def test_heavy_output_arrives_whole_and_marked(launch):
    source = "import os\nr = os.environ['RANK']\nfor _ in range(5000): print(r * 99)\nprint(r * 1_000_000, end='')"
    _, out, _ = await finish(await launch(source))
    counts = {"[0]": 0, "[1]": 0}
    for line in out.splitlines():
        prefix, _, text = line.partition(" ")
        if text:
            assert set(text) == {prefix[1]}
            counts[prefix] += len(text)
    assert set(counts.values()) == {5000 * 99 + 1_000_000}


@pytest.mark.parametrize(("ending", "expected"), [("os._exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)])
async def test_the_first_failure_sets_the_status_and_the_rest_may_speak_before_they_are_ended(launch, ending, expected):
    source = f"""
        async def main():
            store = (await arrive()).store
            await store.barrier("enlisted", rank, 3)
            if rank == 1:
                {ending}
            if rank == 0:
                while len(await store._client.members()) == 3:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.2)
                sys.exit("I saw it die")
            time.sleep(1000)
        asyncio.run(main())
    """
    status, _, err = await finish(await launch(source, "-n", "3"))
    assert status == expected
    assert "[0] I saw it die" in err
    assert err.splitlines()[-1].startswith("aiocoll run: rank 1 ")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_no_rank_or_child_of_one_outlives_a_signal_to_the_launcher(launch, number):
    source = """
        import os, subprocess, time
        try:
            print(os.getpid(), subprocess.Popen(["sleep", "1000"]).pid)
            time.sleep(1000)
        except KeyboardInterrupt:
            print("interrupted")
    """
    process = await launch(source)
    pids = [int(pid) for _ in range(2) for pid in (await process.stdout.readline()).split()[1:]]
    os.kill(process.pid, number)
    status, out, _ = await finish(process)
    assert status == (-number if number == signal.SIGKILL else 128 + number)
    assert out.count("interrupted") == 2 * (number == signal.SIGINT)
    await until(lambda: not any(map(alive, pids)))


ELASTIC = """
    import aiocoll
    async def main():
        async with aiocoll.join() if joining else aiocoll.init(peer_timeout=1) as group:
            await body(group)
    asyncio.run(main())
"""


async def run_elastic(launch, body, size=2):
    source = textwrap.dedent(body) + textwrap.dedent(ELASTIC)
    return await finish(await launch(source, "-n", str(size), "--max-restarts", "1"))


@pytest.mark.parametrize("admitted", [True, False])
async def test_a_replacement_outlives_the_other_members_only_if_admitted(launch, admitted):
    body = f"""
        if joining and not {admitted}:
            time.sleep(1000)

        async def body(group):
            if joining:
                await group.wait_broken()
                time.sleep(0.5)
                print("replacement", os.environ["AIOCOLL_RESTART"])
            elif rank == 1:
                await asyncio.gather(group.recv_object(0), group.recv_object(2))
                os._exit(5)
            else:
                group.send_object(None, 1)
                await group.wait_broken()
                (await group.recover(min_size={2 + admitted})).abort()
    """
    status, out, err = await run_elastic(launch, body, 3)
    assert (status, out) == (0, "[1] replacement 1\n" * admitted), err
    assert "exited with status 5; starting a replacement (1 of 1)" in err or not admitted


async def test_a_failure_that_the_others_never_recover_from_sets_the_status(launch):
    body = """
        async def body(group):
            await group.barrier()
            if rank == 0:
                os._exit(6)
            while not await group.store._client.queue():
                await asyncio.sleep(0.01)
    """
    status, _, err = await run_elastic(launch, body)
    assert status == 6
    assert err.endswith("exited with status 6, and the job did not recover from that\n")


async def test_a_rank_that_dies_before_the_job_forms_is_started_again_to_call_init(launch):
    body = """
        if rank == 1 and "AIOCOLL_RESTART" not in os.environ:
            os._exit(5)

        async def body(group):
            print(await group.all_gather_object(joining))
    """
    status, out, _ = await run_elastic(launch, body)
    assert (status, sorted(out.splitlines())) == (0, ["[0] [False, False]", "[1] [False, False]"])


async def test_a_frozen_rank_that_was_left_out_does_not_keep_the_launcher(launch):
    body = """
        async def body(group):
            await group.store.barrier("entered", rank, 3)  # one in the group could still fail on a slower rank
            if rank == 2:
                os.kill(os.getpid(), signal.SIGSTOP)
            await group.wait_broken()
            await (await group.recover()).barrier()
    """
    status, _, err = await run_elastic(launch, body, 3)
    assert status == 0
    assert "the job goes on without rank 2" in err


async def test_a_replacement_that_gives_up_waiting_does_not_end_the_job(launch):
    body = """
        async def give_up():
            async with aiocoll.connect_store("127.0.0.1", int(os.environ["AIOCOLL_STORE"].split(":")[1])) as store:
                await store.set("pid", os.getpid())
            sys.exit(7)

        async def body(group):
            await group.agree(True)
            if rank == 2:
                os._exit(5)
            await group.wait_broken()
            group = await group.recover()
            pid = await group.store.get("pid")
            while os.path.exists(f"/proc/{pid}"):
                await asyncio.sleep(0.01)
            await group.barrier()

        if joining:
            import aiocoll
            asyncio.run(give_up())
    """
    status, _, err = await run_elastic(launch, body, 3)
    assert status == 0
    assert "exited with status 7; it was no part of the job" in err


async def test_the_job_fails_when_restarts_run_out(launch):
    source = "import os, time\nif os.environ['RANK'] == '1': os._exit(4)\ntime.sleep(1000)"
    status, _, err = await finish(await launch(source, "-n", "2", "--max-restarts", "2"))
    assert status == 4
    assert err.count("starting a replacement") == 2
