"""Times a call between hosts on a slow, long network, beside Gloo and the limit that the wire sets. Needs root.

The limit is one trip, and the time that the uncompressed bytes take through the busiest host's link. Each call follows
a pause, as one in a training loop does, after which TCP may start slowly again.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from wire import Network, Wire

RANK_PROGRAM = Path(__file__).with_name("network_rank.py")
CONTENDERS = {
    "aiocoll": "as it comes",
    "plain": "with encrypt=False",
    "bf16": 'with compress="bf16"',
    "int8": 'with compress="int8"',
    "step": "followed by agree and admit",
    "gloo": "torch's Gloo",
    "gloo-fp16": "Gloo on a float16 copy",
}
# The bytes through the busiest link, for each byte of the whole array on n hosts.
BUSIEST_LINK = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "broadcast": lambda n: 1,
    "reduce": lambda n: 1,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / n,
}
TARGETS = {8: 1.25, 64 << 10: 1.6, 1 << 20: 1.8, 16 << 20: 1.2}  # aiocoll's time over the limit, by default


def seconds_by_size(contender: str, network: Network, args: argparse.Namespace) -> dict[int, float]:
    """The median time from the last rank's start to the last rank's end."""
    with Wire(args.hosts, network) as wire:
        env = os.environ | {"MASTER_ADDR": wire.address(0), "MASTER_PORT": "29500", "WORLD_SIZE": str(args.hosts)}
        env |= {"AIOCOLL_TOKEN": os.urandom(16).hex(), "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        env |= {"TORCH_CPP_LOG_LEVEL": "ERROR"}
        ranks = []
        for host in range(args.hosts):
            command = wire.command(host, sys.executable, RANK_PROGRAM, contender, args.call, args.repeats, *args.sizes)
            ranks.append(subprocess.Popen(command, env=env | {"RANK": str(host)}, stdout=subprocess.PIPE))
            wire.callback(ranks[-1].kill)
        while None in (statuses := [rank.poll() for rank in ranks]) or any(statuses):
            if any(statuses):
                raise SystemExit(f"a rank of {contender} failed")
            wire.run(0.1)
        reports = [json.load(rank.stdout) for rank in ranks]
    times = {}
    for size, by_rank in zip(args.sizes, zip(*reports, strict=True), strict=True):
        calls = [zip(*call, strict=True) for call in zip(*by_rank, strict=True)]
        times[size] = statistics.median(max(ends) - max(starts) for starts, ends in calls)
    return times


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = "; ".join(f"{name}: {meaning}" for name, meaning in CONTENDERS.items())
    parser.add_argument("contenders", nargs="*", help=f"by default all. {kinds}")
    parser.add_argument("-n", dest="hosts", type=int, default=4)
    parser.add_argument("--call", choices=BUSIEST_LINK, default="all_reduce")
    parser.add_argument("--sizes", type=int, nargs="+", default=list(TARGETS), help="bytes in the whole array")
    parser.add_argument("--repeats", type=int, default=11, help="too few, and TCP's pauses sway the median")
    parser.add_argument("--mbit", type=float, default=200)
    parser.add_argument("--rtt-ms", type=float, default=40)
    parser.add_argument("--mtu", type=int, default=9000)
    parser.add_argument("--loss", type=float, default=0, help="share of packets that are dropped")
    parser.add_argument("--flow-mbit", type=float, help="the most that one connection gets")
    parser.add_argument("--congestion", help="the hosts' default congestion control, such as cubic")
    parser.add_argument("--check", action="store_true", help="fail if aiocoll misses a target for the default network")
    args = parser.parse_args()
    offered = list(CONTENDERS) if args.call == "all_reduce" else ["aiocoll", "plain", "step"]
    if unknown := set(args.contenders) - set(offered):
        parser.error(f"{min(unknown)} is not one of {', '.join(offered)}")
    args.contenders = args.contenders or offered
    return args


def main() -> None:
    args = read_arguments()
    flow_rate = args.flow_mbit and args.flow_mbit * 1e6 / 8
    network = Network(args.mbit * 1e6 / 8, args.rtt_ms / 2e3, args.mtu, args.loss, flow_rate, args.congestion)
    limits = {size: network.latency + BUSIEST_LINK[args.call](args.hosts) * size / network.rate for size in args.sizes}

    def show(name: str, times: dict[int, float]) -> None:
        cells = (f"{times[size] * 1e3:.1f} ({times[size] / limits[size]:.2f})" for size in args.sizes)
        print(f"{name:<10}", *(f"{cell:>15}" for cell in cells), flush=True)

    print(f"{args.call} on {args.hosts} hosts: milliseconds (and over the limit)")
    print(f"{'bytes':<10}", *(f"{size:>15}" for size in args.sizes))
    show("limit", limits)
    missed = []
    for contender in args.contenders:
        show(contender, times := seconds_by_size(contender, network, args))
        if args.check and contender == "aiocoll":
            missed = [size for size in times.keys() & TARGETS if times[size] > TARGETS[size] * limits[size]]
    if missed:
        raise SystemExit(f"aiocoll misses its target at {sorted(missed)} bytes")


if __name__ == "__main__":
    main()
