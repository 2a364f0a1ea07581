"""Runs every rank's `Schedule` by the rules in `aiocoll._plans.plan`, with no sockets and the least buffering allowed.

The queues take turns at random, so a missing dependency shows as a wrong result, and a missing buffer as a `Deadlock`.
"""

import bisect
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aiocoll._engine import Buffer
from aiocoll._plans.plan import WHOLE, Copy, Layout, Receive, Reduce, Schedule, Send, Span, Task, spans_of


class Deadlock(AssertionError):
    pass


class Element(NamedTuple):
    """Stands for a number by recording where it came from."""

    at: int  # its index in the inputs
    ranks: int  # a bit for each rank whose input it includes
    order: int = 0  # a hash of the order in which they were combined: equal orders give equal bits
    final: bool = False
    roundings: int = 0  # the most times that any part of it was encoded


def elements(rank: int, count: int) -> list[Element]:
    bit = 1 << rank
    return [Element(at, bit, rank) for at in range(count)]


def combined(inputs: Sequence[Element], step: Reduce) -> Element:
    """One input is only converted."""
    partials, into = list(inputs), 0
    for into, other in step.merges or [(0, other) for other in range(1, len(inputs))]:
        first, second = partials[into], partials[other]
        assert first.at == second.at, "reduced elements of different indices"
        assert not first.ranks & second.ranks, "reduced a rank's input twice"
        assert not (first.final or second.final), "reduced an element after its final step"
        order, roundings = hash((first.order, second.order)), max(first.roundings, second.roundings)
        partials[into] = Element(first.at, first.ranks | second.ranks, order, False, roundings)
    result = partials[into]
    return result._replace(final=result.final or step.final, roundings=result.roundings + step.span.encoded)


class View(NamedTuple):
    """One of the caller's arrays. Views of one list are the same memory."""

    memory: list
    start: int
    length: int

    def read(self) -> list:
        return self.memory[self.start : self.start + self.length]


def view(memory: list) -> View:
    return View(memory, 0, len(memory))


@dataclass(slots=True)
class Message:
    """One segment on offer. Shared memory holds a copy; TCP reads the sender's memory when the receiver takes it."""

    readers: set[int]
    label: tuple[int, int, int]  # round, segment, and the length of the whole step
    heard: int
    span: Span
    data: list | None
    steady: bool


@dataclass
class Rank:
    """A rank's memory, and what it did."""

    schedule: Schedule
    buffers: dict[Buffer, View]
    blobs: dict[int, list] = field(default_factory=dict)
    windows: dict[tuple[int, int], list] = field(default_factory=dict)
    published: int = 0  # elements written to shared memory
    transmitted: int = 0  # elements sent to other hosts
    heard: list[int] = field(
        default_factory=list
    )  # for each incoming task, the ranks whose headers are checked by then
    narrowed: bool = False  # it kept a partial result in a span that is not wide
    outbox: Message | None = None
    socket: Message | None = None


