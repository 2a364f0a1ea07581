"""Encodes and decodes untyped msgpack, for states, the store's values and control messages."""

from collections.abc import Callable
from typing import Any

import msgspec

# How a subclass becomes its base. `int()` and `str()` would call the subclass's own methods: an enum's gives its name.
_CONVERSIONS: dict[type, Callable[[Any], Any]] = {
    dict: lambda value: dict(value.items()),
    list: list,
    tuple: tuple,
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    bytearray: bytearray,
}
PLAIN_BASES = tuple(_CONVERSIONS)


def as_base(value: Any) -> Any:
    """Convert an instance of one of `PLAIN_BASES` to exactly that type. Any other value is a `TypeError`."""
    for base, convert in _CONVERSIONS.items():
        if isinstance(value, base):
            return convert(value)
    raise TypeError(f"cannot encode a value of type {type(value).__name__}")


encode = msgspec.msgpack.Encoder(enc_hook=as_base).encode
_scan = msgspec.msgpack.Decoder(msgspec.Raw).decode
_decode = msgspec.msgpack.Decoder().decode


def decode(data: bytes | bytearray | memoryview, decoder: Callable[[Any], Any] = _decode) -> Any:
    """Decode what another process sent. Raises `ValueError` if it is malformed, or nested past the recursion limit."""
    try:
        _scan(data)  # a decoder may allocate a list at its declared length, so first see that the data holds it all
        return decoder(data)
    except (msgspec.DecodeError, RecursionError, TypeError) as error:
        raise ValueError(str(error)) from error
