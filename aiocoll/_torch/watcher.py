"""The threads that act when calls become usable, whether or not anyone waits for those."""

import collections
import os
import threading
import time
from collections.abc import Callable, Sequence

from .._api.completion import Completion
from .._base import at_exit, log
from .._engine import CompletionQueue

STALL = 1e-3  # for each thread, with no task ending, before one more thread starts
_IDLE_WAIT = 3600.0

Task = Callable[[], object]


class Watcher:
    """One thread, the leader, runs tasks in the order in which their calls end. Ctrl-C never reaches it.

    A task may wait for another future, as PowerSGD's does. So a second thread replaces a leader that is stuck.
    """

    def __init__(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._tasks = CompletionQueue()
        self._threads: set[threading.Thread] = set()
        self._leader: threading.Thread | None = None
        self._busy = threading.Event()  # the leader may be in a task
        self._tasks_run = 0
        self._started = self._closed = False

    def after(self, calls: Sequence[Completion], task: Task) -> None:
        """Run `task` in one of these threads, once all the calls are usable."""
        self._start()
        waiting = collections.deque(calls)
        if not self._listen(waiting, task):
            self.run(task)

    def after_end(self, call: Completion, task: Task) -> None:
        """Run `task` there once `call` has ended, which unlike `after` does not commit it."""
        self._start()
        call.report_to(self._tasks, task, False)
        if self._closed:
            self._tasks.run()

    def _listen(self, waiting: collections.deque[Completion], task: Task) -> bool:
        """Have the first call that is not usable yet report here. Returns whether there is one."""
        while waiting and waiting[0].poll_usable():
            waiting.popleft()
        if waiting:
            call = waiting[0]
            call.report_to(self._tasks, lambda: self._listen(waiting, task) or task(), call.group_works)
            return True
        return False

    def run(self, task: Task) -> None:
        self._start()
        self._tasks.put(task)
        if self._closed:
            self._tasks.run()

    def close(self) -> None:
        """End the threads, and run the tasks that they have left."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed, threads = True, self._threads - {threading.current_thread()}
            self._busy.set()
        at_exit.withdraw(self.close)
        for _ in threads:
            self._tasks.put(lambda: None)
        deadline = time.monotonic() + at_exit.JOIN_TIMEOUT
        for thread in threads:
            thread.join(deadline - time.monotonic())
        while task := self._tasks.take(0):
            self._run_task(task)

    def _start(self) -> None:
        if not (self._started or self._closed):
            at_exit.after_handlers(self.close)  # a thread that the exit ends inside torch aborts the process
            threading.Thread(target=self._stand_by, name="aiocoll-spare", daemon=True).start()
            self._started = True

    def _appoint_leader(self) -> None:
        self._leader = threading.Thread(target=self._lead, name="aiocoll-futures", daemon=True)
        self._threads.add(self._leader)
        self._busy.clear()
        self._leader.start()

    def _lead(self) -> None:
        while self._still_leads():
            if (task := self._tasks.take(0)) is None:
                self._busy.clear()
                task = self._tasks.take(_IDLE_WAIT)
            if task is not None:
                self._busy.set()
                self._run_task(task)
                task = None  # or an idle leader would keep its tensors
        if self._closed:
            self._busy.set()  # which the spare thread waits for

    def _still_leads(self) -> bool:
        with self._lock:
            if self._leader is not threading.current_thread():
                self._threads.discard(threading.current_thread())
                return False
            return not self._closed

    def _run_task(self, task: Task) -> None:
        try:
            task()
        except Exception:
            log.exception("completing a future failed")
        self._tasks_run += 1

    def _stand_by(self) -> None:
        with self._lock:
            if self._leader is not None or self._closed:  # it was started twice, or too late
                return
            self._threads.add(threading.current_thread())
            self._appoint_leader()
        while self._busy.wait() and not self._closed:
            if not self._busy.is_set():  # most tasks have ended before this thread has the GIL
                continue
            tasks_run = self._tasks_run
            time.sleep(STALL * len(self._threads))
            with self._lock:
                if self._busy.is_set() and self._tasks_run == tasks_run and not self._closed:
                    self._appoint_leader()
