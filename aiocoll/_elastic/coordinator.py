"""What a rank does between two steps: it meets the others, and carries out what `meeting.py` decides."""

from collections.abc import Callable

from .._api.group import Group
from .._base import log
from .._net.messages import typed
from ..errors import Error, GroupError, PeerLostError
from . import meeting
from .checkpoints import Checkpoints
from .meeting import NO_STATE, Intent, Move, Report, Transfer, Version
from .replica import Replica
from .roster import Roster, until_all_know

_PROMISE = "step set"


class Coordinator:
    def __init__(self, roster: Roster, replica: Replica, checkpoints: Checkpoints | None) -> None:
        self._roster, self._replica, self._checkpoints = roster, replica, checkpoints
        self._count: int | None = None  # of the latest loop
        self._settled: Group | None = None  # the group whose ranks have met, and were all at a step
        self._promised = Version(NO_STATE, 0)
        self._in_loop = self._has_stepped = self._admits = self._is_meeting = False
        self.has_ended_loop = self.sits_out = False

    def set_step(self, step: int) -> None:
        if self._checkpoints and not self._replica.ignores_step:
            self._checkpoints.check_step(step)
        if self._replica.set_step(step) and step and not self._has_stepped:
            # Should this rank die now, the others must not start afresh and overwrite what it has loaded.
            self._roster.internal.local.control.tell(_PROMISE, self._replica.version)

    async def enter(self) -> None:
        """Meet the others until this rank has the job's state."""
        await self._meet(lambda: Intent.ENTER)
        if self._checkpoints:
            self._checkpoints.check_entry(self._replica.version)

    async def next_step(self, count: int | None) -> Move:
        """Meet the others, and return STEP if there is one, LEAVE if this rank has left, and else the loop is over."""
        replica, roster = self._replica, self._roster

        def intent() -> Intent:
            if count is not None and replica.step >= count and not (self.sits_out and roster.leaving):
                return Intent.FINISH
            return Intent.LEAVE if roster.leaving else Intent.STEP

        if count and count == self._count == replica.step and not self._in_loop:
            raise RuntimeError(
                f"job.steps({count}) has no step, since the last loop has ended there. The count is the number of the "
                "step to end at: for epochs, use job.steps((epoch + 1) * steps_per_epoch)."
            )
        self._count, self._in_loop = count, True
        # A loop that the job had finished before the point that this rank's state is from.
        if replica.replaying and count is not None and count < replica.step + (not replica.replays_end):
            move = Move.RETURN
        elif (move := await self._meet(intent)) is Move.STEP:
            self._has_stepped = True
            return move
        self._in_loop, self.sits_out, self.has_ended_loop = False, False, True
        return move

    async def save(self, alone: bool) -> Move:
        if self._replica.replaying:  # the job has passed this point
            return Move.RETURN
        if alone:
            await self._save_alone(explicit=True)
            return Move.RETURN
        return await self._meet(lambda: Intent.SAVE)

    async def exit(self) -> bool:
        """Compare and save what has not been. Returns whether the others go on."""
        self._in_loop = False
        self._replica.expire_digests()
        if self._replica.replaying:
            await self._check_replay()
            await self._undo_replay()
        elif self._checkpoints or self._replica.unchecked:
            return await self._meet(lambda: Intent.EXIT) is Move.LEAVE
        return False

    async def _meet(self, intent: Callable[[], Intent]) -> Move:
        """Meet the others until this rank may go on, recovering the group whenever that has failed."""
        if self._is_meeting:
            raise RuntimeError("another task is between two steps of the job: call job.save() from the loop's own task")
        self._is_meeting = True
        try:
            return await self._meet_until_free(intent)
        finally:
            self._is_meeting = False

    async def _meet_until_free(self, intent: Callable[[], Intent]) -> Move:
        roster = self._roster
        self._replica.restore_edits()
        self._replica.expire_digests()
        self._admits = True
        while roster.fault is None or await self._recover(intent()):
            try:
                if await roster.internal.all_ready(await self._is_ready(intent())):
                    return Move.STEP
                if move := await self._hold_meeting(intent):
                    return Move.LEAVE if move is Move.DISBAND and intent() is not Intent.EXIT else move
            except GroupError as error:
                roster.fail("" if isinstance(error, PeerLostError) and error.ranks else str(error))
            except BaseException:
                roster.fail("It was interrupted.")
                raise
        await self._save_alone(explicit=True)
        return Move.DISBAND if intent() is Intent.EXIT else Move.LEAVE

    async def _recover(self, intent: Intent) -> bool:
        broken = self._roster.internal
        try:
            if intent is Intent.EXIT or not await self._roster.recover(self._replica.step, self._save_unasked):
                return False
        except Error:  # this may be the job's end
            await self._save_unasked()
            raise
        self._promised = max([self._promised, *broken.local.control.notes(_PROMISE, Version).values()])
        return True

    async def _is_ready(self, intent: Intent) -> bool:
        """Whether this rank can step without a meeting, as nearly always."""
        if self._settled is not self._roster.group or intent is not (Intent.FINISH if self.sits_out else Intent.STEP):
            return False
        if (self._replica.needs_check and not self.sits_out) or self._is_save_due(intent):
            return False
        return not await self._roster.newcomers_wait(now=False)

    def _is_save_due(self, intent: Intent) -> bool:
        if self._checkpoints is None or self._replica.replaying or self.sits_out:
            return False
        # The first loop may be the only one, and what follows it may take long or fail.
        return not self.has_ended_loop if intent is Intent.FINISH else self._checkpoints.is_due(self._replica.step)

    async def _hold_meeting(self, intent: Callable[[], Intent]) -> Move | None:
        """Meet once, and carry out what is decided. Returns None if this rank is to meet again."""
        roster, replica, group = self._roster, self._replica, self._roster.group
        reports, plan = await self._synchronize(intent)
        move, ranks = meeting.next_move(reports)
        own, save_due = reports[group.rank], any(report.save_due for report in reports)
        match move:
            case Move.ADMIT:
                self._admits = await roster.admit(replica.step)
            case Move.LEAVE:
                await roster.part_with(ranks)
            case Move.SAVE | Move.DISBAND:
                await self._save(reports, plan, explicit=group.rank in ranks)
            case Move.FINISH:
                if save_due:
                    await self._save(reports, plan, explicit=False)
                # Or a rank that saw this meeting fail would stay in a loop that the others have left.
                if not await group._internal.commit(True):
                    roster.fail("")
                    return None
                if group.rank in ranks and (own.stop == replica.step or not own.replaying):
                    replica.end_loop()
            case Move.STEP if roster.is_too_small:
                roster.fail(f"It had {group.size} ranks, and min_size is {roster.min_size}.")
                return None
            case Move.STEP:
                if save_due:
                    await self._save(reports, plan, explicit=False)
                self._settle(reports, ranks)
                return move
        return move if group.rank in ranks else None

    async def _synchronize(self, intent: Callable[[], Intent]) -> tuple[list[Report], Transfer]:
        """Exchange reports and transfer states until no rank needs one."""
        group, replica, diverged = self._roster.group, self._replica, None
        if intent() is not Intent.ENTER:
            await self._undo_replay()
        while True:
            own = await self._report(intent(), diverged)
            reports: list[Report] = typed(await group.all_gather_object(own), list[Report])
            self._promised = max(
                max(each.promised, each.version if each.proposed else each.promised) for each in reports
            )
            if loaders := meeting.loaders(reports):
                self._promised = Version(0, reports[loaders[0]].stored)
                if group.rank in loaders:
                    await self._resume()
                    log.info("step %d: resumed from the checkpoint", replica.step)
                continue
            try:
                plan = meeting.plan_transfer(reports)
            except Error:
                await until_all_know(group)
                raise
            diverged = await replica.transfer(group, reports, plan)
            if not (plan.takers or plan.suspects) and len({report.version for report in reports}) == 1:
                return reports, plan

    async def _report(self, intent: Intent, diverged: str | None) -> Report:
        report = await self._report_state(intent)
        is_looking = self._admits and (intent in (Intent.STEP, Intent.LEAVE) or self.sits_out)
        return report._replace(
            stop=self._count,
            diverged=diverged,
            stored=self._checkpoints.found if self._checkpoints else -1,
            promised=self._promised,
            save_due=self._is_save_due(intent) or self._cannot_save(intent),
            newcomers_wait=is_looking and await self._roster.newcomers_wait(now=True),
        )

    def _cannot_save(self, intent: Intent) -> bool:
        """Whether a save would fail. One is then made at once, since its error is better now than hours later."""
        return self._checkpoints is not None and intent is Intent.STEP and not self._replica.can_pack()

    async def _report_state(self, intent: Intent) -> Report:
        """Return the replica's report. A save after a loop's last step counts as made after that loop."""
        report = await self._replica.report(intent)
        has_run_last_step = self._in_loop and self._count is not None and self._replica.step >= self._count
        return report._replace(ended=True) if intent is Intent.SAVE and has_run_last_step else report

    def _settle(self, reports: list[Report], steppers: list[int]) -> None:
        group, count = self._roster.group, self._count
        counts = [reports[rank].stop for rank in steppers if not reports[rank].replaying]
        highest = None if None in counts else max(filter(None, counts), default=None)
        if self._replica.replaying and count and highest and count > highest:
            raise RuntimeError(
                f"this rank's loop is job.steps({count}), but the job is in job.steps({highest}). The count is the "
                "number of the step to end at, and must not depend on when a rank has come."
            )
        if group.rank not in steppers and not self.sits_out:
            log.warning(
                "rank %d has no step after %d, and waits while the others go on", group.rank, self._replica.step
            )
        self._settled, self.sits_out = group, group.rank not in steppers
        self._replica.arrive()

    async def _resume(self) -> None:
        assert self._checkpoints is not None
        label, saved = await self._checkpoints.load()
        await self._replica.resume(label, saved, f"the checkpoint in {self._checkpoints.folder}")

    async def _check_replay(self) -> None:
        """Raise if code that ran again has ended the program: the state can be put back, but a `break` cannot."""
        replica = self._replica
        if self.has_ended_loop and await replica.has_changed_in_replay(gradients=False):
            raise RuntimeError(
                f"the program has ended while it passed through loops that the job had finished before step "
                f"{replica.step}, perhaps since the code between them ran again. Keep the epoch in the state, and "
                'begin there: `for epoch in range(state["epoch"], epochs)`.'
            )

    async def _undo_replay(self) -> None:
        """Reload the checkpoint if a resumed program has changed the state: it already has that code's effects."""
        checkpoints, replica = self._checkpoints, self._replica
        if checkpoints and checkpoints.is_loaded(replica.version) and await replica.has_changed_in_replay():
            if not self.has_ended_loop and await replica.has_changed_in_replay(gradients=False):
                log.warning("step %d: the checkpoint replaces what the program has done to the state", replica.step)
            await self._resume()

    async def _save(self, reports: list[Report], plan: Transfer, explicit: bool) -> None:
        if self._checkpoints is not None:
            group, source = self._roster.group, reports[plan.source]
            await self._checkpoints.save(group, self._replica, source, group.rank in plan.holders, explicit)

    async def _save_unasked(self) -> None:
        await self._save_alone(explicit=False)

    async def _save_alone(self, explicit: bool) -> None:
        """Save without meeting the others, as a rank that may be the last must."""
        if self._checkpoints is not None and self._replica.is_sound:
            self._replica.expire_digests()
            report = await self._report_state(Intent.SAVE)
            await self._checkpoints.save_alone(self._roster.group, self._replica, report, explicit)
