"""Turns states and objects into a message and back. Never pickle: a peer's bytes run no code."""

from .objects import pack_object, unpack_object
from .packing import Packed, bytes_of, pack, size_of
from .unpacking import unpack

__all__ = ["Packed", "bytes_of", "pack", "pack_object", "size_of", "unpack", "unpack_object"]
