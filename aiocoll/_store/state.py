"""The store's keys and barriers, and what each request does to them, with no I/O."""

from asyncio import TimerHandle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .._base.values import MAX_RANKS, name_ranks
from .jobs import Jobs
from .protocol import (
    FAILURE,
    MAX_KEY,
    MAX_STORED,
    MAX_VALUE,
    MAX_WAITING,
    NOTICE,
    OK,
    OURS,
    REFUSED,
    TIMED_OUT,
    Client,
    Hello,
    ProtocolError,
    decode,
    encode,
    join,
)

Key: TypeAlias = tuple[str, str]  # the name of a job, and one of its keys or barriers

_NONE = encode(None)
_KEY_OVERHEAD = 128  # so that the limit on stored bytes also bounds a flood of tiny keys


@dataclass(eq=False)
class _Waits:
    """One client's waiting requests."""

    by_id: dict[int, "Wait"] = field(default_factory=dict)
    load: int = 0  # their weight


@dataclass(eq=False)
class Wait:
    """A request whose reply is put off: for keys, or in a barrier."""

    client: Client
    id: int
    weight: int = 1
    timer: TimerHandle | None = None
    absent: set[Key] = field(default_factory=set)
    fetches: bool = False  # its key's value is the reply
    barrier: "Barrier | None" = None
    rank: int = 0
    value: bytes = b""


@dataclass(eq=False)
class Barrier:
    key: Key
    size: int
    arrived: dict[int, Wait] = field(default_factory=dict)
    held: int = 0  # bytes of their values

    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.arrived]


class _Refusal(Exception):
    """A well-formed request that cannot be met."""


def _is_key(key: object) -> bool:
    return isinstance(key, str) and len(key) <= MAX_KEY


