"""`aiocoll run`: starts and supervises this machine's ranks of a job."""

import argparse
import asyncio
import contextlib
import math
import sys
from typing import Any

from ..._base.values import MAX_RANKS
from ..arguments import address, bounded
from .settings import count_processes, read_settings

# Of torchrun's options, those that tune its own workings, and those whose effect a user would miss.
_MEANINGLESS = "--rdzv-backend", "--rdzv-conf", "--monitor-interval", "--start-method"
_UNSUPPORTED = "--tee", "--redirects", "--log-dir", "--local-ranks-filter", "--role", "--local-addr"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script as N ranks on this machine",
        description="Run a script as N ranks on this machine. For a job on several, give each the same command, with "
        "--store and --job. The status is that of the first rank to fail.",
        usage="%(prog)s -n N [options] (script.py | -m module | program) [args ...]",
        allow_abbrev=False,
    )

    def option(group: Any, *names: str, **settings: Any) -> None:
        dest = group.add_argument(*names, **settings).dest
        if spellings := [f"--{name[2:].replace('-', '_')}" for name in names if "-" in name[2:]]:  # torchrun takes both
            group.add_argument(*spellings, **{**settings, "dest": dest, "help": argparse.SUPPRESS})

    ranks = "ranks to start here: a number, or one for each cpu or gpu (default: 1)"
    option(parser, "-n", "--nproc-per-node", type=count_processes, default=1, dest="size", metavar="N", help=ranks)
    restarts = "keep the survivors running, and replace up to K ranks here that fail or hang; inf for any number"
    option(parser, "--max-restarts", type=_restarts, default=0, metavar="K", help=restarts)
    grace = "seconds that ranks get to save once told to end, before they are killed, or inf (default: %(default)g)"
    option(parser, "--grace", type=_seconds, default=30.0, metavar="S", help=grace)
    port = "on one machine, host the store on this port (default: any)"
    option(parser, "--port", type=bounded(0, 65535), default=0, metavar="P", help=port)
    option(parser, "-m", "--module", action="store_true", help="run a module, as python -m does")
    option(parser, "--no-python", action="store_true", help="run a command, and not a Python script")

    several = parser.add_argument_group("several machines")
    store = "where the machines meet; the one that this names hosts the store, unless one is there"
    option(several, "--store", type=address, metavar="HOST:PORT", help=store)
    name = "the job's name, by default AIOCOLL_JOB; not needed under srun, or with --node-rank and a fixed --nnodes"
    option(several, "--job", "--rdzv-id", metavar="NAME", help=name)
    least = "start once so many machines wait; later ones join a job that takes newcomers (default: 1)"
    option(several, "--min-nodes", type=bounded(1, MAX_RANKS), metavar="M", help=least)

    torchrun = parser.add_argument_group("as in torchrun, with underscores too")
    option(torchrun, "--nnodes", type=_nodes, metavar="MIN[:MAX]", help="start with MIN machines, and use at most MAX")
    option(torchrun, "--node-rank", type=bounded(0, MAX_RANKS - 1), metavar="R", help="this machine's place among them")
    option(torchrun, "--rdzv-endpoint", metavar="HOST[:PORT]", help="the store, with --nnodes")
    option(torchrun, "--master-addr", metavar="HOST", help="the store's host, with --nnodes")
    option(torchrun, "--master-port", type=bounded(0, 65535), metavar="P", help="its port, or else the MASTER_PORT")
    option(torchrun, "--standalone", action="store_true", help="a job on this machine alone, whatever else is set")
    for ignored in (*_MEANINGLESS, *_UNSUPPORTED):
        option(torchrun, ignored, metavar="X", help="ignored")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script, module or command, and its arguments")
    parser.set_defaults(handler=lambda args: _run(parser, args))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text.strip().lower().removesuffix("s"))) >= 0:
            return seconds
    raise argparse.ArgumentTypeError(f"must be a number of seconds, such as 30 or 0.5, or inf; got {text!r}")


def _restarts(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (count := float(text)) == math.inf or (0 <= count <= sys.maxsize and count.is_integer()):
            return count
    raise argparse.ArgumentTypeError(f"must be a whole number from 0, or inf; got {text!r}")


def _nodes(text: str) -> tuple[int, int]:
    with contextlib.suppress(ValueError):
        counts = list(map(bounded(1, MAX_RANKS), text.split(":")))
        if len(counts) <= 2 and counts[0] <= counts[-1]:
            return counts[0], counts[-1]
    raise argparse.ArgumentTypeError(f"must be a number of machines, or a range such as 2:4; got {text!r}")


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        settings = read_settings(args)
    except ValueError as error:
        parser.error(str(error))
    if ignored := [name for name in _UNSUPPORTED if getattr(args, name[2:].replace("-", "_"))]:
        print(f"aiocoll run: ignoring torchrun's {', '.join(ignored)}", file=sys.stderr)

    from ..._base.machine import raise_descriptor_limit
    from .supervisor import Supervisor

    raise_descriptor_limit()
    try:
        return asyncio.run(Supervisor(settings).run())
    except OSError as error:
        parser.exit(1, f"aiocoll run: cannot start {args.size} ranks: {error}\n")
