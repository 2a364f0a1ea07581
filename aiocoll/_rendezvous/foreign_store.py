"""Finds our store through another framework's: that of torchrun's agent, or of a `torch.distributed` process group.

Each rank says there where it runs. Rank 0 then hosts our store where all can reach it, and posts a notice of that. A
notice outlives its store, over restarts and from one `init` to the next, so readers check the id that it gives.
"""

import contextlib
import functools
import importlib
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import msgspec

from .._base.machine import network_id
from .._base.threads import in_daemon_thread
from .._net.addresses import LOOPBACK, bind_address, family_of, host_of, resolve, socket_name
from .._net.reach import chosen_interface
from ..errors import StoreError

T = TypeVar("T")
_NOTICE = "aiocoll/store"


class ForeignStore(Protocol):
    def set(self, key: str, value: str, /) -> Any: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> Any: ...


class StoreAddress(NamedTuple):
    host: str
    port: int
    store_id: str


class Place(NamedTuple):
    network: str
    store_host: str | None  # this rank's name for the foreign store's machine


class ForeignRendezvous:
    """Our keys in the foreign store. Cancelling a coroutine abandons its request, which may still take effect."""

    def __init__(self, connect: Callable[[], ForeignStore], host: str | None) -> None:
        self._connect: Callable[[], ForeignStore] | None = functools.cache(connect)
        self.host = host

    @classmethod
    def of_torchrun(cls, host: str, port: int) -> Self:
        def connect() -> Any:
            distributed = importlib.import_module("torch.distributed")
            return distributed.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=60))

        return cls(connect, host)

    def close(self) -> None:
        """Let go of the store, whose file or port torch gives up only with the last reference."""
        self._connect = None

    async def read(self) -> StoreAddress | None:
        text = await self._ask(lambda store: store.get(_NOTICE) if store.check([_NOTICE]) else None)
        with contextlib.suppress(msgspec.DecodeError):  # as another release may have left it
            return msgspec.json.decode(text, type=StoreAddress) if text else None
        return None

    async def post(self, notice: StoreAddress, size: int) -> None:
        def post(store: ForeignStore) -> None:
            store.set(_NOTICE, msgspec.json.encode(notice).decode())
            for rank in range(size):  # after a restart the ranks may be elsewhere
                store.delete_key(_place_key(rank))

        await self._ask(post)

    async def sign_in(self, rank: int) -> None:
        place = msgspec.json.encode(Place(network_id(), self.host)).decode()
        await self._ask(lambda store: store.set(_place_key(rank), place))

    async def places(self, size: int) -> list[Place] | None:
        """Return each rank's place, or None until all have come. torch's own wait names no rank, and ignores Ctrl-C."""
        keys = list(map(_place_key, range(size)))
        texts = await self._ask(lambda store: list(map(store.get, keys)) if store.check(keys) else None)
        with contextlib.suppress(msgspec.DecodeError):
            return [msgspec.json.decode(text, type=Place) for text in texts] if texts else None
        return None

    async def missing(self, size: int) -> list[int]:
        return await self._ask(lambda store: [rank for rank in range(size) if not store.check([_place_key(rank)])])

    async def _ask(self, request: Callable[[ForeignStore], T]) -> T:
        def ask() -> T:
            assert self._connect is not None
            return request(self._connect())

        try:
            return await in_daemon_thread(ask)
        except (ImportError, RuntimeError) as error:
            raise StoreError(f"cannot use torch's store, through which the ranks find each other: {error}") from error


def _place_key(rank: int) -> str:
    return f"aiocoll/place/{rank}"


async def choose_address(places: list[Place]) -> tuple[str, str | None]:
    """Return the address by which the others reach rank 0, and the one on which it listens."""
    if interface := chosen_interface():
        return interface, interface
    remote = [place.store_host for place in places if place.network != places[0].network]
    if not remote:
        return LOOPBACK, LOOPBACK
    landmark = remote[0] or socket.gethostname()
    with contextlib.suppress(OSError):
        return landmark, await bind_address(landmark)
    address = (await resolve(landmark))[0]  # that store is on another machine: use the interface that leads there
    with socket.socket(family_of(address), socket.SOCK_DGRAM) as route:
        route.connect(socket_name(address, 9))  # sends nothing
        return (local := host_of(route.getsockname())), local
