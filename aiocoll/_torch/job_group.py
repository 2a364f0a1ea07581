"""A process group that follows an elastic job from group to group."""

import itertools
import re
import sys
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._api.dynamo import hide_calls
from .._api.embedded import EmbeddedGroup
from .._api.group import Group
from .._elastic.attempts import Attempts
from .._elastic.followers import Follower
from .backend import NAME, Backend, orders_streams
from .ddp import DdpFollower
from .old_process_group import OldProcessGroup
from .process_group import bare_group

_c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d
_numbers = itertools.count()
_LONGEST_TIMEOUT = 1e9  # since a timedelta cannot be infinite
_FAILURE = re.compile(r"\b(Group|PeerLost|Aborted|OpTimeout|Mismatch|Device|SpentGroup)Error\b")


def process_group_of(job: Attempts) -> "JobProcessGroup":
    """Return the job's process group. The first time, register it with torch: as the default, if that has none."""
    if links := [each for each in job.followers if isinstance(each, _Link)]:
        return links[0].process_group
    job.follow_from_next_step(link := _Link(job))
    group, name = link.process_group, f"aiocoll-job-{next(_numbers)}"
    job.follow_from_next_step(DdpFollower(job, group))
    if isinstance(dist.group.WORLD, JobProcessGroup) and dist.group.WORLD.has_ended:
        dist.destroy_process_group()
    if not dist.is_initialized():
        _c10d._update_default_pg(group)
    _register(group, name, link.ranks)
    link.renumber()
    return group


def _register(group: "JobProcessGroup", name: str, ranks: dict[int, int]) -> None:
    """Enter a group in torch's tables. torch 2.11 has no function for that."""
    world, tag = _c10d._world, f"ptd:{name}"
    group._set_group_name(name)
    _native._register_process_group(name, group)
    world.pg_map[group], world.pg_backend_config[group] = (NAME, group.get_group_store()), f"cpu:{NAME},cuda:{NAME}"
    world.pg_names[group], world.pg_group_ranks[group] = name, ranks
    world.pg_to_tag[group], world.tags_to_pg[tag] = tag, [group]


class _Link(Follower):
    """Keeps a backend on the job's current group."""

    def __init__(self, job: Attempts) -> None:
        self._job = job
        self._group: Group | None = None  # of the backend
        self.ranks: dict[int, int] = {}  # torch's table, from ranks of its default group
        self.has_ended, self._may_order_streams = False, orders_streams()
        self.process_group = JobProcessGroup(self)

    @property
    def group(self) -> Group:
        return self._job.group

    @property
    def has_left(self) -> bool:
        return self._job.has_left

    def backend(self) -> Backend:
        if self.has_ended:
            raise RuntimeError(
                "the job has ended, and its process group with it: make this call inside the job's `with`"
            )
        if self._group is not (group := self._job.group):
            self._let_go()
            self._calls = calls = EmbeddedGroup(group._internal.dispatcher, False)
            self._backend = Backend(calls, timedelta(seconds=min(calls.op_timeout, _LONGEST_TIMEOUT)))
            self._backend.late_failures.stop()  # since it is the vote that tells
            self._group = group
            self.renumber()
        self._calls.order_streams(self._may_order_streams and self._job.vote_confirms_calls)
        return self._backend

    def renumber(self) -> None:
        self.ranks.clear()
        if dist.group.WORLD is getattr(self, "process_group", ...):
            self.ranks.update((rank, rank) for rank in range(self.group.size))
        elif dist.is_initialized():
            self.ranks[dist.get_rank()] = self.group.rank

    async def attach(self, group: Group) -> None:
        self.backend()

    def is_own_failure(self, error: BaseException) -> bool:
        """Through a future, and so through DDP, only the text of an error survives."""
        is_broken = not self.group._internal.local.core.working()
        return is_broken and isinstance(error, RuntimeError) and bool(_FAILURE.search(str(error)))

    async def end_step(self, committed: bool) -> bool:
        if not committed:  # so that no hook's callback writes to a gradient once that has been put back
            self._let_go()
        return False

    def close(self) -> None:
        self.has_ended = True
        self._let_go()

    def _let_go(self) -> None:
        if self._group is not None:
            self._group = None
            self._backend.detach()


class JobProcessGroup(OldProcessGroup):
    """Hands each call to the backend of the moment. Unlike torch's own group, it may change its rank and its size."""

    def __init__(self, link: _Link) -> None:
        self._link = link
        super().__init__(bare_group(_native.HashStore(), link.group.rank, link.group.size), link.backend())

    @property
    def _backend(self) -> Backend:
        return self._link.backend()

    @_backend.setter
    def _backend(self, _: Backend) -> None:
        """Ignore the one that it was made with."""

    @property
    def has_ended(self) -> bool:
        return self._link.has_ended

    def rank(self) -> int:
        """Return this rank's number, or -1 once it has left, so that only the job's own rank 0 saves the result."""
        return -1 if self._link.has_left else self._link.group.rank

    def size(self) -> int:
        return self._link.group.size

    getRank, getSize = rank, size

    def abort(self) -> None:
        self._link.group.abort("its process group was aborted")

    def shutdown(self) -> None:
        """Do nothing, since the job owns the group."""

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if not self._is_making_ddp():
            return super().allgather(outputs, inputs, *args, **options)
        for blocks, own in zip(outputs, inputs, strict=True):
            for block in blocks:
                block.copy_(own)
        return _finished(inputs)

    def broadcast(self, tensors: Any, *args: Any, **options: Any) -> Any:
        return _finished(tensors) if self._is_making_ddp() else super().broadcast(tensors, *args, **options)

    def _is_making_ddp(self) -> bool:
        """Whether DDP's constructor calls. A newcomer runs that alone, and the job has made the models equal anyway."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "aiocoll.")):
            if frame.f_code is DistributedDataParallel.__init__.__code__:
                return True
            frame = frame.f_back
        return False


def _finished(tensors: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tensors)
    return _native._create_work_from_future(future)


hide_calls(JobProcessGroup)
