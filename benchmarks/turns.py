"""Keeps several contenders' jobs alive at once, so that they can take short turns on the machine.

A job that is not having its turn is blocked on a socket, and uses no processor.
"""

import contextlib
import json
import math
import select
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from launching import LIMIT, LaunchError, launch


class Job:
    def __init__(self, launched: Future[Any], ranks: list[IO[str]]) -> None:
        self._launched, self._ranks = launched, ranks

    def ask(self, *request: Any) -> list[Any]:
        """Each rank's answer."""
        try:
            for rank in self._ranks:
                print(json.dumps(request), file=rank, flush=True)
            return [json.loads(rank.readline()) for rank in self._ranks]
        except TimeoutError:
            raise LaunchError(f"no answer to {request} came in {LIMIT} s") from None
        except (OSError, ValueError):  # a rank has ended, and its job's error says why
            raise self._launched.exception(LIMIT) or LaunchError("a rank ended early") from None


@contextlib.contextmanager
def job(function: Callable[..., Awaitable[Any]], contender: str, ranks: int, **options: Any) -> Iterator[Job]:
    """Each rank runs `function(contender, path)`, which answers the `requests(path)`."""
    with contextlib.ExitStack() as stack:
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "turns"))
        pool, over = stack.enter_context(ThreadPoolExecutor(1)), Future[None]()
        stack.callback(over.set_result, None)
        server = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX, backlog=ranks))
        launched = pool.submit(launch, function, contender, ranks, path, limit=math.inf, until=over.done, **options)
        streams: list[IO[str]] = []
        deadline = time.monotonic() + LIMIT
        while len(streams) < ranks:
            if time.monotonic() > deadline:
                raise LaunchError(f"{contender} did not start in {LIMIT} s")
            if launched.done():
                raise launched.exception() or LaunchError(f"{contender} ended early")
            if select.select([server], [], [], 0.05)[0]:
                with server.accept()[0] as connection:
                    connection.settimeout(LIMIT)
                    streams.append(connection.makefile("rw"))
                stack.callback(_close, streams[-1])
        yield Job(launched, streams)
        for stream in streams:
            _close(stream)
        launched.result(LIMIT)


def _close(stream: IO[str]) -> None:
    with contextlib.suppress(OSError):  # its rank has gone, with a request unread
        stream.close()


def requests(path: str) -> Iterator[tuple[list[Any], Callable[[Any], None]]]:
    """For a rank: each request, with the function that answers it."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        for line in connection.makefile():
            yield json.loads(line), lambda answer: connection.sendall(json.dumps(answer).encode() + b"\n")
