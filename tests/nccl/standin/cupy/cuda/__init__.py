"""Devices, streams and events. A stream is a thread that runs what is launched on it, in order."""

import contextlib
import ctypes
import functools
import itertools
import os
import queue
import sys
import threading
import traceback
import weakref
from types import SimpleNamespace

from .. import _rules

_visible = [0, 1, 2, 3]  # the machine's GPU behind each ordinal. Tests confine a process by shortening it.
_buses = [0, 1, 2, 3]  # of each GPU. Tests make partitions of one by repeating a number.
_failure = 0  # for tests: the error that every event reports, as after a kernel has crashed


class _Current(threading.local):
    device, allocator = 0, None

    def __init__(self):
        self.streams, self.pushed = [], []


_current, _pointers, _bare_events = _Current(), itertools.count(16), []
_streams, _events = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()


def _in_context():
    """As in CUDA's runtime, using the current device opens a context there."""
    _rules.open_context(_current.device)
    return _current.device


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else device

    @property
    def pci_bus_id(self):
        return f"0000:{_buses[_visible[self.id]]:02X}:00.0"

    def use(self):
        if self.id >= len(_visible):
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        _current.device = self.id
        _in_context()

    def __enter__(self):
        self._before = Device()
        self.use()

    def __exit__(self, *error):
        self._before.use()


class _Owned:
    """Its destructor calls CUDA's runtime, in whichever thread drops it."""

    def __del__(self, is_finalizing=sys.is_finalizing):
        if not is_finalizing():
            _in_context()


class _Point:
    """A place in a stream."""

    def __init__(self, stream):
        self.reached, self.clock = threading.Event(), stream._history.now()
        stream.launch_host_func(threading.Event.set, self.reached)

    def query(self):
        if done := self.reached.is_set():
            _rules.observe(self.clock)
        return done

    def wait(self):
        self.reached.wait()
        self.query()


class Event(_Owned):
    def __init__(self, block=False, disable_timing=False):
        self.ptr, self._device, self._point = next(_pointers), _in_context(), None
        _events[self.ptr] = self

    def record(self, stream):
        device = _in_context() if stream.device_id < 0 else stream.device_id
        assert stream._graph is None, "events in a capture are not modelled"
        assert device == self._device, "an event on another device's stream"
        self._point = _Point(stream)

    @property
    def done(self):
        return self._point.query()

    def synchronize(self):
        self._point.wait()


class Graph:
    """Only of one stream. Each step is a function that launches on the stream which it is given."""

    def __init__(self):
        self._steps = []

    def launch(self, stream):
        for step in self._steps:
            step(stream.ptr)


class Stream(_Owned):
    _graph = None  # while it is being captured

    def __init__(self, null=False, non_blocking=False, priority=0):
        self.ptr, self.device_id = (0, -1) if null else (next(_pointers), _in_context())
        assert null or non_blocking, "how other streams wait for the default one is not modelled"
        self._pool, self._queue, self._history = [], queue.SimpleQueue(), _rules.History()
        self._counts, self._lock = SimpleNamespace(launched=0, finished=0), threading.Lock()
        _streams[self.ptr] = self
        threading.Thread(target=self._run, args=(self._queue, self._counts), daemon=True).start()

    @staticmethod
    def _run(kernels, counts):
        try:
            while True:
                (lambda function, argument: function(argument))(*kernels.get())
                counts.finished += 1
        except BaseException:
            traceback.print_exc()
            os._exit(_rules.STATUS)

    def launch_host_func(self, callback, arg):
        with self._lock:
            self._counts.launched += 1
            self._queue.put((callback, arg))

    @classmethod
    def from_external(cls, obj):
        return _streams[obj.__cuda_stream__()[1]]

    def begin_capture(self):
        self._graph = Graph()

    def end_capture(self):
        return vars(self).pop("_graph")

    def wait_event(self, event):
        point = event._point
        self._history.wait_for(point.clock)
        self.launch_host_func(threading.Event.wait, point.reached)

    @property
    def done(self):
        clock = self._history.now()
        if done := self._counts.finished == self._counts.launched:
            _rules.observe(clock)
        return done

    def synchronize(self):
        _Point(self).wait()

    def __enter__(self):
        assert self.device_id in (-1, _current.device), "a stream of another device"
        _current.streams.append(self)
        return self

    def __exit__(self, *error):
        _current.streams.pop()


Stream.null = _streams[1] = Stream(null=True)


def get_current_stream(device_id=-1):
    return _current.streams[-1] if _current.streams else Stream.null


class MemoryPool:
    def __init__(self):
        self._blocks = []

    def malloc(self, host):
        self._blocks.append(host)


@contextlib.contextmanager
def using_allocator(allocator):
    _current.allocator = allocator
    try:
        yield
    finally:
        del _current.allocator


def alloc_pinned_memory(size):
    _in_context()
    memory = (ctypes.c_uint8 * size)()
    memory.ptr = ctypes.addressof(memory)
    return memory


def _launch(kernel, reads, writes, stream=None):
    """`reads` and `writes` are ranges of addresses."""
    _in_context()
    stream = get_current_stream() if stream is None else _streams[stream]
    if stream._graph is not None:
        return stream._graph._steps.append(functools.partial(_launch, kernel, reads, writes))
    stream._history.use(reads, writes)
    stream.launch_host_func(lambda _: kernel(), None)
    return stream._history


def _create_event(flags):
    _bare_events.append(event := Event())
    return event.ptr


driver = SimpleNamespace(ctxGetCurrent=lambda: _current.device + 1 if _current.device in _rules.contexts else 0)
runtime = SimpleNamespace(
    streamIsCapturing=lambda stream: _streams[stream]._graph is not None,
    eventDisableTiming=2,
    eventCreateWithFlags=_create_event,
    getDeviceCount=lambda: len(_visible),
    getDevice=lambda: _current.device,
    setDevice=lambda device: Device(device).use(),
    eventRecord=lambda event, stream: _events[event].record(_streams[stream]),
    streamWaitEvent=lambda stream, event: _streams[stream].wait_event(_events[event]),
    pointerGetAttributes=lambda address: SimpleNamespace(device=_in_context()),
)
