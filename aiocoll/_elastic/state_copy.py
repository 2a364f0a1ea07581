"""This rank's copy of a job's state: which version it is, how far it can be trusted, and how it gets another."""

import asyncio
import enum
import time
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from .._api.group import Group
from .._base import log
from .._base.values import name_ranks, printable
from .._diagnostics.diagnosis import raised
from .._model import states
from .._model.spec import STATE_TAG
from ..errors import Error
from . import contents, leaves, patches
from .buffers import persistent_buffers
from .checkpoint_files import Label
from .edits import Keys, copy_edits, find_edits, with_value
from .gradients import Gradients, find_parameters
from .meeting import NO_STATE, Intent, Report, Transfer, Version
from .names import Names
from .payload import Payloads
from .shares import Tally
from .undo import Snapshot, Undo

_CHECK_SHARE, _LEAST_BETWEEN_CHECKS = 1 / 100, 1.0  # of the job's time that hashing may take; seconds
_LEAST_BETWEEN_LOCAL_CHECKS = 60.0  # where ranks step alone, a check also costs a meeting
_OWN = "own"


class _Trust(enum.Enum):
    """How this rank's state stands to the job's."""

    AGREED = enum.auto()  # it was the job's at the last comparison, and has had every step since
    DOUBTFUL = enum.auto()  # it may have missed a part of a step, or kept a part of a failed one
    PROPOSED = enum.auto()  # no other rank has it yet: it is a founder's, or the program has set the step


