"""Passes our store's address through the store of torchrun's agent, which holds MASTER_PORT."""

import importlib
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .._base.threads import in_daemon_thread
from ..errors import StoreError

_KEY = "aiocoll/store"


class Agent:
    """A notice of where our store is, and of its id.

    A notice outlives its store, over restarts and from one `init` to the next. Readers therefore check the id, and
    read again when they retry. That needs no count of restarts, on which the nodes of a job need not agree.
    """

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self._client: Any = None

    async def read(self) -> tuple[str, int, str] | None:
        """The host, port and id last posted. Cancelling abandons the request."""
        notice = await self._ask(lambda client: client.check([_KEY]) and client.get(_KEY))
        return tuple(json.loads(notice)) if notice else None

    async def post(self, host: str, port: int, store_id: str) -> None:
        """Replace the notice. If this is cancelled, it may still be replaced."""
        await self._ask(lambda client: client.set(_KEY, json.dumps([host, port, store_id])))

    async def _ask(self, request: Callable[[Any], Any]) -> Any:
        def ask() -> Any:
            if self._client is None:
                distributed = importlib.import_module("torch.distributed")
                self._client = distributed.TCPStore(*self._address, is_master=False, timeout=timedelta(seconds=60))
            return request(self._client)

        try:
            return await in_daemon_thread(ask)
        except (ImportError, RuntimeError) as error:
            raise StoreError(f"cannot use the store of torchrun's agent: {error}") from error
