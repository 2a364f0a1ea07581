"""A real Slurm cluster of two nodes in network namespaces. It needs root, and Debian's slurmd and slurmctld."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import hosts as namespaces
import pytest
from control_support import until

PROGRAMS = "munged", "slurmctld", "slurmd", "srun", "nft"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (namespaces.available() and all(map(shutil.which, PROGRAMS))), reason="needs root and Slurm"
    ),
]

CONFIGURATION = """
ClusterName=test
SlurmctldHost={controller}({address})
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
NodeName=node[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
SLURMD_PORT = 6818
SCRIPT = """
import numpy as np, aiocoll
async def main():
    async with aiocoll.init(timeout=60) as group:
        total = await group.all_reduce(np.ones(100_000, "float32"), compress="int8")
        print(group._local.view.peers[group.rank].where, np.unique(total))
aiocoll.run(main())
"""


async def test_srun_passes_the_variables_on_and_the_job_keeps_to_its_ports(tmp_path, encrypted):
    with namespaces.Hosts(2) as hosts, contextlib.ExitStack() as daemons:
        controller, names = socket.gethostname().partition(".")[0], tmp_path / "hosts"
        places = {hosts.HUB: controller, 0: "node0", 1: "node1"}
        names.write_text("".join(f"{hosts.address(host)} {name}\n" for host, name in places.items()))
        configuration = CONFIGURATION.format(controller=controller, address=hosts.address(hosts.HUB), folder=tmp_path)
        (tmp_path / "slurm.conf").write_text(configuration)
        (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # which, unlike v2, needs none until it is used
        (tmp_path / "munge.key").write_bytes(os.urandom(128))
        env = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf"), "AIOCOLL_PORTS": "29600-29601"}
        env |= {"MASTER_PORT": "29500"}

        def on(host, *command):
            return hosts.command(host, "sh", "-c", f'mount --bind {names} /etc/hosts && exec "$@"', "sh", *command)

        def start(host, *command):
            daemons.callback(daemons.enter_context(subprocess.Popen(on(host, *command), env=env)).terminate)

        files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
        start(hosts.HUB, "munged", "--foreground", "--force", f"--socket={tmp_path}/munge.socket", *files)
        await until((tmp_path / "munge.socket").exists)
        start(hosts.HUB, "slurmctld", "-D")
        for host in range(2):
            hosts.allow_only(host, SLURMD_PORT, env["MASTER_PORT"], env["AIOCOLL_PORTS"])
            start(host, "slurmd", "-D", "-N", places[host])
        step = on(hosts.HUB, "srun", "-N2", "-n4", sys.executable, "-P", "-c", SCRIPT)
        output = subprocess.check_output(step, env=env, text=True, timeout=120)
    assert sorted(output.splitlines()) == [
        f"{hosts.address(h)}:{port} [4.]" for h in range(2) for port in (29600, 29601)
    ]
