"""An elastic job for a program that has no event loop."""

from collections.abc import AsyncIterator, Iterator, MutableMapping
from typing import Any, TypeVar

from .._api.blocking_group import BlockingGroup, Wrapped
from .._base.private_loop import PrivateLoop
from .job import Job
from .step import Step

_Items = TypeVar("_Items")


class BlockingStep:
    """A `Step` of a `BlockingJob`. Run its work in `with step as group`."""

    def __init__(self, step: Step, job: "BlockingJob") -> None:
        self._step, self._job, self._loop = step, job, job._internal.loop
        self.number = step.number

    def __repr__(self) -> str:
        return repr(self._step)

    @property
    def committed(self) -> bool:
        return self._step.committed

    @property
    def epoch(self) -> int:
        return self._step.epoch

    @property
    def ends_epoch(self) -> bool:
        return self._step.ends_epoch

    def share(self, items: _Items) -> _Items:
        part = self._step.share(items)
        # With an empty share the program may skip an averager's calls, which then makes them from the loop.
        self._loop.keep_running(not self._job._internal.inner._internal.shares.weight)
        return part

    def __enter__(self) -> BlockingGroup:
        self._loop.run_at_once(self._step.__aenter__())
        return self._job.group

    def __exit__(self, *error: Any) -> bool:
        self._loop.keep_running(False)
        return self._loop.run(self._step.__aexit__(*error))


class BlockingJob:
    """What `with aiocoll.elastic()` gives. It has all that a `Job` has, and its methods wait until they are done."""

    def __init__(self, job: Job, loop: PrivateLoop) -> None:
        self._internal, self._job, self._loop = Wrapped(job, loop), job, loop
        self._group = BlockingGroup(job.group, loop)

    def __repr__(self) -> str:
        return repr(self._job).replace("Job", "BlockingJob", 1)

    @property
    def group(self) -> BlockingGroup:
        if self._group._internal.inner is not self._job.group:
            self._group = BlockingGroup(self._job.group, self._loop)
        return self._group

    @property
    def state(self) -> MutableMapping[Any, Any]:
        return self._job.state

    @property
    def left(self) -> bool:
        return self._job.left

    @property
    def step(self) -> int:
        return self._job.step

    @step.setter
    def step(self, number: int) -> None:
        self._job.step = number

    def stats(self) -> dict[str, float]:
        return self._job.stats()

    def steps(self, count: int | None = None) -> Iterator[BlockingStep]:
        return self._steps(self._job.steps(count))

    def _steps(self, steps: AsyncIterator[Step]) -> Iterator[BlockingStep]:
        async def next_step() -> Step | None:
            return await anext(steps, None)

        while (step := self._loop.run(next_step())) is not None:
            yield BlockingStep(step, self)

    def save(self) -> None:
        self._loop.run(self._job.save())

    def leave(self) -> None:
        self._job.leave()

    def close(self) -> None:
        self._loop.run(self._job.close())
