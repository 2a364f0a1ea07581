"""The same float32 collectives on aiocoll, Gloo, Open MPI ("mpi") and MPICH, on this machine.

Each round launches every contender's job. For each case they then take turns, a short batch at a time, so all their
arrays are in memory at once. Each call ends before the next starts, and a batch counts as its slowest rank's time a
call. A time is the median batch's, and a ratio the median over the turns, with its quartiles.

A size is that of the largest array on one rank. "-tcp" turns shared memory off, "-shared" takes arrays from
group.empty, and "-await" calls a blocking library through asyncio.to_thread. A contender that cannot run is reported
and left out.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from compare_ranks import take_turns
from launching import LaunchError
from turns import job

from aiocoll._cli.arguments import bounded
from aiocoll._cli.bench import sizes

COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
CONTENDERS = ["aiocoll", "mpi", "mpi-await", "mpich", "mpich-await", "aiocoll-tcp", "mpi-tcp", "gloo", "gloo-await"]
EVERY_CONTENDER = [CONTENDERS[0], "aiocoll-shared", *CONTENDERS[1:]]
TURNS = 6  # for each case in each round
Samples = dict[tuple[str, str, int], list[float]]  # seconds a call in each turn, by contender, collective and size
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


def collect(args: argparse.Namespace, names: list[str]) -> Samples:
    """Removes from `names` the contenders that fail."""
    samples: Samples = defaultdict(list)
    alive = {name: contextlib.ExitStack() for name in names}

    @contextlib.contextmanager
    def left_out_if_it_fails(name: str) -> Iterator[None]:
        try:
            with contextlib.ExitStack() as on_failure:
                on_failure.push(alive[name])  # a job that hangs may spin, and spoil the others' turns
                yield
                on_failure.pop_all()
        except LaunchError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
            names.remove(name)

    for number in range(args.rounds):
        print(f"round {number + 1} of {args.rounds}", file=sys.stderr)
        with contextlib.ExitStack() as on_error:
            jobs = {}
            for name in list(names):
                with left_out_if_it_fails(name):
                    launched = job(take_turns, name, args.ranks, mpich_python=args.mpich_python)
                    jobs[name] = on_error.push(alive[name]).enter_context(launched)
            for case in itertools.product(args.collectives, args.sizes):
                for name in list(names):
                    with left_out_if_it_fails(name):
                        jobs[name].ask(*case, args.batch_millis / 1000)
                for turn in range(TURNS):
                    for name in names[:: -1 if turn % 2 else 1]:
                        with left_out_if_it_fails(name):
                            samples[name, *case].append(max(jobs[name].ask()))
            for name in list(names):
                with left_out_if_it_fails(name):
                    alive[name].close()
    return samples


def pairs(names: list[str]) -> list[tuple[str, str]]:
    """Like with like: peers that use TCP are set against aiocoll on TCP. Gloo has no other way, so it meets both."""
    found = [("aiocoll", peer) for peer in names if not peer.startswith("aiocoll") and "tcp" not in peer]
    found += [("aiocoll-shared", peer) for peer in names if peer in ("aiocoll", "mpi")]
    found += [("aiocoll-tcp", peer) for peer in names if peer.startswith(("gloo", "mpi-tcp"))]
    return [(ours, peer) for ours, peer in found if ours in names]


def speedup(ours: list[float], peers: list[float]) -> list[float]:
    """The quartiles of the ratio within a turn, which a change in the machine's speed between turns leaves alone."""
    return statistics.quantiles([peer / own for own, peer in zip(ours, peers, strict=True)], method="inclusive")


def print_table(title: str, rows: dict[str, dict[int, Any]], show: Callable[[Any], str]) -> None:
    if rows:
        columns = list(next(iter(rows.values())))
        print(f"\n| {title} | {' | '.join(map(label, columns))} |\n|---|{'--:|' * len(columns)}")
        for name, row in rows.items():
            print(f"| {name} | {' | '.join(map(show, row.values()))} |")


def plot(micros: Micros, title: str, path: str) -> None:
    """The first collective, since one picture is clear only for one."""
    from matplotlib.figure import Figure

    collective, times = next(iter(micros.items()))
    colours = {"aiocoll": "#d55e00", "mpi": "#0072b2", "mpich": "#009e73", "gloo": "#666666"}
    notes = {"await": "to_thread", "shared": "group.empty"}
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    figure.suptitle(f"{collective}, {title} (lower is better)")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for name, row in times.items():
        library, _, variant = name.partition("-")
        text = {"mpi": "Open MPI", "mpich": "MPICH", "gloo": "Gloo"}.get(library, library)
        panels[int(variant == "tcp" or library == "gloo")].loglog(
            *zip(*sorted(row.items()), strict=True),
            {"await": "o--", "shared": "o:"}.get(variant, "o-"),
            color=colours[library],
            linewidth=2.5 if library == "aiocoll" else 1.2,
            markersize=4,
            label=f"{text}, {notes.get(variant, 'awaited' if library == 'aiocoll' else 'blocking')}",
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
    add("--contenders", "--only", type=some_of(EVERY_CONTENDER), help=",".join(EVERY_CONTENDER))
    add("--rounds", type=bounded(1, 1000), default=2)
    add("--batch-millis", type=bounded(1, 60_000), default=20)
    add("--mpich-python", metavar="PATH", help="a Python that has numpy, uvloop, and mpi4py on MPICH")
    add("--json", metavar="FILE")
    add("--plot", metavar="FILE", help="a PNG or SVG of the first collective")
    args = parser.parse_args()
    wanted = args.contenders or [name for name in EVERY_CONTENDER if args.mpich_python or "mpich" not in name]
    samples, cores = collect(args, names := list(wanted)), len(os.sched_getaffinity(0))
    micros: Micros = {}
    ratios = {}
    print(title := f"float32, {args.ranks} ranks on {cores} cores")
    for call in args.collectives:
        micros[call] = {
            name: {size: statistics.median(samples[name, call, size]) * 1e6 for size in args.sizes} for name in names
        }
        ratios[call] = {
            f"{ours} against {peer}": {
                size: speedup(samples[ours, call, size], samples[peer, call, size]) for size in args.sizes
            }
            for ours, peer in pairs(names)
        }
        print_table(f"{call}, microseconds", micros[call], "{:,.1f}".format)
        print_table(f"{call}, times faster", ratios[call], lambda each: "{1:.2f} ({0:.2f}-{2:.2f})".format(*each))
    if args.json:
        result = {"version": 1, "ranks": args.ranks, "cores": cores, "rounds": args.rounds, "microseconds": micros}
        Path(args.json).write_text(json.dumps({**result, "times_faster": ratios}, indent=1) + "\n")
    if args.plot and names:
        plot(micros, title, args.plot)
    return int(names != wanted)


if __name__ == "__main__":
    sys.exit(main())
