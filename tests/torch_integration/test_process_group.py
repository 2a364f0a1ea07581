"""Each program in programs/ is launched once, and each of its checks is a test."""

import functools
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

PROGRAMS = Path(__file__).parent / "programs"
LAUNCHERS = {
    "collectives": ["aiocoll", "run", "-n", "3"],
    "interrupts": ["aiocoll", "run", "-n", "3"],
    "trainers": ["aiocoll", "run", "-n", "2"],
    "works": ["aiocoll", "run", "-n", "2"],
    "training": ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", "2"],
}
FRAMEWORKS = ["accelerate", "lightning", "transformers"]
CHECKS = [
    (program, check)
    for program in LAUNCHERS
    for check in re.findall(r"^def check_(\w+)", (PROGRAMS / f"{program}.py").read_text(), re.MULTILINE)
]


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        try:
            output = launcher.communicate(timeout=270)[0]
        except subprocess.TimeoutExpired:
            launcher.terminate()  # unlike a kill, this has torchrun end its ranks
            output = launcher.communicate()[0]
    return launcher.returncode, output


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def launch(program):
        if program == "trainers" and not all(map(importlib.util.find_spec, FRAMEWORKS)):
            pytest.skip(f"needs {', '.join(FRAMEWORKS)}")
        directory = tmp_path_factory.mktemp(program)
        status, output = run(*LAUNCHERS[program], PROGRAMS / f"{program}.py", directory)
        return status, output, [json.loads(file.read_text()) for file in sorted(directory.glob("*.json"))]

    return launch


@pytest.mark.parametrize(("program", "check"), CHECKS)
def test_on_every_rank(launch, program, check):
    _, output, ranks = launch(program)
    assert len(ranks) == int(LAUNCHERS[program][-1]), output
    problems = [outcomes.get(f"check_{check}", f"never finished:\n{output}") for outcomes in ranks]
    if any(problems):
        pytest.fail("\n".join(filter(None, problems)), pytrace=False)


@pytest.mark.parametrize("program", LAUNCHERS)
def test_exit_is_clean(launch, program):
    status, output, _ = launch(program)
    assert status == 0 and "Traceback" not in output, output


@pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="needs scikit-learn")
def test_the_example_learns():
    status, output = run("aiocoll", "run", "-n", 2, Path(__file__).parents[2] / "examples" / "train_torch.py")
    assert status == 0, output
    assert float(re.findall(r"accuracy ([\d.]+)", output)[-1]) > 0.85