class StateCopy:
    def __init__(self, state: MutableMapping[Any, Any], names: Names) -> None:
        self.state, self._names, self._newcomer = state, names, False
        self.version = Version(0, 0)
        self.notes: dict[str, Any] = {}  # that all ranks make alike, and that travel with the state
        self._payloads, self._gradients = Payloads(state), Gradients()
        self._averaged: Callable[[], Iterable[Any]] = tuple
        self._undo = Undo(self._gradients)
        self._trust = _Trust.PROPOSED
        self.has_skipped = False  # its program has left a part of the last step to the ranks that had rows
        self._lost: str | None = None
        self._replay_digests: tuple[int, int] | None = None  # of what it was given, for as long as it replays
        self._digests: tuple[int, int] | None = None  # of the state and the gradients, while the program waits
        self._end: tuple[int, int] | None = None  # the step and the digest with which a loop ended
        self._checked_step, self._next_check = 0, 0.0
        self._tally = Tally()  # of the batches since then
        self._hashed = leaves.Digests({}, {})  # the state, when it was last hashed or taken
        self._hurried_step = -1  # before which a transfer has held a running job up, so its snapshot must be quick
        self._leaves_at_end: dict[str, int] = {}
        self._edits: dict[Keys, Any] = {}  # that it was given, until the program has run the code that made them

    def become_newcomer(self) -> None:
        self._newcomer, self._trust, self.version = True, _Trust.AGREED, Version(NO_STATE, 0)

    @property
    def own_paths(self) -> tuple[str, ...]:
        """The paths under which each rank keeps arrays of its own, which are not compared."""
        return tuple(self.notes.get(_OWN, ()))

    def keep_own(self, paths: Iterable[str]) -> None:
        self.notes[_OWN] = [f"{path}[" for path in paths]

    @property
    def step(self) -> int:
        return self.version.step

    @property
    def replaying(self) -> bool:
        """Whether the program has yet to reach the point that this state is from. What it changes then is undone."""
        return self._replay_digests is not None

    @property
    def replays_end(self) -> bool:
        """Whether the point that this state is from is the end of a loop."""
        return self._replay_digests is not None and self._end == (self.step, self._replay_digests[0])

    @property
    def needs_check(self) -> bool:
        return self._trust is not _Trust.AGREED or self.replaying or time.monotonic() >= self._next_check

    @property
    def unchecked(self) -> bool:
        return self.step != self._checked_step

    @property
    def is_sound(self) -> bool:
        """Whether it is the job's state, as far as this rank alone can tell."""
        return self.version.generation != NO_STATE and self._trust is _Trust.AGREED and not self.replaying

    def parameters(self) -> dict[str, Any]:
        return find_parameters(contents.walk(self.state))

    def include_gradients_of(self, averaged: Callable[[], Iterable[Any]]) -> None:
        """Keep an averager's gradients too, since some parameters may be hidden in the state's objects."""
        self._averaged = averaged

    def _all_parameters(self, values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Return the parameters in a `walk` of the state, and those that only an averager knows."""
        found = find_parameters(values)
        known = set(map(id, found.values()))
        return found | {
            f"averaged:{index}": each for index, each in enumerate(self._averaged()) if id(each) not in known
        }

    @property
    def ignores_step(self) -> bool:
        """Whether setting the step has no effect, as on a newcomer that has yet to step."""
        return self._newcomer and self.replaying

    def set_step(self, step: int) -> bool:
        if self.ignores_step:
            return False
        self.version = Version(self.version.generation + (self._trust is not _Trust.PROPOSED), step)
        self._trust, self._edits = _Trust.PROPOSED, {}
        self._lost = self._replay_digests = self._end = None
        return True

    def snapshot(self) -> Snapshot:
        values = list(contents.walk(self.state))
        parameters = list(self._all_parameters(values).values())
        return self._undo.snapshot(values, parameters, thorough=not self.unchecked and self.step != self._hurried_step)

    def commit(self, snapshot: Snapshot | None, tally: Tally, skipped: bool) -> None:
        if self._trust is not _Trust.PROPOSED:
            self.version = Version(self.version.generation, self.step + 1)
        self._tally = self._tally.plus(tally)
        self.has_skipped = skipped
        if skipped:
            self.doubt()
        if snapshot is not None:
            snapshot.on_commit()

    def roll_back(self, snapshot: Snapshot) -> str | None:
        """Undo a failed step, and return the path of something that was put back."""
        if self._trust is _Trust.PROPOSED:  # the program has set the step, and so chosen this state
            return None
        if lost := snapshot.lost():
            self._lost, self._trust = lost, _Trust.DOUBTFUL
        return snapshot.restore()

    def doubt(self) -> None:
        """Note that this rank may have missed a part of the step, and so takes the others' state if that differs."""
        if self._trust is _Trust.AGREED:
            self._trust = _Trust.DOUBTFUL

    def arrive(self) -> None:
        """End any replay, since the program has reached the job's next step."""
        self._payloads.check_objects()
        self._replay_digests, self._newcomer, self._end, self._edits = None, False, None, {}

    def end_loop(self) -> None:
        assert self._digests is not None
        self._end, self._leaves_at_end = (self.step, self._digests[0]), dict(self._hashed.leaves)
        for keys in self._edits:  # a save before the next step must have them as edits too
            self._leaves_at_end["state" + "".join(f"[{key!r}]" for key in keys)] = 0
        self._replay_digests, self._newcomer = None, False

    def restore_edits(self) -> None:
        """Put back a checkpoint's edits, once the program has run the code after the loop again."""
        if self._edits and not self.replaying:
            tree = contents.read(self.state)
            for keys, value in self._edits.items():
                tree = with_value(tree, keys, value)
            self._payloads.refill(tree)
            self._edits, self._digests = {}, None

    def close(self) -> None:
        self._names.close()

    def expire_digests(self) -> None:
        """Drop the digests, since the program has run and may have changed the state."""
        self._digests = None

    async def digests(self) -> tuple[int, int]:
        if self._digests is None:
            started = time.monotonic()
            self._hashed = await leaves.digests_of(contents.read(self.state), self.own_paths)
            parameters = {} if self.own_paths else self._all_parameters(contents.walk(self.state))
            self._digests = self._hashed.total, (await leaves.digests_of(self._gradients.read(parameters))).total
            self._names.note(self.step, self._hashed.leaves)
            cost = 3 * (time.monotonic() - started)  # a step's snapshot reads it all twice more
            least = _LEAST_BETWEEN_LOCAL_CHECKS if self.own_paths else _LEAST_BETWEEN_CHECKS
            self._next_check = time.monotonic() + max(cost / _CHECK_SHARE, least)
        return self._digests

    async def has_changed_in_replay(self, gradients: bool = True) -> bool:
        return (
            self._replay_digests is not None
            and (await self.digests())[: 1 + gradients] != self._replay_digests[: 1 + gradients]
        )

    async def report(self, intent: Intent) -> Report:
        digest, gradients = await self.digests()
        informed = self.version.generation != NO_STATE
        sure = informed and self._trust is _Trust.AGREED and not await self.has_changed_in_replay()
        follows_end = self._end is not None and self._end[0] == self.step and intent not in (Intent.STEP, Intent.LEAVE)
        return Report(
            intent,
            self.version,
            digest,
            gradients,
            sure,
            self._trust is _Trust.PROPOSED,
            self.replaying,
            intent is Intent.FINISH or follows_end,
            unchecked=self.unchecked,
            lost=self._lost,
            tally=self._tally,
            untouched=self._end == (self.step, digest),
            notes=self.notes,
        )

    async def transfer(self, group: Group, reports: list[Report], plan: Transfer) -> str | None:
        """Carry out the plan, on all ranks together. Returns a path at which this rank's state is beyond mending."""
        source, rank, lacking = reports[plan.source], group.rank, sorted(plan.takers + plan.suspects)
        # The others that hold the state may hold other gradients.
        senders = [each for each in plan.holders if reports[each].gradients == source.gradients]
        if rank in plan.holders:
            self._adopt(source, reports[rank])
        if not lacking:
            return None
        if source.version.step and not source.proposed and source.intent is not Intent.ENTER:
            self._hurried_step = source.version.step
        if rank == plan.source:
            log.info("step %d: giving the state to %s", self.step, name_ranks(lacking))
        hashed, held = await patches.find_held(group, plan.source, self._hashed, rank in lacking)
        # A broadcast would make every rank that has the state hold a second copy.
        if len(lacking) == group.size - 1:
            given = await group.broadcast_state(self.offer(held) if rank == plan.source else None, plan.source)
        elif rank in lacking:
            given = await group.recv_state(senders[lacking.index(rank) % len(senders)], STATE_TAG)
        elif rank in senders and (share := lacking[senders.index(rank) :: len(senders)]):
            packed = self.offer(held)
            await asyncio.gather(*(group.send_state(packed, each, STATE_TAG) for each in share))
        if rank not in lacking:
            return None
        _check_offer(given)
        self._payloads.mend(given, rank in plan.takers, "the job")
        given["state"] = self._with_own_arrays(given["state"])
        if rank in plan.suspects:
            if path := self._real_difference(given["state"]):
                return path
            self._payloads.take(given, "the job")  # and its gradients stay its own
            self._digests = source.digest, reports[rank].gradients
        else:
            self._take(given, "the job")
            self._digests = source.digest, source.gradients
        self._hashed = hashed
        self._adopt(source, reports[rank])
        return None

    def _with_own_arrays(self, tree: Any) -> Any:
        if not (paths := self.own_paths):
            return tree
        own = dict(leaves.flatten(contents.read(self.state)))
        return leaves.map_leaves(tree, lambda at, leaf: own.get(at, leaf) if leaves.is_own(at, leaf, paths) else leaf)

    def take_early(self, given: dict[str, Any] | str) -> None:
        """Take a state before entering the job. It is no version of the job's, and only shortens the transfer."""
        self.become_newcomer()  # or, if the job ended now, this rank would found the next with it as step 0
        self._take(_check_offer(given), "the job")

    def _adopt(self, source: Report, own: Report) -> None:
        """Record that this rank now holds the source's state."""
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
            self._replay_digests = self._digests
            self._end = (source.version.step, source.digest) if source.ended else None
        self.version, self._checked_step = source.version, source.version.step
        self._trust, self._lost, self._tally = _Trust.AGREED, None, Tally()
        self.notes |= source.notes

    async def resume(self, label: Label, saved: dict[str, Any], where: str) -> None:
        """Take a checkpoint's state. The first time, the averager that some gradients are for may be yet to come."""
        is_first, saved_gradients = not self.replaying, (await leaves.digests_of(saved["gradients"])).total
        self._take(saved, where)
        self._names.forget()
        self.version, self._checked_step, self._digests = Version(0, label.step), label.step, None
        digest, gradients = await self.digests()
        self._replay_digests = self._digests = digest, saved_gradients if is_first else gradients
        self._end = (label.step, self._replay_digests[0]) if label.ended else None
        self._trust, self._newcomer = _Trust.AGREED, False

    def _take(self, given: dict[str, Any], where: str) -> None:
        self._edits = copy_edits(given["state"], given["edits"])
        self._payloads.take(given, where)
        self._gradients.fill(self._all_parameters(contents.walk(self.state)), given["gradients"])
        self.notes |= given.get("notes", {})

    def _real_difference(self, given: Any) -> str | None:
        """Return a path that differs by more than rounding. Buffers may differ, as after a forward pass on one rank."""
        buffers, steps = persistent_buffers(self.state), self.step - self._checked_step
        for path, own, other in leaves.differing(contents.read(self.state), given):
            if path not in buffers and not leaves.is_rounding(own, other, steps):
                return path
        return None

    def pack(self, held: patches.Held | None = None, gradients: bool = True) -> states.Packed:
        """Pack all that a newcomer or a checkpoint needs. Raises `ValueError` or `TypeError` if that cannot be done."""
        values = list(contents.walk(self.state))
        if stale_variable := self._names.stale_variable(self.step, dict(values)):
            raise ValueError(stale_variable)
        edits = list(self._edits)
        if self._end is not None and self._end[0] == self.step and not self.replaying:
            edits = find_edits(contents.read(self.state), self._leaves_at_end, self._hashed.leaves)
        kept = self._gradients.read(self._all_parameters(values)) if gradients and not self.own_paths else {}
        return self._payloads.pack(values, held or {}, gradients=kept, edits=edits, notes=self.notes)

    def can_pack(self) -> bool:
        try:
            self.pack()
        except (TypeError, ValueError):
            return False
        return True

    def offer(self, held: patches.Held | None = None, gradients: bool = True) -> states.Packed | str:
        """Pack the state, or say why not. A failure must end the rank that asks, and not each holder in turn."""
        try:
            return self.pack(held, gradients)
        except Exception as error:
            log.error("step %d: the state cannot be sent, so no rank can come in: %s", self.step, error)
            return raised(error)


def _check_offer(given: dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(given, str):
        raise Error(f"the job cannot give this rank its state: {printable(given)}")
    return given
