"""`aiocoll store`: hosts a store that outlives any rank."""

import argparse
import asyncio
import signal
from typing import Any

from .arguments import bounded


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "store",
        help="host a store alone",
        description="Host a store until interrupted. Clients need its token: AIOCOLL_TOKEN, or this user's own.",
    )
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on; :: for all (default: %(default)s)")
    parser.add_argument("--port", type=bounded(0, 65535), default=29500, help="0 for any (default: %(default)s)")
    parser.set_defaults(handler=lambda args: asyncio.run(_serve(args)))


async def _serve(args: argparse.Namespace) -> int:
    from .._base.machine import raise_descriptor_limit
    from .._net.addresses import clean_host, show
    from .._store.server import serve_store

    raise_descriptor_limit()
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with serve_store(args.host, args.port) as server:
        print(f"aiocoll store: listening on {show(clean_host(args.host), server.port)}", flush=True)
        await stopped.wait()
    return 0
