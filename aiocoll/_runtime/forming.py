"""Forms the group of a view. No rank returns before all have connected."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from .._base.values import finite, name_ranks
from .._net.sockets import OUT_OF_DESCRIPTORS
from ..errors import GroupError, InitTimeoutError
from .connector import Connector
from .local_group import Greeting, LocalGroup, View
from .runtime import Runtime

# Awaits a phase of forming, and may cut it short. It is told whether the connections are already up.
Watch: TypeAlias = Callable[[Awaitable[Any], bool], Awaitable[Any]]


def is_own_failure(error: Exception) -> bool:
    """Whether forming failed in this process, and not for something that a peer did or failed to do."""
    return not isinstance(error, GroupError | TimeoutError | ConnectionError)


async def form(runtime: Runtime, view: View, rank: int, timeout: float, watch: Watch) -> LocalGroup:
    """If this fails or is cancelled, the peers see this rank's connections end, and fail too.

    Those that it had yet to connect to see nothing, so the caller must pass on any failure that `is_own_failure`.
    """
    group, store = None, runtime.job_store
    try:
        with Connector(runtime.endpoint, runtime.credentials, view.id, rank, view.peers) as connector:
            async with asyncio.timeout(finite(timeout)):
                await watch(connector.connect(), False)
                greeting = Greeting(connector.first_neighbour, store.store_id if store.hosting else None)
                group = runtime.open_group(view, rank, connector)
                await watch(group.greet(greeting), True)
    except BaseException as error:
        if group is not None:
            group.begin_close(0)
        if isinstance(error, OSError) and error.errno in OUT_OF_DESCRIPTORS:
            peer = view.peers[rank]
            raise OSError(
                error.errno,
                f'pid {peer.pid} on {peer.host} ran out of file descriptors while forming group "{view.name}"; '
                "raise its `ulimit -n`, or close some groups",
            ) from error
        if type(error) is not TimeoutError:
            raise
        missing = group.control.unheard("greeting") if group else connector.missing
        where = f" (the first at {connector.address(missing[0])})" if missing else ""
        raise InitTimeoutError(
            f'rank {rank}: {name_ranks(missing)} of group "{view.name}" did not connect within {timeout:g} s{where}. '
            "Check that the ranks can reach each other, and set AIOCOLL_INTERFACE if hosts have several addresses.",
            missing,
        ) from None
    return group
