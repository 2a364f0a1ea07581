"""PyTorch. Importing this registers the `torch.distributed` backend "aiocoll", which torch 2.14 finds by itself.

`average_gradients` does what DDP does, on a group or a job. The others are for elastic jobs.
"""

import torch.distributed

from ._elastic.blocking import BlockingJob as _BlockingJob
from ._elastic.job import Job as _Job
from ._torch import job_group as _job_group
from ._torch import jobs as _jobs
from ._torch import registration as _registration
from ._torch.averaging import BlockingGradientAverager, average_gradients
from ._torch.batches import batches
from ._torch.diloco import diloco
from ._torch.gradients import GradientAverager

__all__ = [
    "BlockingGradientAverager",
    "GradientAverager",
    "average_gradients",
    "batches",
    "diloco",
    "process_group",
    "stats",
]


def process_group(job: _Job | _BlockingJob) -> torch.distributed.ProcessGroup:
    """Return a process group that is always the job's current group, for DDP, its hooks and any other call of torch's.

    If torch has no default group, this becomes it, in place of `init_process_group`. A step absorbs the failures of its
    calls, and DDP on it weights each rank by its share. Call it before the loop, and before making DDP.
    """
    return _job_group.process_group_of(_jobs.inside_of(job))


def stats(group: torch.distributed.ProcessGroup | None = None) -> dict[str, float]:
    """Return this rank's counters in a process group, by default the world. They are those of `Group.stats`."""
    if group is None and (group := torch.distributed.group.WORLD) is None:
        raise ValueError("there is no process group yet: call torch.distributed.init_process_group first")
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group must be a process group of which this rank is a member, not {group!r}")
    if (backend := _registration.backend_of(group)) is None:
        raise ValueError(f"this process group is on {group.name()}, not on aiocoll")
    return backend.stats()


_registration.register()
