"""What one rank does in a collective, as data: algorithms write a `Plan`, and `schedule` readies it for the engine.

A plan is rounds of steps over whole blocks. The engine cuts every step into segments and pipelines them:

- A step of n elements has max(1, ceil(n / segment)) segments, so an empty step still carries the call's header.
- Segment i of a step in round k belongs to tick i + k * lag.
- Sends form one queue and all other steps another. Each queue runs one segment at a time, by tick and then in the
  order written. A send and its receive must therefore be in the same round, and in the same order on both ranks.
- Segment i of a step waits for segment i of the other queue's earlier rounds. A reduce also waits, before it writes,
  for a send of its own round that reads one of its inputs, since the input may be the memory it writes.
- Any other send of the caller's arrays is steady: whatever later writes there must depend on its having been read.
- With windows, the incoming queue writes in tick t only once the sends of the ticks before t have left.

Links promise little buffering: TCP none, except that a reduce takes in a segment from each of its inputs before it
waits; shared memory one segment for each sender, whoever is to read it. If any step has several segments, then any two
spans that a rank uses must be the same or disjoint, so that cutting keeps the dependencies.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._engine import Buffer

WHOLE = -1  # the length of a span whose size only the sender knows


class Span(NamedTuple):
    """Part of a buffer. Offset and length are in elements.

    - IN is the caller's input. It is never written, though it may be the same memory as OUT, the caller's output.
    - SCRATCH is held whole for the call, so it is only for small arrays.
    - In WINDOW the offset numbers a block of which only the segments in flight are held.
    - In BLOB the offset numbers a buffer that takes the size of what it receives.
    - LAUNCH_TIME stands for IN and OUT where ranks agree on a GPU call's place in the launch order, and COUNTS where
      they tell each other their counts.
    """

    buffer: Buffer
    offset: int
    length: int
    encoded: bool = False  # a window that is held and sent in the call's codec, not in its dtype


class Send(NamedTuple):
    """Send a span to one peer, or to several on this host, who all read one published copy."""

    peers: tuple[int, ...]
    span: Span


class Receive(NamedTuple):
    peer: int
    span: Span


Merges: TypeAlias = tuple[tuple[int, int], ...]


class Reduce(NamedTuple):
    """Combine inputs, local spans or distinct peers, left to right. An average divides in the final one.

    `merges` gives another order: each (i, j) combines input j into input i, and the last gives the result. With a
    single input it only converts, if one side is encoded.
    """

    span: Span
    inputs: tuple[Span | int, ...]
    final: bool = False
    merges: Merges = ()


class Copy(NamedTuple):
    span: Span
    source: Span


Step: TypeAlias = Send | Receive | Reduce | Copy
Plan: TypeAlias = Sequence[Sequence[Step]]
Layout: TypeAlias = tuple[int, ...]  # for each rank, the lowest rank that shares memory with it


class Task(NamedTuple):
    """A step in its queue. `needs` indexes the last task of the other queue that it waits for, or is -1."""

    step: Step
    round: int
    needs: int
    steady: bool = False  # a send that its readers may read where it lies, at any time up to their own step


class Schedule(NamedTuple):
    outgoing: tuple[Task, ...]
    incoming: tuple[Task, ...]
    segment: int  # elements
    lag: int
    scratch: int  # elements
    windows: int
    depth: int  # segments held for each window: segment i lives in slot i % depth


def spans_of(step: Step) -> list[Span]:
    """Return every local span that a step reads or writes."""
    if isinstance(step, Reduce):
        return [step.span, *(source for source in step.inputs if isinstance(source, Span))]
    return [step.span, step.source] if isinstance(step, Copy) else [step.span]


def schedule(plan: Plan, segment: int, lag: int) -> Schedule:
    """Split a plan into its two queues, and work out what each step waits for and the memory that the plan needs."""
    outgoing: list[Task] = []
    incoming: list[Task] = []
    scratch = windows = longest_window = 0
    window_rounds = []
    for number, steps in enumerate(plan):
        last_out, last_in = len(outgoing) - 1, len(incoming) - 1
        sent: dict[Span, int] = {}
        used = {span for step in steps if isinstance(step, Reduce) for span in spans_of(step)}
        for step in steps:
            if isinstance(step, Send):
                if step.span.length:  # empty neighbours are equal spans, but share no memory
                    sent[step.span] = len(outgoing)
                steady = step.span.buffer in (Buffer.IN, Buffer.OUT) and step.span.length > 0 and step.span not in used
                outgoing.append(Task(step, number, last_in, steady))
        for step in steps:
            spans = spans_of(step)
            if not isinstance(step, Send):
                needs = max(sent.get(span, last_out) for span in spans) if isinstance(step, Reduce) else last_out
                incoming.append(Task(step, number, needs))
            for span in spans:
                if span.buffer is Buffer.SCRATCH:
                    scratch = max(scratch, span.offset + span.length)
                elif span.buffer is Buffer.WINDOW:
                    windows = max(windows, span.offset + 1)
                    longest_window = max(longest_window, span.length)
                    window_rounds.append(number)
    depth = (window_rounds[-1] - window_rounds[0]) * lag + 1 if windows else 0
    depth = min(depth, max(1, -(-longest_window // segment)))
    return Schedule(tuple(outgoing), tuple(incoming), segment, lag, scratch, windows, depth)
