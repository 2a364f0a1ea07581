"""A kind of call, without its data: what ranks must agree on, and how messages show it."""

import hashlib
import itertools
import math
import string
from typing import NamedTuple, TypeAlias

import msgspec

from .._engine import CallKind
from .collectives import ALL_TO_ALL, REDUCE_SCATTER, Collective, Payload
from .keys import unpack_key

Shape: TypeAlias = tuple[int, ...]
Key: TypeAlias = str | int

VARIES = -1  # in a shape: the ranks' blocks differ along this axis
STATE_TAG, EMPTY_SHARE_TAG = 2**63 - 1, 2**63 - 2  # of an elastic job's own messages
_LONGEST_TEXT = 400


class Form(NamedTuple):
    """An array without its data."""

    dtype: str
    itemsize: int  # without an element's gaps, which do not travel
    shape: Shape

    def __str__(self) -> str:
        return self.dtype if self is NUMBER else f"{self.dtype}[{_lengths(self.shape)}]"


NUMBER = Form("number", 0, ())  # of any type
_LENGTH_BYTES = 4


class Summary(NamedTuple):
    """The description of a call that travels with it, for error messages and traces."""

    name: str
    text: str
    dtype: str
    numel_in: int
    numel_out: int
    key: int | str | None = None

    @classmethod
    def unpack(cls, data: bytes, packed_key: bytes = b"") -> "Summary":
        """Read a call's outline, and fill in the dimensions with which the engine has followed it."""
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])
        name, text, dtype = _outlines.decode(data[_LENGTH_BYTES:end])
        words = iter(memoryview(data[end:]).cast("q"))
        tag, numel_in, numel_out = itertools.islice(words, 3)
        shape, *counts = (tuple(itertools.islice(words, length)) for length in words)
        blanks = dict(zip(("counts", "send_counts", "recv_counts"), map(_cut, map(str, counts)), strict=True))
        text = string.Template(text).safe_substitute(blanks, shape=_lengths(shape), tag=tag)
        if (key := unpack_key(packed_key)) is not None:
            text = f"{text[:-1]}{', ' * (text[-2] != '(')}key={key!r})"
        return cls(name, text, dtype, numel_in, numel_out, key)


_outlines = msgspec.msgpack.Decoder(tuple[str, str, str])  # made now, and not while a caller waits for its first error


class Spec(NamedTuple):
    collective: Collective
    forms: tuple[Form, ...] = ()
    numel_in: int = 0
    numel_out: int = 0
    op: str | None = None
    root: int | None = None
    keys: tuple[Key, ...] | None = None  # one for each form, if the call took a list or a dict
    ties: tuple[tuple[Key, Key], ...] = ()  # keys left out, each with the key that names the same array
    counts: Shape | None = None  # each rank's block, in rows or an object's bytes; in all_to_all, those sent
    recv_counts: Shape | None = None
    offered: Shape | None = None  # if the call is to find its counts: those that this rank tells the others
    row: int = 0  # elements in a row
    peer: int = -1
    tag: int = 0
    backend: str | None = None  # None for the engine
    compress: str | None = None

    @property
    def name(self) -> str:
        return self.collective.name

    @property
    def nbytes(self) -> int:
        """The size of its input or of its output, whichever is larger."""
        if self.keys is not None:
            return sum(math.prod(form.shape) * form.itemsize for form in self.forms)
        return max(self.numel_in, self.numel_out) * self.forms[0].itemsize if self.forms else 0

    def outline(self) -> tuple[int, bytes]:
        """Describe all but its `dimensions`: in a hash that the ranks' calls must share, and in words."""
        forms = self.forms if self.keys is not None else [(*form[:2], len(form.shape)) for form in self.forms]
        options = self.op, self.root, self.keys, self.ties, self.backend, self.compress, self.offered is None
        dtypes = ", ".join(dict.fromkeys(form.dtype for form in self.forms))[:_LONGEST_TEXT]
        words = msgspec.msgpack.encode((self.name, self._text(), dtypes))
        return digest((self.name.replace("recv", "send"), forms, options)), len(words).to_bytes(_LENGTH_BYTES) + words

    def dimensions(self) -> tuple[Shape, Shape, Shape, Shape, int, int, int]:
        """Return the first fields of the engine's `Dimensions`. The shapes of a list or a dict are in the outline."""
        shape = self.forms[0].shape if self.forms and self.keys is None else ()
        counts = self.counts or () if self.collective.payload is Payload.ARRAYS else ()
        agreed, sent = ((), counts) if self.collective is ALL_TO_ALL else (counts, self.offered or ())
        return shape, agreed, sent, self.recv_counts or (), self.tag, self.numel_in, self.numel_out

    def pair(self, rank: int) -> tuple[int, int] | None:
        """Return the sender and the receiver of `rank`'s message, or None for a collective."""
        if self.peer < 0:
            return None
        return (rank, self.peer) if self.collective.kind is CallKind.SEND else (self.peer, rank)

    def _text(self) -> str:
        """Return a `string.Template`, with a blank for each of the dimensions."""
        if self.keys is None:
            parts = [_literal(form.dtype) + "[$shape]" * (form is not NUMBER) for form in self.forms]
        else:
            named = [f"{key!r}: {form}" for key, form in zip(self.keys, self.forms, strict=True)]
            named += [f"{key!r}: same as {twin!r}" for key, twin in self.ties]
            parts = ["{" + _literal(_cut(", ".join(named))) + "}"]
        options: dict[str, object] = {"op": self.op, "root": self.root, "compress": self.compress}
        if self.forms and (VARIES in self.forms[0].shape or self.collective is REDUCE_SCATTER):
            *given, last = ("send_counts", "recv_counts") if self.collective is ALL_TO_ALL else ("counts",)
            options |= {name: f"${name}" for name in given} | {last: f"${last}" if self.offered is None else "auto"}
        if self.peer >= 0:
            options["dst" if self.collective.kind is CallKind.SEND else "src"] = self.peer
        if self.collective.kind is not CallKind.COLLECTIVE:
            options["tag"] = "$tag"
        options["backend"] = self.backend and _literal(_cut(self.backend))
        parts += [f"{name}={value}" for name, value in options.items() if value is not None]
        return f"{self.name}({', '.join(parts)})"


def digest(value: object) -> int:
    """Hash a value's `repr` to 64 bits, alike in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).digest())


def hex_digest(value: object) -> str:
    return f"{digest(value):016x}"


def _lengths(shape: Shape) -> str:
    return ", ".join("*" if length == VARIES else str(length) for length in shape)


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _cut(text: str) -> str:
    """Shorten a long text. It then ends in a hash, so that calls which differ never read alike."""
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... #{digest(text) >> 32:08x}"
