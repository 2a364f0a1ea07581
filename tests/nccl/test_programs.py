"""The example and the benchmark run."""

import os
import re
import subprocess
import sys
from pathlib import Path

from nccl.rig import STAND_IN

ROOT = Path(__file__).parents[2]


def output(*arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_cuda_example_learns(on_cuda):
    losses = re.findall(r"loss (\S+)", output("-m", "aiocoll", "run", "-n", "1", "examples/train_gpu.py"))
    assert float(losses[-1]) < float(losses[0]) / 4


def test_benchmark_reports_on_the_standin():
    path = os.pathsep.join([STAND_IN, *sys.path])
    report = output("benchmarks/gpu.py", "--no-torch", "--ranks", "2", "--sizes", "2097152", PYTHONPATH=path)
    assert re.search(r"2097152 +[\d.]+ +[\d.]+\n.*% of bare NCCL's bandwidth", report)
