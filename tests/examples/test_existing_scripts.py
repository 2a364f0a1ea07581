"""The programs of docs/guides/existing.md, under their real launchers."""

import asyncio
import difflib
import importlib.util
import os
import re
import signal
import sys
from pathlib import Path

import pytest

import aiocoll

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
# Runs a script, whose first rank 1 dies as it is about to vote on step 30.
DYING = """
import os, runpy, signal, sys, aiocoll
vote = aiocoll.BlockingStep.__exit__
def die_or_vote(step, *error):
    if step.number == 30 and os.environ["RANK"] == "1" and "AIOCOLL_RESTART" not in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return vote(step, *error)
aiocoll.BlockingStep.__exit__ = die_or_vote
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Runs a script, and skips Python's own ending, in which a thread of Gloo's that still wants the GIL aborts the process.
ABRUPT = """
import os, runpy, sys
kept = runpy.run_path(sys.argv[1], run_name="__main__")  # freeing its DDP model would join such a thread, and hang
sys.stdout.flush()
os._exit(0)
"""


@pytest.fixture
def launch(tmp_path):
    async def launch(size, example, *arguments, dying=False, abrupt=False):
        script = [tmp_path / "dying.py"] * dying + [tmp_path / "abrupt.py"] * abrupt + [ROOT / "examples" / example]
        command = map(str, ["-m", "aiocoll", "run", "-n", size, "--max-restarts", 1, *script, *arguments])
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        launcher = await asyncio.create_subprocess_exec(sys.executable, *command, **pipes)
        try:
            output = (await launcher.communicate())[0].decode()
        finally:
            if launcher.returncode is None:
                os.kill(launcher.pid, signal.SIGKILL)
        assert launcher.returncode == 0 and ("starting a replacement" in output) == dying, output
        return [float(loss) for loss in re.findall(r"loss: (\S+)", output)]

    (tmp_path / "dying.py").write_text(DYING)
    (tmp_path / "abrupt.py").write_text(ABRUPT)
    return launch


def test_the_guides_diff_is_the_real_one_and_changes_at_most_ten_lines():
    def code(name):
        return [line.strip() for line in (ROOT / "examples" / name).read_text().splitlines()[1:] if line.strip()]

    plain, elastic = code("ddp_plain.py"), code("ddp_elastic.py")
    hunks = [each[1:] for each in difflib.SequenceMatcher(None, plain, elastic).get_opcodes() if each[0] != "equal"]
    assert sum(max(end - start, new_end - new_start) for start, end, new_start, new_end in hunks) == 9
    shown = re.findall(r"^([-+]) *(.*)", (ROOT / "docs/guides/existing.md").read_text().split("```")[1], re.MULTILINE)
    real = [
        (sign, line)
        for a, b, c, d in hunks
        for sign, lines in (("-", plain[a:b]), ("+", elastic[c:d]))
        for line in lines
    ]
    assert shown == real


async def test_the_elastic_ddp_script_survives_a_death_with_the_plain_ones_result(launch):
    (plain,) = await launch(2, "ddp_plain.py", abrupt=True)
    assert await launch(3, "ddp_elastic.py", dying=True) == [pytest.approx(plain, abs=1e-9)] and plain < 0.05


async def test_a_sharded_replica_is_started_again_by_its_launcher_and_the_result_is_one_processs(launch):
    async def train(*replicas):
        async with aiocoll.serve_store("127.0.0.1", 0) as store:
            options = f"tcp://127.0.0.1:{store.port}", "--epochs=3", f"--replicas={len(replicas)}"
            runs = (
                launch(size, "hsdp_elastic.py", *options, f"--min-size={len(replicas)}", dying=dying)
                for size, dying in replicas
            )
            return await asyncio.gather(*runs)

    [[alone]] = await train((1, False))
    assert await train((2, False), (2, True)) == [[pytest.approx(alone, abs=1e-9)] * 2] * 2


async def test_the_jax_script_learns_through_a_death(launch):
    if not importlib.util.find_spec("optax"):
        pytest.skip("needs optax")
    losses = await launch(2, "jax_elastic.py", dying=True)
    assert len(set(losses)) == 1 and losses[0] < 0.05
