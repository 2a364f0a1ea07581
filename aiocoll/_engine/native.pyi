"""What the binding in python/ offers. Its enums' values come from the C++."""

import asyncio
import enum
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from socket import socket
from typing import Any, TypeVar, final

from .events import GroupEvent

_T = TypeVar("_T")

CallKind = enum.IntEnum("CallKind", "COLLECTIVE SEND RECEIVE PROBE")
Cargo = enum.IntEnum("Cargo", "ARRAYS OBJECT STATE")
TaskKind = enum.IntEnum("TaskKind", "SEND RECEIVE REDUCE COPY")
Buffer = enum.IntEnum("Buffer", "IN OUT SCRATCH WINDOW BLOB LAUNCH_TIME COUNTS")
Sizing = enum.IntEnum("Sizing", "FIXED WHOLE GATHER SCATTER REDUCE_SCATTER ALL_TO_ALL OBJECTS")
Contact = enum.IntEnum("Contact", "HEARD QUIET SILENT REFUSED DEAD")
Presence = enum.IntEnum("Presence", "PRESENT UNANSWERED LEFT DEAD SILENT REFUSED UNLINKED EXCLUDED")
Cause = enum.IntEnum("Cause", "TIMEOUT CANCEL MISMATCH LOST LINK ABORT")
StartFlag = enum.IntEnum("StartFlag", "IN_PLACE SNAPSHOT HELD COMPUTED DETACHES AT_ONCE")
CallState = enum.IntEnum("CallState", "RUNNING LAUNCHED SUCCEEDED FAILED WITHDRAWN EXPIRED ABANDONED")
QUIET_SHARE: float
INT8_BLOCK: int
MAX_KEY: int
MOST_COPIED: int
OPENING_SIZE: int
HAS_TLS: bool

@final
class Transports:
    """A group's links of one kind."""

@final
class Tls:
    """One end of a connection, as in tls.h. Its calls raise as a socket's do, and EBADMSG for what is forged."""

    def shake_hands(self) -> bool:
        """Go on with the handshake. Returns False if the peer has closed the connection."""

    def send(self, data: bytes | memoryview, /) -> int: ...
    def recv(self, most: int, /) -> bytes: ...

@final
class TlsKey:
    def __init__(self, secret: bytes, /) -> None: ...
    def start(self, descriptor: int, dials: bool, /) -> Tls: ...

def tcp_links(peers: dict[int, tuple[int, str, int]], /) -> Transports:
    """Make TCP links to these peers, each with the fields of `TcpSettings`, in tcp_link.h."""

def shm_links(rank: int, peers: list[int], /) -> Transports:
    """Make links to the peers that share memory with this rank."""

def memory_file(label: str, /) -> int:
    """Make an empty file in memory, with mode 0600 and a label that shows in /proc, and return its descriptor."""

def check_shared_memory() -> None:
    """Raises `OSError` unless this process can make a shared file."""

def reset_float_mode() -> None:
    """Give this thread the standard floating-point mode, in place of the one that it inherited."""

def can_reduce(dtype: str, op: str, /) -> bool: ...
def is_plain(arrays: list[Any], /) -> bool:
    """Whether all are writable and contiguous, and no two overlap."""

def reduce_portably(dtype: str, op: str, inputs: list[Any], out: Any, divisor: int, /) -> None:
    """Run the kernel that a processor without vector extensions would, so that any machine can test it."""

def round_trip(codec: str, floats: Any, portably: bool, /) -> tuple[bytes, float, float]:
    """For tests and benchmarks: encode float32 and decode it in place. Gives the encoding, and each half's seconds."""

def stop_at_frames_under(prefix: str, /) -> None:
    """Files with this prefix run tasks: a call whose frames lead there has no known site."""

def skip_frames_under(prefix: str, /) -> None:
    """Files with this prefix are a library's: a call's site is further out."""

def pack_plain(value: object, /) -> bytes | None:
    """Pack a small object of dicts, lists and plain values, or a tuple of such. Returns None for any other."""

def unpack_plain(message: bytes, /) -> Any: ...
def size_class(size: int, /) -> int:
    """Return the largest size in the class of this one: a power of two, or from 8,192 on one of four steps to it."""

@final
class Plan:
    def __init__(
        self, formulas: list[Any], stages: list[Any], size_class: int, smallest_class: int, finds_counts: int, /
    ) -> None:
        """The arguments are the fields in calls/plan.h, as the tuples that py_call.cpp reads."""

