"""What a throughput table does not show: loop lag, CPU use, overlap, memory, start-up, the store, votes and faults.

Each section prints a Markdown table. Where ranks differ, a figure is the worst rank's.
"""

import argparse
import itertools
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import behaviour_ranks as ranks
import fault_ranks
import membership_ranks
import numpy as np
from compare import CONTENDERS, label, some_of
from launching import LaunchError, launch

from aiocoll import _engine
from aiocoll._cli.arguments import bounded

KIB, MIB = 1 << 10, 1 << 20
Rows = Iterator[Sequence[object]]  # the first is the heading


def worst(args: argparse.Namespace, function: Any, name: str, size: int, *arguments: Any) -> Any:
    return np.max(launch(function, name, size, *arguments, mpich_python=args.mpich_python), axis=0)


def among(args: argparse.Namespace, *usual: str) -> list[str]:
    """The section's usual contenders; or those asked for, of the libraries that it can measure."""
    ours_only = all(name.startswith("aiocoll") for name in usual)
    names = args.contenders or [name for name in usual if args.mpich_python or "mpich" not in name]
    return [name for name in names if name.startswith("aiocoll") or not ours_only]


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.2f}"


def bfloat16(args: argparse.Namespace) -> Rows:
    yield "all_reduce, 2 ranks", "size", "float32 GB/s", "bfloat16 GB/s", "ratio"
    sizes = [64 * KIB, MIB, 16 * MIB]
    for name in among(args, "aiocoll", "aiocoll-tcp"):
        for size, (wide, narrow) in zip(sizes, worst(args, ranks.dtypes, name, 2, sizes), strict=True):
            yield name, label(size), f"{size / wide / 1e9:.2f}", f"{size / narrow / 1e9:.2f}", f"{wide / narrow:.0%}"


def encryption(args: argparse.Namespace) -> Rows:
    yield "all_reduce on loopback, 2 ranks", "TCP, us", "TLS, us", "TLS, GB/s each way", "ratio"
    sizes = [8, 64 * KIB, MIB, 16 * MIB]
    rounds = [
        [worst(args, ranks.dtypes, f"aiocoll-tcp{tls}", 2, sizes)[:, 0] for tls in ("", "-tls")] for _ in range(5)
    ]
    for size, plain, sealed in zip(sizes, *np.median(rounds, axis=0), strict=True):
        yield (
            label(size),
            f"{plain * 1e6:,.0f}",
            f"{sealed * 1e6:,.0f}",
            f"{size / sealed / 1e9:.2f}",
            f"{sealed / plain:.1f}",
        )


def codecs(_: argparse.Namespace) -> Rows:
    yield "GB/s of float32, in the cache", "encode", "decode"
    x = np.random.default_rng(0).normal(size=64 * KIB).astype("float32")
    for codec, portably in itertools.product(("bfloat16", "blockwise int8"), (False, True)):
        seconds = np.median([_engine.round_trip(codec, x.copy(), portably)[1:] for _ in range(500)], axis=0)
        yield codec + ", without AVX2" * portably, *(f"{x.nbytes / each / 1e9:.1f}" for each in seconds)


def lists(args: argparse.Namespace) -> Rows:
    yield "200 arrays, 2 ranks", "each of", "list, us", "one array, us", "twice that and 1 us an array"
    sizes = [64, KIB, 16 * KIB]
    for name in among(args, "aiocoll", "aiocoll-tcp"):
        for size, (many, one) in zip(sizes, worst(args, ranks.lists, name, 2, 200, sizes) * 1e6, strict=True):
            yield name, label(size), f"{many:.0f}", f"{one:.0f}", f"{2 * one + 200:.0f}"


def pending(args: argparse.Namespace) -> Rows:
    yield "us a call, 2 ranks", "calls pending", "starting an all_reduce", "starting a recv", "cancelling a recv"
    for name, count in itertools.product(among(args, "aiocoll"), (1000, 32_000)):
        yield name, f"{count:,}", *(f"{each * 1e6:.1f}" for each in launch(ranks.pending, name, 2, count)[0])


def lag(args: argparse.Namespace) -> Rows:
    yield "p99 lateness of a 1 ms ticker, ms", "idle", "all-reduces of 8 B", "of 256 MiB"
    for name in among(args, "aiocoll", "aiocoll-tcp", "mpi", "mpi-await", "mpich", "gloo"):
        yield name, *map(ms, worst(args, ranks.lag, name, 2, [8, 256 * MIB], 1.0))


def cpu(args: argparse.Namespace) -> Rows:
    yield "share of a core", "idle", "waiting for a late peer"
    for name in among(args, "aiocoll", "aiocoll-tcp", "mpi", "mpich", "gloo"):
        yield name, *(f"{share:.2%}" for share in worst(args, ranks.cpu, name, 2, 1.0))


def overlap(args: argparse.Namespace) -> Rows:
    yield "64 MiB beside Python code, ms", "all-reduce alone", "code alone", "both", "of which waiting after the code"
    for name in among(args, "aiocoll", "mpi-await", "gloo-await"):
        if name.startswith("aiocoll") or name.endswith("await"):  # a blocking call overlaps nothing
            yield name, *map(ms, worst(args, ranks.overlap, name, 2, 64 * MIB))


