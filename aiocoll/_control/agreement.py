"""A user's vote, on the control loop, where it goes on whatever becomes of the caller."""

import asyncio
import concurrent.futures
import logging
import time

from .._values import finite
from ..errors import OpTimeoutError
from .consensus import ADMIT, absentees, convene
from .mesh import Mesh

log = logging.getLogger("aiocoll")


async def _vote(mesh: Mesh, ok: bool) -> bool:
    if mesh.recovery:  # it answers no to the peers' votes, so no is what they all get
        return False
    async with mesh.turn:
        while not mesh.successor:
            calls = (await convene(mesh, ok)).values()
            if ADMIT not in calls:  # else a rank was still in an admit() that has now failed, and has yet to vote
                return all(call is True for call in calls)
    return False


class Agreement:
    """Made in any thread, which casts the vote."""

    def __init__(self, mesh: Mesh, ok: bool, timeout: float) -> None:
        async def start() -> asyncio.Task[bool]:
            return mesh.spawn(_vote(mesh, ok))

        self._mesh, self._timeout, self._started = mesh, timeout, time.monotonic()
        self._voting: concurrent.futures.Future[asyncio.Task[bool]] = mesh.node.thread.submit(start())

    @property
    def reached(self) -> bool:
        return self._voting.done() and self._voting.result().done()

    async def verdict(self) -> bool:
        """A timeout or cancelling breaks the group."""
        voting = await asyncio.shield(asyncio.wrap_future(self._voting))
        try:
            await asyncio.wait([voting], timeout=finite(self._timeout - self._elapsed()))
        except asyncio.CancelledError:
            if not self.reached:
                self._give_up(f"was cancelled after {self._elapsed() * 1e3:.0f} ms (")
            raise
        if self.reached:
            return voting.result()
        elapsed = self._elapsed()
        raise OpTimeoutError(
            self._give_up(f"timed out after {elapsed * 1e3:.0f} ms (timeout {self._timeout * 1e3:.0f} ms; "),
            rank=self._mesh.rank,
            seq=None,
            op="agree",
            numel_in=0,
            numel_out=0,
            timeout=self._timeout,
            elapsed=elapsed,
            missing=absentees(self._mesh),
        )

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _give_up(self, what: str) -> str:
        mesh = self._mesh
        line = f'rank {mesh.rank}: agree {what}group "{mesh.name}"). {mesh.absences(absentees(mesh))}'.rstrip()
        log.error("%s", line)
        mesh.abort(line)
        return line
