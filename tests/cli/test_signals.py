"""`aiocoll run` under a scheduler that warns, suspends or pre-empts its job."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import hosts
import pytest
from cli.launched import alive, finish, stopped
from control_support import until

# Each process says its pid, echoes the signals that it gets, and ends when the test creates a file.
ECHO = """
    import os, signal, subprocess, time
    child = subprocess.Popen(["sleep", "1000"])
    numbers = signal.valid_signals() - {signal.SIGCHLD, signal.SIGCONT}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    print(os.getpid())
    while not os.path.exists("end"):
        if found := signal.sigtimedwait(numbers, 0.01):
            print("got", found.si_signo)
    print("saved; the child lives:", child.poll() is None)
"""


async def lines(process, count=2):
    return [(await process.stdout.readline()).decode()[4:-1] for _ in range(count)]


async def start(launch, *options):
    process = await launch(ECHO, "-n", "2", *options)
    return process, list(map(int, await lines(process)))


async def assert_passed_on(process, number):
    process.send_signal(number)
    assert await lines(process) == [f"got {int(number)}"] * 2


async def test_ranks_that_need_eight_seconds_to_save_get_them(launch):
    source = """
        import signal, sys, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("training")
        signal.sigwait([signal.SIGTERM])
        time.sleep(8)
        print("saved")
    """
    process = await launch(source)
    await lines(process)
    process.terminate()
    status, out, err = await finish(process)
    assert (status, out.count("saved")) == (143, 2)
    assert err == "aiocoll run: waiting up to 30 s for ranks 0, 1 to end\n"


@pytest.mark.parametrize("grace", ["0", "0.2", " 0.2S "])
async def test_a_line_says_when_the_grace_period_runs_out(launch, grace):
    process, _ = await start(launch, "--grace", grace)
    process.terminate()
    status, out, err = await finish(process)
    assert status == 143 and "saved" not in out
    assert f"the grace period of {grace.strip(' S')} s ran out: killing ranks 0, 1" in err


@pytest.mark.parametrize("grace", ["-1", "nan", "2m", "1,5", ""])
async def test_a_grace_period_that_is_no_number_of_seconds_is_refused(launch, grace):
    status, _, err = await finish(await launch("", "-n", "1", f"--grace={grace}"))
    assert status == 2 and "must be a number of seconds" in err


async def test_ranks_get_the_grace_period_when_another_fails(launch):
    source = """
        import os, signal, sys
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(3) if os.environ["RANK"] == "1" else signal.pause()
    """
    status, _, err = await finish(await launch(source, "-n", "2", "--grace", "0.1"))
    assert status == 3 and "the grace period of 0.1 s ran out: killing rank 0." in err


async def test_warnings_reach_the_ranks_and_end_nothing(launch, tmp_path):
    process, _ = await start(launch, "--grace", "0")
    for name in "USR1", "USR2", "USR1", "URG", "XCPU", "ALRM", "WINCH", "RTMIN", "RTMAX":
        await assert_passed_on(process, getattr(signal, f"SIG{name}"))
    (tmp_path / "end").touch()
    status, out, err = await finish(process)
    assert (status, out.count("the child lives: True"), err) == (0, 2, "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT], ids=lambda number: number.name)
async def test_a_scheduler_may_repeat_itself_without_cutting_the_saving_short(launch, number, tmp_path):
    process, _ = await start(launch, "--grace", "inf", "--max-restarts", "1")
    for each in number, signal.SIGTERM, signal.SIGUSR1:
        await assert_passed_on(process, each)
    (tmp_path / "end").touch()
    status, out, _ = await finish(process)
    assert (status, out.count("saved")) == (128 + number, 2)


async def test_a_second_ctrl_c_kills(launch):
    process, _ = await start(launch, "--grace", "inf")
    await assert_passed_on(process, signal.SIGINT)
    process.send_signal(signal.SIGINT)
    status, out, _ = await finish(process)
    assert status == 130 and "saved" not in out


async def test_suspending_the_launcher_suspends_the_ranks(launch, tmp_path):
    process, pids = await start(launch)
    process.send_signal(signal.SIGTSTP)
    await until(lambda: all(map(stopped, [process.pid, *pids])))
    (tmp_path / "end").touch()
    process.send_signal(signal.SIGCONT)
    status, out, _ = await finish(process)
    assert (status, out.count("saved")) == (0, 2)


async def test_no_rank_outlives_a_launcher_whose_every_child_was_warned(launch):
    process, pids = await start(launch)
    for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        os.kill(int(child), signal.SIGUSR1)
    await lines(process)
    process.kill()
    await until(lambda: not any(map(alive, pids)))


async def test_a_replacement_that_cannot_start_ends_the_job(launch):
    source = """
        import os, resource, signal
        if os.environ["RANK"] == "0":
            signal.pause()
        while len(open(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read().split()) < 3:
            pass
        resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (4, 4))
        os._exit(5)
    """
    status, _, err = await finish(await launch(source, "-n", "2", "--max-restarts", "1"))
    assert status == 5 and "cannot start the replacement" in err


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
async def test_sigterm_reaches_a_rank_but_not_its_workers(launch, wrapped):
    source = f"""
        import asyncio, os, signal, subprocess, sys
        if {wrapped} and len(sys.argv) == 1:
            signal.signal(signal.SIGTERM, lambda *_: None)
            sys.exit(subprocess.call([sys.executable, __file__, "wrapped"]))
        worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        import aiocoll
        group = asyncio.run(aiocoll.init())
        print("training")
        signal.sigwait([signal.SIGTERM])
        group.blocking.barrier()
        worker.communicate()
        print("saved, and the worker ended with", worker.returncode)
    """
    process = await launch(source)
    await lines(process)
    process.terminate()
    status, out, _ = await finish(process)
    assert (status, out.count("saved, and the worker ended with 0")) == (143, 2)


async def test_a_rank_that_dies_while_it_saves_is_named(launch, tmp_path):
    process, pids = await start(launch)
    await assert_passed_on(process, signal.SIGTERM)
    os.kill(pids[0], signal.SIGKILL)
    await until(lambda: not alive(pids[0]))
    (tmp_path / "end").touch()
    _, _, err = await finish(process)
    assert (
        f"(pid {pids[0]}) was killed by signal 9 (Killed) while the job was ending" in err and str(pids[1]) not in err
    )


def test_a_rank_that_prints_as_it_saves_outlives_the_reader(tmp_path):
    source = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        print("training")
        signal.sigwait([signal.SIGHUP])
        print("saving\\n" * 100_000)
        open("saved", "w").close()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    command = ["env", "--default-signal=HUP", sys.executable, "-m", "aiocoll", "run", "-n", "1", "job.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"[0] training\n"
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
    assert (tmp_path / "saved").exists()


@pytest.mark.skipif(not hosts.available(), reason="namespaces need root")
def test_as_a_containers_first_process_it_reaps_orphans(tmp_path):
    source = """
        import os, subprocess
        orphan = int(subprocess.check_output("true & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}"):
            pass
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    container = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    subprocess.run(
        [*container, sys.executable, "-m", "aiocoll", "run", "-n", "1", tmp_path / "job.py"], check=True, timeout=60
    )
