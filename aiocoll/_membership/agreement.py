"""A user's vote, on the control loop, where it goes on whatever becomes of the caller."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

from .._base.threads import outcome_of
from .._base.values import finite
from .._runtime.ballots import ADMIT, AGREE, absentees, convene, poll
from .._runtime.communicator import Mesh
from ..errors import OpTimeoutError

log = logging.getLogger("aiocoll")

_COUNTING = 0.5  # past the deadline, once all have voted: only a rank that freezes just then needs more


class Agreement:
    """Made in any thread, which enters the vote. `ok` is asked, on the control loop, once every rank has come."""

    def __init__(self, mesh: Mesh, ok: Callable[[], bool], timeout: float) -> None:
        self._mesh, self._ok, self._timeout, self._started = mesh, ok, timeout, time.monotonic()
        self._cast = self._withdrawn = False
        self._lock = threading.Lock()
        self.answer = mesh.node.thread.submit(self._vote())

    def withdraw(self) -> bool:
        """Vote no after all, so that no rank acts on an answer that this one misses. False if it is too late."""
        with self._lock:
            self._withdrawn = True
            return not self._cast

    async def _vote(self) -> bool:
        mesh = self._mesh
        if mesh.recovery:  # it answers no to the peers' votes, so no is what they all get
            return False
        async with mesh.turn:
            while not mesh.successor:
                await convene(mesh, AGREE)
                with self._lock:
                    self._cast, ok = True, self._ok() and not self._withdrawn
                votes = (await poll(mesh, ok)).values()
                if ADMIT not in votes:
                    return all(vote is True for vote in votes)
                self._cast = False  # a rank was still in an admit() that has now failed, and has yet to vote
        return False

    async def verdict(self) -> bool:
        """A timeout or cancelling breaks the group."""
        voting = self._mesh.spawn(outcome_of(self.answer))
        try:
            await asyncio.wait([voting], timeout=finite(self._timeout - self._elapsed()))
            if not self.answer.done() and not self.withdraw():
                await asyncio.wait([voting], timeout=_COUNTING)
        except asyncio.CancelledError:
            if not self.answer.done():
                self._give_up(f"was cancelled after {self._elapsed() * 1e3:.0f} ms (")
            raise
        if self.answer.done():
            return self.answer.result()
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
        self.withdraw()
        line = f'rank {mesh.rank}: agree {what}group "{mesh.name}"). {mesh.absences(absentees(mesh))}'.rstrip()
        log.error("%s", line)
        mesh.abort(line)
        return line
