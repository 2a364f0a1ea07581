"""All-to-all. Every block is for one rank, so sharing a host saves nothing and these ignore the layout."""

from collections.abc import Sequence

from ..plan import WHOLE, Copy, Plan, Receive, Send, Span, Step
from .parts import BLOB, IN, OUT, SCRATCH, ahead_of, blocks, copies, distances


def direct_all_to_all(rank: int, send_counts: Sequence[int], recv_counts: Sequence[int]) -> Plan:
    """Send to the rank 1 ahead, 2 ahead and so on, and receive likewise from behind: 1 round, each block moves once."""
    size, sources, targets = len(send_counts), blocks(IN, send_counts), blocks(OUT, recv_counts)
    steps: list[Step] = []
    for shift in range(1, size):
        ahead, behind = (rank + shift) % size, (rank - shift) % size
        steps += [Send((ahead,), sources[ahead]), Receive(behind, targets[behind])]
    return [[*steps, Copy(targets[rank], sources[rank])]]


def direct_all_to_all_object(rank: int, counts: Sequence[int]) -> Plan:
    """`direct_all_to_all`, of payloads whose sizes only their senders know. A rank's own stays where it is."""
    others, sources = ahead_of(rank, len(counts)), blocks(IN, counts)
    receives = [Receive(peer, Span(BLOB, peer, WHOLE)) for peer in reversed(others)]
    return [[*(Send((peer,), sources[peer]) for peer in others), *receives]]


def bruck_all_to_all(rank: int, size: int, length: int) -> Plan:
    """A block bound i ranks ahead makes one hop for each bit of i. For even blocks, and for one segment only.

    ceil(log2(p)) rounds on the network, each of at most n/2.
    """
    count = size * length
    sources, targets, slots = (blocks(buffer, [length] * size) for buffer in (IN, OUT, SCRATCH))
    plan = [copies(slots, sources[rank:] + sources[:rank])]
    for distance in distances(size):
        runs = [
            Span(SCRATCH, start * length, min(distance, size - start) * length)
            for start in range(distance, size, 2 * distance)
        ]
        packed = blocks(SCRATCH, [run.length for run in runs])
        leaving, arriving = (
            [span._replace(offset=base + span.offset) for span in packed] for base in (count, 2 * count)
        )
        moved = sum(run.length for run in runs)
        send = Send(((rank + distance) % size,), Span(SCRATCH, count, moved))
        receive = Receive((rank - distance) % size, Span(SCRATCH, 2 * count, moved))
        plan += [copies(leaving, runs), [send, receive, *copies(runs, arriving)]]
    return [*plan, copies(targets, (slots[rank - peer] for peer in range(size)))]
