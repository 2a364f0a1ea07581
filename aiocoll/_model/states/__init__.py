"""Turns the values of the state calls into a message and back. Never pickle: a peer's bytes run no code."""

from .packing import Packed, pack
from .unpacking import unpack

__all__ = ["Packed", "pack", "unpack"]
