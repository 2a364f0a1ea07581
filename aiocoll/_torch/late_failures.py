"""Tells a program of a GPU call that fails after its `wait()` has returned, before it can keep the output.

Such a program may make no further call before it saves its model. torch's NCCL backend ends the process. We raise the
error in the program's thread, wherever that is, so that one which catches it can carry on. As any `except` may swallow
it there, `torch.save` asks too.
"""

import ctypes
import functools
import os
import threading
import time
import weakref
from typing import Any

import torch

from .._api.detached import DetachedCalls
from .._base.values import env
from ..errors import DeviceError, GroupError
from .errors import as_dist_error

_NO_TEARDOWN = "0", "2"  # of TORCH_NCCL_ASYNC_ERROR_HANDLING
_NOTE = "It comes from an earlier call on a GPU, whose wait() had returned. That call's output is NaN."

_lock = threading.RLock()
_heard_at: "weakref.WeakKeyDictionary[threading.Thread, float]" = weakref.WeakKeyDictionary()  # of any failure
_interrupted: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_watched: "weakref.WeakValueDictionary[int, LateFailures]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_watched.clear)


class LateFailures:
    """Reports those of one process group to `thread`, from `watch` until `stop`."""

    def __init__(self, calls: DetachedCalls, thread: threading.Thread) -> None:
        self._calls, self.thread = calls, thread
        self._error: Exception | None = None

    def watch(self) -> None:
        """Begin, unless torch's own switch is off."""
        if env("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in _NO_TEARDOWN:
            _watched[id(self)], self._calls.on_spoiled = self, self._interrupt

    def stop(self) -> None:
        """End, since the program has given up the group."""
        _watched.pop(id(self), None)
        self._calls.on_spoiled = None

    def note_raised(self, error: Exception, *, through_future: bool = False) -> None:
        """Note that the program gets an error in the usual way, and so needs no other."""
        current = threading.current_thread()
        is_autograds = isinstance(current, threading._DummyThread)  # whose errors `backward()` raises
        if isinstance(error, GroupError | DeviceError) and (through_future or is_autograds or current is self._target):
            with _lock:
                _heard_at[self._target] = time.monotonic()
                if self._target in _interrupted:  # if that has yet to be raised, it would hit the program's handler
                    _raise_in(self._target, None)
                    _interrupted.discard(self._target)

    def confirm(self) -> None:
        """Wait for the calls whose `wait()` has returned, and raise if any has failed."""
        self._calls.finish_followed()
        if self._error is not None:
            error = _class_that_makes(self._error)()
            error.add_note(
                "torch.save() refuses until that call's process group has been destroyed, aborted or shrunk."
            )
            raise error

    @property
    def _target(self) -> threading.Thread:
        return self.thread if self.thread.is_alive() else threading.main_thread()

    def _interrupt(self, error: Exception, waited_at: float) -> None:
        with _lock:
            self._error, target = error, self._target
            # Otherwise it is already dealing with this failure, or with its cause.
            if id(self) in _watched and waited_at > _heard_at.get(target, 0.0):
                _heard_at[target] = time.monotonic()
                _interrupted.add(target)
                _raise_in(target, ctypes.py_object(_class_that_makes(error)))


def guard_saving() -> None:
    """Have `torch.save` confirm the calls before it opens, and so empties, its file."""
    serialization: Any = torch.serialization
    usual = serialization._open_zipfile_writer

    @functools.wraps(usual)
    def open_writer(*args: Any, **options: Any) -> Any:
        for reference in _watched.valuerefs():
            if failures := reference():
                failures.confirm()
        return usual(*args, **options)

    serialization._open_zipfile_writer = open_writer


def _class_that_makes(error: Exception) -> type[Exception]:
    """Derive a class that gives this error with no arguments, since another thread can be sent only a class."""
    joint: Any = type(as_dist_error(error))

    def initialise(self: Exception) -> None:
        joint.__init__(self, error)
        self.add_note(_NOTE)

    return type(joint.__name__, (joint,), {"__init__": initialise, "__module__": joint.__module__})


def _raise_in(thread: threading.Thread, kind: Any) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), kind)
