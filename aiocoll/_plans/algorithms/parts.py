"""What the algorithms are built from: ways to cut an array, and the exchanges within one host."""

import itertools
from collections.abc import Iterable, Sequence

from ..._engine import Buffer
from ..plan import Copy, Plan, Receive, Reduce, Send, Span, Step
from ..sizes import start_of
from .hosts import Hosts

IN, OUT, SCRATCH, WINDOW, BLOB = Buffer.IN, Buffer.OUT, Buffer.SCRATCH, Buffer.WINDOW, Buffer.BLOB
NOTHING = Span(SCRATCH, 0, 0)


def blocks(buffer: Buffer, counts: Sequence[int]) -> list[Span]:
    """Lay out blocks of the given lengths, end to end."""
    offsets = itertools.accumulate(counts, initial=0)
    return [Span(buffer, offset, count) for offset, count in zip(offsets, counts, strict=False)]


def cut(buffer: Buffer, count: int, parts: int, unit: int = 1) -> list[Span]:
    """Cut a buffer into blocks that begin at multiples of `unit`, and are as even as that allows."""
    starts = [start_of(count, part, parts, unit) for part in range(parts + 1)]
    return [Span(buffer, start, stop - start) for start, stop in itertools.pairwise(starts)]


def distances(size: int) -> list[int]:
    """Return the powers of two below `size`: one for each round of a logarithmic algorithm."""
    return [1 << bit for bit in range((size - 1).bit_length())]


def ahead_of(me: int, size: int) -> list[int]:
    """List the others, from the next one round. If all send in this order and receive in reverse, none waits."""
    return [*range(me + 1, size), *range(me)]


def copy(count: int) -> Plan:
    """Copy the input to the output, which is all that a collective does in a group of one."""
    return [[Copy(Span(OUT, 0, count), Span(IN, 0, count))]]


def copies(targets: Iterable[Span], sources: Iterable[Span]) -> list[Step]:
    """Copy each source to its target, in one step wherever both lie end to end."""
    runs: list[Copy] = []
    for target, source in zip(targets, sources, strict=True):
        if runs and _adjoins(runs[-1].span, target) and _adjoins(runs[-1].source, source):
            last = runs.pop()
            length = last.span.length + target.length
            target, source = last.span._replace(length=length), last.source._replace(length=length)
        runs.append(Copy(target, source))
    return list(runs)


def _adjoins(first: Span, second: Span) -> bool:
    return first.buffer is second.buffer and first.offset + first.length == second.offset


def publish(rank: int, local: Sequence[int], owner: int, source: Span, target: Span) -> list[Step]:
    """The owner writes `source` to shared memory once, and the rest of its host read it into `target`."""
    if rank != owner:
        return [Receive(owner, target)]
    return [Send(tuple(peer for peer in local if peer != rank), source)] if len(local) > 1 else []


def combine(rank: int, local: Sequence[int], owner: int, source: Span, target: Span, final: bool) -> list[Step]:
    """The owner reduces its whole host's `source` into `target`, in rank order and in one step, so rounding once.

    A rank alone on its host does nothing: its host's sum is still in `source`.
    """
    if rank != owner:
        return [Send((owner,), source)]
    return [Reduce(target, tuple(source if peer == rank else peer for peer in local), final)] if len(local) > 1 else []


def collect(rank: int, ranks: Sequence[int], owner: int, source: Span, targets: Sequence[Span]) -> list[Step]:
    """The owner takes each rank's `source` into `targets[rank]`."""
    if rank != owner:
        return [Send((owner,), source)]
    return [Copy(targets[rank], source), *(Receive(peer, targets[peer]) for peer in ranks if peer != rank)]


def distribute(rank: int, ranks: Sequence[int], owner: int, sources: Sequence[Span], target: Span) -> list[Step]:
    """The owner hands `sources[rank]` to each rank's `target`."""
    if rank != owner:
        return [Receive(owner, target)]
    return [Copy(target, sources[rank]), *(Send((peer,), sources[peer]) for peer in ranks if peer != rank)]


class Packing:
    """Every rank's block in SCRATCH, host by host from `first`, so that a run of hosts makes one message.

    Runs overlap, so a plan that packs must fit in one segment.
    """

    def __init__(self, hosts: Hosts, first: int, counts: Sequence[int]) -> None:
        self.blocks = [NOTHING] * hosts.size
        self._starts = [0]
        offset = 0
        for host in range(first, first + len(hosts)):
            for rank in hosts[host]:
                self.blocks[rank] = Span(SCRATCH, offset, counts[rank])
                offset += counts[rank]
            self._starts.append(offset)
        self.whole = Span(SCRATCH, 0, offset)

    def run(self, start: int, hosts: int) -> Span:
        """Return the blocks of so many hosts from position `start`, or of as many as there are."""
        stop = min(start + hosts, len(self._starts) - 1)
        return Span(SCRATCH, self._starts[start], self._starts[stop] - self._starts[start])
