"""The lives of a group's NCCL communicators: every step that can block for ever has a way out."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from .._base import at_exit
from .._base.values import name_ranks
from ..backend import Context
from ..errors import DeviceError
from .device import Device

ENQUEUE_TIMEOUT = 1.0
BLAME_TIMEOUT = 0.5
TEARDOWN_TIMEOUT = 3.0

Pair: TypeAlias = tuple[int, int] | None  # a sender and a receiver, or None for the collectives
Call: TypeAlias = tuple[Any, ...]  # a communicator's method, then its arguments but for the stream


class Communicator:
    def __init__(self, device: Device, handle: Any, aborted: threading.Event) -> None:
        self._device, self._handle, self._aborted = device, handle, aborted
        self._turn = threading.Lock()  # NCCL allows one thread in a communicator at a time

    def enqueue(self, calls: Sequence[Call], stream: int) -> None:
        """Launch calls as one. Blocks while NCCL connects to a new peer."""
        self._inside(self._launch, calls, stream)

    def verify(self) -> None:
        """Raise if one of its connections has failed, of which a kernel gives no sign."""
        self._inside(self._handle.check_async_error)

    def _inside(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            with self._turn:
                _check(self._aborted)
                function(*arguments)
        except self._device.nccl.NcclError:
            # It may only echo a peer's death, which the engine is about to report under the right name.
            self._aborted.wait(BLAME_TIMEOUT)
            raise

    def _launch(self, calls: Sequence[Call], stream: int) -> None:
        nccl, grouped = self._device.nccl, len(calls) > 1
        if grouped:
            nccl.groupStart()
        try:
            for name, *arguments in calls:
                getattr(self._handle, name)(*arguments, stream)
        finally:
            if grouped:
                nccl.groupEnd()

    def abort(self) -> None:
        # If the turn does not come, its holder waits for a peer that will never call, and only aborting frees it.
        alone = self._turn.acquire(timeout=ENQUEUE_TIMEOUT)
        if alone:
            self._turn.release()  # nobody enters from now on
        with self._device.current:
            self._handle.abort()


class Communicators:
    """A group's communicators: one for collectives, and one for each sender and receiver, made when first needed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: dict[Pair, Communicator] = {}
        self._aborted = threading.Event()
        self._changed = threading.Condition()

    def get(self, device: Device, pair: Pair) -> Communicator:
        """Return a communicator, with `device` current. Making one blocks until the peers do too."""
        return self._made.get(pair) or self._create(device, pair)

    def _create(self, device: Device, pair: Pair) -> Communicator:
        context, nccl = self._context, device.nccl
        ranks = pair or range(context.size)
        index = ranks.index(context.rank)
        # Also the barrier before creation, which cannot be interrupted and so is entered only once all have come.
        own = [device.place(), None if index else nccl.get_unique_id()]
        places, ids = zip(*context.exchange(own, topic=f"nccl {pair or 'all'}", ranks=ranks), strict=True)
        refuse_shared_gpu(ranks, list(map(tuple, places)))
        failures: list[Exception] = []

        def create() -> None:
            try:
                with device.current:
                    made = Communicator(device, nccl.NcclCommunicator(len(ranks), ids[0], index), self._aborted)
            except Exception as error:
                self._aborted.wait(BLAME_TIMEOUT)
                with self._changed:
                    failures.append(error)
                    self._changed.notify_all()
                return
            with self._changed:
                if not self._aborted.is_set():
                    self._made[pair] = made
                    self._changed.notify_all()
                    return
            made.abort()

        _start(create)
        with self._changed:
            self._changed.wait_for(lambda: pair in self._made or failures or self._aborted.is_set())
            _check(self._aborted)
            if failures:
                raise DeviceError(
                    f"rank {context.rank} could not create an NCCL communicator on CUDA device {device.ordinal} "
                    f"({failures[0]}). Run with NCCL_DEBUG=WARN for NCCL's own account."
                )
            return self._made[pair]

    def verify(self, pair: Pair) -> None:
        if made := self._made.get(pair):
            made.verify()

    def abort(self) -> None:
        with self._changed:
            self._aborted.set()
            made, self._made = self._made, {}
            self._changed.notify_all()
        _together(each.abort for each in made.values())


def _check(aborted: threading.Event) -> None:
    if aborted.is_set():
        raise DeviceError("the group's NCCL communicators were aborted")


def refuse_shared_gpu(ranks: Sequence[int], places: list[tuple[str, ...]]) -> None:
    sharing: dict[tuple[str, ...], list[int]] = {}
    for rank, place in zip(ranks, places, strict=True):
        sharing.setdefault(place, []).append(rank)
    for (_, bus), users in sharing.items():
        if len(users) > 1:
            raise DeviceError(
                f"{name_ranks(sorted(users))} use the same GPU (PCI {bus}), and NCCL needs one for each rank. Give "
                "each its own with device= or CUDA_VISIBLE_DEVICES, or start fewer ranks per host."
            )


def _start(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name="aiocoll-nccl", daemon=True)
    thread.start()
    return thread


def _together(functions: Iterable[Callable[[], None]]) -> None:
    """Free communicators all at once, and not for ever: one can wait for another's stuck kernel, or for a peer."""
    _aborting.update(threads := list(map(_start, functions)))
    _join(threads)


def _join(threads: Iterable[threading.Thread]) -> None:
    deadline = time.monotonic() + TEARDOWN_TIMEOUT
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


_aborting: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
at_exit.last_of_all(lambda: _join(list(_aborting)))  # CUDA must not be unloaded under them
