"""What the ranks of a job decide when they meet between two steps. It has no I/O: all see the same reports.

They first bring their states together, and meet again. Once nobody needs a state, they settle what happens next.
"""

import collections
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.values import name_ranks, printable
from ..errors import CheckpointError, DivergedError, Error
from .shares import Tally

NO_STATE = -1  # the generation of a newcomer


class Version(NamedTuple):
    """Which state a rank holds. A rank that sets `job.step` begins a new generation."""

    generation: int
    step: int


class Intent(enum.IntEnum):
    """Where in its program a rank is."""

    ENTER = enum.auto()
    STEP = enum.auto()
    LEAVE = enum.auto()  # in place of a step
    FINISH = enum.auto()  # its loop has no step left
    SAVE = enum.auto()
    EXIT = enum.auto()


# States are comparable only at the same place in the program. The highest is the best one to take a state from.
_PLACE = {Intent.ENTER: 0, Intent.EXIT: 1, Intent.SAVE: 2, Intent.STEP: 3, Intent.LEAVE: 3, Intent.FINISH: 3}


class Report(NamedTuple):
    """What a rank tells the others."""

    intent: Intent
    version: Version
    digest: int = 0
    gradients: int = 0  # their digest
    sure: bool = True  # nothing has happened to this rank that would explain a difference
    proposed: bool = False  # no other rank has this state yet: it is a founder's, or the step was set
    replaying: bool = False  # it was given the state of a later point in the program than it has reached
    ended: bool = False  # a loop of steps has ended, and it may be running the code that follows
    untouched: bool = False  # and that has changed nothing
    tally: Tally = Tally()  # of the batches that it has shared since the states were last compared
    stop: int | None = None  # the count of its loop
    unchecked: bool = True  # it has taken steps since the states were last compared
    lost: str | None = None  # the path of what a failed step has changed for good
    diverged: str | None = None  # the path at which its state differs from the one that it was sent
    stored: tuple[tuple[int, int], ...] = ()  # the checkpoints that it found on entering: each one's step and save
    confirmed: int = -1  # the latest step of those that every shard is known to have saved
    promised: Version = Version(NO_STATE, 0)  # the highest that it knows any rank to have had, before the first step
    save_due: bool = False
    newcomers_wait: bool = False
    unmerged: bool = False  # the ranks have taken steps alone, and have yet to merge their models
    notes: dict[str, Any] = {}  # noqa: RUF012


class Transfer(NamedTuple):
    """Whose state counts, and who lacks it."""

    source: int
    holders: list[int]  # the source first
    takers: list[int]
    suspects: list[int]  # they should have had it, and may take it only if the difference is harmless


def loaders(reports: Sequence[Report], columns: Sequence[Sequence[int]]) -> tuple[tuple[int, int], list[int]]:
    """Return the checkpoint that a job with no state yet resumes from, and the ranks that are to read it.

    It is the latest that some rank of each column, which holds one shard, has found.
    """
    found = [{each for rank in column for each in reports[rank].stored} for column in columns]
    latest = max(set.intersection(*found), default=(-1, 0))
    if any(
        report.version > Version(0, 0) or (report.version.generation == 0 and not report.proposed) for report in reports
    ):
        return latest, []
    if (confirmed := max(report.confirmed for report in reports)) > latest[0]:
        raise CheckpointError(
            f"step {confirmed} was saved, but some of its shards are damaged or in no rank's folder. To resume from "
            "the step before, move all its files away.",
            "",
        )
    if any(report.promised.generation == 0 and report.promised.step > latest[0] for report in reports):
        return latest, []
    return latest, [rank for rank, report in enumerate(reports) if latest in report.stored]


def plan_transfers(reports: Sequence[Report], columns: Sequence[Sequence[int]]) -> list[Transfer]:
    """Plan each column's transfer, in its own ranks."""
    steps = [max(reports[rank].version for rank in column) for column in columns]
    if len(set(steps)) > 1:
        raise Error(
            f"the shards of the model are at different steps, {[each.step for each in steps]}. If the program sets "
            "job.step, every rank of a replica must."
        )
    return [plan_transfer([reports[rank] for rank in column]) for column in columns]


