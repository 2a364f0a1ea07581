"""Holds the tensors of this process's Ray objects, and fetches those of others, through a pool.

A receiver asks for an object under a tag of its own, and the holder sends it or says why not. A pool's calls can be
given up, and concern only two members, so a transfer that fails harms no other.
"""

import asyncio
import concurrent.futures
import contextlib
import secrets
from typing import Any, NamedTuple

from .._base.threads import ControlThread
from .._diagnostics.diagnosis import raised
from .._model.member import Member
from .._pool.pool import Pool, pool
from .._rendezvous.launchers import RAY_METHOD
from ..errors import Error, PeerLostError

_POOL, _REQUEST = "ray-tensors", "request"


class Holder(NamedTuple):
    """The process that has an object's tensors."""

    member: Member  # whose role is its alone, and stays when it comes back to the pool with a new id
    actor: str | None


class Exchange:
    """Its methods are for any thread."""

    def __init__(self, actor: str | None) -> None:
        self._actor, self._objects = actor, dict[str, list[Any]]()
        self._answers: set[asyncio.Task[None]] = set()
        opening = pool(RAY_METHOD, role=secrets.token_hex(8), job=_POOL)
        self._thread = ControlThread()
        try:
            self._pool: Pool = self._thread.block_on(opening)
        except BaseException:
            self._thread.stop()
            raise
        self._serving = self._thread.submit(self._serve())

    def offer(self, id: str, tensors: list[Any]) -> Holder:
        self._objects[id] = tensors
        return Holder(self._pool.me, self._actor)

    def withdraw(self, id: str) -> None:
        self._objects.pop(id, None)

    def fetch(self, id: str, holder: Holder) -> concurrent.futures.Future[list[Any]]:
        """Start to fetch an object's tensors. Cancelling the future gives that up at once."""
        return self._thread.submit(self._fetch(id, holder))

    def close(self) -> None:
        self._serving.cancel()
        try:
            self._thread.block_on(self._pool.close(timeout=0))
        finally:
            self._thread.stop()

    async def _fetch(self, id: str, holder: Holder) -> list[Any]:
        member, tag = next(iter(self._pool.members(holder.member.role)), holder.member), secrets.token_hex(8)
        source = f"actor {holder.actor}" if holder.actor else "the process that made it"
        failure = f"object {id} cannot be fetched from {source}"
        try:
            await self._pool.send((id, tag), member, _REQUEST)
            _, answer = await self._pool.recv(member, tag)
        except PeerLostError as error:
            raise PeerLostError(f"{failure}: {error}", error.ranks) from None
        if isinstance(answer, str):
            raise Error(f"{failure}: {answer}")
        return list(answer)

    async def _serve(self) -> None:
        while True:
            member, (id, tag) = await self._pool.recv(tag=_REQUEST)
            self._answers.add(answer := asyncio.create_task(self._answer(member, id, tag)))
            answer.add_done_callback(self._answers.discard)

    async def _answer(self, member: Member, id: str, tag: str) -> None:
        # The receiver may have given up or died, or the pool have closed.
        with contextlib.suppress(TimeoutError, PeerLostError, RuntimeError):
            try:
                tensors = self._objects.get(id)
                answer = "it has been freed" if tensors is None else [tensor.detach() for tensor in tensors]
                await self._pool.send(answer, member, tag)
            except (TypeError, ValueError, RuntimeError, MemoryError) as error:
                await self._pool.send(raised(error), member, tag)
