"""Runs examples/diloco.py between hosts on a slow, long network, encrypted, while a rank is killed and replaced.

It does so with and without compression, and fails unless the loss falls and the two end within 2% of each other. The
job waits for the replacement, so that both runs see the same data. Needs root. Further arguments go to the example.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from wire import Network, Wire

EXAMPLE = Path(__file__).parents[1] / "examples/diloco.py"
KILLED, KILLED_AFTER = 1, "round 2 "


def train(compress: str, args: argparse.Namespace, passed_on: list[str]) -> tuple[float, float]:
    """The held-out loss at the start and at the end."""
    network = Network(args.mbit * 1e6 / 8, args.rtt_ms / 2e3)
    with Wire(args.hosts, network) as wire, tempfile.NamedTemporaryFile() as log:
        env = os.environ | {"MASTER_ADDR": wire.address(0), "MASTER_PORT": "29500", "WORLD_SIZE": str(args.hosts)}
        env |= {"AIOCOLL_TOKEN": os.urandom(16).hex(), "AIOCOLL_ENCRYPT": "1", "OMP_NUM_THREADS": "1"}
        env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # these hosts reach only each other
        options = [args.text, "--model", args.model, "--compress", compress, "--min-size", args.hosts, *passed_on]

        def start(host: int) -> subprocess.Popen[bytes]:
            command = wire.command(host, sys.executable, "-u", EXAMPLE, *options)
            process = subprocess.Popen(command, env=env | {"RANK": str(host)}, stdout=log, stderr=log)
            wire.callback(process.kill)
            return process

        began, ranks, shown, replaced = time.monotonic(), list(map(start, range(args.hosts))), "", False
        while True:
            statuses, output = [rank.poll() for rank in ranks], Path(log.name).read_text().rpartition("\n")[0]
            for line in filter(None, output[len(shown) :].splitlines()):
                print(f"{compress:<5}{time.monotonic() - began:5.0f} s  {line}", flush=True)
            shown = output
            if any(statuses):
                raise SystemExit("a rank failed")
            if None not in statuses:
                break
            if KILLED_AFTER in output and not replaced:
                ranks[KILLED].kill()
                ranks[KILLED], replaced = start(KILLED), True
            wire.run(0.1)
    if " came" not in output:
        raise SystemExit("no replacement came into the job: give it more rounds")
    first, last = map(float, re.findall(r"held-out loss.*: (\S+)", output))
    return first, last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-n", dest="hosts", type=int, default=3)
    parser.add_argument("--text", type=Path, help="by default the language reference that comes with Python")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--mbit", type=float, default=200)
    parser.add_argument("--rtt-ms", type=float, default=40)
    args, passed_on = parser.parse_known_args()
    if not os.path.isdir(args.model):
        args.model = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as directory:
        if args.text is None:
            args.text = Path(directory, "reference.txt")
            args.text.write_text("\n".join(topics.values()), "utf-8")
        (first, plain), (_, compressed) = (train(compress, args, passed_on) for compress in ("none", "int8"))
    change = compressed / plain - 1
    print(f"held-out loss: from {first:.6f} to {plain:.6f}, and with int8 to {compressed:.6f} ({change:+.4%})")
    if not (max(plain, compressed) < first and abs(change) <= 0.02):
        raise SystemExit("the loss did not fall, or compression changed it by more than 2%")


if __name__ == "__main__":
    main()
