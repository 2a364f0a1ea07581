"""Tells a program of a GPU call that fails after its `wait()` has returned, before it can read the output.

Such a program may make no further call before it saves its model. torch's NCCL backend ends the process. We raise the
error in the program's thread, wherever that is, as Ctrl-C would: so a program that catches it can carry on.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

from .._base.values import env
from ..errors import DeviceError, GroupError
from .errors import as_dist_error

_NO_TEARDOWN = "0", "2"  # of TORCH_NCCL_ASYNC_ERROR_HANDLING


class _Program:
    """The thread that last made a process group, and when it last heard of a failure."""

    def __init__(self) -> None:
        self.thread, self._lock = threading.main_thread(), threading.RLock()
        self._heard_at = 0.0
        self._interrupted: threading.Thread | None = None

    def interrupt(self, error: Exception, waited_at: float) -> None:
        with self._lock:
            if waited_at > self._heard_at:  # else it is already dealing with this failure, or with its cause
                self._heard_at = time.monotonic()
                self._interrupted = self.thread if self.thread.is_alive() else threading.main_thread()
                _raise_in(self._interrupted, ctypes.py_object(_class_that_makes(error)))

    def hear(self) -> None:
        with self._lock:
            self._heard_at = time.monotonic()
            if self._interrupted is not None:  # if that has yet to be raised, it would now hit the program's handler
                _raise_in(self._interrupted, None)
                self._interrupted = None


_program = _Program()


def interrupter() -> Callable[[Exception, float], None] | None:
    """Take this thread for the program's, and return what interrupts it, unless torch's own switch forbids that."""
    _program.thread = threading.current_thread()
    return None if env("TORCH_NCCL_ASYNC_ERROR_HANDLING") in _NO_TEARDOWN else _program.interrupt


def note_failure(error: Exception | None = None, *, through_future: bool = False) -> None:
    """Note that the program gets this error in the usual way or, with none, that it is giving up a group itself."""
    thread = threading.current_thread()
    is_autograds = isinstance(thread, threading._DummyThread)  # whose errors `backward()` raises
    is_programs = through_future or is_autograds or thread is _program.thread
    if is_programs and (error is None or isinstance(error, GroupError | DeviceError)):
        _program.hear()


def _class_that_makes(error: Exception) -> type:
    """Derive a class that gives this error with no arguments, since another thread can be sent only a class."""
    joint: Any = type(as_dist_error(error))

    def initialise(self: Exception) -> None:
        joint.__init__(self, error)
        self.add_note("It comes from an earlier call on a GPU, whose wait() had returned. That call's output is NaN.")

    return type(joint.__name__, (joint,), {"__init__": initialise, "__module__": joint.__module__})


def _raise_in(thread: threading.Thread, kind: Any) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), kind)
