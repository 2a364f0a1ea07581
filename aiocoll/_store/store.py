"""The store as users see it."""

from collections.abc import Iterable
from typing import Any, Self

from .._base.opening import Opening
from .._base.values import Duration, given_job_name, integer, seconds
from .._net.addresses import clean_host
from .._net.credentials import find_credentials
from .client import TIMEOUT, StoreClient, checked_key, connect_client
from .protocol import encode


class Store:
    """A client of a key-value store. Get one from `Group.store` or `connect_store`.

    Keys are strings, and those that start with "aiocoll/" are the library's. Values are plain msgpack values, so tuples
    come back as lists. The methods work from any loop, but not in a forked child. Each raises `TimeoutError` after
    `timeout`, and `StoreError` if the store is gone or refuses.
    """

    def __init__(self, client: StoreClient) -> None:
        self._client = client

    async def set(self, key: str, value: Any, *, timeout: Duration = TIMEOUT) -> None:
        """Store `value`. If this is cancelled, it may have been stored."""
        await self._client.ask(["set", checked_key(key)], encode(value), timeout)

    async def get(self, key: str, *, timeout: Duration = TIMEOUT) -> Any:
        """Return the value of `key`, once it has one. Cancelling is harmless."""
        return await self._client.await_keys(["get", checked_key(key)], timeout)

    async def wait(self, keys: Iterable[str], *, timeout: Duration = TIMEOUT) -> None:
        """Wait until each of `keys` has been set. Cancelling is harmless."""
        await self._client.await_keys(
            ["wait", [checked_key(key) for key in ([keys] if isinstance(keys, str) else keys)]], timeout
        )

    async def add(self, key: str, amount: int, *, timeout: Duration = TIMEOUT) -> int:
        """Add to a signed 64-bit integer, 0 if absent, and return the sum. If cancelled, it may have been added."""
        amount = integer(amount, "amount", -(2**63), 2**63 - 1)
        return int(await self._client.ask(["add", checked_key(key), amount], b"", timeout))

    async def compare_set(self, key: str, expected: Any, value: Any, *, timeout: Duration = TIMEOUT) -> Any:
        """Store `value` if the key holds `expected`, where None stands for absent; return what it now holds.

        Values are compared by their encoding: 1 is not 1.0, and the order of a dict's keys counts. If this is
        cancelled, the value may have been stored.
        """
        old = encode(expected)
        return await self._client.ask(["compare_set", checked_key(key), len(old)], old + encode(value), timeout)

    async def delete(self, key: str, *, timeout: Duration = TIMEOUT) -> bool:
        """Remove `key`, and return whether it was there. If this is cancelled, it may have been removed."""
        return bool(await self._client.ask(["delete", checked_key(key)], b"", timeout))

    async def barrier(self, name: str, rank: int, size: int, *, timeout: Duration = TIMEOUT) -> None:
        """Wait until ranks 0 to `size` - 1 have all entered. Cancelling withdraws this rank.

        The first timeout fails every waiting rank with `InitTimeoutError`. A rank that enters twice, or a differing
        `size`, fails them with `StoreError`. A barrier leaves nothing behind, and its name is free again at once.
        """
        await self._client.arrive(name, rank, size, b"", timeout)

    async def close(self) -> None:
        """Disconnect; calls in progress raise `StoreError`. If this is cancelled, call it again."""
        await self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


def connect_store(
    host: str,
    port: int,
    token: str | None = None,
    *,
    job: str | None = None,
    timeout: Duration = TIMEOUT,
    encrypt: bool | None = None,
) -> Opening[Store]:
    """Connect to a store, and give a `Store`. It tries for `timeout`, and then raises `StoreError`.

    Each job has keys and barriers of its own. This uses those of `job`, or else of AIOCOLL_JOB, or else of the one job
    that runs there as it connects, or else of a job with no name. `token` and `encrypt` are as for `init`. Await the
    result, or use it with `async with`. Cancelling leaves nothing open.
    """
    host, port, credentials = clean_host(host), integer(port, "port", 1, 65535), find_credentials(token, encrypt)
    limit = seconds(timeout, "timeout")
    name = given_job_name(job)

    async def connect() -> Store:
        return Store(await connect_client(host, port, credentials, name, limit))

    return Opening(connect)