def memory(args: argparse.Namespace) -> Rows:
    yield "extra MiB a rank, 8 ranks", "array", "peak resident, shared pages in full", "shared pages divided"
    for name, size in itertools.product(among(args, "aiocoll", "aiocoll-tcp"), (MIB, 128 * MIB)):
        yield name, label(size), *(f"{extra / MIB:.1f}" for extra in worst(args, ranks.memory, name, 8, size))


def startup(args: argparse.Namespace) -> Rows:
    yield "4 ranks", "process start to first result, ms"
    samples: dict[str, list[float]] = {name: [] for name in among(args, "aiocoll", "gloo")}
    for _, name in itertools.product(range(3), samples):
        start = time.monotonic()
        samples[name].append(worst(args, ranks.first_result, name, 4) - start)
    yield from ((name, ms(median(times))) for name, times in samples.items())


def store(args: argparse.Namespace) -> Rows:
    yield "store barrier, clients in 2 processes", "median, ms", "slowest, ms", "median, us a client"
    command = [sys.executable, "-m", "aiocoll", "store", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = int(server.stdout.readline().rpartition(":")[2])
            for clients in (100, 1000, 4000):
                spans = np.array(launch(ranks.store_barrier, "aiocoll", 2, port, clients, 7))
                times = spans[..., 1].max(axis=0) - spans[..., 0].min(axis=0)
                yield f"{clients:,}", ms(median(times)), ms(max(times)), f"{median(times) / clients * 1e6:.0f}"
        finally:
            server.terminate()


def kill(args: argparse.Namespace) -> Rows:
    yield "from SIGKILL, 4 ranks, ms", "to the last error: median", "most", "to a good all-reduce: median", "most"
    for name in among(args, "aiocoll", "aiocoll-tcp"):
        errors, recoveries = [], []
        for trial in range(args.trials):  # each rank in turn, so also rank 0 with the store
            survivors = launch(fault_ranks.kill, name, 4, trial % 4, killed=trial % 4)
            (killed,) = (moments["killed"] for moments in survivors if "killed" in moments)
            errors.append(max(moments["failed"] for moments in survivors) - killed)
            recoveries.append(max(moments["recovered"] for moments in survivors) - killed)
        yield name, *map(ms, (median(errors), max(errors), median(recoveries), max(recoveries)))


def timeout(args: argparse.Namespace) -> Rows:
    yield "timeout after its deadline, 4 ranks, ms", "peer", "median", "most"
    for name, peer in itertools.product(among(args, "aiocoll"), ("late", "frozen")):
        delays = launch(fault_ranks.time_out, name, 4, peer == "frozen", 0.1, args.trials)[0]
        yield name, peer, ms(median(delays)), ms(max(delays))


def votes(args: argparse.Namespace) -> Rows:
    yield "processor time of all ranks", "processes", "all-reduce of 8 B, ms", "agree, times that", "admit, times that"
    for name, size in itertools.product(among(args, "aiocoll", "aiocoll-tcp"), (32, 64)):
        rounds = np.sum(launch(membership_ranks.votes, name, size, 15, 5), axis=0)
        yield name, size, ms(median(rounds[:, 0])), *(f"{median(rounds[:, k] / rounds[:, 0]):.2f}" for k in (1, 2))


def groups(args: argparse.Namespace) -> Rows:
    yield "400 idle groups of 4 ranks", "share of a core a rank", "MiB resident in all", "of which for the groups"
    for name in among(args, "aiocoll", "aiocoll-tcp"):
        share, resident, added = np.transpose(launch(membership_ranks.idle_groups, name, 4, 400, 5.0))
        yield name, f"{max(share):.2%}", f"{sum(resident) / MIB:.0f}", f"{sum(added) / MIB:.0f}"


SECTIONS = {
    section.__name__: section
    for section in (
        bfloat16,
        codecs,
        encryption,
        lists,
        pending,
        lag,
        cpu,
        overlap,
        memory,
        startup,
        store,
        votes,
        groups,
        kill,
        timeout,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", type=some_of(list(SECTIONS)), help=f"default: {' '.join(SECTIONS)}")
    parser.add_argument("--contenders", "--only", type=some_of(CONTENDERS), help="instead of each section's own")
    parser.add_argument("--trials", type=bounded(1, 10_000), default=8, help="of each fault (default: %(default)s)")
    parser.add_argument("--mpich-python", metavar="PATH", help="a Python that has numpy, uvloop, and mpi4py on MPICH")
    args, status = parser.parse_args(), 0
    for section in itertools.chain(*args.sections) if args.sections else SECTIONS:
        try:
            for number, row in enumerate(SECTIONS[section](args)):
                print(f"| {' | '.join(map(str, row))} |", flush=True)
                if number == 0:
                    print(f"|---|{'--:|' * (len(row) - 1)}")
        except LaunchError as error:
            print(f"{section}: {error}", file=sys.stderr)
            status = 1
        print()
    return status


if __name__ == "__main__":
    sys.exit(main())
