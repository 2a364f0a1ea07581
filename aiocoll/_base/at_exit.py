"""Runs aiocoll's clean-up after every `atexit` handler, so that those of any order of import can still communicate."""

import atexit
import contextlib
from collections.abc import Callable

JOIN_TIMEOUT = 2.0  # for a thread of ours that has been told to end

_callbacks: dict[Callable[[], object], None] = {}
_last: list[Callable[[], object]] = []


def after_handlers(callback: Callable[[], object]) -> None:
    """Run a callback after every `atexit` handler. The last one given runs first. Other threads still run then."""
    _callbacks[callback] = None


def last_of_all(callback: Callable[[], object]) -> None:
    """Run a callback after those of `after_handlers`."""
    _last.append(callback)


def withdraw(callback: Callable[[], object]) -> None:
    _callbacks.pop(callback, None)


class _LastOut:
    """Runs the callbacks as it is freed.

    `atexit` lets go of its handlers only once it has called them all, and nothing else refers to this one.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        with contextlib.ExitStack() as stack:
            for callback in [*_last, *_callbacks]:
                stack.callback(callback)


atexit.register(_LastOut())
