"""`aiocoll run` on several machines, with ranks that hang or keep failing, and with what torchrun runs."""

import asyncio
import importlib.util
import os
import re
import signal
import sys

import pytest
from control_support import until
from jobs.programs import COUNTER, LEAVING, all_end, all_reach

import aiocoll
from aiocoll import _cli

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
PLAIN = """
    async def main():
        async with aiocoll.init() as group:
            names = "RANK WORLD_SIZE LOCAL_RANK GROUP_RANK".split()
            print("places", await group.all_gather_object("".join(map(os.environ.get, names))))
    asyncio.run(main())
"""


async def machine(programs, source, *options, size=1, job="exp7", **variables):
    store = f"127.0.0.1:{programs.port}"
    return await programs.aiocoll(
        "run", "-n", size, "--store", store, "--job", job, *options, programs.script(source), **variables
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"MASTER_ADDR": "node0", "WORLD_SIZE": 4},
        {"MASTER_ADDR": "node0", "WORLD_SIZE": 2, "RANK": 1},
        {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 2},
    ],
    ids=str,
)
async def test_a_launcher_that_would_run_its_own_job_on_each_machine_refuses(variables, programs):
    script = programs.script(PLAIN)
    assert "--store HOST:PORT" in await (await programs.aiocoll("run", "-n", 2, script, **variables)).finish(2)
    await (await programs.aiocoll("run", "-n", 2, "--standalone", script, **variables)).finish()


async def test_the_same_command_on_two_machines_is_one_job_and_another_name_is_another(programs):
    await programs.store()
    machines = [await machine(programs, PLAIN, "--min-nodes", 2, size=2, job=job) for job in "abAB"]
    for each in machines:
        assert (await each.finish()).count("places ['0400', '1410', '2401', '3411']") == 2


async def test_machines_join_leave_and_are_replaced(programs):
    await programs.store()
    first, second = [await machine(programs, COUNTER, "--min-nodes", 2, size=size) for size in (1, 2)]
    await all_reach(3, first, second)
    await all_reach(4, first, third := await machine(programs, COUNTER, "--min-nodes", 2))
    await first.kill()
    await all_reach(3, third)
    await all_reach(4, third, fourth := await machine(programs, COUNTER, "--min-nodes", 2))
    await all_end(programs, second, third, fourth)


async def test_a_machine_for_which_the_job_has_no_use_ends_with_it(programs):
    source = "print('started'), input()"
    await programs.store()
    await (first := await machine(programs, source)).until("started")
    await (spare := await machine(programs, source)).until("has started on other machines")
    early = await machine(programs, "print('the next job')")
    await early.until("has started on other machines")
    first.process.stdin.write(b"\n")
    assert "finished without this machine" in await spare.finish() and "[0] started" not in spare.output
    assert "the next job" in await early.finish()


async def test_a_machine_runs_its_ranks_even_if_the_others_finish_before_it_hears_of_the_round(programs):
    source = "print('ran')"
    await programs.store()
    await (paused := await machine(programs, source, "--nnodes", 2)).until("1 of 2 have come")
    paused.signal(signal.SIGSTOP)
    quick = await machine(programs, source, "--nnodes", 2)
    if (await quick.until("ran$|have come"))[0] == "ran":  # or the store no longer counts on the paused one
        await quick.finish()
    paused.signal(signal.SIGCONT)
    assert "] ran" in await paused.finish()


@pytest.mark.parametrize("store_restarts", [False, True])
async def test_a_machine_that_comes_early_for_the_next_run_of_the_same_command_runs_it(store_restarts, programs):
    source = "print('run', os.environ['RUN']), input()"
    store = await programs.store()
    quick, slow = [await machine(programs, source, "--nnodes", 2, RUN=1) for _ in range(2)]
    quick.process.stdin.write(b"\n")
    await quick.finish()
    if store_restarts:
        await store.kill()  # and the next launcher hosts it
    await (early := await machine(programs, source, "--nnodes", 2, RUN=2)).until("has started on other machines")
    slow.process.stdin.write(b"\n")
    await slow.finish()
    for each in early, await machine(programs, source, "--nnodes", 2, RUN=2):
        await each.until("run 2")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_command_that_is_run_again_at_once_starts_the_job_again(number, programs):
    await programs.store()
    for _ in range(3):
        await all_reach(2, launcher := await machine(programs, COUNTER, size=2))
        launcher.signal(number)
        await launcher.process.wait()


