"""`srun` on a real Slurm cluster of two nodes."""

import sys

import hosts as namespaces
import pytest
from slurm import SLURMD_PORT, Slurm, needs_slurm

pytestmark = [pytest.mark.slow, needs_slurm]

SCRIPT = """
import numpy as np, aiocoll
async def main():
    async with aiocoll.init(timeout=60) as group:
        total = await group.all_reduce(np.ones(100_000, "float32"), compress="int8")
        print(group._local.view.peers[group.rank].where, np.unique(total))
aiocoll.run(main())
"""


async def test_srun_passes_the_variables_on_and_the_job_keeps_to_its_ports(tmp_path, encrypted):
    with namespaces.Hosts(2) as hosts, Slurm(hosts, tmp_path) as slurm:
        for host in range(2):
            hosts.allow_only(host, SLURMD_PORT, 29500, "29600-29601")
        await slurm.boot(MASTER_PORT="29500", AIOCOLL_PORTS="29600-29601")
        output = slurm.run("srun", "-N2", "-n4", sys.executable, "-P", "-c", SCRIPT)
    assert sorted(output.splitlines()) == [
        f"{hosts.address(h)}:{port} [4.]" for h in range(2) for port in (29600, 29601)
    ]
