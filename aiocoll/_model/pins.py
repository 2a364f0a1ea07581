"""Keeps the memory under a call's arrays from being taken away while the call is in flight.

Holding an array is not enough: a tensor's storage can be resized, and the buffer under a NumPy array closed or resized.
"""

import contextlib
import threading
from typing import Any

from .._base.collector import collector_paused
from .arrays import is_storage, owner_of, stand_in_for

_MANY = 100
_locks: dict[int, "_StorageLock"] = {}  # by the address of torch's own storage object
_guard = threading.RLock()  # re-entrant, because the collector can release pins at any allocation


class _StorageLock:
    """Shared by the calls on one storage.

    torch can only forbid resizing for ever, which FSDP could not live with. So the storage swaps its contents for those
    of a stand-in, which points to the same memory but neither owns it nor can be resized.
    """

    def __init__(self, storage: Any) -> None:
        self._storage, self._place, self.users = storage, _place_of(storage), 0
        self._owner = stand_in_for(storage)
        if self._owner is not None:
            storage._swap_data_ptr_(self._owner)

    def in_place(self) -> bool:
        return _place_of(self._storage) == self._place

    def release(self) -> None:
        owner, self._owner = self._owner, None
        if owner is not None and self.in_place():
            self._storage._swap_data_ptr_(owner)


def _place_of(storage: Any) -> tuple[int, int]:
    return storage.data_ptr(), storage.nbytes()


class Pins:
    def __init__(self, owners: list[Any]) -> None:
        self._exports: list[memoryview] = []  # a buffer refuses to close or resize while it has one
        self._storages: list[tuple[int, _StorageLock]] = []
        for owner in owners:
            if is_storage(owner):
                self._lock(owner)
            else:
                with contextlib.suppress(TypeError, ValueError):  # it is no buffer
                    self._exports.append(memoryview(owner))

    def _lock(self, storage: Any) -> None:
        with _guard:
            lock = _locks.get(key := storage._cdata)
            if lock is None or not lock.in_place():
                lock = _locks[key] = _StorageLock(storage)
            lock.users += 1
            self._storages.append((key, lock))

    def release(self) -> Exception | None:
        """Returns the call's error, if memory was replaced all the same."""
        self._exports.clear()
        in_place = True
        with _guard:
            while self._storages:
                key, lock = self._storages.pop()
                in_place &= lock.in_place()
                lock.users -= 1
                if not lock.users:
                    lock.release()
                    if _locks.get(key) is lock:
                        del _locks[key]
        if in_place:
            return None
        return RuntimeError(
            "a tensor's storage was resized or moved while a call used it, so the call's result is lost. Wait for a "
            "call to end before freeing, resizing or sharing its tensors."
        )

    __del__ = release  # for a call whose loop has closed


def pin(*operands: Any) -> Pins | None:
    """Each operand is an array, a list of them, or None. None if none of them needs it."""
    owners = []
    for operand in operands:
        for array in operand if type(operand) is list else () if operand is None else (operand,):
            if (owner := owner_of(array)) is not None:
                owners.append(owner)
    if len(owners) < _MANY:
        return Pins(owners) if owners else None
    with collector_paused():
        return Pins(owners)
