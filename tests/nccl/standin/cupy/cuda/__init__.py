"""Devices, streams and events. A stream is a thread that runs what is launched on it, in order."""

import itertools
import os
import queue
import threading
import traceback
from types import SimpleNamespace

DEVICES = 4


class _Current(threading.local):
    device = 0

    def __init__(self):
        self.streams = []


_current, _streams, _events, _pointers = _Current(), {}, {}, itertools.count(16)


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else device
        self.pci_bus_id = f"0000:{self.id:02X}:00.0"

    def use(self):
        if self.id >= DEVICES:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        _current.device = self.id

    def __enter__(self):
        self._before = _current.device
        self.use()

    def __exit__(self, *error):
        _current.device = self._before


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.ptr, self._device, self._reached = next(_pointers), _current.device, None
        _events[self.ptr] = self

    def record(self, stream):
        assert stream.device_id in (-1, self._device), "an event on another device's stream"
        self._reached = threading.Event()
        stream.launch_host_func(threading.Event.set, self._reached)

    def synchronize(self):
        self._reached.wait()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_pointers), _current.device)
        self.pool, self._queue = [], queue.SimpleQueue()
        self._follows_null = not (null or non_blocking)
        _streams[self.ptr] = self
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        try:
            while True:
                (lambda function, argument: function(argument))(*self._queue.get())
        except BaseException:
            traceback.print_exc()
            os._exit(70)

    def launch_host_func(self, callback, arg):
        if self._follows_null:
            Stream.null.launch_host_func(threading.Event.set, reached := threading.Event())
            self._queue.put((threading.Event.wait, reached))
        self._queue.put((callback, arg))

    def wait_event(self, event):
        self.launch_host_func(threading.Event.wait, event._reached)

    def synchronize(self):
        self.launch_host_func(threading.Event.set, reached := threading.Event())
        reached.wait()

    def __enter__(self):
        assert self.device_id in (-1, _current.device), "a stream of another device"
        _current.streams.append(self)
        return self

    def __exit__(self, *error):
        _current.streams.pop()


Stream.null = _streams[1] = Stream(null=True)


def get_current_stream():
    return _current.streams[-1] if _current.streams else Stream.null


def launch(function, *arguments, stream=None):
    (get_current_stream() if stream is None else _streams[stream]).launch_host_func(lambda a: function(*a), arguments)


runtime = SimpleNamespace(
    getDeviceCount=lambda: DEVICES,
    getDevice=lambda: _current.device,
    setDevice=lambda device: Device(device).use(),
    eventRecord=lambda event, stream: _events[event].record(_streams[stream]),
    pointerGetAttributes=lambda address: SimpleNamespace(device=_current.device),
)
