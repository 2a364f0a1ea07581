"""Typed messages between processes. They travel as msgpack, and are checked against their type on arrival."""

import socket
import struct
from typing import Any

import msgspec

from .._base import codec
from .sockets import recv_exactly, send_all

_LENGTH = struct.Struct("!I")


def typed(value: object, kind: Any) -> Any:
    """Convert what another process sent to that type. Anything else is a `ConnectionError`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConnectionError(f"the peer sent a message that is not of its type: {error}") from error


def unpack(data: bytes | bytearray, kind: Any) -> Any:
    """Decode a message of that type. Anything else is a `ConnectionError`."""
    try:
        return typed(codec.decode(data), kind)
    except ValueError as error:
        raise ConnectionError(f"the peer sent a message that is not msgpack: {error}") from error


async def send_message(sock: socket.socket, value: object) -> None:
    """Send one value. Cancelling leaves the socket fit only to close."""
    data = codec.encode(value)
    await send_all(sock, _LENGTH.pack(len(data)) + data)


async def recv_message(sock: socket.socket, limit: int, kind: Any = Any) -> Any:
    """Read one value of at most `limit` bytes, and nothing after it. Cancelling leaves the socket fit only to close."""
    (length,) = _LENGTH.unpack(await recv_exactly(sock, _LENGTH.size))
    if length > limit:
        raise ConnectionError(f"the peer sent a message of {length} bytes, and the limit is {limit}")
    return unpack(await recv_exactly(sock, length), kind)
