"""Works out who this process is, and where its job meets, from arguments and a launcher's variables."""

import contextlib
import os
import re
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from .._base.values import MAX_RANKS, integer, is_switched_on
from .._net.addresses import LOOPBACK, clean_host, is_loopback
from .._net.credentials import Credentials
from .._net.reach import ANYWHERE, Reach
from .._net.sockets import peer_process

_ADVICE = "Start the program with `aiocoll run -n N`, torchrun, mpirun or srun"


@dataclass(frozen=True)
class JobAddress:
    """Where a job meets. A newcomer has no rank or size yet: both are -1."""

    host: str
    port: int
    rank: int
    size: int
    credentials: Credentials
    reach: Reach = ANYWHERE
    behind_agent: bool = False  # torchrun's own store holds the port, and passes our store's address on
    first_on_node: bool = False  # it hosts the store, as rank 0 does, if the address leads to its machine
    one_host: bool = False  # the launcher says that no rank is anywhere else


@dataclass(frozen=True)
class _Launcher:
    """The variables that hold rank and size, and what stands in for MASTER_ADDR and MASTER_PORT."""

    rank: str
    size: str
    host: Callable[[], str | None] = lambda: None
    job: Callable[[], str | None] = lambda: None


def _env(*names: str) -> str | None:
    """The first of these variables that is set and not blank."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _number(text: str, name: str, low: int, high: int) -> int:
    try:
        number = int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, got {text!r}") from None
    return integer(number, name, low, high)


def _one_host(local_size: str, size: str) -> str:
    if _env(local_size) != _env(size):
        raise ValueError(
            "MASTER_ADDR is not set, and mpirun does not say where rank 0 runs when a job spans several hosts. Pass "
            "that host's name with `-x MASTER_ADDR=host` (Open MPI) or `-genv MASTER_ADDR host` (MPICH)."
        )
    return LOOPBACK


def _mpich_job() -> str | None:
    """MPICH gives a job no id, but on one host all its ranks hold a socket to the same proxy process."""
    if _env("MPI_LOCALNRANKS") != _env("PMI_SIZE"):
        return None
    with (
        contextlib.suppress(OSError, ValueError),
        socket.fromfd(int(_env("PMI_FD") or ""), socket.AF_UNIX, socket.SOCK_STREAM) as proxy,
    ):
        return str(peer_process(proxy)[0])
    return str(os.getppid())


def _slurm_host() -> str | None:
    """The first host of a list such as `gpu[03-05,09],cpu1`. The list is sorted, so rank 0 may be on another."""
    if _env("SLURM_STEP_NUM_NODES") == "1" and not _env("MASTER_PORT") and not _wants_visitors():
        return LOOPBACK  # only the step's own tasks know its port
    nodes = _env("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    return nodes and re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _slurm_job() -> str | None:
    job = _env("SLURM_JOB_ID", "SLURM_JOBID")
    return job and f"{job}.{_env('SLURM_STEP_ID')}"


def _launcher() -> _Launcher:
    """The innermost launcher: torchrun may run under mpirun, and either under Slurm."""
    if not _env("RANK"):
        if _env("OMPI_COMM_WORLD_RANK"):
            return _Launcher(
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                lambda: _one_host("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
                lambda: _env("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
            )
        if _env("PMI_RANK") and (_env("MPI_LOCALNRANKS") or not _env("SLURM_PROCID")):  # srun sets PMI_RANK too
            return _Launcher("PMI_RANK", "PMI_SIZE", lambda: _one_host("MPI_LOCALNRANKS", "PMI_SIZE"), _mpich_job)
        if _env("SLURM_PROCID"):
            size = "SLURM_STEP_NUM_TASKS" if _env("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
            return _Launcher("SLURM_PROCID", size, _slurm_host, _slurm_job)
    return _Launcher("RANK", "WORLD_SIZE")


def _wants_visitors() -> bool:
    """Whether AIOCOLL_INTERFACE asks that other machines can reach the job."""
    interface = _env("AIOCOLL_INTERFACE")
    return interface not in (None, "lo") and not is_loopback(clean_host(interface or ""))


def _all_on_this_host(size: int) -> bool:
    """By the innermost launcher that says."""
    count = _env("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if count is None and _env("SLURM_STEP_NUM_NODES") == "1":
        count = _env("SLURM_STEP_NUM_TASKS")
    return count == str(size)


def _given(value: int | None, argument: str, variable: str, low: int, high: int) -> int:
    if value is not None:
        return integer(value, argument, low, high)
    if (text := _env(variable)) is None:
        raise ValueError(f"{variable} is not set. {_ADVICE}, or pass {argument}=.")
    return _number(text, variable, low, high)


def _address_from_environment(launcher: _Launcher) -> tuple[str, int]:
    advice = f'{_ADVICE}, or pass an address such as "tcp://host:29500".'
    if (host := _env("MASTER_ADDR") or launcher.host()) is None:
        raise ValueError(f"MASTER_ADDR is not set. {advice}")
    if (host := clean_host(host)).count(":") == 1 or "/" in host or "]" in host or not host:
        raise ValueError(f"MASTER_ADDR must be a host alone, with the port in MASTER_PORT; got {_env('MASTER_ADDR')!r}")
    if port := _env("MASTER_PORT"):
        return host, _number(port, "MASTER_PORT", 1, 65535)
    if (job := launcher.job()) is None:
        raise ValueError(f"MASTER_PORT is not set. {advice}")
    return host, 20000 + zlib.crc32(job.encode()) % 9000  # below the ports that the kernel lends out


def _address_from_url(rest: str) -> tuple[str, int]:
    host, _, port = rest.removesuffix("/").rpartition(":")
    if not clean_host(host) or "]" in port:
        raise ValueError(f"init_method needs a host and a port, as in tcp://host:29500; got 'tcp://{rest}'")
    if ":" in host and not (host.startswith("[") and host.endswith("]")):
        raise ValueError(f"an IPv6 address needs brackets: write tcp://[{clean_host(host)}]:{port}")
    return clean_host(host), _number(port, "the port in init_method", 1, 65535)


def is_newcomer(rank: int | None, world_size: int | None) -> bool:
    """Whether this process can only join: its launcher says so, or nothing gives it a rank."""
    if is_switched_on("AIOCOLL_JOIN"):
        return True
    return rank is None and world_size is None and _env(_launcher().rank) is None


def find_job(
    init_method: str,
    rank: int | None,
    world_size: int | None,
    credentials: Credentials,
    reach: Reach = ANYWHERE,
    *,
    joining: bool = False,
) -> JobAddress:
    """Read `init`'s arguments, and the environment for those left out."""
    if not isinstance(init_method, str):
        raise TypeError(f"init_method must be a string, not {type(init_method).__name__}")
    scheme, separator, rest = init_method.strip().partition("://")
    if not separator or not (scheme.lower() == "tcp" or (scheme.lower() == "env" and not rest)):
        raise ValueError(f'init_method must be "env://" or "tcp://host:port", got {init_method!r}')
    launcher = _launcher()
    address = _address_from_url(rest) if scheme.lower() == "tcp" else None
    launched = address is None or (rank is None and world_size is None)  # else the job need not be the launcher's
    if joining:
        rank = size = -1
    else:
        rank = _given(rank, "rank", launcher.rank, 0, MAX_RANKS - 1)
        size = _given(world_size, "world_size", launcher.size, 1, MAX_RANKS)
        if rank >= size:
            raise ValueError(f"rank {rank} is out of range: a world size of {size} has ranks 0 to {size - 1}")
    one_host = launched and _all_on_this_host(size) and not _wants_visitors() and not reach.advertise
    host, port = address or _address_from_environment(launcher)
    behind_agent = _env("TORCHELASTIC_USE_AGENT_STORE") == "True" and str(port) == _env("MASTER_PORT")
    first_on_node = _env("SLURM_LOCALID") == "0" and _env("SLURM_PROCID") == str(rank)
    return JobAddress(host, port, rank, size, credentials, reach, behind_agent, first_on_node, one_host)
