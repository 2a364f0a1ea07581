import functools
import os

import pytest
from nccl.rig import count_gpus, run_ranks


def need(gpus):
    found, why = count_gpus()
    if found < gpus:
        missing = pytest.fail if not found and os.environ.get("REQUIRE_GPU") else pytest.skip
        missing(f"needs {gpus} GPU{'s' * (gpus > 1)}, and there are {found}{why}")


@pytest.fixture(params=["standin", "cuda"])
def on(request):
    """`await on(function, size, gpus=1)` runs `function(group, cupy)` as each rank, once on each kind of device."""

    async def run(function, size, *args, gpus=1, **options):
        if request.param == "cuda":
            need(gpus)
        return await run_ranks(request.param == "cuda", function, size, *args, **options)

    return run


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
