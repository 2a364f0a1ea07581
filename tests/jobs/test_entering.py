"""Who founds a job, who joins it and who is refused, as stores and machines come and go."""

import asyncio
import signal
import textwrap

import pytest
from jobs.programs import COUNTER, LEAVING, all_end, all_reach

import aiocoll

START_AT_ONE = "{'start_size': 1}"


async def test_a_second_run_of_a_sweep_is_refused_unless_it_has_a_name(programs):
    await programs.store()
    first = await programs.ranks(2)
    await all_reach(2, *first)
    for rank in await programs.ranks(2, INCREMENT=5):
        assert "job= or AIOCOLL_JOB" in (await rank.until("StoreError: .*|entered"))[0]
    second = await programs.ranks(2, INCREMENT=5, AIOCOLL_JOB="Lr-5")
    await all_reach(2, *second)
    assert "job at 127" in (status := await programs.status()) and 'job "lr-5"' in status
    await all_end(programs, *first)
    await all_end(programs, *second, increment=5)


async def test_a_run_with_other_arguments_does_not_stand_in_for_a_lost_rank(programs):
    await programs.store()
    survivor, victim = await programs.ranks(2)
    await all_reach(2, survivor)
    await victim.kill()
    stranger = await programs.start(COUNTER, "--lr=5", RANK=1, WORLD_SIZE=2, OPTIONS="{'timeout': 2}")
    assert "stands in for no rank that the job has lost" in await stranger.finish(1)
    replacement = await programs.start(RANK=1, WORLD_SIZE=2)
    await all_reach(2, replacement)
    await all_end(programs, survivor, replacement)


async def test_ranks_of_two_slurm_jobs_at_one_address_never_meet(programs):
    source = """
        async def main():
            async with aiocoll.init() as group:
                ticket = await group.store.add("tickets", 1)
                jobs = await group.all_gather_object(os.environ["SLURM_JOB_ID"])
                print(jobs, max(await group.all_gather_object(ticket)))
        asyncio.run(main())
    """

    async def task(job, rank):
        return await programs.start(
            source, SLURM_JOB_ID=job, SLURM_STEP_ID=0, SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS=2
        )

    await programs.store()
    tasks = [await task(7, 0), await task(8, 1)]
    while (await programs.status()).count("waits for the job to form") < 2:
        assert all(each.process.returncode is None for each in tasks), "they have met"
    tasks += [await task(7, 1), await task(8, 0)]
    assert [await each.finish() for each in tasks] == ["['7', '7'] 2\n", "['8', '8'] 2\n"] * 2


@pytest.mark.parametrize("store", ["separate", "their own"])
@pytest.mark.parametrize(
    "variables",
    [{"OPTIONS": START_AT_ONE}, {"OPTIONS": "{'start_size': 2}"}, {"RANK": 0, "WORLD_SIZE": 1, "AIOCOLL_JOB": "api"}],
    ids=str,
)
async def test_identical_processes_that_start_together_make_one_job(store, variables, programs):
    if store == "separate":
        await programs.store()
    workers = [await programs.start(**variables) for _ in range(3)]
    await asyncio.wait_for(all_reach(3, *workers), 60)
    await all_end(programs, *workers)


async def test_of_identical_processes_with_one_rank_and_no_name_only_one_gets_in(programs):
    await programs.store()
    gated = "print('ready'), input()\n" + textwrap.dedent(COUNTER)
    workers = [await programs.start(gated, RANK=0, WORLD_SIZE=1) for _ in range(3)]
    for worker in workers:
        await worker.until("ready")
    for worker in workers:
        worker.process.stdin.write(b"\n")
    fates = [(await worker.until("entered|two processes claim rank 0"))[0] for worker in workers]
    assert fates.count("entered") == 1


async def test_a_process_with_no_name_enters_the_one_job_or_is_told_which_there_are(programs):
    await programs.store()
    first = await programs.start(OPTIONS=START_AT_ONE, AIOCOLL_JOB="one")
    await all_reach(1, first)
    await all_reach(2, nameless := await programs.start())
    await all_reach(1, second := await programs.start(OPTIONS=START_AT_ONE, AIOCOLL_JOB="two"))
    assert "several jobs: 'one', 'two'" in await (await programs.start()).finish(1)
    await all_reach(2, named := await programs.start(AIOCOLL_JOB=" Two "))
    await all_end(programs, first, nameless, second, named)


