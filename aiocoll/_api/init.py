"""The ways into a job."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from .._base import log
from .._base.opening import Opening
from .._base.values import Duration
from .._net.addresses import show
from .._net.credentials import find_credentials
from .._net.reach import Ports, find_reach
from .._rendezvous.launchers import JobAddress, find_job
from .._runtime import joining
from .._runtime.local_group import LocalGroup
from .._runtime.new_groups import form_world
from .._runtime.options import Options, Transport, read_options
from .._runtime.runtime import Runtime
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
    token: str | None = None,
    encrypt: bool = False,
    ports: Ports | None = None,
    advertise: str | None = None,
    transport: Transport | str = "auto",
    backend: str | Backend | type[Backend] | None = None,
    device: int | None = None,
    voting: bool = True,
) -> Opening[Group]:
    """Meet the other ranks. Await the result, or use it with `async with`; it gives a `Group` once all are connected.

    `init_method` is `env://` or `tcp://host:port`. `timeout` bounds the meeting, `op_timeout` is the default for each
    call, and a peer that is silent for `peer_timeout` counts as lost. `token` is a shared secret, by default
    AIOCOLL_TOKEN. `transport="tcp"` turns shared memory off, as does AIOCOLL_TRANSPORT. With `device`, a CUDA ordinal,
    the GPU communicator is ready on return. Cancelling leaves nothing open.

    `encrypt` puts TLS on every TCP connection, `ports` is where this rank may listen, and `advertise` is how peers
    reach it behind NAT. AIOCOLL_ENCRYPT, AIOCOLL_PORTS and AIOCOLL_ADVERTISE do the same.

    A rank with `voting=False` takes part in every call, but the quorum of `recover` counts only the others.
    """
    options = read_options(timeout, op_timeout, peer_timeout, transport, backend, device, voting)
    job = find_job(init_method, rank, world_size, find_credentials(token, encrypt), find_reach(ports, advertise))
    return Opening(lambda: _enter(form_world, job, options))


def join(
    init_method: str = "env://",
    *,
    timeout: Duration = 300.0,
    op_timeout: Duration = 600.0,
    peer_timeout: Duration = 30.0,
    token: str | None = None,
    encrypt: bool = False,
    ports: Ports | None = None,
    advertise: str | None = None,
    transport: Transport | str = "auto",
    backend: str | Backend | type[Backend] | None = None,
    device: int | None = None,
    voting: bool = True,
) -> Opening[Group]:
    """Wait to be taken into a running job by its next `admit()` or `recover()`. Otherwise like `init`."""
    options = read_options(timeout, op_timeout, peer_timeout, transport, backend, device, voting)
    job = find_job(
        init_method, None, None, find_credentials(token, encrypt), find_reach(ports, advertise), joining=True
    )
    return Opening(lambda: _enter(joining.join, job, options))


def run(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` on uvloop."""
    return uvloop.run(main)


async def _enter(
    way_in: Callable[[Runtime, JobAddress], Coroutine[Any, Any, LocalGroup]], job: JobAddress, options: Options
) -> Group:
    runtime = Runtime(options, job.credentials)
    try:
        local = await runtime.thread.call(way_in(runtime, job))
    except BaseException:
        await runtime.close_from_outside(None, 0)
        raise
    if way_in is form_world and local.rank == 0:  # most launchers leave the port to us, so the user cannot know it
        log.info("the job has formed; to see it, run: aiocoll status %s", show(*runtime.job_store.address))
    return await open_group(runtime, local, even_if_broken=way_in is joining.join)
