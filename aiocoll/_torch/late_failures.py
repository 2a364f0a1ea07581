"""Tells a program of a GPU call that fails after its `wait()` has returned, before it can keep the output.

Such a program may make no further call before it saves its model. torch's NCCL backend ends the process. We raise the
error in the program's thread, at whatever line, so that one which catches it can carry on. As any `except` may swallow
it there, `torch.save` asks too.
"""

import ctypes
import math
import os
import sys
import threading
import time
import weakref
from typing import Any, NamedTuple

from .._api.detached import DetachedCalls
from .._base.values import env
from ..errors import DeviceError, GroupError
from .errors import as_dist_error

_NO_TEARDOWN = "0", "2"  # of TORCH_NCCL_ASYNC_ERROR_HANDLING
_NOTE = "It comes from a GPU call whose wait() had returned. Its output is NaN, and so is what was made of it."
_DELIVERY_TIMEOUT = 1.0  # for a thread that waited for the GPU to wake

_lock = threading.RLock()
# By thread: when it last heard of any failure, and an event that is set once the error last sent to it has been raised.
_heard_at = weakref.WeakKeyDictionary[threading.Thread, float]()
_interrupts = weakref.WeakKeyDictionary[threading.Thread, threading.Event]()
_watched: "weakref.WeakValueDictionary[int, LateFailures]" = weakref.WeakValueDictionary()
_causes: list[str] = []  # of the last late failure, once there has been one
os.register_at_fork(after_in_child=_watched.clear)


class _Failure(NamedTuple):
    at: float
    error: Exception


class LateFailures:
    """Reports those of one process group to `thread`, until `stop`, unless torch's own switch is off."""

    def __init__(self, calls: DetachedCalls, thread: threading.Thread) -> None:
        self._calls, self.thread = calls, thread
        self._failure: _Failure | None = None
        self._made_at, self._stopped_at = time.monotonic(), math.inf
        self._made_in_handler = _handled_in(thread)  # as by a program that trains on inside its `except`
        calls.word_refusals(self._refusal)
        if env("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in _NO_TEARDOWN:
            _watched[id(self)] = self
            calls.when_spoiled(self._report)

    def stop(self) -> None:
        """End, since the program has given up the group."""
        _watched.pop(id(self), None)
        self._stopped_at = min(self._stopped_at, time.monotonic())
        self._calls.when_spoiled(None)

    def before_aborting(self) -> None:
        """Stop. A program that aborts such calls needs no error from the groups that its peers break in turn."""
        with _lock:
            if id(self) in _watched and self._calls.followed():
                _heard_at[self._target] = time.monotonic()
            self.stop()

    def before_raising(self, error: Exception) -> None:
        """Note that a call is about to raise an error, so that the program needs no other."""
        current, target = threading.current_thread(), self._target
        is_autograds = isinstance(current, threading._DummyThread)  # whose errors `backward()` raises
        if isinstance(error, GroupError | DeviceError) and (is_autograds or current is target):
            with _lock:
                _heard_at[target] = time.monotonic()
                _withdraw(target)

    def before_failing_a_future(self) -> None:
        """Withdraw an error that the program's thread has not woken for: it waits for the future, and gets that one."""
        for other in _all_watched():
            if other._calls.is_broken:  # so that it is not sent one just after
                other._calls.finish_followed()
        raised = _interrupts.get(target := self._target)
        if raised is not None and target is not threading.current_thread() and not raised.wait(_DELIVERY_TIMEOUT):
            _withdraw(target)

    @property
    def _target(self) -> threading.Thread:
        return self.thread if self.thread.is_alive() else threading.main_thread()

    def _refusal(self, error: Exception) -> Exception:
        self.before_raising(error)
        return as_dist_error(error)

    def _report(self, error: Exception, waited_at: float) -> None:
        self._failure, _causes[:] = self._failure or _Failure(time.monotonic(), error), [str(error)]
        try:
            self._interrupt(error, waited_at)
        finally:
            for other in _all_watched():  # or they would hand the NaN to ranks that have heard of no failure
                if other._made_at < self._stopped_at:  # unlike the group that takes this one's place
                    other._calls.spoil_gpu_calls(f"its GPU calls follow one that has failed: {error}")

    def _interrupt(self, error: Exception, waited_at: float) -> None:
        """Raise it in the program's thread, unless that is already dealing with this failure or with its cause."""
        with _lock:
            is_in_handler = _handled_in(target := self._target) not in (None, self._made_in_handler)
            if id(self) not in _watched:  # the program has broken the group itself
                _heard_at[target] = max(self._stopped_at, _heard_at.get(target, 0.0))
            elif waited_at > _heard_at.get(target, 0.0) and not is_in_handler:
                _heard_at[target], _interrupts[target] = time.monotonic(), threading.Event()
                _raise_in(target, ctypes.py_object(_class_that_makes(error, _interrupts[target])))


def confirm_calls() -> str | None:
    """Wait for the calls whose `wait()` has returned, and raise if any has failed in a group that is still in use.

    Otherwise return the cause of the last late failure in a group that has been given up.
    """
    groups = _all_watched()
    for group in groups:
        group._calls.finish_followed()
    if failures := [group._failure for group in groups if group._failure is not None]:
        first = min(failures, key=lambda failure: failure.at)  # which names the rank at fault, and broke the others
        error = _class_that_makes(first.error, threading.Event())()
        error.add_note("torch.save() refuses until that call's process group is destroyed, aborted or shrunk.")
        raise error
    return _causes[-1] if _causes else None


def _all_watched() -> list[LateFailures]:
    return [each for reference in _watched.valuerefs() if (each := reference()) is not None]


def _handled_in(thread: threading.Thread) -> int | None:
    """Return the id of the `RuntimeError` that a thread is handling, such as Gloo's for the same lost rank."""
    handled: Any = sys._current_exceptions().get(thread.ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return id(error) if isinstance(error, RuntimeError) else None


def _withdraw(thread: threading.Thread) -> None:
    """Take back an error that has yet to be raised, and would now hit the program's handler of another."""
    with _lock:
        if _interrupts.pop(thread, None) is not None:
            _raise_in(thread, None)


def _class_that_makes(error: Exception, made: threading.Event) -> type[Exception]:
    """Derive a class that gives this error with no arguments, since another thread can be sent only a class."""
    joint: Any = type(as_dist_error(error))

    def initialise(self: Exception) -> None:
        joint.__init__(self, error)
        self.add_note(_NOTE)
        made.set()

    return type(joint.__name__, (joint,), {"__init__": initialise, "__module__": joint.__module__})


def _raise_in(thread: threading.Thread, kind: Any) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), kind)
