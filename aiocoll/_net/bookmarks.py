"""Lets a user's commands find the stores that their processes on this machine use.

A bookmark is a file in memory that a process holds open. Through /proc the kernel shows it to those who may read that
process's environment, even while it is frozen, and it ends with the process.
"""

import contextlib
import json
import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from .. import _engine
from .._base.fork import close_in_child
from .._base.machine import network_id
from .credentials import Credentials

_LABEL = "aiocoll-store"
_LONGEST = 1 << 20


class StoreAccess(NamedTuple):
    host: str
    port: int
    credentials: Credentials


class Bookmark:
    """Says where a store is, and how to enter it, until it is closed. A process that cannot make one goes without."""

    def __init__(self, host: str, port: int, credentials: Credentials) -> None:
        self._closer = contextlib.ExitStack()
        with contextlib.suppress(OSError):
            file = _engine.memory_file(_LABEL)
            self._closer.callback(weakref.finalize(self, os.close, file))
            close_in_child(file)
            os.write(file, json.dumps([network_id(), host, port, credentials.token, credentials.encrypt]).encode())

    def close(self) -> None:
        self._closer.close()


def bookmarked_stores() -> list[StoreAccess]:
    """List the stores of this user's processes in this network namespace, in which alone their addresses hold."""
    stores, own_network = {}, network_id()
    for path in _bookmarks():
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # it may have been closed since
            match json.loads(file.read(_LONGEST)):
                case [network, str(host), int(port), str(token), bool() | None as encrypt] if network == own_network:
                    stores[host, port, token] = StoreAccess(host, port, Credentials(token, encrypt))
    return [stores[key] for key in sorted(stores)]


def _bookmarks() -> Iterator[str]:
    for process in filter(str.isdecimal, os.listdir("/proc")):
        folder, files = f"/proc/{process}/fd", []
        with contextlib.suppress(OSError):
            files = os.listdir(folder) if os.stat(folder).st_uid == os.geteuid() else []
        for path in (f"{folder}/{file}" for file in files):
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith(f"/memfd:{_LABEL} "):
                    yield path