class Queue:
    def __init__(self, tasks: Sequence[Task], lengths: list[int], schedule: Schedule) -> None:
        self.tasks, self.lengths = tasks, lengths
        self.segments = [max(1, -(-length // schedule.segment)) for length in lengths]
        self.order = sorted(
            (segment + task.round * schedule.lag, index, segment)
            for index, task in enumerate(tasks)
            for segment in range(self.segments[index])
        )
        self.done = 0
        self.awake = True
        self.run: Iterator[bool]  # yields True after a segment, and False when it must wait


def simulate(layout: Layout, schedules: Sequence[Schedule], buffers: Sequence[dict], seed: int = 0) -> list[Rank]:
    """Run a collective to its end. Raises `Deadlock`, or `AssertionError` if a plan breaks a rule."""
    return Simulation(layout, schedules, buffers, seed).run()


class Simulation:
    def __init__(self, layout: Layout, schedules: Sequence[Schedule], buffers: Sequence[dict], seed: int) -> None:
        assert len({(schedule.segment, schedule.lag) for schedule in schedules}) == 1, "ranks cut differently"
        self.layout, self.random = layout, random.Random(seed)
        # An engine may wait for the other queue to pass the place of a segment that a short step does not have. That is
        # the worse case for deadlock, and the plain rule is the worse case for races, so runs vary.
        self.cautious = self.random.random() < 0.5
        self.ranks = [
            Rank(schedule, {**given, Buffer.SCRATCH: view([None] * schedule.scratch)})
            for schedule, given in zip(schedules, buffers, strict=True)
        ]
        self.outgoing = [self.queue(me, schedule.outgoing) for me, schedule in enumerate(schedules)]
        self.incoming = [self.queue(me, schedule.incoming) for me, schedule in enumerate(schedules)]
        self.ready = self.outgoing + self.incoming
        several = any(len(queue.order) > len(queue.tasks) for queue in self.ready)
        for me in range(len(layout)):
            self.outgoing[me].run, self.incoming[me].run = self.send_all(me), self.take_all(me)
            if several:
                self.check_spans_do_not_straddle(me)

    def run(self) -> list[Rank]:
        ready = self.ready
        while ready:
            pick = self.random.randrange(len(ready))
            ready[pick], ready[-1] = ready[-1], ready[pick]
            queue = ready.pop()
            queue.awake = False
            # Long turns let one queue run as far ahead of the others as the rules allow.
            if all(next(queue.run, False) for _ in range(self.random.choice((1, 1, 1000)))):
                self.wake(queue)
        stuck = [
            f"rank {me} at {queue.tasks[queue.order[queue.done][1]]}"
            for queues in (self.outgoing, self.incoming)
            for me, queue in enumerate(queues)
            if queue.done < len(queue.order)
        ]
        if stuck:
            raise Deadlock("; ".join(stuck[:8]))
        assert not any(rank.outbox for rank in self.ranks), "a published segment was never read"
        return self.ranks

    def wake(self, queue: Queue) -> None:
        if not queue.awake:
            queue.awake = True
            self.ready.append(queue)

    def queue(self, me: int, tasks: Sequence[Task]) -> Queue:
        return Queue(tasks, [self.length(me, task.step.span) for task in tasks], self.ranks[me].schedule)

    def length(self, me: int, span: Span) -> int:
        if span.length != WHOLE:
            return span.length
        return self.ranks[span.offset if span.buffer is Buffer.BLOB else me].buffers[Buffer.IN].length

    def awaited(self, me: int, task: Task, segment: int, other: Queue) -> int:
        """How many segments the other queue must have finished before this one."""
        needs = task.needs
        while needs >= 0 and not self.cautious and other.segments[needs] <= segment:
            needs -= 1
        if needs < 0:
            return 0
        tick = segment + other.tasks[needs].round * self.ranks[me].schedule.lag
        return bisect.bisect_right(other.order, (tick, needs, segment))

    def send_all(self, me: int) -> Iterator[bool]:
        rank, queue, other = self.ranks[me], self.outgoing[me], self.incoming[me]
        for _, index, segment in queue.order:
            task = queue.tasks[index]
            assert isinstance(task.step, Send)
            peers, span = task.step
            assert not span.encoded or span.buffer is Buffer.WINDOW, f"only a window can be wide: {task}"
            assert peers and me not in peers and len(set(peers)) == len(peers), f"bad peers in {task}"
            shared = all(self.layout[peer] == self.layout[me] for peer in peers)
            assert shared or len(peers) == 1, "only shared memory has several readers"
            awaited = self.awaited(me, task, segment, other)
            while other.done < awaited or (shared and rank.outbox):
                yield False
            heard = rank.heard[task.needs] if task.needs >= 0 else 1 << me
            message = Message(set(peers), (task.round, segment, queue.lengths[index]), heard, span, None, task.steady)
            for peer in peers:
                self.wake(self.incoming[peer])
            if shared:
                message.data = self.read(me, span, segment)
                rank.outbox = message
                rank.published += len(message.data)
            else:
                rank.socket = message
                while rank.socket:
                    yield False
            queue.done += 1
            self.wake(other)
            yield True

    def take_all(self, me: int) -> Iterator[bool]:
        rank, queue, other = self.ranks[me], self.incoming[me], self.outgoing[me]
        for tick, index, segment in queue.order:
            task = queue.tasks[index]
            step, label = task.step, (task.round, segment, queue.lengths[index])
            if segment == 0:
                rank.heard.append(rank.heard[-1] if rank.heard else 1 << me)
            if isinstance(step, Reduce):
                sources = step.inputs
                assert len(set(sources)) == len(sources) >= 1, f"bad inputs in {task}"
            else:
                assert isinstance(step, Receive) or (isinstance(step, Copy) and step.span.length != WHOLE)
                sources = (step.peer if isinstance(step, Receive) else step.source,)
            peers = [source for source in sources if not isinstance(source, Span)]
            assert all(source.length == step.span.length for source in sources if isinstance(source, Span))

            taken = {}
            staged = [peer for peer in peers if isinstance(step, Reduce) and self.layout[peer] != self.layout[me]]
            while staged:  # in whatever order they come
                taken |= {peer: self.take(peer, me, label) for peer in staged if self.offer(peer, me)}
                if staged := [peer for peer in staged if peer not in taken]:
                    yield False
            awaited = self.awaited(me, task, segment, other)
            if rank.schedule.windows:
                awaited = max(awaited, bisect.bisect_left(other.order, (tick,)))
            while other.done < awaited:
                yield False
            for peer in peers:  # a reduce reads straight out of shared memory, so it frees none until it has all
                while peer not in taken and not self.offer(peer, me):
                    yield False
            for peer in peers:
                if peer not in taken:
                    assert isinstance(step, Reduce) or not self.offer(peer, me).span.encoded, "only a reduce reads wide"
                    taken[peer] = self.take(peer, me, label)

            inputs = [self.read(me, each, segment) if isinstance(each, Span) else taken[each] for each in sources]
            if isinstance(step, Reduce):
                inputs = [[combined(column, step) for column in zip(*inputs, strict=True)]]
            self.write(me, step.span, segment, inputs[0])
            queue.done += 1
            self.wake(other)
            yield True

    def offer(self, peer: int, me: int) -> Message | None:
        message = self.ranks[peer].outbox if self.layout[peer] == self.layout[me] else self.ranks[peer].socket
        return message if message and me in message.readers else None

    def take(self, peer: int, me: int, label: tuple[int, int, int]) -> list:
        sender, message = self.ranks[peer], self.offer(peer, me)
        assert message.label == label, f"rank {me} expected (round, segment, length) {label}, not {message.label}"
        if label[1] == 0:
            self.ranks[me].heard[-1] |= message.heard
        message.readers.remove(me)
        if message.steady and message.data is not None:  # the engine may have lent it
            assert self.read(peer, message.span, label[1]) == message.data, f"rank {peer} wrote over a steady send"
        if message.data is None:
            message.data = self.read(peer, message.span, label[1])
            sender.transmitted += len(message.data)
            sender.socket = None
        elif not message.readers:
            sender.outbox = None
        self.wake(self.outgoing[peer])
        return message.data

    def locate(self, me: int, span: Span, segment: int) -> tuple[list, int, int]:
        """The memory that holds a segment, and the segment's start and stop in it."""
        rank, length = self.ranks[me], self.length(me, span)
        size = rank.schedule.segment
        start = segment * size
        stop = min(start + size, length)
        if span.buffer is Buffer.WINDOW:
            assert span.offset < rank.schedule.windows
            return rank.windows.setdefault((span.offset, segment % rank.schedule.depth), []), 0, stop - start
        if span.buffer is Buffer.BLOB:
            assert span.length == WHOLE
            return rank.blobs.setdefault(span.offset, [None] * length), start, stop
        assert span.buffer in rank.buffers, f"rank {me} has no {span.buffer.name}"
        memory, base, limit = rank.buffers[span.buffer]
        assert 0 <= span.offset <= span.offset + length <= limit, f"{span} is out of bounds on rank {me}"
        return memory, base + span.offset + start, base + span.offset + stop

    def read(self, me: int, span: Span, segment: int) -> list:
        memory, start, stop = self.locate(me, span, segment)
        data = memory[start:stop]
        assert len(data) == stop - start and None not in data, f"rank {me} read {span} before it was written"
        return data

    def write(self, me: int, span: Span, segment: int, data: list) -> None:
        assert span.buffer is not Buffer.IN, f"rank {me} wrote its input"
        memory, start, stop = self.locate(me, span, segment)
        assert len(data) == stop - start
        memory[start:stop] = data
        if any(x.ranks.bit_count() > 1 and not x.final for x in data) and not span.encoded:
            self.ranks[me].narrowed = True

    def check_spans_do_not_straddle(self, me: int) -> None:
        rank = self.ranks[me]
        extents = set()
        for task in rank.schedule.outgoing + rank.schedule.incoming:
            for span in spans_of(task.step):
                if span.length > 0 and span.buffer in rank.buffers:
                    memory, base, _ = rank.buffers[span.buffer]
                    extents.add((id(memory), base + span.offset, span.length))
                elif span.length > 0:
                    extents.add((-1 - span.offset, 0, span.length))  # a window
        for (memory, start, length), (other, following, _) in itertools.pairwise(sorted(extents)):
            assert memory != other or start + length <= following, f"rank {me} uses spans that partly overlap"
