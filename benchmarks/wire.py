"""Hosts on a slow, long network, on one machine. Each is a network namespace, and this process passes their packets.

It needs root and iproute2, but not the kernel's netem, which many virtual machines lack.
"""

import collections
import contextlib
import fcntl
import heapq
import itertools
import os
import random
import select
import struct
import subprocess
import time
from typing import NamedTuple

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000  # from linux/if_tun.h
_IPV4, _DESTINATION_HOST, _ADDRESSES_AND_PORTS = 4, 19, slice(12, 24)


class Network(NamedTuple):
    rate: float  # bytes a second, into and out of each host
    latency: float  # one way
    mtu: int = 9000
    loss: float = 0.0
    flow_rate: float | None = None  # the most that one connection gets
    congestion: str | None = None  # the hosts' default algorithm
    queue: float = 0.05  # seconds of packets that wait at a bottleneck before it drops any


class _Bottleneck:
    def __init__(self, rate: float, queue: float) -> None:
        self._rate, self._queue, self._free_at = rate, queue, 0.0

    def cross(self, size: int, arrival: float) -> float | None:
        """When a packet is through, or None if it is dropped."""
        if self._free_at - arrival > self._queue:
            return None
        self._free_at = max(self._free_at, arrival) + size / self._rate
        return self._free_at


class Wire(contextlib.ExitStack):
    def __init__(self, hosts: int, network: Network) -> None:
        super().__init__()
        self._network, self._names = network, [f"wire{os.getpid()}h{host}" for host in range(hosts)]
        self._devices: list[int] = []
        self._uplinks, self._downlinks = ([_Bottleneck(network.rate, network.queue) for _ in self._names] for _ in "ud")
        self._flows = collections.defaultdict(lambda: _Bottleneck(network.flow_rate, network.queue))
        self._under_way: list[tuple[float, int, bytes, list]] = []  # each packet with what it has yet to cross
        self._serial, self._random = itertools.count(), random.Random(0)

    def __enter__(self) -> "Wire":
        with contextlib.ExitStack() as undo:
            for host, name in enumerate(self._names):
                _ip(f"netns add {name}")
                undo.callback(_ip, f"netns delete {name}")
                self._devices.append(device := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
                undo.callback(os.close, device)
                fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _IFF_TUN | _IFF_NO_PI))
                _ip(f"link set {name} netns {name} name eth0 mtu {self._network.mtu} up")
                _ip(f"-n {name} link set lo up")
                _ip(f"-n {name} address add {self.address(host)}/24 dev eth0")
                if self._network.congestion:
                    _ip(f"-n {name} route replace {self.address(-1)}/24 dev eth0 congctl {self._network.congestion}")
            self.push(undo.pop_all())
        return self

    def address(self, host: int) -> str:
        return f"10.97.0.{host + 1}"

    def command(self, host: int, *command: object) -> list[str]:
        return ["ip", "netns", "exec", self._names[host], *map(str, command)]

    def run(self, seconds: float) -> None:
        """Packets move only during this call."""
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            while self._under_way and self._under_way[0][0] <= now:
                arrival, _, packet, route = heapq.heappop(self._under_way)
                self._advance(packet, route, arrival)
            wake = min(end, self._under_way[0][0]) if self._under_way else end
            for device in select.select(self._devices, [], [], max(0.0, wake - time.monotonic()))[0]:
                with contextlib.suppress(BlockingIOError):
                    while True:
                        self._accept(self._devices.index(device), os.read(device, 1 << 16))

    def _accept(self, source: int, packet: bytes) -> None:
        target = packet[_DESTINATION_HOST] - 1
        if packet[0] >> 4 != _IPV4 or not 0 <= target < len(self._names) or self._random.random() < self._network.loss:
            return
        route = [self._downlinks[target], self._network.latency, self._uplinks[source]]  # crossed from its end
        if self._network.flow_rate:
            route.append(self._flows[packet[_ADDRESSES_AND_PORTS]])
        self._advance(packet, route, time.monotonic())

    def _advance(self, packet: bytes, route: list, arrival: float) -> None:
        if not route:
            os.write(self._devices[packet[_DESTINATION_HOST] - 1], packet)
        elif through := route.pop().cross(len(packet), arrival):
            if route and isinstance(route[-1], float):
                through += route.pop()
            heapq.heappush(self._under_way, (through, next(self._serial), packet, route))


def _ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)
