"""One unchanged script under the launchers that people already have."""

import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hosts
import pytest

import aiocoll

SCRIPT = """
import asyncio, os, numpy as np, aiocoll

async def main():
    async with aiocoll.init(timeout=60) as group:
        total = await group.all_reduce(np.full(100_000, group.rank + 1))
        address = group._local.view.peers[group.rank].address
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
def test_rays_async_actors():
    output = hosts.run_with_ray(Path(__file__).parents[2] / "examples" / "ray_actors.py")
    assert "sums: [3.0, 3.0]" in output


LISTENING = """
import asyncio, os, socket, subprocess, aiocoll

async def main():
    async with aiocoll.init(timeout=20, token="t") as group:
        lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        ours = {line.split()[3].rpartition(":")[0] for line in lines if f"pid={os.getpid()}," in line}
        os.write(1, " ".join(["", *ours]).encode())
        await group.barrier()

asyncio.run(main())
"""
ONE_NODE = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "node", "SLURM_STEP_NUM_TASKS": "2"}
NAMED = {"MASTER_ADDR": "node", "MASTER_PORT": "29500"}
JOBS = {  # the variable that holds the rank, the others, and whether the job is known to be on one host
    "srun": ("SLURM_PROCID", {**ONE_NODE, "SLURM_STEP_NUM_NODES": "1"}, True),
    "srun with an address": ("SLURM_PROCID", {**ONE_NODE, **NAMED, "SLURM_STEP_NUM_NODES": "1"}, True),
    "srun on two nodes": ("SLURM_PROCID", {**ONE_NODE, "SLURM_STEP_NUM_NODES": "2"}, False),
    "mpirun": ("OMPI_COMM_WORLD_RANK", {**NAMED, "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, True),
    "a local world": ("RANK", {**NAMED, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, True),
    "by hand": ("RANK", {**NAMED, "WORLD_SIZE": "2"}, False),
}


@pytest.fixture
def on_node(tmp_path):
    """Wraps a command to run on one of two hosts. The first is called "node", and resolves that as Debian does."""
    if not hosts.available():
        pytest.skip("network namespaces need root")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 node\n")
    setup = f'hostname node && mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
    with hosts.Hosts(2) as network:
        yield lambda host, *command: network.command(
            host, "unshare", "--uts", "--mount", "sh", "-c", setup, "-", *command
        )


@pytest.mark.parametrize("job", JOBS)
async def test_a_job_known_to_be_on_one_host_listens_only_on_loopback(job, on_node):
    name, variables, one_host = JOBS[job]
    ranks = (run(*on_node(0, sys.executable, "-c", LISTENING), **variables, **{name: str(rank)}) for rank in range(2))
    addresses = " ".join(await asyncio.gather(*ranks)).split()
    assert {address.startswith("127.") for address in addresses} == {one_host}, addresses


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
async def test_torchrun_on_one_host_listens_only_on_loopback(on_node, tmp_path):
    (script := tmp_path / "listening.py").write_text(LISTENING)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    assert set((await run(*on_node(0, *torchrun, script))).split()) == {"127.0.0.1"}


async def test_a_slurm_step_meets_though_rank_0_is_not_on_its_first_node(on_node, script):
    """These are the variables of `srun -n 2 -w second : -n 1 -w first`."""
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "10.99.0.[1-2]", "SLURM_STEP_NUM_TASKS": "3"}
    ranks = (
        run(*on_node(host, *script), **step, SLURM_PROCID=str(rank), SLURM_LOCALID=local, AIOCOLL_TOKEN="t")
        for rank, (host, local) in enumerate([(1, "0"), (1, "1"), (0, "0")])
    )
    assert await asyncio.gather(*ranks) == [f"{rank} of 3 at 10.99.0.{2 - rank // 2}: [6]" for rank in range(3)]


async def test_newcomers_find_the_next_store_at_a_loopback_address_of_any_kind(port):
    address = f"tcp://127.0.1.1:{port}"
    first, *rest = await asyncio.gather(*(aiocoll.init(address, rank=rank, world_size=3) for rank in range(3)))
    await first.close()
    async with asyncio.timeout(30):
        groups = await asyncio.gather(aiocoll.join(address), *(group.recover(min_size=3) for group in rest))
    assert [group.rank for group in groups] == [2, 0, 1]
    await asyncio.gather(*(group.close() for group in groups))
