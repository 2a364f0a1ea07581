"""Several hosts on one machine: network namespaces joined by a bridge that lives in one more. Needs root."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess


def available():
    return os.geteuid() == 0 and bool(shutil.which("ip")) and subprocess.run(["unshare", "-n", "true"]).returncode == 0


def ip(*words):
    return subprocess.run(["ip", *" ".join(words).split()], check=True, capture_output=True, text=True).stdout


class Hosts(contextlib.ExitStack):
    """Hosts are numbered from 0. The bridge's own namespace is host `HUB`, which no cut reaches."""

    HUB = 99

    def __init__(self, count):
        super().__init__()
        self.count, self._prefix = count, f"aiocoll-{secrets.token_hex(4)}"

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            hub = self._name(self.HUB)
            for host in self.HUB, *range(self.count):
                name = self._name(host)
                ip("netns add", name)
                undo.callback(ip, "netns delete", name)
                if host == self.HUB:
                    # Left to itself a bridge borrows a port's address, and so changes it when that port is cut.
                    ip(f"-n {hub} link add eth0 address 02:00:00:00:00:01 type bridge")
                else:
                    ip(f"-n {hub} link add port{host} type veth peer name eth0 netns {name}")
                    ip(f"-n {hub} link set port{host} master eth0 up")
                ip(f"-n {name} address add {self.address(host)}/24 dev eth0")
                ip(f"-n {name} link set eth0 up")
                ip(f"-n {name} link set lo up")
            self.push(undo.pop_all())
        return self

    def _name(self, host):
        return f"{self._prefix}-{host}"

    def address(self, host):
        return f"10.99.0.{host + 1}"

    def command(self, host, *command):
        return ["ip", "netns", "exec", self._name(host), *map(str, command)]

    def cut(self, host):
        """Its packets vanish, and its own interface stays up."""
        ip(f"-n {self._name(self.HUB)} link set port{host} nomaster")

    def mend(self, host):
        ip(f"-n {self._name(self.HUB)} link set port{host} master eth0")

    def bytes_sent(self, host):
        return json.loads(ip(f"-n {self._name(host)} -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]
