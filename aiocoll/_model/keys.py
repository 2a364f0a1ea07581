"""A collective's `key=`, as the engine holds it: a number's digits, or a quote and then a string. Empty for none."""

import operator
from typing import SupportsIndex, TypeAlias

from .._engine import MAX_KEY

CallKey: TypeAlias = SupportsIndex | str | None

_QUOTE = b"'"


def read_key(key: CallKey) -> bytes:
    if key is None:
        return b""
    if isinstance(key, str):
        packed = _QUOTE + key.encode(errors="surrogatepass")
    elif isinstance(key, bool) or not hasattr(key, "__index__"):
        raise TypeError(f"key must be an integer or a string, not {type(key).__name__}: try str() of it")
    else:
        packed = b"%d" % operator.index(key)
    if len(packed) > MAX_KEY:
        raise ValueError(f"key takes at most {MAX_KEY - 1} bytes, got {len(packed.removeprefix(_QUOTE))}")
    return packed


def unpack_key(packed: bytes) -> int | str | None:
    if packed.startswith(_QUOTE):
        return packed[1:].decode(errors="surrogatepass")
    return int(packed) if packed else None
