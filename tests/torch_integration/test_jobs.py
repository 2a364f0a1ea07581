"""Whole jobs on the backend: asking one for its status, and restarting one."""

import asyncio
import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest
from processes import finish, line

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

EXAMPLE = Path(__file__).parents[2] / "examples/restart_ddp.py"
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", 2]
PIPES = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
STUCK = """
import sys, torch, torch.distributed as dist, aiocoll.torch
dist.init_process_group("aiocoll")
if dist.get_rank() == 1:
    open(sys.argv[1]).read()
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
"""
DIES_AT_THE_END = """
import os, sys, torch.distributed as dist, aiocoll.torch
if "AIOCOLL_RESTART" in os.environ:
    open(sys.argv[1], "w").close()
dist.init_process_group("aiocoll")
dist.destroy_process_group()
if os.environ["RANK"] == "1":
    sys.exit(9)
open(sys.argv[1]).read()  # until the replacement has started
"""


@pytest.fixture
async def launch():
    async def launch(*arguments):
        launchers.append(await asyncio.create_subprocess_exec(sys.executable, "-m", *map(str, arguments), **PIPES))
        return launchers[-1]

    launchers = []
    yield launch
    for launcher in launchers:
        if launcher.returncode is None:
            launcher.terminate()  # unlike a kill, this has torchrun end its ranks
            await launcher.communicate()


async def status_once_rank_0_waits(command):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    while True:
        output = await finish(await asyncio.create_subprocess_shell(f"{command} --timeout 30", env=env, **PIPES))
        assert ": 2 ranks" in output
        if "Waiting for rank 1 " in output:
            return output


@pytest.mark.parametrize("launcher", ["torchrun", "aiocoll run"])
async def test_rank_0_says_how_to_ask_who_is_late(launch, launcher, tmp_path, port, monkeypatch):
    (script := tmp_path / "stuck.py").write_text("import logging; logging.basicConfig(level=logging.INFO)" + STUCK)
    os.mkfifo(gate := tmp_path / "gate")
    if launcher == "aiocoll run":
        monkeypatch.setenv("AIOCOLL_TOKEN", "a secret")
    job = await launch(
        *(TORCHRUN if launcher == "torchrun" else ["aiocoll", "run", "-n", 2, "--port", port]), script, gate
    )
    while not (advice := re.search(r"to see it, run: (.*aiocoll status .*)", await line(job))):
        assert not job.stdout.at_eof()
    assert "a secret" not in advice[1] and (launcher == "torchrun" or advice[1].endswith(f":{port}"))
    assert re.search(r"rank 1 .* all_reduce seq=1 at stuck.py:6", await status_once_rank_0_waits(advice[1]))
    await asyncio.to_thread(gate.write_text, "")
    await finish(job)


async def test_a_ddp_job_restarts_under_either_launcher_to_the_same_weights(launch, tmp_path):
    sums = []
    for dying, launcher in enumerate([["aiocoll", "run", "-n", 2], TORCHRUN]):
        job = await launch(*launcher, "--max-restarts", 1, EXAMPLE, tmp_path / f"{dying}.pt", "--kill", dying)
        output = await finish(job)
        assert output.count("resuming at step 50") == 2, output
        sums += re.findall(r"weights sum to ([\d.]+)", output)
    assert sums == sums[:1] * 4 and float(sums[0]) == pytest.approx(8, abs=0.1)


async def test_a_replacement_that_comes_after_the_jobs_end_fails_at_once(launch, tmp_path):
    (script := tmp_path / "late.py").write_text(DIES_AT_THE_END)
    os.mkfifo(gate := tmp_path / "gate")
    output = await finish(await launch("aiocoll", "run", "-n", 2, "--max-restarts", 1, script, gate), status=1)
    assert "no process group can form, since rank 0 has finished" in output
