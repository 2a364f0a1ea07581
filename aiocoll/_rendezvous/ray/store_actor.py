"""The actor that hosts the store of a Ray namespace.

It is detached, or it would die with the worker that first needed it, and so it has to end itself. It runs on the head
node, which no autoscaler takes away. What must outlast a restart is kept in Ray's own key-value store.
"""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import ray
from ray.experimental import internal_kv

from ..._base import log
from ..._base.threads import in_daemon_thread
from ..._net.addresses import clean_host
from ..._net.credentials import find_credentials
from ..._net.reach import find_reach
from ..._net.sockets import listen
from ..._net.token_file import NoHomeError
from ..._store.protocol import Host
from ..._store.server import Server
from ...errors import StoreError
from . import tables
from .caller import RayCaller
from .runs import Runs, run_name

# Of the actors and their records. Ray would warn of a detached actor in a job's own, if that is anonymous.
_NAMESPACE = "aiocoll"
_ON_HEAD = {"node:__internal_head__": 0.001}
_IDLE_TIMEOUT = 5.0
_PORT_TIMEOUT = 5.0  # for its last process to let go of the port
_CANNOT_TELL = (
    "job {!r} has finished, and Ray has no record of when this task was submitted, which would tell whether it is late "
    "for that job or begins another. Give each run a name of its own, with job="
)


class Location(NamedTuple):
    host: str
    port: int
    fingerprint: bytes  # of the store's token


class _Record(msgspec.Struct):
    port: int = 0
    token: str | None = None  # only if the head node has no home to keep one in
    jobs: set[str] = set()  # Ray's, that have used the store
    runs: dict[str, Runs] = {}


class StoreActor:
    """Ray runs all its methods, the constructor too, on one loop."""

    def __init__(self, key: str, scope: str, token: str | None) -> None:
        self._key = key
        saved = internal_kv._internal_kv_get(self._key, namespace=_NAMESPACE)
        self._record = msgspec.msgpack.decode(saved, type=_Record) if saved else _Record()
        try:
            self._credentials = (
                find_credentials(token) if token else find_credentials(self._record.token).lent_for(scope)
            )
        except NoHomeError:
            self._record.token = secrets.token_hex(32)
            self._credentials = find_credentials(self._record.token).lent_for(scope)
        self._host = clean_host(ray.util.get_node_ip_address())
        self._server = Server(self._listen(), self._credentials, Host.SEPARATE, restarted=bool(saved))
        self._record.port = self._server.port
        for name, runs in self._record.runs.items():
            for run in range(runs.current):
                self._server.mark_finished(run_name(name, run))
        self._save()
        self._last_used, self._is_ending = time.monotonic(), False
        self._watcher = asyncio.create_task(self._end_when_unused())

    async def locate(self, job: str) -> Location:
        if self._is_ending:  # the caller hears of its death, and starts the next
            await asyncio.Future()
        self._last_used = time.monotonic()
        if job not in self._record.jobs:
            self._record.jobs.add(job)
            self._save()
        return Location(self._host, self._server.port, self._credentials.fingerprint)

    async def token(self) -> str:
        return self._credentials.token

    async def choose_run(self, name: str, caller: RayCaller, earliest: int, goes_on: bool) -> int | str:
        """Return the number of the caller's run, or why that cannot be told.

        Its process has been through the runs before the `earliest`, and `goes_on` if this same task has.
        """
        runs = self._record.runs.setdefault(name, Runs())
        if (task := caller.task) is None:
            return runs.current
        earliest = min(earliest, runs.current)  # this store may never have heard of some
        if goes_on:
            return earliest
        if (actor := caller.actor) and not earliest and task not in runs.tasks:
            for earlier, when in await in_daemon_thread(lambda: tables.overtaken_calls(task, actor)):
                if earlier in runs.tasks or name == caller.job_name:  # or else it may be for another name
                    earliest = runs.assign(earlier, earliest, when) + 1
        submitted: float | None = time.time()
        if runs.needs_time(task, earliest):
            submitted = await in_daemon_thread(lambda: tables.submission_time(task, caller.actor))
        if submitted is None:
            return _CANNOT_TELL.format(name)
        run = runs.assign(task, earliest, submitted)
        self._save()
        return run

    async def finish_run(self, name: str, run: int) -> None:
        self._record.runs.setdefault(name, Runs()).finish(run, time.time())
        self._server.mark_finished(run_name(name, run))
        self._save()

    def _listen(self) -> socket.socket:
        """Listen where the last store did, so that its jobs come back."""
        if port := self._record.port:
            deadline = time.monotonic() + _PORT_TIMEOUT
            while time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    return listen(self._host, port)
                time.sleep(0.1)
            log.warning("the store's port %d has been taken, so jobs that already run can get no newcomers", port)
        return find_reach().listen(self._host)

    def _save(self) -> None:
        internal_kv._internal_kv_put(self._key, msgspec.msgpack.encode(self._record), namespace=_NAMESPACE)

    async def _end_when_unused(self) -> None:
        while time.monotonic() - self._last_used < _IDLE_TIMEOUT:
            await asyncio.sleep(_IDLE_TIMEOUT / 2)
            with contextlib.suppress(ray.exceptions.RayError):
                if not await in_daemon_thread(self._is_needed) and not self._server.has_clients:
                    continue
            self._last_used = time.monotonic()
        self._is_ending = True
        internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE)
        ray.kill(ray.get_runtime_context().current_actor)

    def _is_needed(self) -> bool:
        return tables.any_job_runs(self._record.jobs.copy())


_REMOTE_CLASS = ray.remote(StoreActor)


def ask_store(request: Callable[[Any], Any], scope: str, token: str | None, timeout: float | None) -> Any:
    """Start this namespace's actor if there is none, and return the result of the call that `request` makes on it."""
    deadline = None if timeout is None else time.monotonic() + timeout
    name = f"store-{ray.get_runtime_context().namespace}"
    options = _REMOTE_CLASS.options(
        name=name,
        namespace=_NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        resources=_ON_HEAD,
        scheduling_strategy="DEFAULT",  # and not the caller's placement group
        max_restarts=-1,
        max_task_retries=-1,
    )
    for is_last in False, False, True:  # it may have ended, or have been killed, just now
        try:
            limit = None if deadline is None else max(0.0, deadline - time.monotonic())
            answer = request(options.remote(name, scope, token))
            return answer.future().result(limit)  # in an async actor `ray.get` warns, whatever the thread
        except (ray.exceptions.RayError, ValueError) as error:
            if is_last:
                raise StoreError(f"the store's actor has failed on Ray's head node: {error}") from error
