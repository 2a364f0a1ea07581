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
from .._membership.messages import Refusal, Shortfall
from .._rendezvous.meeting import report_intervals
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
    """Its coroutines run on the control loop."""

    def __init__(self, runtime: Runtime, group: LocalGroup) -> None:
        self._runtime, self._group, self._driver = runtime, group, group.membership
        self._machine = group.membership.machine
        self._builder = SuccessorBuilder(runtime, group)
        self._refusal: Refusal | None = None
        self._shortfall: Shortfall | None = None
        group.membership.build_with(self._on_action)

    def _on_action(self, action: Action) -> None:
        if isinstance(action, Refusal):
            self._refusal = action
        self._shortfall = action if isinstance(action, Shortfall) else self._shortfall
        if isinstance(action, events.Form):
            self._shortfall = None
        self._builder.perform(action)

    async def answer(self, vote: Vote, started: float, timeout: float) -> bool:
        """Of an agreement that the engine could not finish. A timeout or cancelling makes the vote a no if it can."""
        group = self._group

        def answered() -> object:
            return vote.answer is not None or group.successor

        try:
            with group.waiting_in("agree"):
                if not await self._wait(answered, started + timeout - time.monotonic()):
                    await self._within(0 if self._driver.withdraw(vote) else _COUNTING, answered)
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
            missing=self._machine.absentees(vote.number),
        )

    def _give_up(self, vote: Vote, what: str) -> str:
        group = self._group
        self._driver.withdraw(vote)
        late = group.faults.absences(self._machine.absentees(vote.number))
        if self._machine.voter.is_cast(vote.number):
            late = "Every rank had voted, so the others may have an answer."
        line = f'rank {group.rank}: agree {what}group "{group.view.name}"). {late}'.rstrip()
        log.error("%s", line)
        return line

    async def newcomers_wait(self) -> bool:
        return bool(await self._builder.newcomers())

    async def look_for_newcomers(self, nobody_waits: bytearray, then: Callable[[], None]) -> None:
        """Rank 0 does so for every `admit`, while the engine holds that call in its place."""
        try:
            nobody_waits[0] = not await self.newcomers_wait()
        finally:
            then()

    async def admission(self, number: int) -> LocalGroup | None:
        """The larger group, or None if no newcomer got in. After a fault it may still form, and `recover` gives it."""
        group, control = self._group, self._group.control
        self._driver.feed_and_notify(events.Admitting(number))
        acceptor = self._machine.acceptor
        await control.until(
            lambda: acceptor.replaced or acceptor.declined >= number or control.broken or 0 in control.gone
        )
        if acceptor.replaced:
            await control.until(lambda: group.lineage.latest is not group)
            return group.lineage.latest
        if control.broken:
            raise group.faults.error()
        return None

    async def recover(self, min_size: int, quorum: int, timeout: float, invite: bool) -> LocalGroup:
        group, acceptor, job_store = self._group, self._machine.acceptor, self._runtime.job_store
        if job_store.is_superseded:
            raise Error(f"rank {group.rank}: {SUPERSEDED}")
        if group.successor:
            return group.successor
        if group.closing:
            raise RuntimeError("the group is closed, or has been replaced")
        group.faults.abort("it called recover()")  # so that ranks which wait in a collective come too
        self._refusal = None
        job_store.keep_address()
        self._driver.feed_and_notify(events.Recovering(min_size, invite, quorum))

        def over() -> object:
            return (
                group.lineage.latest is not group or (self._refusal and not acceptor.request) or job_store.is_superseded
            )

        reporter = group.control.spawn(self._report())
        try:
            with group.waiting_in("recover"):
                if not await self._wait(over, timeout):
                    await self._last_attempt(over)
        finally:
            reporter.cancel()
        if job_store.is_superseded:
            raise Error(f"rank {group.rank}: {SUPERSEDED}")
        if group.lineage.latest is not group:
            return group.lineage.latest
        if self._refusal:
            raise self._refused(self._refusal)
        raise InitTimeoutError(
            f'rank {group.rank}: group "{group.view.name}" did not recover in {timeout:g} s. {self._obstacle()}',
            self._machine.absentees(None),
        )

    async def _last_attempt(self, over: Callable[[], object]) -> None:
        """Without the ranks that have not come, if enough have."""
        newcomers = await self._builder.newcomers() if self._machine.absentees(None) else []
        self._driver.feed_and_notify(events.RecoverTimedOut(len(newcomers)))
        earlier = self._shortfall
        if not self._machine.absentees(None):
            await self._within(
                forming_timeout(self._runtime), lambda: over() or (self._shortfall and self._shortfall is not earlier)
            )

    def _refused(self, refusal: Refusal) -> GroupError:
        group, electorate = self._group, self._machine.verdicts.electorate
        if refusal.lost:
            left, kind = electorate.without(refusal.lost), "voting ranks" if electorate.nonvoters else "ranks"
            unaccounted = [rank for rank in refusal.lost if rank not in self._machine.verdicts.witnessed]
            why = (
                f"{left} of {electorate.size} {kind} are too few to go on, since {name_ranks(unaccounted)} may be "
                f"running elsewhere. If that cannot be, call recover(quorum={left})."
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
            self._driver.feed_and_notify(events.RollCall())
            await asyncio.sleep(_ROLL_CALL_TIME)
            log.warning("rank %d waits to recover group %r. %s", group.rank, group.view.name, self._obstacle())

    def _obstacle(self) -> str:
        if late := self._machine.absentees(None):
            others = any(not other.control.broken and not other.closing for other in self._runtime.groups)
            advice = " If a rank waits in another group, abort() that group first."
            return self._group.faults.absences(late) + advice * others
        if (short := self._shortfall) is None:
            return "Every living rank has called it, and they were still connecting."
        askers = name_ranks(short.askers)
        return f"There are {short.survivors} ranks, {askers} asked for {short.min_size}, and too few newcomers came."

    async def _wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """As `_within`. Only a wait that may time out makes every rank tell every other whether it has come."""
        until_roll_call = min(_ROLL_CALL_SHARE * timeout, _LATEST_ROLL_CALL)
        if await self._within(until_roll_call, condition):
            return True
        self._driver.feed_and_notify(events.RollCall())
        return await self._within(max(timeout - until_roll_call, _ROLL_CALL_TIME), condition)

    async def _within(self, timeout: float, condition: Callable[[], object]) -> bool:
        """Whether the condition came to hold in time. Raises if this rank is left out."""
        group, verdicts = self._group, self._machine.verdicts
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(finite(timeout)):
                await group.control.until(lambda: condition() or verdicts.left_out)
        if not condition() and verdicts.left_out:
            raise group.faults.loss(group.rank)
        return bool(condition())
