"""What the store knows, and what each request does to it, with no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from .._base.values import MAX_RANKS, name_ranks
from .protocol import (
    FAILURE,
    MAX_ENTRY,
    MAX_KEY,
    MAX_STORED,
    MAX_VALUE,
    MAX_WAITING,
    OK,
    OURS,
    REFUSED,
    TIMED_OUT,
    Hello,
    ProtocolError,
    decode,
    encode,
    join,
)

OnMembers: TypeAlias = Callable[[list[int], list[int]], None]

_NONE = encode(None)
_KEY_OVERHEAD = 128  # so that the limit on stored bytes also bounds a flood of tiny keys


class Timer(Protocol):
    def cancel(self) -> None: ...


@dataclass(eq=False)
class Client:
    send: Callable[[list[Any], bytes], None]
    waits: dict[int, "Wait"] = field(default_factory=dict)
    load: int = 0  # the weight of its waits


@dataclass(eq=False)
class Wait:
    """A request whose reply is put off: for keys, or in a barrier."""

    client: Client
    id: int
    weight: int = 1
    timer: Timer | None = None
    absent: set[str] = field(default_factory=set)
    fetch: str | None = None  # the key whose value is the reply
    barrier: "Barrier | None" = None
    rank: int = 0
    value: bytes = b""


@dataclass(eq=False)
class Barrier:
    name: str
    size: int
    arrived: dict[int, Wait] = field(default_factory=dict)
    held: int = 0  # bytes of their values

    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.arrived]


class _Refusal(Exception):
    """A well-formed request that cannot be met."""


def _is_key(key: object) -> bool:
    return isinstance(key, str) and len(key) <= MAX_KEY


def _is_pid(pid: object) -> bool:
    return isinstance(pid, int) and 0 < pid < 2**31


class StoreState:
    """`on_members` gets the pids of the job's members and of those left out, whenever a rank announces them."""

    def __init__(
        self,
        call_later: Callable[[float, Callable[[], None]], Timer],
        hello: Callable[[], Hello | None] = lambda: None,
        on_members: OnMembers = lambda *_: None,
    ) -> None:
        self._call_later, self._hello, self._on_members = call_later, hello, on_members
        self._stored = 0
        self.values: dict[str, bytes] = {}
        self.watchers: dict[str, set[Wait]] = {}
        self.barriers: dict[str, Barrier] = {}
        self.roster: dict[Client, tuple[bool, bytes]] = {}  # whether it waits to be admitted, and the entry

    def handle(self, client: Client, head: list[Any], body: bytes) -> None:
        """Carry out one request, and reply now or later. Raises `ProtocolError` if it is malformed."""
        try:
            reply = self._dispatch(client, head[0], head[1:], body)
        except _Refusal as refusal:
            client.send([head[0], REFUSED, str(refusal)], b"")
        else:
            if reply is not None:
                client.send([head[0], OK, None], reply)

    def drop(self, client: Client) -> None:
        """Forget a client that has left, and withdraw its requests."""
        self.roster.pop(client, None)
        for wait in list(client.waits.values()):
            self._withdraw(wait)

    def has_users(self) -> bool:
        """Whether there are keys or waiting requests besides the library's own, which include all gathers.

        The news of a failure counts too, since some ranks may have yet to read it.
        """
        if any(key.startswith(FAILURE) for key in self.values):
            return True
        barriers = [name for name, barrier in self.barriers.items() if not barrier.held]
        return any(not name.startswith(OURS) for name in (*self.values, *self.watchers, *barriers))

    def _dispatch(self, client: Client, id: int, request: list[Any], body: bytes) -> bytes | None:
        match request:
            case ["cancel"]:
                if wait := client.waits.get(id):
                    self._withdraw(wait)
                return None
            case _ if id in client.waits:
                raise ProtocolError("a request's id is in use")
            case ["hello"]:
                return encode(self._hello())
            case ["set", key] if _is_key(key):
                self._set(key, body)
                return _NONE
            case ["add", key, int(amount)] if _is_key(key):
                return self._add(key, amount)
            case ["compare_set", key, int(split)] if _is_key(key):
                if self.values.get(key, _NONE) == body[:split]:
                    self._set(key, body[split:])
                return self.values.get(key, _NONE)
            case ["delete", key] if _is_key(key):
                self._stored -= self._cost(key, self.values.get(key))
                return encode(self.values.pop(key, None) is not None)
            case ["get", key, float() | None as timeout] if _is_key(key):
                return self.values.get(key) or self._watch(Wait(client, id, absent={key}, fetch=key), timeout)
            case ["wait", list(keys), float() | None as timeout] if all(map(_is_key, keys)):
                absent = {key for key in keys if key not in self.values}
                return self._watch(Wait(client, id, len(absent), absent=absent), timeout) if absent else _NONE
            case ["barrier", name, int(rank), int(size), float() | None as timeout] if (
                _is_key(name) and 0 <= rank < size <= MAX_RANKS
            ):
                self._arrive(Wait(client, id, rank=rank, value=body), name, size, timeout)
                return None
            case ["missing", name] if _is_key(name):
                return encode(self.barriers[name].missing() if name in self.barriers else [])
            case ["enlist"]:
                self._enlist(client, body)
                return _NONE
            case ["members", list(members), list(left_out)] if all(map(_is_pid, members + left_out)):
                self._on_members(members, left_out)
                return _NONE
            case ["roster", bool(waiting_only)]:
                return join([entry for waiting, entry in self.roster.values() if waiting or not waiting_only])
        raise ProtocolError("a request is malformed")

    @staticmethod
    def _cost(key: str, value: bytes | None) -> int:
        return 0 if value is None else len(key) + len(value) + _KEY_OVERHEAD

    def _set(self, key: str, value: bytes) -> None:
        if not 0 < len(value) <= MAX_VALUE:
            raise ProtocolError("a value is empty or too large")
        stored = self._stored + self._cost(key, value) - self._cost(key, self.values.get(key))
        if stored > MAX_STORED:
            raise _Refusal(f"the store is full: it holds at most {MAX_STORED} bytes. Delete keys that are done with.")
        self._stored, self.values[key] = stored, value
        for wait in self.watchers.pop(key, ()):
            wait.absent.remove(key)
            if not wait.absent:
                self._finish([wait], OK, None, _NONE if wait.fetch is None else value)

    def _add(self, key: str, amount: int) -> bytes:
        held = self.values.get(key, encode(0))
        number = decode(held) if len(held) <= 9 else None
        if type(number) is not int:
            raise _Refusal(f"cannot add to {key!r}: its value is not an integer")
        if not -(2**63) <= number + amount < 2**63:
            raise _Refusal(f"cannot add {amount} to {key!r}: the sum does not fit in 64 bits")
        self._set(key, encode(number + amount))
        return self.values[key]

    def _enlist(self, client: Client, body: bytes) -> None:
        if len(body) > MAX_ENTRY:
            raise _Refusal(f"an entry takes at most {MAX_ENTRY} bytes")
        if isinstance(entry := decode(body), dict):
            self.roster[client] = bool(entry.get("waiting")), body
        else:
            self.roster.pop(client, None)

    def _watch(self, wait: Wait, timeout: float | None) -> bytes | None:
        self._put_off(wait, timeout)
        for key in wait.absent:
            self.watchers.setdefault(key, set()).add(wait)
        return None

    def _arrive(self, wait: Wait, name: str, size: int, timeout: float | None) -> None:
        barrier = self.barriers.get(name) or Barrier(name, size)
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
            self._put_off(wait, timeout)
            wait.barrier = self.barriers[name] = barrier
            barrier.arrived[wait.rank] = wait
            barrier.held += len(wait.value)
            if len(barrier.arrived) == size:
                waits = [barrier.arrived[rank] for rank in range(size)]
                self._finish(waits, OK, None, join([w.value or _NONE for w in waits]) if barrier.held else _NONE)
            return
        problem = f"{problem} (in barrier {name!r})"
        self._finish(list(barrier.arrived.values()), REFUSED, problem)
        raise _Refusal(problem)

    def _put_off(self, wait: Wait, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ProtocolError("a timeout is negative")
        if wait.client.load + wait.weight > MAX_WAITING:
            raise _Refusal(f"one connection may wait for at most {MAX_WAITING} keys and barriers at a time")
        wait.client.load += wait.weight
        wait.client.waits[wait.id] = wait
        if timeout is not None:
            wait.timer = self._call_later(timeout, lambda: self._expire(wait))

    def _expire(self, wait: Wait) -> None:
        if wait.barrier is None:
            self._finish([wait], TIMED_OUT, sorted(wait.absent)[:16])
        else:
            self._finish(list(wait.barrier.arrived.values()), TIMED_OUT, wait.barrier.missing())

    def _finish(self, waits: list[Wait], status: int, detail: Any, body: bytes = b"") -> None:
        for wait in waits:
            self._withdraw(wait)
            wait.client.send([wait.id, status, detail], body)

    def _withdraw(self, wait: Wait) -> None:
        del wait.client.waits[wait.id]
        wait.client.load -= wait.weight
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
                del self.barriers[barrier.name]
