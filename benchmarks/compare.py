"""The same float32 collectives on aiocoll, Gloo, Open MPI ("mpi") and MPICH, on this machine.

Contenders take turns over the rounds. Each call ends before the next starts, and a figure is the slowest rank's time
a call in the median batch. A size is that of the largest array on one rank. "-tcp" turns shared memory off, and
"-await" calls a blocking library through asyncio.to_thread. A contender that cannot run is reported and left out.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from compare_ranks import measure
from launching import LaunchError, launch

from aiocoll._cli.arguments import bounded
from aiocoll._cli.bench import sizes

COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
CONTENDERS = ["aiocoll", "mpi", "mpi-await", "mpich", "mpich-await", "aiocoll-tcp", "mpi-tcp", "gloo", "gloo-await"]
Micros = dict[str, dict[str, dict[int, float]]]  # by collective, contender and size


def some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def read(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"no such {', '.join(unknown)}: choose from {','.join(choices)}")
        return list(dict.fromkeys(text.split(",")))

    return read


def label(nbytes: float) -> str:
    power = min(3, max(0, int(nbytes).bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def collect(args: argparse.Namespace, names: list[str]) -> Micros:
    """Removes from `names` the contenders that fail."""
    samples = defaultdict(list)
    for turn in range(args.rounds):
        for name in list(names):
            print(f"round {turn + 1} of {args.rounds}: {name}", file=sys.stderr)
            work = args.collectives, args.sizes, args.batch_millis / 1000
            try:
                ranks = launch(measure, name, args.ranks, *work, mpich_python=args.mpich_python)
            except LaunchError as error:
                print(error, file=sys.stderr)
                names.remove(name)
                continue
            for case, *batches in zip(itertools.product(args.collectives, args.sizes), *ranks, strict=True):
                samples[name, *case] += map(max, zip(*batches, strict=True))
    return {
        collective: {
            name: {size: statistics.median(samples[name, collective, size]) * 1e6 for size in args.sizes}
            for name in names
        }
        for collective in args.collectives
    }


def print_table(title: str, rows: dict[str, dict[int, float]], digits: int) -> None:
    if rows:
        columns = list(next(iter(rows.values())))
        print(f"\n| {title} | {' | '.join(map(label, columns))} |\n|---|{'--:|' * len(columns)}")
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(f'{value:,.{digits}f}' for value in row.values())} |")


def speedups(times: dict[str, dict[int, float]]) -> dict[str, dict[int, float]]:
    """Like with like: peers that use TCP are set against aiocoll on TCP. Gloo has no other way, so it meets both."""
    pairs = [("aiocoll", peer) for peer in times if not peer.startswith("aiocoll") and "tcp" not in peer]
    pairs += [("aiocoll-tcp", peer) for peer in times if peer.startswith(("gloo", "mpi-tcp"))]
    return {
        f"{ours} against {peer}": {size: time / times[ours][size] for size, time in times[peer].items()}
        for ours, peer in pairs
        if ours in times
    }


def plot(micros: Micros, title: str, path: str) -> None:
    """The first collective, since one picture is clear only for one."""
    from matplotlib.figure import Figure

    collective, times = next(iter(micros.items()))
    colours = {"aiocoll": "#d55e00", "mpi": "#0072b2", "mpich": "#009e73", "gloo": "#666666"}
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    figure.suptitle(f"{collective}, {title} (lower is better)")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for name, row in times.items():
        library, _, variant = name.partition("-")
        text = {"mpi": "Open MPI", "mpich": "MPICH", "gloo": "Gloo"}.get(library, library)
        panels[int(variant == "tcp" or library == "gloo")].loglog(
            *zip(*sorted(row.items()), strict=True),
            "o--" if variant == "await" else "o-",
            color=colours[library],
            linewidth=2.5 if library == "aiocoll" else 1.2,
            markersize=4,
            label=text + {"await": ", to_thread"}.get(variant, ", awaited" if library == "aiocoll" else ", blocking"),
        )
    ticks = list(next(iter(times.values())))
    for panel, link in zip(panels, ("shared memory", "TCP"), strict=True):
        panel.set_title(link)
        panel.set_xticks(ticks, map(label, ticks), rotation=45, ha="right")
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        if panel.lines:
            panel.legend(frameon=False, loc="upper left")
    panels[0].set_ylabel("microseconds a call")
    figure.savefig(path, dpi=120)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("-n", "--ranks", type=bounded(1, 1024), default=2)
    add("--collectives", type=some_of(COLLECTIVES), default=COLLECTIVES, help=",".join(COLLECTIVES))
    add("--sizes", type=sizes, default="8,64k,1M,16M,128M", help="as for aiocoll bench (default: %(default)s)")
    add("--contenders", "--only", type=some_of(CONTENDERS), help=",".join(CONTENDERS))
    add("--rounds", type=bounded(1, 1000), default=2)
    add("--batch-millis", type=bounded(1, 60_000), default=20)
    add("--mpich-python", metavar="PATH", help="a Python that has numpy, uvloop, and mpi4py on MPICH")
    add("--json", metavar="FILE")
    add("--plot", metavar="FILE", help="a PNG or SVG of the first collective")
    args = parser.parse_args()
    wanted = args.contenders or [name for name in CONTENDERS if args.mpich_python or "mpich" not in name]
    micros, cores = collect(args, names := list(wanted)), len(os.sched_getaffinity(0))
    print(title := f"float32, {args.ranks} ranks on {cores} cores")
    for collective, times in micros.items():
        print_table(f"{collective}, microseconds", times, 1)
        print_table(f"{collective}, times faster", speedups(times), 2)
    if args.json:
        result = {"version": 1, "ranks": args.ranks, "cores": cores, "rounds": args.rounds, "microseconds": micros}
        Path(args.json).write_text(json.dumps(result, indent=1) + "\n")
    if args.plot and names:
        plot(micros, title, args.plot)
    return int(names != wanted)


if __name__ == "__main__":
    sys.exit(main())
