"""A real Slurm cluster in network namespaces. It needs root, and Debian's slurmd, slurmctld and slurm-client."""

import os
import shutil
import subprocess

import hosts as namespaces
import pytest
from control_support import until
from nodes import PATH, Nodes

PROGRAMS = "munged", "slurmctld", "slurmd", "srun", "nft"
needs_slurm = pytest.mark.skipif(
    not (namespaces.available() and all(map(shutil.which, PROGRAMS))), reason="needs root and Slurm"
)

SLURMD_PORT = 6818
# The times are short, so that a dead node is noticed, and its job started again, in seconds and not in minutes.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
AuthInfo=socket={folder}/munge.socket,cred_expire=10
SlurmdTimeout=15
MessageTimeout=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
NodeName=node[0-{last}] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm(Nodes):
    """Host n is `node<n>`, and the hub is `login`, which also has the controller."""

    async def boot(self, **variables):
        hosts, folder = self.hosts, self.folder
        self.env = os.environ | {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf"), **variables}
        self.name(hosts.address(hosts.HUB), "login")
        for host in range(hosts.count):
            self.name(hosts.address(host), f"node{host}")
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, last=hosts.count - 1))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # which, unlike v2, needs none until it is used
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self.serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        await until((folder / "munge.socket").exists)
        self.serve("slurmctld", "-D")
        # The shell stands for init: slurmd's helpers leave their parent, and somebody must reap them.
        daemon = "sh", "-c", "slurmd -D & wait"
        self.daemons = [
            self.start(self.command(host, f"node{host}", *daemon), f"node{host}.log", self.env)
            for host in range(hosts.count)
        ]

    def serve(self, *command):
        return self.start(self.command(self.hosts.HUB, "login", *command), f"{command[0]}.log", self.env)

    def run(self, *command):
        """What a command prints on the login node."""
        on_login = self.command(self.hosts.HUB, "login", *command)
        return subprocess.check_output(on_login, cwd=self.folder, env=self.env, text=True, timeout=120)
