"""PyTorch. Importing this registers the `torch.distributed` backend "aiocoll", which torch 2.14 finds by itself.

For training loops that await, there is `average_gradients`.
"""

import torch.distributed

from ._torch import registration as _registration
from ._torch.gradients import GradientAverager, average_gradients

__all__ = ["GradientAverager", "average_gradients", "stats"]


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
