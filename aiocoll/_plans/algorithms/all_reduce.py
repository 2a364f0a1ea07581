"""All-reduce, for two ranks or more. Every rank ends with the same bits."""

import functools
from collections.abc import Callable, Sequence

from ..._engine import INT8_BLOCK
from ..plan import Merges, Plan, Receive, Reduce, Send, Span, Step
from .hosts import Hosts
from .parts import IN, OUT, WINDOW, ahead_of, combine, cut, distances, publish


def direct_all_reduce(rank: int, hosts: Hosts, count: int) -> Plan:
    """One host. Each rank publishes its array and reduces all p itself: 1 round, n sent and (p-1)n read."""
    local, source = hosts[0], Span(IN, 0, count)
    return [publish(rank, local, rank, source, source) + combine(rank, local, rank, source, Span(OUT, 0, count), True)]


def split_all_reduce(rank: int, hosts: Hosts, count: int, owners: int) -> Plan:
    """One host. Each of k owners reduces one block of all p arrays, then publishes it. With one, this is a star.

    2 rounds, in which a rank sends n in k messages and reads n in k more, and an owner also reads pn/k.
    """
    return _in_lanes(rank, hosts, count, owners, 1, lambda *_: [])


def doubling_all_reduce(rank: int, hosts: Hosts, count: int) -> Plan:
    """Reduce to each host's leader, recursive doubling between leaders, publish.

    log2(h) rounds on the network, and two more unless h is a power of two; n sent in each.
    """
    return _in_lanes(rank, hosts, count, 1, 1, _doubling)


def ring_all_reduce(rank: int, hosts: Hosts, count: int) -> Plan:
    """Reduce to each host's lane owners, a ring of owners for each lane, publish.

    2(h-1) rounds on the network, in which each host sends 2n(h-1)/h, shared between its owners.
    """
    return _in_lanes(rank, hosts, count, hosts.smallest, len(hosts), _ring)


def pairwise_all_reduce(rank: int, hosts: Hosts, count: int, merges: Merges = ()) -> Plan:
    """Reduce to each host's lane owners, who send each block straight to the owner that reduces it, and back; publish.

    2 rounds on the network, and a ring's traffic. Unlike a ring it passes no partial result from host to host. It adds
    by `merges`, in one lane, or else as the ring does.
    """
    lanes = 1 if merges else hosts.smallest
    return _in_lanes(rank, hosts, count, lanes, len(hosts), functools.partial(_pairwise, merges))


def one_shot_all_reduce(rank: int, hosts: Hosts, count: int, merges: Merges = ()) -> Plan:
    """Reduce to each host's lane owners, who send their lanes to every other host and each reduce all; publish.

    1 round on the network, in which each host sends n(h-1). It adds as `pairwise_all_reduce` does.
    """
    lanes, width = (1, 1) if merges else (hosts.smallest, len(hosts))
    return _in_lanes(rank, hosts, count, lanes, width, functools.partial(_one_shot, merges))


def compressed_all_reduce(rank: int, hosts: Hosts, count: int, lanes: int, one_shot: bool) -> Plan:
    """As `one_shot_all_reduce` or `pairwise_all_reduce`, with all that crosses between hosts in the call's codec.

    Each host's sum is encoded once, and in two rounds the result once more. Whoever encodes a value also uses only what
    that decodes to, so all ranks get the same bits.
    """
    if one_shot:
        return _in_lanes(rank, hosts, count, lanes, 1, functools.partial(_one_shot, ()), encoded=True)
    return _in_lanes(rank, hosts, count, lanes, len(hosts), _pairwise_encoded, encoded=True)


