"""Objects: states that are copied at the call. They have a limit on their size, and may hold subclasses.

A small one that msgpack carries as it is travels alone in a msgpack list, or if it is a tuple, with a nil after it.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._base.codec import PLAIN_BASES, as_base
from ..._engine import pack_plain, unpack_plain
from .layout import PLAIN
from .packing import Packer, bytes_of, size_of
from .unpacking import Unpacker

MAX_OBJECT_BYTES = 256 * 2**20
_PLAIN_STARTS = b"\x91", b"\x92"  # lists of one and two items. A state begins with a zero.


def pack_object(obj: Any) -> bytes:
    """Copy `obj` into a message. Raises `TypeError` if it cannot be carried, and `ValueError` past the limits."""
    if message := pack_plain(obj):
        return message
    head, buffers = _ObjectPacker().pack(obj)
    _check_size(sum(map(size_of, buffers), len(head)))
    return b"".join([head, *map(bytes_of, buffers)]) if buffers else head


def unpack_object(message: bytes) -> Any:
    """Build an object in memory of its own. Raises `ValueError` as `unpack` does."""
    if message[:1] in _PLAIN_STARTS:
        return unpack_plain(bytes(message))
    return _ObjectUnpacker().unpack(_CopyingSource(message))


def _check_size(size: int) -> None:
    if size > MAX_OBJECT_BYTES:
        raise ValueError(
            f"the object takes at least {size} bytes, and the limit is {MAX_OBJECT_BYTES}. "
            "Send large values with the state calls or the array calls, which have no limit."
        )


class _ObjectPacker(Packer):
    noun, one = "object", "an object"
    _least_outline_bytes = 0

    def __init__(self) -> None:
        super().__init__()
        self._converted: dict[int, tuple[Any, Any]] = {}  # by id, with the original, so that no id is used again

    def nodes(self, values: Sequence[Any], names: Sequence[Any], form: str = "[{!r}]") -> Sequence[Any]:
        nodes = super().nodes(values, names, form)
        # Many references to one long string would fill the memory before the outline could be measured.
        self._least_outline_bytes += sum(map(operator.length_hint, nodes))
        _check_size(self._least_outline_bytes)
        return nodes

    def _array(self, array: Any) -> Any:
        _check_size(array.nbytes)  # one with gaps is about to be copied
        return super()._array(array)

    def _attributes(self, mapping: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(mapping).items() if name == "_metadata"}

    def _unsupported(self, value: Any) -> Any:
        if id(value) not in self._converted:
            if isinstance(value, PLAIN_BASES):
                plain = as_base(value)
            elif isinstance(value, memoryview):
                _check_size(value.nbytes)
                plain = value.tobytes()
            elif isinstance(value, np.ndarray) and not hasattr(value, "mask"):
                plain = np.asarray(value)
            else:
                return super()._unsupported(value)
            self._converted[id(value)] = value, plain
        _, plain = self._converted[id(value)]
        return plain if type(plain) in PLAIN else self._node(plain)


class _CopyingSource:
    def __init__(self, message: bytes) -> None:
        self._message, self._taken = memoryview(message), 0

    def take(self, offset: int, size: int, /) -> bytearray:
        if not self._taken <= offset <= offset + size <= len(self._message):
            raise ValueError("an array lies outside its place")
        self._taken = offset + size
        return bytearray(self._message[offset : self._taken])


class _ObjectUnpacker(Unpacker):
    noun = "object"

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, Any] = {}  # by the id of a buffer, so that tied tensors share one

    def _tensor_over(self, torch: Any, memory: Any, dtype: Any, shape: list[int]) -> Any:
        """Copy the elements into torch's own memory, which can be resized."""
        if id(memory) not in self._storages:
            self._storages[id(memory)] = torch.frombuffer(memory, dtype=torch.uint8).clone().untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(self._storages[id(memory)], 0, shape)
