"""`aiocoll run`: starts a job's ranks on this machine."""

import argparse
import asyncio
import contextlib
import os
import sys
from typing import Any

from ..._base.values import MAX_RANKS
from ..arguments import bounded


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a script as N ranks on this machine",
        description="Run a script as N ranks on this machine. The status is that of the first rank to fail.",
        usage="%(prog)s -n N [--max-restarts K] [--grace S] [--port P] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", type=bounded(1, MAX_RANKS), required=True, dest="size", metavar="N", help="ranks to start"
    )
    parser.add_argument(
        "--max-restarts",
        type=bounded(0, sys.maxsize),
        default=0,
        metavar="K",
        help="keep the survivors running, and replace up to K failed ranks",
    )
    parser.add_argument(
        "--grace",
        type=_seconds,
        default=30.0,
        metavar="S",
        help="seconds for which ranks that are told to end may save, before they are killed (default: %(default)g)",
    )
    parser.add_argument(
        "--port",
        type=bounded(0, 65535),
        default=0,
        metavar="P",
        help="host the store on this port (0: any), for `aiocoll status`; give both commands the same AIOCOLL_TOKEN",
    )
    parser.add_argument("-m", action="store_true", dest="module", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    parser.set_defaults(handler=lambda args: _run(parser, args))


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text.strip().lower().removesuffix("s"))) >= 0:
            return seconds
    raise argparse.ArgumentTypeError(f"must be a number of seconds, such as 30 or 0.5, or inf; got {text!r}")


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        parser.error("name a script, or a module with -m")
    if not args.module and not os.path.exists(program[0]):
        parser.error(f"no such script: {program[0]}")

    from ..._base.machine import raise_descriptor_limit
    from ..._net.reach import find_reach
    from .job import Job

    find_reach()  # so that a bad variable is named once, and not by every rank
    raise_descriptor_limit()
    command = [sys.executable, *(["-m"] if args.module else []), *program]
    try:
        return asyncio.run(Job(command, args.size, args.max_restarts, args.port, args.grace).run())
    except OSError as error:
        parser.exit(1, f"aiocoll run: cannot start {args.size} ranks: {error}\n")
