"""The `aiocoll` command. Each subcommand is a module whose `add_parser` sets a `handler` that returns the status."""

import argparse
import os
import sys
from collections.abc import Sequence

from ..errors import Error
from . import bench, run, status, store, trace

_COMMANDS = (run, status, trace, store, bench)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aiocoll", description="Collective communication for asyncio.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        return int(args.handler(args))
    except (Error, ValueError) as error:  # the latter for a bad variable
        print(f"aiocoll {args.command}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`. Python would try to flush the rest as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
