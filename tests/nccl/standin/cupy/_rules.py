"""What CUDA and NCCL forbid but rarely punish at once. Breaking a rule ends the process, and so fails its test.

STANDIN_LENIENT=1 turns the rules off, for benchmarks.
"""

import contextlib
import os
import sys
import threading
import traceback

from numpy.lib.array_utils import byte_bounds

STATUS = 70
strict = not os.environ.get("STANDIN_LENIENT")

contexts, many_devices = set(), False  # a test that means to use several devices says so
_launchers = {}
_lock = threading.RLock()
_histories, _known = [], {}  # the second: how far the host has seen each stream get


def forbid(what):
    if strict:
        traceback.print_stack(limit=12)
        print(f"forbidden: {what}", file=sys.stderr, flush=True)
        os._exit(STATUS)


def open_context(device):
    contexts.add(device)
    if len(contexts) > 1 and not many_devices:
        forbid(f"a context on another device: {sorted(contexts)}")


@contextlib.contextmanager
def launching_nccl(device):
    if (other := _launchers.setdefault(device, thread := threading.current_thread())) is not thread:
        forbid(f"launches from two threads at once on device {device}: {other.name} and {thread.name}")
    try:
        yield
    finally:
        _launchers.pop(device, None)


def require_order(history, earlier, tick):
    """NCCL's kernels wait for their peers on the GPU, so two that may start in either order may deadlock."""
    with _lock:
        if max(history.clock.get(earlier, 0), _known.get(earlier, 0)) < tick:
            forbid("kernels of two communicators in no order")


def extent(host):
    return byte_bounds(host) if host.size else (0, 0)


def _overlap(a, b):
    return max(a[0], b[0]) < min(a[1], b[1])


def _merge(clock, other):
    clock.update({history: tick for history, tick in other.items() if tick > clock.get(history, 0)})


def observe(clock):
    """The host has seen that all this has finished."""
    with _lock:
        _merge(_known, clock)


def allocate(host):
    """What was done to earlier memory at these addresses no longer counts."""
    with _lock:
        for history in _histories if strict else ():
            history.uses = [use for use in history.uses if not _overlap(use[1], extent(host))]


class History:
    """Of one stream: a vector clock of all that it has waited for, and the memory that its kernels use."""

    def __init__(self):
        self.clock, self.uses = {self: 0}, []
        with _lock:
            _histories.append(self)

    def now(self):
        with _lock:
            return dict(self.clock)

    def wait_for(self, clock):
        with _lock:
            _merge(self.clock, clock)

    def use(self, reads, writes):
        if not strict:
            return
        with _lock:
            _merge(self.clock, _known)
            self.clock[self] += 1
            mine = [
                (self.clock[self], span, written)
                for spans, written in ((reads, False), (writes, True))
                for span in spans
            ]
            for other in _histories:
                other.uses = [use for use in other.uses if use[0] > _known.get(other, 0)]
                unordered = [use for use in other.uses if use[0] > self.clock.get(other, 0)]
                if any(_overlap(a[1], b[1]) and (a[2] or b[2]) for a in unordered for b in mine):
                    forbid("memory is used on a stream that has not waited for its last use on another")
            self.uses += mine
