"""A kind of call, without its data: what ranks must agree on, and how messages show it."""

import hashlib
from typing import NamedTuple, TypeAlias

import msgspec

from .._engine import CallKind
from .collectives import ALL_TO_ALL, REDUCE_SCATTER, Collective

Shape: TypeAlias = tuple[int, ...]
Key: TypeAlias = str | int

VARIES = -1  # in a shape: the ranks' blocks differ along this axis
_LONGEST_TEXT = 400


class Form(NamedTuple):
    """An array without its data."""

    dtype: str
    itemsize: int  # without an element's gaps, which do not travel
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('*' if length == VARIES else str(length) for length in self.shape)}]"


class Summary(NamedTuple):
    """The description of a call that travels with it, for error messages and traces."""

    name: str
    text: str
    dtype: str
    numel_in: int
    numel_out: int

    @classmethod
    def unpack(cls, data: bytes) -> "Summary":
        return _summaries.decode(data)


_summaries = msgspec.msgpack.Decoder(Summary)  # made now, and not while a caller waits for its first error


class Spec(NamedTuple):
    collective: Collective
    forms: tuple[Form, ...] = ()
    numel_in: int = 0
    numel_out: int = 0
    op: str | None = None
    root: int | None = None
    keys: tuple[Key, ...] | None = None  # one for each form, if the call took a list or a dict
    ties: tuple[tuple[Key, Key], ...] = ()  # keys left out, each with the key that names the same array
    counts: Shape | None = None  # each rank's block, in rows; in all_to_all, those sent
    recv_counts: Shape | None = None
    row: int = 0  # elements in a row
    peer: int = -1
    tag: int = 0
    backend: str | None = None  # None for the engine
    compress: str | None = None

    @property
    def name(self) -> str:
        return self.collective.name

    def signature(self) -> int:
        """Return a hash that is equal on ranks whose calls belong together."""
        name = self.name.replace("recv", "send")
        counts = None if self.collective is ALL_TO_ALL else self.counts  # the engine checks each block's length
        return digest((name, self.forms, self.op, self.root, self.keys, self.ties, counts, self.backend, self.compress))

    def pair(self, rank: int) -> tuple[int, int] | None:
        """Return the sender and the receiver of `rank`'s message, or None for a collective."""
        if self.peer < 0:
            return None
        return (rank, self.peer) if self.collective.kind is CallKind.SEND else (self.peer, rank)

    def summary(self) -> Summary:
        dtypes = ", ".join(dict.fromkeys(form.dtype for form in self.forms))[:_LONGEST_TEXT]
        return Summary(self.name, self._text(), dtypes, self.numel_in, self.numel_out)

    def _text(self) -> str:
        parts = [str(form) for form in self.forms]
        if self.keys is not None:
            named = [f"{key!r}: {part}" for key, part in zip(self.keys, parts, strict=True)]
            parts = ["{" + _cut(", ".join(named + [f"{key!r}: same as {twin!r}" for key, twin in self.ties])) + "}"]
        options: dict[str, object] = {"op": self.op, "root": self.root, "compress": self.compress}
        if self.forms and (VARIES in self.forms[0].shape or self.collective is REDUCE_SCATTER):
            options["send_counts" if self.collective is ALL_TO_ALL else "counts"] = self.counts
            options["recv_counts"] = self.recv_counts
        if self.peer >= 0:
            options["dst" if self.collective.kind is CallKind.SEND else "src"] = self.peer
        if self.collective.kind is not CallKind.COLLECTIVE:
            options["tag"] = self.tag
        options["backend"] = self.backend
        parts += [f"{name}={_cut(str(value))}" for name, value in options.items() if value is not None]
        return f"{self.name}({', '.join(parts)})"


def digest(value: object) -> int:
    """Hash a value's `repr` to 64 bits, alike in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).digest())


def hex_digest(value: object) -> str:
    return f"{digest(value):016x}"


def _cut(text: str) -> str:
    """Shorten a long text. It then ends in a hash, so that calls which differ never read alike."""
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... #{digest(text) >> 32:08x}"