@final
class Call:
    signature: int

    def __init__(
        self,
        kind: CallKind,
        signature: int,
        outline: bytes,
        plan: Plan,
        peer: int,
        cargo: Cargo,
        offloaded_bytes: int | None,
        stream: int | None,
        dimensions: tuple[Any, ...],
        /,
    ) -> None:
        """The `dimensions`, as in calls/call.h, complete its signature and its summary, and give its plan its sizes.

        A backend runs one that has `offloaded_bytes`. With a `stream` it takes a place in that one's launch order.
        """

@final
class Part:
    """A writable buffer, which frees its pages when it is dropped."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class SharedPages:
    """A writable buffer in this process's heap, which the other ranks on its host can map."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def shared_pages(size: int, /) -> SharedPages | None:
    """Allocate pages of the heap. Returns None if they would be too few to lend, or cannot be had."""

LONG_GAP: int

def find_changes(before: Any, after: Any, gaps: Any, planes: Any, /) -> tuple[int, int] | None:
    """Write how two arrays differ, as kernels/changes.h says. All four are contiguous arrays of `uint8`.

    `planes` has a row for each byte of an element. Returns the bytes used in `gaps` and the columns used in `planes`,
    or None if those are too few.
    """

def apply_changes(array: Any, gaps: Any, planes: Any, /) -> None:
    """Make those changes to `array`. Raises `ValueError` if they do not fit it."""

@final
class Blob:
    """The bytes of a state that has come, where the engine put them."""

    def take(self, offset: int, size: int, /) -> Part:
        """Each must lie after the last, unless it has been taken before."""

@final
class BackendQueue:
    """Where a backend's operations arrive once every rank has made the call."""

    def wait(self, seconds: float, /) -> bool:
        """Wait until there is something to take, and say whether there is."""

    def watch(self, query: int, streams: list[list[int]], seconds: float, lends: bool, /) -> list[tuple[int, int]]:
        """Wait also for each stream's CUDA events, through `cuEventQuery`. Gives how many are done, and any error.

        If it `lends`, callers may meanwhile launch their own calls, as python/py_backend.h says.
        """

    def take(self, wait: float, /) -> list[tuple[Any, int]]:
        """Return a weak reference to each operation that is ready, with its id."""

    def interrupt(self) -> None: ...

def play(recording: Any, addresses: list[int], /) -> None:
    """Launch a `Recording` on the arrays at these addresses."""

def gate_callback(flag: int, function: int, argument: int, /) -> tuple[int, int]:
    """Return a C function and its argument, which make that call unless the int at `flag` is set."""

@final
class LaunchOrder:
    """Each queue has one. This is for the simulator."""

    def propose(self, call: int, stream: int, /) -> int: ...
    def decide(self, call: int, time: int, /) -> list[int]: ...
    def withdraw(self, call: int, /) -> list[int]: ...

@final
class Meetings:
    """As in collectives/meetings.h. Each group has one. This is for the simulator."""

    keys_kept: int

    def __init__(self, rank: int, size: int, abandoned_kept: int, /) -> None: ...
    def come(self, call: int, key: str, /) -> None: ...
    def hear(self, peer: int, note: tuple[Any, ...], /) -> None: ...
    def withdraw(self, call: int, /) -> bool: ...
    def retire(self, key: str, /) -> None: ...
    def take(self) -> tuple[list[tuple[Any, ...]], list[tuple[int, bool, int]]]:
        """Take its notes and its outcomes."""

@final
class Listener:
    def fileno(self) -> int:
        """Readable while `take` has something."""

    def take(self) -> int:
        """Take the descriptor of a connection that is for Python. Raises as `socket.accept` does."""

    def close(self) -> None: ...

@final
class Engine:
    def fileno(self) -> int:
        """A descriptor that is readable while `take_events` has something. `stop` closes it."""

    def take_events(self) -> list[tuple[int, GroupEvent]]:
        """The events of all its groups, each with its group's `id`."""

    def listen(self, sock: socket, first_byte: int, room: int, /) -> Listener:
        """Takes over the socket, on which the peers' engines then open links and mend channels.

        Connections that begin with `first_byte` are left to Python. At most `room` wait for that, or to be proven.
        """

    def open_group(
        self,
        key: int,
        rank: int,
        parent: Group | None,
        channels: list[int | tuple[socket, bytes, tuple[str, int] | None, bool, TlsKey | None]],
        transports: list[Transports],
        greeting: bytes,
        peer_timeout: float,
        heartbeat: float,
        pacing: tuple[float, ...],
        latency: float,
        /,
    ) -> Group:
        """Open a group, which `key` names on the wire. It takes over the transports.

        Each peer's control channel is given as its rank in `parent`, or as a new one: a socket, which is taken over,
        the pair's key, where the peer's engine listens unless it is on this host, whether this end dials, and the TLS
        that it dials with.
        """

    def stop(self) -> None: ...

