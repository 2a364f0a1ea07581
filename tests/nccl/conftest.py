import functools
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from nccl.rig import STAND_IN, count_gpus, need, run_ranks


@pytest.fixture(params=["standin", "cuda"])
def on(request):
    """`await on(function, size, gpus=1)` runs `function(group, cupy)` as each rank, once on each kind of device."""

    async def run(function, size, *args, gpus=1, **options):
        if request.param == "cuda":
            need(gpus)
        return await run_ranks(request.param == "cuda", function, size, *args, **options)

    return run


@pytest.fixture(params=["standin", "cuda"])
def gpus(request):
    """For programs that a test starts itself: the `count` of GPUs that they see, given this `environment`."""
    if is_real := request.param == "cuda":
        need(1)
    path = os.pathsep.join([*[STAND_IN] * (not is_real), str(Path(__file__).parents[1]), *sys.path])
    return SimpleNamespace(count=count_gpus()[0] if is_real else 4, environment={"PYTHONPATH": path})


@pytest.fixture
def on_cuda():
    need(1)
    return functools.partial(run_ranks, True)


@pytest.fixture
def on_standin():
    """For faults that only the stand-in can be made to show."""
    return functools.partial(run_ranks, False)


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch):
    """Starting rank processes is most of these tests' time: spare them the BLAS threads."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
