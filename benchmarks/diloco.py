"""Runs examples/diloco.py and plain DiLoCo between hosts on a slow, long network, encrypted. It needs root.

Both see the same data, and compress to int8. It fails unless the streaming form spends under 5% of its rounds on
anything but training, and ends within 2% of the plain form's loss.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from wire import Network, Wire

EXAMPLE, RANKS = Path(__file__).parents[1] / "examples/diloco.py", Path(__file__).with_name("diloco_ranks.py")
KILLED, KILLED_AFTER = 1, "round 1 "
MOST_WAITING, MOST_LOSS = 0.05, 0.02


def run(name: str, command: list[object], args: argparse.Namespace, kills: bool = False) -> str:
    """Run the command on each host, and return what all have printed."""
    network = Network(args.mbit * 1e6 / 8, args.rtt_ms / 2e3)
    with Wire(args.hosts, network) as wire, tempfile.NamedTemporaryFile("ab") as log:
        env = os.environ | {"MASTER_ADDR": wire.address(0), "MASTER_PORT": "29500", "WORLD_SIZE": str(args.hosts)}
        env |= {"AIOCOLL_TOKEN": os.urandom(16).hex(), "AIOCOLL_ENCRYPT": "1", "OMP_NUM_THREADS": "1"}
        env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # these hosts reach only each other

        def start(host: int) -> subprocess.Popen[bytes]:
            variables = env | {"RANK": str(host), "HOST_ADDRESS": wire.address(host), "PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(wire.command(host, *command), env=variables, stdout=log, stderr=log)
            wire.callback(process.kill)
            return process

        began, ranks, shown = time.monotonic(), list(map(start, range(args.hosts))), ""
        while True:
            statuses, output = [rank.poll() for rank in ranks], Path(log.name).read_text().rpartition("\n")[0]
            for line in filter(None, output[len(shown) :].splitlines()):
                print(f"{name:<10}{time.monotonic() - began:5.0f} s  {line}", flush=True)
            shown = output
            if any(statuses):
                raise SystemExit("a rank failed")
            if None not in statuses:
                return output
            if kills and KILLED_AFTER in output:
                ranks[KILLED].kill()
                ranks[KILLED], kills = start(KILLED), False
            wire.run(0.1)


def summarize(name: str, output: str) -> tuple[float, float]:
    """The share of the time that is not training, in the rounds that have all their syncs, and the last loss."""
    rounds = re.findall(r"round (\d+) .* (\S+) s, of which (\S+) s not training", output)
    whole, idle = (sum(float(each[column]) for each in rounds if each[0] != "1") for column in (1, 2))
    loss = float(re.findall(r"held-out loss after.*: (\S+)", output)[0])
    print(f"{name}: {idle / whole:.1%} of a round is not training, and the held-out loss ends at {loss:.4f}")
    return idle / whole, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-n", dest="hosts", type=int, default=2, help="each should have a core")
    parser.add_argument("--text", type=Path, help="by default the language reference that comes with Python")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--local-steps", type=int, default=32)
    parser.add_argument("--mbit", type=float, default=200)
    parser.add_argument("--rtt-ms", type=float, default=40)
    parser.add_argument(
        "--hivemind", action="store_true", help="time its outer step too; pip install hivemind numpy==2.2"
    )
    parser.add_argument("--kill", action="store_true", help="only run the example, and kill and replace a rank")
    args = parser.parse_args()
    if not os.path.isdir(args.model):
        args.model = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as directory:
        if args.text is None:
            args.text = Path(directory, "reference.txt")
            args.text.write_text("\n".join(topics.values()), "utf-8")
        options = "--model", args.model, "--rounds", args.rounds, "--local-steps", args.local_steps
        streaming = run("streaming", [sys.executable, EXAMPLE, args.text, *options], args, args.kill)
        if args.kill:
            raise SystemExit(0 if " came" in streaming else "no replacement came into the job: give it more rounds")
        plain = run("plain", [sys.executable, RANKS, "plain", args.text, *options[1::2]], args)
        sums = {"aiocoll": re.findall(pattern := r"sum of (\d+) took (\S+) s", plain)}
        if args.hivemind:
            command = [sys.executable, RANKS, "hivemind", sums["aiocoll"][0][0], directory]
            sums["hivemind"] = re.findall(pattern, run("hivemind", command, args))
    for name, found in sums.items():
        print(f"an outer step's sum in 8 bits on {name}: {statistics.median(float(took) for _, took in found):.2f} s")
    (waiting, loss), (_, plain_loss) = summarize("streaming", streaming), summarize("plain", plain)
    print(f"the streaming form's loss is {loss / plain_loss - 1:+.2%} against the plain form's")
    if waiting >= MOST_WAITING or loss > (1 + MOST_LOSS) * plain_loss:
        raise SystemExit("aiocoll misses a target")


if __name__ == "__main__":
    main()
