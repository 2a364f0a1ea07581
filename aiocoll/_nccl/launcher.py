"""The one thread that launches on a GPU, for all groups and messages, and notices when kernels end.

NCCL deadlocks if the kernels of two ranks' communicators start in different orders. Operations reach this thread in an
order that all ranks share (see launch_order.h), and it has each wait on the GPU for the one before. It may block in a
launch: the peers come to that one too. While it has nothing to launch, a caller whose call is next and has a recording
does all this itself, as _engine/python/py_backend.h says. That reads and writes the public attributes here.
"""

import collections
import threading
import weakref

from .. import _engine
from .._base import at_exit
from .._model.cuda import address_of, ignore_captures, on_device
from .environment import orders_launches
from .operation import GpuOperation, Pipeline

# A launch blocks once the driver's queue is full, and a communicator cannot be aborted with a thread inside it.
MOST_IN_FLIGHT = 64
LAUNCHES_BETWEEN_LOOKS = 16
STOP_TIMEOUT = 1.0  # it may be stuck in NCCL
ERROR_CHECK = 0.25  # NCCL does not end a kernel whose link has failed, so it must be asked


class Launcher:
    """Launches for all the groups on one device, and ends with the last of them."""

    def __init__(self, ordinal: int) -> None:
        self.queue, self._ordinal = _engine.BackendQueue(), ordinal
        self.query, self.exchange_capture_mode = map(address_of, ("cuEventQuery", "cuThreadExchangeStreamCaptureMode"))
        self.ranks: set[tuple[str, int]] = set()  # that use it, each with its group's id
        self._waiting: collections.deque[tuple[weakref.ref[GpuOperation], int]] = collections.deque()
        self.busy: dict[Pipeline, None] = {}
        self.chains, self.latest = not orders_launches(), list[int]()  # the events of the last pipeline to launch
        self._thread = threading.Thread(target=self._serve, name="aiocoll-launcher", daemon=True)
        self._stopping = False
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        if self._thread.is_alive():  # which it is not in a forked child
            self.queue.interrupt()
            self._thread.join(STOP_TIMEOUT)

    def _serve(self) -> None:
        with on_device(self._ordinal):
            ignore_captures()
            while True:
                self._waiting += self.queue.take(0)
                if self._stopping:
                    return
                more = self._launch_some()
                self._watch(0.0 if more else ERROR_CHECK if self.busy else 3600.0)

    def _watch(self, seconds: float) -> None:
        busy = list(self.busy)
        progress = self.queue.watch(self.query, [pipeline.events for pipeline in busy], seconds, not self._waiting)
        for pipeline, (finished, error) in zip(busy, progress, strict=True):
            pipeline.advance(finished, error)
            if not pipeline.events:
                del self.busy[pipeline]

    def _launch_some(self) -> bool:
        """Launch a few operations, and return whether more could be launched now."""
        for _ in range(LAUNCHES_BETWEEN_LOOKS):
            if not self._waiting:
                return False
            reference, op_id = self._waiting[0]
            if (operation := reference()) is not None:  # or its group broke, and has let it go
                pipeline, events = operation.pipeline, operation.pipeline.events
                if (in_flight := len(events)) >= MOST_IN_FLIGHT:
                    return False
                pipeline.launch(operation, op_id, () if self.latest is events else self.latest[-1:])
                if len(events) > in_flight:
                    self.busy[pipeline], self.latest = None, events if self.chains else []
            self._waiting.popleft()
        return True


_launchers: dict[int, Launcher] = {}
_lock = threading.Lock()


def join_launcher(ordinal: int, group_id: str, rank: int) -> Launcher:
    with _lock:
        launcher = _launchers.get(ordinal) or _launchers.setdefault(ordinal, Launcher(ordinal))
        launcher.ranks.add((group_id, rank))
        return launcher


def leave_launcher(ordinal: int, group_id: str, rank: int) -> None:
    with _lock:
        launcher = _launchers[ordinal]
        launcher.ranks.remove((group_id, rank))
        if not launcher.ranks:
            _launchers.pop(ordinal).stop()


def _stop_at_exit() -> None:
    """Stop the launchers of groups that did not close in time, which would poll CUDA while it is unloaded."""
    for launcher in list(_launchers.values()):
        launcher.stop()


at_exit.last_of_all(_stop_at_exit)
