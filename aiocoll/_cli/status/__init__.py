"""`aiocoll status`: shows how live jobs and pools fare."""

import argparse
import asyncio
import math
import shutil
import sys
import time
from typing import Any

import msgspec
import uvloop

from ..._base.values import job_name
from ..._diagnostics.overview import Report
from ..._net.addresses import LOOPBACK
from ...errors import Error
from ..arguments import address
from . import text
from .observer import Observer

DEFAULT_INTERVAL = 3.0
_NARROWEST = 20
_HOME, _ERASE_LINE, _ERASE_REST, _NO_WRAP, _WRAP = "\x1b[H", "\x1b[K", "\x1b[J", "\x1b[?7l", "\x1b[?7h"


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show how live jobs and pools fare",
        description="Show each job's step and rates, the call that each member is in, who is waited for, and who has "
        "come and left. The exit status is 1 if no store could be asked, and otherwise 0.",
    )
    add = parser.add_argument
    add(
        "address",
        nargs="?",
        type=address,
        metavar="HOST:PORT",
        help="a store, whose token is then needed (default: those that this user's processes on this machine use)",
    )
    add("--job", metavar="NAME", help="show only the jobs and pools of this name")
    add("--watch", action="store_true", help="show it afresh until Ctrl-C")
    add(
        "--interval",
        type=seconds,
        default=DEFAULT_INTERVAL,
        metavar="SECONDS",
        help="for --watch (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON, which with --watch is a line each time")
    add(
        "--prometheus",
        type=listening_address,
        metavar="[HOST:]PORT",
        help="serve the members' counters for Prometheus to scrape, until Ctrl-C (default host: 127.0.0.1)",
    )
    add("--timeout", type=seconds, default=2.0, metavar="SECONDS", help="for each answer (default: %(default)s)")
    parser.set_defaults(handler=_run)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, got {text}")
    return float(text)


def listening_address(text: str) -> tuple[str, int]:
    try:
        return address(f"{LOOPBACK}:{text.strip()}" if text.strip().isdecimal() else text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"must be like 9100 or 0.0.0.0:9100, got {text!r}") from None


def _run(args: argparse.Namespace) -> int:
    observer = Observer(args.address, job_name(args.job, "--job"), args.timeout)
    if args.prometheus:
        if args.watch or args.json:
            raise Error("--prometheus prints nothing: run another aiocoll status for --watch or --json")
        return _export(observer, *args.prometheus)
    if args.watch:
        return uvloop.run(_watch(observer, args.interval, args.json))
    report = uvloop.run(observer.look())
    if args.json:
        _print_json(report)
    elif lines := text.describe(report) or [observer.absence] * (not report.errors):
        print(*lines, sep="\n", flush=True)
    for error in report.errors:
        print(f"aiocoll status: {error}", file=sys.stderr)
    return int(not observer.has_reached_store)


async def _watch(observer: Observer, interval: float, as_json: bool) -> int:
    last: Report | None = None  # that showed a job
    while True:
        report = await observer.look()
        if as_json:
            _print_json(report)
        else:
            last = report if report.jobs or report.pools else last
            notes = report.errors or [observer.absence] * (last is not report)
            if last and last is not report:
                notes = [*notes, f"As it was at {text.clock(last.time)}:"]
            _draw([f"{text.clock(time.time())}, every {interval:g} s", *notes], last)
        await asyncio.sleep(interval)


def _print_json(report: Report) -> None:
    print(msgspec.json.encode(report).decode(), flush=True)


def _draw(head: list[str], report: Report | None) -> None:
    if not sys.stdout.isatty():
        return print(*head, *(text.describe(report) if report else ()), "", sep="\n", flush=True)
    width, height = shutil.get_terminal_size()
    head = text.wrap(head, width := max(width, _NARROWEST))
    lines = [*head, *(text.describe(report, width, height - 1 - len(head)) if report else ())][: height - 1]
    # Drawn over the last, so that it does not flicker. Wide characters could still make a line wrap.
    frame = "".join(f"{_ERASE_LINE}{line}\n" for line in lines)
    print(f"{_HOME}{_NO_WRAP}{frame}{_WRAP}{_ERASE_REST}", end="", flush=True)


def _export(observer: Observer, host: str, port: int) -> int:
    try:
        from .exporter import serve
    except ModuleNotFoundError as error:
        raise Error(str(error)) from None
    return serve(observer, host, port)
