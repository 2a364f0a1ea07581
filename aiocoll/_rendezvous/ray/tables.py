"""Reads Ray's tables of jobs and tasks. Its public API for them needs the dashboard, which a cluster may not have."""

import threading
import time
from collections.abc import Iterable
from typing import Any

from ray._private.state import state
from ray.core.generated import common_pb2, gcs_pb2

_REPORT_TIMEOUT, _POLL_INTERVAL = 5.0, 0.25  # a task's owner reports it within about a second
_REPORT_TIME = 1.5
_SUBMITTED, _BEGUN = common_pb2.TaskStatus.PENDING_ARGS_AVAIL, common_pb2.TaskStatus.RUNNING
_ENDS = {common_pb2.TaskStatus.FINISHED, common_pb2.TaskStatus.FAILED}


class _TaskTable:
    """Ray gives the table only as a whole, so the many tasks that begin a run share each reading."""

    def __init__(self) -> None:
        self._lock, self._records, self._expires = threading.Lock(), list[bytes](), 0.0

    def read(self) -> list[bytes]:
        with self._lock:
            if time.monotonic() > self._expires:
                self._records = state._connect_and_get_accessor().get_task_events()
                self._expires = time.monotonic() + _POLL_INTERVAL
            return self._records


_task_table = _TaskTable()


def any_job_runs(jobs: Iterable[str]) -> bool:
    return not {job["JobID"] for job in state.job_table() if not job["IsDead"]}.isdisjoint(jobs)


def submission_time(task: str, actor: str | None) -> float | None:
    """Return when a task was submitted, by its owner's clock, or None if Ray does not say. It may wait for seconds.

    A thread that an actor has started is in no task that Ray knows. It goes by the latest that the actor has begun.
    """
    asked = time.time_ns()
    while not (attempts := _attempts(task)) and time.time_ns() < asked + _REPORT_TIMEOUT * 1e9:
        time.sleep(_POLL_INTERVAL)
    if attempts:
        return float(min(each[_SUBMITTED] for each in attempts) / 1e9)
    begun = [each for each in _attempts(actor) if each.get(_BEGUN, asked) < asked] if actor else []
    return max((each[_SUBMITTED] / 1e9 for each in begun), default=None)


def overtaken_calls(task: str, actor: str) -> list[tuple[str, float]]:
    """List the earlier calls of the task's method that have yet to end, each with when it was submitted.

    A restarted actor may be given a call that was queued before it is given the one that it died in.
    """
    if not state.actor_table(actor).get("NumRestarts"):
        return []
    time.sleep(_REPORT_TIME)
    calls: dict[str, list[Any]] = {}
    for each in sorted(_events(actor), key=lambda each: each.attempt_number):
        calls.setdefault(each.task_id.hex(), []).append(each)
    if not (own := calls.get(task)):
        return []
    submitted = {id: attempts[0].state_updates.state_ts_ns[_SUBMITTED] / 1e9 for id, attempts in calls.items()}
    return [
        (id, submitted[id])
        for id in sorted(calls, key=submitted.__getitem__)
        if submitted[id] < submitted[task]
        and calls[id][0].task_info.func_or_class_name == own[0].task_info.func_or_class_name
        and _ENDS.isdisjoint(calls[id][-1].state_updates.state_ts_ns)
    ]


def _attempts(id: str) -> list[Any]:
    """Return the time of each state, for each attempt of a task."""
    return [each.state_updates.state_ts_ns for each in _events(id)]


def _events(id: str) -> list[Any]:
    """Return Ray's record of each attempt of a task. An actor's id is the end of all its tasks' ids."""
    suffix, records = bytes.fromhex(id), _task_table.read()
    events = (gcs_pb2.TaskEvents.FromString(each) for each in records if suffix in each)  # few are worth parsing
    return [each for each in events if each.task_id.endswith(suffix) and _SUBMITTED in each.state_updates.state_ts_ns]
