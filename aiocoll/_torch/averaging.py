"""The way to a gradient averager, for programs with and without an event loop."""

from collections.abc import Iterable
from typing import Any, Self, overload

import torch

from .._api.blocking_group import BlockingGroup
from .._api.group import Group
from .._api.starter import Timeout
from .._base.opening import Opening
from .._base.private_loop import PrivateLoop
from .._base.values import DEFAULT, choice, integer
from .._elastic.blocking import BlockingJob
from .._elastic.fsdp import fsdp_groups
from .._elastic.job import Job
from .._model.collectives import COMPRESSIONS
from .buckets import read_parameters
from .gradients import GradientAverager, open_averager


class BlockingGradientAverager:
    """A `GradientAverager` whose methods wait until they are done. Use it with a plain `with`."""

    def __init__(self, averager: GradientAverager, loop: PrivateLoop) -> None:
        self._averager, self._loop = averager, loop
        self.no_sync = averager.no_sync

    def wait(self, timeout: Timeout = DEFAULT) -> None:
        self._loop.run(self._averager.wait(timeout))

    def close(self) -> None:
        self._loop.run(self._averager.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._loop.run(self._averager.__aexit__(*error))


@overload
def average_gradients(
    group: Group | Job,
    parameters: torch.nn.Module | Iterable[Any],
    *,
    bucket_bytes: int = ...,
    compress: str | None = ...,
) -> Opening[GradientAverager]: ...
@overload
def average_gradients(
    group: BlockingGroup | BlockingJob,
    parameters: torch.nn.Module | Iterable[Any],
    *,
    bucket_bytes: int = ...,
    compress: str | None = ...,
) -> BlockingGradientAverager: ...
def average_gradients(
    group: Group | Job | BlockingGroup | BlockingJob,
    parameters: torch.nn.Module | Iterable[Any],
    *,
    bucket_bytes: int = 8 << 20,
    compress: str | None = None,
) -> Opening[GradientAverager] | BlockingGradientAverager:
    """Have `backward()` start averaging gradients, a bucket at a time, and give a `GradientAverager`.

    Every rank calls it, with the same parameters in the same order. As with DDP, all then start from rank 0's values.
    Await the result, or use it with `async with`. Cancelling breaks the group. Given a `BlockingGroup` or a
    `BlockingJob`, it returns a `BlockingGradientAverager` at once.

    Sparse gradients come back sparse, without rows that are all zero, but travel dense. Those, and gradients that share
    their memory or have a graph, are averaged in a copy.

    Args:
        group: A group, of which this uses a `dup()`, so that other calls may come at any time. After `recover()`, close
            the averager and make another. Or an elastic job: it then follows that from group to group, averages only
            inside steps, and weights each rank by its `step.share`.
        parameters: A module, whose buffers then stay equal too, or its `parameters()`. Pass them all, since they may be
            frozen and unfrozen at any time. With a module or its `named_parameters()`, errors have their names. A
            model that FSDP2 has sharded is passed as a module, with a job that has `replica=`.
        bucket_bytes: About how much is sent as one call, which may mix dtypes. Buckets start in one order on all ranks,
            so an unused parameter holds back its bucket and the later ones until `wait()`.
        compress: As for `all_reduce`.
    """
    inner, loop = group._internal if isinstance(group, BlockingGroup | BlockingJob) else (group, None)
    if not isinstance(inner, Group | Job):
        raise TypeError(f"group must be a Group, or the job that elastic() gives, not {type(group).__name__}")
    bucket_bytes, found = integer(bucket_bytes, "bucket_bytes", 1, 2**62), read_parameters(parameters)
    if not any(each.tensor.requires_grad for each in found):
        raise ValueError("none of the parameters requires a gradient")
    if compress is not None:
        compress = choice(compress, "compress", COMPRESSIONS)
    module = parameters if isinstance(parameters, torch.nn.Module) else None
    if module is None and isinstance(inner, Job) and fsdp_groups(inner._internal.modules()):
        raise TypeError("pass the module that fully_shard() was called on, and not its parameters")
    opening = open_averager(inner, found, module, bucket_bytes, compress)
    return opening if loop is None else BlockingGradientAverager(loop.run(opening), loop)
