"""Waits for the outcome of `agree`, `recover` and `admit`, and says why none came.

The membership machine goes on whatever becomes of a caller, so one that gives up cannot leave the others half way.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

from .._base import log
from .._base.values import finite, name_ranks, printable
from .._membership import events
from .._membership.events import Action
from .._membership.messages import Shortfall
from .._rendezvous.meeting import report_intervals
from .._rendezvous.peer import Peer
from ..errors import AbortedError, Error, GroupError, InitTimeoutError, OpTimeoutError, PeerLostError
from .driver import Vote
from .joining import forming_timeout
from .local_group import LocalGroup
from .runtime import SUPERSEDED, Runtime
from .successor import SuccessorBuilder

_COUNTING = 0.5  # past the deadline, once all have voted: only a rank that freezes just then needs more
# A wait asks who has come after this share of its timeout, or after so many seconds, and allows for the answers.
_ROLL_CALL_SHARE, _LATEST_ROLL_CALL, _ROLL_CALL_TIME = 0.25, 5.0, 0.07


class Changes:
    """Turns the machine's actions into the outcomes of calls. Its coroutines run on the control loop."""

    def __init__(self, runtime: Runtime, group: LocalGroup) -> None:
        self._runtime, self._group = runtime, group
        self._membership, self._driver = group.membership, group.driver
        self._builder = SuccessorBuilder(runtime, group)
        self._install: events.Install | None = None
        self._refusals: list[events.FailRecovery] = []
        self._ended_admissions: set[int] = set()  # at which no newcomer got in, until their callers have seen that
        self._shortfall: Shortfall | None = None
        self._shortfalls = 0
        self._driver.send_changes_to(self._on_action)

    def _on_action(self, action: Action) -> None:
        match action:
            case events.Install():
                self._install = action
            case events.EndAdmission(number):
                self._ended_admissions.add(number)
            case events.FailRecovery() if not self._membership.recovering:  # or else it has been called again since
                self._refusals.append(action)
            case Shortfall():
                self._shortfall = action
                self._shortfalls += 1
            case events.Form():
                self._shortfall = None
        self._builder.perform(action)  # last, so that whoever sees the successor finds `_install` set

    def has_dead_ranks(self, successor: LocalGroup) -> bool:
        """Whether this successor is an inherited view that lists dead ranks. Every survivor gets the same answer."""
        return self._install is not None and self._install.is_stale and successor.lineage.follows(self._group.lineage)

    async def answer(self, vote: Vote, started: float, timeout: float) -> bool:
        """Wait for an answer that the engine did not bring. A timeout or cancelling makes the vote a no if it can."""
        group = self._group

        def answered() -> bool:
            return vote.answer is not None or self._install is not None

        try:
            with group.waiting_in("agree"):
                if not await self._wait_with_roll_call(answered, started + timeout - time.monotonic()):
                    await self._wait(answered, 0 if self._driver.withdraw(vote) else _COUNTING)
        except asyncio.CancelledError:
            if not answered():
                self._give_up(vote, f"was cancelled after {(time.monotonic() - started) * 1e3:.0f} ms (")
            raise
        if answered():
            return bool(vote.answer)
        elapsed = time.monotonic() - started
        raise OpTimeoutError(
            self._give_up(vote, f"timed out after {elapsed * 1e3:.0f} ms (timeout {timeout * 1e3:.0f} ms; "),
            rank=group.rank,
            seq=None,
            op="agree",
            numel_in=0,
            numel_out=0,
            timeout=timeout,
            elapsed=elapsed,
            missing=self._membership.absentees(vote.number),
        )

    def _give_up(self, vote: Vote, what: str) -> str:
        group = self._group
        self._driver.withdraw(vote)
        late = group.faults.absences(self._membership.absentees(vote.number))
        if self._membership.has_cast(vote.number):
            late = "Every rank had voted, so the others may have an answer."
        line = f'rank {group.rank}: agree {what}group "{group.view.name}"). {late}'.rstrip()
        log.error("%s", line)
        return line

    async def newcomers(self) -> list[Peer]:
        return await self._builder.newcomers()

    async def look_for_newcomers(self, nobody_waits: bytearray, then: Callable[[], None]) -> None:
        """Ask the store for newcomers. Rank 0 does so for every `admit`, while the engine holds that call back."""
        try:
            nobody_waits[0] = not self._runtime.join_queue.ready(await self.newcomers())
        finally:
            then()

    async def admission(self, number: int) -> LocalGroup | None:
        """Wait for the larger group; None if no newcomer got in. After a fault it may still form, for `recover`."""
        group = self._group
        self._driver.feed(events.Admitting(number))
        await group.control.until(lambda: number in self._ended_admissions or self._install)
        self._ended_admissions.discard(number)
        if self._install:
            return group.lineage.latest
        if self._membership.broken:
            raise group.faults.error()
        return None

    async def recover(self, min_size: int, quorum: int, timeout: float, invite: bool) -> LocalGroup:
        """Ask for the group that replaces this one, and wait for it."""
        group, job_store = self._group, self._runtime.job_store
        if job_store.is_superseded:
            raise Error(f"rank {group.rank}: {SUPERSEDED}")
        if group.successor:
            return group.successor
        if group.closing:
            raise RuntimeError("the group is closed, or has been replaced")
        group.faults.abort("it called recover()")  # so that ranks which wait in a collective come too
        job_store.keep_address()
        self._driver.feed(events.Recovering(min_size, invite, quorum))
        earlier_refusals = len(self._refusals)

        def has_ended() -> bool:
            return self._install is not None or len(self._refusals) > earlier_refusals or job_store.is_superseded

        reporter = group.control.spawn(self._report())
        try:
            with group.waiting_in("recover"):
                if not await self._wait_with_roll_call(has_ended, timeout):
                    await self._last_attempt(has_ended)
        finally:
            reporter.cancel()
        if job_store.is_superseded:
            raise Error(f"rank {group.rank}: {SUPERSEDED}")
        if self._install:
            return group.lineage.latest
        if len(self._refusals) > earlier_refusals:
            raise self._error(self._refusals[earlier_refusals])
        raise InitTimeoutError(
            f'rank {group.rank}: group "{group.view.name}" did not recover in {timeout:g} s. {self._obstacle()}',
            self._membership.absentees(None),
        )

    async def _last_attempt(self, has_ended: Callable[[], bool]) -> None:
        """Go on without the ranks that have not come, if enough have."""
        newcomers = await self._builder.newcomers() if self._membership.absentees(None) else []
        self._driver.feed(events.RecoverTimedOut(len(newcomers)))
        if not self._membership.absentees(None):
            earlier = self._shortfalls
            await self._wait(lambda: has_ended() or self._shortfalls > earlier, forming_timeout(self._runtime))

    def _error(self, refusal: events.FailRecovery) -> GroupError:
        group = self._group
        if refusal.lost:
            left, kind = refusal.voters_left, "voting ranks" if refusal.has_nonvoters else "ranks"
            why = (
                f"{left} of {refusal.voters} {kind} are too few to go on, since {name_ranks(refusal.unaccounted)} may "
                f"be running elsewhere. If that cannot be, call recover(quorum={left})."
            )
            return PeerLostError(
                f'rank {group.rank}: group "{group.view.name}" lost {name_ranks(refusal.lost)}; '
                + (why if left else "only ranks with no vote are left, which cannot go on alone."),
                refusal.lost,
            )
        if refusal.failure:
            return AbortedError(refusal.failure.rank, printable(refusal.failure.reason or ""))
        return GroupError(f"rank {group.rank}: the survivors could not form a group; see their logs")

    async def _report(self) -> None:
        group = self._group
        for interval in report_intervals():
            await asyncio.sleep(max(0.0, interval - _ROLL_CALL_TIME))
            self._driver.feed(events.RollCall())
            await asyncio.sleep(_ROLL_CALL_TIME)
            log.warning("rank %d waits to recover group %r. %s", group.rank, group.view.name, self._obstacle())

    def _obstacle(self) -> str:
        if late := self._membership.absentees(None):
            others = any(not other.membership.broken and not other.closing for other in self._runtime.groups)
            advice = " If a rank waits in another group, abort() that group first."
            return self._group.faults.absences(late) + advice * others
        if (short := self._shortfall) is None:
            return "Every living rank has called it, and they were still connecting."
        askers = name_ranks(short.askers)
        return f"There are {short.survivors} ranks, {askers} asked for {short.min_size}, and too few newcomers came."

    async def _wait_with_roll_call(self, has_ended: Callable[[], bool], timeout: float) -> bool:
        """Wait as `_wait` does. If that may time out, have every rank tell every other whether it has come."""
        until_roll_call = min(_ROLL_CALL_SHARE * timeout, _LATEST_ROLL_CALL)
        if await self._wait(has_ended, until_roll_call):
            return True
        self._driver.feed(events.RollCall())
        return await self._wait(has_ended, max(timeout - until_roll_call, _ROLL_CALL_TIME))

    async def _wait(self, has_ended: Callable[[], bool], timeout: float) -> bool:
        """Wait until `has_ended()`, and say whether it has. Raises if this rank is left out or the group closes."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(finite(timeout)):
                await self._group.control.until(lambda: has_ended() or self._membership.left_out)
        if has_ended():
            return True
        if self._membership.left_out:
            raise self._group.faults.loss(self._group.rank)
        return False
