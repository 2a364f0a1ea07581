"""Deals a data set out to the ranks of an elastic job, whoever they are at each step."""

import asyncio
import collections
import contextlib
import functools
import itertools
import random
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.values import integer
from .._elastic.attempts import Attempts
from .._elastic.blocking import BlockingJob, BlockingStep
from .._elastic.epochs import find_offset
from .._elastic.job import Job
from .._elastic.shares import part_of
from .._elastic.step import Step
from .._model.arrays import is_array
from .empty_batches import without_rows
from .jobs import inside_of

_MOST = 2**62
_datasets: "weakref.WeakKeyDictionary[Attempts, dict[str, Callable[[], Any]]]" = weakref.WeakKeyDictionary()


def batches(
    job: Job | BlockingJob,
    dataset: Any,
    batch_size: int = 1,
    shuffle: bool | None = None,
    *,
    epochs: int = 1,
    seed: int | None = None,
    drop_last: bool = False,
    sampler: Any = None,
    batch_sampler: Any = None,
    **options: Any,
) -> "Batches":
    """Give each step of a job with this rank's share of a batch, for `for` or `async for`.

    Every sample counts once an epoch, whoever dies or comes, and gradients are weighted as by `Step.share`. A step that
    is not committed comes again with its batch, cut for the new group. Workers are started once for the whole loop.

    Args:
        dataset: Has a length and is indexed by integers. An `IterableDataset` is refused.
        batch_size: That of the whole job. Of a batch that is smaller than the job, some ranks get no rows.
        shuffle: In the order of a `DistributedSampler` with this seed.
        epochs: The epoch to end at. A later loop over the same data goes on where the last one ended.
        seed: All that the order depends on. By default the initial seed of a `generator=`, or else 0.
        sampler: Gives the whole job's order, as `batch_sampler` does its batches. It is seeded for each epoch.
        options: The other arguments of `DataLoader`, such as `num_workers` and `collate_fn`.
    """
    inside = inside_of(job)
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise TypeError("batches() takes the data set and the DataLoader's arguments, and not the DataLoader")
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"{type(dataset).__name__} is an iterable data set, whose samples cannot be dealt out again after a "
            "failure. Give batches() one with __getitem__ and __len__, or keep a stream's position in the job's state."
        )
    for each in sampler, getattr(batch_sampler, "sampler", None):
        if isinstance(each, torch.utils.data.DistributedSampler):
            raise TypeError("batches() takes a DistributedSampler's place: give it shuffle= and seed= instead")
    if not options.get("in_order", True):
        raise ValueError("in_order=False would make a step's batch depend on timing")
    # So that torch refuses what does not go together.
    torch.utils.data.DataLoader(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last=drop_last, **options)
    if seed is None:
        seed = generator.initial_seed() % _MOST if (generator := options.get("generator")) else 0
    size, seed = integer(batch_size, "batch_size", 1, _MOST), integer(seed, "seed", 0, _MOST)
    order = _Order(len(dataset), size, bool(shuffle), bool(drop_last), seed, sampler, batch_sampler)
    _check_same_data(inside, order.settings, dataset)
    return Batches(job, dataset, order, integer(epochs, "epochs", 0, _MOST), options)


def _check_same_data(job: Attempts, settings: str, dataset: Any) -> None:
    """Refuse a data set that the job cannot tell from an earlier one, since it knows only their lengths."""
    try:
        reference: Callable[[], Any] = weakref.ref(dataset)
    except TypeError:  # a list or a range
        reference = itertools.repeat(dataset).__next__
    earlier = _datasets.setdefault(job, {}).setdefault(settings, reference)()
    if earlier is not dataset and not (isinstance(dataset, range) and dataset == earlier):
        raise ValueError(
            f"batches() has had another data set of {settings}, and cannot tell whether this one goes on with its "
            "epochs. If so, pass the same object. If not, pass another seed."
        )


