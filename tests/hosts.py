"""Several hosts on one machine: network namespaces joined by a bridge that lives in one more. Needs root."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest


def available():
    return os.geteuid() == 0 and bool(shutil.which("ip")) and subprocess.run(["unshare", "-n", "true"]).returncode == 0


def can_reset():
    """`ss --kill` does nothing, in silence, on a kernel built without it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        # Both ends, since other programs' connections may have the same source port.
        source, destination = (f"127.0.0.1:{each.getsockname()[1]}" for each in (client, server))
        subprocess.run(["ss", "--tcp", "--kill", "src", source, "dst", destination], capture_output=True)
        return client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0


def run_with_ray(program):
    """Return the output of a program that starts Ray, or skip the test.

    Ray asks the clouds' metadata addresses where it runs even with usage statistics off, and no setting stops it. So it
    gets a network with only loopback; and a pid namespace, which takes its daemons along when it ends.
    """
    if not available():
        pytest.skip("Ray runs only in a network namespace, which needs root")
    isolated = "unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", 'ip link set lo up && "$@"', "-"
    settings = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory() as short:  # pytest's paths are too long for Ray's sockets
        # Without a token of its own, Ray would leave one in the tester's home.
        env = {**os.environ, **settings, "RAY_TMPDIR": short, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        done = subprocess.run(
            [*isolated, sys.executable, program], env=env, capture_output=True, text=True, timeout=280
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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

    def allow_only(self, host, *ports):
        """A stateful firewall that drops every other new connection."""
        rules = (
            f"iif lo accept; ct state established,related accept; tcp dport {{ {', '.join(map(str, ports))} }} accept"
        )
        self._nft(host, "wall", f"chain way_in {{ type filter hook input priority 0; policy drop; {rules}; }}")

    def behind_nat(self, gateway, *ports):
        """A further host on a private network, to which the gateway forwards these ports, and only from outside."""
        inside = 50 + gateway
        name, outer = self._name(inside), self._name(gateway)
        ip("netns add", name)
        self.callback(ip, "netns delete", name)
        ip(f"-n {outer} link add private up type veth peer name eth0 netns {name}")
        ip(f"-n {outer} address add 192.168.7.1/24 dev private")
        for words in "address add 192.168.7.2/24 dev eth0", "link set eth0 up", "link set lo up":
            ip(f"-n {name} {words}")
        ip(f"-n {name} route add default via 192.168.7.1")
        subprocess.run(self.command(gateway, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"), check=True)
        forward = f"iifname eth0 tcp dport {{ {', '.join(map(str, ports))} }} dnat to 192.168.7.2"
        self._nft(gateway, "gate", f"chain way_in {{ type nat hook prerouting priority -100; {forward}; }}")
        self._nft(gateway, "gate", "chain way_out { type nat hook postrouting priority 100; oifname eth0 masquerade; }")
        return inside

    def _nft(self, host, table, chain):
        subprocess.run(self.command(host, "nft", f"table ip {table} {{ {chain}; }}"), check=True)

    def cut(self, host):
        """Its packets vanish, and its own interface stays up."""
        ip(f"-n {self._name(self.HUB)} link set port{host} nomaster")

    def mend(self, host):
        ip(f"-n {self._name(self.HUB)} link set port{host} master eth0")

    def slow_down(self, host, rate):
        """Limit what it sends, to a rate such as "2mbit"."""
        shaper = f"tc qdisc add dev eth0 root tbf rate {rate} burst 8k latency 100ms"
        subprocess.run(self.command(host, *shaper.split()), check=True)

    def reset(self, host):
        """End all its connections, as a restarted firewall or NAT does."""
        subprocess.run(self.command(host, "ss", "--tcp", "--kill"), check=True, capture_output=True)

    def forget_connections(self, host):
        """The packets of those that it now has to other ranks vanish, and new ones work."""
        self._drop(host, *(ports for ports in self._connections(host) if not ports.endswith("dport 29500")))

    def bar_new_connections(self, host):
        """Those that it now has still work, as behind a stateful firewall that has been given a new rule."""
        for ports in self._connections(host):
            ip(f"-n {self._name(host)} rule add priority 1 ipproto tcp {ports} table main")
        self._drop(host, "")

    def has_unread_data(self, host, connections):
        listed = subprocess.run(self.command(host, "ss", "-Htn"), check=True, capture_output=True, text=True).stdout
        return sum(row.split()[1] != "0" for row in listed.splitlines()) >= connections

    def _connections(self, host):
        listed = subprocess.run(self.command(host, "ss", "-Htn"), check=True, capture_output=True, text=True).stdout
        ends = (row.split()[-2:] for row in listed.splitlines())
        return [f"sport {local.rpartition(':')[2]} dport {remote.rpartition(':')[2]}" for local, remote in ends]

    def _drop(self, host, *selectors):
        name = self._name(host)
        ip(f"-n {name} link add sink up type veth peer name drain")
        ip(f"-n {name} route add default dev sink table 7")
        for ports in selectors:
            ip(f"-n {name} rule add priority 2 ipproto tcp {ports} table 7")

    def cut_between(self, *pair, one_way=False):
        """What each sends the other, or only what the first sends, goes to no host's interface."""
        for source, target in [pair, pair[::-1]][: 1 if one_way else 2]:
            ip(f"-n {self._name(source)} neighbour replace {self.address(target)} lladdr 02:00:00:00:00:ff dev eth0")

    def mend_between(self, *pair):
        for source, target in pair, pair[::-1]:
            ip(f"-n {self._name(source)} neighbour flush to {self.address(target)} nud all")

    def bytes_sent(self, host):
        return json.loads(ip(f"-n {self._name(host)} -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"]
