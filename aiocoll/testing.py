"""Real ranks for a test, with no launcher. They raise the process's soft limit on descriptors to its hard limit."""

import asyncio
import contextlib
import inspect
import pickle
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from ._api.group import Group
from ._api.init import init
from ._base.machine import raise_descriptor_limit
from ._base.values import MAX_RANKS, integer
from ._store.server import serve_store
from .errors import AbortedError, PeerLostError

__all__ = ["ranks", "run_in_loop", "run_in_processes"]

# Short enough that a test which hangs fails with a diagnosis.
_DEFAULTS = {"timeout": 60.0, "op_timeout": 60.0}


@contextlib.asynccontextmanager
async def _job(size: int, options: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    """A store of the job's own, and the arguments of `init` but for the rank."""
    raise_descriptor_limit()
    options = {**_DEFAULTS, "token": secrets.token_hex(16), **options}
    async with serve_store("127.0.0.1", 0, options["token"], encrypt=options.get("encrypt")) as store:
        yield {"init_method": f"tcp://127.0.0.1:{store.port}", "world_size": size, **options}


@contextlib.asynccontextmanager
async def ranks(size: int, **options: Any) -> AsyncIterator[list[Group]]:
    """Give the groups of `size` ranks in this loop, for `async with`. `options` are those of `init`."""
    size = integer(size, "size", 1, MAX_RANKS)
    async with _job(size, options) as arguments:
        openings = [asyncio.ensure_future(init(rank=rank, **arguments)) for rank in range(size)]
        try:
            yield await asyncio.gather(*openings)
        finally:
            for opening in openings:
                opening.cancel()
            opened = await asyncio.gather(*openings, return_exceptions=True)
            await asyncio.gather(*(group.close(timeout=0) for group in opened if isinstance(group, Group)))


async def run_in_loop(
    function: Callable[..., Awaitable[Any]], size: int, *args: Any, return_exceptions: bool = False, **options: Any
) -> list[Any]:
    """Await `function(group, *args)` for each of `size` ranks in this loop, and return the results in rank order.

    A rank that raises breaks the group, so the others end too. The first cause is raised, or with `return_exceptions`
    each is returned in its rank's place. A rank may call `pytest.skip`. `options` are those of `init`. Cancelling
    cancels every rank.
    """

    async def run(group: Group) -> Any:
        async with group:
            return await function(group, *args)

    async with ranks(size, **options) as groups:
        return _results(await asyncio.gather(*map(run, groups), return_exceptions=True), return_exceptions)


async def run_in_processes(
    function: Callable[..., Awaitable[Any]], size: int, *args: Any, return_exceptions: bool = False, **options: Any
) -> list[Any]:
    """As `run_in_loop`, with each rank in a process of its own. A rank that dies gives `ChildProcessError`.

    `function` must be defined at the top level of a file. Arguments and results are pickled, through a private
    directory. Cancelling kills the processes.
    """
    size = integer(size, "size", 1, MAX_RANKS)
    if not inspect.isfunction(function) or "<" in function.__qualname__:
        raise TypeError(f"another process cannot find {function!r}: define it at the top level of a file")
    where = pickle.dumps(
        (sys.path, inspect.getfile(inspect.unwrap(function)), function.__module__, function.__qualname__)
    )
    async with _job(size, options) as arguments:
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "call").write_bytes(where + pickle.dumps((args, arguments)))
            outcomes = await asyncio.gather(
                *(_in_process(directory, rank) for rank in range(size)), return_exceptions=True
            )
    return _results(outcomes, return_exceptions)


async def _in_process(directory: str, rank: int) -> Any:
    command = sys.executable, "-P", "-m", "aiocoll._testing", directory, str(rank)
    process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE)
    try:
        status = await process.wait()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if status or not Path(directory, str(rank)).exists():
        raise ChildProcessError(f"rank {rank} ended with status {status}")
    raised, value = pickle.loads(Path(directory, str(rank)).read_bytes())
    if raised:
        raise value
    return value


def _results(outcomes: Sequence[Any], return_exceptions: bool) -> list[Any]:
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors and not return_exceptions:
        # These two only pass on the news of another rank's failure.
        raise min(errors, key=lambda error: isinstance(error, AbortedError | PeerLostError))
    return list(outcomes)
