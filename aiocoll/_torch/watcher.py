"""Notices when calls that nobody waits for become usable, and so runs their callbacks."""

import collections
import functools
import os
import threading
import time
from collections.abc import Callable

from .._api.handles import Handle
from .._base import at_exit, log
from .._engine import EventQueue

STALL = 1e-3  # for each thread, with no callback ending, before one more thread starts
_IDLE_WAIT = 3600.0


class Watcher:
    """One thread, the leader, runs callbacks in the order in which their calls end.

    A callback may wait for another future, as PowerSGD's does. So a second thread replaces a leader that is stuck.
    """

    def __init__(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._events = EventQueue()
        self._watched: set[Handle] = set()
        self._ready: collections.deque[Callable[[], object]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self._leader: threading.Thread | None = None
        self._busy = threading.Event()  # the leader may be in a callback
        self._polls = 0
        self._closed = False

    def watch(self, op: Handle) -> None:
        if op.poll_usable():
            return
        with self._lock:
            if self._closed or op in self._watched:
                return
            self._start()
            self._watched.add(op)
        self._listen_to(op)

    def may_run_here(self) -> bool:
        """Not in a user's thread, whose locks, signals and autocast a callback would meet, while there is another."""
        return self._closed or threading.current_thread() in self._threads

    def run(self, task: Callable[[], object]) -> None:
        with self._lock:
            if not self.may_run_here():
                self._start()
                self._ready.append(task)
                return self._events.interrupt()
        task()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed, threads = True, self._threads - {threading.current_thread()}
            self._busy.set()
        at_exit.withdraw(self.close)
        self._events.interrupt()
        deadline = time.monotonic() + at_exit.JOIN_TIMEOUT
        for thread in threads:
            thread.join(deadline - time.monotonic())
        while self._watched:
            self._watched.pop().poll()
        while self._ready:
            self._ready.popleft()()
        self._events.take(0)

    def _start(self) -> None:
        if self._leader is None:
            at_exit.after_handlers(self.close)  # a thread that the exit ends inside torch aborts the process
            self._threads.add(standby := threading.Thread(target=self._stand_by, name="aiocoll-spare", daemon=True))
            standby.start()
            self._appoint_leader()

    def _listen_to(self, op: Handle) -> None:
        op.events.relay_once(self._events, op)
        if op.usable:  # another thread may have taken the last event
            op.events.interrupt()

    def _poll(self, op: Handle) -> None:
        if op.poll_usable():
            self._watched.discard(op)
        elif not self._closed:
            self._listen_to(op)

    def _appoint_leader(self) -> None:
        self._leader = threading.Thread(target=self._lead, name="aiocoll-futures", daemon=True)
        self._threads.add(self._leader)
        self._busy.clear()
        self._leader.start()

    def _lead(self) -> None:
        while task := self._next():
            try:
                task()
            except Exception:
                log.exception("completing a future failed")
            del task  # or an idle leader would keep its tensors
            self._polls += 1

    def _next(self) -> Callable[[], object] | None:
        """None if this thread is to end."""
        while True:
            with self._lock:
                if self._closed:
                    return None
                if self._leader is not threading.current_thread():
                    self._threads.remove(threading.current_thread())
                    return None
                if self._ready:
                    self._busy.set()
                    return self._ready.popleft()
                self._busy.clear()
            self._ready += (functools.partial(self._poll, event.entry) for event in self._events.take(_IDLE_WAIT))

    def _stand_by(self) -> None:
        while self._busy.wait() and not self._closed:
            if not self._busy.is_set():  # most callbacks have ended before this thread has the GIL
                continue
            polls = self._polls
            time.sleep(STALL * len(self._threads))
            with self._lock:
                if self._busy.is_set() and self._polls == polls and not self._closed:
                    self._appoint_leader()
