"""The lives of a group's NCCL communicators.

A step in which NCCL waits for a peer cannot be interrupted, since aborting frees what the waiting thread uses. So each
such step runs on a thread that can be left behind, and touches none of the caller's arrays.
"""

import collections
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Final, Literal, TypeAlias

from .._base import at_exit
from .._base.values import env, name_ranks
from .._model.cuda import ignore_captures, is_pending
from ..backend import Context
from ..errors import DeviceError
from .device import Device, Place
from .environment import connect_at_creation

BLAME_TIMEOUT = 0.5
TEARDOWN_TIMEOUT = 3.0
DRAIN_CHECK = 0.002

# A sender and a receiver; or None for the collectives, or GRAPHS for those that are captured.
Pair: TypeAlias = tuple[int, int] | Literal["graphs"] | None
GRAPHS: Final = "graphs"
Call: TypeAlias = tuple[Any, ...]  # a communicator's method, then its arguments but for the stream
Route: TypeAlias = tuple[str, int]  # "send" or "recv", and the peer


class _Fate:
    """Whether a group's communicators have been aborted, and the waits that end when they are."""

    def __init__(self) -> None:
        self.aborted = False
        self.changed = threading.Condition()

    def check(self) -> None:
        if self.aborted:
            raise DeviceError("the group's NCCL communicators were aborted")

    def pause(self, seconds: float | None) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.aborted, seconds)

    def run_apart(self, device: Device, step: Callable[[], object]) -> None:
        """Run a step on a thread of its own, and wait for it or for the abort."""
        outcomes: list[Exception | None] = []

        def run() -> None:
            outcome = None
            try:
                with device.current:
                    ignore_captures()
                    step()
            except Exception as error:
                outcome = error
            with self.changed:
                outcomes.append(outcome)
                self.changed.notify_all()

        _start(run)
        with self.changed:
            self.changed.wait_for(lambda: outcomes or self.aborted)
        self.check()
        if error := outcomes.pop():
            raise error


