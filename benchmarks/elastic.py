"""Times a step of a tiny model, and the pause when a rank is killed, beside torchft. It needs these too:

    pip install torchft==0.2.0 opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1

Each library averages gradients during backward() and commits the step, in the way that its manual shows. torchft runs
on Gloo, with one process for each replica. The pause is the longest time between two steps that a survivor commits.
"""

import argparse
import statistics

from elastic_ranks import train
from launching import launch

STEP_TARGET, PAUSE_TARGET = 3, 50  # torchft's time over aiocoll's
# The join timeout, quorum tick and heartbeat timeout, in ms. The first are the defaults of `torchft_lighthouse`. With
# the second, a replica that is 100 ms late for a step is left out of it.
LIGHTHOUSES = {"torchft": (60_000, 100, 5000), "torchft-hasty": (100, 100, 5000)}


def measure(contender: str, args: argparse.Namespace) -> tuple[float, float]:
    settings, lighthouse = [args.steps], None
    if contender in LIGHTHOUSES:
        from torchft.coordination import LighthouseServer

        lighthouse = LighthouseServer("127.0.0.1:0", args.ranks - 1, *LIGHTHOUSES[contender])
        settings.append(f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}")
    try:
        steps, pauses = zip(*launch(train, contender, args.ranks, *settings, killed=args.ranks - 1), strict=True)
    finally:
        if lighthouse:
            lighthouse.shutdown()
    return max(steps), max(pauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-n", dest="ranks", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400, help="that are timed before the kill")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--check", action="store_true", help="fail if aiocoll misses a target")
    args = parser.parse_args()
    found = {name: [] for name in ("aiocoll", "aiocoll-tcp", *LIGHTHOUSES)}
    for _ in range(args.rounds):
        for contender, rows in found.items():
            rows.append(measure(contender, args))
    medians = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in found.items()}
    print(f"{args.ranks} ranks. Join timeout, quorum tick and heartbeat timeout in ms: {LIGHTHOUSES}")
    their_step, their_pause = medians["torchft"]
    for name, (step, pause) in medians.items():
        print(f"{name:<14} a step {step * 1e3:6.2f} ms ({their_step / step:4.1f} times as fast),", end=" ")
        print(f"the pause at a kill {pause * 1e3:6.0f} ms ({their_pause / pause:3.0f} times as short)")
    step, pause = medians["aiocoll"]
    if args.check and (their_step < STEP_TARGET * step or their_pause < PAUSE_TARGET * pause):
        raise SystemExit("aiocoll misses a target")


if __name__ == "__main__":
    main()
