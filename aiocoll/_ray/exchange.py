"""Holds the tensors of this process's Ray objects, and fetches those of others, through a pool.

A receiver asks for an object under a tag of its own, and the holder sends it or says why not. A pool's calls can be
given up, and concern only two members, so a transfer that fails harms no other.
"""

import asyncio
import concurrent.futures
import secrets
from collections.abc import Coroutine
from typing import Any, NamedTuple

from .._base.threads import ControlThread, ignore_outcome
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
        self._tasks: set[asyncio.Task[Any]] = set()
        opening = pool(RAY_METHOD, role=secrets.token_hex(8), job=_POOL, op_timeout=None)  # Ray has the deadlines
        self._thread = ControlThread()
        self._pool: Pool = self._thread.open_or_stop(opening)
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
            # If this is given up, the answer is still taken and dropped, or the holder would keep it for ever.
            receive = self._start(self._pool.recv(member, tag))
            _, answer = await asyncio.shield(receive)
        except PeerLostError as error:
            raise PeerLostError(f"{failure}: {error}", error.ranks) from None
        if isinstance(answer, str):
            raise Error(f"{failure}: {answer}")
        return list(answer)

    async def _serve(self) -> None:
        while True:
            member, (id, tag) = await self._pool.recv(tag=_REQUEST)
            self._start(self._answer(member, id, tag))

    async def _answer(self, member: Member, id: str, tag: str) -> None:
        try:
            tensors = self._objects.get(id)
            answer = "it has been freed" if tensors is None else [tensor.detach() for tensor in tensors]
            await self._pool.send(answer, member, tag)
        except PeerLostError:
            pass
        except Exception as error:
            await self._pool.send(raised(error), member, tag)

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that may be left to itself. It fails only if the other member is lost, or the pool closes."""
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(ignore_outcome)
        return task
