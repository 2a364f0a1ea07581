"""Merges the output of several processes, marking each line with its source."""

import contextlib
import os
import re
import select
import threading
import time
from typing import IO

_HOLD = 0.05  # seconds for which half a line waits for its end
_LIMIT = 1 << 16  # bytes held, after which it is written anyway
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\r)(?=[^\r\n])")


class Screen:
    """Writes prefixed lines, so that no source continues another's unfinished one. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: tuple[int, bytes] | None = None  # the descriptor and prefix of the unfinished line
        self._last = b"\n"
        self._redrawn = False  # the unfinished line is a progress bar

    def write(self, fd: int, prefix: bytes, data: bytes) -> None:
        with self._lock:
            lead, last = b"", self._last
            if self._open not in (None, (fd, prefix)):
                # The bars of several ranks take turns on one line, instead of scrolling.
                lead, last = b"" if self._redrawn and data.startswith(b"\r") else b"\n", b"\n"
            text = memoryview(lead + _LINE_START.sub(prefix, last + data)[1:])
            self._last = data[-1:]
            self._open = None if self._last == b"\n" else (fd, prefix)
            self._redrawn = b"\r" in data.rpartition(b"\n")[2]
            while text:
                try:
                    text = text[os.write(fd, text) :]
                except BlockingIOError:  # another program made the terminal non-blocking
                    select.select([], [fd], [])


class Output:
    """Our standard output and error. Each pipe has a thread, so a slow reader stalls the ranks but not the store."""

    def __init__(self) -> None:
        first = Screen()
        self._screens = {1: first, 2: first if os.path.sameopenfile(1, 2) else Screen()}
        self._dropping = False
        self._relays: list[tuple[threading.Thread, threading.Event]] = []

    def outlive_reader(self) -> None:
        """From now on, drop what cannot be written: a rank that prints as it saves must not die of a closed `tee`."""
        self._dropping = True

    def relay(self, pipe: IO[bytes], fd: int, prefix: bytes) -> None:
        """Copy `pipe` to `fd` until it ends."""
        idle = threading.Event()
        thread = threading.Thread(target=self._copy, args=(pipe, fd, prefix, idle), daemon=True)
        self._relays = [*(each for each in self._relays if each[0].is_alive()), (thread, idle)]
        thread.start()

    def say(self, message: str) -> None:
        """Write a line of the launcher's own."""
        with contextlib.suppress(OSError):
            self._screens[2].write(2, b"aiocoll run: ", f"{message}\n".encode())

    def drain(self) -> None:
        """Wait for the output of processes that have ended, but not for a daemon that kept their pipe."""
        deadline = time.monotonic() + 1
        for thread, idle in self._relays:
            while thread.is_alive() and not (time.monotonic() > deadline and idle.is_set()):
                thread.join(_HOLD)

    def _copy(self, pipe: IO[bytes], fd: int, prefix: bytes, idle: threading.Event) -> None:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        held, due, ended = b"", 0.0, False
        with pipe, contextlib.suppress(OSError):  # if our reader is gone, the rank finds its own pipe broken
            while not ended:
                if not held and not poll.poll(0):
                    idle.set()
                if poll.poll(max(0.0, due - time.monotonic()) * 1000 if held else None):
                    idle.clear()
                    data = os.read(pipe.fileno(), _LIMIT)
                    if not held or b"\n" in data:
                        due = time.monotonic() + _HOLD
                    held, ended = held + data, not data
                cut = held.rfind(b"\n") + 1
                if ended or len(held) - cut >= _LIMIT or time.monotonic() >= due:
                    cut = len(held)
                if cut:
                    try:
                        self._screens[fd].write(fd, prefix, held[:cut])
                    except OSError:
                        if not self._dropping:
                            raise
                    held = held[cut:]
