"""Notices when calls that nobody waits for become usable, so that their futures complete."""

import contextlib
import os
import select
import threading

from .._api.handles import Handle
from .._base import at_exit, log

_ONCE = select.EPOLLIN | select.EPOLLONESHOT


class Watcher:
    """One thread is always kept free, since a future's callback may wait for another future, as PowerSGD's does."""

    def __init__(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._ops: dict[int, Handle] = {}
        self._threads: list[threading.Thread] = []
        self._free = 0
        self._closed = False

    def watch(self, op: Handle) -> None:
        if op.poll_usable():
            return
        fd = op.events.fileno()
        with self._lock:
            if self._closed or fd in self._ops:
                return
            if not self._threads:
                self._epoll, self._stop = select.epoll(), os.eventfd(0)
                self._epoll.register(self._stop, select.EPOLLIN)
                at_exit.after_handlers(self.close)  # a thread that the exit ends inside torch aborts the process
                self._add_thread()
            self._ops[fd] = op
            self._epoll.register(fd, _ONCE)
        op.when_usable(lambda: self._forget(fd))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            was_closed, self._closed = self._closed, True
        if was_closed or not self._threads:
            return
        at_exit.withdraw(self.close)
        os.eventfd_write(self._stop, 1)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(at_exit.PATIENCE)
        for op in list(self._ops.values()):
            op.poll()
        if not any(thread.is_alive() for thread in self._threads):
            self._epoll.close()
            os.close(self._stop)

    def _forget(self, fd: int) -> None:
        with self._lock:
            del self._ops[fd]
            if not self._closed:
                self._epoll.unregister(fd)

    def _add_thread(self) -> None:
        self._free += 1
        self._threads.append(threading.Thread(target=self._serve, name="aiocoll-futures", daemon=True))
        self._threads[-1].start()

    def _serve(self) -> None:
        while (fd := self._epoll.poll(maxevents=1)[0][0]) != self._stop:
            with self._lock:
                self._free -= 1
                if not self._free and not self._closed:
                    self._add_thread()
            try:
                self._poll(fd)
            except Exception:
                log.exception("completing a future failed")
            with self._lock:
                self._free += 1

    def _poll(self, fd: int) -> None:
        if (op := self._ops.get(fd)) and not op.poll_usable():
            with contextlib.suppress(FileNotFoundError):  # a waiting thread took the event, and has ended the call
                self._epoll.modify(fd, _ONCE)