async def test_runs_that_are_named_apart_stay_apart_whatever_name_their_program_gives(programs):
    await programs.store()
    runs = []
    for name, spelling in ("a", "--job"), ("b", "--rdzv_id"):
        command = "run", "--store", f"127.0.0.1:{programs.port}", spelling, name, programs.script(COUNTER)
        runs.append(await programs.aiocoll(*command, AIOCOLL_JOB="x", OPTIONS="{'job': 'train'}"))
        assert await all_reach(1, runs[-1]) == [0]
    await (waiting := await machine(programs, COUNTER, "--min-nodes", 2, job="c")).until("1 of 2 have come")
    assert re.search(r'(?s)job "a/train".*job "b/train".*job "c" .*\n  On 1 machine, ', await programs.status())
    await (await machine(programs, LEAVING, "--min-nodes", 2, job="c")).until("with another command line")
    await all_end(programs, *runs, waiting)


@needs_torch
async def test_one_restart_covers_a_crash_that_takes_all_the_ranks_of_a_gloo_job(programs):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if (restarts := os.environ["TORCHELASTIC_RESTART_COUNT"]) == "0" and dist.get_rank() == 1:
            os._exit(1)
        dist.barrier()
        print("done after", restarts)
        dist.destroy_process_group()
    """
    launcher = await programs.aiocoll("run", "--nproc_per_node", 3, "--max_restarts", 1, programs.script(source))
    assert (await launcher.finish()).count("done after 1") == 3


async def test_a_spare_machine_fails_with_the_job(programs):
    source = "print('started'), input(), sys.exit(3)"
    await programs.store()
    await (first := await machine(programs, source)).until("started")
    await (spare := await machine(programs, source)).until("has started on other machines")
    first.process.stdin.write(b"\n")
    await first.finish(3)
    assert "failed on the other machines" in await spare.finish(1)


async def test_a_rank_that_has_left_has_not_finished_the_job(programs):
    launcher = await programs.aiocoll("run", "-n", 2, "--max-restarts", 1, programs.script(LEAVING))
    leaver, victim = [int((await launcher.until(r"with pid (\d+)"))[1]) for _ in range(2)]
    await all_reach(2, launcher)
    os.kill(leaver, signal.SIGTERM)
    await all_reach(1, launcher)
    await until(lambda: not os.path.exists(f"/proc/{leaver}"))
    os.kill(victim, signal.SIGKILL)
    await all_reach(2, launcher)
    await all_end(programs, launcher)


async def test_a_loss_while_the_store_is_away_does_not_fail_a_job_that_finishes(programs):
    store = await programs.store()
    launcher = await machine(programs, COUNTER, "--max-restarts", 1, size=2)
    victim = int((await launcher.until(r"with pid (\d+)"))[1])
    await all_reach(2, launcher)
    await store.kill()
    os.kill(victim, signal.SIGKILL)
    await all_reach(1, launcher)
    await all_end(programs, launcher)


async def test_a_rank_may_start_another_job_at_the_same_port_elsewhere(programs):
    source = f"""
        async def main():
            async with aiocoll.init("tcp://127.0.0.2:{programs.port}", rank=0, world_size=2, job="side") as group:
                print("size", group.size)
        asyncio.run(main())
    """
    launcher = await machine(programs, source)
    async with aiocoll.init(f"tcp://127.0.0.2:{programs.port}", rank=1, world_size=2, job="side", timeout=30):
        assert "size 2" in await launcher.finish()


@pytest.mark.parametrize("restarts", [0, 1])
async def test_a_machine_that_fails_before_the_ranks_meet_ends_the_round(restarts, programs):
    source = "print('round of', os.environ['WORLD_SIZE']); os.path.exists('stop') or signal.pause()"
    await programs.store()
    first, second = [await machine(programs, source, "--nnodes", 2, "--max-restarts", restarts) for _ in range(2)]
    await first.until("round of 2"), await second.until("round of 2")
    await second.kill()
    await first.until("another machine of the job has failed")
    programs.touch()
    if restarts:
        assert "round of 3" in await (await machine(programs, source, "--nnodes", 2, size=2)).finish()
    await first.finish(1 - restarts)


async def test_a_job_whose_ranks_all_fail_starts_again_from_its_checkpoint(programs):
    options = "{'checkpoint': 'saved', 'checkpoint_every': 1}"
    launcher = await programs.aiocoll(
        "run", "-n", 2, "--max-restarts", "inf", programs.script(COUNTER), OPTIONS=options
    )
    pids = [int((await launcher.until(r"with pid (\d+)"))[1]) for _ in range(2)]
    await all_reach(2, launcher)
    await until(lambda: list(programs.folder.glob("saved/*.ckpt")))
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in pids:
            os.kill(pid, number)
    assert int((await launcher.until(r"entered at step (\d+)"))[1]) > 0
    await all_end(programs, launcher)


@pytest.mark.parametrize("how", ["hangs", "is frozen"])
async def test_a_hung_rank_that_is_left_out_is_replaced(how, programs):
    options = "{'op_timeout': 1, 'timeout': 4}"
    launcher = await programs.aiocoll("run", "-n", 3, "--max-restarts", 1, programs.script(COUNTER), OPTIONS=options)
    pids = [int((await launcher.until(r"with pid (\d+)"))[1]) for _ in range(3)]
    await all_reach(3, launcher)
    programs.touch(f"hold-{pids[1]}") if how == "hangs" else os.kill(pids[1], signal.SIGSTOP)
    await launcher.until("the job goes on without rank")
    await asyncio.wait_for(launcher.until("entered at step"), 30)
    await all_end(programs, launcher)
    assert launcher.output.count("ended with") == 3


async def test_a_rank_that_keeps_failing_is_started_ever_more_slowly(programs):
    launcher = await programs.aiocoll("run", "--max-restarts", 3, programs.script("sys.exit(3)"))
    output = await launcher.finish(3)
    assert re.findall(r"starting a replacement(.*) \(\d of 3", output) == ["", " in 0.5 s", " in 1 s"]


@needs_torch
async def test_the_program_may_use_master_port_as_it_likes(programs):
    source = """
        import torch, torch.distributed as dist, aiocoll.torch
        rank, host, port = int(os.environ["RANK"]), os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(host, port, 2, rank == 0, multi_tenant=True)
        for backend, way in ("gloo", f"tcp://{host}:{port}"), ("aiocoll", f"tcp://{host}:{port}"), ("gloo", "env://"):
            dist.init_process_group(backend, way, rank=rank, world_size=2)
            dist.all_reduce(x := torch.ones(1))
            dist.barrier(), dist.destroy_process_group()
            print("sum", x.item())

        async def main():
            async with aiocoll.init(f"tcp://{host}:{port}", rank=rank, world_size=2) as group:
                print("sum", (await group.all_reduce(np.ones(1)))[0])
        asyncio.run(main())
    """
    assert (await (await programs.aiocoll("run", "-n", 2, programs.script(source))).finish()).count("sum 2.0") == 8


@needs_torch
async def test_any_rank_can_stop_at_a_breakpoint(programs):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.breakpoint(rank=1)
        dist.destroy_process_group()
    """
    launcher = await programs.aiocoll("run", "-n", 2, programs.script(source))
    launcher.process.stdin.write(b"p f'rank {get_rank()}'\nc\n")
    assert "'rank 1'" in await launcher.finish()


