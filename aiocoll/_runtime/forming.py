"""Forms the group of a view. No rank returns before all have opened it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from .._base.values import finite, name_ranks
from .._net.reach import ADVICE
from .._net.sockets import OUT_OF_DESCRIPTORS
from ..errors import GroupError, InitTimeoutError
from .connector import Connector
from .local_group import LocalGroup, View
from .runtime import Runtime

LAST_WORD = 0.5  # for the news that explains a loss: the store's answer, or what the parent group saw

# Awaits a phase of forming, and may cut it short. It is told whether every rank has already opened the group.
Watch: TypeAlias = Callable[[Awaitable[Any], bool], Awaitable[Any]]


def is_own_failure(error: Exception) -> bool:
    """Whether forming failed in this process, and not for something that a peer did or failed to do."""
    return not isinstance(error, GroupError | TimeoutError | ConnectionError)


async def form(
    runtime: Runtime,
    view: View,
    rank: int,
    timeout: float,
    watch: Watch = lambda phase, _: phase,
    parent: LocalGroup | None = None,
    ranks: Sequence[int] = (),
) -> LocalGroup:
    """Form the group of a view. That begins with these `ranks` of `parent`, whose control channels it shares.

    If this fails or is cancelled, only the peers that have had this rank's greeting see it leave. So the caller must
    pass on any failure that `is_own_failure`.
    """
    group: LocalGroup | None = None

    async def open_group() -> None:
        nonlocal group
        await connector.connect()
        group = runtime.open_group(view, rank, connector, parent, ranks)
        await group.until_greeted()

    try:
        known = {rank, *range(len(ranks))}
        with Connector(runtime.endpoint, runtime.credentials, view.id, rank, view.peers, known) as connector:
            async with asyncio.timeout(finite(timeout)):
                await watch(open_group(), False)
                assert group is not None
                await watch(group.until_formed(), True)
    except BaseException as error:
        missing = [peer for peer in group.core.awaited() if peer != rank] if group else connector.missing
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
        where = f" (the first at {connector.address(missing[0])})" if missing else ""
        raise InitTimeoutError(
            f'rank {rank}: {name_ranks(missing)} of group "{view.name}" did not connect within {timeout:g} s{where}. '
            f"Each rank must reach every other. {ADVICE}",
            missing,
        ) from None
    return group
