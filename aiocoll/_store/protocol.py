"""The store's wire format and limits, with no I/O.

A frame is two lengths, a head and a body. The head is a msgpack list: `[id, operation, *arguments]` in a request and
`[id, status, detail]` in a reply. The body holds the values, which the server keeps and shares without decoding.
"""

import enum
import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from .._base import codec

MAX_KEY = 1024  # bytes of a key, or of a barrier's name
MAX_VALUE = 16 << 20  # bytes of an encoded value, and of all the values of one gather
MAX_REGISTRATION = 1 << 20  # bytes of what a client says of itself and its job
MAX_STORED = 1 << 30  # bytes of all keys and values
MAX_WAITING = 1 << 16  # waiting requests, and keys waited for, on one connection
MAX_HEAD = 1 << 20
MAX_BODY = 2 * MAX_VALUE  # compare_set carries two values

OK, REFUSED, TIMED_OUT = range(3)
OURS = "aiocoll/"  # starts the names of the library's own keys and barriers
FAILURE = OURS + "failure/"  # starts the key under which a rank says why it could not connect to the others
NOTICE = -1  # the id of what the server says unasked, and of a request that wants no reply

_LENGTHS = struct.Struct("!II")
_MAX_NESTING = 1024  # in a program that has raised the recursion limit, which otherwise comes first
_LEAVES = frozenset([type(None), bool, int, float, str, bytes, memoryview])


class Host(enum.IntEnum):
    """Who runs a store: a program of its own, an `aiocoll run`, or one of a job's ranks."""

    SEPARATE, LAUNCHER, RANK = range(3)


class Hello(NamedTuple):
    """What a server tells a new client."""

    id: str
    host: Host
    network: str  # equal for the processes that could take over its port
    bound: str | None  # the address on which it listens; None for all
    exposed: bool  # whether that is more than loopback
    reached_at: str | None  # the address by which another machine last came to it


@dataclass(eq=False)
class Client:
    """One connection, as the server sees it."""

    send: Callable[[list[Any], bytes], None]
    scope: str = ""  # the name of the job whose keys it uses

    def use_keys_of(self, name: str) -> None:
        self.scope = name


class ProtocolError(Exception):
    """The peer does not speak the store's protocol, and is to be dropped."""


def encode(value: Any) -> bytes:
    """Encode a value as it is stored. Raises `TypeError` unless it is plain, and `ValueError` if it is too large."""
    try:
        data = codec.encode(_plain(value))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise TypeError(f"the store holds plain msgpack values only: {error}") from None
    if len(data) > MAX_VALUE:
        raise ValueError(f"the value takes {len(data)} bytes, and the store's limit is {MAX_VALUE}")
    return data


def _plain(value: Any, depth: int = 0) -> Any:
    """Refuse what msgspec would turn into something else in silence, such as a set, a dataclass or a date."""
    if type(value) in _LEAVES:
        return value
    if depth >= _MAX_NESTING:
        raise ValueError(f"this one is nested more than {_MAX_NESTING} deep, or contains itself")
    depths = itertools.repeat(depth + 1)
    if isinstance(value, dict):
        return dict(zip(map(_plain, value, depths), map(_plain, value.values(), depths), strict=True))
    return tuple(map(_plain, value, depths)) if isinstance(value, list | tuple) else codec.as_base(value)


def decode(data: bytes | bytearray) -> Any:
    try:
        return codec.decode(data)
    except ValueError as error:
        raise ProtocolError(f"a value cannot be decoded: {error}") from None


def join(values: list[bytes]) -> bytes:
    """Encode a list, given the encodings of its items."""
    return codec.encode(list(map(msgspec.Raw, values)))


def frame_start(head: list[Any], body_length: int) -> bytes:
    """Encode all of a frame but its body."""
    data = codec.encode(head)
    if len(data) > MAX_HEAD:
        raise ValueError(f"the keys take {len(data)} bytes, and the limit for one request is {MAX_HEAD}")
    return _LENGTHS.pack(len(data), body_length) + data


class FrameParser:
    """Cuts a stream into frames. It holds only what has arrived, and judges a frame's lengths first."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> tuple[list[Any], bytes] | None:
        """Remove and return the next head and body, or None if they are not complete."""
        if len(self._buffer) < _LENGTHS.size:
            return None
        head_length, body_length = _LENGTHS.unpack_from(self._buffer)
        if head_length > MAX_HEAD or body_length > MAX_BODY:
            raise ProtocolError("a frame is too large")
        middle = _LENGTHS.size + head_length
        end = middle + body_length
        if len(self._buffer) < end:
            return None
        head, body = decode(self._buffer[_LENGTHS.size : middle]), bytes(self._buffer[middle:end])
        del self._buffer[:end]
        if not isinstance(head, list) or len(head) < 2 or not isinstance(head[0], int):
            raise ProtocolError("a frame's head is malformed")
        return head, body