@pytest.mark.parametrize(
    "arguments", [["./wrapper.sh"], ["--no-python", "./wrapper.sh"], ["--no_python", "sh", "wrapper.sh"]]
)
async def test_a_shell_script_can_wrap_the_program(arguments, programs):
    (wrapper := programs.folder / "wrapper.sh").write_text(f"#!/bin/sh\n{sys.executable} {programs.script(PLAIN)}\n")
    wrapper.chmod(0o755)
    launcher = await programs.aiocoll("run", "-n", 2, *arguments)
    assert (await launcher.finish()).count("places ['0200', '1210']") == 2


@needs_torch
async def test_torchruns_command_line_runs_a_torch_job_on_two_hosts(programs, hosts):
    source = """
        import torch, torch.distributed as dist, aiocoll.torch
        assert dist.is_torchelastic_launched()
        dist.init_process_group("aiocoll")
        dist.all_reduce(x := torch.tensor(dist.get_rank()))
        print("rank", dist.get_rank(), "sum", x.item())
        dist.destroy_process_group()
    """
    command = "run", "--nnodes=2", "--nproc_per_node=1", f"--master-addr={hosts.address(1)}", "--master_port=29400"
    nodes = [
        await programs.aiocoll(*command, f"--node-rank={host}", programs.script(source), on=hosts.command(host))
        for host in (1, 0)
    ]
    for rank, node in zip((1, 0), nodes, strict=True):
        assert f"rank {rank} sum 1" in await node.finish()


async def test_machines_that_claim_one_node_rank_are_refused(programs):
    await programs.store()
    for each in [await machine(programs, PLAIN, "--nnodes", 2, "--node-rank", 0) for _ in range(2)]:
        assert "--node-rank 0, 0: each needs its own" in await each.finish(1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--store head:1", "name the job with --job"),
        ("--store head --job a", "must be like 127.0.0.1:29500"),
        ("--min-nodes 2 --job a", "needs --store"),
        ("--nnodes 3:2", "such as 2:4"),
        ("--max-restarts many", "or inf"),
        ("--node-rank 1", "needs an --nnodes above that"),
        ("--nnodes 1:2 --node-rank 0 --master-addr 127.0.0.1", "name the job with --job"),
        ("-n lots", "cpu, gpu or auto"),
        ("--no-python nonesuch", "no such command"),
    ],
)
def test_a_command_line_that_cannot_be_meant_is_refused(arguments, complaint, capsys):
    with pytest.raises(SystemExit):
        _cli.main(["run", *arguments.split(), __file__])
    assert complaint in capsys.readouterr().err
