"""`aiocoll bench`: times collectives over a range of sizes, on this machine or under any launcher."""

import argparse
import re
from pathlib import Path
from typing import Any

from ..._api.init import init, run
from ..._base.values import MAX_RANKS
from ..._model.collectives import REDUCTIONS
from ..._runtime.options import TRANSPORTS
from ..arguments import bounded
from .cases import COLLECTIVES, find_dtype


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="measure the speed of collectives",
        description="Time collectives and check their results. Start it under any launcher, or give -n. Sizes and "
        "bandwidths are those of nccl-tests: a size is that of the largest array on one rank. A time is that of the "
        "slowest rank in the median batch of calls, each awaited before the next.",
    )
    add = parser.add_argument
    add(
        "collectives", nargs="*", metavar="COLLECTIVE", help=f"all, or of {', '.join(COLLECTIVES)} (default: the first)"
    )
    add("-n", type=bounded(1, MAX_RANKS), dest="ranks", metavar="N", help="start N ranks on this machine")
    add("--sizes", type=sizes, default="8..64M", help='such as 8,64k,"1 MiB" or 1k..16M; k is 1024 (default: 8..64M)')
    add("--dtype", default="float32", help="a NumPy type, or bfloat16 with ml_dtypes (default: %(default)s)")
    add("--op", choices=REDUCTIONS, default="sum", help="the reduction (default: %(default)s)")
    add("--transport", choices=TRANSPORTS, default="auto", help="tcp turns shared memory off")
    add("--millis", type=bounded(1, 600_000), default=200, help="time spent on each row (default: %(default)s)")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print it instead of the table")
    parser.set_defaults(handler=lambda args: _bench(parser, args))


def sizes(text: str) -> list[int]:
    """Parse a list of sizes and ranges into byte counts. A range goes up by factors of four and includes both ends."""
    found = []
    for item in text.split(","):
        first, dots, last = item.partition("..")
        size, end = _size(first), _size(last if dots else first)
        if size > end:
            raise argparse.ArgumentTypeError(f"the range {item!r} must go up")
        while size < end:
            found.append(size)
            size *= 4
        found.append(end)
    return found


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmg])i?)?b?", text.strip().lower())
    size = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size of a byte or more, such as 8, 64k or 1 MiB")
    return size


def _bench(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    from ...testing import run_in_processes
    from .rank import Settings, report, report_on_uvloop  # not above: each rank loads that file before its package

    for name in args.collectives:
        if name not in (*COLLECTIVES, "all"):
            parser.error(f"no such collective: {name}; choose from {', '.join(COLLECTIVES)}")
    if args.json in (*COLLECTIVES, "all"):
        parser.error(f"--json would write a file named {args.json}: name the collectives first")
    if args.json and not Path(args.json).parent.is_dir():
        parser.error(f"cannot write {args.json}: no such directory")
    names = list(COLLECTIVES) if "all" in args.collectives else args.collectives or [next(iter(COLLECTIVES))]
    settings = Settings(names, args.sizes, args.dtype, args.op, args.millis / 1000, args.json)
    try:
        find_dtype(args.dtype, args.op if any(COLLECTIVES[name].reduces for name in names) else None)
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    async def main() -> int:
        if args.ranks:
            options: dict[str, Any] = {"transport": args.transport, "op_timeout": 600.0}
            return int(max(await run_in_processes(report_on_uvloop, args.ranks, settings, **options)))
        try:
            opening = init(transport=args.transport)
        except ValueError as error:
            parser.error(f"to start ranks on this machine, give -n; or use a launcher ({error})")
        async with opening as group:
            return await report(group, settings)

    try:
        return run(main())
    except (OSError, MemoryError) as error:  # a rank died, the file cannot be written, or a size is too large
        parser.exit(1, f"aiocoll bench: {error}\n")
