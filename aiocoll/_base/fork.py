"""Keeps a forked child, such as a DataLoader worker, from holding its parent's connections open.

A child that kept them would hide the parent's death from the peers, and keep its ports bound.
"""

import contextlib
import os

# Descriptor -> the socket it named when registered. Numbers are reused, so nothing needs unregistering.
_sockets: dict[int, tuple[int, int]] = {}


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def close_in_child(fd: int) -> None:
    """Have every child of a later `fork` let go of this socket."""
    _sockets[fd] = _identity(fd)


def _let_go() -> None:
    # The numbers stay taken, so that an inherited object that closes one cannot hit a file of the child's own.
    null = os.open(os.devnull, os.O_RDWR)
    for fd, identity in _sockets.items():
        with contextlib.suppress(OSError):
            if _identity(fd) == identity:
                os.dup2(null, fd, inheritable=False)
    os.close(null)
    _sockets.clear()


os.register_at_fork(after_in_child=_let_go)
