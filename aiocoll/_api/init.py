"""The ways into a job."""

import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from .._backends.executor import find_backend
from .._base.opening import Opening
from .._base.values import Duration, choice, integer, seconds
from .._membership import newcomers
from .._rendezvous.launchers import Target, find_target
from .._runtime import new_groups
from .._runtime.communicator import Mesh
from .._runtime.runtime import Node, Options
from ..backend import Backend
from .group import Group, open_group

T = TypeVar("T")

SHORTEST_PEER_TIMEOUT = 0.05  # a healthy process can be off the processor for about this long


def init(
    init_method: str = "env://",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: Duration = 300.0,
    op_timeout: Duration = 600.0,
    peer_timeout: Duration = 30.0,
    token: str | None = None,
    transport: str = "auto",
    backend: str | Backend | type[Backend] | None = None,
    device: int | None = None,
) -> Opening[Group]:
    """Meet the other ranks. Await the result, or use it with `async with`; it gives a `Group` once all are connected.

    `init_method` is `env://` or `tcp://host:port`. `timeout` bounds the meeting, `op_timeout` is the default for each
    call, and a peer that is silent for `peer_timeout` counts as lost. `token` is a shared secret, by default
    AIOCOLL_TOKEN. `transport="tcp"` turns shared memory off, as does AIOCOLL_TRANSPORT. With `device`, a CUDA ordinal,
    the GPU communicator is ready on return. Cancelling leaves nothing open.
    """
    options = _options(timeout, op_timeout, peer_timeout, transport, backend, device)
    target = find_target(init_method, rank, world_size, token)
    return Opening(lambda: _enter(new_groups.found, target, options))


def join(
    init_method: str = "env://",
    *,
    timeout: Duration = 300.0,
    op_timeout: Duration = 600.0,
    peer_timeout: Duration = 30.0,
    token: str | None = None,
    transport: str = "auto",
    backend: str | Backend | type[Backend] | None = None,
    device: int | None = None,
) -> Opening[Group]:
    """Wait to be taken into a running job by its next `admit()` or `recover()`. Otherwise like `init`."""
    options = _options(timeout, op_timeout, peer_timeout, transport, backend, device)
    target = find_target(init_method, None, None, token, joining=True)
    return Opening(lambda: _enter(newcomers.join, target, options))


def run(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` on uvloop."""
    return uvloop.run(main)


def _options(
    timeout: Duration, op_timeout: Duration, peer_timeout: Duration, transport: str, backend: Any, device: int | None
) -> Options:
    transport = choice(transport, "transport", ("auto", "tcp"))
    if transport == "auto":
        transport = choice(
            os.environ.get("AIOCOLL_TRANSPORT", "").strip() or "auto", "AIOCOLL_TRANSPORT", ("auto", "tcp")
        )
    if (silence := seconds(peer_timeout, "peer_timeout")) < SHORTEST_PEER_TIMEOUT:
        raise ValueError(f"peer_timeout must be at least {SHORTEST_PEER_TIMEOUT} s, got {silence:g}")
    if isinstance(device, str):
        raise TypeError(f"device must be a CUDA ordinal, such as device=0 for 'cuda:0', not {device!r}")
    return Options(
        timeout=seconds(timeout, "timeout"),
        op_timeout=seconds(op_timeout, "op_timeout"),
        peer_timeout=silence,
        shared_memory=transport == "auto",
        backend=find_backend(backend),
        device=None if device is None else integer(device, "device", 0, 2**31 - 1),
    )


async def _enter(
    way_in: Callable[[Node, Target], Coroutine[Any, Any, Mesh]], target: Target, options: Options
) -> Group:
    node = Node(options, target.token)
    try:
        mesh = await node.thread.call(way_in(node, target))
    except BaseException:
        await node.close_from_outside(None, 0)
        raise
    return await open_group(mesh, even_if_broken=way_in is newcomers.join)
