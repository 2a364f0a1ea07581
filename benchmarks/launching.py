"""Runs a coroutine function as the ranks of a job, started in the way that the contender's library needs.

A contender is a library (aiocoll, gloo, mpi for Open MPI, mpich), then "-tcp" for no shared memory, "-tcp-tls" for
that with encryption, "-shared" for arrays from `group.empty`, or "-await" for a blocking library as asyncio code must
call it: through asyncio.to_thread.
"""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

_OPEN_MPI = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1"
_OPEN_MPI_TCP = "--mca btl self,tcp --mca btl_tcp_if_include lo --mca coll ^sm,xhc"
LIMIT = 600


class LaunchError(Exception):
    """The job could not start, failed, or took too long."""


def launch(
    function: Callable[..., Awaitable[Any]],
    contender: str,
    ranks: int,
    *args: Any,
    mpich_python: str | None = None,
    killed: int | None = None,
    limit: float = LIMIT,
    until: Callable[[], bool] = lambda: False,
) -> list[Any]:
    """What `function(contender, *args)` returns on each rank, through JSON. The rank `killed` is expected to die.

    The job is ended after `limit` seconds, or as soon as `until()` is true.
    """
    library = contender.partition("-")[0]
    python = Path(mpich_python if library == "mpich" and mpich_python else sys.executable).absolute()
    env = {"PATH": f"{python.parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as directory, open(Path(directory, "log"), "w+") as log:
        call = json.dumps([Path(function.__code__.co_filename).stem, function.__name__, [contender, *args], directory])
        worker = [str(python), __file__, call]
        if library in ("mpi", "mpich"):
            flags = f"{_OPEN_MPI} {_OPEN_MPI_TCP * ('tcp' in contender)}".split() if library == "mpi" else []
            jobs = [(["mpiexec", "-n", str(ranks), *flags, *worker], env)]
        else:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), WORLD_SIZE=str(ranks))
            jobs = [(worker, {**env, "RANK": str(rank)}) for rank in range(ranks)]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for command, variables in jobs:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen(command, env={**os.environ, **variables}, **streams))
            _wait([process for rank, process in enumerate(processes) if rank != killed], limit, until)
            return [json.loads(Path(directory, str(rank)).read_text()) for rank in range(ranks) if rank != killed]
        except OSError as error:
            log.seek(0)
            raise LaunchError(f"{contender} did not run: {error}\n{log.read()[-1500:]}".strip()) from None
        finally:
            for process in processes:
                # mpiexec must live to end its ranks, and a frozen rank heeds only SIGKILL.
                process.terminate() if library.startswith("mpi") else process.kill()
                process.wait()


def _wait(processes: list[subprocess.Popen[bytes]], limit: float, until: Callable[[], bool]) -> None:
    deadline = time.monotonic() + limit
    while (statuses := {process.poll() for process in processes}) != {0}:
        if failed := statuses - {0, None}:
            raise ChildProcessError(f"a process ended with status {failed.pop()}")
        if time.monotonic() > deadline or until():
            raise TimeoutError("it took too long")
        time.sleep(0.05)


def _be_a_rank(module: str, name: str, args: list[Any], directory: str) -> None:
    import uvloop

    result = uvloop.run(getattr(importlib.import_module(module), name)(*args))
    variable = {"mpi": "OMPI_COMM_WORLD_RANK", "mpich": "PMI_RANK"}.get(args[0].partition("-")[0], "RANK")
    Path(directory, os.environ[variable]).write_text(json.dumps(result))


if __name__ == "__main__":
    _be_a_rank(*json.loads(sys.argv[1]))
