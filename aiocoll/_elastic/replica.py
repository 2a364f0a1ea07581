"""This rank's copy of a job's state: which version it is, how far it can be trusted, and how it gets another."""

import asyncio
import time
from collections.abc import Iterable, MutableMapping
from typing import Any

from .._api.group import Group
from .._base import log
from .._base.values import name_ranks, printable
from .._diagnostics.diagnosis import raised
from .._model import states
from ..errors import Error
from . import contents, leaves
from .buffers import persistent_buffers
from .checkpoint_files import Label
from .filling import fill
from .gradients import Gradients, find_parameters
from .meeting import NO_STATE, Intent, Report, Transfer, Version
from .names import Names
from .shares import Tally
from .undo import Snapshot, Undo

TAG = 2**63 - 1
_CHECK_SHARE, _LEAST_BETWEEN_CHECKS = 1 / 100, 1.0  # of the job's time that hashing may take; seconds


class Replica:
    def __init__(self, state: MutableMapping[Any, Any], names: Names, newcomer: bool) -> None:
        self.state, self._names, self._newcomer = state, names, newcomer
        self.version = Version(NO_STATE if newcomer else 0, 0)
        self._own_blueprint = self._blueprint = contents.blueprint_of(state)  # the second is the job's
        self._gradients = Gradients()
        self._undo = Undo(state, self._gradients)
        self._proposed, self._doubtful = not newcomer, False
        self._lost: str | None = None
        self._given: tuple[int, int] | None = None  # the digests of what it was given, for as long as it replays
        self._digests: tuple[int, int] | None = None  # of the state and the gradients, while the program waits
        self._end: tuple[int, int] | None = None  # the step and the digest with which a loop ended
        self._checked_step, self._next_check = 0, 0.0
        self._tally = Tally()  # of the batches since then
        self._is_final = False  # it was given the state of a job that was past its loops

    @property
    def step(self) -> int:
        return self.version.step

    @property
    def replaying(self) -> bool:
        """Whether the program has yet to reach the point that this state is from. What it changes then is undone."""
        return self._given is not None

    @property
    def replays_end(self) -> bool:
        """Whether that point is the end of a loop."""
        return self._given is not None and self._end == (self.step, self._given[0])

    @property
    def is_final(self) -> bool:
        """Whether that point may be the job's end."""
        return self.replaying and self._is_final

    @property
    def needs_check(self) -> bool:
        return self._proposed or self._doubtful or self.replaying or time.monotonic() >= self._next_check

    @property
    def unchecked(self) -> bool:
        return self.step != self._checked_step

    @property
    def is_sound(self) -> bool:
        """Whether it is the job's state, as far as this rank alone can tell."""
        return self.version.generation != NO_STATE and not (self._proposed or self._doubtful or self.replaying)

    def parameters(self) -> dict[str, Any]:
        return find_parameters(contents.walk(self.state))

    def set_step(self, step: int) -> bool:
        """False for a newcomer that has yet to step, whose state does not count."""
        if self._newcomer and self.replaying:
            return False
        self.version = Version(self.version.generation + (not self._proposed), step)
        self._proposed, self._doubtful, self._lost, self._given, self._end = True, False, None, None, None
        return True

    def snapshot(self, more_parameters: Iterable[Any]) -> Snapshot:
        return self._undo.snapshot(more_parameters, thorough=not self.unchecked)

    def commit(self, snapshot: Snapshot | None, tally: Tally, doubtful: bool) -> None:
        if not self._proposed:
            self.version = Version(self.version.generation, self.step + 1)
        self._doubtful, self._tally = self._doubtful or doubtful, self._tally.plus(tally)
        if snapshot is not None:
            snapshot.on_commit()

    def roll_back(self, snapshot: Snapshot) -> str | None:
        """Returns the path of something that it put back."""
        if self._proposed:  # the program has set the step, and so chosen this state
            return None
        if lost := snapshot.lost():
            self._lost, self._doubtful = lost, True
        return snapshot.restore()

    def doubt(self) -> None:
        """It may have missed a part of the step, and so takes the others' state if that differs."""
        self._doubtful = True

    def arrive(self) -> None:
        """The program has reached the job's place."""
        self._given, self._newcomer = None, False

    def end_loop(self) -> None:
        assert self._digests is not None
        self._end = self.step, self._digests[0]
        self.arrive()

    def close(self) -> None:
        self._names.close()

    def expire_digests(self) -> None:
        """The program has run since they were made."""
        self._digests = None

    async def digests(self) -> tuple[int, int]:
        if self._digests is None:
            started = time.thread_time()
            of_state = await leaves.digests_of(contents.read(self.state))
            of_gradients = await leaves.digests_of(self._gradients.read(self.parameters()))
            self._digests = leaves.total(of_state.values()), leaves.total(of_gradients.values())
            self._names.note(self.step, of_state)
            cost = 3 * (time.thread_time() - started)  # the next step's snapshot reads it all twice more
            self._next_check = time.monotonic() + max(cost / _CHECK_SHARE, _LEAST_BETWEEN_CHECKS)
        return self._digests

    async def has_changed_in_replay(self) -> bool:
        return self.replaying and await self.digests() != self._given

    async def report(self, intent: Intent) -> Report:
        digest, gradients = await self.digests()
        informed = self.version.generation != NO_STATE
        sure = informed and not (self._proposed or self._doubtful or await self.has_changed_in_replay())
        ended = intent is Intent.FINISH or self._end == (self.step, digest)
        return Report(
            intent,
            self.version,
            digest,
            gradients,
            sure,
            self._proposed,
            self.replaying,
            ended and intent is not Intent.STEP,
            unchecked=self.unchecked,
            lost=self._lost,
            tally=self._tally,
            final=self.is_final,
        )

    async def transfer(self, group: Group, reports: list[Report], plan: Transfer) -> str | None:
        """Every rank calls it. Returns a path at which this rank's state differs too much to be mended."""
        source, rank, lacking = reports[plan.source], group.rank, sorted(plan.takers + plan.suspects)
        # The others that hold the state may hold other gradients.
        senders = [each for each in plan.holders if reports[each].gradients == source.gradients]
        if rank in plan.holders:
            self._adopt(source, reports[rank])
        if not lacking:
            return None
        if rank == plan.source:
            log.info("step %d: giving the state to %s", self.step, name_ranks(lacking))
        # A broadcast would make every rank that has the state hold a second copy.
        if len(lacking) == group.size - 1:
            given = await group.broadcast_state(self._offer() if rank == plan.source else None, plan.source)
        elif rank in lacking:
            given = await group.recv_state(senders[lacking.index(rank) % len(senders)], TAG)
        elif rank in senders and (share := lacking[senders.index(rank) :: len(senders)]):
            packed = self._offer()
            await asyncio.gather(*(group.send_state(packed, each, TAG) for each in share))
        if rank not in lacking:
            return None
        if isinstance(given, str):
            raise Error(f"the job cannot give this rank its state: {printable(given)}")
        if rank in plan.suspects:
            if path := self._real_difference(given["state"]):
                return path
            fill(self.state, given["state"])  # and its gradients stay its own
            self._digests = source.digest, reports[rank].gradients
        else:
            self._take(given, "the job")
            self._digests = source.digest, source.gradients
        self._adopt(source, reports[rank])
        return None

    def _adopt(self, source: Report, own: Report) -> None:
        """This rank now holds the source's state."""
        if own.version != source.version:
            self._names.forget()
        # A founder has not missed any of the program, nor has a rank to which another has just given a step.
        is_behind = own.version != source.version and not source.proposed
        if (
            own.replaying
            or source.replaying
            or is_behind
            or (own.intent is Intent.ENTER and source.intent is not own.intent)
        ):
            self._given, self._is_final = self._digests, source.final
            self._end = (source.version.step, source.digest) if source.ended else None
        self.version, self._checked_step = source.version, source.version.step
        self._proposed, self._doubtful, self._lost, self._tally = False, False, None, Tally()

    async def resume(self, label: Label, saved: dict[str, Any], where: str) -> None:
        """Take a checkpoint's state."""
        self._take(saved, where)
        self._names.forget()
        self.version, self._checked_step, self._digests = Version(0, label.step), label.step, None
        self._given, self._is_final = await self.digests(), label.final
        self._end = (label.step, self._given[0]) if label.ended else None
        self._proposed = self._newcomer = False

    def _take(self, given: dict[str, Any], where: str) -> None:
        contents.check_blueprint(self._own_blueprint, given["first_blueprint"], given["blueprint"], where)
        fill(self.state, given["state"])
        self._gradients.fill(self.parameters(), given["gradients"])
        self._blueprint = given["first_blueprint"]

    def _real_difference(self, given: Any) -> str | None:
        """Buffers differ harmlessly, as after a forward pass on one rank."""
        buffers, steps = persistent_buffers(self.state), self.step - self._checked_step
        for path, own, other in leaves.differing(contents.read(self.state), given):
            if path not in buffers and not leaves.is_rounding(own, other, steps):
                return path
        return None

    def pack(self) -> states.Packed:
        """All that a newcomer or a checkpoint needs. Raises `ValueError` or `TypeError` if there is no such thing."""
        if complaint := self._names.complaint(self.step):
            raise ValueError(complaint)
        tree = contents.read(self.state)
        parts = {
            "state": tree,
            "gradients": self._gradients.read(self.parameters()),
            "first_blueprint": self._blueprint,
            "blueprint": contents.blueprint_of(self.state),
        }
        try:
            return states.pack(parts, from_gpu=True)
        except (TypeError, ValueError):
            states.pack(tree, from_gpu=True)  # whose error has the path as the user knows it
            raise

    def _offer(self) -> states.Packed | str:
        """Or why there is none. That must end the rank that asks, and not every rank that has the state in turn."""
        try:
            return self.pack()
        except Exception as error:
            log.error("step %d: the state cannot be sent, so no rank can come in: %s", self.step, error)
            return raised(error)
