"""Reduce-scatter, for two ranks or more."""

from collections.abc import Sequence

from ..plan import Merges, Plan, Reduce, Send, Span, Step
from .hosts import Hosts
from .parts import IN, OUT, SCRATCH, WINDOW, Packing, blocks, combine, copies, distances, distribute


def direct_reduce_scatter(rank: int, hosts: Hosts, counts: Sequence[int], merges: Merges = ()) -> Plan:
    """Each host reduces each block at that block's proxy, which sends the sum to the block's rank.

    2 rounds, or 1 where there is one host or no shared memory. Each block leaves each host once, and no rank sends more
    than n. A proxy holds a window for each block that it handles for another host. With `merges`, a rank takes in all
    the hosts' sums at once and adds them so.
    """
    host, local = hosts.of(rank), hosts.local(rank)
    sources, target = blocks(IN, counts), Span(OUT, 0, counts[rank])
    alone = len(local) == 1
    within = [step for peer in local for step in combine(rank, local, peer, sources[peer], target, len(hosts) == 1)]
    between: list[Step] = []
    windows = 0
    for shift in range(1, len(hosts)):
        for peer in hosts[host + shift]:
            proxy, window = hosts.proxy(host, peer), Span(WINDOW, windows, counts[peer])
            within += combine(rank, local, proxy, sources[peer], window, final=False)
            if proxy == rank:
                between.append(Send((peer,), sources[peer] if alone else window))
                windows += 1
    partial = sources[rank] if alone else target
    proxies = [hosts.proxy(host - shift, rank) for shift in range(1, len(hosts))]
    if merges:
        return [within, [*between, Reduce(target, (partial, *proxies), True, merges)]]
    for proxy in proxies:
        between.append(Reduce(target, (partial, proxy), proxy == proxies[-1]))
        partial = target
    return [within, between]


def halving_reduce_scatter(rank: int, hosts: Hosts, counts: Sequence[int]) -> Plan:
    """Reduce to each host's leader; leaders halve what they hold each round; hand out the blocks. For one segment only.

    This is `bruck_all_gather` backwards: ceil(log2(h)) rounds on the network, and each block leaves each host once.
    """
    host, local, count = hosts.of(rank), hosts.local(rank), sum(counts)
    packed = Packing(hosts, host, counts)
    whole = Span(IN, 0, count)
    summed = Span(SCRATCH, count, count) if len(local) > 1 else whole
    plan = [combine(rank, local, local[0], whole, summed, final=len(hosts) == 1)]
    if rank == local[0]:
        sums = [Span(summed.buffer, summed.offset + block.offset, block.length) for block in blocks(IN, counts)]
        plan[0] += copies(packed.blocks, sums)
    for distance in reversed(distances(len(hosts))):
        width = min(distance, len(hosts) - distance)
        kept = packed.run(0, width)
        send = Send((hosts[host + distance][0],), packed.run(distance, width))
        plan.append([send, Reduce(kept, (kept, hosts[host - distance][0]), distance == 1)] if rank == local[0] else [])
    return [*plan, distribute(rank, local, local[0], packed.blocks, Span(OUT, 0, counts[rank]))]
