"""NCCL's variables that concern us. It reads each once in a process, for whichever library uses it first."""

import os
from pathlib import Path

_IMPLICIT_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"


def connect_at_creation() -> None:
    """Have NCCL connect a communicator for all collectives as it makes it, so that none waits for a peer to launch."""
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")


def orders_launches() -> bool:
    """Whether NCCL is sure to start its kernels in the order of their launches.

    Only a setting from the start of the process counts. We make none, since it might come too late, and since NCCL
    then fails launches that race with another library's.
    """
    if os.environ.get(_IMPLICIT_ORDER) != "1":
        return False
    return f"{_IMPLICIT_ORDER}=1".encode() in Path("/proc/self/environ").read_bytes().split(b"\0")
