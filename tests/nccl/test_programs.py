"""The example, the benchmark and the checks of the torch backend run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from nccl.rig import STAND_IN

ROOT = Path(__file__).parents[2]


def output(*arguments, **environment):
    command, environment = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=150
    ).stdout


def test_cuda_example_learns(on_cuda):
    losses = re.findall(r"loss (\S+)", output("-m", "aiocoll", "run", "-n", "1", "examples/train_gpu.py"))
    assert float(losses[-1]) < float(losses[0]) / 4


@pytest.mark.parametrize("size", [1, 2, 4])
def test_cuda_torch_backend(on_cuda, size, tmp_path):
    pytest.importorskip("torch")
    program, path = "tests/nccl/torch_program.py", os.pathsep.join([str(ROOT / "tests"), *sys.path])
    try:
        output("-m", "aiocoll", "run", "-n", str(size), program, tmp_path, PYTHONPATH=path)
    finally:
        ranks = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*.json"))]
        print(*(f"{name}: {problem or 'passed'}" for each in ranks for name, problem in each.items()), sep="\n")
    assert len(ranks) == size and not any(problem for each in ranks for problem in each.values())


def test_benchmark_reports_on_the_standin():
    path = os.pathsep.join([STAND_IN, *sys.path])
    report = output(
        "benchmarks/gpu.py", "--no-torch", "--ranks", "2", "--sizes", "2097152", PYTHONPATH=path, STANDIN_LENIENT="1"
    )
    assert re.search(
        r"2097152 +[\d.]+ +[\d.]+\n.*100 in flight\n.*100 in a graph\n.*% of bare NCCL's bandwidth", report
    )


def test_a_rank_can_exit_with_a_kernel_that_never_runs(port):
    source = f"""
import asyncio, threading, numpy, cupy, aiocoll
from nccl.rig import until

async def main():
    global group
    group = await aiocoll.init("tcp://127.0.0.1:{port}", rank=0, world_size=1)
    cupy.cuda.Stream.null.launch_host_func(threading.Event.wait, threading.Event())
    group.all_reduce(cupy.asarray(numpy.ones(3)))
    await until(lambda: group._dispatcher.executor()._pipelines[None].events)

asyncio.run(main())
"""
    output("-c", source, PYTHONPATH=os.pathsep.join([STAND_IN, str(ROOT / "tests"), *sys.path]))


def test_an_exit_waits_for_the_abort_of_a_graphs_communicator(port):
    source = f"""
import threading, time, numpy, cupy, aiocoll
from cupy.cuda import nccl

with aiocoll.init("tcp://127.0.0.1:{port}", rank=0, world_size=1) as group:
    x = group.all_reduce(cupy.asarray(numpy.ones(3)))
    others, stream = set(nccl._alive), cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        group.all_reduce(x)
        stream.end_capture()
    (communicator,), closed = nccl._alive - others, threading.Event()
    communicator.abort = lambda: (closed.wait(), time.sleep(0.2), print("aborted", flush=True))
closed.set()
"""
    assert output("-c", source, PYTHONPATH=os.pathsep.join([STAND_IN, *sys.path])) == "aborted\n"