class _Order:
    """The indices of every batch, which are the same on all ranks."""

    def __init__(
        self, samples: int, size: int, shuffle: bool, drop_last: bool, seed: int, sampler: Any, batch_sampler: Any
    ) -> None:
        self._samples, self._size, self._shuffle, self._seed = samples, size, shuffle, seed
        self._sampler, self._is_batched = sampler if batch_sampler is None else batch_sampler, batch_sampler is not None
        count = samples if self._sampler is None else len(self._sampler)
        self.per_epoch = count if self._is_batched else count // size if drop_last else -(-count // size)
        if not self.per_epoch:
            raise ValueError(f"an epoch would have no batch: there are {count} samples, and batch_size is {size}")
        way = type(self._sampler).__name__ if self._sampler is not None else f"shuffle={shuffle}"
        self.settings = f"{samples} samples in {self.per_epoch} batches (batch_size={size}, {way}, seed={seed})"
        self._epoch = functools.lru_cache(2)(self._draw)  # the workers may be in the next

    def __getitem__(self, number: int) -> list[Any]:
        epoch, index = divmod(number, self.per_epoch)
        order = self._epoch(epoch)
        batch = order[index] if self._is_batched else order[index * self._size : (index + 1) * self._size]
        return batch.tolist() if is_array(batch) else list(batch)

    def _draw(self, epoch: int) -> Any:
        seed = self._seed + epoch
        if self._sampler is None and self._shuffle:
            return torch.randperm(self._samples, generator=torch.Generator().manual_seed(seed), device="cpu")
        if self._sampler is None:
            return range(self._samples)
        for each in self._sampler, getattr(self._sampler, "sampler", self._sampler):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
            if isinstance(generator := getattr(each, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        with _seeded(seed):
            order = list(self._sampler)
        if len(order) != len(self._sampler) or (self._is_batched and len(order) != self.per_epoch):
            raise ValueError(f"the sampler has given {len(order)} items in epoch {epoch}, which is not its length")
        return order


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards."""
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class _Share(NamedTuple):
    batch: int  # counted over all epochs
    rank: int
    size: int


class _Feed:
    """One `DataLoader` that reads ahead on the guess that the group stays as it is, and is redirected if not."""

    def __init__(self, dataset: Any, order: _Order, first: _Share, options: dict[str, Any]) -> None:
        self._order, self._next = order, first
        self._asked: collections.deque[_Share] = collections.deque()  # for each batch that the loader owes
        self._due: collections.deque[tuple[_Share, list[Any]]] = collections.deque()  # and has yet to be asked for
        # For the workers' seeds. A newcomer draws those at another step, so not from a generator in the state.
        options = options | {"generator": torch.Generator().manual_seed(hash((torch.initial_seed(), *first)) % _MOST)}
        self._loaded = iter(torch.utils.data.DataLoader(dataset, batch_sampler=_Requests(self), **options))

    def request(self) -> list[Any]:
        if not self._due:
            share, self._next = self._next, self._next._replace(batch=self._next.batch + 1)
            batch = self._order[share.batch]
            own = batch[part_of(len(batch), share.rank, share.size)]
            # No collate function takes an empty list. Two small batches show what one of no rows looks like.
            self._due += [(share, indices) for indices in ([own] if own else [batch[:1], batch[:1] * 2])]
        share, indices = self._due.popleft()
        self._asked.append(share)
        return indices

    def load(self, share: _Share, is_empty: bool) -> Any:
        if not self._asked or self._asked[0] != share:
            self._next = share
            self._due.clear()
            for _ in range(len(self._asked)):
                self._take()
        return without_rows(self._take(), self._take(), _array_only) if is_empty else self._take()

    def _take(self) -> Any:
        try:
            return next(self._loaded)
        finally:
            self._asked.popleft()

    def close(self) -> None:
        del self._loaded  # which ends the workers


class _Requests:
    def __init__(self, feed: _Feed) -> None:
        self._feed = feed

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self._feed.request, None)


def _array_only(value: Any) -> Any:
    if is_array(value):
        return value
    raise TypeError(
        f"this rank's share of a batch is empty, and batches() cannot make an empty {type(value).__name__}. Pass "
        "drop_last=True, and a batch_size of at least the number of ranks."
    )


class Batches:
    """What `batches` gives. Its length is the number of steps in all its epochs."""

    def __init__(self, job: Job | BlockingJob, dataset: Any, order: _Order, epochs: int, options: Any) -> None:
        self._job, self._inside, self._dataset, self._order = job, inside_of(job), dataset, order
        self._count, self._options = epochs * order.per_epoch, options

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[BlockingStep, Any]]:
        if not isinstance(job := self._job, BlockingJob):
            raise TypeError("the job was entered by `async with`, so its batches need `async for`")
        with self._loop() as (count, prepare):
            for step in job.steps(count):
                yield step, prepare(step)()

    async def __aiter__(self) -> AsyncIterator[tuple[Step, Any]]:
        if not isinstance(job := self._job, Job):
            raise TypeError("the job was entered by a plain `with`, so its batches need a plain `for`")
        with self._loop() as (count, prepare):
            async for step in job.steps(count):
                yield step, await asyncio.to_thread(prepare(step))

    @contextlib.contextmanager
    def _loop(self) -> Iterator[tuple[int, Any]]:
        """Give the step to end at, and a function that takes a step's share and returns what loads that."""
        order, feed = self._order, None
        offset = find_offset(self._inside, order.settings, self._count)

        def prepare(step: Step | BlockingStep) -> Any:
            nonlocal feed
            shares, number = self._inside.shares, step.number - offset
            shares.note_position(number // order.per_epoch, (number + 1) % order.per_epoch == 0)
            is_empty = not step.share(order[number])
            share = _Share(number, shares.rank, shares.size)
            feed = feed or _Feed(self._dataset, order, share, self._options)
            return functools.partial(feed.load, share, is_empty)

        try:
            yield offset + self._count, prepare
        finally:
            if feed:
                feed.close()
