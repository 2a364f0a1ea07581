"""Works out who this process is, and where its job meets, from arguments and a launcher's variables."""

import contextlib
import dataclasses
import functools
import os
import re
import socket
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from .._base.launch import launch_at, slurm_job_name
from .._base.values import MAX_NAME, MAX_RANKS, env, given_job_name, integer, parse_integer, printable, switch
from .._net.addresses import LOOPBACK, clean_host, is_loopback, split_address
from .._net.credentials import Credentials
from .._net.reach import ANYWHERE, Reach
from .._net.sockets import peer_process
from .._store.registrations import EntryMode, Place
from .foreign_store import ForeignRendezvous
from .ray.caller import RayCaller, find_ray_caller
from .ray.client import RayClient

RAY_METHOD = "ray://"
_ADVICE = "Start the program with `aiocoll run -n N`, torchrun, mpirun or srun"


@dataclass(frozen=True)
class JobAddress:
    """Where a job meets, and what this process wants there. Without a rank, it and the size are -1."""

    host: str
    port: int
    rank: int
    size: int
    credentials: Credentials
    reach: Reach = ANYWHERE
    way: EntryMode = EntryMode.FOUND
    name: str | None = ""  # None for the one job that is there
    start_size: int | None = None
    tag: str = ""  # by which `aiocoll run` knows this process
    foreign_store: ForeignRendezvous | None = None  # which gives the store's address, in place of the host and the port
    may_host: bool = False  # the store, if the address leads to its machine
    one_host: bool = False  # the launcher says that no rank is anywhere else
    place: Place | None = None
    catches_up: bool = False  # if it comes late
    has_given_rank: bool = False  # by an argument, so that the launcher's variables may be of another job
    is_veteran: bool = False  # as in `Application`
    ray: RayClient | None = None  # which gives the host, the port and the token, once `resolve` asks

    @property
    def who(self) -> str:
        return f"rank {self.rank}" if self.rank >= 0 else "this process"


@dataclass(frozen=True)
class _Launcher:
    """The variables that hold rank and size, what stands in for MASTER_ADDR, and the job's id."""

    rank: str
    size: str
    host: Callable[[], str | None] = lambda: None
    job: Callable[[], str | None] = lambda: None


def _one_host(local_size: str, size: str) -> str:
    if env(local_size) != env(size):
        raise ValueError(
            "MASTER_ADDR is not set, and mpirun does not say where rank 0 runs when a job spans several hosts. Pass "
            "that host's name with `-x MASTER_ADDR=host` (Open MPI) or `-genv MASTER_ADDR host` (MPICH)."
        )
    return LOOPBACK


def _mpich_job() -> str | None:
    """Make up an id, which MPICH does not give: on one host all its ranks hold a socket to the same proxy process."""
    if env("MPI_LOCALNRANKS") != env("PMI_SIZE"):
        return None
    with (
        contextlib.suppress(OSError, ValueError),
        socket.fromfd(int(env("PMI_FD")), socket.AF_UNIX, socket.SOCK_STREAM) as proxy,
    ):
        return f"mpich-{peer_process(proxy)[0]}"
    return f"mpich-{os.getppid()}"


