"""A user's vote, on the control loop, where it goes on whatever becomes of the caller."""

import asyncio
import threading
import time
from collections.abc import Callable

from .._base import log
from .._base.threads import ControlThread, outcome_of
from .._base.values import finite
from .._runtime.ballots import ADMIT, AGREE
from .._runtime.local_group import LocalGroup
from ..errors import OpTimeoutError
from .recovery import Recovery

_COUNTING = 0.5  # past the deadline, once all have voted: only a rank that freezes just then needs more


class Agreement:
    """Made in any thread, which enters the vote. `ok` is asked, on the control loop, once every rank has come."""

    def __init__(
        self, thread: ControlThread, group: LocalGroup, recovery: Recovery, ok: Callable[[], bool], timeout: float
    ) -> None:
        self._group, self._ok, self._timeout, self._started = group, ok, timeout, time.monotonic()
        self._cast = self._withdrawn = False
        self._lock = threading.Lock()
        self.answer = thread.submit(self._vote(recovery))

    def withdraw(self) -> bool:
        """Vote no after all, so that no rank acts on an answer that this one misses. False if it is too late."""
        with self._lock:
            self._withdrawn = True
            return not self._cast

    async def _vote(self, recovery: Recovery) -> bool:
        group = self._group
        if recovery.begun:  # it answers no to the peers' votes, so no is what they all get
            return False
        async with group.ballots.turn:
            while not group.successor:
                await group.ballots.convene(AGREE)
                with self._lock:
                    self._cast, ok = True, self._ok() and not self._withdrawn
                votes = (await group.ballots.poll(ok)).values()
                if ADMIT not in votes:
                    return all(vote is True for vote in votes)
                self._cast = False  # a rank was still in an admit() that has now failed, and has yet to vote
        return False

    async def verdict(self) -> bool:
        """A timeout or cancelling breaks the group."""
        voting = self._group.control.spawn(outcome_of(self.answer))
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
            rank=self._group.rank,
            seq=None,
            op="agree",
            numel_in=0,
            numel_out=0,
            timeout=self._timeout,
            elapsed=elapsed,
            missing=self._group.ballots.absentees(),
        )

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _give_up(self, what: str) -> str:
        group = self._group
        self.withdraw()
        late = group.faults.absences(group.ballots.absentees())
        line = f'rank {group.rank}: agree {what}group "{group.view.name}"). {late}'.rstrip()
        log.error("%s", line)
        group.faults.abort(line)
        return line
