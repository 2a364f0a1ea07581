"""The checkpoint engine "aiocoll" for verl, which loads this module by its entry point."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_name, get_torch_device

from ._base.threads import ControlThread
from ._net.addresses import show
from ._pool.pool import Pool, pool
from ._store.server import serve_store
from ._weights.copying import read_dtype
from ._weights.subscription import Subscription, Update

_NAME = "actor"


class Meeting(NamedTuple):
    """Where the actor's rank 0 publishes. Ray carries it to the others."""

    address: str
    token: str


@CheckpointEngineRegistry.register("aiocoll")
class AiocollCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """Publishes from the actor's rank 0, and subscribes in each rollout worker.

    Both stay open from one update to the next, so that only changes travel.

    Args:
        bucket_size: Unused: no buffer is taken on the GPU.
        is_master: Whether this is the actor's rank 0.
        rollout_dtype: What to convert floating-point weights to, such as "bfloat16". By default they stay as they are.
        timeout: The seconds that a rollout worker waits for a version.
    """

    def __init__(
        self, bucket_size: int = 0, is_master: bool = False, rollout_dtype: Any = None, timeout: float = 1800.0
    ) -> None:
        self._is_master, self._dtype, self._patience = is_master, read_dtype(rollout_dtype), timeout
        self._thread = ControlThread()  # verl's calls come from several loops and threads, and some must block
        self._opened = contextlib.AsyncExitStack()
        self._meeting: Meeting | None = None
        self._pool: Pool
        self._updates: Subscription
        self._expected = self._bytes_reported = 0

    def prepare(self) -> dict[str, Any]:
        return self._thread.block_on(self._host()) if self._is_master else {}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        if not metadata[0]:
            raise ValueError("the actor's rank 0 must be the checkpoint engine's master")
        return {"source": [None] * actor_wg_world_size}, {"source": [metadata[0]] * rollout_world_size}

    def init_process_group(self, source: dict[str, Any] | None) -> None:
        if source is not None:
            self._thread.block_on(self._follow(Meeting(source["address"], source["token"])))
            self._expected = source["version"]

    def finalize(self) -> None:
        pass

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> dict[str, float]:
        """Publish, and wait for no worker. The metric is what has been sent since the last call."""
        # Every rank takes each weight, since making it is a collective. Its memory may then be used for the next.
        state = {name: self._on_host(weight) for name, weight in weights if self._is_master}
        return await self._thread.call(self._publish(state)) if self._is_master else {}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        state = await (await self._thread.call(self._next_update())).apply_in_thread()
        device = get_device_name() if get_torch_device().is_available() else "cpu"
        for name in list(state):
            yield name, state.pop(name).to(device)

    def _on_host(self, weight: torch.Tensor) -> torch.Tensor:
        dtype = getattr(torch, self._dtype) if self._dtype and weight.is_floating_point() else weight.dtype
        return weight.detach().to("cpu", dtype, copy=True)

    async def _host(self) -> dict[str, Any]:
        if self._meeting is None:
            host, token = ray.util.get_node_ip_address().strip("[]"), secrets.token_hex(32)
            store = await self._opened.enter_async_context(serve_store(host, 0, token=token))
            await self._enter(Meeting(f"tcp://{show(host, store.port)}", token), "actor")
            self._publisher = self._pool.publisher(_NAME)  # for good: another would count its versions from 1
        assert self._meeting is not None
        return {**self._meeting._asdict(), "version": self._publisher.version + 1}

    async def _follow(self, meeting: Meeting) -> None:
        if meeting != self._meeting:  # the actor may have been restarted
            await self._opened.aclose()
            await self._enter(meeting, "rollout")
            self._updates = self._pool.subscribe(_NAME)

    async def _enter(self, meeting: Meeting, role: str) -> None:
        entering = pool(meeting.address, role=role, token=meeting.token, job="verl")
        self._pool, self._meeting = await self._opened.enter_async_context(entering), meeting

    async def _publish(self, state: dict[str, torch.Tensor]) -> dict[str, float]:
        before, self._bytes_reported = self._bytes_reported, self._publisher.stats()["bytes_sent"]
        await self._publisher.publish(state)
        return {"checkpoint_engine/previous_sync_mbytes": (self._bytes_reported - before) / 2**20}

    async def _next_update(self) -> Update:
        try:
            async with asyncio.timeout(self._patience):
                async for update in self._updates:
                    if update.version >= self._expected:  # a new worker may first get the last one from the others
                        return update
        except TimeoutError:
            raise TimeoutError(
                f"version {self._expected} of the weights did not come in {self._patience:g} s"
            ) from None
        raise RuntimeError("the subscription has ended")
