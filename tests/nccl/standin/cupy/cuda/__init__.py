"""Devices, streams and events. A stream is a thread that runs what is launched on it, in order."""

import itertools
import os
import queue
import threading
import traceback
from types import SimpleNamespace

import numpy as np

from .. import _rules

_DEVICES = 4
_failure = 0  # for tests: the error that every event reports, as after a kernel has crashed


class _Current(threading.local):
    device = 0

    def __init__(self):
        self.streams, self.pushed = [], []


_current, _streams, _events, _pointers = _Current(), {}, {}, itertools.count(16)


def _in_context():
    """As in CUDA's runtime, using the current device opens a context there."""
    _rules.open_context(_current.device)
    return _current.device


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else device
        self.pci_bus_id = f"0000:{self.id:02X}:00.0"

    def use(self):
        if self.id >= _DEVICES:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        _current.device = self.id
        _in_context()

    def __enter__(self):
        self._before = Device()
        self.use()

    def __exit__(self, *error):
        self._before.use()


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


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.ptr, self._device, self._point = next(_pointers), _in_context(), None
        _events[self.ptr] = self

    def record(self, stream):
        device = _in_context() if stream.device_id < 0 else stream.device_id
        assert device == self._device, "an event on another device's stream"
        self._point = _Point(stream)

    @property
    def done(self):
        return self._point.query()

    def synchronize(self):
        self._point.wait()


class Stream:
    def __init__(self, null=False, non_blocking=False, priority=0):
        self.ptr, self.device_id = (0, -1) if null else (next(_pointers), _in_context())
        assert null or non_blocking, "how other streams wait for the default one is not modelled"
        self._pool, self._queue, self._history = [], queue.SimpleQueue(), _rules.History()
        self._launched = self._finished = 0
        self._lock = threading.Lock()
        _streams[self.ptr] = self
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        try:
            while True:
                (lambda function, argument: function(argument))(*self._queue.get())
                self._finished += 1
        except BaseException:
            traceback.print_exc()
            os._exit(_rules.STATUS)

    def launch_host_func(self, callback, arg):
        with self._lock:
            self._launched += 1
            self._queue.put((callback, arg))

    def wait_event(self, event):
        point = event._point
        self._history.wait_for(point.clock)
        self.launch_host_func(threading.Event.wait, point.reached)

    @property
    def done(self):
        clock = self._history.now()
        if done := self._finished == self._launched:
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


def alloc_pinned_memory(size):
    host = np.empty(size, np.uint8)
    return SimpleNamespace(ptr=host.ctypes.data, _host=host)


def _launch(kernel, reads, writes, stream=None):
    """`reads` and `writes` are ranges of addresses."""
    _in_context()
    stream = get_current_stream() if stream is None else _streams[stream]
    stream._history.use(reads, writes)
    stream.launch_host_func(lambda _: kernel(), None)


runtime = SimpleNamespace(
    getDeviceCount=lambda: _DEVICES,
    getDevice=lambda: _current.device,
    setDevice=lambda device: Device(device).use(),
    eventRecord=lambda event, stream: _events[event].record(_streams[stream]),
    streamWaitEvent=lambda stream, event: _streams[stream].wait_event(_events[event]),
    pointerGetAttributes=lambda address: SimpleNamespace(device=_in_context()),
)
