"""Gives a backend the little of its group that it may use."""

import asyncio
from collections.abc import Sequence
from typing import Any

from .._backends.executor import ExecutorContext
from .._base.values import name_ranks
from .._plans.algorithms.hosts import hosts_of
from .._store.protocol import decode, encode
from .local_group import LocalGroup
from .runtime import Runtime


class _BackendContext:
    """Implements `backend.Context` for one group."""

    def __init__(self, runtime: Runtime, group: LocalGroup) -> None:
        self._runtime, self._group = runtime, group
        self.rank, self.size, self.device = group.rank, group.size, runtime.options.device

    def exchange(self, value: Any, *, topic: str = "", ranks: Sequence[int] | None = None) -> list[Any]:
        group, control = self._group, self._group.control
        if ranks is not None and self.rank not in ranks:
            raise ValueError(f"rank {self.rank} is not among {name_ranks(ranks)}")
        try:  # here, so that a bad value fails in the sender, and the sender's own comes back as the others' do
            value = decode(encode(value))
        except TypeError as error:
            raise TypeError(f"exchange() takes what the store does, and {error}") from None

        async def swap() -> list[Any]:
            if ranks is None and group.is_world:
                name = f"aiocoll/{group.view.id}/{topic}"
                return await self._runtime.job_store.client.gather(name, self.rank, self.size, value, None)
            # The rank that hosts the store may take no part, and so may have left.
            label = control.next_label(f"backend {topic} {None if ranks is None else list(ranks)} ")
            return await control.exchange(label, value, Any, ranks)

        return self._runtime.thread.block_on(control.unless_broken(swap()))


def executor_context(runtime: Runtime, group: LocalGroup) -> ExecutorContext:
    async def meet(topic: str, timeout: float) -> None:
        group.control.tell(topic, None)
        await asyncio.wait_for(group.control.collect(topic, None), timeout)

    shared, peers = _BackendContext(runtime, group), group.view.peers
    encrypts = peers[0].encrypt is not False and len({peer.machine for peer in peers}) > 1
    newcomers = frozenset(rank for rank, peer in enumerate(peers) if peer.on_probation)
    return ExecutorContext(
        group.view.id,
        group.core,
        group.faults,
        shared,
        encrypts,
        newcomers,
        lambda *at: runtime.thread.block_on(meet(*at)),
        hosts_of(tuple(greeting.first_neighbour for greeting in group.greetings)),
    )