@final
class Group:
    id: int

    def reject(self, id: int, /) -> None:
        """Break the group because an offloaded op does not match the peers'."""

    def release(self, ids: list[int], /) -> None:
        """The backend has finished with these offloaded ops. Until then they cannot end, even on a broken group."""

    def release_all(self) -> None:
        """End every op of a broken group, whose backend has stopped."""

    def seal(self, sealed: bool, /) -> dict[int, int]:
        """Stop moving sends, or go on. Gives how many messages of the links each peer has been sent, for `drain`."""

    def drain(self, sent: dict[int, int], /) -> bool:
        """Read all that the peers had sent to this rank when they sealed the group. Says whether that is done."""

    def unreceived(self, peer: int, /) -> int:
        """How many of its sends have succeeded and been read, and wait for a receive."""

    def inherit(self, predecessor: Group, ranks: list[int], /) -> None:
        """Take over the unreceived messages of a group that was sealed, and then broke.

        `ranks` gives the new rank for each of its ranks, or -1 for one whose messages are dropped.
        """

    def abort(self, reason: bytes, /) -> None: ...
    def post_note(self, peers: list[int], note: bytes, /) -> None: ...
    def expel(self, verdicts: list[tuple[int, Presence, int]], /) -> None:
        """Count ranks as gone, break the group, and tell all of that before any later note.

        Each verdict is a rank, why it is gone, and the other end of a failed link.
        """

    def awaited(self) -> list[int]:
        """The ranks that forming waits for."""

    def close(self, timeout: float, linger: float, /) -> None:
        """Begin to close. Calls get `timeout` from now to end, and the peers `linger` to read what they were sent."""

    def flag_faults_at(self, address: int, /) -> None:
        """Set the int there to 1 the moment that the group breaks. It must last until the group has closed."""

    def working(self) -> bool:
        """Whether it runs calls. That ends the moment that it breaks, before `fault` can say why."""

    def fault(self) -> tuple[Any, ...] | None: ...
    def survey(self, ranks: list[int], /) -> list[tuple[Any, ...]]:
        """The status of each of these ranks, as it last told it."""

    def history(
        self, ended_too: bool = True
    ) -> list[tuple[int, int, bytes, bytes, int, float, float, bool, bytes, list[int], float]]:
        """Pending and perhaps recent calls, with the fields of calls/op.h's `Record`, in monotonic time.

        Each is (seq, peer, summary, file, line, started, ended, failed, key, late, met).
        """

    def counters(self) -> dict[str, float]: ...

@final
class CompletionQueue:
    """Functions that a loop or a thread is to call, most of them because a call has ended."""

    def fileno(self) -> int:
        """Readable while there may be something to `run`."""

    def close(self) -> None:
        """Free the descriptor."""

    def put(self, entry: Callable[[], object], /) -> None: ...
    def run(self) -> None:
        """Call the entries in order, and poll for the calls of its loop's futures.

        An entry that an exception interrupts stays first, so each must be safe to repeat.
        """

    def take(self, wait: float, /) -> Callable[[], object] | None: ...

@final
class Pins:
    """As in pins.h. They are released when they are dropped."""

    def add_buffer(self, owner: Any, /) -> None: ...
    def add_storage(self, storage: Any, stand_in_for: Callable[[Any], Any], /) -> None: ...

class Completion:
    """The part of `aiocoll._api.completion.Completion` that an exception must not be able to interrupt.

    It keeps its arguments alive. The innermost `Guarded` function that is running owns it.
    """

    dispatcher: Any
    kind: CallKind
    peer: int
    summary: bytes
    source: Any  # for an offloaded call the operation, and `target` then holds all its arrays
    target: Any
    flags: int
    result: Any
    pins: Pins
    state: CallState
    ended: bool  # so that nothing touches its arrays
    succeeded: bool
    at_fault: bool  # giving it up is what broke the group
    cancelled: bool
    committed: bool

    def __init__(self) -> None:
        """Make one for a receive that Python runs."""

    def end(self, state: CallState, /) -> None:
        """End such a one."""

    def detach(self) -> None:
        """Note that its caller gets it as it is, so that the `Guarded` function around that caller owns it next."""

    def meeting(self) -> tuple[bytes, list[int], int, bool, float] | None:
        """Describe a keyed call that has ended, as `_Meeting` in `_api/completion.py` reads it."""

    def mark_launched(self) -> None: ...
    def resume(self) -> None: ...
    def cancel(self) -> None:
        """Give it up, unless it is committed. A receive or a probe that has succeeded puts its message back."""

    def commit(self) -> bool:
        """Return whether it has ended. If so that is now final, and cancelling does nothing."""

    def wait_once(self, seconds: float, or_launch: bool, /) -> bool:
        """Move its group's calls and then sleep, deaf to signals, until its end. Return whether that has come."""

    def report_to(self, queue: CompletionQueue, entry: Callable[[], object], or_launch: bool, /) -> None:
        """Put `entry` in `queue` once it has ended. By the time that is called, cancelling may have reopened it."""

    def clean_up(self) -> bool:
        """Unpin, and let waiting receives have a message that it put back. Returns whether its memory stayed put."""

    def blobs(self) -> dict[Any, Any]:
        """What it has received other than into its arrays, by number: bytes, or for a state a `Blob`.

        A call that finds its counts has its output as `Blob` 0, and those as "counts".
        """

    def release(self) -> None:
        """Commit a call that has ended, `clean_up`, and let go of its arrays."""

    def release_to_stream(self) -> None:
        """Let go of an offloaded call's arrays before its end, since the caller's stream waits for that."""