class Communicator:
    def __init__(self, device: Device, handle: Any, fate: _Fate, places: Sequence[Place]) -> None:
        self._device, self.handle, self._fate = device, handle, fate
        self.turn = threading.Lock()  # NCCL allows one thread in a communicator at a time
        self._routes: set[Route] = set()  # that are connected
        self._is_connecting = False
        self.used_by_graphs: list[Any] = []  # memory, to be freed after the last graph that has its calls
        self._has_peers = len(places) > 1
        self.may_permute_blocks = len(places) > 2 and not _in_bus_order(places)

    def enqueue(self, calls: Sequence[Call], stream: int) -> None:
        """Launch calls as one. The routes of its messages must be connected."""
        self.inside(self._launch, calls, stream)

    def connect(self, routes: Collection[Route], stream: int, in_flight: Sequence[int]) -> None:
        """Pass a byte along each route that is new, since NCCL's first message there waits for the peer."""
        if self._routes.issuperset(routes):
            return
        new = sorted(set(routes) - self._routes)
        # With a thread inside, a kernel that waits for a lost peer could never be aborted.
        while in_flight and is_pending(in_flight[-1]):
            self._fate.pause(DRAIN_CHECK)
            self._fate.check()
        scratch, byte = self._device.cupy.empty(len(new), "uint8"), self._device.nccl.NCCL_UINT8

        def pass_bytes() -> None:
            self.enqueue([(way, scratch.data.ptr + at, 1, byte, peer) for at, (way, peer) in enumerate(new)], stream)

        self._is_connecting = True
        self._fate.run_apart(self._device, pass_bytes)
        self._is_connecting = False
        self._routes.update(new)

    def verify(self) -> None:
        """Raise if one of its connections has failed, of which a kernel gives no sign."""
        self.inside(self.handle.check_async_error)

    def inside(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a function that uses its `handle`."""
        try:
            with self.turn:
                self._fate.check()
                function(*arguments)
        except self._device.nccl.NcclError:
            # It may only echo a peer's death, which the engine is about to report under the right name.
            self._fate.pause(BLAME_TIMEOUT)
            raise

    def _launch(self, calls: Sequence[Call], stream: int) -> None:
        nccl, grouped = self._device.nccl, len(calls) > 1
        if grouped:
            nccl.groupStart()
        try:
            for name, *arguments in calls:
                getattr(self.handle, name)(*arguments, stream)
        finally:
            if grouped:
                nccl.groupEnd()

    def abort(self) -> None:
        """End its kernels once no thread is inside, which may be never. It returns only when its graphs have gone."""
        with self.turn, self._device.current:
            ignore_captures()
            self.handle.abort()
            if not self._has_peers:  # NCCL has then captured plain copies, and waited for nothing
                _never_freed.extend(self.used_by_graphs)
            self.used_by_graphs.clear()

    @property
    def is_left_behind(self) -> bool:
        """Whether a thread that connects it is still inside."""
        return self._is_connecting and self.turn.locked()


class Communicators:
    """A group's communicators: for collectives, for graphs, and for each sender and receiver, made when needed."""

    def __init__(self, context: Context, newcomers: Collection[int]) -> None:
        self._context, self._newcomers, self._fate = context, newcomers, _Fate()
        self._made: dict[Pair, Communicator] = {}
        self.left_behind: set[Pair] = set()  # at the abort, with a thread inside that may yet launch

    def get(self, device: Device, pair: Pair) -> Communicator:
        """Return a communicator, with `device` current. Making one blocks until the peers do too."""
        return self._made.get(pair) or self._create(device, pair)

    def _create(self, device: Device, pair: Pair) -> Communicator:
        context, nccl, fate = self._context, device.nccl, self._fate
        ranks = pair if isinstance(pair, tuple) else range(context.size)
        index = ranks.index(context.rank)
        connect_at_creation()
        # Also the barrier before creation, which cannot be interrupted and so is entered only once all have come.
        own = [list(device.place()), None if index else nccl.get_unique_id()]
        heard = context.exchange(own, topic=f"nccl {pair or 'all'}", ranks=ranks)
        places, unique_id = [Place(*place) for place, _ in heard], heard[0][1]
        self._check_places(dict(zip(ranks, places, strict=True)))

        def create() -> None:
            try:
                made = Communicator(device, nccl.NcclCommunicator(len(ranks), unique_id, index), fate, places)
            except Exception as error:
                fate.pause(BLAME_TIMEOUT)
                raise DeviceError(
                    f"rank {context.rank} could not create an NCCL communicator on CUDA device {device.ordinal} "
                    f"({error}). {_advice(device, places[index], places)}"
                ) from None
            with fate.changed:
                if not fate.aborted:
                    self._made[pair] = made
                    return
            made.abort()

        fate.run_apart(device, create)
        with fate.changed:
            fate.check()
            return self._made[pair]

    def _check_places(self, places: Mapping[int, Place]) -> None:
        """Refuse ranks that share a GPU. If newcomers are the cause, only they get `DeviceError`: the job goes on."""
        refuse_shared_gpu({rank: place for rank, place in places.items() if rank not in self._newcomers})
        if (own := self._context.rank) in self._newcomers:
            refuse_shared_gpu({rank: place for rank, place in places.items() if place == places[own]})
        if len(set(places.values())) < len(places):
            self._fate.pause(None)  # until one of them breaks the group
            self._fate.check()

    def verify(self, pair: Pair) -> None:
        if made := self._made.get(pair):
            made.verify()

    def abort(self) -> None:
        """Abort all at once, and wait only so long: one can wait for another's stuck kernel, or for a peer."""
        with self._fate.changed:
            self._fate.aborted = True
            made, self._made = self._made, {}
            self._fate.changed.notify_all()
        self.left_behind.update(pair for pair, each in made.items() if each.is_left_behind)
        threads = {pair: _start(each.abort) for pair, each in made.items()}
        ending = {pair: thread for pair, thread in threads.items() if pair not in self.left_behind}
        _aborting.update(ending.values())
        # That of the graphs ends only once they have gone, which may be as the program ends. So only the exit waits.
        _join(thread for pair, thread in ending.items() if pair != GRAPHS)


def refuse_shared_gpu(places: Mapping[int, Place]) -> None:
    sharing = collections.defaultdict(list)
    for rank, place in places.items():
        sharing[place].append(rank)
    for place, users in sharing.items():
        if len(users) > 1:
            raise DeviceError(
                f"{name_ranks(sorted(users))} use the same GPU (PCI {place.bus}, UUID {place.uuid}), and NCCL needs "
                "one for each rank. Give each its own, by group.local_rank or by device=, or start fewer per host."
            )


def _in_bus_order(places: Sequence[Place]) -> bool:
    """Whether each host's ranks are together, and in the order of their GPUs.

    In any other order, NCCL's NVLS algorithm mixes up the blocks of allGather and reduceScatter (NVIDIA/nccl, 1906).
    """
    hosts: dict[str, int] = {}
    order = [(hosts.setdefault(place.host, len(hosts)), place.bus) for place in places]
    return order == sorted(order)


def _advice(device: Device, own: Place, places: Sequence[Place]) -> str:
    if env("SLURM_JOB_ID") and device.sees_only_this and sum(place.host == own.host for place in places) > 1:
        return (
            "Slurm seems to hide its host's other GPUs from this task, and NCCL needs them: in place of "
            "--gpus-per-task, give srun --gpus-per-node, and no --gpu-bind."
        )
    return "Run with NCCL_DEBUG=WARN for NCCL's own account."


def _start(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name="aiocoll-nccl", daemon=True)
    thread.start()
    return thread


def _join(threads: Iterable[threading.Thread]) -> None:
    deadline = time.monotonic() + TEARDOWN_TIMEOUT
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


_never_freed: list[Any] = []
_aborting: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
at_exit.last_of_all(lambda: _join(list(_aborting)))  # CUDA must not be unloaded under them
