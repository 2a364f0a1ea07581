"""The way into an elastic job."""

import functools
import os
import sys
from collections.abc import MutableMapping
from datetime import timedelta
from typing import Any

from .._api.init import Entrance
from .._base.opening import DualOpening
from .._base.values import MAX_RANKS, integer
from . import contents, pupil, tutor
from .blocking import BlockingJob
from .checkpoints import Checkpoints
from .job import Job
from .names import Names
from .roster import Roster
from .sharding import find_place
from .state_copy import StateCopy


def elastic(
    state: MutableMapping[Any, Any],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | timedelta | None = None,
    min_size: int | None = None,
    start_size: int | None = None,
    replica: Any = None,
    **options: Any,
) -> DualOpening[Job, BlockingJob]:
    """Start a job that survives failures, or enter a running one, and give this rank's `Job`.

    Await the result, or use it with `async with`. In a program that has no loop, a plain `with` gives a `BlockingJob`.
    Cancelling leaves nothing open.

    Args:
        state: A dict of all that the ranks hold in common: models, optimizers, generators, arrays and plain values. It
            is filled before this returns: from the latest checkpoint, or else from rank 0, and on a newcomer from the
            job.
        checkpoint: A folder from which the job resumes, and in which it saves.
        checkpoint_every: A number of steps or a `timedelta`; by default 10 minutes.
        min_size: The job waits for newcomers while it has fewer ranks, for up to `timeout`.
        start_size: Processes that have no rank start the job once so many wait, and later ones join it.
        replica: The `DeviceMesh` or the process group over which the model is sharded. Its ranks all call this, and
            then commit, leave and join as one. `min_size`, `start_size` and `quorum` count replicas.
        options: Those of `init`.

    Raises:
        JobFinishedError: Under Ray, the job had finished before this process could enter it.
    """
    if not isinstance(state, MutableMapping):
        raise TypeError(f'state must be a dict, such as {{"model": model}}, not {type(state).__name__}')
    place = find_place(replica, list(contents.walk(state)))
    is_large, shards = contents.check(state) >= tutor.LEAST_BYTES, place.shards if place else 1
    if checkpoint is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs checkpoint, the folder to save in")
    checkpoints = None if checkpoint is None else Checkpoints(checkpoint, checkpoint_every)
    least, founders, options["quorum"] = (
        None if count is None else integer(count, name, 1, MAX_RANKS // shards) * shards
        for name, count in {"min_size": min_size, "start_size": start_size, "quorum": options.get("quorum")}.items()
    )
    entrance, names = Entrance.of_elastic_job(options, founders, place), Names(sys._getframe(1), state)

    async def enter() -> Job:
        if checkpoints:
            await checkpoints.open(place)
        copy = StateCopy(state, names)
        group, newcomer = await entrance.enter(functools.partial(pupil.study, copy) if is_large else None)
        if newcomer:
            copy.become_newcomer()
        job = Job(Roster(group, least), copy, checkpoints, entrance.report_finish)
        try:
            await job._internal.coordinator.enter(is_founder=not newcomer)
        except BaseException as error:
            await job.__aexit__(type(error), error, None)
            raise
        return job

    return DualOpening(enter, BlockingJob)
