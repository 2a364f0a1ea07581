"""The ways into a job."""

import asyncio
import dataclasses
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import uvloop

from .._base.opening import DualOpening
from .._base.threads import run_on
from .._base.values import Duration
from .._net.credentials import find_credentials
from .._net.reach import Ports, find_reach
from .._rendezvous.launchers import find_job, ray_caller, resolve
from .._runtime import entering
from .._runtime.local_group import LocalGroup
from .._runtime.options import Transport, read_options
from .._runtime.runtime import Runtime
from .._store.registrations import EntryMode, Place
from ..backend import Backend
from ..errors import JobFinishedError
from .backends import choose_backend
from .blocking_group import BlockingGroup
from .dispatcher import Dispatcher
from .group import Group, public_group
from .internal import open_group
from .work import FutureCalls

T = TypeVar("T")


def init(
    init_method: str = "env://",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: Duration = 300.0,
    op_timeout: Duration = 600.0,
    peer_timeout: Duration = 30.0,
    job: str | None = None,
    token: str | None = None,
    encrypt: bool | None = None,
    ports: Ports | None = None,
    advertise: str | None = None,
    transport: Transport | str = "auto",
    backend: str | Backend | type[Backend] | None = None,
    device: int | None = None,
    voting: bool = True,
    quorum: int | None = None,
) -> DualOpening[Group, BlockingGroup]:
    """Meet the other ranks of a new job, and give their `Group` once all are connected.

    Await the result, or use it with `async with`. In a program that has no loop, a plain `with` gives a
    `BlockingGroup`. Cancelling leaves nothing open.

    Args:
        init_method: "env://" to ask the launcher, or the store's address as "tcp://host:port". "ray://" asks Ray even
            if MASTER_ADDR is set.
        rank: By default the launcher's.
        world_size: The number of ranks. By default the launcher's.
        timeout: How long ranks may take to meet, here and in `new_group` and `recover`.
        op_timeout: The default `timeout` of each call.
        peer_timeout: The silence after which a peer may count as lost; at least 0.05.
        job: The job's name. Only processes that give the same meet. By default AIOCOLL_JOB, or else the launcher's id.
        token: The secret that a process needs to enter. By default AIOCOLL_TOKEN, or else the user's own.
        encrypt: True puts TLS on every TCP connection, and False on none. By default AIOCOLL_ENCRYPT decides, or else
            it is on those that leave the machine.
        ports: Where this rank may listen: a `range`, a number, or a string such as "29600-29700", which includes its
            end. By default AIOCOLL_PORTS, or else any.
        advertise: The name or address by which peers reach this rank behind NAT. By default AIOCOLL_ADVERTISE.
        transport: "tcp", here or in AIOCOLL_TRANSPORT, turns shared memory off.
        backend: A `backend.Backend`, its class or its name. By default, where an array lives decides what moves it.
        device: A CUDA ordinal, whose NCCL communicator is then ready on return.
        voting: With False this rank takes part in every call, but a quorum counts only the others.
        quorum: How many voting ranks are enough to go on after a loss; by default more than half. With fewer, a
            partition may give two jobs.

    Raises:
        InitTimeoutError: Some ranks did not come in time.
        AuthError: The other end holds another token, or differs about encryption.
        StoreError: The store cannot be hosted or reached, or a running job already has this rank.
    """
    return Entrance(EntryMode.FOUND, locals()).opening()


def join(
    init_method: str = "env://",
    *,
    timeout: Duration = 300.0,
    op_timeout: Duration = 600.0,
    peer_timeout: Duration = 30.0,
    job: str | None = None,
    token: str | None = None,
    encrypt: bool | None = None,
    ports: Ports | None = None,
    advertise: str | None = None,
    transport: Transport | str = "auto",
    backend: str | Backend | type[Backend] | None = None,
    device: int | None = None,
    voting: bool = True,
    quorum: int | None = None,
) -> DualOpening[Group, BlockingGroup]:
    """Enter a running job as a newcomer, and give its `Group` once the members have called `admit` or `recover`.

    It is used as `init` is, and the arguments mean the same.
    """
    return Entrance(EntryMode.JOIN, locals()).opening()


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine as `asyncio.run` does, on uvloop."""
    return uvloop.run(main)


class Entrance:
    """The arguments of `init`, checked, and the way into the job that they name."""

    def __init__(
        self, way: EntryMode, arguments: Mapping[str, Any], start_size: int | None = None, place: Place | None = None
    ) -> None:
        given = SimpleNamespace(**{"rank": None, "world_size": None, **arguments})
        timeouts = given.timeout, given.op_timeout, given.peer_timeout
        self._options = read_options(
            *timeouts,
            choose_backend(given.backend),
            given.transport,
            given.device,
            given.voting,
            given.quorum,
            way is EntryMode.EITHER,
        )
        reach = find_reach(given.ports, given.advertise)
        credentials = find_credentials(given.token, given.encrypt, only_given=bool(ray_caller(given.init_method)))
        where, shards = (given.init_method, given.rank, given.world_size), place.shards if place else None
        job = find_job(*where, credentials, reach, way=way, job=given.job, start_size=start_size, shards=shards)
        self._job = dataclasses.replace(job, place=place)

    @classmethod
    def of_elastic_job(cls, options: Mapping[str, Any], start_size: int | None, place: Place | None) -> Self:
        defaults = {name: each.default for name, each in inspect.signature(init).parameters.items()}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"elastic() got an unexpected keyword argument {min(unknown)!r}")
        return cls(EntryMode.EITHER, {**defaults, **options}, start_size, place)

    def opening(self) -> DualOpening[Group, BlockingGroup]:
        async def enter() -> Group:
            return (await self.enter())[0]

        return DualOpening(enter, BlockingGroup)

    async def enter(
        self, study: Callable[[FutureCalls, Callable[[], object]], Awaitable[None]] | None = None
    ) -> tuple[Group, bool]:
        """Return the group, and whether this process is a newcomer to it. Cancelling leaves nothing open.

        A newcomer that can `study` does so on the caller's loop, and is admitted once it says that it has caught up.
        """
        job = dataclasses.replace(await resolve(self._job, self._options.timeout), catches_up=study is not None)
        runtime, loop, thread = Runtime(self._options, job), asyncio.get_running_loop(), threading.current_thread()

        async def study_here(pair: LocalGroup, on_caught_up: Callable[[], object]) -> None:
            if asyncio.get_running_loop() is not loop:
                await run_on(loop, thread, study_here(pair, on_caught_up))
            elif study:
                await study(FutureCalls(Dispatcher(runtime, pair)), on_caught_up)

        try:
            local, is_newcomer = await runtime.thread.call(entering.enter(runtime, job, study_here if study else None))
        except BaseException as error:
            if job.ray and isinstance(error, JobFinishedError):
                job.ray.note_late()
            await runtime.close_from_outside(None, 0)
            raise
        return public_group(await open_group(runtime, local, even_if_broken=is_newcomer)), is_newcomer

    async def report_finish(self) -> None:
        """Say that the elastic job has run to its end, to a launcher that cannot tell from the ranks' exits."""
        if self._job.ray:
            await self._job.ray.finish_run()