@pytest.mark.parametrize("where", ["one host", "three hosts"])
async def test_a_rank_0_that_is_restarted_joins_the_workers_that_it_took_in(where, programs, request):
    """They are in the middle of a step, and have yet to recover."""
    hosts = request.getfixturevalue("hosts") if where == "three hosts" else None

    async def start(host, **variables):
        there = {"on": hosts.command(host), "MASTER_ADDR": hosts.address(0)} if hosts else {}
        return await programs.start(**there, **variables)

    first, workers = await start(0, RANK=0, WORLD_SIZE=1), [await start(1), await start(2)]
    reached = max(await all_reach(3, *workers))
    for worker in workers:
        programs.touch(f"hold-{worker.pid}")
    await first.kill()
    entering = asyncio.ensure_future((again := await start(0, RANK=0, WORLD_SIZE=1)).until(r"entered at step (\d+)"))
    assert not (await asyncio.wait([entering], timeout=5))[0], "it has begun a job of its own"
    for worker in workers:
        (programs.folder / f"hold-{worker.pid}").unlink()
    assert int((await entering)[1]) > reached
    await all_reach(3, again)
    await all_end(programs, again, *workers)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["dies", "leaves"])
async def test_a_job_that_loses_a_rank_while_its_store_is_down_returns_to_its_address(number, programs):
    store = await programs.store()
    *survivors, victim = await programs.ranks(3, LEAVING)
    await all_reach(3, *survivors, victim)
    await store.kill()
    victim.signal(number)
    await all_reach(2, *survivors)
    await programs.store()
    newcomer = await programs.start(OPTIONS="{'timeout': 20, 'start_size': 1}")
    assert min(await all_reach(3, newcomer, *survivors)) > 0
    assert ": 3 ranks" in await programs.status()
    await all_end(programs, newcomer, *survivors)


async def test_a_job_whose_machines_all_lost_power_starts_again_within_its_peer_timeout(programs, hosts):
    async def start(first_host):
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts.address(hosts.HUB), "OPTIONS": "{'timeout': 10}"}
        return [await programs.start(on=hosts.command(first_host), RANK=rank, **job) for rank in range(2)]

    await programs.store(hosts.address(hosts.HUB), hosts.command(hosts.HUB))
    await all_reach(2, *(old := await start(0)))
    hosts.cut(0)
    for rank in old:
        await rank.kill()
    new = await start(1)
    assert await all_reach(2, *new) == [0, 0]
    await all_end(programs, *new)


async def test_a_member_that_holds_the_gil_keeps_its_job(programs):
    source = """
        import ctypes
        async def main():
            async with aiocoll.elastic({}, start_size=1, peer_timeout=2) as job:
                print("entered"), input(), ctypes.PyDLL(None).sleep(5)
                async for step in job.steps():
                    async with step as group:
                        pass
                    if group.size == 2:
                        return print("together")
        asyncio.run(main())
    """
    await programs.store()
    await (first := await programs.start(source)).until("entered")
    second = await programs.start(source.replace("input(), ctypes.PyDLL(None).sleep(5)", "0"))
    first.process.stdin.write(b"\n")
    for member in first, second:
        await member.until("together")


async def test_a_job_that_comes_back_after_it_was_given_up_ends(programs):
    await programs.store()
    await all_reach(1, old := await programs.start(OPTIONS=START_AT_ONE))
    old.signal(signal.SIGSTOP)
    await all_reach(1, new := await programs.start(OPTIONS=START_AT_ONE))
    old.signal(signal.SIGCONT)
    assert "another of the same name has started there" in await old.finish(1)
    await all_end(programs, new)


