"""Prefix reductions, which add in rank order. If one is `exclusive`, rank 0's input is followed by its result.

The output may be the input, so what a rank sends is first copied to a window.
"""

from ..plan import Copy, Plan, Receive, Reduce, Send, Span, Step
from .hosts import Hosts
from .parts import IN, OUT, WINDOW


def direct_scan(rank: int, hosts: Hosts, count: int, exclusive: bool) -> Plan:
    """Each rank sends its array to every later one, and reduces those of the earlier: 1 round, up to (p-1)n sent."""
    own, target = Span(WINDOW, 0, count), Span(OUT, 0, count)
    near = tuple(peer for peer in hosts.local(rank) if peer > rank)
    far = [(peer,) for peer in range(rank + 1, hosts.size) if hosts.of(peer) != hosts.of(rank)]
    sends = [Send(peers, own) for peers in (near, *far) if peers]
    inputs: tuple[Span | int, ...] = (*range(rank), *([] if exclusive else [own]))
    result = Reduce(target, inputs, True) if inputs else _identity(count)
    return [[Copy(own, Span(IN, 0, count))], [*sends, result]]


def chain_scan(rank: int, size: int, count: int, exclusive: bool, wide: bool) -> Plan:
    """Each rank adds its array to what the one before sends, and sends that on: p-1 rounds, which segments overlap.

    If it is `wide`, partial results are held and sent in the call's codec.
    """
    source, target = Span(IN, 0, count), Span(OUT, 0, count)
    earlier, onward = Span(WINDOW, 0, count, wide), Span(WINDOW, 1, count, wide)
    inputs = (earlier, source) if rank else (source,)
    steps: list[Step] = [Reduce(earlier, (rank - 1,)) if wide else Receive(rank - 1, earlier)] if rank else []
    steps += [Reduce(onward, inputs)] if rank + 1 < size else []
    steps.append(
        _identity(count) if exclusive and not rank else Reduce(target, inputs[: len(inputs) - exclusive], True)
    )
    return [*([] for _ in range(rank)), steps, [Send((rank + 1,), onward)] if rank + 1 < size else []]


def _identity(count: int) -> Step:
    return Copy(Span(OUT, 0, count), Span(IN, count, count))