class Future(asyncio.Future[_T]):
    """A future whose `await` first moves its call on, and may so end it without a turn of the loop."""

def set_work_type(work: type[Future[Any]], /) -> None:
    """Name the subclass that calls give. It has a slot `_call`, and the methods `_ending` and `_report`."""

def give_up(completions: Sequence[Completion], /) -> None:
    """Cancel them, wait for their ends with no way to interrupt, and call each one's `abandon`."""

@final
class Guarded:
    """Calls `function`. If that raises, it first does `give_up` on the completions that were made meanwhile.

    A `repeatable` method of a `Starter` runs only if that one's `Shortcuts` know no call like this. `tag_at`
    and `obj_at` are the places of its parameters `tag` and `obj`, if it has them.
    """

    def __init__(
        self, function: Callable[..., Any], /, *, repeatable: bool = False, tag_at: int = 0, obj_at: int = 0
    ) -> None: ...
    def __call__(self, *arguments: Any, **named: Any) -> Any: ...

@final
class Shortcuts:
    """Starts a `Starter`'s calls, and remembers how.

    Two calls are alike if all but `timeout`, `key` and arrays' contents and strides are. That can be told of None,
    integers, strings and arrays of numbers that do not overlap, also in a list, a tuple or a dict. Unless the sizing is
    FIXED, their lengths, counts and tags may differ too, within a class of sizes. A call like an earlier one comes back
    to the `Starter` only for what it cannot do itself.
    """

    def __init__(self, group: Group, dispatcher: Any, completion: type[Completion], op_timeout: float, /) -> None: ...
    def give_values(self) -> None:
        """A call that ends within its start returns its result."""

    def give_futures(self, scope: ContextVar[Any], /) -> None:
        """Every call returns a future, for the loop of the starter's `_loop_waiter`.

        The starter's `_keep_track` hears of one that needs pins, or that is unfinished while `scope` holds a value.
        """

    def fail(self, calls: Any, program: tuple[Call, Any], /) -> Any:
        """Return what `start` would for a call that has failed with its group."""

    def start(
        self,
        calls: Any,
        program: tuple[Call, Any],
        source: Any,
        target: Any,
        flags: int,
        timeout: float,
        result: Any,
        key: bytes,
        /,
    ) -> Any:
        """Start a call, and return its result as above, or else what `calls._hand_over` makes of its completion.

        IN_PLACE makes the target the source too; SNAPSHOT copies the source aside first; HELD has a collective wait in
        its place for `resume`; with COMPUTED, `result` is a function of the blobs; with DETACHES, a send of up to
        MOST_COPIED bytes that is cancelled goes on with a copy; with AT_ONCE it returns only after the completion's
        `finish_at_once`, and a future is then done. A probe writes an int32 to its target. On a closed
        group it calls `calls._on_closed`.
        """

    def learn(
        self,
        program: tuple[Call, Any],
        inputs: list[Any],
        outputs: list[Any],
        flags: int,
        result: Any,
        ignored: Any,
        sizing: Sizing,
        reduces: bool,
        /,
    ) -> None:
        """From a repeatable method, whose arguments have passed its checks. The arrays are the caller's objects.

        `result` is None, an argument, or a new output. Nothing is learnt unless each array among the arguments is an
        input, an output or the one that is `ignored`.
        """

    def learn_objects(
        self,
        program: tuple[Call, Any],
        sends: bool,
        senders: int | tuple[int, ...] | None,
        unpack: Callable[..., Any],
        /,
    ) -> None:
        """As `learn`, for a call that `sends` its `obj` or not, and returns the object from each of `senders`.

        One whose objects are not all plain, or that has to wait, gets its result from `unpack(own message, blobs)`.
        """
