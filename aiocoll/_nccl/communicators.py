"""The lives of a group's NCCL communicators: every step that can block for ever has a way out."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._values import name_ranks
from ..backend import Context
from ..errors import DeviceError
from .device import Device

ENQUEUE_PATIENCE = 1.0
BLAME_PATIENCE = 0.5
TEARDOWN_PATIENCE = 3.0


class Communicator:
    def __init__(self, device: Device, handle: Any, aborted: threading.Event) -> None:
        self._device, self._handle, self._aborted = device, handle, aborted
        self._turn = threading.Lock()  # NCCL allows one thread in a communicator at a time

    @contextlib.contextmanager
    def _entered(self) -> Iterator[Any]:
        try:
            with self._turn:
                _check(self._aborted)
                yield self._handle
        except self._device.nccl.NcclError:
            # It may only echo a peer's death, which the engine is about to report under the right name.
            self._aborted.wait(BLAME_PATIENCE)
            raise

    def enqueue(self, calls: Sequence[tuple[Any, ...]]) -> None:
        """Launch calls as one, each a method's name and its arguments. Blocks while NCCL connects to a new peer."""
        nccl, stream = self._device.nccl, self._device.stream
        with self._entered() as handle:
            nccl.groupStart()
            try:
                for name, *arguments in calls:
                    getattr(handle, name)(*arguments, stream)
            finally:
                nccl.groupEnd()

    def verify(self) -> None:
        """A kernel that was aborted, or lost its peer, ends just as one that succeeded does."""
        with self._entered() as handle:
            handle.check_async_error()

    def abort(self) -> None:
        # If the turn does not come, its holder waits for a peer that will never call, and only aborting frees it.
        alone = self._turn.acquire(timeout=ENQUEUE_PATIENCE)
        if alone:
            self._turn.release()  # nobody enters from now on
        self._device.use()
        self._handle.abort()

    def destroy(self) -> None:
        self._device.use()
        self._handle.destroy()


class Communicators:
    """One for the collectives, and one for each sender and receiver, each made when first needed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: dict[tuple[int, int] | None, Communicator] = {}
        self._aborted = threading.Event()
        self._changed = threading.Condition()

    def get(self, device: Device, pair: tuple[int, int] | None) -> Communicator:
        """Each is asked for by one thread only."""
        return self._made.get(pair) or self._create(device, pair)

    def _create(self, device: Device, pair: tuple[int, int] | None) -> Communicator:
        context, nccl = self._context, device.nccl
        ranks = pair or range(context.size)
        index = ranks.index(context.rank)
        device.use()
        # Also the barrier before creation, which cannot be interrupted and so is entered only once all have come.
        card = [device.place(), None if index else nccl.get_unique_id()]
        cards = context.exchange(card, topic=f"nccl {pair or 'all'}", ranks=ranks)
        _refuse_shared_gpu(ranks, [tuple(place) for place, _ in cards])
        failures: list[Exception] = []

        def create() -> None:
            try:
                device.use()
                made = Communicator(device, nccl.NcclCommunicator(len(ranks), cards[0][1], index), self._aborted)
            except Exception as error:
                self._aborted.wait(BLAME_PATIENCE)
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

    def verify(self, pair: tuple[int, int] | None) -> None:
        if made := self._made.get(pair):
            made.verify()
        _check(self._aborted)

    def abort(self) -> None:
        _together(each.abort for each in self._retire())

    def close(self) -> None:
        # Not abort: what this rank has sent may still be on its way out.
        _together(each.destroy for each in self._retire())

    def _retire(self) -> list[Communicator]:
        with self._changed:
            self._aborted.set()
            made, self._made = self._made, {}
            self._changed.notify_all()
        return list(made.values())


def _check(aborted: threading.Event) -> None:
    if aborted.is_set():
        raise DeviceError("the group's NCCL communicators were aborted")


def _refuse_shared_gpu(ranks: Sequence[int], places: list[tuple[str, ...]]) -> None:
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
    """Freeing one communicator can wait for another's stuck kernel, or for a peer: so at once, and not for ever."""
    deadline = time.monotonic() + TEARDOWN_PATIENCE
    for thread in list(map(_start, functions)):
        thread.join(max(0.0, deadline - time.monotonic()))
