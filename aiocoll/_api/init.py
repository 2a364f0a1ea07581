"""The ways into a job."""

import inspect
from collections.abc import Coroutine, Mapping
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import uvloop

from .._base import log
from .._base.opening import Opening
from .._base.values import Duration
from .._net.addresses import show
from .._net.credentials import find_credentials
from .._net.reach import Ports, find_reach
from .._rendezvous.launchers import find_job
from .._runtime import entering
from .._runtime.options import Transport, read_options
from .._runtime.runtime import Runtime
from .._store.standings import Way
from ..backend import Backend
from .group import Group, open_group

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
) -> Opening[Group]:
    """Meet the other ranks. Await the result, or use it with `async with`; it gives a `Group` once all are connected.

    `init_method` is `env://` or `tcp://host:port`. `timeout` bounds the meeting, `op_timeout` is the default for each
    call, and a peer that is silent for `peer_timeout` counts as lost. `transport="tcp"` turns shared memory off, as
    does AIOCOLL_TRANSPORT. With `device`, a CUDA ordinal, the GPU communicator is ready on return. Cancelling leaves
    nothing open.

    Only processes with the same `token` and the same `job` meet. Those default to AIOCOLL_TOKEN or else the user's own
    token, and to AIOCOLL_JOB or else the launcher's id for the job.

    Connections that leave the machine have TLS: `encrypt=True` puts it on all, and False on none. `ports` is where this
    rank may listen, and `advertise` is how peers reach it behind NAT. AIOCOLL_ENCRYPT, AIOCOLL_PORTS and
    AIOCOLL_ADVERTISE do the same.

    A rank with `voting=False` takes part in every call, but the quorum of `recover` counts only the others. `quorum`
    lowers that from more than half to so many ranks, and a partition may then give two jobs.
    """
    return Entrance(Way.FOUND, locals()).opening()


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
) -> Opening[Group]:
    """Wait to be taken into a running job by its next `admit()` or `recover()`. Otherwise like `init`."""
    return Entrance(Way.JOIN, locals()).opening()


def run(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` on uvloop."""
    return uvloop.run(main)


class Entrance:
    """The arguments of `init`, checked, and the way into the job that they name."""

    def __init__(self, way: Way, arguments: Mapping[str, Any], start_size: int | None = None) -> None:
        given = SimpleNamespace(**{"rank": None, "world_size": None, **arguments})
        timeouts = given.timeout, given.op_timeout, given.peer_timeout
        self._options = read_options(
            *timeouts, given.transport, given.backend, given.device, given.voting, given.quorum, way is Way.EITHER
        )
        reach, credentials = find_reach(given.ports, given.advertise), find_credentials(given.token, given.encrypt)
        place = given.init_method, given.rank, given.world_size
        self._job = find_job(*place, credentials, reach, way=way, job=given.job, start_size=start_size)

    @classmethod
    def of_elastic_job(cls, options: Mapping[str, Any], start_size: int | None) -> Self:
        defaults = {name: each.default for name, each in inspect.signature(init).parameters.items()}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"elastic() got an unexpected keyword argument {min(unknown)!r}")
        return cls(Way.EITHER, {**defaults, **options}, start_size)

    def opening(self) -> Opening[Group]:
        async def enter() -> Group:
            return (await self.enter())[0]

        return Opening(enter)

    async def enter(self) -> tuple[Group, bool]:
        """The group, and whether this process is a newcomer to it. Cancelling leaves nothing open."""
        runtime = Runtime(self._options, self._job.credentials)
        try:
            local, is_newcomer = await runtime.thread.call(entering.enter(runtime, self._job))
        except BaseException:
            await runtime.close_from_outside(None, 0)
            raise
        if local.rank == 0:  # most launchers leave the port to us, so the user cannot know it
            log.info("the job has formed; to see it, run: aiocoll status %s", show(*runtime.job_store.address))
        return await open_group(runtime, local, even_if_broken=is_newcomer), is_newcomer