def plan_transfer(reports: Sequence[Report]) -> Transfer:
    """Decide whose state counts, and who must take it. Raises if the job has no state to go on with."""
    if diverged := {rank: report.diverged for rank, report in enumerate(reports) if report.diverged}:
        path = printable(next(iter(diverged.values())))
        raise DivergedError(
            f"at step {reports[min(diverged)].version.step}, {path} differs between {name_ranks(diverged)} and the "
            "rest of the job. Every rank must change the state in the same way, from values that all of them share. "
            "Leave out of the state what each rank keeps for itself, and put in it all that shapes an update.",
            path,
            diverged,
        )
    best = reports[source := _choose_source(reports)]
    _check_batches(reports, best)
    holders, takers, suspects = [source], [], []
    for rank, report in enumerate(reports):
        settled = report.version == best.version and report.sure and not report.replaying and not best.proposed
        if rank == source:
            continue
        if report.version.generation == NO_STATE:  # even an equal state may be one that the job no longer uses
            takers.append(rank)
        elif report.digest == best.digest and (settled or report.gradients == best.gradients):
            holders.append(rank)
        elif not settled:
            takers.append(rank)
        elif _PLACE[report.intent] == _PLACE[best.intent] and (report.unchecked or report.intent is not Intent.EXIT):
            suspects.append(rank)
    return Transfer(source, holders, takers, suspects)


def _check_batches(reports: Sequence[Report], best: Report) -> None:
    if odd := [rank for rank, each in enumerate(reports) if each.sure and each.tally.contradicts(best.tally)]:
        raise DivergedError(
            f"before step {best.version.step}, step.share() was given other batches on {name_ranks(odd)} than in the "
            "rest of the job, so items were repeated or left out. Choose or shuffle batches with a generator that is "
            "seeded by the step or the epoch, and that nothing else draws from. A rank's own data needs no share().",
            "step.share()",
            odd,
        )


def _choose_source(reports: Sequence[Report]) -> int:
    latest = max(report.version for report in reports)
    if (promised := max(report.promised for report in reports)) > latest:
        raise Error(
            f"the job's state is lost: the ranks that had step {promised.step} have gone, before any other had it"
        )
    ranks = [rank for rank, report in enumerate(reports) if report.version == latest and latest.generation != NO_STATE]
    if sure := [rank for rank in ranks if reports[rank].sure]:
        shared = collections.Counter(reports[rank].digest for rank in sure)

        def merit(rank: int) -> tuple[int, ...]:
            report = reports[rank]
            return not report.replaying, _PLACE[report.intent], shared[report.digest], report.untouched

        return max(sure, key=merit)
    if proposers := [rank for rank in ranks if reports[rank].proposed]:
        return proposers[0]
    if lost := {rank: path for rank in ranks if (path := reports[rank].lost)}:
        path = printable(next(iter(lost.values())))
        raise DivergedError(
            f"step {latest.step} failed after it had changed {path} on every rank, and there is no copy to put back. "
            "Change large arrays only once `step.committed` is true.",
            path,
            lost,
        )
    if any(not reports[rank].replaying for rank in ranks):
        # They have the gradients, but not what the program did with those where it had data, such as clipping them.
        raise Error(
            f"the job's state is lost: the ranks that had all of step {latest.step - 1} have gone, and the rest had "
            "skipped a part of it. To survive that, run the model and backward() on an empty share too."
        )
    raise Error("the job's state is lost: every rank that had it has gone, and only newcomers are left")


class Move(enum.Enum):
    """What a meeting does for the ranks that it names. The others meet again."""

    RETURN = enum.auto()  # they go on with their programs
    SAVE = enum.auto()  # they do so once the job has saved
    FINISH = enum.auto()  # their loops end, if all vote for that
    ADMIT = enum.auto()
    LEAVE = enum.auto()  # they leave, and the others replace the group
    DISBAND = enum.auto()  # all leave, once the job has saved
    STEP = enum.auto()  # they step. Any others have no step left, and sit it out.


def next_move(reports: Sequence[Report], replicas: Sequence[Sequence[int]] = ()) -> tuple[Move, list[int]]:
    """Decide what happens next, once no rank needs a state. Those that are not replaying say where the job is."""

    def ranks(*intents: Intent) -> list[int]:
        return [rank for rank, report in enumerate(reports) if report.intent in intents]

    if entering := ranks(Intent.ENTER):
        return Move.RETURN, entering
    if saving := ranks(Intent.SAVE):
        return Move.SAVE, saving
    if finishing := ranks(Intent.FINISH):
        guides = [report for report in reports if not report.replaying] or reports
        going_on = [report for report in guides if report.intent in (Intent.STEP, Intent.LEAVE)]
        if not going_on:
            return Move.FINISH, finishing
        endless = all(report.stop is None for report in going_on)
        if early := [rank for rank in finishing if endless or reports[rank].replaying]:
            return Move.RETURN, early
    asking = set(ranks(Intent.LEAVE, Intent.EXIT))
    leaving = sorted(asking.union(*(replica for replica in replicas if not asking.isdisjoint(replica))))
    if leaving and len(leaving) < len(reports):
        return Move.LEAVE, leaving
    if reports[0].newcomers_wait:  # which may take the state over from ranks that are all about to leave
        return Move.ADMIT, []
    return (Move.DISBAND, leaving) if leaving else (Move.STEP, ranks(Intent.STEP))
