"""One unchanged script under the launchers that people already have."""

import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import hosts
import pytest

SCRIPT = """
import asyncio, os, numpy as np, aiocoll

async def main():
    async with aiocoll.init(timeout=60) as group:
        total = await group.all_reduce(np.full(100_000, group.rank + 1))
        address = group._mesh.cards[group.rank]["address"]
        os.write(1, f"{group.rank} of {group.size} at {address}: {np.unique(total)}\\n".encode())

asyncio.run(main())
"""


def expected(address="127.0.0.1"):
    return [f"{rank} of 2 at {address}: [3]" for rank in range(2)]


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    return [sys.executable, path]


async def run(*command, **env):
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | env, stdout=subprocess.PIPE)
    try:
        output, _ = await asyncio.wait_for(process.communicate(), 150)
    finally:
        if process.returncode is None:
            process.terminate()  # unlike a kill, this has a launcher end its ranks
            await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=10)
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, output
    return output.decode().strip()


def find_mpirun(banner):
    for directory in os.path.dirname(sys.executable), *os.get_exec_path():
        program = shutil.which("mpirun", path=directory)
        if program and banner in subprocess.run([program, "--version"], capture_output=True, text=True).stdout:
            return program
    return None


@pytest.mark.parametrize(("make", "banner"), [("Open MPI", "Open MPI"), ("MPICH", "HYDRA")], ids=["openmpi", "mpich"])
async def test_mpirun(script, make, banner):
    if (mpirun := find_mpirun(banner)) is None:
        pytest.skip(f"the mpirun of {make} is not on PATH")
    allow = ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"]
    output = await run(mpirun, "-n", "2", *script, **dict.fromkeys(allow, "1"))
    assert sorted(output.splitlines()) == expected()


async def test_slurms_variables(script):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    ranks = (run(*script, **step, SLURM_STEP_NUM_TASKS="2", SLURM_PROCID=str(rank)) for rank in range(2))
    assert await asyncio.gather(*ranks) == expected()


@pytest.mark.parametrize(("interface", "address"), [("lo", "127.0.0.1"), ("127.0.0.7", "127.0.0.7")])
async def test_aiocoll_interface_chooses_where_a_rank_is_reached(script, port, interface, address):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "AIOCOLL_TRANSPORT": "tcp"}
    ranks = (run(*script, **job, AIOCOLL_INTERFACE=interface, RANK=str(rank)) for rank in range(2))
    assert await asyncio.gather(*ranks) == expected(address)


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")
async def test_rays_async_actors():
    # Ray asks the clouds' metadata addresses where it runs even with usage statistics off, and no setting stops it.
    # So it gets a network with only loopback; and a pid namespace, which takes its daemons along when it ends.
    if not hosts.available():
        pytest.skip("Ray runs only in a network namespace, which needs root")
    isolated = [
        "unshare",
        "--net",
        "--pid",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        'ip link set lo up && "$@"',
        "-",
    ]
    example = Path(__file__).parents[1] / "examples" / "ray_actors.py"
    settings = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory() as short:  # pytest's paths are too long for Ray's sockets
        output = await run(*isolated, sys.executable, example, **settings, RAY_TMPDIR=short)
    assert "sums: [3.0, 3.0]" in output
