"""Holds Python's cycle collector off while many objects are made at once."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Or they would set off full collections, each of which takes 100 ms once torch is imported."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # or this could undo another thread's enabling, for good
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
