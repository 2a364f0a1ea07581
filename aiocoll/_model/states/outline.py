"""Encodes a state's outline as msgpack, with the two values that msgpack lacks.

An integer beyond 64 bits is an extension. A lone surrogate, as in a file's name that is not UTF-8, is encoded in its
string as any other code point is. msgspec has a hook for neither, so an outline that holds one is taken node by node.
"""

from typing import Any

from msgspec import DecodeError, Raw
from msgspec.msgpack import Decoder, Ext

from ..._base import codec

_BIG_INTEGER = 0  # the extension's code
# By a value's first byte.
_ARRAYS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_STRING_HEADER_BYTES = dict.fromkeys(range(0xA0, 0xC0), 1) | {0xD9: 2, 0xDA: 3, 0xDB: 5}


def encode_outline(outline: list[Any]) -> bytes:
    try:
        return codec.encode(outline)
    except (OverflowError, UnicodeEncodeError):
        return codec.encode(_escape(outline))


def _escape(node: Any) -> Any:
    if isinstance(node, list | tuple):
        return list(map(_escape, node))
    if isinstance(node, int) and not -(2**63) <= node < 2**64:
        return Ext(_BIG_INTEGER, node.to_bytes(node.bit_length() // 8 + 1, signed=True))
    if isinstance(node, str) and not node.isascii():
        data = node.encode(errors="surrogatepass")
        return Raw(codec.encode(" " * len(data))[: -len(data)] + data)  # behind the header of any string that long
    return node


def decode_outline(data: Any) -> Any:
    """Decode an outline. Raises `ValueError` if it is malformed."""
    return codec.decode(data, _decode_node)


def _decode_node(data: Any) -> Any:
    try:
        return _decode(data)
    except (DecodeError, UnicodeDecodeError):
        view = memoryview(data)
        if view[0] in _ARRAYS:
            return list(map(_decode_node, _split_array(view)))
        if view[0] in _STRING_HEADER_BYTES:
            return str(view[_STRING_HEADER_BYTES[view[0]] :], errors="surrogatepass")
        raise


def _big_integer(code: int, data: memoryview) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension {code}")
    return int.from_bytes(data, signed=True)


_decode = Decoder(ext_hook=_big_integer).decode
_split_array = Decoder(list[Raw]).decode
