"""All-reduce, for two ranks or more. Every rank ends with the same bits."""

from collections.abc import Callable, Sequence

from ..plan import Plan, Receive, Reduce, Send, Span, Step
from .hosts import Hosts
from .parts import IN, OUT, combine, cut, distances, publish


def direct_all_reduce(rank: int, hosts: Hosts, count: int) -> Plan:
    """One host. Each rank publishes its array and reduces all p itself: 1 round, n sent and (p-1)n read."""
    local, source = hosts[0], Span(IN, 0, count)
    return [publish(rank, local, rank, source, source) + combine(rank, local, rank, source, Span(OUT, 0, count), True)]


def split_all_reduce(rank: int, hosts: Hosts, count: int) -> Plan:
    """One host. Each rank reduces one block of all p arrays, then publishes it: 2 rounds, n sent and under 2n read."""
    return _in_lanes(rank, hosts, count, hosts.size, 1, lambda *_: [])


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


def pairwise_all_reduce(rank: int, hosts: Hosts, count: int) -> Plan:
    """Reduce to each host's lane owners, who send each block straight to the owner that reduces it, and back; publish.

    2 rounds on the network, and a ring's traffic. Unlike a ring it passes no partial result from host to host.
    """
    return _in_lanes(rank, hosts, count, hosts.smallest, len(hosts), _pairwise)


def _in_lanes(
    rank: int,
    hosts: Hosts,
    count: int,
    lanes: int,
    width: int,
    between: Callable[[int, Sequence[int], Sequence[Span], Sequence[Span]], Plan],
) -> Plan:
    """Cut the array into lanes of `width` blocks. Rank i of each host takes lane i through `between` for its host."""
    local = hosts.local(rank)
    sources, targets = cut(IN, count, lanes * width), cut(OUT, count, lanes * width)
    inward: list[Step] = []
    outward: list[Step] = []
    for block, (source, target) in enumerate(zip(sources, targets, strict=True)):
        owner = local[block // width]
        inward += combine(rank, local, owner, source, target, final=len(hosts) == 1)
        outward += publish(rank, local, owner, target, target)

    lane = local.index(rank) % lanes
    mine = slice(lane * width, (lane + 1) * width)
    owners = [hosts[host][lane] for host in range(len(hosts))]
    across = between(hosts.of(rank), owners, (targets if len(local) > 1 else sources)[mine], targets[mine])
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


def _pairwise(me: int, ranks: Sequence[int], sources: Sequence[Span], targets: Sequence[Span]) -> Plan:
    """Reduce-scatter, then all-gather, each with the rank 1 ahead, 2 ahead and so on."""
    size, partial = len(ranks), sources[me]
    scatter: list[Step] = []
    gather: list[Step] = []
    for shift in range(1, size):
        ahead, behind = (me + shift) % size, (me - shift) % size
        reduce = Reduce(targets[me], (partial, ranks[behind]), shift == size - 1)
        scatter += [Send((ranks[ahead],), sources[ahead]), reduce]
        gather += [Send((ranks[ahead],), targets[me]), Receive(ranks[behind], targets[behind])]
        partial = targets[me]
    return [scatter, gather]


def _doubling(me: int, ranks: Sequence[int], sources: Sequence[Span], targets: Sequence[Span]) -> Plan:
    """Ranks past the largest power of two hand their arrays to a twin, and get the result back from it."""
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