def _in_lanes(
    rank: int,
    hosts: Hosts,
    count: int,
    lanes: int,
    width: int,
    between: Callable[[int, Sequence[int], Sequence[Span], Sequence[Span]], Plan],
    encoded: bool = False,
) -> Plan:
    """Cut the array into lanes of `width` blocks. Rank i of each host takes lane i through `between` for its host."""
    local = hosts.local(rank)
    sources, targets = (cut(buffer, count, lanes * width, INT8_BLOCK if encoded else 1) for buffer in (IN, OUT))
    sums = targets if len(local) > 1 else sources
    if encoded:
        sums = [Span(WINDOW, block % width, source.length, True) for block, source in enumerate(sources)]
    inward: list[Step] = []
    outward: list[Step] = []
    for block, (source, summed, target) in enumerate(zip(sources, sums, targets, strict=True)):
        owner = local[block // width]
        inward += combine(rank, local, owner, source, summed, final=len(hosts) == 1)
        inward += [Reduce(summed, (source,))] if encoded and len(local) == 1 else []
        outward += publish(rank, local, owner, target, target)

    lane = local.index(rank) % lanes
    mine = slice(lane * width, (lane + 1) * width)
    owners = [hosts[host][lane] for host in range(len(hosts))]
    across = between(hosts.of(rank), owners, sums[mine], targets[mine])
    if rank != local[lane]:  # a rank with no lane sits out as many rounds
        across = [[] for _ in across]
    return [inward, *across, outward]


def _ring(me: int, ranks: Sequence[int], sources: Sequence[Span], targets: Sequence[Span]) -> Plan:
    """Reduce-scatter round the ring, then all-gather. Negative indices wrap round."""
    size = len(ranks)
    left, right = ranks[me - 1], (ranks[(me + 1) % size],)
    plan: list[list[Step]] = []
    for i in range(size - 1):
        partial = (targets if i else sources)[me - i]
        plan.append([Send(right, partial), Reduce(targets[me - i - 1], (left, sources[me - i - 1]), i == size - 2)])
    for i in range(size - 1):
        plan.append([Send(right, targets[(me - i + 1) % size]), Receive(left, targets[me - i])])
    return plan


def _of_all_hosts(merges: Merges, me: int, ranks: Sequence[int], block: int, source: Span, target: Span) -> Reduce:
    """Reduce a block of every host. Without `merges`, its sum starts at the host of its own number, as in a ring."""
    inputs: tuple[Span | int, ...] = (*ranks[:me], source, *ranks[me + 1 :])
    first = 0 if merges else block
    return Reduce(target, inputs[first:] + inputs[:first], True, merges)


def _one_shot(merges: Merges, me: int, ranks: Sequence[int], sources: Sequence[Span], targets: Sequence[Span]) -> Plan:
    steps: list[Step] = []
    for block, (source, target) in enumerate(zip(sources, targets, strict=True)):
        steps += [Send((ranks[peer],), source) for peer in ahead_of(me, len(ranks))]
        steps.append(_of_all_hosts(merges, me, ranks, block, source, target))
    return [steps]


def _pairwise(merges: Merges, me: int, ranks: Sequence[int], sources: Sequence[Span], targets: Sequence[Span]) -> Plan:
    """Reduce-scatter, then all-gather, each with the rank 1 ahead, 2 ahead and so on."""
    others = ahead_of(me, len(ranks))
    scatter: list[Step] = [Send((ranks[peer],), sources[peer]) for peer in others]
    gather: list[Step] = [Send((ranks[peer],), targets[me]) for peer in others]
    gather += [Receive(ranks[peer], targets[peer]) for peer in reversed(others)]
    return [[*scatter, _of_all_hosts(merges, me, ranks, me, sources[me], targets[me])], gather]


def _pairwise_encoded(me: int, ranks: Sequence[int], sources: Sequence[Span], targets: Sequence[Span]) -> Plan:
    result = sources[me]._replace(offset=len(ranks))  # one more window
    scatter, gather = _pairwise((), me, ranks, sources, [*targets[:me], result, *targets[me + 1 :]])
    decoding = [Reduce(step.span, (step.peer,)) if isinstance(step, Receive) else step for step in gather]
    return [scatter, [*decoding, Reduce(targets[me], (result,))]]


def _doubling(me: int, ranks: Sequence[int], sources: Sequence[Span], targets: Sequence[Span]) -> Plan:
    """Reduce by recursive doubling. Ranks past the largest power of two have a twin take part for them."""
    (partial,), (target,) = sources, targets
    power = 1 << (len(ranks).bit_length() - 1)
    twin = me ^ power
    if me >= power:
        return [[Send((ranks[twin],), partial)], *([] for _ in distances(power)), [Receive(ranks[twin], target)]]

    plan: list[list[Step]] = [[]]
    if twin < len(ranks):
        plan[0].append(Reduce(target, (partial, ranks[twin])))
        partial = target
    for distance in distances(power):
        partner = ranks[me ^ distance]
        inputs = (partner, partial) if me & distance else (partial, partner)  # one order for both, so the same bits
        plan.append([Send((partner,), partial), Reduce(target, inputs, 2 * distance == power)])
        partial = target
    return [*plan, [Send((ranks[twin],), target)] if twin < len(ranks) else []]
