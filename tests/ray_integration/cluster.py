"""A real Ray cluster whose nodes are namespaces with no route out, since Ray asks the clouds' metadata addresses."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from hosts import Hosts, available

HEAD, PORT = 0, 6379
LIMIT = "240"  # seconds for a program

needs_ray = pytest.mark.skipif(not (find_spec("ray") and available()), reason="needs Ray, and root for its namespaces")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")


class Cluster(contextlib.ExitStack):
    """Each node has a home of its own, and a pid namespace that takes its daemons along."""

    def __init__(self, hosts, **variables):
        super().__init__()
        self.hosts, self._nodes = Hosts(hosts), {}
        # Ray's own token, so that neither its default nor a file in the tester's home decides whether it starts.
        self._variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), **variables}

    def __enter__(self):
        self.enter_context(self.hosts)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))  # pytest's are too long for Ray's sockets
        self.address = f"{self.hosts.address(HEAD)}:{PORT}"
        self.callback(lambda: [self.kill(host) for host in list(self._nodes)])
        self.token_file = self._home(HEAD) / "aiocoll" / "token"
        return self

    def files_with_token(self, token=None):
        """Search the nodes' homes, and Ray's logs."""
        token = token or self.token_file.read_bytes().strip()
        return [path for path in self.folder.rglob("*") if path.is_file() and token in path.read_bytes()]

    def _home(self, host):
        return self.folder / f"home{host}"

    def start(self, host, cpus):
        role = ["--head", f"--port={PORT}", "--include-dashboard=false", "--disable-usage-stats"]
        role = role if host == HEAD else [f"--address={self.address}"]
        sizes = f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=100000000"
        ray = sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role, *sizes
        isolated = "setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--mount-proc", "--kill-child"
        command = self.hosts.command(host, *isolated, *ray, f"--node-ip-address={self.hosts.address(host)}")
        log = self.folder / f"node{host}.log"
        with log.open("w") as output:
            node = self._nodes[host] = subprocess.Popen(command, env=self._env(host), stdout=output, stderr=output)
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None, log.read_text()
            time.sleep(0.05)

    def kill(self, host):
        """No other node hears of it."""
        self.hosts.cut(host)
        with self._nodes.pop(host) as node:
            node.kill()

    def spawn(self, *arguments, host=HEAD, **variables):
        """Start Python on a node, in all of its namespaces."""
        pid = self._nodes[host].pid
        (first,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        there = "nsenter", "-t", first, "--net", "--pid", "--mount"
        limited = "timeout", "--signal=ABRT", LIMIT, sys.executable, "-X", "faulthandler"  # which shows where it hangs
        command = [*there, *limited, *map(str, arguments)]
        env = {**self._env(host), "RAY_ADDRESS": self.address, **variables}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=env, text=True, **pipes)

    def run(self, *arguments, **options):
        return finish(self.spawn(*arguments, **options))

    def _env(self, host):
        own = {"RAY_TMPDIR": str(self.folder), "XDG_CONFIG_HOME": str(self._home(host)), "PYTHONUNBUFFERED": "1"}
        own["RAY_worker_niceness"] = "0"  # or beside other tests a worker takes 20 s to start
        return {**os.environ, **own, "RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", **self._variables}


def read_until(process, text):
    """Return the next line of its output that has this text."""
    lines = []
    for line in process.stdout:
        if text in line:
            return line
        lines.append(line)
    raise AssertionError(f"it ended without saying {text!r}:\n{''.join(lines)}")


def finish(process):
    """Return the rest of its output, once it has ended well."""
    process.stdin.close()
    with process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    return output
