"""Calls as programs make them, beside blocking Open MPI: ranks come late, shapes change and messages cross.

Prints a Markdown table. A time is the median batch's for one turn, less what its late rank computed.
"""

import argparse
import contextlib
import statistics
import sys

from compare import some_of
from pattern_ranks import PATTERNS, take_turns
from turns import job

# The least that each may be, in times faster than Open MPI: through shared memory. Over TCP it is 0.9 for all.
TARGETS = dict(zip(PATTERNS, (1.5, 1.2, 1.0, 0.9, 0.9, 0.8, 0.9, 1.0, 0.7, 0.7), strict=True))
TCP_TARGET = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=2, help="ranks")
    parser.add_argument("--only", type=some_of(PATTERNS), default=list(PATTERNS), help=",".join(PATTERNS))
    parser.add_argument("--tcp", action="store_true", help="have both use no shared memory")
    parser.add_argument("--rounds", type=int, default=5, help="each with new processes")
    parser.add_argument("--batches", type=int, default=7, help="in a round")
    parser.add_argument("--check", action="store_true", help="fail if a pattern misses its target")
    args = parser.parse_args()
    times: dict[str, list[list[float]]] = {pattern: [] for pattern in args.only}  # ours and theirs, for each batch
    for _ in range(args.rounds):
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(job(take_turns, name + "-tcp" * args.tcp, args.n)) for name in ("aiocoll", "mpi")
            ]
            for pattern, batches in times.items():
                batches += [[max(each.ask(pattern)) for each in jobs] for _ in range(args.batches)]
    print("| | aiocoll, µs | Open MPI, µs | Times faster |\n|---|--:|--:|--:|")
    missed = []
    for pattern, batches in times.items():
        ours, theirs = (statistics.median(column) * 1e6 for column in zip(*batches, strict=True))
        print(f"| {pattern} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |")
        missed += [pattern] * (theirs / ours < (TCP_TARGET if args.tcp else TARGETS[pattern]))
    if args.check and missed:
        sys.exit(f"below the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