async def test_tickets_do_not_start_again_when_the_stores_host_dies(programs):
    source = """
        async def main():
            async with aiocoll.init() as group:
                print("ticket", await group.store.add("tickets", 1))
                await group.wait_broken()
                group = await group.recover()
                while True:  # until the next store answers: a call can still go to the dying one
                    try:
                        await group.store.delete(f"own{group.rank}")
                        break
                    except aiocoll.StoreError as error:
                        assert "was lost: the process that hosts it" in str(error)
                try:
                    print("ticket", await group.store.add("tickets", 1))
                except aiocoll.StoreError as error:
                    print(error)
                print("afresh", await group.store.add(f"own{group.rank}", 1))
                await group.barrier()
        asyncio.run(main())
    """
    host, *others = await programs.ranks(3, source)
    assert sorted([(await rank.until(r"ticket (\d)"))[1] for rank in (host, *others)]) == ["1", "2", "3"]
    await host.kill()
    for rank in others:
        assert (output := await rank.finish()).count("ticket ") == 1
        assert "with it any value that 'tickets' had" in output and "afresh 1" in output


async def test_each_job_has_its_own_keys_which_a_visitor_reaches_by_name(port):
    address = f"tcp://127.0.0.1:{port}"

    async def read(**options):
        async with aiocoll.connect_store("127.0.0.1", port, **options) as store:
            return await store.get("key", timeout=0)

    async with aiocoll.init(address, rank=0, world_size=1, job="a") as first:
        await first.store.set("key", "of a")
        assert await read() == "of a"
        async with aiocoll.init(address, rank=0, world_size=1, job=7) as second:
            await second.store.set("key", "of 7")
            assert [await read(job="A"), await read(job="7")] == ["of a", "of 7"]


async def test_the_same_processes_may_hold_two_jobs_open_at_one_address(port):
    async def rank(rank):
        options = {"init_method": f"tcp://127.0.0.1:{port}", "rank": rank, "world_size": 2, "timeout": 30}
        async with aiocoll.init(**options) as group, aiocoll.elastic({}, **options) as job:
            return await group.all_gather_object(1), await job.group.all_gather_object(2)

    assert await asyncio.gather(rank(0), rank(1)) == [([1, 1], [2, 2])] * 2


async def test_init_at_a_job_that_waits_in_recover_is_told_to_join(programs):
    source = """
        async def main():
            async with aiocoll.init() as group:
                print("ready")
                await group.wait_broken()
                await group.recover(min_size=2)
        asyncio.run(main())
    """
    survivor, victim = await programs.ranks(2, source)
    await victim.until("ready")
    await victim.kill()
    with pytest.raises(aiocoll.InitTimeoutError, match=r"is already running.*call aiocoll\.join\(\)"):
        await aiocoll.init(f"tcp://127.0.0.1:{programs.port}", rank=1, world_size=2, timeout=2)
    async with aiocoll.join(f"tcp://127.0.0.1:{programs.port}"):
        await survivor.finish()


async def test_join_where_no_job_has_been_says_so():
    async with aiocoll.serve_store("127.0.0.1", 0) as store:
        address = f"tcp://127.0.0.1:{store.port}"
        with pytest.raises(aiocoll.InitTimeoutError, match=r"no job is running .*aiocoll\.init\(\).*start_size="):
            await aiocoll.join(address, timeout=0.2)
        with pytest.raises(aiocoll.InitTimeoutError, match="only 1 of the 2 processes that start the job came"):
            await aiocoll.elastic({}, init_method=address, start_size=2, timeout=0.2)
        async with aiocoll.init(address, rank=0, world_size=1, job="exp7"):
            with pytest.raises(aiocoll.InitTimeoutError, match=r"no job named 'exp8' .*other jobs are: 'exp7'"):
                await aiocoll.join(address, job="exp8", timeout=0.2)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"job": ["a"]}, TypeError, "job must be a string"),
        ({"job": "a\nb"}, ValueError, "printable"),
        ({"job": "a" * 201}, ValueError, "at most 200"),
        ({"start_size": 0}, ValueError, "start_size must be from 1"),
        ({"start_size": 2, "rank": 0, "world_size": 2}, ValueError, "either it, or rank"),
        ({"quorum": 0.5}, TypeError, "quorum must be an integer"),
    ],
)
def test_a_bad_argument_is_named_at_the_call(options, error, complaint):
    with pytest.raises(error, match=complaint):
        aiocoll.elastic({}, init_method="tcp://127.0.0.1:1", **options)
