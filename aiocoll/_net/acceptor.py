"""Accepts connections, serves those that prove the token, and sheds the rest."""

import asyncio
import contextlib
import logging
import os
import resource
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from .. import _engine
from .._base import log
from .._base.values import MAX_RANKS
from ..errors import AuthError
from .credentials import Credentials
from .handshake import MAGIC, challenge, out_of_descriptors
from .sockets import OUT_OF_DESCRIPTORS, is_shortage, prepare
from .stream import Stream

HANDSHAKE_TIMEOUT = 30.0
_CROWDED_TIMEOUT = 1.0  # how long an unproven connection keeps its place once another needs it
_BATCH = 128


class Acceptor:
    """Owns a listening socket, and runs `serve` as a task for each proven connection, which `serve` then owns.

    `on_shortage` is told whenever a connection waits that this process lacks the means to accept. With an `engine`,
    that shares the port: it accepts every connection, and passes on those that are not from another engine.
    """

    def __init__(
        self,
        sock: socket.socket,
        credentials: Credentials,
        service: str,
        serve: Callable[[socket.socket], Coroutine[Any, Any, object]],
        on_shortage: Callable[[OSError], object] = lambda _: None,
        engine: _engine.Engine | None = None,
    ) -> None:
        self._on_shortage = on_shortage
        self._credentials, self._service, self._serve = credentials, service, serve
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unproven: dict[asyncio.Task[Any], tuple[float, socket.socket]] = {}  # oldest first
        # Strangers must leave most of the process's descriptors to the job.
        self._room = min(MAX_RANKS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._spare: int | None = None  # given up for a moment, to tell a client that there are no others
        self._reported = self._warned = self._closed = False
        self._sock = engine.listen(sock, MAGIC[0], self._room) if engine else sock
        self._resume()
        # A loop that ends cancels its tasks: this one then frees the port.
        self._lifetime = self._loop.create_task(asyncio.Event().wait())
        self._lifetime.add_done_callback(lambda _: self.close())

    def close(self) -> None:
        """Free the address at once, and drop unproven connections. Tasks that already serve go on."""
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._sock)
        self._sock.close()
        if self._spare is not None:
            os.close(self._spare)
        for task in (self._lifetime, *self._unproven):
            task.cancel()

    def _resume(self) -> None:
        if not self._closed:
            self._reserve()
            self._loop.add_reader(self._sock, self._accept)

    def _pause(self) -> None:
        """Leave new connections in the kernel's queue for a moment."""
        self._loop.remove_reader(self._sock)
        self._loop.call_later(0.005, self._resume)

    def _reserve(self) -> None:
        if self._spare is None and isinstance(self._sock, socket.socket):
            with contextlib.suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)

    def _accept(self) -> None:
        for accepted in range(_BATCH):
            if len(self._unproven) >= self._room:
                self._evict()
                return self._pause()
            try:
                sock = self._next()
            except BlockingIOError:
                return None
            except OSError as error:
                if accepted:  # Linux looks for a descriptor before it looks for a connection, so there may be none
                    return None
                if is_shortage(error) and not self._evict():
                    self._on_shortage(error)
                    if error.errno in OUT_OF_DESCRIPTORS:
                        self._turn_away()
                return self._pause()
            task = self._loop.create_task(self._admit(sock))
            self._tasks.add(task)
            self._unproven[task] = self._loop.time(), sock
            task.add_done_callback(self._forget)
        return None

    def _next(self) -> Stream:
        source = self._sock
        return Stream(fileno=source.accept()[0].detach() if isinstance(source, socket.socket) else source.take())

    def _evict(self) -> bool:
        """Drop the connections that have had time enough to prove themselves; whether there were any."""
        before = self._loop.time() - _CROWDED_TIMEOUT
        idle = [task for task, (since, _) in self._unproven.items() if since < before]
        for task in idle:
            task.cancel()
        return bool(idle)

    def _turn_away(self) -> None:
        if self._spare is None:
            return
        os.close(self._spare)
        self._spare = None
        with contextlib.suppress(OSError), self._next() as sock:
            sock.send(out_of_descriptors(self._service), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
            if not self._reported:
                self._reported = True
                log.error("the %s has run out of file descriptors; raise `ulimit -n`", self._service)
        self._reserve()

    async def _admit(self, sock: Stream) -> None:
        try:
            prepare(sock)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                if not await challenge(sock, self._credentials, self._service):
                    return
        except AuthError as error:  # once, since a stranger could say the same
            if not self._warned:
                self._warned = True
                log.warning("%s", error)
            return
        except OSError:
            return
        task = asyncio.current_task()
        assert task is not None
        del self._unproven[task]
        await self._serve(sock)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if unproven := self._unproven.pop(task, None):
            unproven[1].close()
        if not task.cancelled() and (error := task.exception()):
            level = logging.DEBUG if isinstance(error, OSError) else logging.ERROR
            log.log(level, "serving a connection to the %s failed", self._service, exc_info=error)
