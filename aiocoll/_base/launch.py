"""What `aiocoll run` tells the library in each process that it starts, beyond torchrun's variables."""

import os
import socket

import msgspec

from .values import env

VARIABLE = "AIOCOLL_RUN"


class Launch(msgspec.Struct, frozen=True):
    store_host: str
    store_port: int
    master_host: str
    master_port: int  # which is left free for the program, and to `init` stands for the store
    round: str
    nodes: int
    job: str
    tag: str  # by which the launcher knows this process

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def finished_key(self) -> str:
        """The store's key that names a rank that has ended well, and so will not be replaced."""
        return f"aiocoll/finished/{self.round}"


def current_launch() -> Launch | None:
    """The `aiocoll run` that started this process; None under any other launcher."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        return msgspec.json.decode(text, type=Launch)
    except msgspec.DecodeError as error:
        raise ValueError(f"{VARIABLE} is not as this aiocoll's `aiocoll run` sets it: {error}") from None


def launch_at(host: str, port: int) -> Launch | None:
    """As `current_launch`, but None if the program, or an inner launcher, has chosen another address."""
    if (launch := current_launch()) is None or (host, port) == (launch.store_host, launch.store_port):
        return launch
    masters = launch.master_host, "localhost", "127.0.0.1", socket.gethostname().lower()
    return launch if port == launch.master_port and host in masters else None


def slurm_job_name() -> str | None:
    """Return a name made of the ids of Slurm's job and step, or None outside Slurm."""
    job, step = env("SLURM_JOB_ID", "SLURM_JOBID"), env("SLURM_STEP_ID")
    return f"slurm-{job}" + f".{step}" * bool(step) if job else None
