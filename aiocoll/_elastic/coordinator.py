"""What a rank does between two steps: it meets the others, and carries out what `meeting.py` decides."""

from collections.abc import Callable

from .._api.group import Group
from .._base import log
from .._net.messages import typed
from ..errors import Error, GroupError, PeerLostError
from . import meeting
from .checkpoint_files import Saved
from .checkpoints import Checkpoints
from .followers import LocalSteps
from .meeting import NO_STATE, Intent, Move, Report, Version
from .roster import Roster, until_all_know
from .state_copy import StateCopy
from .tutor import Tutor

_PROMISE = "step set"


class Coordinator:
    def __init__(self, roster: Roster, copy: StateCopy, checkpoints: Checkpoints | None) -> None:
        self._roster, self._copy, self._checkpoints = roster, copy, checkpoints
        self._count: int | None = None  # of the latest loop
        self._settled: Group | None = None  # the group whose ranks have met, and were all at a step
        self._promised = Version(NO_STATE, 0)
        self._in_loop = self._has_stepped = self._admits = self._is_meeting = False
        self.has_ended_loop = self.sits_out = False
        self.steps_alone = False  # the ranks have not met before this step, and do not vote on it
        self._local_steps: LocalSteps | None = None
        self._tutor = Tutor(copy, is_sharded=roster.place is not None)
        self._latest_saved = -1, 0  # of which the ranks have found every shard

    @property
    def has_looped(self) -> bool:
        return self.has_ended_loop or self._has_stepped

    def take_local_steps(self, local_steps: LocalSteps) -> None:
        self._local_steps, self._settled = local_steps, None

    def close(self) -> None:
        self._tutor.close()

    def set_step(self, step: int) -> None:
        if self._checkpoints and not self._copy.ignores_step:
            self._checkpoints.check_step(step)
        if self._copy.set_step(step) and step and not self._has_stepped:
            # Should this rank die now, the others must not start afresh and overwrite what it has loaded.
            self._roster.internal.local.control.tell(_PROMISE, self._copy.version)

    async def enter(self, is_founder: bool) -> None:
        """Meet the others until this rank has the job's state."""
        await self._meet(lambda: Intent.ENTER)
        if self._checkpoints:
            self._checkpoints.check_entry(self._copy.version)
            if is_founder:
                await self._checkpoints.confirm(self._latest_saved)

    async def next_step(self, count: int | None) -> Move:
        """Meet the others, and return STEP if there is one, LEAVE if this rank has left, and else the loop is over."""
        copy, roster = self._copy, self._roster

        def intent() -> Intent:
            if count is not None and copy.step >= count and not (self.sits_out and roster.leaving):
                return Intent.FINISH
            return Intent.LEAVE if roster.leaving else Intent.STEP

        if count and count == self._count == copy.step and not self._in_loop:
            raise RuntimeError(
                f"job.steps({count}) has no step, since the last loop has ended there. The count is the number of the "
                "step to end at: for epochs, use job.steps((epoch + 1) * steps_per_epoch)."
            )
        self._count, self._in_loop = count, True
        # A loop that the job had finished before the point that this rank's state is from.
        if copy.replaying and count is not None and count < copy.step + (not copy.replays_end):
            move = Move.RETURN
        elif (move := await self._meet(intent)) is Move.STEP:
            self._has_stepped = True
            self._tutor.tend(roster.internal, roster.pupils)
            return move
        self._in_loop, self.sits_out, self.has_ended_loop = False, False, True
        return move

    async def save(self, alone: bool) -> Move:
        if self._copy.replaying:  # the job has passed this point
            return Move.RETURN
        if alone:
            await self._save_alone(explicit=True)
            return Move.RETURN
        return await self._meet(lambda: Intent.SAVE)

    async def exit(self) -> bool:
        """Compare and save what has not been. Returns whether the others go on."""
        self._in_loop = False
        self._copy.expire_digests()
        if self._copy.replaying:
            await self._check_replay()
            await self._undo_replay()
        elif self._checkpoints or self._copy.unchecked or self._is_unmerged:
            return await self._meet(lambda: Intent.EXIT) is Move.LEAVE
        return False

    async def _meet(self, intent: Callable[[], Intent]) -> Move:
        """Meet the others until this rank may go on, recovering the group whenever that has failed."""
        if self._is_meeting:
            raise RuntimeError("another task is between two steps of the job: call job.save() from the loop's own task")
        self._is_meeting = True
        try:
            return await self._meet_until_free(intent)
        except (RuntimeError, GroupError):
            self._roster.raise_if_orphaned()
            raise
        finally:
            self._is_meeting = False

    async def _meet_until_free(self, intent: Callable[[], Intent]) -> Move:
        roster = self._roster
        self._copy.restore_edits()
        self._copy.expire_digests()
        self._admits, self.steps_alone = True, False
        while roster.fault is None or await self._recover(intent()):
            try:
                self._tutor.dismiss(roster.peers)
                if not await roster.arrange():
                    continue
                if self._local_steps and await self._may_step_alone(self._local_steps, intent()):
                    self.steps_alone = True
                    return Move.STEP
                if roster.fault is not None:
                    continue
                if await roster.internal.all_ready(not self._local_steps and await self._is_ready(intent())):
                    return Move.STEP
                if move := await self._hold_meeting(intent):
                    return Move.LEAVE if move is Move.DISBAND and intent() is not Intent.EXIT else move
            except GroupError as error:
                roster.raise_if_orphaned()
                roster.fail("" if isinstance(error, PeerLostError) and error.ranks else str(error))
            except BaseException:
                roster.fail("It was interrupted.")
                raise
        await self._save_alone(explicit=True)
        return Move.DISBAND if intent() is Intent.EXIT else Move.LEAVE

    async def _recover(self, intent: Intent) -> bool:
        broken = self._roster.internal
        try:
            if intent is Intent.EXIT or not await self._roster.recover(self._copy.step, self._save_unasked):
                return False
        except Error:  # this may be the job's end
            await self._save_unasked()
            raise
        self._promised = max([self._promised, *broken.local.control.notes(_PROMISE, Version).values()])
        return True

    @property
    def _is_unmerged(self) -> bool:
        return self._local_steps is not None and self._local_steps.is_unmerged(self._copy.step)

    async def _may_step_alone(self, local_steps: LocalSteps, intent: Intent) -> bool:
        """Whether to go on without the others. If not, this rank stops syncing, so that they come to meet it."""
        roster, is_settled = self._roster, self._settled is self._roster.world
        steps_on = intent is Intent.FINISH if self.sits_out else intent is Intent.STEP and self._copy.is_sound
        if is_settled and steps_on and roster.internal.local.core.working() and not local_steps.calls_meeting:
            if local_steps.syncs_at(self._copy.step) and not await self._is_ready(intent):
                local_steps.ask_for_meeting()
            return True
        if is_settled and intent is Intent.LEAVE:  # the others may be minutes from their next sync
            roster.fail("")
        self._settled = None
        if roster.fault is None:
            await local_steps.pause()
        return False

    async def _is_ready(self, intent: Intent) -> bool:
        """Whether this rank can step without a meeting, as nearly always."""
        if self._settled is not self._roster.world or intent is not (Intent.FINISH if self.sits_out else Intent.STEP):
            return False
        if (self._copy.needs_check and not self.sits_out) or self._is_save_due(intent):
            return False
        return not await self._roster.newcomers_wait(now=False)

    def _is_save_due(self, intent: Intent) -> bool:
        if self._checkpoints is None or self._copy.replaying or self.sits_out:
            return False
        # The first loop may be the only one, and what follows it may take long or fail.
        return not self.has_ended_loop if intent is Intent.FINISH else self._checkpoints.is_due(self._copy.step)

    async def _hold_meeting(self, intent: Callable[[], Intent]) -> Move | None:
        """Meet once, and carry out what is decided. Returns None if this rank is to meet again."""
        roster, copy, group = self._roster, self._copy, self._roster.world
        reports, holders = await self._synchronize(intent)
        if copy.has_skipped and reports[0].intent is Intent.EXIT and intent() is Intent.STEP:
            raise RuntimeError(
                f"rank 0 has ended its program after step {copy.step - 1}, a part of which this rank has skipped, and "
                "perhaps a `break` too. With an empty share, skip no more than the model and backward()."
            )
        move, ranks = meeting.next_move(reports, roster.layout.replicas)
        if move in (Move.FINISH, Move.DISBAND) and self._local_steps and all(each.unmerged for each in reports):
            if not await self._local_steps.merge(group, copy.step):
                roster.fail("")
            copy.expire_digests()
            return None
        own, save_due = reports[group.rank], any(report.save_due for report in reports)
        match move:
            case Move.ADMIT:
                self._admits = await roster.admit(copy.step)
            case Move.LEAVE:
                await roster.part_with(ranks)
            case Move.SAVE | Move.DISBAND:
                await self._save(reports, holders, explicit=group.rank in ranks)
            case Move.FINISH:
                if save_due:
                    await self._save(reports, holders, explicit=False)
                # Or a rank that saw this meeting fail would stay in a loop that the others have left.
                if not await group._internal.commit(True):
                    roster.fail("")
                    return None
                if group.rank in ranks and (own.stop == copy.step or not own.replaying):
                    copy.end_loop()
            case Move.STEP if roster.is_too_small:
                roster.fail(f"It had {group.size} ranks, and min_size asks for {roster.min_size}.")
                return None
            case Move.STEP:
                if save_due:
                    await self._save(reports, holders, explicit=False)
                self._settle(reports, ranks)
                return move
        if move in (Move.RETURN, Move.SAVE) and not await roster.all_go_on():
            return None
        return move if group.rank in ranks else None

    async def _synchronize(self, intent: Callable[[], Intent]) -> tuple[list[Report], list[list[int]]]:
        """Exchange reports and transfer states until no rank needs one. Also returns each shard's holders."""
        roster, copy, diverged = self._roster, self._copy, None
        world, columns, shard = roster.world, roster.layout.columns, roster.shard
        if intent() is not Intent.ENTER:
            await self._undo_replay()
        while True:
            own = await self._report(intent(), diverged)
            reports: list[Report] = typed(await world.all_gather_object(own), list[Report])
            self._promised = max(
                max(each.promised, each.version if each.proposed else each.promised) for each in reports
            )
            try:
                self._latest_saved, loaders = meeting.loaders(reports, columns)
                plans = [] if loaders else meeting.plan_transfers(reports, columns)
            except Error:
                await until_all_know(world)
                raise
            if loaders:
                self._promised = Version(0, self._latest_saved[0])
                if world.rank in loaders:
                    await self._resume(self._latest_saved)
                    log.info("step %d: resumed from the checkpoint", copy.step)
                continue
            diverged = await copy.transfer(roster.group, [reports[rank] for rank in columns[shard]], plans[shard])
            if not any(plan.takers or plan.suspects for plan in plans) and len({each.version for each in reports}) == 1:
                return reports, [[ranks[at] for at in plan.holders] for ranks, plan in zip(columns, plans, strict=True)]

    async def _report(self, intent: Intent, diverged: str | None) -> Report:
        report = await self._report_state(intent)
        is_looking = self._admits and (intent in (Intent.STEP, Intent.LEAVE) or self.sits_out)
        return report._replace(
            stop=self._count,
            diverged=diverged,
            stored=self._checkpoints.stored if self._checkpoints else (),
            confirmed=self._checkpoints.found if self._checkpoints else -1,
            unmerged=self._is_unmerged,
            promised=self._promised,
            save_due=self._is_save_due(intent) or self._cannot_save(intent),
            newcomers_wait=is_looking and await self._roster.newcomers_wait(now=True),
        )

    def _cannot_save(self, intent: Intent) -> bool:
        """Whether a save would fail. One is then made at once, since its error is better now than hours later."""
        return self._checkpoints is not None and intent is Intent.STEP and not self._copy.can_pack()

    async def _report_state(self, intent: Intent) -> Report:
        """Return this rank's report. A save after a loop's last step counts as made after that loop."""
        report = await self._copy.report(intent)
        has_run_last_step = self._in_loop and self._count is not None and self._copy.step >= self._count
        return report._replace(ended=True) if intent is Intent.SAVE and has_run_last_step else report

    def _settle(self, reports: list[Report], steppers: list[int]) -> None:
        group, count = self._roster.world, self._count
        counts = [reports[rank].stop for rank in steppers if not reports[rank].replaying]
        highest = None if None in counts else max(filter(None, counts), default=None)
        if self._copy.replaying and count and highest and count > highest:
            raise RuntimeError(
                f"this rank's loop is job.steps({count}), but the job is in job.steps({highest}). The count is the "
                "number of the step to end at, and must not depend on when a rank has come."
            )
        if group.rank not in steppers and not self.sits_out:
            log.warning("rank %d has no step after %d, and waits while the others go on", group.rank, self._copy.step)
        self._settled, self.sits_out = group, group.rank not in steppers
        self._copy.arrive()

    async def _resume(self, saved: Saved | None = None) -> None:
        assert self._checkpoints is not None
        label, payload = await self._checkpoints.load(saved)
        await self._copy.resume(label, payload, f"the checkpoint in {self._checkpoints.folder}")

    async def _check_replay(self) -> None:
        """Raise if code that ran again has ended the program: the state can be put back, but a `break` cannot."""
        copy = self._copy
        if self.has_ended_loop and await copy.has_changed_in_replay(gradients=False):
            raise RuntimeError(
                f"the program has ended while it passed through loops that the job had finished before step "
                f"{copy.step}, perhaps since the code between them ran again. Keep the epoch in the state, and "
                'begin there: `for epoch in range(state["epoch"], epochs)`.'
            )

    async def _undo_replay(self) -> None:
        """Reload the checkpoint if a resumed program has changed the state: it already has that code's effects."""
        checkpoints, copy = self._checkpoints, self._copy
        if checkpoints and checkpoints.is_loaded(copy.version) and await copy.has_changed_in_replay():
            if not self.has_ended_loop and await copy.has_changed_in_replay(gradients=False):
                log.warning("step %d: the checkpoint replaces what the program has done to the state", copy.step)
            await self._resume()

    async def _save(self, reports: list[Report], holders: list[list[int]], explicit: bool) -> None:
        if self._checkpoints is not None:
            sources, holds = (
                [reports[each[0]] for each in holders],
                self._roster.world.rank in holders[self._roster.shard],
            )
            await self._checkpoints.save(self._roster, self._copy, sources, holds, explicit)

    async def _save_unasked(self) -> None:
        await self._save_alone(explicit=False)

    async def _save_alone(self, explicit: bool) -> None:
        """Save without meeting the others, as a rank that may be the last must."""
        if self._checkpoints is not None and self._copy.is_sound:
            self._copy.expire_digests()
            report = await self._report_state(Intent.SAVE)
            await self._checkpoints.save_alone(self._roster.world, self._copy, report, explicit)