def _slurm_host() -> str | None:
    """Return the first host of a list such as `gpu[03-05,09],cpu1`. It is sorted, so rank 0 may be on another."""
    if env("SLURM_STEP_NUM_NODES") == "1" and not env("MASTER_PORT") and not _wants_remote_access():
        return LOOPBACK  # only the step's own tasks know its port
    nodes = env("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    return nodes and re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _open_mpi_job() -> str | None:
    return env("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


def _torchrun_job() -> str | None:
    job = env("TORCHELASTIC_RUN_ID")
    return None if job == "none" else job


def _launchers() -> list[_Launcher]:
    """List those that gave this process a rank, innermost first: torchrun may run under mpirun, both under Slurm."""
    slurm_size = "SLURM_STEP_NUM_TASKS" if env("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    open_mpi_host = functools.partial(_one_host, "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE")
    mpich = _Launcher("PMI_RANK", "PMI_SIZE", lambda: _one_host("MPI_LOCALNRANKS", "PMI_SIZE"), _mpich_job)
    known = [
        _BY_HAND,
        _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", open_mpi_host, _open_mpi_job),
        *[mpich] * bool(env("MPI_LOCALNRANKS") or not env("SLURM_PROCID")),  # srun sets PMI_RANK too
        _Launcher("SLURM_PROCID", slurm_size, _slurm_host, slurm_job_name),
    ]
    return [launcher for launcher in known if env(launcher.rank)]


_BY_HAND = _Launcher("RANK", "WORLD_SIZE", job=_torchrun_job)


def _launchers_name(size: int) -> str | None:
    """Name the job by the id of a launcher that started all its ranks, and so gave them all the same."""
    launchers = [each for each in _launchers() if size < 0 or env(each.size) == str(size)]
    # A batch script has Slurm's variables too, and starts its processes by hand.
    if size < 0 and not env("SLURM_STEP_ID"):
        launchers = [each for each in launchers if each.job is not slurm_job_name]
    ids = (launcher.job() for launcher in launchers)
    name = next(filter(None, ids), None)
    return name and printable(name.lower())[-MAX_NAME:]


def ray_caller(init_method: object) -> RayCaller | None:
    """Return who this process is to Ray, if Ray is to be its launcher."""
    method = init_method.strip().lower() if isinstance(init_method, str) else None
    if method == RAY_METHOD:
        if caller := find_ray_caller():
            return caller
        raise ValueError(f'init_method is "{RAY_METHOD}", but this process is not connected to Ray: call ray.init()')
    if method != "env://" or env("MASTER_ADDR") or not (caller := find_ray_caller()):
        return None
    # A worker has only inherited the variables of whatever started its node. A driver may itself be one of its ranks.
    others = [each for each in _launchers() if each.job is not slurm_job_name or env("SLURM_STEP_ID")]
    is_rank = caller.task is None and any(each is not _BY_HAND and env(each.size) != "1" for each in others)
    return None if is_rank else caller


def _wants_remote_access() -> bool:
    """Whether AIOCOLL_INTERFACE asks that other machines can reach the job."""
    interface = env("AIOCOLL_INTERFACE")
    return interface not in ("", "lo") and not is_loopback(clean_host(interface))


def _all_on_this_host(size: int) -> bool:
    """Whether all ranks are on this host, according to the innermost launcher that says."""
    count = env("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if not count and env("SLURM_STEP_NUM_NODES") == "1":
        count = env("SLURM_STEP_NUM_TASKS")
    return count == str(size)


def _given(value: int | None, argument: str, variable: str, low: int, high: int) -> int:
    if value is not None:
        return integer(value, argument, low, high)
    if not (text := env(variable)):
        raise ValueError(f"{variable} is not set. {_ADVICE}, or pass {argument}=.")
    return parse_integer(text, variable, low, high)


def _address_from_environment(launcher: _Launcher) -> tuple[str, int]:
    advice = f'{_ADVICE}, or pass an address such as "tcp://host:29500".'
    advice += " Under Ray, call ray.init() first." * ("ray" in sys.modules and not find_ray_caller())
    if not (host := env("MASTER_ADDR") or launcher.host()):
        raise ValueError(f"MASTER_ADDR is not set. {advice}")
    if (host := clean_host(host)).count(":") == 1 or "/" in host or "]" in host or not host:
        raise ValueError(f"MASTER_ADDR must be a host alone, with the port in MASTER_PORT; got {env('MASTER_ADDR')!r}")
    if port := env("MASTER_PORT"):
        return host, parse_integer(port, "MASTER_PORT", 1, 65535)
    if launcher is _BY_HAND or not (job := launcher.job()):
        raise ValueError(f"MASTER_PORT is not set. {advice}")
    return host, 20000 + zlib.crc32(job.encode()) % 9000  # below the ports that the kernel lends out


def _place(
    rank: int | None, size: int | None, launcher: _Launcher, way: EntryMode, start_size: int | None
) -> tuple[int, int]:
    """Return the rank and the size, or -1 for both if this process has none."""
    is_given = rank is not None or size is not None
    if start_size and is_given:
        raise ValueError("start_size is for processes that have no rank: give either it, or rank and world_size")
    if way is EntryMode.JOIN or (way is EntryMode.EITHER and not is_given and not env(launcher.rank)):
        return -1, -1
    rank = _given(rank, "rank", launcher.rank, 0, MAX_RANKS - 1)
    size = _given(size, "world_size", launcher.size, 1, MAX_RANKS)
    if rank >= size:
        raise ValueError(f"rank {rank} is out of range: a world size of {size} has ranks 0 to {size - 1}")
    return (rank, size) if size >= (start_size or 1) else (-1, -1)  # as for the workers of one task of Slurm's


def _find_under_ray(
    caller: RayCaller, rank: int | None, size: int | None, way: EntryMode, start_size: int | None, job: str | None
) -> tuple[int, int, str]:
    """Return the rank, the size and the job's name."""
    may_be_rank = caller.task is None and rank is None and not start_size  # as a driver under `srun -n 1` is
    launcher = next(iter(_launchers()), _BY_HAND) if may_be_rank else _BY_HAND
    if way is EntryMode.FOUND and rank is None and not env(launcher.rank):
        raise ValueError("Ray does not number its actors: pass rank= and world_size=, or use elastic with start_size=")
    return *_place(rank, size, launcher, way, start_size), given_job_name(job) or caller.job_name


def find_job(
    init_method: str,
    rank: int | None,
    world_size: int | None,
    credentials: Credentials,
    reach: Reach = ANYWHERE,
    *,
    way: EntryMode = EntryMode.FOUND,
    job: str | None = None,
    start_size: int | None = None,
    shards: int | None = None,
) -> JobAddress:
    """Read `init`'s arguments, and the environment for those left out. A replica has so many `shards`, if any.

    Under Ray the result is not complete until it is `resolve`d.
    """
    if caller := ray_caller(init_method):
        rank, size, ray_name = _find_under_ray(caller, rank, world_size, way, start_size, job)
        found = JobAddress("", 0, rank, size, credentials, reach, way, ray_name, start_size, has_given_rank=True)
        return dataclasses.replace(found, ray=RayClient(caller, credentials))
    if not isinstance(init_method, str):
        raise TypeError(f"init_method must be a string, not {type(init_method).__name__}")
    scheme, separator, rest = init_method.strip().partition("://")
    if not separator or not (scheme.lower() == "tcp" or (scheme.lower() == "env" and not rest)):
        raise ValueError(f'init_method must be "env://", "ray://" or "tcp://host:port", got {init_method!r}')
    launcher = next(iter(_launchers()), _BY_HAND)
    address = split_address(init_method, "init_method") if scheme.lower() == "tcp" else None
    launched = address is None or (rank is None and world_size is None)  # else the job need not be the launcher's
    has_given_rank = rank is not None
    way = EntryMode.JOIN if way is EntryMode.EITHER and switch("AIOCOLL_JOIN") else way
    if shards and address and launched:  # the launcher may have started only this replica, and numbers it from 0
        rank = size = -1
        start_size = start_size or parse_integer(env(launcher.size) or str(shards), launcher.size, 1, MAX_RANKS)
    else:
        rank, size = _place(rank, world_size, launcher, way, start_size)
    way = EntryMode.JOIN if rank < 0 and not start_size else way
    host, port = address or _address_from_environment(launcher)
    found = JobAddress(
        host, port, rank, size, credentials, reach, way, start_size=start_size, has_given_rank=has_given_rank
    )
    name = given_job_name(job)
    if launch := launch_at(host, port):
        # Runs that the command line has named apart must not meet, whatever name their program gives.
        name = "/".join(dict.fromkeys(filter(None, [launch.job, name])))
        return dataclasses.replace(found, host=launch.store_host, port=launch.store_port, name=name, tag=launch.tag)
    if name is None and (rank >= 0 or address is None):
        name = _launchers_name(size)
    behind_agent = env("TORCHELASTIC_USE_AGENT_STORE") == "True" and str(port) == env("MASTER_PORT")
    first_on_node = env("SLURM_LOCALID") == "0" and env("SLURM_PROCID") == str(rank)
    return dataclasses.replace(
        found,
        name=name or ("" if rank >= 0 else None),
        foreign_store=ForeignRendezvous.of_torchrun(host, port) if behind_agent else None,
        may_host=rank == 0 or first_on_node or (rank < 0 and way is EntryMode.EITHER),
        one_host=launched and _all_on_this_host(size) and not _wants_remote_access() and not reach.advertise,
    )


def find_pool(init_method: str, credentials: Credentials, reach: Reach, job: str | None) -> JobAddress:
    """Read `pool`'s arguments as `find_job` would. A rank matters only under torchrun, whose rank 0 hosts the store."""
    found = find_job(init_method, None, None, credentials, reach, way=EntryMode.JOIN, job=job)
    if found.foreign_store is None:
        return dataclasses.replace(found, may_host=not (found.tag or found.ray))  # those launchers have a store
    return dataclasses.replace(find_job(init_method, None, None, credentials, reach, job=job), name=found.name)


async def resolve(job: JobAddress, timeout: float) -> JobAddress:
    """Fill in what Ray has to be asked for. Under any other launcher there is nothing to do."""
    if job.ray is None or job.port:
        return job
    host, port, fingerprint = await job.ray.locate(timeout)
    credentials = await job.ray.credentials(fingerprint, timeout)
    name = await job.ray.choose_run(job.name, timeout) if job.name and job.way is EntryMode.EITHER else job.name
    return dataclasses.replace(
        job, host=host, port=port, credentials=credentials, name=name, is_veteran=job.ray.has_finished_a_run
    )
