"""The compiled engine. The numbers that it takes and gives are named in codes.py."""

from typing import Any, final

def shared_file_size(slots: int, /) -> int: ...
def create_shared_file() -> int:
    """The descriptor of a new, empty file that lives in memory and has no name."""

def reset_float_mode() -> None:
    """Give this thread the standard floating-point mode, in place of the one that it inherited."""

def can_reduce(dtype: str, op: str, /) -> bool: ...
def is_plain(arrays: list[Any], /) -> bool:
    """Whether all are writable and contiguous, and no two overlap."""

def reduce_portably(dtype: str, op: str, inputs: list[Any], out: Any, divisor: int, /) -> None:
    """Run the kernel that a processor without vector extensions would, so that any machine can test it."""

def stop_at_frames_under(prefix: str, /) -> None:
    """Files with this prefix run tasks: a call whose frames lead there has no known site."""

def skip_frames_under(prefix: str, /) -> None:
    """Files with this prefix are a library's: a call's site is further out."""

@final
class Call:
    def __init__(
        self,
        kind: int,
        signature: int,
        facts: bytes,
        peer: int,
        tag: int,
        into_blob: bool,
        held: bool,
        stream: int | None,
        /,
    ) -> None:
        """A held call is run by a backend. With a `stream` it also takes a place in a GPU's launch order."""

    def add_stage(
        self,
        outgoing: list[Any],
        incoming: list[Any],
        segment: int,
        scratch: int,
        windows: int,
        depth: int,
        dtype: str,
        op: str,
        widened: bool,
        /,
    ) -> None: ...

@final
class Port:
    """Where events arrive. It keeps each entry alive until its last event has been taken."""

    def fileno(self) -> int: ...
    def wait(self, seconds: float, /) -> bool:
        """Whether there are events to take."""

    def watch(self, query: int, streams: list[list[int]], seconds: float, /) -> list[tuple[int, int]]:
        """Wait also for each stream's CUDA events, through `cuEventQuery`. Gives how many are done, and any error."""

    def take(self, wait: float, /) -> list[tuple[Any, int, int, int, Any]]:
        """Events as (entry, id, kind, peer, detail). The detail is blobs by number, an integer or an exception."""

    def close(self) -> None:
        """Free the descriptor."""

    def interrupt(self) -> None: ...
    def mark_turn(self) -> None:
        """Note that the loop has run other tasks."""

@final
class LaunchOrder:
    """Each port has one. This is for the simulator."""

    def propose(self, call: int, stream: int, /) -> int: ...
    def decide(self, call: int, time: int, /) -> list[int]: ...
    def withdraw(self, call: int, /) -> list[int]: ...

@final
class Engine:
    def open_group(
        self,
        port: Port,
        entry: Any,
        rank: int,
        file: int,
        slot: int,
        slots: int,
        peers: list[tuple[int, int, int, int, int, int]],
        peer_timeout: float,
        heartbeat: float,
        spin: float,
        /,
    ) -> Group:
        """Takes over the descriptors, -1 for none. Each peer is (rank, control, collectives, mail, file, slot)."""

    def stop(self) -> None: ...

@final
class Group:
    def start(self, call: Call, source: Any, target: Any, flags: int, timeout: float, port: Port, entry: Any, /) -> int:
        """The op's id, if events follow. The engine holds no array: `entry` must.

        For a held call `source` is the job, and `target` is ignored. The job's port gets a weak reference to it.
        """

    def cancel(self, id: int, port: Port, /) -> None:
        """A receive whose success still waits in `port` puts its message back, and ends withdrawn instead."""

    def reject(self, id: int, /) -> None:
        """Break the group because a held op does not match the peers'."""

    def release(self, ids: list[int], /) -> None:
        """The backend has finished with these held ops. Until then they cannot end, even on a broken group."""

    def release_all(self) -> None:
        """Once the group is broken, and its backend has stopped."""

    def rematch(self, receive: Call, /) -> None:
        """Once a receive has ended withdrawn: let those that still wait have any message that it put back."""

    def abort(self, reason: bytes, /) -> None: ...
    def post_note(self, peer: int, note: bytes, /) -> None: ...
    def exclude(self, peer: int, /) -> None: ...
    def close(self, patience: float, /) -> None: ...
    def flag_faults_at(self, address: int, /) -> None:
        """Set the int there to 1 the moment that the group breaks. It must last until the group has closed."""

    def working(self) -> bool:
        """False from the moment that it breaks, which is before `fault` can say why."""

    def fault(self) -> tuple[Any, ...] | None: ...
    def survey(self) -> list[tuple[Any, ...]]:
        """Each rank's status, as of its last heartbeat."""

    def history(self) -> list[tuple[int, int, bytes, bytes, int, float, float, bool]]:
        """Recent and pending calls as (seq, peer, facts, file, line, started, ended, failed), in monotonic time."""

    def counters(self) -> dict[str, float]: ...
