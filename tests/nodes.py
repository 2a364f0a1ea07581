"""Hosts with processes, a host name and mounts of their own, so that one can lose power. Needs root."""

import contextlib
import os
import shlex
import subprocess
import sys

import hosts as namespaces

# As in an activated environment, since recipes say `aiocoll`.
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


class Nodes(contextlib.ExitStack):
    """They know each other by the `names` of their addresses, and run in one folder, as on a shared file system."""

    def __init__(self, hosts, folder):
        super().__init__()
        self.hosts, self.folder, self._names = hosts, folder, folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n")

    def name(self, address, name):
        with self._names.open("a") as names:
            print(address, name, file=names)

    def command(self, host, hostname, *command, mounts=()):
        """It is the first process of its pid namespace, so all that it starts dies with it."""
        binds = [["mount", "--bind", str(source), target] for source, target in [(self._names, "/etc/hosts"), *mounts]]
        steps = " && ".join(map(shlex.join, [*binds, ["hostname", hostname]]))
        isolated = "unshare", "--uts", "--pid", "--mount-proc", "--kill-child"
        return self.hosts.command(host, *isolated, "sh", "-c", f'{steps} && exec "$@"', "sh", *command)

    def start(self, command, log, env):
        with open(self.folder / log, "a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = self.enter_context(subprocess.Popen(command, cwd=self.folder, env=env, **streams))
        self.callback(process.kill)
        return process

    def power_off(self, host, process):
        """No other host hears of it."""
        self.hosts.cut(host)
        process.kill()
        process.wait()
        if namespaces.can_reset():
            self.hosts.reset(host)
