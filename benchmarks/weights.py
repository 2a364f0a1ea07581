"""Publishes distilgpt2 in bfloat16 while AdamW trains it, on a slow, long network, beside two broadcasts. Needs root.

Times run from the start of the trainer's call until the last subscriber has applied the version. After each, every
subscriber's bits are compared with the trainer's. weights_cost.py measures what publishing costs on one host.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from wire import Network, Wire

RANK_PROGRAM = Path(__file__).with_name("weights_rank.py")
HOSTS = 9


def measure(args: argparse.Namespace) -> dict:
    with Wire(HOSTS, Network(args.mbit * 1e6 / 8, args.rtt_ms / 2e3)) as wire:
        env = os.environ | {"MASTER_ADDR": wire.address(0), "MASTER_PORT": "29500", "WORLD_SIZE": str(HOSTS)}
        env |= {"AIOCOLL_TOKEN": os.urandom(16).hex(), "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        env |= {"TORCH_CPP_LOG_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        ranks = []
        for host in range(HOSTS):
            command = wire.command(host, sys.executable, RANK_PROGRAM, args.model, args.steps, args.rate)
            ranks.append(subprocess.Popen(command, env=env | {"RANK": str(host)}, stdout=subprocess.PIPE))
            wire.callback(ranks[-1].kill)
        while None in (statuses := [rank.poll() for rank in ranks]) or any(statuses):
            if any(statuses):
                raise SystemExit("a rank failed")
            wire.run(0.1)
        return json.load(ranks[0].stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rate", type=float, default=3e-6, help="AdamW's")
    parser.add_argument("--mbit", type=float, default=200)
    parser.add_argument("--rtt-ms", type=float, default=40)
    parser.add_argument("--check", action="store_true", help="fail if a target for the defaults is missed")
    args = parser.parse_args()
    if not os.path.isdir(args.model):
        args.model = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    found = measure(args)
    size, steps, broadcast = found["size"], found["steps"], min(found["broadcast_state"], found["gloo"])
    print(f"{size / 1e6:.0f} MB to 4 hosts:", *(f"{name} {found[name]:.2f} s" for name in ("broadcast_state", "gloo")))
    print(f"the first version: {found['first']['seconds']:.2f} s")
    for number, step in enumerate(steps, 1):
        print(
            f"step {number}: {step['seconds']:.3f} s, {step['bytes']:,} bytes, {size / step['bytes']:.0f} times smaller"
        )
    print(f"every element new: {found['dense']:.2f} s")
    print(f"out of the trainer's interface: {found['for_one']:,} bytes for 1 subscriber, {found['for_eight']:,} for 8")
    print(f"while 4 came late: {found['late']['wire']:,} bytes, and {found['late']['bytes']:,} over its links")
    figures = [  # each with its target, which is a ceiling
        ("an update, in models", statistics.mean(step["bytes"] for step in steps) / size, 0.01),
        ("its time, in the faster broadcast's", statistics.median(step["seconds"] for step in steps) / broadcast, 0.1),
        ("that when every element changes", found["dense"] / broadcast, 1.3),
        ("the trainer's upload for 8, in that for 1", found["for_eight"] / found["for_one"], 1.3),
        ("its upload for 4 late ones, in models", found["late"]["wire"] / size, 0.01),
    ]
    for name, figure, target in figures:
        print(f"{name:<45}{figure:8.4f}   target {target:g}{'   MISSED' * (figure > target)}")
    if args.check and any(figure > target for _, figure, target in figures):
        raise SystemExit("a target is missed")


if __name__ == "__main__":
    main()
