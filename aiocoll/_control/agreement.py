"""A user's vote, on the control loop, where it goes on whatever becomes of the caller."""

import asyncio
import concurrent.futures
import logging
import time

from .._values import finite
from ..errors import OpTimeoutError
from .consensus import Ballot
from .diagnosis import Status
from .mesh import Mesh

log = logging.getLogger("aiocoll")


class Agreement:
    """Made in any thread, which casts the vote."""

    def __init__(self, mesh: Mesh, ok: bool, timeout: float) -> None:
        async def vote() -> Ballot:
            return Ballot(mesh, ok)

        self._mesh, self._timeout, self._started = mesh, timeout, time.monotonic()
        self._ballot: concurrent.futures.Future[Ballot] = mesh.node.thread.submit(vote())

    @property
    def reached(self) -> bool:
        return self._ballot.done() and self._ballot.result().task.done()

    async def verdict(self) -> bool:
        """A timeout or cancelling breaks the group."""
        ballot = await asyncio.shield(asyncio.wrap_future(self._ballot))
        try:
            await asyncio.wait([ballot.task], timeout=finite(self._timeout - self._elapsed()))
        except asyncio.CancelledError:
            if not self.reached:
                self._give_up(ballot, f"was cancelled after {self._elapsed() * 1e3:.0f} ms (")
            raise
        if self.reached:
            return bool(ballot.task.result()["agreed"])
        elapsed = self._elapsed()
        line = self._give_up(ballot, f"timed out after {elapsed * 1e3:.0f} ms (timeout {self._timeout * 1e3:.0f} ms; ")
        raise OpTimeoutError(
            line,
            rank=self._mesh.rank,
            seq=None,
            op="agree",
            numel_in=0,
            numel_out=0,
            timeout=self._timeout,
            elapsed=elapsed,
            missing=ballot.missing,
        )

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _give_up(self, ballot: Ballot, what: str) -> str:
        mesh, statuses = self._mesh, self._mesh.core.survey()
        late = mesh.witness.absences([Status.read(statuses[rank]) for rank in ballot.missing])
        line = f'rank {mesh.rank}: agree {what}group "{mesh.name}"). {late}'.rstrip()
        log.error("%s", line)
        mesh.abort(line)
        return line
