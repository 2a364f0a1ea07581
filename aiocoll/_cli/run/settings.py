"""What the command line and the environment ask of `aiocoll run`."""

import argparse
import importlib
import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass

from ..._base.launch import VARIABLE, slurm_job_name
from ..._base.machine import usable_cores
from ..._base.values import MAX_RANKS, env, given_job_name, parse_integer
from ..._net.addresses import clean_host, is_loopback, split_address
from ..arguments import bounded

_MASTER_PORT, _RENDEZVOUS_PORT = 29500, 29400  # torchrun's defaults


@dataclass(frozen=True)
class Settings:
    command: list[str]
    program: list[str]  # as it was typed
    size: int  # on this machine
    max_restarts: float
    grace: float  # between a signal that a rank can handle and SIGKILL
    job: str
    store: tuple[str, int] | None  # None for one of its own, on `port`
    port: int
    master_port: int  # 0 for any
    min_nodes: int
    max_nodes: int
    node_rank: int | None


def count_processes(text: str) -> int:
    if (kind := text.strip().lower()) not in ("auto", "cpu", "gpu"):
        try:
            return bounded(1, MAX_RANKS)(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be a number, cpu, gpu or auto; got {text!r}") from None
    has_torch = kind != "cpu" and importlib.util.find_spec("torch")
    gpus: int = importlib.import_module("torch").cuda.device_count() if has_torch else 0
    if kind == "gpu" and not gpus:
        raise argparse.ArgumentTypeError("torch finds no GPU" if has_torch else "counting GPUs needs torch")
    return gpus or max(1, int(usable_cores()))


def read_settings(args: argparse.Namespace) -> Settings:
    """Check the command line against the environment. Raises `ValueError` for what cannot be meant."""
    if args.nnodes and args.min_nodes:
        raise ValueError("give --nnodes or --min-nodes, not both")
    least, most = args.nnodes or (args.min_nodes or 1, MAX_RANKS if args.store or args.min_nodes else 1)
    if args.standalone and (args.store or least > 1):
        raise ValueError("--standalone is for a job on one machine, and needs no --store and no other nodes")
    store = args.store or (_torchruns_store(args) if most > 1 and not args.standalone else None)
    job = given_job_name(args.job, "--job")
    if store is None:
        least = most = 1
    node_rank = args.node_rank if least == most else None  # as in torchrun, a job that may grow numbers its own
    if store is None:
        if not (args.standalone or args.nnodes):
            _refuse_lone_part(args.size)
    elif args.port:
        raise ValueError("--port is for a job on one machine: the store's address has its port")
    elif not (job := job or (slurm_job_name() if _srun_nodes() > 1 else None)) and node_rank is None:
        raise ValueError("name the job with --job, the same on every machine, so that no other run can meet it")
    if args.node_rank is not None and (args.node_rank >= most or (store and not args.nnodes)):
        raise ValueError(f"--node-rank {args.node_rank} needs an --nnodes above that")
    return Settings(
        command=_command(args),
        program=args.program,
        size=args.size,
        max_restarts=args.max_restarts,
        grace=args.grace,
        job=job or "",
        store=store,
        port=args.port,
        master_port=0 if store else args.master_port or 0,
        min_nodes=least,
        max_nodes=most,
        node_rank=node_rank,
    )


def _command(args: argparse.Namespace) -> list[str]:
    program: list[str] = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        raise ValueError("name a script, or a module with -m")
    python = [os.environ.get("PYTHON_EXEC") or sys.executable]
    if args.module:
        if args.no_python:
            raise ValueError("give -m or --no-python, not both")
        return [*python, "-m", *program]
    if args.no_python:
        if not (path := shutil.which(program[0]) or shutil.which(os.path.abspath(program[0]))):
            raise ValueError(f"no such command, or it is not executable: {program[0]}")
        return [path, *program[1:]]
    if not os.path.exists(program[0]):
        advice = ". To run a command, give --no-python" * bool(shutil.which(program[0]))
        raise ValueError(f"no such script: {program[0]}{advice}")
    if not _is_other_program(program[0]):
        return [*python, *program]
    if not os.access(program[0], os.X_OK):
        raise ValueError(f"{program[0]} is no Python script, and is not executable: see chmod +x")
    return [os.path.abspath(program[0]), *program[1:]]


def _is_other_program(path: str) -> bool:
    if path.endswith(".py") or not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        first = file.readline(256)
    return first.startswith(b"\x7fELF") or (first.startswith(b"#!") and b"python" not in first)


def _torchruns_store(args: argparse.Namespace) -> tuple[str, int]:
    if endpoint := (args.rdzv_endpoint or "").strip():
        has_port = ":" in endpoint.rpartition("]")[2].removeprefix("tcp:")
        return split_address(endpoint if has_port else f"{endpoint}:{_RENDEZVOUS_PORT}", "--rdzv-endpoint")
    if not (host := clean_host(args.master_addr or os.environ.get("MASTER_ADDR", ""))):
        raise ValueError("a job on several machines needs --store HOST:PORT, the same on each")
    port = env("MASTER_PORT") or str(_MASTER_PORT)
    return host, args.master_port or parse_integer(port, "MASTER_PORT", 1, 65535)


def _count(variable: str) -> int:
    text = env(variable)
    return int(text) if text.isdecimal() else 0


def _srun_nodes() -> int:
    """Return the number of machines on which an `srun` has started this command, or 0."""
    return _count("SLURM_STEP_NUM_NODES") if env("SLURM_STEP_ID") and slurm_job_name() else 0


def _refuse_lone_part(ranks: int) -> None:
    """Raise if the environment speaks of several machines, each of which would run a job of its own in silence."""
    if VARIABLE in os.environ:  # the variables are an outer `aiocoll run`'s
        return
    host, size = clean_host(os.environ.get("MASTER_ADDR", "")), _count("WORLD_SIZE")
    is_all_here = (host == "localhost" or is_loopback(host)) and size <= max(ranks, _count("LOCAL_WORLD_SIZE"))
    if host and size > 1 and not is_all_here:
        cause = f"MASTER_ADDR and WORLD_SIZE={size} are set, as for a job on several machines"
    elif (nodes := _srun_nodes()) > 1:
        cause = f"srun has started this command on {nodes} machines"
    else:
        return
    raise ValueError(
        f"{cause}, but each would run a job of its own. For one job, give each `--store HOST:PORT --job NAME "
        "--min-nodes M`. For a job on this machine alone, give --standalone"
    )