class StoreState:
    def __init__(
        self,
        call_later: Callable[[float, Callable[[], None]], TimerHandle],
        jobs: Jobs,
        hello: Callable[[], Hello | None] = lambda: None,
    ) -> None:
        self._call_later, self._hello, self.jobs = call_later, hello, jobs
        self._stored = 0
        self._reset: set[Key] = set()  # keys that were lost with an earlier store, and have since been deleted
        self.values: dict[Key, bytes] = {}
        self.watchers: dict[Key, set[Wait]] = {}
        self.barriers: dict[Key, Barrier] = {}
        self.waits: dict[Client, _Waits] = {}

    def handle(self, client: Client, head: list[Any], body: bytes) -> None:
        """Carry out one request, and reply now or later. Raises `ProtocolError` if it is malformed."""
        try:
            reply = self._dispatch(client, head[0], head[1:], body)
        except _Refusal as refusal:
            client.send([head[0], REFUSED, str(refusal)], b"")
        else:
            if reply is not None and head[0] != NOTICE:
                client.send([head[0], OK, None], reply)

    def drop(self, client: Client) -> None:
        """Withdraw the requests of a client whose connection has ended."""
        self.jobs.disconnect(client)
        for wait in list(self._waits_of(client).values()):
            self._withdraw(wait)

    def has_users(self) -> bool:
        """Whether there are launchers, or keys or waiting requests besides the library's own.

        The news of a failure counts too, since some ranks may have yet to read it.
        """
        if self.jobs.has_launchers or any(key.startswith(FAILURE) for _, key in self.values):
            return True
        return any(not name.startswith(OURS) for _, name in (*self.values, *self.watchers, *self.barriers))

    def _waits_of(self, client: Client) -> dict[int, Wait]:
        return self.waits[client].by_id if client in self.waits else {}

    def _dispatch(self, client: Client, id: int, request: list[Any], body: bytes) -> bytes | None:
        scope = self.jobs.scope_of(client)
        match request:
            case ["cancel"]:
                if wait := self._waits_of(client).get(id):
                    self._withdraw(wait)
                return None
            case _ if id in self._waits_of(client):
                raise ProtocolError("a request's id is in use")
            case ["hello"]:
                return encode(self._hello())
            case ["set", key] if _is_key(key):
                self._set((scope, key), body)
                return _NONE
            case ["add", key, int(amount)] if _is_key(key):
                return self._add(self._known((scope, key)), amount)
            case ["compare_set", key, int(split)] if _is_key(key):
                if self.values.get(self._known((scope, key)), _NONE) == body[:split]:
                    self._set((scope, key), body[split:])
                return self.values.get((scope, key), _NONE)
            case ["delete", key] if _is_key(key):
                return encode(self._delete((scope, key)))
            case ["get", key, float() | None as timeout] if _is_key(key):
                wait = Wait(client, id, absent={(scope, key)}, fetches=True)
                return self.values.get((scope, key)) or self._watch(wait, timeout)
            case ["wait", list(keys), float() | None as timeout] if all(map(_is_key, keys)):
                absent = {(scope, key) for key in keys if (scope, key) not in self.values}
                return self._watch(Wait(client, id, len(absent), absent=absent), timeout) if absent else _NONE
            case ["barrier", name, int(rank), int(size), float() | None as timeout] if (
                _is_key(name) and 0 <= rank < size <= MAX_RANKS
            ):
                self._arrive(Wait(client, id, rank=rank, value=body), (scope, name), size, timeout)
                return None
        return self.jobs.handle(client, request, body)

    def _known(self, key: Key) -> Key:
        """Return the key, or refuse if it may only seem absent because an earlier store was lost."""
        scope, name = key
        if key in self.values or key in self._reset or name.startswith(OURS) or not self.jobs.has_lost_keys(scope):
            return key
        raise _Refusal(
            f"the job's first store was lost, and with it any value that {name!r} had. To start afresh, set() that "
            "key or delete() it"
        )

    def _delete(self, key: Key) -> bool:
        self._stored -= self._cost(key, value := self.values.pop(key, None))
        if key not in self._reset and self.jobs.has_lost_keys(key[0]):
            self._reserve(self._cost(key, b""))
            self._reset.add(key)
        return value is not None

    def _reserve(self, more: int) -> None:
        if self._stored + more > MAX_STORED:
            raise _Refusal(f"the store is full: it holds at most {MAX_STORED} bytes. Delete keys that are done with.")
        self._stored += more

    @staticmethod
    def _cost(key: Key, value: bytes | None) -> int:
        return 0 if value is None else sum(map(len, key)) + len(value) + _KEY_OVERHEAD

    def _set(self, key: Key, value: bytes) -> None:
        if not 0 < len(value) <= MAX_VALUE:
            raise ProtocolError("a value is empty or too large")
        self._reserve(self._cost(key, value) - self._cost(key, self.values.get(key)))
        self.values[key] = value
        for wait in self.watchers.pop(key, ()):
            wait.absent.remove(key)
            if not wait.absent:
                self._finish([wait], OK, None, value if wait.fetches else _NONE)

    def _add(self, key: Key, amount: int) -> bytes:
        held = self.values.get(key, encode(0))
        number = decode(held) if len(held) <= 9 else None
        if type(number) is not int:
            raise _Refusal(f"cannot add to {key[1]!r}: its value is not an integer")
        if not -(2**63) <= number + amount < 2**63:
            raise _Refusal(f"cannot add {amount} to {key[1]!r}: the sum does not fit in 64 bits")
        self._set(key, encode(number + amount))
        return self.values[key]

    def _watch(self, wait: Wait, timeout: float | None) -> bytes | None:
        self._defer(wait, timeout)
        for key in wait.absent:
            self.watchers.setdefault(key, set()).add(wait)
        return None

    def _arrive(self, wait: Wait, key: Key, size: int, timeout: float | None) -> None:
        barrier = self.barriers.get(key) or Barrier(key, size)
        if size != barrier.size:
            problem = (
                f"ranks disagree on the world size: rank {wait.rank} says {size}, "
                f"against {barrier.size} from {name_ranks(barrier.arrived)}"
            )
        elif wait.rank in barrier.arrived:
            problem = f"two processes claim rank {wait.rank}; each needs a rank of its own"
        elif barrier.held + len(wait.value) > MAX_VALUE:
            problem = f"the ranks' values take more than {MAX_VALUE} bytes together"
        else:
            self._defer(wait, timeout)
            wait.barrier = self.barriers[key] = barrier
            barrier.arrived[wait.rank] = wait
            barrier.held += len(wait.value)
            if len(barrier.arrived) == size:
                waits = [barrier.arrived[rank] for rank in range(size)]
                self._finish(waits, OK, None, join([w.value or _NONE for w in waits]) if barrier.held else _NONE)
            return
        problem = f"{problem} (in barrier {key[1]!r})"
        self._finish(list(barrier.arrived.values()), REFUSED, problem)
        raise _Refusal(problem)

    def _defer(self, wait: Wait, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ProtocolError("a timeout is negative")
        waits = self.waits.get(wait.client) or _Waits()
        if waits.load + wait.weight > MAX_WAITING:
            raise _Refusal(f"one connection may wait for at most {MAX_WAITING} keys and barriers at a time")
        waits.load += wait.weight
        waits.by_id[wait.id], self.waits[wait.client] = wait, waits
        if timeout is not None:
            wait.timer = self._call_later(timeout, lambda: self._expire(wait))

    def _expire(self, wait: Wait) -> None:
        if wait.barrier is None:
            self._finish([wait], TIMED_OUT, sorted(key for _, key in wait.absent)[:16])
        else:
            self._finish(list(wait.barrier.arrived.values()), TIMED_OUT, wait.barrier.missing())

    def _finish(self, waits: list[Wait], status: int, detail: Any, body: bytes = b"") -> None:
        for wait in waits:
            self._withdraw(wait)
            wait.client.send([wait.id, status, detail], body)

    def _withdraw(self, wait: Wait) -> None:
        waits = self.waits[wait.client]
        del waits.by_id[wait.id]
        waits.load -= wait.weight
        if not waits.by_id:
            del self.waits[wait.client]
        if wait.timer is not None:
            wait.timer.cancel()
        for key in wait.absent:
            self.watchers[key].remove(wait)
            if not self.watchers[key]:
                del self.watchers[key]
        if barrier := wait.barrier:
            del barrier.arrived[wait.rank]
            barrier.held -= len(wait.value)
            if not barrier.arrived:
                del self.barriers[barrier.key]
