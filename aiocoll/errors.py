"""The exceptions that aiocoll raises. Each carries its facts as attributes, and survives pickling."""

from collections.abc import Iterable, Mapping
from typing import Any

__all__ = [
    "AbandonedError",
    "AbortedError",
    "AuthError",
    "CheckpointError",
    "DeviceError",
    "DivergedError",
    "Error",
    "GroupError",
    "InitTimeoutError",
    "JobFinishedError",
    "KeyTimeoutError",
    "LeftError",
    "MismatchError",
    "OpTimeoutError",
    "PeerLostError",
    "StoreError",
]


def _restore(kind: type["Error"], args: tuple[Any, ...]) -> "Error":
    error = kind.__new__(kind)
    error.args = args
    return error


class Error(Exception):
    """The base of every aiocoll exception."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Process pools and Ray carry exceptions between processes; the default would call __init__ with args alone.
        return _restore, (type(self), self.args), vars(self)


class InitTimeoutError(Error, TimeoutError):
    """Ranks did not meet in time. `missing` lists those that never came."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = sorted(missing)


class AuthError(Error):
    """The other end holds another token or differs about encryption or the protocol, or there is no usable token."""


class StoreError(Error):
    """The store cannot be hosted or reached, or refused a request."""


class DeviceError(Error):
    """A GPU, or the software that drives it, is missing or failed."""


class DivergedError(Error):
    """The ranks of an elastic job hold different states. `path` is the first value that differs, on `ranks`."""

    def __init__(self, message: str, path: str, ranks: Iterable[int]) -> None:
        super().__init__(message)
        self.path = path
        self.ranks = sorted(ranks)


class LeftError(Error):
    """This rank has left its elastic job, and has no more steps. The job's `async with` absorbs it."""


class JobFinishedError(Error):
    """The elastic job had finished before this process could enter it, as when Ray starts or restarts an actor late."""


class CheckpointError(Error):
    """The checkpoint at `path`, a file or a folder, is damaged or could not be written."""

    def __init__(self, message: str, path: str) -> None:
        super().__init__(message)
        self.path = path


class AbandonedError(Error):
    """`rank` gave up a call with this `key`, so this one did not run. Its arrays and the group are unharmed."""

    def __init__(self, message: str, key: int | str, rank: int) -> None:
        super().__init__(message)
        self.key = key
        self.rank = rank


class KeyTimeoutError(Error, TimeoutError):
    """A call with this `key` passed its deadline, which breaks nothing. `missing` lists the ranks that had not come."""

    def __init__(self, message: str, key: int | str, missing: Iterable[int]) -> None:
        super().__init__(message)
        self.key = key
        self.missing = sorted(missing)


class GroupError(Error):
    """The group is broken: call `recover()` or `close()`.

    A call on a closed group raises `RuntimeError`. If the group had broken, `admit` has replaced it, or an elastic job
    has left it, that error is also a `GroupError`.
    """


class OpTimeoutError(GroupError, TimeoutError):
    """A call on this rank passed its deadline. Every other call, on this rank too, gets `AbortedError`.

    Attributes:
        missing: The ranks that had not made the call.
        rank: This rank.
        op: The call's name.
        seq: Its place in the group's order. That counts collectives from 1, among them `split`, `dup`, `admit` and
            `agree`. It is None for a message, for a keyed call, and for `agree` on a broken group.
        numel_in: The number of elements in its input.
        numel_out: The same in its output.
        timeout: Its limit, in seconds.
        elapsed: The time since the call, in seconds.
    """

    def __init__(
        self,
        message: str,
        *,
        rank: int,
        seq: int | None,
        op: str,
        numel_in: int,
        numel_out: int,
        timeout: float,
        elapsed: float,
        missing: Iterable[int],
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.seq = seq
        self.op = op
        self.numel_in = numel_in
        self.numel_out = numel_out
        self.timeout = timeout
        self.elapsed = elapsed
        self.missing = sorted(missing)


class MismatchError(GroupError):
    """Ranks made different calls. `calls` maps each rank to what it called; `seq` is None if they have none."""

    def __init__(self, message: str, *, seq: int | None, calls: Mapping[int, str]) -> None:
        super().__init__(message)
        self.seq = seq
        self.calls = dict(calls)


class PeerLostError(GroupError):
    """`ranks` died, fell silent, were left out, or left while still needed. It is empty if only a connection broke.

    From a pool it holds members' ids, and the pool goes on.
    """

    def __init__(self, message: str, ranks: Iterable[int]) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class AbortedError(GroupError):
    """`rank` gave up, and `reason` repeats what it saw."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(f"rank {rank} gave up: {reason}")
        self.rank = rank
        self.reason = reason
