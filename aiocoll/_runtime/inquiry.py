"""Asks a store for its jobs and pools, and their members how they fare, for `aiocoll status`."""

import asyncio
import contextlib
import math
from typing import Any

from .._diagnostics.answers import Answer
from .._diagnostics.overview import Host, Overview
from .._diagnostics.survey import Survey
from .._net.addresses import show
from .._net.bookmarks import StoreAccess
from .._net.credentials import Credentials
from .._net.messages import recv_message, send_message, typed
from .._rendezvous.peer import Peer, read_numbered_peers, read_peers
from .._store.client import Connection
from .._store.registrations import split_topic
from ..errors import AuthError, StoreError
from .endpoint import MAX_MESSAGE, request
from .status import SERVICE

_AT_ONCE = 256  # connections, well within the usual limit on descriptors


class Inquiry:
    """One look at some stores. A store that it meets again, under another address, has nothing more to show."""

    def __init__(self, name: str | None, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._seen: set[str] = set()

    async def ask_store(self, store: StoreAccess) -> list[Overview]:
        where = show(store.host, store.port)
        try:
            async with asyncio.timeout(self._timeout):
                with contextlib.closing(connection := await Connection.open(*store)):
                    if connection.hello.id in self._seen:
                        return []
                    self._seen.add(connection.hello.id)
                    jobs = typed(
                        await connection.request(["jobs"], b"", math.inf), list[tuple[str, list[Any], list[Any], int]]
                    )
                    pools = typed(await connection.request(["pools"], b"", math.inf), dict[str, dict[int, Any]])
        except OSError as error:
            why = str(error) or (
                f"nothing came in {self._timeout:g} s; the process that hosts it may be frozen or hold the GIL"
            )
            raise StoreError(f"no store answers at {where}: {why}") from None

        async def of_job(name: str, members: list[Any], applicants: list[Any], launchers: int) -> Overview:
            peers = [peer.replace(address=connection.seen_from_here(peer.address)) for peer in read_peers(members)]
            waiting = [Host(peer.host, peer.pid) for peer in read_peers(applicants)]
            survey = await self._survey(peers, store.credentials, is_pool=False)
            return survey.overview(name=name, store=where, applicants=waiting, idle_launchers=launchers)

        async def of_pool(name: str, cards: dict[int, Any]) -> Overview:
            peers = read_numbered_peers(dict(sorted(cards.items())), connection.seen_from_here)
            name, weights = split_topic(name)
            survey = await self._survey(peers, store.credentials, is_pool=True)
            return survey.overview(name=name, store=where, weights=weights)

        return await asyncio.gather(
            *(of_job(*job) for job in jobs if self._is_wanted(job[0])),
            *(of_pool(name, cards) for name, cards in pools.items() if self._is_wanted(name)),
        )

    def _is_wanted(self, name: str) -> bool:
        return self._name is None or f"{split_topic(name)[0]}/".startswith(f"{self._name}/")

    async def _survey(self, peers: list[Peer], credentials: Credentials, *, is_pool: bool) -> Survey:
        by_name = {peer.local_name: peer for peer in peers}  # not by host and pid, which containers share
        survey = Survey({name: peer.member for name, peer in by_name.items()}, is_pool)

        async def ask(name: str, groups: list[str]) -> None:
            with contextlib.suppress(OSError, AuthError):
                async with self._turns, asyncio.timeout(self._timeout):
                    with await request((by_name[name].address, by_name[name].port), credentials, SERVICE) as sock:
                        await send_message(sock, groups)
                        survey.add(name, await recv_message(sock, MAX_MESSAGE, Answer))

        await asyncio.gather(*(ask(name, []) for name in by_name))
        # One witness for each group with gaps: if every rank described every other, the traffic would be quadratic.
        await asyncio.gather(*(ask(name, groups) for name, groups in survey.witnesses().items()))
        return survey
